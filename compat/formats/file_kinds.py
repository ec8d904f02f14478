"""`identify`: what kind of file this is, and what to tell a user who expected another."""

import glob
import json
import os
import pickletools
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import IO, NamedTuple

from rich.filesize import decimal

HEAD_BYTES = 1024
TABLE_MARK = (0xDB4775248B80FB57).to_bytes(8, "little")  # ends V1 checkpoints and V2 indexes
TEXT_BYTES = 2**16  # text may begin with many blank lines or comments
_TORCH_MARK = re.escape((0x1950A86A20F9469CFC6C).to_bytes(10, "little"))
_OLD_PICKLE_OPCODES = 6
_VARINT = rb"[\x80-\xff]{0,4}[\x01-\x7f]"
# Snappy's length and first tag if it is compressed; then an empty key with the list of tensors.
_V1_START = rb"(%b.{1,3})?\x00\x00%b\n%b\n" % ((_VARINT,) * 3)
_COMMENTS = r"(#[^\r\n]*[\r\n]\s*)*+"
_GRAPH_FIELDS = (
    "node|library|versions|meta_info_def|graph_def|meta_graphs|saved_model_schema_version"
)
COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz")
#: What Keras, TF-Hub and TensorFlow 2 put beside `saved_model.pb`.
MODEL_NOTES = ("keras_metadata.pb", "tfhub_module.pb", "fingerprint.pb")

_CHECKPOINT = "a TensorFlow checkpoint, which holds variables but no network"
_AGAIN = "The download or copy probably failed; get it again."
_SIGN_IN = "The download probably hit a sign-in or quota page; download it again."
_UNPACK = "Unpack it, and pass what comes out."
_GRAPH = "Open it with torchtfutil.load_graph."
_VARIABLES = (
    "Pass its path to torchtfutil.load_checkpoint_vars to read its variables, or to "
    "torchtfutil.restore to fill a network."
)


def _is_pickle(head: bytes) -> bool:
    if head.startswith(b"\x80"):
        return head[1:2] <= b"\x0f"
    opcodes = 0  # protocols 0 and 1 have no mark, but other files soon stop making sense as one
    if head.startswith((b"(", b"]", b"}", b"c")):
        with suppress(ValueError, DeprecationWarning):
            for _ in pickletools.genops(head):
                opcodes += 1
    return opcodes >= _OLD_PICKLE_OPCODES


