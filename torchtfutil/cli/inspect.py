"""`torchtfutil inspect`."""

import json
import math
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import typer

from torchtfutil.arrays import dtype_name
from torchtfutil.cli import options
from torchtfutil.compat.pickles.unpickler import StoredNetwork
from torchtfutil.errors import Error
from torchtfutil.network.body import Template
from torchtfutil.network.layers import layer_rows, printable
from torchtfutil.network.network import Network
from torchtfutil.network.state import field
from torchtfutil.storage import reading
from torchtfutil.storage.loading import load


def inspect(
    file: options.File,
    source: Annotated[
        bool, typer.Option("--source", help="Print the stored source instead, without running it.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Show a file's networks: their shapes, arguments and layers."""
    if source:
        _print_sources(reading.read_file(file, trust), as_json)
        return
    content = load(file, device="cpu", trust=trust, source_path=source_path)
    networks = list(reading.find(content, Network))
    if as_json:
        described = [{"key": key, **_description(network)} for key, network in networks]
        print(json.dumps({"networks": described}, indent=2))
        return
    for key, network in networks:
        _print_summary(key, network)


def _print_summary(key: str, network: Network) -> None:
    kwargs = ", ".join(f"{name}={value!r}" for name, value in network.static_kwargs.items())
    parts = ", ".join(f"{name} ({part.name})" for name, part in network.components.items())
    lines = [
        f"[{key}] {network.name}, built by {network._builder.func_name}",
        *(f"  input       {each.name} {each.shape}" for each in network.input_templates),
        *(f"  output      {each.name} {each.shape}" for each in network.output_templates),
        f"  kwargs      {kwargs or 'none'}",
        *([f"  components  {parts}"] if parts else []),
    ]
    print(printable("\n".join(lines)))
    network.print_layers()


def _description(network: Network) -> dict[str, Any]:
    trainables = network.trainables
    return {
        "name": network.name,
        "function": network._builder.func_name,
        "inputs": list(map(_template, network.input_templates)),
        "outputs": list(map(_template, network.output_templates)),
        "static_kwargs": _plain(network.static_kwargs),
        "parameters": sum(variable.numel() for variable in trainables.values()),
        "variables": [
            {**_template(Template(name, list(v.shape), v.dtype)), "trainable": name in trainables}
            for name, v in network.vars.items()
        ],
        "layers": [row._asdict() for row in layer_rows(network.list_layers(), network.vars)],
        "components": {key: _description(part) for key, part in network.components.items()},
    }


def _template(template: Template) -> dict[str, Any]:
    return {"name": template.name, "shape": template.shape, "dtype": dtype_name(template.dtype)}


def _plain(value: Any) -> Any:
    """What JSON has no form for is shown as Python would show it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, int | str | None) else repr(value)


def _print_sources(file: reading.StoredFile, as_json: bool) -> None:
    users: dict[str, list[str]] = {}
    for _, stored in reading.find(file.content, StoredNetwork):
        for user, text in _sources(stored):
            if user not in users.setdefault(text, []):
                users[text].append(user)
    if not users:
        raise Error(f"{file.title} holds no source text.")
    if as_json:
        listed = [{"used_by": names, "text": text} for text, names in users.items()]
        print(json.dumps({"sources": listed}, indent=2))
        return
    for text, names in users.items():
        # A lone source gets no heading, so that its line numbers are those of error messages.
        if len(users) > 1:
            text = f"# ===== {', '.join(names)} =====\n{text}\n"
        if sys.stdout.isatty():
            text = printable(text.replace("\r\n", "\n"))
        sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))
    sys.stdout.buffer.flush()


def _sources(stored: StoredNetwork) -> Iterator[tuple[str, str]]:
    state = reading.state_of(stored)
    if "build_module_src" in state:
        yield str(state.get("name")), field(state, "build_module_src", str)
    for name, text in state.get("sibling_sources", {}).items():
        if text:
            yield f"module {name}", text
    for component in reading.components_of(stored):
        yield from _sources(component)
