"""Pickles that reach for something, or that are out of all proportion."""

import io
import pickle
import struct

import numpy as np
import pytest
from support import legacy_pickle, op_source

import torchtfutil as tfutil
from torchtfutil.base.limits import limits
from torchtfutil.compat.formats.pickles import extent


def text(value):
    return b"X" + struct.pack("<I", len(value)) + value.encode()


def call(name, *args):
    return b"c" + name.replace(":", "\n").encode() + b"\n(" + b"".join(args) + b"tR"


def plain(value):
    return pickle.dumps(value, 2)[2:-1]


def load(opcodes):
    return tfutil.load(io.BytesIO(b"\x80\x04" + opcodes + b"."))


@pytest.mark.parametrize(
    "attempt",
    [
        lambda path: call("builtins:open", text(path), text("w")),
        lambda path: call("os:system", text(f"touch {path}")),
        lambda path: call("subprocess:call", plain(["touch", path])),
        lambda path: call("builtins:eval", text(f"open({path!r}, 'w')")),
        lambda path: call("numpy:savetxt", text(path), plain([1])),
        lambda path: call("numpy:memmap", text(path), text("u1"), text("w+"), b"K\x00K\x01"),
        lambda path: call("torch:save", b"N", text(path)),
        lambda path: call("numpy:ndarray.tofile", plain(np.ones(1)), text(path)),
        lambda path: call("builtins:getattr", plain(np.ones(1)), text("tofile")) + plain((path,)),
        lambda path: call("sys:_getframe"),
        lambda path: b"(" + text(path) + b"ios\nmkdir\n",
        lambda path: text("os") + text("mkdir") + b"\x93" + plain((path,)) + b"R",
    ],
)
def test_a_pickle_reaches_nothing(attempt, tmp_path):
    with pytest.raises(tfutil.Error, match="trust=True"):
        load(attempt(str(tmp_path / "marker")))
    assert not list(tmp_path.iterdir())


def test_our_own_reconstructor_gives_no_trust(tmp_path):
    source = op_source("x", f"open({str(tmp_path / 'marker')!r}, 'w')", x=(1, 3))
    file = legacy_pickle(source, protocol=3, _trusted=True).getvalue()
    file = file.replace(b"tfutil\nNetwork", b"torchtfutil.network.network\ntrusted_network")
    with pytest.raises(tfutil.Error, match="open"):
        tfutil.load(io.BytesIO(file.replace(b")\x81", b")R")))
    assert not list(tmp_path.iterdir())


OBJECTS = plain(np.dtype(object))
HUGE = plain(2**40)
DOUBLED = b"N" + b"2\x86" * 60  # a pair of the same pair of the same pair...
ARRAY = call("numpy.core.multiarray:_reconstruct")


@pytest.mark.parametrize(
    ("opcodes", "message"),
    [
        (b"\x8e" + struct.pack("<Q", 2**40), "cut off"),
        (b"\x96" + struct.pack("<Q", 2**40), "cut off"),
        (b"\x95" + struct.pack("<Q", 2**40), "cut off"),
        (b"]r\xff\xff\xff\xff", "list with no network"),
        (call("builtins:bytearray", HUGE), "not a readable"),
        (call("builtins:bytes", HUGE), "not a readable"),
        (call("numpy:ndarray", HUGE), "calls ndarray"),
        (call("numpy:float32", DOUBLED), "calls float32"),
        (call("builtins:set", call("builtins:range", HUGE)), "objects"),
        (ARRAY + b"(K\x01(" + HUGE + b"t" + OBJECTS + b"\x89]tb", "does not fill"),
        (ARRAY + b"(K\x01(" + text("a") + HUGE + b"t" + OBJECTS + b"\x89]tb", "no valid shape"),
        (ARRAY + b"(K\x01)" + OBJECTS + b"\x89C\x08AAAAAAAAtb", "does not suit"),
        (plain(np.empty([2**40, 0], np.uint8)), "objects"),
        (DOUBLED, "objects"),
        (b"}" + DOUBLED + b"Ns", "objects"),
        (b"(" + DOUBLED + b"\x91", "objects"),
        (b"}N" + b"\x85" * 15_000 + b"Ns", "nested more than"),
        (b"]2a", "contain themselves"),
        (b"}0" * 30_000, "objects"),
        (b"(" + call("tfutil:Network") + b"2" * 100 + b"l", "objects"),
        (b"(" + text("a" * 10**5) + b"2" * 5000 + b"l", "repeats the same data"),
        (plain(2**10_000), "10,001 bits"),
        (plain({i * (2**61 - 1): None for i in range(3000)}), "collide"),
        (b"cnumpy\ndtype\n}b", "state to dtype itself"),
        (b"\x82\x01", "outside the file"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_out_of_proportion_is_refused(opcodes, message, monkeypatch):
    monkeypatch.setattr(limits, "unpickled_objects", 20_000)
    monkeypatch.setattr(extent, "_MAX_HASHING_SECONDS", 0.005)
    with pytest.raises(tfutil.Error, match=message):
        load(opcodes)


def test_the_limit_can_be_raised_and_trust_lifts_it(monkeypatch):
    file = legacy_pickle(op_source("x", x=(1, 3)), extra=[0] * 5000).getvalue()
    monkeypatch.setattr(limits, "unpickled_objects", 5000)
    with pytest.raises(tfutil.Error, match=r"5,000 objects.*limits\.unpickled_objects"):
        tfutil.load(io.BytesIO(file))
    assert tfutil.load(io.BytesIO(file), trust=True).name == "N"
    limits.unpickled_objects = 7000
    assert tfutil.load(io.BytesIO(file)).name == "N"
