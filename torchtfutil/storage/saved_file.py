"""Our file format: safetensors, with the structure in its metadata. See docs/format.md."""

import functools
import inspect
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from torchtfutil.base.arrays import DTYPE_NAMES, as_tensor, dtype_name, to_numpy
from torchtfutil.base.dotted_names import import_obj
from torchtfutil.base.errors import Error, owning_faults
from torchtfutil.base.files import atomic_write
from torchtfutil.compat.formats.archives import title_of
from torchtfutil.compat.formats.checkpoints.plain_safetensors import parse_json, read_header
from torchtfutil.compat.formats.pickles.extent import Excess, check_extent
from torchtfutil.compat.formats.pickles.records import StoredNetwork
from torchtfutil.network.network import Network
from torchtfutil.network.stored_state import FLOAT_TYPE, export_state
from torchtfutil.network.torch_builder import TorchBuilder
from torchtfutil.storage import json_values

FORMAT_VERSION = 4
VERSION_KEY, _CONTENT_KEY = "torchtfutil.version", "torchtfutil.content"
_LARGEST_INLINE_ARRAY = 2**16  # bytes; the header cannot exceed 100 MB
# What reading JSON of another structure than the format's raises.
_MISSHAPEN = (LookupError, TypeError, ValueError, SyntaxError, OverflowError, RecursionError)
_NO_TENSOR = {"complex64", "complex128"}  # not in every version of safetensors


@dataclass
class NamedTorchBuilder:
    """A torch builder as it is stored. `name` is `None` if no import leads to it."""

    name: str | None
    input_shapes: Any
    input_dtypes: Any


@dataclass(frozen=True)
class NamedObject:
    """A class or function among the arguments, such as `nn.Tanh`."""

    name: str


def save(networks: Any, path: str | os.PathLike[str] | IO[bytes]) -> None:
    """Write a `Network`, or a tuple, list or dict of networks and plain values.

    A path is written atomically. A binary file object is written from its position, and stays open.
    """
    if not isinstance(path, str | os.PathLike) and not hasattr(path, "write"):
        raise Error(
            f"save takes the networks, then a path or a file; got a {type(path).__name__} as path."
        )
    with ExitStack() as turns:
        writer = _Writer(turns)
        is_module = isinstance(networks, torch.nn.Module) and not isinstance(networks, Network)
        root = None if is_module else json_values.encode(networks, "networks", writer.special)
        if not writer.networks:
            raise Error(
                "There is no Network in what was given to save. Wrap a module in one first."
            )
        content = {"root": root, "networks": writer.networks, "sources": list(writer.sources)}
        metadata = {VERSION_KEY: str(writer.version), _CONTENT_KEY: json.dumps(content)}
        try:
            if isinstance(path, str | os.PathLike):
                with atomic_write(path) as temporary:
                    safetensors.torch.save_file(writer.tensors, temporary, metadata)
            else:
                _write_stream(safetensors.torch.save(writer.tensors, metadata), path)
        except (safetensors.SafetensorError, KeyError) as error:
            raise Error(f"Cannot write {path}: {error}.") from error


def _write_stream(data: bytes, file: IO[bytes]) -> None:
    rest = memoryview(data)
    try:
        while rest:
            rest = rest[file.write(rest) or len(rest) :]  # an unbuffered file may take only some
        if hasattr(file, "flush"):
            file.flush()
    except (OSError, ValueError, TypeError) as error:
        raise Error(
            f"{title_of(file)} cannot be written: {error}. Pass a file that is open with 'wb', "
            "where there is room."
        ) from error


