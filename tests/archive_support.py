"""Small models in each published form, and archives of them."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from graph_support import constant, dims, node, placeholder, text_graph
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

import torchtfutil as tfutil
from torchtfutil.compat.formats.wire import varint
from torchtfutil.compat.graphs import graph_file

CLUTTER = {
    "README.md": b"# A model\n",
    "labels.pbtxt": b"# -*- protobuffer -*-\nentry {\n  target_class: 449\n}\n",
    "panda.jpg": b"\xff\xd8\xff\xe0",
    "._frozen.pb": b"\0\5\x16\7",
    "__MACOSX/other.pb": b"\0\5\x16\7",
}
COMPRESSIONS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
PACKINGS = ["tar", "tar.gz", "tar.bz2", "tar.xz", "zip"]
#: What each form multiplies its input by.
GAINS = {"frozen": 2, "checkpoint": 3, "saved": 5, "hub": 5}


def model_files(folder):
    """The files of each form, by name."""

    def graph(weight):
        nodes = placeholder("x", None, None, None, 3), weight, node("w/read", "Identity", "w")
        text = text_graph(folder, *nodes, node("y", "Mul", "x", "w/read"))
        return graph_file.parse(text).meta.graph_def

    def variables(gain, prefix):
        place = folder / str(gain)
        tfutil.save_checkpoint_vars({"w": np.full(3, gain, np.float32)}, place / prefix)
        files = filter(Path.is_file, sorted(place.rglob("*")))
        return {str(p.relative_to(place)): p.read_bytes() for p in files}

    variable = node("w", "VariableV2", dtype="type: DT_FLOAT", shape=f"shape {{ {dims(3)} }}")
    meta = MetaGraphDef(graph_def=graph(variable), meta_info_def={"tags": ["serve"]})
    meta = meta.SerializeToString()
    saved = {"saved_model.pb": b"\x08\x01\x12" + varint(len(meta)) + meta}
    saved |= variables(5, "variables/variables")
    return {
        "frozen": {"frozen.pb": graph(constant("w", [2], 3)).SerializeToString()},
        "text": {"graph.pbtxt": (folder / "graph.pbtxt").read_bytes()},
        "checkpoint": {"model.ckpt.meta": meta, **variables(3, "model.ckpt")},
        "saved": saved,
        "hub": {"tfhub_module.pb": b"\x08\x03", **saved},
    }


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def packed(files, ending):
    """A text in place of a file's bytes makes a symbolic link."""
    file = io.BytesIO()
    if ending == "zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return file.getvalue()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname, data = tarfile.SYMTYPE, data, b""
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return COMPRESSIONS.get(ending[4:], bytes)(file.getvalue())


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def pack(name, files):
    write({name: packed(files, name.partition(".")[2])})
    return name


def gain(source, **options):
    return tfutil.load_graph(source, **options).use_passes(False).run(np.ones([1, 1, 1, 3])).mean()


def stored(source):
    return tfutil.load_checkpoint_vars(source)["w"].mean()


def refusal(function, *args, **options):
    with pytest.raises(tfutil.Error) as caught:
        function(*args, **options)
    assert tempfile.gettempdir() not in str(caught.value)
    return str(caught.value)


def example_in(message):
    return re.search(r"such as (\S+)\.", message)[1]


def unseekable(data):
    file = io.BytesIO(data)
    return SimpleNamespace(read=lambda size: file.read(min(size, 7)))
