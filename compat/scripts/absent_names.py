"""Two kinds of name that we do not offer: those that TensorFlow 1.15 has, and those it lacks.

Programs probe for the second kind to learn the version, so those must be absent here too.
"""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

from torchtfutil.compat.guard import known_names
from torchtfutil.compat.guard.known_names import short
from torchtfutil.compat.ir import supervisor

_ALSO_KNOWN = (
    # Programs for older versions use these without a probe. With one, both branches work.
    "tensorflow.contrib.nccl.",
    "tensorflow.python.framework.tensor_shape.TensorShapeV1.",
    "tensorflow.keras.",  # which also stands for Keras itself, with its other files
)


def is_unknown_to_tensorflow(name: str) -> bool:
    is_judged = name.startswith("tensorflow.") and not f"{name}.".startswith(_ALSO_KNOWN)
    return is_judged and known_names.exists(name) is False


class UnsupportedName(supervisor.Unsupported):
    """It logs itself if nobody reads it, as after a bare `except`."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.place = supervisor.location()

    def __str__(self) -> str:
        self.place = ""
        return super().__str__()

    def __del__(self) -> None:
        if place := self.place:
            logging.getLogger("tensorflow").warning("An error was caught at %s: %s", place, self)


def refuse_use(name: str) -> NoReturn:
    raise UnsupportedName(
        f"The program uses {short(name)}, which torchtfutil does not support. `torchtfutil run "
        "--check SCRIPT` lists all such names."
    )


def is_protocol(name: str) -> bool:
    """Python, IPython and NumPy ask every object for such attributes."""
    return name.startswith("_") and name.endswith("_")


class Lacking:
    """A name that we lack. A program may import it and hold it; any use is an error."""

    _name: str
    _look_up: Callable[[str], Any]

    def __init__(self, name: str, look_up: Callable[[str], Any]) -> None:
        vars(self).update(_name=name, _look_up=look_up)

    def __getattr__(self, name: str) -> Any:
        if is_protocol(name):
            raise AttributeError(name)
        return self._look_up(f"{self._name}.{name}")

    def _use(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_use(self._name)

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        """A file may define a subclass that the program never makes."""
        return (type("Lacking", (), {"__new__": staticmethod(self._use)}),)

    def __repr__(self) -> str:
        return f"<{short(self._name)}, which torchtfutil does not support>"


def refuse_lacking(arguments: list[Any]) -> None:
    """A function might take one for something else, or ignore it."""
    for each in arguments:
        if type(each) is Lacking:
            each._use()


_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor"
_USES = """call bool hash eq ne lt le gt ge str int float index neg abs array iter len contains
    getitem setitem setattr enter exit fspath reduce_ex instancecheck subclasscheck"""
for _name in [*_USES.split(), *(side + each for each in _OPERATORS.split() for side in ("", "r"))]:
    setattr(Lacking, f"__{_name}__", Lacking._use)
