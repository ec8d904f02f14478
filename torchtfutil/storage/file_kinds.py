"""Telling what a file is by its content, and what to do with one that holds no network."""

import glob
import os
import pickletools
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from rich.filesize import decimal

HEAD_BYTES = 1024
_MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_TABLE_MARK = (0xDB4775248B80FB57).to_bytes(8, "little")  # ends V1 checkpoints and V2 indexes
_TORCH_MARK = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # torch.save before it wrote zips
_OLD_PICKLE_OPCODES = 6
_MOST_BLANKS = 2**16

_VARIABLES = (
    "Read its variables with torchtfutil.load_checkpoint_vars, or fill a network from it with "
    "torchtfutil.restore."
)
_CHECKPOINT = f"a TensorFlow checkpoint, which holds variables but no network. {_VARIABLES}"
_GRAPH = "Open it with torchtfutil.load_graph."
_TORCH = "a PyTorch checkpoint, which needs no porting. Open it with torch.load."
_AGAIN = "The download or copy probably failed; get it again."
_UNPACK = "Unpack it, and pass the network's own file."
_VARINT = rb"[\x80-\xff]{0,5}[\x00-\x7f]"

# Patterns for a file's first bytes, with what the file then is.
_BINARY = {
    rb"\x93NUMPY": f"a NumPy file, which holds arrays but no network. {_VARIABLES}",
    rb"\x89HDF\r\n": "an HDF5 file, not a pickle. If it is a Keras model, open it with Keras.",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "a picture, not a network. Check the path.",
    rb".{257}ustar": f"a tar archive. {_UNPACK}",
    rb"PK\x03\x04": f"a compressed zip archive. {_UNPACK}",
    rb"7z\xbc\xaf": f"a 7z archive. {_UNPACK}",
    rb"Rar!\x1a": f"a RAR archive. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"compressed with Zstandard. {_UNPACK}",
    rb"\x08\x01\x12": f"the graph of a TensorFlow SavedModel, not a pickle. {_GRAPH}",
    rb"\x08[\x03-\x0f][\x12\x3a]": "an ONNX model, not a pickle. Run it with ONNX Runtime.",
    rb"\x00+$": f"filled with zeros at its start. {_AGAIN}",
}
_TEXT = {
    rb"version https://git-lfs": "a Git LFS pointer, not a network. Run `git lfs pull` to get it.",
    rb"[./]*(\.git)?/annex/objects/": "a git-annex pointer, not a network. Run `git annex get`.",
    rb"(all_)?model_checkpoint_paths?:": f"the state file of {_CHECKPOINT}",
    rb"(node|meta_info_def|meta_graphs) \{|saved_model_schema_version:": (
        f"a TensorFlow graph in text form, not a pickle. {_GRAPH}"
    ),
}


def peek(file: IO[bytes], size: int = HEAD_BYTES) -> bytes:
    start = file.tell()
    head = file.read(size)
    file.seek(start)
    return head


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _MAX_HEADER_BYTES


def is_pickle(head: bytes) -> bool:
    if head.startswith(b"\x80"):
        return head[1:2] <= b"\x0f" and _TORCH_MARK not in head[:32]
    opcodes = 0  # protocols 0 and 1 have no mark, but other files soon stop making sense as one
    if head.startswith((b"(", b"]", b"}", b"c")):
        with suppress(ValueError, DeprecationWarning):
            for _ in pickletools.genops(head):
                opcodes += 1
    return opcodes >= _OLD_PICKLE_OPCODES


def describe_file(file: IO[bytes], size: int, title: str) -> str:
    """What a file is that is neither a pickle nor safetensors: a sentence without its subject."""
    start = peek(file, _MOST_BLANKS)
    head, text = start[:HEAD_BYTES], _as_text(start)
    if not head:
        return f"is empty. {_AGAIN}"
    file.seek(max(size - len(_TABLE_MARK), 0), os.SEEK_CUR)
    if file.read() == _TABLE_MARK or re.search(r"\.data-\d{5}-of-\d{5}$", title):
        return f"is {_CHECKPOINT}"
    if _TORCH_MARK in head[:32]:
        return f"is {_TORCH}"
    if re.match(rb"<[a-zA-Z!?]", text):
        return (
            f"is a web page ({decimal(size)}), not a network. The download probably hit a sign-in "
            "or quota page; download it again."
        )
    for patterns, subject in ((_TEXT, text), (_BINARY, head)):
        for pattern, description in patterns.items():
            if re.match(pattern, subject, re.DOTALL):
                return f"is {description}"
    if not re.search(rb"[\x00-\x08\x0e-\x1a]", text[:HEAD_BYTES]):
        words = text[:60].decode(errors="replace")
        return f"is text ({decimal(size)}), not a network; it begins with {words!r}. {_AGAIN}"
    if re.match(rb"\n%b[\n\x12]" % _VARINT, head):  # a GraphDef's node, or a MetaGraphDef's info
        return f"is a TensorFlow graph (a .meta or .pb file), not a pickle. {_GRAPH}"
    return (
        f"({decimal(size)}) is neither a pickle nor a safetensors file; it begins with "
        f"{head[:8]!r}. Check that this is the file you meant."
    )


def _as_text(start: bytes) -> bytes:
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):  # PowerShell's `>` writes UTF-16
        start = start.decode("utf-16", "replace").encode()
    return start.removeprefix(b"\xef\xbb\xbf").lstrip()


def describe_archive(names: Sequence[str]) -> str | None:
    """For a zip archive that is a format of its own, or that wraps another kind of model."""
    last_parts = {name.rpartition("/")[2] for name in names}
    if "data.pkl" in last_parts and last_parts & {"version", "byteorder"}:
        if "constants.pkl" in last_parts:
            return "is a TorchScript model, which needs no porting. Open it with torch.jit.load."
        return f"is {_TORCH}"
    if names and all(name.endswith(".npy") for name in names):
        return f"is a NumPy archive, which holds arrays but no network. {_VARIABLES}"
    return None


def describe_path(path: Path) -> str | None:
    """For a folder, or a path that is no file but the prefix of some."""
    if not os.path.isdir(path):
        patterns = (f"{glob.escape(str(path))}{ending}" for ending in (".index", "-*-of-*"))
        return f"is {_CHECKPOINT}" if any(map(glob.glob, patterns)) else None
    if any(path.glob("saved_model.pb*")):
        return f"is a TensorFlow SavedModel, not a pickle. {_GRAPH}"
    if pickles := sorted(path.glob("*.pkl")):
        return f"is a folder. Pass one of its files, such as {pickles[-1].name!r}."
    if any(path.glob("checkpoint")) or any(path.glob("*.index")):
        return f"is the folder of {_CHECKPOINT}"
    return None
