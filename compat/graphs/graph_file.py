"""Parsing a .meta file, a GraphDef or a SavedModel, in binary or text form."""

import functools
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import meta_graph_pb2

from torchtfutil.base.addresses import as_address
from torchtfutil.base.errors import Error, as_named
from torchtfutil.compat.formats import archives
from torchtfutil.compat.formats.checkpoints import paths
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.compat.formats.checkpoints.reader_choice import open_reader
from torchtfutil.compat.formats.file_kinds import GRAPHS, Identity, Kind, as_text, identify
from torchtfutil.compat.graphs.nodes import VARIABLES

_LARGEST = 2**31  # the limit of protocol buffers
_OP = re.compile(r"[^\W\d][\w>]*")  # `Addons>Resampler` has a namespace
# A text names the type of a packed message, such as an asset's. Ours are in tensorboard's package.
_TYPES: Any = SimpleNamespace(
    FindMessageTypeByName=lambda name: descriptor_pool.Default().FindMessageTypeByName(
        name.replace("tensorflow.", "tensorboard.", 1)
    )
)
_ARCHIVE_ENDING = re.compile(r"\.(zip|tar(\.\w+)?|tgz|tbz2?|txz)$")


class NotAGraph(Error):
    def __init__(self, path: Path, found: Identity) -> None:
        if found.kind not in GRAPHS:
            super().__init__(f"{path} {found.complaint('a TensorFlow graph')}")
        else:
            super().__init__(
                f"{path} is not a TensorFlow graph, or it is cut off or damaged. Check the path, "
                "or get the file again."
            )


@dataclass
class GraphFile:
    path: Path
    kind: str  # the name of the outermost message
    meta: Any  # a MetaGraphDef; a bare GraphDef is put into an empty one
    step: paths.Location | None = None  # if the user's path chose one
    has_folder: bool = True  # a file object has none

    @property
    def producer(self) -> int:
        return self.meta.graph_def.versions.producer

    @property
    def name(self) -> str:
        title = as_named(str(self.path)).replace(archives.UNNAMED, "graph")
        path = Path(unquote(re.sub(r"\?[^#]*|#", "", title)) if as_address(title) else title)
        stem, folder = paths.split_name(path)[0], path.absolute().parent
        if self.kind == "SavedModel" and self.has_folder:  # which may be a version's number
            stem = _ARCHIVE_ENDING.sub("", folder.name)
            stem = _ARCHIVE_ENDING.sub("", folder.parent.name) if stem.isdigit() else stem
        elif self.step and paths.step(stem) is not None:  # the graph may be another step's
            stem = self.step.name
        return re.sub(r"\W+", "_", stem) or "graph"

    @property
    def has_variables(self) -> bool:
        return any(node.op in VARIABLES for node in self.meta.graph_def.node)

    def open_checkpoint(self) -> CheckpointReader:
        if not self.has_folder:
            raise Error(
                f"{self.path} is a graph whose variables are in other files, and a file object "
                "does not say where. Name them with checkpoint=, or pass the graph's path."
            )
        if self.step is not None:
            return open_reader(self.step.path)
        if self.kind == "SavedModel":
            return open_reader(self.path.parent / "variables" / "variables")
        is_member = paths.split_name(self.path)[1] == ".meta"
        return open_reader(self.path if is_member else paths.for_graph(str(self.path)).path)


def parse(path: Path, tags: Set[str] | None = None) -> GraphFile:
    """Of a SavedModel's graphs it takes the one with these `tags`, or else that for serving."""
    try:
        with path.open("rb") as outer, archives.unpacked(outer, str(path)) as file:
            if (found := identify(file)).size >= _LARGEST:
                raise NotAGraph(path, found)
            data = file.read()
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    for kind, meta in _readings(data, path, tags):
        messages = meta.graph_def.node
        odd = [each for each in messages[:100] if not (each.name and _OP.fullmatch(each.op))]
        if messages and not odd:
            return GraphFile(path, kind, meta)
        if odd and found.kind is Kind.TEXT_GRAPH:
            raise Error(
                f"{path} has a node with the name {odd[0].name!r:.80} and the op "
                f"{odd[0].op!r:.80}, which TensorFlow never writes. Correct it in an editor."
            )
    raise NotAGraph(path, found)


def _readings(data: bytes, path: Path, tags: Set[str] | None) -> Iterator[tuple[str, Any]]:
    """The file as each kind of message that it can be parsed as."""
    text = _text_of(data, path) if identify(data).kind is Kind.TEXT_GRAPH else ""
    first_field = re.search(r"^[^\S\n]*(\w+)", text, re.MULTILINE)
    for kind in ("SavedModel", "MetaGraphDef", "GraphDef"):
        meta = meta_graph_pb2.MetaGraphDef()
        message = {"GraphDef": meta.graph_def, "MetaGraphDef": meta}.get(kind)
        message = _saved_model_class()() if message is None else message
        try:
            if not first_field:
                message.ParseFromString(data)
            elif first_field[1] in message.DESCRIPTOR.fields_by_name:
                text_format.Merge(text, message, descriptor_pool=_TYPES)
        except DecodeError:
            continue
        except (text_format.ParseError, ValueError, RecursionError) as error:
            raise Error(
                f"{path} is a graph in text form that is cut off or damaged ({error!s:.200}). "
                "Correct that line, or get the file again."
            ) from error
        if kind == "SavedModel" and message.meta_graphs:
            tagged = [x for x in message.meta_graphs if set(x.meta_info_def.tags) == tags]
            meta = min(tagged or message.meta_graphs, key=_distance_from_serving)
        yield kind, meta


def _text_of(data: bytes, path: Path) -> str:
    try:
        return as_text(data).replace("\r\n", "\n").replace("\r", "\n")  # which ends a comment
    except UnicodeDecodeError as error:
        raise Error(
            f"{path} is a graph in text form, but its encoding is not UTF-8 ({error}). Save it as "
            "UTF-8 in an editor."
        ) from error


def _distance_from_serving(meta: Any) -> tuple[bool, int]:
    return "serve" not in meta.meta_info_def.tags, len(meta.meta_info_def.tags)


@functools.cache
def _saved_model_class() -> Any:
    """tensorboard ships every message but this one."""
    inner, Field = meta_graph_pb2.MetaGraphDef.DESCRIPTOR, descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="torchtfutil/saved_model.proto", package="torchtfutil", dependency=[inner.file.name]
    )
    fields = file.message_type.add(name="SavedModel").field
    fields.add(name="saved_model_schema_version", number=1, type=Field.TYPE_INT64)
    fields.add(
        name="meta_graphs", number=2, label=Field.LABEL_REPEATED, type_name=f".{inner.full_name}"
    )
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(added.message_types_by_name["SavedModel"])
