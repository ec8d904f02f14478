"""The layers of stored source, which are scopes: their names, and their places in a call."""

import re
from collections.abc import Collection

from torchtfutil.base.errors import Error
from torchtfutil.base.names import enclosing_scopes
from torchtfutil.compat.runtime import build_call
from torchtfutil.compat.runtime.build_call import Program
from torchtfutil.compat.runtime.hooked_blocks import Places, warn_of_idle_hooks
from torchtfutil.network.layer_table import LayerStep, group_into_layers


def names(program: Program) -> list[str]:
    """Without those of components, and those that are only a variable."""
    labels = program.trace.components.keys()
    steps = [
        LayerStep(build_call.describe(x, path), role)
        for path, x, role in program.trace.log
        if role != "variable" and labels.isdisjoint(enclosing_scopes(path))
    ]
    return [layer.name for layer in group_into_layers(steps, {})]


def places(template: Program, program: Program, hooked: Collection[str]) -> Places:
    logged = {path for path, _, _ in program.trace.log}
    # A name that the source has not chosen, such as `output_1`, may be another in this call.
    paths = [y.node and y.node.meta["path"] for y in template.outputs[: len(program.outputs)]]
    outputs = {x: paths.index(x) for x in hooked if x in paths and x not in logged}
    listed = set(names(template))
    unclear = [name for name in hooked if _is_misnumbered(name, template, program)]
    if not listed.issubset(hooked):  # a loop over `modules()` must stay possible
        require_same_numbering(unclear, template, program)
    warn_of_idle_hooks(unclear, program)
    return Places(listed.difference(unclear), {}, outputs)


def require_same_numbering(layers: Collection[str], template: Program, program: Program) -> None:
    for name in layers:
        if _is_misnumbered(name, template, program):
            raise Error(
                f"Layer {name} of {program.trace.store.network_name} is one of several scopes of "
                "that name, and this call numbers them differently than list_layers does. Use a "
                "layer with a name of its own."
            )


def _is_misnumbered(layer: str, template: Program, program: Program) -> bool:
    """Whether it is one of `Up`, `Up_1`, `Up_2` and so on, and those differ in the call."""
    series = re.compile(re.escape(re.sub(r"_\d+$", "", layer)) + r"(_\d+)?/")
    listed, called = (
        [match for path, _, _ in each.trace.log if (match := series.match(path))]
        for each in (template, program)
    )
    is_series = {bool(match[1]) for match in listed} == {False, True}
    return is_series and [x.string for x in called] != [x.string for x in listed]
