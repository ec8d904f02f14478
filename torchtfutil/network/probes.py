"""Finding the output shapes of torch code by calling it on zeros of two sizes."""

import inspect
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from torchtfutil.base import keywords, modes
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, counted
from torchtfutil.base.keywords import CUSTOMARY_ARGUMENTS
from torchtfutil.base.precision import cover_derivatives, true_float32
from torchtfutil.network.body import Outputs, Shape, Template
from torchtfutil.network.module_modes import in_mode

# Pairs of (batch size, size of any other free axis). The second serves deep or grouping networks.
_ATTEMPTS = (((2, 32), (4, 64)), ((16, 256), (32, 512)))

Result = TypeVar("Result")


class GivenInputs(NamedTuple):
    """The user's `input_shapes` and `input_dtypes`."""

    shapes: Sequence[Shape]
    dtypes: Sequence[torch.dtype] | None


def probe(
    name: str,
    inputs: Sequence[Template],
    device: torch.device,
    call: Callable[[list[torch.Tensor]], Result],
) -> tuple[Result, Result]:
    failures = []
    for sizes in _ATTEMPTS:
        try:
            with torch.no_grad(), modes.holding(modes.probing, True):
                small, large = (call([_zeros(x, *size, device) for x in inputs]) for size in sizes)
            return small, large
        except Error:
            raise
        except Exception as error:
            failures.append(error)
    raise Error(
        f"{name} failed on zeros of input_shapes={[each.shape for each in inputs]}: "
        f"{type(failures[0]).__name__}: {failures[0]}. Check input_shapes and input_dtypes."
    ) from failures[0]


def describe(name: str, tensor: torch.Tensor) -> Template:
    return Template(name, list(tensor.shape), tensor.dtype)


def generalize(small: Template, large: Template) -> Template:
    """An axis whose size differs between the two probes is free."""
    pairs = zip(small.shape, large.shape, strict=False)
    return Template(small.name, [a if a == b else None for a, b in pairs], small.dtype)


def describe_outputs(name: str, result: Any) -> list[Template]:
    outputs = checked_outputs(name, result)
    if isinstance(outputs, torch.Tensor):
        return [describe("output", outputs)]
    labels = getattr(result, "_fields", [f"output{i}" for i in range(len(outputs))])
    return [describe(*pair) for pair in zip(labels, outputs, strict=True)]


def checked_outputs(name: str, result: Any) -> Outputs:
    if isinstance(result, torch.Tensor):
        return result
    if isinstance(result, tuple | list) and result and all(map(torch.is_tensor, result)):
        return result if isinstance(result, tuple) else tuple(result)
    is_sequence = isinstance(result, tuple | list)
    found = [type(each).__name__ for each in result] if is_sequence else type(result).__name__
    raise Error(f"{name} must return a tensor or a flat tuple of tensors, but returned {found}.")


def input_templates(
    name: str,
    function: Callable[..., Any],
    given: Container[str],
    inputs: GivenInputs,
    default_dtype: torch.dtype = torch.float32,
) -> list[Template]:
    """Inputs are named after the function's leading parameters."""
    shapes, dtypes = inputs.shapes, inputs.dtypes or [default_dtype] * len(inputs.shapes)
    parameters = list(inspect.signature(function).parameters.values())
    leading = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.name not in given]
    required = [p.name for p in leading if p.default is p.empty]
    unlimited = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    if len(shapes) < len(required) or (len(shapes) > len(leading) and not unlimited):
        raise Error(
            f"{name} takes {counted(len(required), 'input')} ({', '.join(required)}), but "
            f"input_shapes has {counted(len(shapes), 'shape')}."
        )
    names = [p.name for p in leading] + [f"input{i}" for i in range(len(leading), len(shapes))]
    return [Template(n, list(s), d) for n, s, d in zip(names, shapes, dtypes, strict=False)]


def call_in_mode(
    name: str,
    module: nn.Module,
    function: Callable[..., Any],
    inputs: Sequence[torch.Tensor],
    kwargs: Mapping[str, Any],
    inference: bool,
) -> Outputs:
    """`is_training` sets the module's mode for one call. Without it, `run` evaluates."""
    training = kwargs.get("is_training", False if inference else None)
    if kwargs:
        signature = inspect.signature(function)
        takes_any = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
        dropped = () if takes_any else set(CUSTOMARY_ARGUMENTS) - signature.parameters.keys()
        kwargs = {key: value for key, value in kwargs.items() if key not in dropped}
        check_arguments(name, signature.bind_partial, *inputs, **kwargs)
    with nullcontext() if training is None else in_mode(module, bool(training)), true_float32():
        result = keywords.call_watched(module, function, inputs, kwargs, f"this call of {name}")
    outputs = checked_outputs(name, result)
    cover_derivatives(module, inputs, outputs)
    return outputs


def check_arguments(name: str, bind: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    try:
        bind(*args, **kwargs)
    except TypeError as error:
        raise Error(f"The arguments do not fit {name}: {error}.") from error


@contextmanager
def buffers_preserved(module: nn.Module) -> Iterator[None]:
    """Looking at a network must not advance its counters and running statistics."""
    buffers = [b for b in module.buffers() if not nn.parameter.is_lazy(b)]
    with claim(writes=[*module.modules(), *buffers]):
        saved = [b.clone() for b in buffers]
        try:
            yield
        finally:
            for buffer, value in zip(buffers, saved, strict=True):
                buffer.data.copy_(value)


def _zeros(template: Template, batch: int, other: int, device: torch.device) -> torch.Tensor:
    sizes = [(other if i else batch) if n is None else n for i, n in enumerate(template.shape)]
    return torch.zeros(sizes, dtype=template.dtype, device=device)
