"""`tf.Print`, `tf.print` and `tf.strings.format`, with TensorFlow's layouts."""

import itertools
import pprint
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchtfutil.base.structures import map_leaves
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.kernels.string_values import Strings, as_bytes, strings
from torchtfutil.compat.ops import types
from torchtfutil.compat.scripts.data.string_names import program_op
from torchtfutil.compat.scripts.graph.array_values import to_array
from torchtfutil.compat.scripts.graph.host_calls import host_operation
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.trace import Operation, Tensor, convert, emit, tracer

_ESCAPES = {code: f"\\{code:03o}" for code in (*range(32), 127)}
_ESCAPES |= {0xDC00 + code: f"\\{code:03o}" for code in range(128, 256)}  # what is no UTF-8
_ESCAPES |= {ord(a): f"\\{b}" for a, b in zip("\n\r\t\"'\\", "nrt\"'\\", strict=True)}
_GAP = "\ue000"  # a private character, which stands for a tensor in a template


def _element_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape").translate(_ESCAPES)
    if value.dtype.kind in "biu":
        return str(int(value))
    short, full = (15, 17) if value.dtype == np.float64 else (6, 9)
    text = f"{value.item():.{short}g}"
    return text if value.dtype.type(text) == value else f"{value.item():.{full}g}"


def _array(value: Any) -> np.ndarray:
    return to_array(value, dtypes.as_dtype(value.dtype))


def _leading_text(array: np.ndarray, count: int, is_inner: bool = False) -> str:
    """The first `count` elements."""
    more = "..." if array.size > count else ""
    if array.ndim <= 1:
        return " ".join(map(_element_text, array.reshape(-1)[:count])) + more
    size = array[:1].size
    shown = range(min(len(array), -(-count // size))) if size else ()
    rows = "".join(f"[{_leading_text(array[row], count - row * size, True)}]" for row in shown)
    return rows if is_inner else rows + more


def _abridged(array: np.ndarray, count: int, depth: int = 1) -> str:
    """The first and the last `count` along each axis."""
    if array.ndim == 0:
        text = _element_text(array[()])
        return f'"{text}"' if array.dtype == object else text
    is_whole = not 0 <= 2 * count < len(array)
    shown = range(len(array)) if is_whole else [*range(count), None, *range(-count, 0)]
    parts = (
        "..." if row is None else _abridged(array[row, ...], count, depth + 1) for row in shown
    )
    gap = "\n" * (array.ndim - 1) + " " * (depth if array.ndim > 1 else 1)
    return f"[{gap.join(parts)}]"


def _filled(pieces: Sequence[str], values: Sequence[Any], count: int) -> Strings:
    texts = [_abridged(_array(value), count) for value in values]
    return strings("".join(itertools.chain(*zip(pieces, [*texts, ""], strict=True))))


@program_op("tensorflow.strings", "format")
def format_(
    template: str, inputs: Any, placeholder: str = "{}", summarize: int = 3, name: str | None = None
) -> Tensor:
    values = [convert(each) for each in ([inputs] if isinstance(inputs, Tensor) else inputs)]
    if len(pieces := template.split(placeholder)) != len(values) + 1:
        raise ValueError(f"The template has {len(pieces) - 1} places for {len(values)} tensors.")
    args = (_filled, pieces, values, int(summarize))
    return emit("StringFormat", *args, shape=(), dtype=dtypes.string, name=name)


@program_op("tensorflow", "Print")
def print_and_pass(
    input_: Any,
    data: Any,
    message: Any = None,
    first_n: Any = None,
    summarize: Any = None,
    name: str | None = None,
) -> Tensor:
    def show(state: SessionState, *values: Any) -> None:
        if first_n is not None and 0 <= first_n <= next(state.resource(show, itertools.count)):
            return
        count = 3 if summarize is None else summarize if summarize >= 0 else sys.maxsize
        shown = "".join(f"[{_leading_text(_array(value), count)}]" for value in values)
        print(as_bytes(message or "").decode(errors="replace") + shown, file=sys.stderr)

    printing = host_operation("PrintV2", show, *map(convert, data), is_continuous=True)
    return types.identity_after([tracer.current().node_of(printing)], input_, name or "Print")


@program_op("tensorflow", "print")
def print_operation(
    *inputs: Any,
    output_stream: Any = None,
    summarize: int = 3,
    sep: str = " ",
    end: str = "\n",
    name: str | None = None,
) -> Operation:
    if output_stream not in (None, sys.stdout, sys.stderr):
        supervisor.unsupported("tf.print to anything but sys.stdout and sys.stderr")
    # By name, since a program's logger may take the stream's place later.
    stream, tensors = "stdout" if output_stream is sys.stdout else "stderr", list[Tensor]()

    class Place:
        """Notes its tensor when it is printed, which for a dict is in the order of the keys."""

        def __init__(self, x: Tensor) -> None:
            self.x = x

        def __repr__(self) -> str:
            tensors.append(self.x)
            return _GAP

    def template(value: Any) -> str:
        marked = map_leaves(lambda x: Place(x) if isinstance(x, Tensor) else x, value)
        return value if isinstance(value, str) else pprint.saferepr(marked)

    def show(state: SessionState, text: Strings) -> None:
        print(text.item().decode(errors="replace"), end=end, file=getattr(sys, stream), flush=True)

    first = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], Tensor) else None
    if first is None or (first.static_shape, first.dtype) != ((), dtypes.string):
        first = format_(sep.join(map(template, inputs)), tensors, _GAP, summarize)
    return host_operation("PrintV2", show, first, name=name)
