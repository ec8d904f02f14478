"""Opening a graph or a file of networks, for the commands that take either."""

import ast
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from torchtfutil.checkpoints import opening
from torchtfutil.errors import Error
from torchtfutil.network.network import Network
from torchtfutil.storage import reading
from torchtfutil.storage.graph_loading import load_graph
from torchtfutil.storage.loading import Loader

Model = Annotated[
    str,
    typer.Argument(
        help="A .meta, .pb or .pbtxt file, a SavedModel, a pickle or a converted file.",
        metavar="MODEL",
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        help="A tensor of a graph, with a shape if you like: x:0=?,256,256,3. Repeat for more.",
        metavar="TENSOR",
    ),
]
Outputs = Annotated[
    list[str] | None,
    typer.Option("--output", help="A tensor of a graph. Repeat for more.", metavar="TENSOR"),
]
Checkpoint = Annotated[
    str | None, typer.Option(help="A graph's variables, if not beside it.", metavar="PATH")
]
Choice = Annotated[str | None, typer.Option("--network", help="Index, key or name.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", help="An input or a keyword argument, such as keep_prob=1.", metavar="NAME=VALUE"
    ),
]


@dataclass
class GraphOptions:
    inputs: list[str] | None
    outputs: list[str] | None
    checkpoint: str | None

    @property
    def are_given(self) -> bool:
        return bool(self.inputs or self.outputs or self.checkpoint)

    def apply_to(self, path: str) -> bool:
        """Whether the path is to be read as a graph. A checkpoint's prefix alone is not."""
        path = os.path.expanduser(path)
        is_model = any(Path(path).glob("saved_model.pb*")) if os.path.isdir(path) else False
        is_named = path.endswith((".meta", ".pb", ".pbtxt"))
        return is_model or is_named or self.are_given

    def load(self, path: str, device: str | None) -> Network:
        inputs = dict(map(_with_shape, self.inputs)) if self.inputs else None
        options: dict[str, Any] = {"outputs": self.outputs or None, "checkpoint": self.checkpoint}
        return load_graph(path, inputs=inputs, device=device, **options)


def _with_shape(text: str) -> tuple[str, list[int | None] | None]:
    name, has_shape, sizes = text.partition("=")
    parts = [part.strip() for part in sizes.strip("[]").split(",") if part.strip()]
    if not all(part.isdecimal() or part in ("?", "None", "-1") for part in parts):
        raise Error(f"--input cannot take {text!r}. Write a shape as in x:0=?,256,256,3.")
    return name, [int(part) if part.isdecimal() else None for part in parts] if has_shape else None


def open_networks(
    path: str,
    graph: GraphOptions,
    choice: str | None,
    device: str | None,
    trust: bool,
    source_path: Path | None,
) -> dict[str, Network]:
    """By their keys in the file: all, or the chosen one."""
    opened = None if graph.apply_to(path) else opening.open_any(path, trust)
    if isinstance(opened, reading.StoredFile):
        content = Loader(opened, device, trust, source_path).load_all()
    else:
        content = graph.load(path, device)
    networks = dict(reading.find(content, Network))
    if choice is None:
        return networks
    key = reading.choose({k: net.name for k, net in networks.items()}, choice, path, "--network")
    return {key: networks[key]}


def parse_settings(texts: list[str] | None, option: str = "--set") -> dict[str, Any]:
    settings = {}
    for text in texts or ():
        name, _, value = text.partition("=")
        try:
            settings[name] = ast.literal_eval(value.title() if value.isalpha() else value)
        except (ValueError, SyntaxError) as error:
            raise Error(
                f"{option} cannot take {text!r}. Write NAME=VALUE, with a number, true, false or a "
                "list as the value."
            ) from error
    return settings


def split_settings(net: Network, settings: dict[str, Any]) -> tuple[dict[int, Any], dict[str, Any]]:
    """Those that are inputs, by position, and those that are keyword arguments."""
    inputs, kwargs = {}, {}
    for name, value in settings.items():
        if name.removesuffix(":0") in net.input_names:
            inputs[net.input_names.index(name.removesuffix(":0"))] = value
        elif net._body.takes_argument(name):
            kwargs[name] = value
        else:
            raise Error(
                f"{net.name} has no input or argument {name!r}. Its inputs are "
                f"{', '.join(net.input_names) or 'none'}."
            )
    return inputs, kwargs
