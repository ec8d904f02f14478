"""`transform=`: the user's own changes to stored values."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from torchtfutil.base.errors import Error, suggestion
from torchtfutil.checkpoints.dictionaries import as_stored_array
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader, TensorInfo
from torchtfutil.compat.formats.checkpoints.tensor_names import plain

Transform = Mapping[str, Callable[[np.ndarray], Any]] | Callable[[str, np.ndarray], Any] | None


class ValueChanges:
    """Either form of a transform. `names` are the stored names, and `option` is the argument's."""

    def __init__(self, given: Transform, names: list[str], option: str, title: str) -> None:
        self._given, self._option = given, option
        if isinstance(given, Mapping):
            known = set(names)
            for key, function in given.items():
                if not isinstance(key, str) or plain(key) not in known:
                    raise Error(
                        f"The keys of {option} are the names of variables in {title}, which has "
                        f"no {key!r}.{suggestion(str(key), names)}"
                    )
                if not callable(function):
                    raise Error(f"{option} needs a function for {key!r}, not {function!r:.80}.")
            self._given = {plain(key): function for key, function in given.items()}
        elif not (given is None or callable(given)):
            raise Error(
                f"{option} must be a dict from stored names to functions of a value, or a function "
                f"of a name and a value, not a {type(given).__name__}."
            )

    @property
    def names(self) -> list[str]:
        """The names that a dict has a function for."""
        return list(self._given) if isinstance(self._given, Mapping) else []

    def covers(self, name: str) -> bool:
        return name in self._given if isinstance(self._given, Mapping) else bool(self._given)

    def __call__(self, name: str, value: np.ndarray) -> np.ndarray:
        given = self._given
        if given is None or not self.covers(name):
            return value
        try:
            own = value.copy()  # the function may change it in place
            result = given[name](own) if isinstance(given, Mapping) else given(name, own)
        except Exception as error:
            arguments = "the value" if isinstance(given, Mapping) else "the name and the value"
            raise Error(
                f"{self._option} failed for {name} {list(value.shape)} ({type(error).__name__}: "
                f"{error}). It is called with {arguments}, a NumPy array in the stored layout."
            ) from error
        if result is None:
            raise Error(f"{self._option} gave None for {name}. Return the value, changed or not.")
        return as_stored_array(result, f"{name} from {self._option}")


class ChangedReader(CheckpointReader):
    """A reader in which some tensors have other values. Closing it leaves `reader` open."""

    def __init__(self, reader: CheckpointReader, changed: Mapping[str, np.ndarray]) -> None:
        super().__init__(reader.path)
        self.original, self.changed = reader, changed
        self.tensors = reader.tensors | {
            k: TensorInfo(v.shape, v.dtype) for k, v in changed.items()
        }

    def _read(self, name: str) -> np.ndarray:
        return self.changed[name].copy() if name in self.changed else self.original[name]
