"""A program's pickles of its own objects open without trust, and without running its methods."""

import argparse
import collections
import importlib
import io
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from support import legacy_pickle, op_source

import torchtfutil

CLASSES = """
import collections, dataclasses, enum, pathlib

def mark(*args):
    pathlib.Path("marker").touch()

Point = collections.namedtuple("Point", "x y")
Mode = enum.Enum("Mode", "TRAIN TEST", module=__name__)

class Table(dict):
    pass

class History:
    def __init__(self, **fields):
        vars(self).update(fields)
        mark()

    __repr__ = __str__ = mark

@dataclasses.dataclass(order=True)
class Score:
    value: float = 0.0

class Settings(dict):
    __getattr__ = dict.get

class Job:
    run = mark

class Child(Job):
    pass

class Lazy:
    vars = property(mark)

class Pair(collections.namedtuple("Pair", "x y")):
    __iter__ = mark

class Restores:
    __setstate__ = mark

class Cleans:
    __del__ = mark

class Hashes:
    def __hash__(self):
        return mark() or 0
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(CLASSES)
    sys.path.insert(0, str(tmp_path))
    torchtfutil.compat.install()
    return importlib.import_module("own")


@pytest.mark.parametrize("protocol", [2, 5])
def test_settings_generators_and_own_classes_come_back(own, protocol):
    import dnnlib

    draws = [np.random.RandomState(3), np.random.RandomState()]
    draws[0].randn(3)  # which leaves one number waiting
    shared, counts = [np.float32(2)], collections.defaultdict(list, a=[1])
    values = [
        argparse.Namespace(rate=0.1, inner=types.SimpleNamespace(a=(1, 2))),
        {own.Point(1, 2): own.Mode.TEST},
        own.Table(a=collections.Counter("aab")),
        counts,
        own.Score(2.0),
        own.Settings(a=1),
    ]
    history, config = own.History(a=shared, b=shared), dnnlib.SubmitConfig()
    data = pickle.dumps([values, draws, history, config], protocol)
    Path("marker").unlink()
    got, copies, history, settings = pickle.loads(data)
    assert got == values and list(map(type, got)) == list(map(type, values))
    assert got[3]["new"] == [] and next(iter(got[1])).y == 2
    assert [each.randn(3).tolist() for each in copies] == [x.randn(3).tolist() for x in draws]
    assert type(history) is own.History and history.a is history.b == [2]
    assert settings == config and not Path("marker").exists()


def test_an_object_may_hold_a_network_but_not_the_reverse(own):
    source = op_source("x * 2", x=(1, 3))
    holder = own.History(net=pickle.load(legacy_pickle(source)))
    assert pickle.loads(pickle.dumps(holder)).net.run([[1, 2, 3]]).tolist() == [[2, 4, 6]]
    with pytest.raises(torchtfutil.Error, match=r"holds an object.*trust"):
        pickle.load(legacy_pickle(source, static_kwargs={"a": [own.History()]}))
    np.save(buffer := io.BytesIO(), own.Mode.TRAIN)
    assert np.load(io.BytesIO(buffer.getvalue()), allow_pickle=True).item() is own.Mode.TRAIN


HISTORY = b"cown\nHistory\n)\x81"


@pytest.mark.parametrize(
    "body",
    [
        b"cown\nRestores\n)\x81}b",
        b"cown\nCleans\n)\x81",
        b"}cown\nHashes\n)\x81Ns",
        b"cown\nmark\n)R",
        *(b"cown\n%s\n)\x81" % name for name in (b"Job", b"Child", b"Lazy", b"Pair")),
        b"cargparse\nNamespace\n)\x81}V__array_interface__\n}sb",
        b"cown\nSettings\n)\x81V__array_interface__\n}s",
        b"cown\nHistory\n(K\x01tR",
        b"cbuiltins\ncomplex\n(" + HISTORY + b"tR",
        b"c_codecs\nencode\n(" + HISTORY + b"Vlatin1\ntR",
        b"ccollections\ndefaultdict\n(" + HISTORY + b"tR",
        b"cnumpy.random._pickle\n__randomstate_ctor\n)R" + HISTORY + b"b",
        b"cown\npathlib.Path\n)\x81",
        b"cargparse\nArgumentParser\n)\x81",
        b"cunread\nHistory\n)\x81",
    ],
)
def test_nothing_of_the_programs_runs_for_a_file(own, body):
    Path("unread.py").write_text(f"{CLASSES}\nmark()")
    with pytest.raises(pickle.UnpicklingError):
        pickle.loads(b"\x80\x02" + body + b".")
    assert not Path("marker").exists()


def test_a_spawned_workers_results_find_the_scripts_classes(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "__mp_main__", sys.modules["__main__"])
    lines = [
        "import multiprocessing.spawn, pickle",
        "class Result: pass",
        "multiprocessing.spawn.get_preparation_data('worker')",
        r"print(type(pickle.loads(b'c__mp_main__\nResult\n)\x81.')) is Result)",
    ]
    Path("script.py").write_text("\n".join(lines))
    assert command("run", "script.py") == "True\n"
