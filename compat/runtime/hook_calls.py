"""The kernels that call a hooked child. torch runs the hooks, around a part of the graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from torchtfutil.base import modes
from torchtfutil.base.arrays import as_strings, as_type, fits
from torchtfutil.base.errors import Error, counted
from torchtfutil.compat.ir.blocks import Block, Context, Path
from torchtfutil.compat.ir.shapes import Shape
from torchtfutil.compat.kernels.autograd_kernels import handed_out
from torchtfutil.compat.kernels.string_values import Strings, for_caller
from torchtfutil.compat.runtime.arguments import KWARGS, Slot, freeze
from torchtfutil.compat.runtime.layer_modules import pending


class HookFailure(Exception):
    """Carries a hook's own exception past the blocks, which would take it for a kernel's."""


@dataclass(frozen=True)
class ComponentCall:
    """How the source has called a component."""

    path: Path
    input_count: int
    kwargs: Mapping[str, Any]  # with a `Slot` for each tensor
    unread: frozenset[str]
    shapes: Sequence[Shape]  # of the outputs
    returns_tuple: bool


def call_layer(
    context: Context, name: str, rank: int, block: Block, entering: Sequence[Any], *others: Any
) -> tuple[Any, ...]:
    """`block` gives the layer's output, and then the other values that are used after it."""
    store: Any = context.owner(())
    title, runs = f"layer {name} of {store.network_name}", []
    places = [i for i, x in enumerate(entering) if torch.is_tensor(x) and x.ndim]
    places.sort(key=lambda index: entering[index].ndim != rank)  # the features come first
    inputs = [entering[index] for index in places]

    def compute(*given: Any) -> Any:
        changed = dict(zip(places, _like(inputs, given, "input", title), strict=True))
        values = (changed.get(index, x) for index, x in enumerate(entering))
        runs.append(block(context, *values, *others))
        return _copy(runs[-1][0])

    result = _call(store.layer(name), compute, inputs, {})
    if not runs:  # its `forward` was replaced
        compute(*inputs)
    return *_like(runs[0][:1], [result], "output", title), *runs[0][1:]


def call_component(
    context: Context, call: ComponentCall, block: Block, *operands: Any
) -> tuple[Any, ...]:
    """The operands are the inputs, and then the tensors among the keywords."""
    module, runs = context.owner(call.path), list[Sequence[Any]]()
    title, inputs = f"component {module.network_name}", operands[: call.input_count]
    arguments = [*map(_copy, operands[call.input_count :])]
    supplied = iter(arguments)
    kwargs = KWARGS.map(lambda x: next(supplied) if isinstance(x, Slot) else x, call.kwargs)
    kwargs = {key: value for key, value in kwargs.items() if key not in call.unread}
    traced_for = freeze(kwargs, by_identity=True)

    def compute(*given: Any, **chosen: Any) -> Any:
        is_alike = [getattr(x, "shape", None) for x in given] == [x.shape for x in inputs]
        if is_alike and freeze(chosen, by_identity=True) == traced_for:
            runs.append(block(context, *_like(inputs, given, "input", title), *arguments))
            outputs = tuple(map(_copy, runs[-1]))
            return outputs if call.returns_tuple else outputs[0]
        with modes.holding(pending, None):  # what a hook has changed needs a trace of its own
            result = module.forward(*given, **chosen)
        shapes = [y.shape for y in _several(result)]
        if is_alike and len(shapes) == len(call.shapes) and all(map(_fits, call.shapes, shapes)):
            runs.append(_several(result))
        return result

    result = _call(module, compute, inputs, kwargs)
    if not runs:  # only the call as it was traced can tell what the graph goes on with
        runs.append(block(context, *operands))
    return _like(runs[0], _several(result), "output", title)


def _call(
    module: nn.Module, compute: Callable[..., Any], inputs: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    try:
        with modes.holding(pending, (module, compute)):
            return module(*map(_copy, inputs), **kwargs)
    except (Error, HookFailure):
        raise
    except Exception as error:
        raise HookFailure(error) from None


def _copy(x: Any) -> Any:
    """A hook may keep it or work in place, and it may be a view of a variable or a constant."""
    return for_caller(handed_out(x))


def _several(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]


def _fits(expected: Shape, shape: Sequence[int]) -> bool:
    return expected is None or fits(expected, shape)


def _like(originals: Sequence[Any], given: Sequence[Any], kind: str, title: str) -> tuple[Any, ...]:
    """What hooks have left, in the types and on the devices that the graph goes on with."""
    if len(given) != len(originals):
        raise Error(
            f"The {title} has {counted(len(originals), kind)}, but a hook has given {len(given)}."
        )
    what, results = f"The {kind} that a hook has given the {title}", list[Any]()
    for original, x in zip(originals, given, strict=True):
        if isinstance(original, Strings):
            x = Strings(as_strings(x, what))
        elif not torch.is_tensor(x):
            advice = " Use torch.as_tensor." * isinstance(x, np.ndarray)
            raise Error(f"{what} must be a tensor, not {type(x).__name__}.{advice}")
        if x.shape != original.shape:
            raise Error(
                f"{what} has shape {list(x.shape)}. The rest of the network was traced for the "
                f"shape that it had: {list(original.shape)}."
            )
        results.append(as_type(x, original.dtype, what).to(original.device))
    return tuple(results)
