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

PICKLE = (FIXTURES / "critic.pkl").read_bytes()
THEANO_STATE = pickle.dumps({"build_func_spec": {"func": "G"}, "param_values": []}, 2)[2:-1]


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def archive(**members):
    def write(file):
        with zipfile.ZipFile(file, "w") as opened:
            for name, data in members.items():
                opened.writestr(name, data)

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
        (archive(a=PICKLE, b=PICKLE, c="text"), "several files.*'a', 'b'\\. Unpack"),
        (archive(a="text", b="text"), "no pickle"),
        (gzip.compress(tarfile.TarInfo("a").tobuf()), "tar archive. Unpack"),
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
