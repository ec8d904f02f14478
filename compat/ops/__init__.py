"""TensorFlow 1's and dnnlib's operations, under their own names and with their own defaults."""

import importlib
import pkgutil

from torchtfutil.compat.ops.registry import MEMBERS

__all__ = ["MEMBERS"]

# Importing a file registers its operations.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
