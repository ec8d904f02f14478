"""Static shapes: `Dimension` and `TensorShape` for the source, plain tuples for the ops."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torchtfutil.base.pickled_names import pickled_by_name
from torchtfutil.compat.ir.exposed import Exposed, names

Dims = tuple[int | None, ...]
Shape = Dims | None  # None when even the rank is unknown
Sizes = Sequence[int]  # as a kernel gets them, at run time

#: In the names of the nodes that refuse a size which a graph file cannot follow.
SIZE_CHECK = "saved_size_check"


class ShapeConflict(ValueError):
    pass


def _on_values(function: Callable[[int, int], Any], wrap: bool = True, swap: bool = False) -> Any:
    def method(self: "Dimension", other: Any) -> Any:
        try:
            other = Dimension(other)
        except (TypeError, ValueError):
            return NotImplemented
        a, b = (other.value, self.value) if swap else (self.value, other.value)
        result = None if a is None or b is None else function(a, b)
        return Dimension(result) if wrap else result

    return method


@pickled_by_name
class Dimension(Exposed):
    """A size that may be unknown. Whatever involves an unknown size is unknown too."""

    __slots__ = ("value",)
    EXPOSED = names("value is_compatible_with merge_with")

    def __init__(self, value: Any) -> None:
        value = value.value if isinstance(value, Dimension) else value
        self.value: int | None = None if value is None else int(value)
        if self.value is not None and (self.value < 0 or self.value != value):
            raise ValueError(f"{value!r} is not a valid dimension")

    def is_compatible_with(self, other: Any) -> bool:
        return (self == other) is not False

    def merge_with(self, other: Any) -> "Dimension":
        return Dimension(known_rank(merge((self.value,), (Dimension(other).value,)))[0])

    def __index__(self) -> int:
        if self.value is None:
            raise TypeError("a dimension that is not known until run time cannot be an integer")
        return self.value

    __int__ = __index__
    __add__ = __radd__ = _on_values(operator.add)
    __mul__ = __rmul__ = _on_values(operator.mul)
    __sub__, __rsub__ = _on_values(operator.sub), _on_values(operator.sub, swap=True)
    __mod__, __rmod__ = _on_values(operator.mod), _on_values(operator.mod, swap=True)
    __floordiv__ = _on_values(operator.floordiv)
    __rfloordiv__ = _on_values(operator.floordiv, swap=True)
    __eq__, __ne__ = _on_values(operator.eq, wrap=False), _on_values(operator.ne, wrap=False)
    __lt__, __le__ = _on_values(operator.lt, wrap=False), _on_values(operator.le, wrap=False)
    __gt__, __ge__ = _on_values(operator.gt, wrap=False), _on_values(operator.ge, wrap=False)

    def __repr__(self) -> str:
        return f"Dimension({self.value})"

    def __str__(self) -> str:
        return "?" if self.value is None else str(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dimension, (self.value,)


@pickled_by_name
class TensorShape(Exposed):
    __slots__ = ("sizes",)
    EXPOSED = names(
        "rank ndims dims as_list num_elements is_fully_defined is_compatible_with merge_with "
        "concatenate with_rank with_rank_at_least with_rank_at_most assert_has_rank "
        "assert_is_compatible_with assert_is_fully_defined"
    )

    def __init__(self, dims: Any) -> None:
        self.sizes: Shape = as_shape(dims)

    @property
    def rank(self) -> int | None:
        return None if self.sizes is None else len(self.sizes)

    ndims = rank

    @property
    def dims(self) -> list[Dimension] | None:
        return None if self.sizes is None else list(self)

    def as_list(self) -> list[int | None]:
        return list(known_rank(self.sizes))

    def num_elements(self) -> int | None:
        return element_count(self.sizes)

    def is_fully_defined(self) -> bool:
        return self.num_elements() is not None

    def is_compatible_with(self, other: Any) -> bool:
        try:
            self.merge_with(other)
        except ShapeConflict:
            return False
        return True

    def merge_with(self, other: Any) -> "TensorShape":
        return TensorShape(merge(self.sizes, as_shape(other)))

    def with_rank(self, rank: int) -> "TensorShape":
        return self.merge_with([None] * min(rank, 255))

    def with_rank_at_least(self, rank: int) -> "TensorShape":
        if self.rank is not None and self.rank < rank:
            raise ValueError(f"shape {self} must have a rank of at least {rank}")
        return self

    def with_rank_at_most(self, rank: int) -> "TensorShape":
        if self.rank is not None and self.rank > rank:
            raise ValueError(f"shape {self} must have a rank of at most {rank}")
        return self

    def assert_is_fully_defined(self) -> None:
        if not self.is_fully_defined():
            raise ValueError(f"shape {self} is not fully defined")

    assert_is_compatible_with, assert_has_rank = merge_with, with_rank

    def concatenate(self, other: Any) -> "TensorShape":
        sizes = as_shape(other)
        return TensorShape(None if self.sizes is None or sizes is None else self.sizes + sizes)

    __add__ = concatenate

    def __radd__(self, other: Any) -> "TensorShape":
        return TensorShape(other).concatenate(self)

    def __len__(self) -> int:
        return len(known_rank(self.sizes))

    def __bool__(self) -> bool:
        return self.sizes is not None

    def __iter__(self) -> Iterator[Dimension]:
        return map(Dimension, known_rank(self.sizes))

    def __getitem__(self, key: Any) -> Any:
        if self.sizes is not None and type(key) is int and not -len(self) <= key < len(self):
            raise IndexError(f"shape {self} has no axis {key}")
        part = None if self.sizes is None else self.sizes[key]
        return TensorShape(part) if isinstance(key, slice) else Dimension(part)

    def __eq__(self, other: object) -> bool:
        try:
            return self.dims == TensorShape(other).dims
        except (TypeError, ValueError):
            return False

    def __repr__(self) -> str:
        return f"TensorShape({self.dims})"

    def __str__(self) -> str:
        return "<unknown>" if self.sizes is None else str(self.sizes).replace("None", "?")

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorShape, (self.sizes,)


def as_shape(dims: Any) -> Shape:
    if dims is None or isinstance(dims, TensorShape):
        return None if dims is None else dims.sizes
    sizes = dims if isinstance(dims, Iterable) else [dims]
    return tuple(Dimension(size).value for size in sizes)


class UnknownRank(ValueError):
    """A program's op is then traced when it runs."""


