"""The classic faults of a port, each as changes to one call that may put it right.

None is believed until the port has run with it, and has then agreed with the original for longer.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from torchtfutil import layers
from torchtfutil.compat.kernels import window_kernels
from torchtfutil.porting.pairings import Reference
from torchtfutil.porting.recordings import Call, Change, Operand, Step, ancestors
from torchtfutil.porting.sketches import Sketch

_LAYERS = "torchtfutil.layers"
_USUAL_EPSILONS = [1e-3, 1e-5, 1e-6, 1e-8, 1e-12, 1e-4]
_USUAL_SLOPES = [0.2, 0.3, 0.1, 0.01]
_MOST_CONSTANTS = 8
_SAME_LAYERS = {
    "conv": "SameConv{}d",
    "conv_transpose": "SameConvTranspose{}d",
    "max_pool": "SameMaxPool",
    "avg_pool": "SameAvgPool",
}


class Remedy(NamedTuple):
    cause: str
    advice: str
    change: Change


@dataclass
class Scene:
    """What is known at a departure."""

    reference: Reference
    partners: Mapping[Step, Step]
    following: list[Step]  # the original's steps, from the last that agree
    #: What a step of the port gives if its call is changed.
    result: Callable[[Step, Change], Sketch | None]


def _with(**changes: Any) -> Change:
    return lambda call: call(**changes)


def _each(sizes: Any, rank: int) -> list[int]:
    listed = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    return listed * (rank // len(listed))


# Padding


def _padding(step: Step, scene: Scene) -> Iterator[Remedy]:
    if step.call.name == "pad":
        yield from _explicit_padding(step.call.named)
    if not (found := re.fullmatch(rf"({'|'.join(_SAME_LAYERS)})(\d)d", step.call.name)):
        return
    kind, rank = found[1], int(found[2])
    detail = " and does not count in the average" if kind == "avg_pool" else ""
    advice = (
        f"The original has SAME padding, which puts an odd pixel at the end{detail}. Use "
        f"{_LAYERS}.{_SAME_LAYERS[kind].format(rank)}, and give it no padding."
    )
    yield Remedy("padding", advice, partial(_same, kind, rank))
    if step.call.named.get("padding", 0) not in (0, (0,) * rank, [0] * rank):
        advice = "The original has VALID padding. Pass padding=0."
        yield Remedy("padding", advice, _with(padding=0))
    for mode in ("reflect", "replicate") if kind == "conv" else ():
        advice = f"The original does not pad with zeros. Pass padding_mode={mode!r}."
        yield Remedy("padding", advice, partial(_padded, mode, rank))


def _same(kind: str, rank: int, call: Call) -> torch.Tensor:
    given = call.named
    x, gaps = given["input"], _each(given.get("dilation", 1), rank)
    strides = _each(given.get("stride") or given.get("kernel_size", 1), rank)
    if kind == "conv":
        return call(input=window_kernels.pad_same(x, given["weight"], strides, gaps), padding=0)
    if kind == "conv_transpose":
        rest = given.get("bias"), strides, gaps, given.get("groups", 1)
        return layers.same_transposed(x, given["weight"], *rest)
    return window_kernels.pool(x, kind[:3], _each(given["kernel_size"], rank), strides, "SAME")


def _padded(mode: str, rank: int, call: Call) -> torch.Tensor:
    widths = [n for n in reversed(_each(call.named["padding"], rank)) for _ in range(2)]
    return call(input=torch.nn.functional.pad(call.named["input"], widths, mode), padding=0)


def _explicit_padding(given: dict[str, Any]) -> Iterator[Remedy]:
    pairs = list(zip(given["pad"][::2], given["pad"][1::2], strict=True))
    # The odd pixel is at the wrong end, or one too many or too few are before the values.
    moves: list[Any] = [lambda a, b: (b, a), lambda a, b: (a - 1, b), lambda a, b: (b, b)]
    for move in moves:
        widths = tuple(n for pair in pairs for n in (move(*pair) if any(pair) else pair))
        advice = f"Pad by {widths}, not by {tuple(given['pad'])}."
        if any(a < b for a, b in zip(widths[::2], widths[1::2], strict=True)):
            advice += f" That is SAME padding, which {_LAYERS} works out for any size."
        yield Remedy("padding", advice, _with(pad=widths))
    for mode in ("constant", "reflect", "replicate"):
        yield Remedy("padding", f"Pad with mode={mode!r}.", _with(mode=mode, value=None))


# The order of values


def _flatten_order(step: Step, scene: Scene) -> Iterator[Remedy]:
    shuffles = {"pixel_shuffle": layers.DepthToSpace, "pixel_unshuffle": layers.SpaceToDepth}
    if layer := shuffles.get(step.call.name):
        advice = f"TensorFlow orders the channels in another way. Use {_LAYERS}.{layer.__name__}."
        yield Remedy("channel order", advice, lambda c: layer(c.values[1])(c.values[0]))
    if step.call.name not in ("view", "reshape", "flatten", "unflatten"):
        return
    before, after = len(step.call.values[0].shape), step.shape
    if before == 4 and len(after) < 4:
        advice = "The rows and columns have changed places. Flatten x.movedim(1, 2)."
        yield Remedy("flatten order", advice, partial(_flattened, (1, 2), after))
    for side, move in (("last", (1, -1)), ("first", (-1, 1))):
        if before > max(len(after), 2):
            advice = f"The original flattens with the channels {side}. Flatten x.movedim{move}."
            yield Remedy("flatten order", advice, partial(_flattened, move, after))
        if len(after) > max(before, 2):
            sizes = tuple(torch.empty(after, device="meta").movedim(*move).shape)
            advice = (
                f"The original reshapes with the channels {side}. Use "
                f"x.reshape{(-1, *sizes[1:])}.movedim{move[::-1]}."
            )
            yield Remedy("flatten order", advice, partial(_unflattened, sizes, move[::-1]))


def _flattened(move: tuple[int, int], shape: Any, call: Call) -> torch.Tensor:
    return call.values[0].movedim(*move).reshape(shape)


def _unflattened(shape: Any, move: tuple[int, int], call: Call) -> torch.Tensor:
    return call.values[0].reshape(shape).movedim(*move).contiguous()


def _weights(step: Step) -> list[tuple[int, Operand]]:
    """The operands that are made of variables alone, with their places. A kernel comes first."""
    found = [(i, x) for i, x in enumerate(step.call.values) if getattr(x, "variables", ())]
    return sorted(found, key=lambda pair: -sum(size > 1 for size in pair[1].shape))


def _kernel_layout(step: Step, scene: Scene) -> Iterator[Remedy]:
    kernels = {place: (x.variables[0], x.shape) for place, x in _weights(step)}
    if step.call.name.startswith("conv"):  # a modulated kernel depends on the inputs too
        kernels.setdefault(1, ("weight", getattr(step.call.values[1], "shape", ())))
    for place, (name, shape) in kernels.items():
        for turn in _turns(shape):
            text = "".join(f".{method}{tuple(axes)}" for method, *axes in turn)
            advice = (
                f"{name} fits in either order, and has the wrong one. Use {name}{text} in its "
                "place."
            )
            yield Remedy("transposed kernel", advice, _on({place: partial(_turned, turn)}))


def _turns(shape: tuple[int, ...]) -> Iterator[list[Any]]:
    """The rearrangements that keep a shape, each as a list of methods with their arguments."""
    pairs = itertools.combinations(range(len(shape)), 2)
    swaps = [(a, b) for a, b in pairs if shape[a] == shape[b] > 1]
    yield from ([("transpose", *swap)] for swap in swaps)
    for first, second in itertools.combinations(swaps, 2):
        if set(first).isdisjoint(second):
            yield [("transpose", *first), ("transpose", *second)]
    if len(shape) > 3 and shape[-1] > 1:
        yield [("flip", -2, -1)]
        if shape == shape[:1] * 4:
            yield [("permute", 3, 2, 0, 1)]


def _turned(turn: list[Any], x: torch.Tensor) -> torch.Tensor:
    for method, *axes in turn:
        x = getattr(x, method)(*axes)
    return x


def _on(changes: dict[int, Any]) -> Change:
    return lambda call: call.mapped(changes)()


# Settings


def _resizing(step: Step, scene: Scene) -> Iterator[Remedy]:
    if step.call.name not in ("interpolate", "resize") or len(step.shape) != 4:
        return
    given = step.call.named
    if step.call.name == "resize":  # our own layer, whose size or factor stays as it is
        size = "..."
    elif factor := given.get("scale_factor"):
        size = f"scale_factor={factor}"
    else:
        size = f"size={step.shape[2:]}"
    own = given.get("mode", "nearest").removesuffix("-exact")
    for mode in sorted(("bilinear", "nearest", "bicubic", "area"), key=lambda x: x != own):
        for options in {}, {"align_corners": True}, {"half_pixel_centers": True}:
            if mode == "area" and "half_pixel_centers" in options:
                continue
            arguments = ", ".join([size, f"mode={mode!r}", *(f"{k}=True" for k in options)])
            advice = f"The original's samples lie elsewhere. Use {_LAYERS}.Resize({arguments})."
            layer = layers.Resize(step.shape[2:], None, mode, **options)
            yield Remedy("resize", advice, partial(lambda f, call: f(call.values[0]), layer))


def constants(step: Step, scene: Scene) -> Iterator[Remedy]:
    """An epsilon or a slope. The original's own numbers are tried first."""
    name, values = step.call.name, step.call.values
    if name == "leaky_relu":
        cause, keyword, usual, limit = "slope", "negative_slope", _USUAL_SLOPES, 1.0
    elif "norm" in name or name in ("add", "radd", "clamp", "clamp_min", "maximum"):
        cause, keyword, usual, limit = "epsilon", "eps", _USUAL_EPSILONS, 0.02
    else:
        return
    places = [i for i, x in enumerate(values) if 0 < _number(x) < limit]
    if name == "rms_norm" and not places:  # its epsilon is None unless it was given
        places = [i for i, x in enumerate(values) if x is None]
    if not places:
        return
    place = places[-1]  # an epsilon comes after a momentum
    numbers = (_number(x) for each in scene.following for x in each.call.values)
    theirs = list(dict.fromkeys(float(f"{x:.6g}") for x in numbers if 0 < x < limit))
    for value in dict.fromkeys([*theirs[:_MOST_CONSTANTS], *usual]):
        use = f"Pass {keyword}={value:g}" if cause == "slope" or "norm" in name else "Use that"
        advice = f"The original's {cause} is {value:g}, not {_number(values[place]):g}. {use}."
        yield Remedy(cause, advice, _on({place: partial(_like, value)}))


