"""What the readers of all formats have in common."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np

from torchtfutil.base.errors import Error, as_named, suggestion
from torchtfutil.base.names import without_output_index
from torchtfutil.compat.formats.archive_paths import Unpacker
from torchtfutil.compat.formats.checkpoints.damage import Damage, reported

STRING = np.dtype(object)  # each element is a `bytes`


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


class CheckpointReader(Mapping[str, np.ndarray]):
    """A read-only mapping that fetches a tensor, and verifies it, each time one is asked for.

    `tensors` has every name, shape and dtype, from the index alone. The `get_*` and `has_tensor`
    methods are those of TensorFlow's reader.
    """

    format: str

    def __init__(self, path: str) -> None:
        self.path = as_named(path)
        self._unpacker: Unpacker | None = None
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
        if self._unpacker and self._unpacker.has_removed_files:
            raise Error(f"{self.path} was unpacked for a reader that is closed. Open it again.")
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
        """Release an .npz file, or remove the files that were unpacked from an archive."""
        if self._unpacker:
            self._unpacker.close()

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
