"""What the readers of all formats have in common."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from torchtfutil.base.errors import Error, suggestion
from torchtfutil.compat.formats.file_kinds import HEAD_BYTES, PLACEHOLDERS, identify

STRING = np.dtype(object)  # each element is a `bytes`
#: Gives a writer one tensor by its name, so that they need not all be in memory.
Fetch = Callable[[str], np.ndarray]
_REMEDY = "Copy or download the checkpoint again, with all its files."


class Damage(Exception):
    """A fault in a file. `problem` follows the file's name in the error that `reported` makes."""

    def __init__(self, problem: str, path: Path | None = None, remedy: str = _REMEDY) -> None:
        super().__init__(problem)
        self.problem, self.path, self.remedy = problem, path, remedy


@contextmanager
def reported(title: str | Path, tensor: str | None = None) -> Iterator[None]:
    """Turns `Damage` into an `Error`. `title` names the file, unless the damage has a path."""
    try:
        yield
    except Damage as damage:
        start = "" if tensor is None else f"Cannot read the tensor {tensor!r}: "
        raise Error(f"{start}{damage.path or title} {damage.problem}. {damage.remedy}") from damage


class TensorInfo(NamedTuple):
    """A stored tensor's shape and type.

    `dtype` is `object` for strings, and `None` for what is no array, such as an iterator.
    """

    shape: tuple[int, ...]
    dtype: np.dtype | None

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that its values take. Zero for strings, whose lengths the index lacks."""
        return self.size * self.dtype.itemsize if self.is_numeric and self.dtype else 0

    @property
    def is_numeric(self) -> bool:
        """Whether it holds numbers or booleans, and not strings or opaque state."""
        return self.dtype is not None and self.dtype != STRING

    @property
    def dtype_name(self) -> str:
        """The name of its NumPy type, or "string" or "opaque"."""
        if self.dtype is None:
            return "opaque"
        return "string" if self.dtype == STRING else self.dtype.name


def checked_shape(sizes: Iterable[Any], name: str) -> tuple[int, ...]:
    shape = tuple(sizes)
    is_plain = len(shape) <= 32 and all(type(size) is int and size >= 0 for size in shape)
    if not is_plain or math.prod(size or 1 for size in shape) >= 2**58:
        raise Damage(f"gives {name!r} the impossible shape {list(shape[:8])!r:.100}")
    return shape


def without_output_index(name: str) -> str:
    """`conv/W:0` is the tensor of the variable `conv/W`."""
    return name[:-2] if len(name) > 2 and name[-2] == ":" and name[-1].isdigit() else name


class CheckpointReader(Mapping[str, np.ndarray]):
    """A read-only mapping that fetches a tensor, and verifies it, each time one is asked for.

    `tensors` has every name, shape and dtype, from the index alone. The `get_*` and `has_tensor`
    methods are those of TensorFlow's reader.
    """

    format: str

    def __init__(self, path: str) -> None:
        self.path = path
        self.tensors: dict[str, TensorInfo] = {}

    def _read(self, name: str) -> np.ndarray:
        raise NotImplementedError

    def get_tensor(self, name: str) -> np.ndarray:
        """A fresh array with the tensor's value. The name's `:0` is optional."""
        key = name if name in self.tensors else without_output_index(name)
        if key not in self.tensors:
            raise MissingTensor(f"{self.path} has no tensor {name!r}.{suggestion(name, self)}")
        if self.tensors[key].dtype is None:
            raise Error(
                f"{key!r} in {self.path} is no array of numbers or strings. It may be the state "
                "of an iterator, which only TensorFlow can use."
            )
        with reported(self.path, key):
            return self._read(key)

    def has_tensor(self, name: str) -> bool:
        """Whether there is a tensor of this name, with or without `:0`."""
        return name in self.tensors or without_output_index(name) in self.tensors

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        """Each tensor's shape, by its name."""
        return {name: list(info.shape) for name, info in self.tensors.items()}

    def get_variable_to_dtype_map(self) -> dict[str, np.dtype | None]:
        """Each tensor's NumPy type, by its name."""
        return {name: info.dtype for name, info in self.tensors.items()}

    def close(self) -> None:
        """Release the file. Only an .npz file is held open between fetches."""

    def __getitem__(self, name: str) -> np.ndarray:
        return self.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.has_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<CheckpointReader {self.path}: {self.format}, {len(self)} tensors>"

    def _add(self, name: str, info: TensorInfo) -> None:
        if name in self.tensors:
            raise Damage(f"has two tensors called {name!r}")
        self.tensors[name] = info


class MissingTensor(Error, KeyError):
    """A KeyError too, as a mapping's users expect."""

    __str__ = Exception.__str__


class BinaryFile:
    """Reads spans that lie within the file, and notices if another file takes its place."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute = path, path.absolute()
        try:
            status = path.stat()
        except OSError as error:
            raise self._unreadable(error) from error
        self.size, self._identity = status.st_size, _identity(status)

    def require(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise self.damage(
                f"is cut off or damaged: it has {self.size:,} bytes, but bytes {offset:,} to "
                f"{offset + length:,} are needed"
            )

    def damage(self, problem: str) -> Damage:
        """The exception for `problem`, or for a failed download if the file is only that."""
        head = self.read(0, min(self.size, HEAD_BYTES)).tobytes()
        found = identify(head)._replace(size=self.size)
        if found.kind in PLACEHOLDERS:
            problem = f"is {found.description('a part of a checkpoint')}"
            return Damage(problem, self.path, found.kind.advice)
        return Damage(problem, self.path)

    def read(self, offset: int, length: int) -> np.ndarray:
        """The bytes, in a new array that the caller may change."""
        self.require(offset, length)
        data = np.empty(length, np.uint8)
        try:
            with open(self._absolute, "rb") as file:
                file.seek(offset)
                is_whole = file.readinto(data.data) == length
                if not is_whole or _identity(os.fstat(file.fileno())) != self._identity:
                    raise Damage("has changed since it was opened", self.path)
        except OSError as error:
            raise self._unreadable(error) from error
        return data

    def _unreadable(self, error: OSError) -> Damage:
        if isinstance(error, FileNotFoundError):
            return Damage("is missing", self.path)
        return Damage(f"cannot be read ({error.strerror or error})", self.path)


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
