"""Making `tensorflow`, `dnnlib` and `tfutil` importable for old scripts."""

import importlib
import multiprocessing.spawn
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import tensorboard.compat

from torchtfutil.base.errors import Error
from torchtfutil.compat.scripts import facade, guarded_pickle
from torchtfutil.compat.scripts.alias_modules import Finder, is_replaced
from torchtfutil.compat.scripts.library.script_network import Unpickling
from torchtfutil.compat.scripts.system import dropped_names, shape_methods

_TENSORBOARD_SWITCH = "tensorboard.compat.notf"


def install(trust: bool, source_path: str | os.PathLike[str] | None) -> None:
    folder = None if source_path is None else Path(source_path).expanduser().absolute()
    if folder is not None and not folder.is_dir():
        raise Error(f"source_path must be a folder of Python modules; {source_path} is not.")
    Unpickling.trust, Unpickling.source_path = trust, folder or Unpickling.source_path
    guarded_pickle.restrict()
    if any(isinstance(each, Finder) for each in sys.meta_path):
        return
    for name in filter(is_replaced, list(sys.modules)):
        del sys.modules[name]
    sys.meta_path.insert(0, Finder(facade.members()))
    _part_tensorboard_from_tensorflow()
    dropped_names.put_back()
    shape_methods.add_to_torch()
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: _for_worker(prepare(name))


def _for_worker(settings: dict[str, Any]) -> dict[str, Any]:
    # A worker's results name the script's classes by this module, which must not stay our command.
    sys.modules["__mp_main__"] = sys.modules["__main__"]
    return settings | {"_": _WorkerSetup()}


def _part_tensorboard_from_tensorflow() -> None:
    """It has a stub of its own, which it must use in place of ours and of a real TensorFlow."""
    sys.modules.setdefault(_TENSORBOARD_SWITCH, ModuleType(_TENSORBOARD_SWITCH))
    chosen = vars(tensorboard.compat.tf)  # which is filled at the first use
    if "__version__" in chosen:
        stub = importlib.import_module("tensorboard.compat.tensorflow_stub")
        chosen.update(vars(stub), io=chosen["io"])  # torch has noted what that `io` can do


class _WorkerSetup:
    """Unpickling it repeats `install` in a spawned worker, before that imports the script."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The worker takes over `sys.path` only later, and may need it to find torchtfutil.
        text = (
            "import sys; sys.path[:] = path; import torchtfutil; torchtfutil.compat.install(**it)"
        )
        options = {"trust": Unpickling.trust, "source_path": Unpickling.source_path}
        return exec, (text, {"path": sys.path, "it": options})
