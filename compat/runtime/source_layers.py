"""The layers of stored source, which are scopes: their names, and their places in a call."""

import re
from collections.abc import Collection

from torchtfutil.base.errors import listing, warn
from torchtfutil.base.names import enclosing_scopes
from torchtfutil.compat.runtime import build_call
from torchtfutil.compat.runtime.build_call import Program
from torchtfutil.compat.runtime.hooked_blocks import Places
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
    listed, refusals, skipped = names(template), dict[str, str](), []
    for name in hooked:
        if (steps := misnumbered(name, template, program)) is None:
            continue
        if all(each in hooked for each in listed if _stem(each) == _stem(name)):
            skipped.append(name)  # as when each child is hooked, which must stay possible
        else:
            advice = "Hook a layer with a name of its own."
            refusals |= dict.fromkeys(steps, f"{misnumbering(name, program)} {advice}")
    if skipped:
        warn(f"{misnumbering(skipped[0], program)} The hooks on {listing(skipped)} do not fire.")
    return Places(set(listed).difference(skipped), {}, outputs, refusals)


def _stem(layer: str) -> str:
    return re.sub(r"_\d+$", "", layer)


def misnumbered(layer: str, template: Program, program: Program) -> list[str] | None:
    """The call's operations in `Up`, `Up_1`, `Up_2` and so on, if they are not the template's.

    `None` if they are, or if `layer` is not one of such a series.
    """
    series = re.compile(re.escape(_stem(layer)) + r"(_\d+)?/")
    listed, called = (
        [match for path, _, _ in each.trace.log if (match := series.match(path))]
        for each in (template, program)
    )
    is_series = {bool(match[1]) for match in listed} == {False, True}
    paths = [match.string for match in called]
    return paths if is_series and paths != [match.string for match in listed] else None


def misnumbering(layer: str, program: Program) -> str:
    return (
        f"Layer {layer} of {program.trace.store.network_name} is one of several scopes of that "
        "name, and this call numbers them differently than list_layers does."
    )
