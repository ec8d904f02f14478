"""Namespaces, the kin of dicts and lists, paths and dates: plain data, which needs no trust."""

import datetime as dt
import io
import json
import os
import pickle
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
from support import FIXTURES, legacy_pickle, load_source, op_source

import torchtfutil as tfutil
from torchtfutil.compat.formats.pickles.unpickler import read_pickle

ONES = np.ones([1, 3])
VALUES = [
    Namespace(rate=0.5, inner=SimpleNamespace(name="é", sizes=(1, 2)), kind=list),
    Namespace(),
    *(defaultdict(x, a=[1]) for x in (None, list, str, np.float32, OrderedDict, Counter, deque)),
    Counter("abb"),
    deque([1, (2,)], maxlen=3),
    deque(),
    PurePosixPath("/a/b/c/d/e/f/g/h/i/j.txt"),
    PureWindowsPath("C:/data/faces"),
    dt.date(2020, 2, 29),
    dt.time(1, 2, 3),
    dt.datetime(2019, 12, 31, 23, 59, 58, 999_999, dt.timezone(dt.timedelta(hours=2), "EET")),
    dt.datetime(2019, 1, 1, tzinfo=dt.UTC),
    dt.timedelta(-1, 2, 3),
]


def read(data, trust=False):
    return read_pickle(io.BytesIO(data), "file", trust)


def network(body="x", header="", **kwargs):
    source = op_source(body, header, x=(1, 3))
    return tfutil.load(legacy_pickle(source, static_kwargs=kwargs))


def version_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()["torchtfutil.version"]


@pytest.mark.parametrize("protocol", range(6))
def test_they_come_back_whole_beside_networks_and_among_arguments(protocol, tmp_path, command):
    values = [*VALUES, Path("runs/1")]
    stored = Namespace(nets=deque([network(values=values)]), values=values)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(stored, protocol))
    command("convert", tmp_path / "a.pkl", tmp_path / "a.safetensors")
    for name in ("a.pkl", "a.safetensors"):
        got = tfutil.load(tmp_path / name)
        assert repr(got.values) == repr(got.nets[0].static_kwargs["values"]) == repr(values)
        assert got.nets[0].run(ONES)[0, 0] == 1
        assert "Namespace(rate=0.5" in command("inspect", tmp_path / name, "--json")


def test_as_python_2_wrote_them():
    data = (
        b"(lccopy_reg\n_reconstructor\n(cargparse\nNamespace\nc__builtin__\nobject\nNtR(dS'a'\n"
        b"S'b'\nsbaccollections\ndefaultdict\n(c__builtin__\nunicode\ntRaccollections\ndeque\n"
        b"((lI1\naI2\ntRacdatetime\ndate\n(S'\\x07\\xe3\\x0c\\x1f'\ntRa."
    )
    expected = [Namespace(a="b"), defaultdict(str), deque([1], 2), dt.date(2019, 12, 31)]
    assert repr(read(data)) == repr(expected)


@pytest.mark.parametrize("trust", [False, True])
def test_a_path_of_another_system_opens(trust):
    assert read(b"cpathlib\nWindowsPath\n(VC:/a\nVb\ntR.", trust) == PureWindowsPath("C:/a/b")


def test_format_version_3_still_opens_and_is_written_only_if_needed(tmp_path):
    net, values = tfutil.load(FIXTURES / "format_v3.safetensors")
    assert repr(values) == repr(VALUES)
    assert net.run(ONES)[0, 0] == 2
    for value, version in (({"a": OrderedDict(), "b": int}, "1"), (list, "3"), (Counter(), "3")):
        tfutil.save([network(), value], tmp_path / "saved")
        assert version_of(tmp_path / "saved") == version


def test_a_legacy_pickle_can_be_written_with_them(tmp_path):
    tfutil.export([network(), VALUES], tmp_path / "out.pkl")
    assert repr(tfutil.load(tmp_path / "out.pkl")[1]) == repr(VALUES)


def test_source_reads_them_and_writes_only_into_copies():
    body = """
        args, table, counts = kwargs['args'], kwargs['table'], kwargs['counts']
        assert isinstance(args, argparse.Namespace) and type(args) is argparse.Namespace
        assert not hasattr(args, 'other') and 'gain' in vars(args) and args.folder.stem == 'a'
        assert copy.deepcopy(args) == args and copy.copy(counts) == counts
        args.gain += 1
        args.queue.append(table['new'] + counts['a'] + counts['z'])
        return x * [args.gain, sum(args.queue), getattr(args, 'shift', args.day.year)]
    """
    args = Namespace(gain=1, queue=deque([5]), folder=Path("a.b"), day=dt.date(2000, 1, 1))
    kwargs = {"args": args, "table": defaultdict(int), "counts": Counter("aa")}
    net = network(body, "import argparse, copy", **kwargs)
    assert net.run(ONES).tolist() == [[2, 7, 2000]]
    assert net.static_kwargs == kwargs
    net.static_kwargs.args.gain = 3
    assert net.run(ONES).tolist() == [[4, 7, 2000]]