class _Writer:
    """`turns` keeps other threads from writing the networks until the file is written."""

    def __init__(self, turns: ExitStack) -> None:
        self._turns = turns
        self.version = 1  # the lowest that can hold the content
        self.networks: list[dict[str, Any]] = []
        self.sources: dict[str, int] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self._indices: dict[int, int] = {}
        self._storages: set[int] = set()

    def special(self, value: Any) -> Any:
        self.version = max(self.version, json_values.version_for(value))
        if isinstance(value, Network):
            return {"network": self._network(value)}
        if isinstance(value, torch.Tensor):
            return {"tensor": self._tensor(f"values/{len(self.tensors)}", value)}
        if _is_large_array(value):
            key = f"values/{len(self.tensors)}"
            return {"large_array": self._tensor(key, as_tensor(value, key))}
        if callable(value) and not json_values.is_plain_type(value):
            name = _importable_name(value)
            return None if name is None else {"import": name}
        return None

    def _network(self, network: Network) -> int:
        if id(network) not in self._indices:
            self._turns.enter_context(network._body.turn(writes=False))
            state = export_state(network)
            # Parts come first, so that a reader never meets a network that it has not read.
            components = {key: self._network(c) for key, c in state.pop("components").items()}
            name, variables = state.pop("name"), state.pop("variables")
            kwargs = self._encode(state.pop("static_kwargs"), f"{name}.static_kwargs")
            float_type = state.pop(FLOAT_TYPE, None)
            builder, index = self._builder(state, name), len(self.networks)
            keys = [[key, self._tensor(f"{index}/{name}/{key}", v)] for key, v in variables]
            entry = {"name": name, "builder": builder, "static_kwargs": kwargs}
            if float_type:
                entry["float_type"], self.version = float_type, max(self.version, 4)
            if "torch_builder" in state and "module_state" in state:
                entry["module_state"] = self._module_state(state["module_state"], name)
            self.networks.append({**entry, "components": components, "variables": keys})
            self._indices[id(network)] = index
        return self._indices[id(network)]

    def _module_state(self, state: dict[str, dict[str, Any]], network: str) -> dict[str, Any]:
        def special(value: Any) -> Any:
            dtype = value.dtype if isinstance(value, torch.Tensor) else value
            if isinstance(dtype, torch.dtype) and dtype_name(dtype) not in DTYPE_NAMES:
                raise Error(f"Cannot save {network}: a file holds no {dtype}. Use torch.save.")
            if isinstance(value, torch.Tensor) and value.is_complex():
                pairs = torch.view_as_real(value.resolve_conj())
                return {"complex_tensor": self.special(pairs)["tensor"]}
            return self.special(value)

        self.version = max(self.version, 2)
        return {
            kind: {k: json_values.encode(v, f"{k} of {network}", special) for k, v in held.items()}
            for kind, held in state.items()
        }

    def _builder(self, state: dict[str, Any], name: str) -> dict[str, Any]:
        if isinstance(builder := state.get("torch_builder"), TorchBuilder):
            dtypes = builder.input_dtypes
            return {
                "kind": "torch",
                "function": _importable_name(builder.func),
                "input_shapes": builder.input_shapes,
                "input_dtypes": None if dtypes is None else list(map(dtype_name, dtypes)),
            }
        if "build_module_src" not in state:
            data = torch.frombuffer(bytearray(state["tf_graph"]), dtype=torch.uint8)
            return {"kind": "tf_graph", "graph": self._tensor(f"graphs/{len(self.networks)}", data)}
        siblings = state.pop("sibling_sources", {})
        return {
            "kind": "tf1_source",
            "source": self._source(state.pop("build_module_src")),
            "function": state.pop("build_func_name"),
            "module": state.pop("build_module_name", ""),
            "siblings": {key: self._source(text) for key, text in siblings.items()},
            "pickle_version": state.pop("version"),
            "extra_state": self._encode(state, f"the state of {name}"),
        }

    def _encode(self, value: Any, where: str) -> Any:
        return json_values.encode(value, where, self.special)

    def _source(self, text: str) -> int:
        return self.sources.setdefault(text, len(self.sources))

    def _tensor(self, key: str, tensor: torch.Tensor) -> str:
        stored = tensor.detach().cpu().contiguous()
        address = stored.untyped_storage().data_ptr()
        # safetensors refuses tensors that share memory.
        self.tensors[key] = stored.clone() if address in self._storages else stored
        self._storages.add(address)
        return key


def _is_large_array(value: Any) -> bool:
    is_large = isinstance(value, np.ndarray) and value.nbytes > _LARGEST_INLINE_ARRAY
    return is_large and value.dtype.isnative and value.dtype.name in set(DTYPE_NAMES) - _NO_TENSOR


def _importable_name(func: Any) -> str | None:
    if isinstance(func, torch.nn.Module):
        return None
    attribute = "__name__" if inspect.isbuiltin(func) else "__qualname__"
    name = f"{getattr(func, '__module__', '')}.{getattr(func, attribute, '')}"
    try:
        return name if import_obj(name) is func else None
    except Error:
        return None


