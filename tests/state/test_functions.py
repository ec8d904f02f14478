"""The module-level functions: sessions, scopes, variables, maths and imports."""

import collections
import math
import os
import threading

import numpy as np
import pytest
import torch

import torchtfutil as tfutil
from torchtfutil.state import session


def test_run_walks_structures_and_feeds_by_name():
    calls, x = [], torch.ones(2, requires_grad=True)

    def step(rate, other=5):
        calls.append((rate, other))
        return [x * rate]

    Pair = collections.namedtuple("Pair", "a b")
    result = tfutil.run({"k": Pair(x, step), "again": [step, None]}, {"rate": 3})
    assert calls == [(3, 5)]
    assert (result["k"].b[0].tolist(), result["again"][1]) == ([3, 3], None)
    result["k"].a[:] = 0
    assert x.tolist() == [1, 1]
    for feed, message in (({}, "needs rate"), ({"rate": 1, "rat": 1}, "'rat'")):
        with pytest.raises(tfutil.Error, match=message):
            tfutil.run(step, feed)
    assert len(calls) == 1


def test_sessions_have_their_own_variables():
    first, second = tfutil.get_default_session(), tfutil.create_session()
    tfutil.get_variable("v", initializer=1.0)
    assert tfutil.run_in_session(second, lambda: tfutil.get_variable("v", initializer=2.0)) == 2
    assert tfutil.get_default_session() is first
    second.close()
    with pytest.raises(tfutil.Error, match="closed"):
        second.run([])


def test_init_tf_seeds_once(monkeypatch):
    def start():
        tfutil.get_default_session()  # an implicit session does not count as configured
        tfutil.init_tf({"rnd.np_random_seed": 3, "env.DEMO_KEY": 1, "gpu_options.allow_growth": 1})
        tfutil.init_tf({"rnd.tf_random_seed": 5})

    monkeypatch.setenv("DEMO_KEY", "0")
    monkeypatch.setattr(session._Process, "session", None)
    monkeypatch.setattr(session._Process, "configured", False)
    thread = threading.Thread(target=start)  # outside the test's own session
    thread.start()
    thread.join()
    assert torch.initial_seed() == np.random.RandomState(3).randint(2**31)
    assert os.environ["DEMO_KEY"] == "1"
    with pytest.raises(tfutil.Error, match="'device'"):
        tfutil.create_session({"devise": "cpu"})


def test_variable_reuse():
    with tfutil.variable_scope("a"), tfutil.name_scope("unseen"), tfutil.variable_scope("b") as b:
        first = tfutil.get_variable("w", [300, 100])
        with pytest.raises(tfutil.Error, match="a/b/w exists already"):
            tfutil.get_variable("w", [300, 100])
    assert first.abs().max().item() == pytest.approx(math.sqrt(6 / 400), rel=0.01)
    with tfutil.variable_scope("other"), tfutil.variable_scope(b, reuse=True):
        assert tfutil.get_variable("w") is first
        with pytest.raises(tfutil.Error, match="a/b/v does not exist"):
            tfutil.get_variable("v", [1])
    with (
        tfutil.variable_scope("other"),
        tfutil.absolute_variable_scope("a", reuse=tfutil.AUTO_REUSE),
    ):
        assert tfutil.get_variable("b/w") is first
        with pytest.raises(tfutil.Error, match=r"\[300, 100\], not \[1\]"):
            tfutil.get_variable("b/w", [1])


def test_name_scopes():
    with tfutil.name_scope("a"), tfutil.name_scope("b") as nested:
        with tfutil.absolute_name_scope("c") as absolute:
            assert (nested, absolute) == ("a/b/", "c/")
        assert tfutil.get_variable_scope().name_scope == "a/b"


def test_init_uninited_vars_fills_only_what_is_empty():
    ready = tfutil.get_variable("ready", initializer=[1, 2])
    with torch.device("meta"):
        deferred = tfutil.get_variable("deferred", [2], initializer=torch.nn.init.ones_)
    assert deferred.is_meta
    tfutil.set_vars({ready: [5, 6]})
    tfutil.init_uninited_vars()
    assert (ready.tolist(), deferred.tolist(), deferred.requires_grad) == ([5, 6], [1, 1], True)
    with pytest.raises(tfutil.Error, match="no initializer"):
        tfutil.init_uninited_vars([torch.empty(1, device="meta")])


def test_set_vars_is_all_or_nothing():
    a, b = torch.zeros(2, requires_grad=True), torch.ones(2)
    tfutil.set_vars({a: b, b: a, None: 3})
    with pytest.raises(tfutil.Error, match=r"entry 1 has shape \[\]"):
        tfutil.set_vars({a: [7, 7], b: 7})
    assert (a.tolist(), b.tolist()) == ([1, 1], [0, 0])


def test_maths():
    x = torch.tensor([[0.5, 8.0]])
    assert tfutil.log2(tfutil.flatten(x)).tolist() == [-1, 3]
    assert tfutil.exp2(3.0) == 8
    assert tfutil.lerp(1, 3, 2) == 5
    assert tfutil.lerp(np.ones(2), x, 2).tolist() == [[0, 15]]
    assert tfutil.lerp(np.ones(2), x, 2).dtype == torch.float32
    assert tfutil.lerp_clip(0, 2, x).tolist() == [[1, 2]]
    assert [tfutil.is_tf_expression(each) for each in (x, x.numpy())] == [True, False]


def test_import_by_name(tmp_path, monkeypatch):
    assert tfutil.import_module("os.path.join") == (os.path, "join")
    assert tfutil.import_obj("np.linalg.norm") is np.linalg.norm
    assert (
        tfutil.find_obj_in_module(collections, "OrderedDict.keys") is collections.OrderedDict.keys
    )
    assert tfutil.call_func_by_name("ff", func="builtins.int", base=16) == 255
    (tmp_path / "needy.py").write_text("import absent_package")
    monkeypatch.syspath_prepend(tmp_path)
    for name, message in (
        ("needy.f", "imports absent_package"),
        ("math.sqr", "'sqrt'"),
        ("", "No module"),
    ):
        with pytest.raises(tfutil.Error, match=message):
            tfutil.import_obj(name)


def test_the_shape_of_a_variable_may_be_a_tensor_but_may_leave_no_size_open():
    with tfutil.create_session(), tfutil.variable_scope("a", reuse=tfutil.AUTO_REUSE):
        made = tfutil.get_variable("w", torch.tensor([2, 3]))
        assert tfutil.get_variable("w", torch.tensor([2, 3])) is made
        with pytest.raises(tfutil.Error, match=r"has shape \[2, 3\], not \[2, None\]"):
            tfutil.get_variable("w", [2, None])