def _number(value: Any) -> float:
    number = value.number if isinstance(value, Operand) else value
    return number if isinstance(number, float) else 0.0


def _like(number: float, old: Any) -> Any:
    return torch.full_like(old, number) if isinstance(old, torch.Tensor) else number


def _statistics(step: Step, scene: Scene) -> Iterator[Remedy]:
    if step.call.name == "batch_norm" and step.call.named.get("running_mean") is not None:
        advice = (
            "The original uses the statistics of the batch, not the moving ones. Pass "
            "track_running_stats=False."
        )
        change = _with(running_mean=None, running_var=None, training=True)
        yield Remedy("batch statistics", advice, change)


def _forget_bias(step: Step, scene: Scene) -> Iterator[Remedy]:
    places = [i for i, x in _weights(step) if "bias_ih" in x.variables[0]]
    for shift, value in ((-1, 0), (1, 1)) if step.call.name in ("lstm", "lstm_cell") else ():
        advice = (
            f"The original's forget gate has a bias that is {'lower' if shift < 0 else 'higher'} "
            f"by 1. Pass forget_bias={ ({step.name: value} if step.name else value) } to restore."
        )
        yield Remedy("forget bias", advice, _on(dict.fromkeys(places, partial(_forgetting, shift))))


def _forgetting(shift: int, bias: torch.Tensor) -> torch.Tensor:
    return bias + bias.new_tensor([0, shift, 0, 0]).repeat_interleave(len(bias) // 4)


# Gains


def _gains(step: Step, scene: Scene) -> Iterator[Remedy]:
    """Factors, or a number to add, with which the result would equal a tensor of the original."""
    if not ((result := scene.result(step, Call.__call__)) and result.is_telling):
        return
    weights = [] if "norm" in step.call.name else _weights(step)
    no_kernel = scene.result(step, _on({weights[0][0]: torch.zeros_like})) if weights else None
    # To reach a tensor from before its own partner, a gain would undo what is right.
    behind = ancestors([scene.partners[step]] if step in scene.partners else [])
    found: dict[str, Remedy] = {}
    for other, target in scene.reference.as_large_as(result):
        if other in behind:
            continue
        fit = partial(_factors, target, scene.reference.limits[other])
        biases = no_kernel.arranged_as(target) if no_kernel else itertools.repeat(None)
        for y, bias in zip(result.arranged_as(target), biases, strict=False):
            if remedy := _fitted(step, weights, fit, y, bias):
                found.setdefault(remedy.advice, remedy)
    yield from found.values()


def _fitted(
    step: Step,
    weights: list[tuple[int, Operand]],
    fit: Callable[..., list[float]],
    y: torch.Tensor,
    bias: torch.Tensor | None,
) -> Remedy | None:
    """The simplest remedy that fits. `y` is the result, and `bias` what a zero kernel leaves."""
    result = f"the result of {step.call.name}"
    if bias is not None and (gains := fit([y - bias], bias)):
        return _scaled(weights[:1], gains)
    if gains := fit([y], 0):
        advice = f"The original multiplies {result} by {_explained(gains[0])}. Do so too."
        return None if _is_one(gains[0]) else Remedy("gain", advice, lambda c: c() * gains[0])
    if bias is not None and len(weights) == 2 and (gains := fit([y - bias, bias], 0)):
        # A factor of 0 for the bias only finds the original's tensor from before its bias.
        return _scaled(weights, [gains[0], gains[1] if abs(gains[1]) > 1e-4 else 1])
    if offsets := fit([torch.ones_like(y)], y):
        advice = f"The original adds {offsets[0]:.7g} to {result}. Do so too."
        return Remedy("offset", advice, lambda c: c() + offsets[0])
    return None


def _is_one(gain: float) -> bool:
    return abs(gain - 1) <= 1e-4


def _factors(target: Sketch, limit: float, parts: list[torch.Tensor], rest: Any) -> list[float]:
    """The factors with which the parts and `rest` add up to the target, or an empty list."""
    columns = torch.stack([each.flatten() for each in parts], 1).double()
    wanted = (target.values - rest).flatten().double()
    if len(wanted) <= len(parts) or not (columns.sum() + wanted.sum()).isfinite():
        return []
    gains = torch.linalg.pinv(columns.T @ columns) @ (columns.T @ wanted)
    is_close = (columns @ gains - wanted).abs().max() <= limit * target.peak
    # A gain of 0 would only show that the original has the tensor from before this call too.
    has_effect = (columns[:, 0] * gains[0]).abs().max() > 10 * limit * target.peak
    return [_shortest(each) for each in gains.tolist()] if is_close and has_effect else []


def _shortest(gain: float) -> float:
    return short if math.isclose(short := float(f"{gain:.3g}"), gain, rel_tol=5e-6) else gain


def _scaled(weights: list[tuple[int, Operand]], gains: list[float]) -> Remedy | None:
    factors = [(i, x, g) for (i, x), g in zip(weights, gains, strict=True) if not _is_one(g)]
    if not factors:
        return None
    named = " and ".join(f"{x.variables[0]} by {_explained(g, x.shape)}" for _, x, g in factors)
    advice = f"The original multiplies {named}. Do so in forward, or once after restore."
    return Remedy("gain", advice, _on({i: partial(torch.mul, other=g) for i, _, g in factors}))


def _explained(gain: float, shape: tuple[int, ...] = ()) -> str:
    """With the formula of an equalised learning rate, if it is one."""
    fans = {1, *(math.prod(shape) // size for size in shape)}
    for top, fan in itertools.product((2, 1), sorted(fans)):
        if math.isclose(gain, math.sqrt(top / fan), rel_tol=1e-5):
            return f"{gain:.7g}, which is sqrt({f'{top} / {fan}' if fan > 1 else top})"
    return f"{gain:.7g}"


Kind = Callable[[Step, Scene], Iterator[Remedy]]
#: After these faults a result may still equal a tensor of the original, or nearly so.
HIDDEN: tuple[Kind, ...] = (_flatten_order, constants, _statistics)
ALL: tuple[Kind, ...] = (_padding, _resizing, _kernel_layout, *HIDDEN, _forget_bias, _gains)
#: Beside another fault.
SECOND: tuple[Kind, ...] = (_padding, _kernel_layout, _gains)
#: For the last step that agrees, after which the original may apply a gain.
AFTERWARDS: tuple[Kind, ...] = (_gains,)
