"""Files that hold no network are named for what they are, with the remedy."""

import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from support import FIXTURES

import torchtfutil as tfutil
from torchtfutil.cli import image_io
from torchtfutil.compat.formats.file_kinds import Kind, identify
from torchtfutil.datasets import data

PICKLE = (FIXTURES / "critic.pkl").read_bytes()
THEANO_STATE = pickle.dumps({"build_func_spec": {"func": "G"}, "param_values": []}, 2)[2:-1]


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def archive(**members):
    def write(file):
        with zipfile.ZipFile(file, "w") as opened:
            for name, content in members.items():
                opened.writestr(name, content)

    return written(write)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (bytes(5000), "zeros"),
        (b"\r\n \n" * 500 + b"<!DOCTYPE html>", "is a web page.*download it again"),
        ("<html>".encode("utf-16"), "is a web page"),
        (gzip.compress(b"\xef\xbb\xbf<html>"), "once unpacked, is a web page"),
        (b'{"error": "quota"}\x1b[2J', r'is text.*\{"error": "quota"\}\\x1b'),
        (b"could not be found\nsorry\n", "is text"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer.*git lfs pull"),
        (b"\x80\x03]q\x00.", "list with no network"),
        (PICKLE[:1], "is cut off"),
        (PICKLE[:-99], "is cut off"),
        (gzip.compress(PICKLE)[:-4], "gzip file that is cut off"),
        (gzip.compress(PICKLE)[:-8] + bytes(8), "damaged.*CRC"),
        (archive(a=PICKLE)[:-99], "cut-off zip"),
        (archive(a=PICKLE, b=PICKLE, c="text"), r"several models: a, b\. Pass.*model.pkl/a"),
        (archive(a="text", b="text"), "no network in it"),
        (gzip.compress(tarfile.TarInfo("a").tobuf()), "tar file that is cut off"),
        (written(lambda f: torch.save({"w": torch.ones(1)}, f)), "PyTorch checkpoint.*torch.load"),
        (
            written(lambda f: torch.save([1], f, _use_new_zipfile_serialization=False)),
            "PyTorch checkpoint.*torch.load",
        ),
        (pickle.dumps(torch.ones(1)), "PyTorch objects"),
        (b"\x80\x04ctorch_utils.persistence\n_reconstruct_persistent_obj\n.", "PyTorch-era"),
        (b"\x80\x02cnetwork\nNetwork\n)\x81" + THEANO_STATE + b"b.", "Theano.*legacy.py"),
        (b"\x80\x02ctheano.tensor.sharedvar\nTensorSharedVariable\n.", "Theano"),
        (written(lambda f: np.save(f, {"w": 1})), "NumPy file.*load_checkpoint_vars"),
        (written(lambda f: np.savez(f, w=1)), "NumPy archive.*load_checkpoint_vars"),
        ((FIXTURES / "format_v1.safetensors").read_bytes()[:-1], "damaged or cut-off"),
        (safetensors.torch.save({"w": torch.ones(1)}), "did not write"),
        (safetensors.torch.save({}, {"torchtfutil.version": "99"}), "version 99.*Upgrade"),
        (b"\x01\x02\x03", "neither a pickle nor"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_other_files(content, message, tmp_path):
    (tmp_path / "model.pkl").write_bytes(content)
    with pytest.raises(tfutil.Error, match=rf"model\.pkl\b.*{message}"):
        tfutil.load(tmp_path / "model.pkl")


def as_index(path):
    tfutil.save_checkpoint_vars({"w": 1}, path.parent / "m")
    path.replace(path.parent / "m.index")
    tfutil.load_checkpoint_vars(path.parent / "m")


ENTRY_POINTS = {
    "load": tfutil.load,
    "load_graph": tfutil.load_graph,
    "load_checkpoint_vars": tfutil.load_checkpoint_vars,
    "restore": lambda path: tfutil.restore(torch.nn.Linear(1, 1), path),
    "restore_saver": tfutil.checkpoints.get_checkpoint_restore_saver,
    "train": lambda path: data.open_images(path, None),
    "apply": lambda path: image_io.read_array(path, None),
    "index": as_index,
}
PLACEHOLDERS = {
    b"\n<!DOCTYPE html>": r"is a web page \(16 bytes\).*download it again",
    b"version https://git-lfs.github.com/spec/v1": "is a Git LFS pointer.*git lfs pull",
    b"../.git/annex/objects/x": "is a git-annex pointer.*git annex get",
}
STRANGERS = {
    b"": "is empty.*get it again",
    b'<?xml version="1.0"?><Error>': "is a web page or XML.*download it again",
    b'{"error": "quota"}': "is text.*quota.*get it again",
    b"Rar!\x1a\x07": "is a RAR archive. Unpack",
    b"\x1c\0\0\0TFL3": "is a TensorFlow Lite model",
    b"\x89PNG\r\n\x1a\n": "is a picture",
    b"\x89HDF\r\n\x1a\n": "is an HDF5 file",
    b"\x08\x07\x12\x07pytorch": "is an ONNX model",
    written(lambda f: torch.save([1], f)): "is a PyTorch checkpoint",
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_each_entry_point_says_what_a_file_is(name, tmp_path):
    for content, message in (PLACEHOLDERS | ({} if name == "index" else STRANGERS)).items():
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(tfutil.Error, match=message):
            ENTRY_POINTS[name](tmp_path / "model")


@pytest.mark.parametrize(
    ("content", "by_start", "whole"),
    [
        (written(lambda f: np.savez(f, w=1)), Kind.ZIP, Kind.NPZ),
        (archive(**{"a.npy": "x", "b": "y"}), Kind.ZIP, Kind.POSSIBLE_NPZ),
        (pickle.dumps({"a": [1, 2]}, 0), Kind.PICKLE, Kind.PICKLE),
        (b"\x1f\x8b" + bytes(6) + b"{", Kind.SAFETENSORS, Kind.SAFETENSORS),
        (b"\x00\x00\x08\x03\x00\x00\xea\x60", Kind.UNKNOWN, Kind.UNKNOWN),
    ],
    ids=range(5),
)
def test_first_bytes_and_whole_files(content, by_start, whole):
    file = io.BytesIO(content)
    assert (identify(content).kind, identify(file).kind, file.tell()) == (by_start, whole, 0)


def test_the_letters_of_a_tar_archive_mislead_nobody(tmp_path):
    np.save(tmp_path / "names.npy", np.array([b"x" * 129 + b"ustar", b"y" * 140]))
    text = "#" * 257 + "ustard\nnode { name: 'x' op: 'Placeholder' }"
    assert (tmp_path / "names.npy").read_bytes()[257:263] == b"ustar\0"
    assert tfutil.load_checkpoint_vars(tmp_path / "names.npy")["names"][1] == b"y" * 140
    assert identify(text.encode()).kind is Kind.TEXT_GRAPH
    for format in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        assert identify(tarfile.TarInfo("a").tobuf(format)).kind is Kind.TAR
    assert identify(tarfile.TarInfo("a").tobuf().replace(b"ustar", bytes(5))).kind is Kind.TAR


def test_tensorflows_own_files(tmp_path):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, [None])
        y = x * tf.Variable(1.0)
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, str(tmp_path / "v2"))
        tf.train.Saver(write_version=1).save(session, str(tmp_path / "v1"))
        for name in ("graph.pb", "graph.pbtxt"):
            tf.io.write_graph(session.graph_def, str(tmp_path), name, as_text="txt" in name)
        tf.saved_model.simple_save(session, str(tmp_path / "saved"), {"x": x}, {"y": y})
    for name in ("", "checkpoint", "v1", "v2", "v2.index", "v2.data-00000-of-00001"):
        with pytest.raises(tfutil.Error, match=r"TensorFlow checkpoint.*load_checkpoint_vars"):
            tfutil.load(tmp_path / name)
    for name in ("v2.meta", "graph.pb", "graph.pbtxt", "saved", "saved/saved_model.pb"):
        with pytest.raises(tfutil.Error, match=r"TensorFlow.*load_graph"):
            tfutil.load(tmp_path / name)
