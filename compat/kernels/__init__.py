"""The torch functions that the nodes of a traced graph call, each with its record."""

from torchtfutil.compat.kernels import torch_kernels  # noqa: F401  (importing declares them)