class Kind(Enum):
    """Each kind has a signature, a description and advice. The first signature that fits wins.

    A signature is a pattern for the first bytes (`bytes`) or the first text (`str`), or a function.
    """

    def __init__(
        self, signature: bytes | str | Callable[[bytes], bool] | None, description: str, advice: str
    ) -> None:
        self.signature, self.description, self.advice = signature, description, advice

    EMPTY = rb"\Z", "empty", _AGAIN
    # It begins with its header's length (at most 100 MB), which can look like any other mark.
    SAFETENSORS = (
        rb"...[\x00-\x05]\x00{4}\{",
        "a safetensors file, not {wanted}",
        "Open it with torchtfutil.load if it holds networks, or else with load_checkpoint_vars.",
    )
    CUT_TABLE = _V1_START, "a TensorFlow checkpoint that is cut off", _AGAIN
    TORCH = (
        rb".{0,22}" + _TORCH_MARK,  # newer ones are zips
        "a PyTorch checkpoint, which needs no porting",
        "Open it with torch.load.",
    )
    PICKLE = _is_pickle, "a pickle, not {wanted}", "Open it with torchtfutil.load."
    GZIP = rb"\x1f\x8b", "compressed with gzip", _UNPACK
    BZIP2 = rb"BZh[1-9]", "compressed with bzip2", _UNPACK
    XZ = rb"\xfd7zXZ\x00", "compressed with xz", _UNPACK
    ZSTANDARD = rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", _UNPACK
    ZIP = rb"PK([\x00-\x08]|00)", "a zip archive", _UNPACK
    SEVEN_ZIP = rb"7z\xbc\xaf", "a 7z archive", _UNPACK
    RAR = rb"Rar!\x1a", "a RAR archive", _UNPACK
    NPY = rb"\x93NUMPY", "a NumPy file, which holds arrays but no network", _VARIABLES
    HDF5 = rb"\x89HDF\r\n", "an HDF5 file", "If it is a Keras model, open it with Keras."
    TFLITE = rb"....TFL3", "a TensorFlow Lite model", "Run it with LiteRT."
    PICTURE = rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "a picture, not {wanted}", "Check the path."
    # The oldest tars have no mark, only numbers in octal. It follows NPY, whose texts end in zeros.
    TAR = rb".{257}ustar(  )?\x00|.{100}[0-7][0-7\x00]{47}[0-7]{6}\x00 ", "a tar archive", _UNPACK
    SAVED_MODEL_GRAPH = rb"\x08\x01\x12", "the graph of a TensorFlow SavedModel", _GRAPH
    ONNX = rb"\x08[\x03-\x0f][\x12\x3a]", "an ONNX model", "Run it with ONNX Runtime."
    ZEROS = rb"\x00+\Z", "filled with zeros at its start", _AGAIN
    WEB_PAGE = r"(?i)\W*<(!doctype html|html)", "a web page ({size}), not {wanted}", _SIGN_IN
    MARKUP = r"<[a-zA-Z!?]", "a web page or XML ({size}), not {wanted}", _SIGN_IN
    LFS_POINTER = (
        r"version https://git-lfs",
        "a Git LFS pointer, not {wanted}",
        "Run `git lfs pull` to get it.",
    )
    ANNEX_POINTER = (
        r"[./]*(\.git)?/annex/objects/",
        "a git-annex pointer, not {wanted}",
        "Run `git annex get`.",
    )
    STATE_FILE = (
        _COMMENTS + r"[^\n]{0,11}model_checkpoint_path",
        f"the state file of {_CHECKPOINT}",
        _VARIABLES,
    )
    TEXT_GRAPH = (
        rf"{_COMMENTS}({_GRAPH_FIELDS})\s*[:{{<]",
        "a TensorFlow graph in text form",
        _GRAPH,
    )
    TEXT = (
        rb"\xff\xfe|\xfe\xff|[^\x00-\x08\x0e-\x1a]*\Z",  # UTF-16's mark, or no control characters
        "text ({size}), not {wanted}; it begins with {detail!r}",
        _AGAIN,
    )
    # The tag of a GraphDef's node or a MetaGraphDef's info, its length, and its first field.
    GRAPH = rb"\n%b[\n\x12]" % _VARINT, "a TensorFlow graph (a .meta or .pb file)", _GRAPH
    UNKNOWN = (
        rb"",
        "neither a pickle nor any other kind of file that torchtfutil knows ({size}); it begins "
        "with {detail!r}",
        "Check that this is the file you meant, and that it is whole.",
    )

    # These are told by the end of the file, or by names.
    TABLE = None, _CHECKPOINT, _VARIABLES
    CHECKPOINT_DATA = None, f"the data of {_CHECKPOINT}", _VARIABLES
    CHECKPOINT_PREFIX = None, f"the prefix of {_CHECKPOINT}", _VARIABLES
    CHECKPOINT_FOLDER = None, f"the folder of {_CHECKPOINT}", _VARIABLES
    NPZ = None, "a NumPy archive, which holds arrays but no network", _VARIABLES
    POSSIBLE_NPZ = None, "a zip archive", _UNPACK  # it has other files too, or is empty or damaged
    TORCHSCRIPT = (
        None,
        "a TorchScript model, which needs no porting",
        "Open it with torch.jit.load, which torch 2.13 has and 2.16 lacks.",
    )
    SAVED_MODEL = None, "a TensorFlow SavedModel", _GRAPH
    MODEL_NOTE = (
        None,
        "a note on a SavedModel or TF-Hub module, and holds no graph",
        "Pass the folder that also has saved_model.pb to torchtfutil.load_graph.",
    )
    NETWORKS = None, "a file of networks, not {wanted}", "Open it with torchtfutil.load."
    PICKLE_FOLDER = None, "a folder", "Pass one of its files, such as {detail!r}."
    UNREADABLE = None, "no file that can be read", "Check the path, and its permissions."


#: What a download or a clone leaves in place of the real file.
PLACEHOLDERS = {Kind.WEB_PAGE, Kind.LFS_POINTER, Kind.ANNEX_POINTER}
GRAPHS = {Kind.GRAPH, Kind.SAVED_MODEL_GRAPH, Kind.TEXT_GRAPH}


class Identity(NamedTuple):
    """`detail` is the file's first words or bytes, or the name of a file in the folder."""

    kind: Kind
    size: int = 0
    detail: str | bytes = ""

    @property
    def is_usable(self) -> bool:
        """Whether some program takes it as it is: it needs no unpacking and no new download."""
        return self.kind not in PLACEHOLDERS and self.kind.advice not in (_AGAIN, _SIGN_IN, _UNPACK)

    def description(self, wanted: str) -> str:
        """Such as "a web page (2.3 kB), not a network", where `wanted` is "a network"."""
        size = decimal(self.size)
        return self.kind.description.format(size=size, wanted=wanted, detail=self.detail)

    def complaint(self, wanted: str, advice: str | None = None) -> str:
        """An error's text after the file's name. `advice` replaces that for a usable file."""
        if advice is None or not self.is_usable:
            advice = self.kind.advice.format(detail=self.detail)
        return f"is {self.description(wanted)}. {advice}"


