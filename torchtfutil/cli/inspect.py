"""`torchtfutil inspect`."""

import json
import math
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
import typer
from rich.filesize import decimal

from torchtfutil.base.arrays import STRING, dtype_name, view_as_numpy
from torchtfutil.base.errors import Error, counted, printable
from torchtfutil.checkpoints import file_variables
from torchtfutil.cli import models, options
from torchtfutil.compat.formats.checkpoints import tensor_names
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader, TensorInfo
from torchtfutil.compat.formats.pickles.records import StoredNetwork
from torchtfutil.network.body import Template
from torchtfutil.network.layer_table import layer_rows
from torchtfutil.network.network import Network
from torchtfutil.network.stored_state import field
from torchtfutil.storage import stored_file
from torchtfutil.storage.loader import Loader
from torchtfutil.storage.stored_file import StoredFile

_WIDEST_NAME = 100  # a longer name overhangs its column, so that it does not widen every line


def inspect(
    file: options.FileOrCheckpoint,
    source: Annotated[
        bool, typer.Option("--source", help="Print the stored source instead, without running it.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    checkpoint: options.Checkpoint = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Show a file's networks with their shapes, arguments and layers, or a checkpoint's tensors."""
    model = models.ModelFile(file, inputs, outputs, checkpoint, trust, source_path)
    with model.unpacked() as unpacked:
        _print_model(unpacked, source, as_json)


def _print_model(model: models.ModelFile, source: bool, as_json: bool) -> None:
    if model.is_graph:
        if source:
            raise Error(f"{model.path} is a graph, which holds no source text.")
        _print_graph(model, as_json)
        return
    opened = file_variables.open_any(model.path, model.trust)
    if source:
        if isinstance(opened, CheckpointReader):
            raise Error(f"{opened.path} holds variables, but no source text.")
        _print_sources(opened, as_json)
    elif file_variables.holds_networks(opened):
        _print_networks(model.loader(opened), as_json)
    else:
        with file_variables.as_reader(opened) as reader:
            _print_checkpoint(reader, as_json)


def _print_checkpoint(reader: CheckpointReader, as_json: bool, **notes: str) -> None:
    variables = _described_tensors(reader.tensors)
    if as_json:
        _print_json({"path": reader.path, "format": reader.format, "variables": variables, **notes})
        return
    print(printable(f"{reader.path}: {reader.format}"))
    _print_variables(variables)
    training = [reader.tensors[each["name"]] for each in variables if each["training_only"]]
    note = f" Only training needs {_amount(training)}." if training else ""
    print(f"{_amount(list(reader.tensors.values()))}.{note}")


def _amount(tensors: list[TensorInfo]) -> str:
    values, size = sum(each.size for each in tensors), sum(each.nbytes for each in tensors)
    noun = "value" if values == 1 else "values"
    return f"{counted(len(tensors), 'tensor')} ({values:,} {noun}, {decimal(size)})"


def _print_variables(variables: list[dict[str, Any]]) -> None:
    rows = [
        (printable(each["name"]), str(each["shape"]), each["dtype"], each["training_only"])
        for each in variables
    ]
    name_width = min(max((len(row[0]) for row in rows), default=0), _WIDEST_NAME)
    shape_width = max((len(row[1]) for row in rows), default=0)
    for name, shape, dtype, is_training in rows:
        note = "  training only" if is_training else ""
        print(f"  {name:{name_width}}  {shape:{shape_width}}  {dtype}{note}")


def _print_graph(model: models.ModelFile, as_json: bool) -> None:
    """If the graph cannot be loaded, its checkpoint's variables are shown instead."""
    try:
        network = model.load_graph()
    except Error as error:
        try:
            opened = None if model.has_graph_options else file_variables.open_any(model.path)
        except Error:
            opened = None
        if not isinstance(opened, CheckpointReader):
            raise error from None
        with opened:
            _print_checkpoint(opened, as_json, error=str(error))
        if not as_json:
            print(f"\nThose are the variables. The layers are unknown: {error}")
        return
    _print_built([("0", network)], as_json)


def _print_networks(loader: Loader, as_json: bool) -> None:
    # Loading replaces the stored records with networks, so describe them first.
    records = list(stored_file.find(loader.file.content, StoredNetwork))
    try:
        stored = [{"key": key, **_stored_description(each)} for key, each in records]
    except Error:
        stored = None  # an import handler may yet repair it
    try:
        networks = list(stored_file.find(loader.load_all(), Network))
    except Error as error:
        if stored is None:
            raise
        _print_stored(stored, str(error), as_json)
        return
    _print_built(networks, as_json)


def _print_built(networks: list[tuple[str, Network]], as_json: bool) -> None:
    if as_json:
        _print_json({"networks": [{"key": key, **_description(each)} for key, each in networks]})
        return
    for key, network in networks:
        templates = (("input", network.input_templates), ("output", network.output_templates))
        _print_heading(
            f"[{key}] {network.name}, built by {network._builder.func_name}",
            [(side, _end(each)) for side, listed in templates for each in listed],
            network.static_kwargs,
            {name: part.name for name, part in network.components.items()},
        )
        network.print_layers()


def _end(template: Template) -> str:
    return f"{template.name} {template.shape}{' of strings' * (template.dtype == STRING)}"


def _print_stored(networks: list[dict[str, Any]], reason: str, as_json: bool) -> None:
    if as_json:
        _print_json({"networks": networks, "error": reason})
        return
    for each in networks:
        title = f"[{each['key']}] {each['name']}, built by {each['function']}"
        parts = {name: part["name"] for name, part in each["components"].items()}
        _print_heading(title, [], each["static_kwargs"], parts)
        print()
        _print_variables(each["variables"])
        print()
    print(f"That is what the file stores. Its layers are unknown, as it could not be run: {reason}")


def _print_heading(
    title: str, rows: list[tuple[str, str]], kwargs: dict[str, Any], parts: dict[str, str]
) -> None:
    rows = [*rows, ("kwargs", ", ".join(f"{k}={v!r}" for k, v in kwargs.items()) or "none")]
    if parts:
        rows.append(("components", ", ".join(f"{key} ({name})" for key, name in parts.items())))
    print(printable(title))
    for label, text in rows:
        print(f"  {label:12}{printable(text)}")


def _print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, indent=2))  # JSON escapes control characters by itself


def _described_tensors(tensors: Mapping[str, TensorInfo]) -> list[dict[str, Any]]:
    training = tensor_names.training_only(tensors)
    return [
        {"name": k, "shape": list(v.shape), "dtype": v.dtype_name, "training_only": k in training}
        for k, v in tensors.items()
    ]


def _stored_description(stored: StoredNetwork) -> dict[str, Any]:
    state = stored_file.state_of(stored)
    arrays = {k: view_as_numpy(v) for k, v in file_variables.stored_variables(stored).items()}
    tensors = {name: TensorInfo(array.shape, array.dtype) for name, array in arrays.items()}
    function = state.get("build_func_name") or getattr(state.get("torch_builder"), "name", None)
    parts = field(state, "components", dict, optional=True)
    return {
        "name": file_variables.name_of(stored),
        "function": str(function or "an unnamed function"),
        "static_kwargs": _plain(field(state, "static_kwargs", dict)),
        "variables": _described_tensors(tensors),
        "components": {str(key): _stored_description(part) for key, part in parts.items()},
    }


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


def _print_sources(file: StoredFile, as_json: bool) -> None:
    """Prints each different text once, with the networks and modules that it belongs to."""
    users: dict[str, list[str]] = {}
    for _, stored in stored_file.find(file.content, StoredNetwork):
        for user, text in _sources(stored):
            if user not in users.setdefault(text, []):
                users[text].append(user)
    if not users:
        raise Error(f"{file.title} holds no source text.")
    if as_json:
        _print_json({"sources": [{"used_by": names, "text": k} for k, names in users.items()]})
        return
    for text, names in users.items():
        # A lone source gets no heading, so that its line numbers are those of error messages.
        if len(users) > 1:
            text = f"# ===== {printable(', '.join(names))} =====\n{text}\n"
        if not _writes_to_file():  # a pipe may end at a terminal
            text = "\r\n".join(printable(part, keep="\n\t") for part in text.split("\r\n"))
        sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))
    sys.stdout.buffer.flush()


def _writes_to_file() -> bool:
    try:
        return stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    except OSError:
        return False


def _sources(stored: StoredNetwork) -> Iterator[tuple[str, str]]:
    state = stored_file.state_of(stored)
    if "build_module_src" in state:
        yield str(state.get("name")), field(state, "build_module_src", str)
    for name, text in state.get("sibling_sources", {}).items():
        if text:
            yield f"module {name}", text
    for component in stored_file.components_of(stored):
        yield from _sources(component)