def known_rank(shape: Shape) -> Dims:
    if shape is None:
        raise UnknownRank("a tensor's rank is unknown here; call set_shape on each input first")
    return shape


def element_count(shape: Shape) -> int | None:
    return None if shape is None or None in shape else math.prod(shape)  # type: ignore[arg-type]


def merge(a: Shape, b: Shape) -> Shape:
    """All that is known from two descriptions of one tensor."""
    if a is None or b is None:
        return b if a is None else a
    pairs = list(zip(a, b, strict=False))
    if len(a) != len(b) or any(x != y and None not in (x, y) for x, y in pairs):
        raise ShapeConflict(f"shapes {list(a)} and {list(b)} do not agree")
    return tuple(y if x is None else x for x, y in pairs)


def common(a: Shape, b: Shape) -> Shape:
    """What is known of a tensor that may have either shape."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def broadcast(a: Shape, b: Shape) -> Shape:
    if a is None or b is None:
        return None
    sizes = []
    for x, y in itertools.zip_longest(reversed(a), reversed(b), fillvalue=1):
        fixed = {x, y} - {1, None}
        if len(fixed) > 1:
            raise ValueError(f"shapes {list(a)} and {list(b)} cannot be broadcast together")
        sizes.append(fixed.pop() if fixed else 1 if x == y == 1 else None)
    return tuple(reversed(sizes))


def positive_axis(axis: Any, rank: int) -> int:
    axis = operator.index(axis)
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank
