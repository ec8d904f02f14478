"""The variables that a module stands for in TensorFlow, which are not always its own tensors."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from torchtfutil.checkpoints.axes import Shape
from torchtfutil.checkpoints.recurrent_cells import cell_forms
from torchtfutil.checkpoints.singular_vectors import spectral_forms
from torchtfutil.checkpoints.torch_layers import Destination, destinations
from torchtfutil.compat.formats.checkpoints.tensor_names import plain
from torchtfutil.network.network import Network

#: The ways to store some tensors of one layer. The last is torch's own: each tensor as it is.
Forms = list[list[Destination]]


def tensorflow_variables(
    target: Network | nn.Module, stored: Mapping[str, Shape] | None = None
) -> list[Destination]:
    """The target's variables as TensorFlow would store them, in the target's order.

    Where there are several ways, as for an LSTM, the names and shapes in `stored` choose.
    """
    return choose_forms(all_forms(destinations(target)), stored or {}, {})


def all_forms(tensors: Sequence[Destination]) -> list[Forms]:
    by_id = {id(each.variable): each for each in tensors}
    by_layer: dict[nn.Module | None, dict[str, Destination]] = collections.defaultdict(dict)
    for each in tensors:
        by_layer[each.layer][each.attribute] = each
    groups: dict[int, Forms] = {}
    for each in tensors:
        if forms := cell_forms(each, by_layer[each.layer]) or spectral_forms(each, by_id):
            own = {id(x): by_id[id(x)] for part in forms[0] for x in part.tensors.values()}
            forms.append(list(own.values()))
            groups |= dict.fromkeys(own, forms)
    found = (groups.get(id(each.variable), [[each]]) for each in tensors)
    return list({id(forms[0][0]): forms for forms in found}.values())


def choose_forms(
    groups: Iterable[Forms], stored: Mapping[str, Shape], paired: Mapping[str, Shape]
) -> list[Destination]:
    """The form of each group that fits best. `paired` has the stored shapes by the target's names.

    Those decide. For a layer without any, all that is `stored` does.
    """
    names = collections.defaultdict(list)
    for name, shape in stored.items():
        names[tuple(shape)].append(plain(name).lower())

    def fit(form: list[Destination]) -> tuple[float, ...]:
        alike = [[name for shape in each.shapes for name in names[shape]] for each in form]
        called = [
            any(name.endswith(each.endings or each.attribute) for name in own)
            for each, own in zip(form, alike, strict=True)
        ]
        is_converted = bool(form[0].form)  # torch's own form needs its names, and not just shapes
        return (
            count := sum(each.name in paired for each in form),
            count / len(form),
            sum(paired.get(each.name) in each.shapes for each in form),
            sum(called) / len(form) * (is_converted or all(called)),
            sum(called),
            all(alike) and is_converted,
        )

    return [x for forms in groups for x in (max(forms, key=fit) if forms[1:] else forms[0])]
