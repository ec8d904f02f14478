"""Grouping a network's operations into layers, and the table of them."""

import html
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from torchtfutil.base.errors import printable
from torchtfutil.base.names import enclosing_scopes
from torchtfutil.network.body import Layer, Template, Variables

_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right", "left", "left")


class LayerStep(NamedTuple):
    """An operation of a network, as the table sees it. `output.name` is its path: `4x4/Conv/add`.

    A scope that directly holds a `compute` step is a layer, with all below it. `plumbing` joins
    the layer around it. A `landmark` is a layer by itself, and so is a `variable` outside any.
    """

    output: Template
    role: Literal["compute", "plumbing", "landmark", "variable"]


class Row(NamedTuple):
    name: str
    params: int
    output_shape: list[int | None]
    weight_shape: list[int] | None


def group_into_layers(
    operations: list[LayerStep], trainables: Mapping[str, torch.Tensor]
) -> list[Layer]:
    scopes = {op.output.name.rpartition("/")[0] for op in operations if op.role == "compute"}
    outputs: dict[str, Template] = {}
    held: dict[str, list[torch.Tensor]] = {}
    for output, role in operations:
        layer = next((scope for scope in enclosing_scopes(output.name) if scope in scopes), None)
        if layer is None and role == "plumbing":
            continue
        layer = layer or output.name
        if role != "variable" or layer not in outputs:
            outputs[layer] = output
        if role == "variable" and output.name in trainables:
            held.setdefault(layer, []).append(trainables[output.name])
    return [Layer(name, output, held.get(name, [])) for name, output in outputs.items()]


def layer_rows(layers: Iterable[Layer], variables: Mapping[str, torch.Tensor]) -> list[Row]:
    names = {id(variable): name for name, variable in variables.items()}
    rows = []
    for name, output, trainables in layers:
        weights = [v for v in trainables if names[id(v)].endswith(("/weight", ".weight"))]
        candidates = weights or (trainables if len(trainables) == 1 else [])
        main = min(candidates, key=lambda variable: len(names[id(variable)]), default=None)
        params = sum(variable.numel() for variable in trainables)
        rows.append(Row(name, params, output.shape, None if main is None else list(main.shape)))
    return rows


def _cells(
    title: str, layers: list[Layer], variables: Variables, hide_empty: bool
) -> list[list[str]]:
    """The table as text: its head, a line for each layer, and the total."""
    rows = layer_rows(layers, variables)
    lines = [[title, "Params", "OutputShape", "WeightShape"]]
    lines += [
        [name, str(params or "-"), _shown(output_shape), _shown(weight_shape)]
        for name, params, output_shape, weight_shape in rows
        if params or not hide_empty
    ]
    lines.append(["Total", str(sum(row.params for row in rows)), "", ""])
    return [list(map(printable, line)) for line in lines]


def html_table(title: str, layers: list[Layer], variables: Variables) -> str:
    def row(line: list[str], tag: str) -> str:
        pairs = zip(_SIDES, map(html.escape, line), strict=True)
        cells = (f'<{tag} style="text-align: {side}">{text}</{tag}>' for side, text in pairs)
        return f"<tr>{''.join(cells)}</tr>\n"

    head, *lines = _cells(title, layers, variables, hide_empty=False)
    body = "".join(row(line, "td") for line in lines)
    return f"<table>\n<thead>{row(head, 'th')}</thead>\n<tbody>{body}</tbody>\n</table>"


def print_table(title: str, layers: list[Layer], variables: Variables, hide_empty: bool) -> None:
    head, *lines = _cells(title, layers, variables, hide_empty)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for text, side in zip(head, _SIDES, strict=True):
        table.add_column(Text(text), justify=side)
    for line in lines:
        table.add_row(*map(Text, line))
    console = Console(width=10_000, force_jupyter=False)  # wide, so that no name is cut short
    console.print()
    console.print(table)
    console.print()


def _shown(shape: Iterable[int | None] | None) -> str:
    return "-" if shape is None else str(tuple(shape)).replace("None", "?")
