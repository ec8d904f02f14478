"""The file of directions."""

from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from torchtfutil.base.errors import Error
from torchtfutil.drawing.latent_files import AnyPath, as_numbers, read_arrays, write_arrays

VERSION = 1
_MARK = "torchtfutil_directions"


@dataclass(eq=False)
class Directions:
    """Directions in W or Z, the strongest first, as `find_directions` gives them."""

    #: [count, layers, width], each of length 1. One layer stands for all. In Z: [count, *shape].
    components: Any
    stdevs: Any  #: The standard deviation along each, which is the unit of a walk.
    shares: Any  #: Each one's share of the whole variance.
    space: str  #: "w" or "z".
    shape: tuple[int, ...]  #: The `w_shape` of the network's `Painter`.

    def __post_init__(self) -> None:
        for name in ("components", "stdevs", "shares"):
            setattr(self, name, as_numbers(getattr(self, name), name, np.float32))
        self.space = str(self.space)
        self.shape = tuple(as_numbers(self.shape, "shape", np.int64).tolist())
        forms = [self.shape, (*self.shape[:-2], 1, self.shape[-1])][: 1 + (self.space == "w")]
        is_whole = self.stdevs.shape == self.shares.shape == (len(self),)
        if not (is_whole and self.space in ("w", "z") and self.components.shape[1:] in forms):
            raise Error("The components, stdevs, shares, space and shape do not fit each other.")

    def __len__(self) -> int:
        return len(self.components)

    def save(self, path: AnyPath) -> None:
        """Write an `.npz` file."""
        write_arrays(path, {_MARK: VERSION, **asdict(self)})

    @staticmethod
    def load(path: AnyPath) -> "Directions":
        """Read what `save` wrote."""
        arrays: dict[str, Any] = read_arrays(path, _MARK, VERSION)
        names = [each.name for each in fields(Directions)]
        if not arrays.keys() >= {_MARK, *names}:
            raise Error(f"{path} is no file of directions. `torchtfutil directions` writes one.")
        try:
            return Directions(*(arrays[name] for name in names))
        except Error as error:
            raise Error(f"{path} is no usable file of directions. {error}") from error