def identify(source: Path | IO[bytes] | bytes) -> Identity:
    """From a path, a seekable file (which stays at its position), or a file's first bytes.

    First bytes show neither what a zip holds, nor whether a checkpoint's table is whole.
    """
    if isinstance(source, bytes):
        return _by_start(source)
    if not isinstance(source, Path):
        return _by_content(source)
    try:
        if not source.is_file():  # a pipe is not opened, since reading would use it up
            return _by_names(source)
        with source.open("rb") as file:
            return _by_content(file)
    except (OSError, ValueError):
        return Identity(Kind.UNREADABLE)


def is_table(path: Path) -> bool:
    """Whether it ends as a `Kind.TABLE` does. This is quick enough for each file of a folder."""
    try:
        with path.open("rb") as file:
            return _ends_as_table(file)
    except OSError:
        return False


def as_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, just as `json` reads them."""
    return data.decode(json.detect_encoding(data), errors)


def peek(file: IO[bytes], size: int = HEAD_BYTES) -> bytes:
    start = file.tell()
    head = file.read(size)
    file.seek(start)
    return head


def remaining_bytes(file: IO[bytes]) -> int:
    start = file.tell()
    file.seek(0, os.SEEK_END)
    end = file.tell()
    file.seek(start)
    return end - start


def uncompressed_name(name: str) -> str:
    """`model.pb` for `model.pb.gz`."""
    return os.path.splitext(name)[0] if name.lower().endswith(COMPRESSED_ENDINGS) else name


def is_array_member(name: str) -> bool:
    return name.endswith(".npy") and not name.startswith("__MACOSX/")


def kind_by_name(name: str) -> Kind | None:
    """For the files whose bytes can be any."""
    if re.search(r"\.data-\d{5}-of-\d{5}$", name):
        return Kind.CHECKPOINT_DATA
    return Kind.MODEL_NOTE if name in MODEL_NOTES else None


def _by_start(data: bytes) -> Identity:
    head, text = data[:HEAD_BYTES], as_text(data[:TEXT_BYTES], "replace").lstrip()

    def fits(signature: bytes | str | Callable[[bytes], bool] | None) -> object:
        if isinstance(signature, str):
            return re.match(signature, text, re.DOTALL)
        if isinstance(signature, bytes):
            return re.match(signature, head, re.DOTALL)
        return signature and signature(head)

    kind = next(kind for kind in Kind if fits(kind.signature))
    return Identity(kind, len(data), text[:60] if kind is Kind.TEXT else head[:8])


def _by_content(file: IO[bytes]) -> Identity:
    start, head = file.tell(), peek(file, TEXT_BYTES)
    kind, _, detail = _by_start(head)
    if kind not in (Kind.SAFETENSORS, Kind.TAR) and _ends_as_table(file):
        kind = Kind.TABLE
    elif kind is Kind.ZIP:
        kind = _by_members(file, head[:HEAD_BYTES])
    elif kind not in PLACEHOLDERS:
        kind = kind_by_name(os.path.basename(str(getattr(file, "name", "")))) or kind
    file.seek(start)
    return Identity(kind, remaining_bytes(file), detail)


def _ends_as_table(file: IO[bytes]) -> bool:
    file.seek(file.tell() + max(remaining_bytes(file) - len(TABLE_MARK), 0))
    return file.read() == TABLE_MARK


def _by_members(file: IO[bytes], head: bytes) -> Kind:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, OverflowError, NotImplementedError):
        return Kind.POSSIBLE_NPZ if b".npy" in head else Kind.ZIP  # its reader names the damage
    names = [m.filename for m in members if m.file_size and "__MACOSX/" not in m.filename]
    last_parts = {name.rpartition("/")[2] for name in names}
    if "data.pkl" in last_parts and last_parts & {"version", "byteorder"}:
        return Kind.TORCHSCRIPT if "constants.pkl" in last_parts else Kind.TORCH
    if names and all(map(is_array_member, names)):
        return Kind.NPZ
    has_arrays = any(is_array_member(each.filename) for each in members)
    return Kind.POSSIBLE_NPZ if has_arrays or not members else Kind.ZIP


def _by_names(path: Path) -> Identity:
    if not path.is_dir():
        patterns = (f"{glob.escape(str(path))}{ending}" for ending in (".index", "-*-of-*"))
        return Identity(
            Kind.CHECKPOINT_PREFIX if any(map(glob.glob, patterns)) else Kind.UNREADABLE
        )
    if any(path.glob("saved_model.pb*")):
        return Identity(Kind.SAVED_MODEL)
    if pickles := sorted(path.glob("*.pkl")):
        return Identity(Kind.PICKLE_FOLDER, detail=pickles[-1].name)
    has_steps = any(path.glob("checkpoint")) or any(path.glob("*.index"))
    return Identity(Kind.CHECKPOINT_FOLDER if has_steps else Kind.UNREADABLE)
