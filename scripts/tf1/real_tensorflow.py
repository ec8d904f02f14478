"""The parts of compat/oracle that also run under TensorFlow 1.15, where torchtfutil does not."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

sys.modules["oracle"] = ModuleType("oracle")
sys.modules["oracle"].__path__ = [str(Path(__file__).resolve().parents[2] / "compat" / "oracle")]

library = importlib.import_module("oracle.library")
overlay = importlib.import_module("oracle.overlay")
tf, v1, Overlay = overlay.tf, overlay.v1, overlay.Overlay
