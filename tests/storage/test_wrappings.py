"""Files as people have them: wrapped, piped, mixed with other values, or damaged."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from fuzz_files import outcomes
from support import FIXTURES, assert_same_variables, legacy_pickle, op_source

import torchtfutil as tfutil
from torchtfutil.base.limits import limits

PICKLE = (FIXTURES / "critic.pkl").read_bytes()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


WRAPPERS = {
    "bare": bytes,
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "gzip twice": lambda data: gzip.compress(gzip.compress(data)),
    "zip": lambda data: zipped({"net": data}),
    "zip of bz2": lambda data: zipped({"net": data}, zipfile.ZIP_BZIP2),
    "zip of lzma": lambda data: zipped({"net": data}, zipfile.ZIP_LZMA),
    "zip of a folder": lambda data: zipped(
        {"a/": "", "a/README": "(c) nobody", "a/n.gz": gzip.compress(data), "__MACOSX/._n": data}
    ),
}


class Trickle:
    """As a socket may be: it only reads, and gives less than it is asked for."""

    def __init__(self, data):
        self._file = io.BytesIO(data)

    def read(self, size):
        return self._file.read(min(size, 7))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_every_wrapping_gives_the_same_network(wrapper, critic, tmp_path):
    tfutil.save(critic, tmp_path / "saved")
    for data in (PICKLE, (tmp_path / "saved").read_bytes()):
        wrapped = WRAPPERS[wrapper](data)
        (tmp_path / "any name.txt").write_bytes(wrapped)
        midway = io.BytesIO(b"abc" + wrapped)
        midway.seek(3)
        for source in (tmp_path / "any name.txt", midway, Trickle(wrapped)):
            assert_same_variables(tfutil.load(source), critic)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_values_beside_networks_survive_saving(protocol, critic, tmp_path):
    plain = [None, "é", b"\xff", 3, np.float32(0.5), np.bool_(True), np.str_("a"), {(1, 2): {3}}]
    latents = np.arange(40_000, dtype=np.float32).reshape(4, -1).T
    data = pickle.dumps({"nets": (critic, [critic]), "plain": plain, "z": latents}, protocol)
    first = tfutil.load(io.BytesIO(data))
    tfutil.save(first, tmp_path / "saved")
    for got in (first, tfutil.load(tmp_path / "saved")):
        assert repr(got["plain"]) == repr(plain)
        np.testing.assert_array_equal(got["z"], latents, strict=True)
        assert got["nets"] == (got["nets"][0], [got["nets"][0]])
        assert_same_variables(got["nets"][0], critic)


@pytest.mark.parametrize("package", [b"numpy.core.", b"numpy._core."])
def test_numpy_scalars_in_kwargs_from_either_numpy(package, tmp_path):
    source = op_source("tf.tile(x, [1, kwargs['n']]) * kwargs['gain']", x=(1, 3))
    kwargs = {"n": np.int64(2), "gain": np.float32(0.5)}
    data = legacy_pickle(source, protocol=3, static_kwargs=kwargs).getvalue()
    first = tfutil.load(io.BytesIO(data.replace(b"numpy._core.", package)))
    tfutil.save(first, tmp_path / "saved")
    for net in (first, tfutil.load(tmp_path / "saved")):
        assert net.run([[2, 4, 6]]).tolist() == [[1, 2, 3] * 2]
        assert repr(dict(net.static_kwargs)) == repr(kwargs)


@pytest.mark.parametrize("wrapper", list(WRAPPERS)[1:])
def test_a_decompression_bomb_is_refused(wrapper, monkeypatch):
    monkeypatch.setattr(limits, "decompressed_bytes", 2**22)
    with pytest.raises(tfutil.Error, match=r"unpacks to more than.*limits\.decompressed_bytes"):
        tfutil.load(io.BytesIO(WRAPPERS[wrapper](PICKLE + bytes(2**21))))


def test_the_limit_holds_for_data_that_does_not_compress(monkeypatch):
    data = gzip.compress(PICKLE + random.Random(0).randbytes(10**5))
    monkeypatch.setattr(limits, "decompressed_bytes", 10**5)
    with pytest.raises(tfutil.Error, match=r"more than 100\.0 kB"):
        tfutil.load(io.BytesIO(data))
    limits.decompressed_bytes *= 2
    assert tfutil.load(io.BytesIO(data)).name == "N"


def _network(**entries):
    builder = {"kind": "torch", "function": None, "input_shapes": None, "input_dtypes": None}
    empty = {"static_kwargs": {"dict": []}, "components": {}, "variables": []}
    return {"name": "N", "builder": builder, **empty, **entries}


@pytest.mark.parametrize(
    ("root", "networks", "message"),
    [
        ("[" * 200 + "]" * 200, [], "nested more than"),
        ("[" * 15_000 + "]" * 15_000, [], "damaged"),
        ("[" + "[]," * 40_000 + "0]", [], "objects"),
        ('{"range": [0, 1000000000000, 1]}', [], "objects"),
        ('{"dict": [{"range": [0, 1000000000000, 1]}]}', [], "not pairs"),
        ('{"tuple": {"range": [0, 1000000000000, 1]}}', [], "no list"),
        ("[" + '{"tensor": "t"},' * 2000 + "0]", [], "repeats the same data"),
        ('{"network": 0}', [_network(variables=[["v", "t"]] * 2000)], "repeats the same data"),
        (
            '{"network": 30}',
            [_network(), *(_network(components={"a": i, "b": i}) for i in range(30))],
            "objects",
        ),
    ],
    ids=lambda each: str(each)[:20],
)
def test_our_own_format_has_the_same_limits(root, networks, message, monkeypatch):
    monkeypatch.setattr(limits, "unpickled_objects", 20_000)
    content = f'{{"root": {root}, "networks": {json.dumps(networks)}, "sources": []}}'
    metadata = {"torchtfutil.version": "1", "torchtfutil.content": content}
    with pytest.raises(tfutil.Error, match=message):
        tfutil.load(io.BytesIO(safetensors.torch.save({"t": torch.zeros(10**5)}, metadata)))


@pytest.mark.parametrize("wrapper", ["bare", "gzip", "bz2", "xz", "zip", "zip of a folder"])
def test_damage_gives_an_error_or_a_network(wrapper):
    counts = outcomes(WRAPPERS[wrapper](PICKLE), count=200, seed=0)
    assert counts["error"] >= 100
    assert counts.keys() <= {"error", "network"}
