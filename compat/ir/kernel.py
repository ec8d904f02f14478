"""A kernel is a function that a node calls. Its record says all that other code needs to know.

The defaults are right for any pure function. A fuller record only makes graphs faster, and exports
easier to read.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import torch
from torch import fx

Function = TypeVar("Function", bound=Callable[..., Any])


class Effect(enum.Enum):
    """A call with an effect is never worked out early, moved, merged or dropped by a pass."""

    NONE = enum.auto()
    RANDOM = enum.auto()  # draws from torch's global generator
    CHECK = enum.auto()  # only refuses bad values, so that an export leaves it out
    STATE = enum.auto()  # writes a variable or a summary, or runs a loop or autograd


class Continuity(enum.IntEnum):
    """What becomes of rounding noise in the operands. Each promises more than the one before."""

    JUMPS = 0  # noise can change the result by any amount, so the operands must be exact
    BOUNDED = 1  # continuous, but it may make a number of an infinity, as `tanh` does
    UNBOUNDED = 2  # continuous, and a result that depends on an infinity is not finite
    REARRANGES = 3  # it only moves or repeats the elements of one operand


class Cost(enum.IntEnum):
    FREE = 0  # a view or a lookup, whose result is not worth keeping between calls
    LINEAR = 1  # in the size of the operands
    STEEP = 2  # more than linear, so a stranger's file gets only small ones done while it loads
    WINDOWED = 3  # steep even for small operands, since a window or a padding can have any size


class Speller(Protocol):
    """What a spelling may ask of code generation. `s(value)` is the text for an argument."""

    node: fx.Node  # the call that is being spelled

    def __call__(self, value: Any) -> str: ...

    def spread(self, values: Sequence[Any]) -> str:
        """The values with commas between them."""

    def call(self, function: Any, *args: Any) -> str:
        """A call. A function of ours is copied into the export."""

    def name(self, function: Any) -> str: ...

    def options(self, **options: tuple[Any, int]) -> str:
        """Keywords from (value, default), with one number where all axes agree."""

    def dtype(self, declared: torch.dtype) -> torch.dtype:
        """The type that the export computes in."""

    def made_like(self, dtype: torch.dtype, sizes: Any = ()) -> str:
        """The arguments that give a new tensor its device and type."""

    def number(self, value: Any) -> Any:
        """The number in a scalar constant, and any other value as it is."""


@dataclass(frozen=True)
class Kernel:
    #: TensorFlow's type for a call, where the name that `emit` is given does not tell it.
    op: str = ""
    effect: Effect = Effect.NONE
    continuity: Continuity = Continuity.JUMPS
    #: The index of an operand at whose zero it is infinitely steep. Elsewhere it is continuous.
    pole: int | None = None
    cost: Cost = Cost.LINEAR
    #: The result can be many times as large as the operands: by the product of their sizes.
    repeats: bool = False
    differentiable: bool = True
    #: It reaches variables through the context. Its second argument is the path to their store.
    uses_variables: bool = False
    #: Its second operand may be a Python number.
    takes_number: bool = False
    #: The operands broadcast, and each element of the result depends on one element of each.
    pointwise: bool = False
    #: Each pixel of the result depends only on that pixel of the operands, in any channel.
    pixelwise: bool = False
    #: A 16-bit network runs it in float32: torch has no such kernel, or it works out positions.
    needs_float32: bool = False
    #: The host computes it for a GPU without float64: Apple's lack it or its derivative.
    lacking_on_mps: bool = False
    #: The index of an argument of which Python needs the value, so that the host had best know it.
    reads_operand: int | None = None
    #: How it writes over an operand: it takes `out=`, or it has a twin that works in place.
    takes_out: bool = False
    in_place: Callable[..., Any] | None = None
    #: The result never shares memory with an operand. A pointwise or pixelwise one need not say so.
    fresh: bool = False
    #: It gives sizes or statistics of its operand, whose memory can be reused afterwards.
    measures: bool = False
    #: Is given a `Speller` and the arguments, and returns the call as plain torch. Without a
    #: spelling, or where it returns None, the function's own text is copied into the export.
    spelling: Callable[..., str | None] | None = None
    #: What an error calls it, if no export can hold it.
    not_portable: str = ""


_PLAIN = Kernel()
_RECORDS: dict[Any, Kernel] = {}


def kernel(**traits: Any) -> Callable[[Function], Function]:
    """Gives a function its record. The keywords are the fields of `Kernel`."""

    def register(function: Function) -> Function:
        if function in _RECORDS:
            raise ValueError(f"{function.__name__} is declared twice")
        _RECORDS[function] = Kernel(**traits)
        return function

    return register


def spells(*functions: Callable[..., Any]) -> Callable[[Function], Function]:
    """Puts a spelling into the records of the kernels that stand just above it."""

    def register(spelling: Function) -> Function:
        _RECORDS.update({each: replace(kernel_of(each), spelling=spelling) for each in functions})
        return spelling

    return register


def declared_kernels() -> list[Any]:
    return list(_RECORDS)


def kernel_of(value: Any) -> Kernel:
    """The record of a function, or of the one that a node calls."""
    function = value.target if isinstance(value, fx.Node) else value
    return _RECORDS.get(function, _PLAIN) if callable(function) else _PLAIN
