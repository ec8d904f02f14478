"""How TensorFlow stores the cells of torch's recurrent layers, and what it calls them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from torchtfutil.checkpoints.axes import Shape
from torchtfutil.checkpoints.torch_layers import Destination, Values


class _Part(NamedTuple):
    """A stored variable: the torch tensors in it, and torch's numbers of its gates, in order.

    Two weights are joined along their inputs. Two biases are added, unless they are `stacked`.
    """

    attributes: tuple[str, ...]
    gates: tuple[int, ...]
    stacked: bool = False


_WEIGHTS, _BIASES = ("weight_ih", "weight_hh"), ("bias_ih", "bias_hh")
# Keras's CuDNNLSTM and CuDNNGRU hand each gate's memory to cuDNN, which reads it as torch does.
_KERAS_CUDNN = "keras_cudnn"


def _joined(*gates: int) -> dict[str, _Part]:
    return {"kernel": _Part(_WEIGHTS, gates), "bias": _Part(_BIASES, gates)}


def _keras(*gates: int, stacked: bool = False) -> dict[str, _Part]:
    return {
        "kernel": _Part(("weight_ih",), gates),
        "recurrent_kernel": _Part(("weight_hh",), gates),
        "bias": _Part(_BIASES, gates, stacked),
    }


# torch's gates are input, forget, candidate and output in an LSTM, and reset, update and candidate
# in a GRU. The keys here are the number of gates, the form, and the stored variable's name.
_FORMS = {
    1: {"joined": _joined(0), "keras": _keras(0)},
    3: {
        "keras": _keras(1, 0, 2, stacked=True),
        _KERAS_CUDNN: _keras(1, 0, 2, stacked=True),
        "cudnn": {
            "gates/kernel": _Part(_WEIGHTS, (0, 1)),
            "gates/bias": _Part(_BIASES, (0, 1)),
            "candidate/input_projection/kernel": _Part(("weight_ih",), (2,)),
            "candidate/input_projection/bias": _Part(("bias_ih",), (2,)),
            "candidate/hidden_projection/kernel": _Part(("weight_hh",), (2,)),
            "candidate/hidden_projection/bias": _Part(("bias_hh",), (2,)),
        },
    },
    4: {
        "joined": _joined(0, 2, 1, 3) | {"projection/kernel": _Part(("weight_hr",), (0,))},
        "keras": _keras(0, 1, 2, 3),
        _KERAS_CUDNN: _keras(0, 1, 2, 3, stacked=True),
    },
}
_FORGET_GATE = 1
_OLDER_NAMES = {"kernel": ("weights", "matrix", "w_0", "_kernel"), "bias": ("biases", "b", "_bias")}
# The scopes that TensorFlow puts between a recurrent layer and its variables.
_WRAPPER = re.compile(r".*(rnn|lstm|gru|cell|bidirectional|ward_layer).*|linear|[fb]w|l?\d+\w*")
_NUMBER = re.compile(r"(?:cell_?|l)?(\d+)(?:_reverse)?")
_BACKWARD = re.compile(r"bw|backward_.*|l\d+_reverse")
_ENDING = re.compile(r"(?:^|/)((?:gates/|candidate/(?:\w+_projection/)?|projection/)?[^/]+)$")


@dataclass(eq=False, kw_only=True)
class CellVariable(Destination):
    """One of TensorFlow's variables of a cell. `attribute` is its name there.

    `forget_bias` is what TensorFlow's cell adds to its forget gate, or `None` if it has no such
    setting. It goes into torch's second bias, so that the first keeps the stored values exactly.
    """

    parts: Values
    gate_count: int
    gates: tuple[int, ...]
    is_sum: bool
    forget_bias: float | None

    @property
    def tensors(self) -> Values:
        return self.parts

    @property
    def role(self) -> str:
        return "kernel" if self.variable.ndim == 2 else "bias"

    @property
    def endings(self) -> tuple[str, ...]:
        scope, slash, last = self.attribute.rpartition("/")
        return tuple(scope + slash + each for each in (last, *_OLDER_NAMES.get(last, ())))

    @property
    def shapes(self) -> list[Shape]:
        width = len(self.variable) // self.gate_count * len(self.gates)
        if self.role == "kernel":
            return [(sum(each.shape[1] for each in self.parts.values()), width)]
        if self.is_sum or len(self.parts) == 1:
            return [(width,)]
        return [(2 * width,) if self.form == _KERAS_CUDNN else (2, width)]

    def keys_in(self, scope: str) -> list[str]:
        """What `cell_keys` gives for its stored name, if the layer has this scope."""
        return [f"{scope}|{self.cell or 'l0'}|{ending}" for ending in self.endings]

    def to_torch(self, value: torch.Tensor, earlier: Values | None = None) -> Values:
        if self.role == "kernel" and self.form == _KERAS_CUDNN:
            pieces = [torch.cat(value.chunk(self.gate_count, 1)).reshape(self.shape)]
        elif self.role == "kernel":
            pieces = [x.T for x in value.split([each.shape[1] for each in self.parts.values()])]
        else:
            pieces = (
                [value, self._offset()] if self.is_sum else [*value.reshape(len(self.parts), -1)]
            )
        values = {}
        for (name, tensor), piece in zip(self.parts.items(), pieces, strict=True):
            values[name] = (earlier or {}).get(name, tensor).detach().to("cpu", copy=True)
            values[name][self._rows()] = piece.to(values[name])
        return values

    def from_torch(self, like: torch.Tensor | None = None) -> torch.Tensor:
        pieces = [each.detach().cpu()[self._rows()] for each in self.parts.values()]
        if self.role == "kernel" and self.form == _KERAS_CUDNN:
            return torch.cat([*pieces[0].view(self.gate_count, self.shape[1], -1)], 1)
        if self.role == "kernel":
            return torch.cat(pieces, 1).T
        if self.is_sum:
            return pieces[0] + (pieces[1] - self._offset())
        return torch.stack(pieces).reshape(self.shapes[0])

    def _rows(self) -> torch.Tensor:
        """For each stored column, its row in torch's tensors."""
        rows = torch.arange(len(self.variable), device="cpu").view(self.gate_count, -1)
        return rows[list(self.gates)].flatten()

    def _offset(self) -> torch.Tensor:
        gates = self._rows() // (len(self.variable) // self.gate_count)
        return (gates == _FORGET_GATE).to(self.variable.dtype) * (self.forget_bias or 0.0)


