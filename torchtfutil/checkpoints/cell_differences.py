"""Where one of TensorFlow's recurrent cells computes something that its variables do not show."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real

from torchtfutil.base.errors import Error, listing, suggestion, warn
from torchtfutil.checkpoints.axes import Shape
from torchtfutil.checkpoints.name_map import scopes_of
from torchtfutil.checkpoints.recurrent_cells import CellVariable, cell_scope
from torchtfutil.checkpoints.torch_layers import Destination
from torchtfutil.compat.formats.checkpoints.tensor_names import plain

ForgetBias = float | Mapping[str, float] | None

_EARLY_RESET = (
    "which applies the reset gate before the recurrent kernel, where torch applies it after"
)
# By the number of gates: a variable that gives such a cell away, and what the cell is.
_OTHER_CELLS = {
    3: {r"candidate/(kernel|weights|linear/matrix)|w_ru": f"TensorFlow's GRUCell, {_EARLY_RESET}"},
    4: {
        r"_?w_[fio]_diag": "an LSTM with peepholes, which torch's has not",
        r"forget/gamma": "an LSTM with layer norms, which torch's has not",
    },
}
_REMEDY = (
    "No weights make the two agree. Run the original with torchtfutil.load_graph, or write that "
    "cell as a module of your own, with a parameter for each stored variable"
)


def refusals(
    variables: Sequence[Destination], sources: Mapping[str, str], shapes: Mapping[str, Shape]
) -> list[str]:
    """Describes the stored cells that are another function than the target's, if there are any.

    `sources` has the stored name of each variable with a partner, and `shapes` all that is stored.
    """
    cells = [each for each in variables if isinstance(each, CellVariable)]
    stored = {plain(key): shape for key, shape in shapes.items()} if cells else {}
    placed = {id(each.layer) for each in cells if each.name in sources}
    found: dict[str, str] = {}
    for each in cells:
        if each.name in sources:
            prefix = cell_scope(sources[each.name])
            near = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
            kinds = [(prefix + name, kind) for name, kind in _other_cells(each, near, "")]
        else:  # names that do not match are the smaller trouble
            kinds = [] if id(each.layer) in placed else list(_other_cells(each, stored, "(.*/)?"))
        for name, kind in kinds:
            found.setdefault(kind, f"{name} belongs to {kind}. {_REMEDY}")
    return list(found.values())


def _other_cells(
    cell: CellVariable, stored: Mapping[str, Shape], scopes: str
) -> Iterator[tuple[str, str]]:
    width = len(cell.variable)
    for name, shape in stored.items():
        for pattern, kind in _OTHER_CELLS.get(cell.gate_count, {}).items():
            if re.fullmatch(f"{scopes}({pattern})", name.lower()):
                yield name, kind
        is_keras = f"{name.removesuffix('bias')}recurrent_kernel" in stored
        is_single_bias = shape == (width,) and re.fullmatch(f"{scopes}bias", name)
        if is_keras and is_single_bias and cell.gate_count == 3:
            yield name, f"Keras's GRU with reset_after=False, {_EARLY_RESET}"


def size_note(variable: Destination) -> str:
    """A likely reason why a cell's variable has another shape."""
    if not isinstance(variable, CellVariable):
        return ""
    is_inner = variable.role == "kernel" and not variable.cell.startswith("l0")
    if is_inner and getattr(variable.layer, "bidirectional", False):
        return (
            " (torch joins the two directions after each layer, as stack_bidirectional_rnn does; "
            "for two stacks that meet only at the end, use two one-way layers)"
        )
    return ""


def warn_of_old_keras(variables: Sequence[Destination], sources: Mapping[str, str]) -> None:
    """`sources` has a checkpoint's keys. Only Keras in TensorFlow 2 gives its cells a scope."""
    gated = (x for x in variables if isinstance(x, CellVariable) and x.gate_count > 1)
    keys = [
        sources[x.name] for x in gated if (x.form, x.attribute) == ("keras", "recurrent_kernel")
    ]
    if old := [key for key in keys if "cell" not in key.lower()]:
        warn(
            f"{listing(old, 2)} is named as by TensorFlow 1's Keras, whose gates use hard_sigmoid "
            "by default. torch's use sigmoid, so the outputs agree only if the original had "
            "recurrent_activation='sigmoid'. Otherwise run it with torchtfutil.load_graph."
        )


def with_forget_bias(
    variables: Sequence[Destination], sources: Mapping[str, str], given: ForgetBias
) -> list[Destination]:
    """The variables with `forget_bias=` applied. `sources` has their stored names."""
    table = dict(given) if isinstance(given, Mapping) else {} if given is None else {"": given}
    if not all(isinstance(each, Real) and math.isfinite(each) for each in table.values()):
        raise Error(f"forget_bias must be a number, or a dict of them by layer, not {given!r:.80}.")
    result, known = [], set()
    for each in variables:
        if isinstance(each, CellVariable) and each.forget_bias is not None:
            known.update(keys := [*scopes_of(each.name), ""])
            usual = 0.0 if "cudnn_compatible" in sources.get(each.name, "") else each.forget_bias
            each = replace(each, forget_bias=next((table[k] for k in keys if k in table), usual))
        result.append(each)
    if unknown := [key for key in table if key not in known]:
        where = f"{unknown[0]!r} is" if unknown[0] else "the target has"
        raise Error(
            f"forget_bias is for an LSTM that takes TensorFlow's joined kernel and a bias, and "
            f"{where} none. Keras stores that bias with the others: leave the option out."
            + suggestion(str(unknown[0]), known)
        )
    return result