def read_safetensors(file: IO[bytes], path: Path | None, title: str) -> Any:
    """The file's content, with a `StoredNetwork` for each network. A `path` is memory-mapped."""
    start = file.tell()
    with _checking(title, ValueError, RecursionError):
        metadata, _ = read_header(file)
    file.seek(start)
    with _checking(title, *_MISSHAPEN):
        _check_version(metadata, title)
        described = parse_json(metadata[_CONTENT_KEY])
    with _checking(title, safetensors.SafetensorError, KeyError):  # KeyError: an unknown type
        tensors = safetensors.torch.load_file(path) if path else safetensors.torch.load(file.read())
    with _checking(title, *_MISSHAPEN):
        content = _decode(described, tensors)
    with _checking(title):
        check_extent(content)
    return content


@contextmanager
def _checking(title: str, *damage: type[Exception]) -> Iterator[None]:
    """`damage` is what this step raises for a bad file. Anything else is not the file's fault."""
    with owning_faults(f"reading {title}"):
        try:
            yield
        except Excess as excess:
            raise Error(f"{title} {excess}") from None
        except damage as error:
            raise Error(
                f"{title} is a damaged or cut-off safetensors file ({type(error).__name__}: "
                f"{str(error)[:200]}). Copy or convert it again."
            ) from error


def _check_version(metadata: Mapping[str, str], title: str) -> None:
    if VERSION_KEY not in metadata:
        raise Error(
            f"{title} is a safetensors file that torchtfutil.save did not write, so it describes "
            "no network. Read it with torchtfutil.load_checkpoint_vars or torchtfutil.restore."
        )
    if not 1 <= int(metadata[VERSION_KEY]) <= FORMAT_VERSION:
        raise Error(
            f"{title} has format version {int(metadata[VERSION_KEY])}, and this torchtfutil reads "
            f"up to version {FORMAT_VERSION}. Upgrade torchtfutil."
        )


def _as_complex(pairs: torch.Tensor) -> torch.Tensor:
    if pairs.shape[-1:] != (2,) or pairs.dtype not in (torch.float32, torch.float64):
        raise ValueError("a complex tensor is not stored as pairs of floats")
    return torch.view_as_complex(pairs.clone())


def _decode(content: dict[str, Any], tensors: Mapping[str, torch.Tensor]) -> Any:
    networks: list[StoredNetwork] = []
    special: dict[str, Any] = {
        "import": NamedObject,
        "network": networks.__getitem__,
        "tensor": functools.cache(lambda key: tensors[key].clone()),
        "complex_tensor": functools.cache(lambda key: _as_complex(tensors[key])),
        "large_array": functools.cache(lambda key: to_numpy(tensors[key])),
    }
    decode = json_values.Decoder(special).decode
    graph_bytes = functools.cache(lambda key: tensors[key].numpy().tobytes())
    for entry in content["networks"]:
        builder, sources = entry["builder"], content["sources"]
        if builder["kind"] == "torch":
            described = (builder[key] for key in ("function", "input_shapes", "input_dtypes"))
            state: dict[str, Any] = {"torch_builder": NamedTorchBuilder(*described)}
            state["module_state"] = {
                kind: {name: decode(value) for name, value in dict(held).items()}
                for kind, held in dict(entry.get("module_state", {})).items()
            }
        elif builder["kind"] == "tf_graph":
            state = {"tf_graph": graph_bytes(builder["graph"])}
        elif builder["kind"] == "tf1_source":
            state = {
                **decode(builder["extra_state"]),
                "version": builder["pickle_version"],
                "build_module_src": sources[builder["source"]],
                "build_func_name": builder["function"],
                "build_module_name": builder["module"],
                "sibling_sources": {
                    key: sources[i] for key, i in dict(builder["siblings"]).items()
                },
            }
        else:
            raise ValueError(f"unknown builder {builder['kind']!r}")
        common = {
            "name": entry["name"],
            "static_kwargs": decode(entry["static_kwargs"]),
            "components": {
                key: networks[index] for key, index in dict(entry["components"]).items()
            },
            "variables": [(name, tensors[key]) for name, key in entry["variables"]],
        }
        if "float_type" in entry:
            common[FLOAT_TYPE] = entry["float_type"]
        networks.append(StoredNetwork({**state, **common}))
    return decode(content["root"])