def cell_forms(first: Destination, own: Mapping[str, Destination]) -> list[list[Destination]]:
    """Each way to store the cell whose input weights are `first`, if that is what they are.

    `own` has the layer's tensors by attribute.
    """
    layer, suffix = first.layer, first.attribute.removeprefix("weight_ih")
    is_cell = isinstance(layer, nn.RNNBase | nn.RNNCellBase) and suffix != first.attribute
    if not (is_cell and f"weight_hh{suffix}" in own):
        return []
    assert isinstance(layer, nn.RNNBase | nn.RNNCellBase)
    count, cell = len(first.variable) // layer.hidden_size, suffix.removeprefix("_")
    prefix = first.name.removesuffix(first.attribute) + (f"{cell}." if cell else "")

    def variables(form: str, parts: Mapping[str, _Part]) -> Iterator[Destination]:
        for name, part in parts.items():
            if not all(each + suffix in own for each in part.attributes):
                continue
            held = [own[each + suffix] for each in part.attributes]
            yield CellVariable(
                *(prefix + name.replace("/", "."), held[0].variable, layer, first.scope, name),
                form=form,
                cell=cell,
                parts={each.name: each.variable for each in held},
                gate_count=1 if name == "projection/kernel" else count,
                gates=part.gates,
                is_sum=part.attributes == _BIASES and not part.stacked,
                forget_bias=1.0 if (count, form, name) == (4, "joined", "bias") else None,
            )

    tensors = {x.name for k, x in own.items() if re.fullmatch(rf"(weight|bias)_\w\w{suffix}", k)}
    forms = [list(variables(*each)) for each in _FORMS.get(count, {}).items()]
    return [form for form in forms if {name for x in form for name in x.tensors} == tensors]


def cell_scope(name: str) -> str:
    """The stored name of a cell's variable, without its name within the cell."""
    ending = _ENDING.search(name.lower())
    return name[: ending.start(1)] if ending else name


def cell_keys(name: str) -> Iterator[str]:
    """For each scope in a stored name that may be a recurrent layer's: it, the cell and the rest.

    So `encoder/rnn/cell_1/lstm_cell/bias` may be `bias` of cell `l1` in `encoder`.
    """
    if not (ending := _ENDING.search(name.lower())):
        return
    scopes = name.split("/")[: -1 - ending[1].count("/")]
    number, direction = "0", ""
    while True:
        yield f"{'/'.join(scopes)}|l{number}{direction}|{ending[1]}"
        if not (scopes and _WRAPPER.fullmatch(scope := scopes.pop().lower())):
            return
        if numbered := _NUMBER.fullmatch(scope):
            number = numbered[1]
        if _BACKWARD.fullmatch(scope):
            direction = "_reverse"
