"""The records of torch's and Python's own functions, where they serve as kernels."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from torchtfutil.compat.ir.fx_nodes import dims
from torchtfutil.compat.ir.kernel import Continuity, Cost, Speller, kernel


def _infix(symbol: str) -> Callable[..., str]:
    def spell(s: Speller, a: Any, b: Any) -> str:
        # One side must stay a tensor.
        if s.number(a) is a:
            b = s.number(b)
        elif isinstance(b, fx.Node):
            a = s.number(a)
        return f"{s(a)} {symbol} {s(b)}"

    return spell


def _name(s: Speller) -> str:
    return getattr(s.node.target, "__name__", "")


def _method(s: Speller, x: fx.Node, *args: Any) -> str:
    return f"{s(x)}.{_name(s)}({', '.join(map(s, args))})"


def _per_axis(s: Speller, x: fx.Node, values: Any) -> str:
    is_repeat = s.node.target is torch.tile and len(values) == len(dims(x))
    return f"{s(x)}.{'repeat' if is_repeat else _name(s)}({s.spread(values)})"


def spell_reduction(s: Speller, x: fx.Node, axes: Any, keepdims: bool = False) -> str:
    chosen = s(axes[0] if len(axes) == 1 else axes)
    return f"{s(x)}.{_name(s)}({chosen}{', keepdim=True' * keepdims})"


def _index(s: Speller, x: fx.Node, key: Any) -> str:
    def entry(each: Any) -> str:
        if not isinstance(each, slice):
            return s(each)
        bounds = (each.start, each.stop, each.step)
        return ":".join("" if bound is None else s(bound) for bound in bounds)

    entries = list(key) if isinstance(key, tuple) else [key]
    while len(entries) > 1 and entries[-1] == slice(None) and ... not in entries:
        entries.pop()
    return f"{s(x)}[{', '.join(map(entry, entries)) or '()'}]"


def _declare(*functions: Any, **traits: Any) -> None:
    for each in functions:
        kernel(**traits)(each)


_rearranging = partial(_declare, continuity=Continuity.REARRANGES)
_unbounded = partial(_declare, continuity=Continuity.UNBOUNDED)
_bounded = partial(_declare, continuity=Continuity.BOUNDED)
_OUT = {"pointwise": True, "takes_out": True}

# Arrangement
_rearranging(torch.squeeze, torch.broadcast_to)
_rearranging(torch.transpose, spelling=_method)
_rearranging(torch.unsqueeze, cost=Cost.FREE, spelling=_method)
_rearranging(torch.detach, cost=Cost.FREE, differentiable=False, spelling=_method)
_rearranging(torch.permute, cost=Cost.FREE, spelling=_per_axis)
_rearranging(operator.getitem, cost=Cost.FREE, spelling=_index)
_rearranging(torch.tile, repeats=True, spelling=_per_axis)
_unbounded(torch.cat, torch.stack, torch.roll, torch.gather, torch.where, torch.repeat_interleave)
_unbounded(torch.narrow, spelling=_method)
_declare(torch.flip, spelling=_method)

# Arithmetic
_unbounded(torch.add, **_OUT, takes_number=True, spelling=_infix("+"))
_unbounded(torch.sub, **_OUT, takes_number=True, spelling=_infix("-"))
_unbounded(torch.mul, **_OUT, takes_number=True, spelling=_infix("*"))
_declare(torch.div, **_OUT, pole=1, takes_number=True, spelling=_infix("/"))
_declare(torch.pow, pole=0, takes_number=True)
_unbounded(torch.square, **_OUT, spelling=_method)
_unbounded(torch.neg, torch.abs, **_OUT)
_unbounded(torch.sin, torch.cos)
_bounded(torch.exp, torch.tanh, torch.sigmoid, **_OUT)
_declare(torch.addcmul, torch.clamp, **_OUT)
_declare(torch.eq, spelling=_infix("=="))
_declare(torch.ne, spelling=_infix("!="))
_declare(torch.lt, spelling=_infix("<"))
_declare(torch.le, spelling=_infix("<="))
_declare(torch.gt, spelling=_infix(">"))
_declare(torch.ge, spelling=_infix(">="))

# Activations
_unbounded(F.leaky_relu, pointwise=True, in_place=F.leaky_relu_)
_bounded(torch.relu, pointwise=True, in_place=torch.relu_)
_bounded(F.silu, F.softplus, pointwise=True)
_bounded(F.relu6, F.softsign, F.logsigmoid, torch.erf)

# Sums and products
_bounded(torch.softmax, torch.log_softmax, torch.logsumexp)
_unbounded(torch.sum, spelling=spell_reduction)
_unbounded(torch.matmul, cost=Cost.STEEP, fresh=True, spelling=_infix("@"))
_unbounded(torch.addmm, cost=Cost.STEEP, fresh=True)
_unbounded(torch.einsum, torch.tensordot, cost=Cost.STEEP)
# Only those in use: a graph file may name whatever is declared, and give it any arguments.
_LINALG = ("cholesky", "cross", "det", "inv", "matrix_exp", "solve", "svdvals")
_RARE = {"needs_float32": True, "lacking_on_mps": True}
_declare(*(getattr(torch.linalg, each) for each in _LINALG), cost=Cost.STEEP, **_RARE)
_declare(torch.special.i1, torch.special.i1e, torch.special.zeta, needs_float32=True)
_declare(torch.igamma, torch.igammac, torch.angle, needs_float32=True)

# Sizes, which are Python's integers
_declare(operator.add, spelling=_infix("+"))
_declare(operator.sub, spelling=_infix("-"))
_declare(operator.mul, spelling=_infix("*"))
_declare(operator.floordiv, spelling=_infix("//"))
_declare(operator.mod, spelling=_infix("%"))
_declare(min, spelling=lambda s, a, b: s.call(torch.sym_min, a, b))
_declare(max, spelling=lambda s, a, b: s.call(torch.sym_max, a, b))
_declare(len, differentiable=False)
