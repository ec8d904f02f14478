import multiprocessing.spawn
import sys

import numpy as np
import PIL.Image
import pytest

from torchtfutil.compat.scripts.alias_modules import PACKAGES, Finder
from torchtfutil.compat.scripts.graph import program_devices, program_graph
from torchtfutil.compat.scripts.library import script_network
from torchtfutil.state import session


@pytest.fixture(autouse=True)
def undo_installing(monkeypatch, tmp_path):
    """`install` and `run` change the whole process for good. Tests share one."""

    def is_replaced(name, module):
        is_local = str(vars(module).get("__file__")).startswith(str(tmp_path))
        return is_local or name.partition(".")[0] in PACKAGES

    modules = {k: v for k, v in sys.modules.items() if k.partition(".")[0] in PACKAGES}
    members = {module: dict(vars(module)) for module in (np, PIL.Image, multiprocessing.spawn)}
    for name in ("argv", "meta_path", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(session._Process, "session", None)
    monkeypatch.setattr(session._Process, "configured", False)
    monkeypatch.setattr(program_devices._Option, "device", None)
    monkeypatch.chdir(tmp_path)
    script_network.held.clear()
    program_graph.reset_default_graph()
    yield
    script_network.Unpickling.trust, script_network.Unpickling.source_path = (
        True,
        None,
    )  # pickle as it was
    if not any(isinstance(each, Finder) for each in sys.meta_path):
        return  # and a real TensorFlow that the test has imported must stay
    for name, module in list(sys.modules.items()):
        if hasattr(module, "__dict__") and is_replaced(name, module):
            del sys.modules[name]
    sys.modules.update(modules)
    sys.modules.pop("tensorboard.compat.notf", None)
    for module, before in members.items():
        vars(module).update(before)
    for name in ("int", "float", "complex", "object", "str"):
        vars(np).pop(name, None)