@pytest.mark.parametrize(
    "attempt",
    [
        "kwargs['path'].touch()",
        "type(kwargs['path'])('a')",
        "kwargs['args'].__class__",
        "kwargs['args'].__array_interface__ = {}",
        "types.SimpleNamespace(__array_interface__={})",
        "list(kwargs['counts'].elements())",
    ],
)
def test_source_gets_no_more_through_them(attempt, tmp_path):
    kwargs = {"path": tmp_path / "marker", "args": Namespace(), "counts": Counter(a=3)}
    with pytest.raises(tfutil.Error, match=r"tried to|has the attribute"):
        network(f"{attempt}\nreturn x", "import types", **kwargs)
    assert not kwargs["path"].exists()


@pytest.mark.parametrize("held", [np.ndarray, "network"])
def test_a_namespace_does_not_smuggle_what_source_may_not_hold(held):
    with pytest.raises(tfutil.Error, match="does not hand to stored source"):
        network(args=Namespace(a=deque([network() if held == "network" else held])))


class Reduced:
    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return self.parts


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (defaultdict(os.getcwd), "getcwd"),
        (defaultdict(np.ndarray), "factory"),
        (defaultdict(object), "factory"),
        (defaultdict(Namespace), "function or class"),
        (Namespace(__array_interface__={}), "has the attribute"),
        (SimpleNamespace(__deepcopy__=list), "has the attribute"),
        (Namespace(_get_kwargs=list), "has the attribute"),
        (Reduced(Namespace, (), ({}, {"__class__": list})), "not a dict of attributes"),
        (Reduced(defaultdict, (), (None, {"default_factory": object})), "no pickled state"),
        (Reduced(deque, (range(10),)), "lone value"),
        (Reduced(list, (range(10),)), "calls list"),
        (Reduced(dt.date, (b"\x07\xe3\x02\xff",)), "day"),
    ],
)
def test_nothing_else_can_be_named_or_called(value, message, protocol):
    with pytest.raises(tfutil.Error, match=message):
        read(pickle.dumps(value, protocol))


@pytest.mark.parametrize("wrap", [lambda x: Namespace(a=x, b=x), lambda x: deque([x, x])])
def test_the_limits_look_inside(wrap, monkeypatch):
    monkeypatch.setattr(tfutil.limits, "unpickled_objects", 5000)
    value = None
    for _ in range(30):
        value = wrap(value)
    with pytest.raises(tfutil.Error, match="unpickled_objects"):
        read(pickle.dumps(value))
    with pytest.raises(tfutil.Error, match="unpickled_objects"):
        read(pickle.dumps(wrap(np.empty([10**9, 0]))))


@pytest.mark.parametrize(
    "value",
    [
        {"namespace": [{"dict": [["__array_interface__", 1]]}]},
        {"defaultdict": [{"dict": []}, {"import": "os.getcwd"}]},
        {"deque": [{"range": [0, 10**12, 1]}]},
        {"path": ["Popen", "a"]},
        {"datetime": [1]},
    ],
)
def test_a_saved_file_is_held_to_the_same(value, tmp_path):
    content = json.dumps({"root": value, "networks": [], "sources": []})
    metadata = {"torchtfutil.version": "3", "torchtfutil.content": content}
    safetensors.torch.save_file({}, tmp_path / "odd", metadata)
    with pytest.raises(tfutil.Error, match="damaged"):
        tfutil.load(tmp_path / "odd")


def test_save_refuses_what_load_would(tmp_path):
    with pytest.raises(tfutil.Error, match=r"Cannot save networks\[1\].*__doc__"):
        tfutil.save([network(), Namespace(__doc__="a")], tmp_path / "saved")


def test_a_defaultdicts_factory_tells_calls_apart():
    net = load_source("x * kwargs.get('gains', {'unset': 1})['unset']")
    for factory, expected in ((int, 0), (lambda: 4, 4)):
        assert net.run(np.ones([1, 3]), gains=defaultdict(factory))[0, 0] == expected
