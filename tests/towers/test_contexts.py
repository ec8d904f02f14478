import threading

import pytest
import torch
from support import legacy_pickle, load_source, randn
from torch import nn
from torch_networks import Classifier, nested

import torchtfutil as tfutil
from torchtfutil import backend, towers
from torchtfutil.towers import GraphKeys, TowerContext, TrainTowerContext


def reusing(reuse=True):
    return tfutil.variable_scope(tfutil.get_variable_scope(), reuse=reuse)


def second(vs_name=""):
    return TrainTowerContext("tower1", vs_name, index=1, total=2)


@pytest.mark.parametrize(
    ("make", "reuse", "expected"),
    [
        (lambda: TowerContext("a", True), False, (True, True, True)),
        (lambda: TowerContext("a", True), True, (True, True, False)),
        (second, False, (True, False, False)),
        (lambda: second("own"), False, (True, False, True)),
        (lambda: TowerContext("a", False), False, (False, False, True)),
        (lambda: TowerContext("a", False, "own"), tfutil.AUTO_REUSE, (False, False, False)),
    ],
)
def test_kinds_of_tower(make, reuse, expected):
    with reusing(reuse), tfutil.name_scope("outer"), make() as ctx:
        assert towers.get_current_tower_context() is ctx
        assert (ctx.is_training, ctx.is_main_training_tower, ctx.has_own_variables) == expected
        assert backend.is_training() == ctx.is_training
        scope = tfutil.get_variable_scope()
        assert (scope.name, scope.name_scope) == (ctx.vs_name, ctx.ns_name)
    assert towers.get_current_tower_context() is None


def test_towers_share_or_own_variables_in_every_step():
    steps = []
    for _ in range(3):
        with TowerContext("tower0", True) as first:
            w = tfutil.get_variable("w", [2])
            count = tfutil.get_variable("count", initializer=0, trainable=False)
            with pytest.raises(tfutil.Error, match="w exists already"):
                tfutil.get_variable("w", [2])
        with reusing(), TowerContext("predict", False) as sharing:
            assert tfutil.get_variable("w") is w
        with second("tower1") as owning:
            own = tfutil.get_variable("w", [2])
        steps.append((id(w), id(own)))
        for ctx, key, expected in (
            (first, GraphKeys.TRAINABLE_VARIABLES, [w]),
            (first, GraphKeys.GLOBAL_VARIABLES, [w, count]),
            (sharing, GraphKeys.GLOBAL_VARIABLES, []),
            (owning, GraphKeys.TRAINABLE_VARIABLES, [own]),
        ):
            assert list(map(id, ctx.get_collection_in_tower(key))) == list(map(id, expected))
    assert own is not w
    assert len(set(steps)) == 1
    assert len(towers.get_collection(GraphKeys.TRAINABLE_VARIABLES)) == 2
    with pytest.raises(tfutil.Error, match="w exists already"), second():
        tfutil.get_variable("w", [2])


@pytest.mark.parametrize(
    ("create", "name"),
    [
        (lambda net: tfutil.get_variable("extra", [1]), "extra"),
        (lambda net: nn.Linear(1, 1), "Linear.weight"),
        (lambda net: net.clone("Twin"), "Twin/hidden.weight"),
    ],
)
def test_new_trainables_are_refused_where_variables_are_shared(create, name):
    net = tfutil.Network("C", Classifier, input_shapes=[[None, 3]])
    with second():
        tfutil.get_variable("state", [1], trainable=False)
        nn.Linear(1, 1).requires_grad_(False)
        net(torch.randn(2, 3))
    with pytest.raises(tfutil.Error, match=f"tower 'tower1': {name}"), second():
        create(net)
    assert tfutil.get_variable_scope().name_scope == ""


def test_misuse():
    with TowerContext("a", True) as outer:
        with pytest.raises(tfutil.Error, match="Cannot nest"), TowerContext("b", False):
            pass
        assert towers.get_current_tower_context() is outer
    for surrounding, make, message in (
        (tfutil.variable_scope("v"), lambda: TowerContext("a", True), "variable scope 'v'"),
        (reusing(), lambda: second("own"), "under reuse=True"),
        (tfutil.name_scope("n"), lambda: TowerContext("", False), "Name conflict"),
        (reusing(False), lambda: TowerContext("", True, "v"), "needs a name"),
        (reusing(False), lambda: TrainTowerContext("a", index=2, total=2), r"\(2, 2\)"),
    ):
        with pytest.raises(tfutil.Error, match=message), surrounding, make():
            pass
    with pytest.raises(ZeroDivisionError), second():  # not masked by the check of trainables
        tfutil.get_variable("extra", [1]), 1 / 0
    assert towers.get_current_tower_context() is None


def test_collections_are_per_tower_frozen_and_do_not_pile_up():
    keys = (GraphKeys.LOSSES, GraphKeys.UPDATE_OPS, towers.MOVING_SUMMARY_OPS_KEY)
    contexts = TowerContext("tower0", True), second(), TowerContext("predict", False)
    towers.add_to_collection(GraphKeys.LOSSES, "outside")
    for step in range(3):
        for number, ctx in enumerate(contexts):
            with ctx:
                for key in keys:
                    towers.add_to_collection(key, (step, number))
                    assert ctx.get_collection_in_tower(key) == [(step, number)]
                so_far = [(step, each) for each in range(number + 1)]
                assert towers.get_collection(GraphKeys.LOSSES) == ["outside", *so_far]
    assert towers.get_collection(GraphKeys.UPDATE_OPS) == [(2, 0), (2, 1)]
    assert towers.get_collection(towers.MOVING_SUMMARY_OPS_KEY) == [(2, 0)]
    assert contexts[2].get_collection_in_tower(GraphKeys.UPDATE_OPS) == []
    towers.clear_collection(GraphKeys.LOSSES)
    assert towers.get_collection(GraphKeys.LOSSES) == []


def test_only_the_main_tower_reports_and_probes_never_do():
    def noisy(x):
        towers.add_to_collection(GraphKeys.LOSSES, x)
        return tfutil.autosummary("x", x)

    net = tfutil.Network("N", noisy, input_shapes=[[None]])
    assert towers.get_collection(GraphKeys.LOSSES) == []
    for value, ctx in ((1, TowerContext("a", True)), (2, second()), (4, TowerContext("b", False))):
        with ctx:
            net(torch.full([1], value))
    assert tfutil.save_summaries(None) == {"x": 1}


def test_networks_of_each_kind_follow_the_tower(styled):
    module = tfutil.Network("C", Classifier, input_shapes=[[None, 3]])
    function = tfutil.Network("F", nested, input_shapes=[[None, 3]])
    for net, state, inputs in (
        (module, "norm.running_mean", [randn(4, 3)]),
        (function, "Inner/calls", [randn(4, 3)]),
        (styled, "centre", [randn(4, 5), None]),
    ):
        start = net.get_var(state).tolist()
        with TowerContext("predict", False):
            net(*inputs)
        with TowerContext("train", True):
            net(*inputs, is_training=False)
            net.run(*inputs)
            assert net.get_var(state).tolist() == start
            net(*inputs)
        assert net.get_var(state).tolist() != start


def test_source_that_takes_no_mode_still_runs_in_a_tower():
    source = """
def scaled(x, is_training=False):
    return x * 2

def build(x, is_template_graph=False):
    x.set_shape([None, 3])
    return scaled(x)
"""
    strict = tfutil.load(legacy_pickle(source))
    moded = load_source("x * (3 if kwargs.get('is_training') else 1)")
    with TowerContext("", True):
        assert strict(torch.ones(1, 3)).tolist() == [[2, 2, 2]]
        assert moded(torch.ones(1, 3)).tolist() == [[3, 3, 3]]
        assert moded(torch.ones(1, 3), is_validation=True).tolist() == [[1, 1, 1]]


def test_each_thread_has_its_own_tower(fresh_session):
    barrier, seen = threading.Barrier(2, timeout=60), {}

    def work(name, training):
        with fresh_session.as_default(), TowerContext(name, training) as ctx:
            barrier.wait()
            towers.add_to_collection("mine", name)
            barrier.wait()
            current = towers.get_current_tower_context().name
            seen[name] = current, backend.is_training(), ctx.get_collection_in_tower("mine")

    thread = threading.Thread(target=work, args=("other", False))
    thread.start()
    work("main", True)
    thread.join()
    assert seen == {"main": ("main", True, ["main"]), "other": ("other", False, ["other"])}


def test_device_places_variables_and_tensors_apart():
    with towers.device(lambda op: "/cpu:0" if op.type == "VariableV2" else "meta") as worker:
        assert (worker.type, torch.ones(1).device.type) == ("meta", "meta")
    with towers.device(lambda op: "meta" if op.name == "b" else "/cpu:0"):
        assert [tfutil.get_variable(name, [1]).is_meta for name in "ab"] == [False, True]
    with pytest.raises(tfutil.Error, match="must be a device"), towers.device("/abacus:0"):
        pass


def test_a_scope_picks_variables_by_the_start_of_their_names():
    made = {}
    for name in ("gen/w", "gen2/w", "disc/gen/w"):
        made[name] = tfutil.get_variable(name, [])
    net = tfutil.Network("Net", Classifier, input_shapes=[[None, 3]])
    with second("own") as tower:
        layer = nn.Linear(1, 1)
    with tfutil.variable_scope("gen") as entered:
        pass
    for scope, expected in [
        ("gen", [made["gen/w"], made["gen2/w"]]),
        (entered, [made["gen/w"], made["gen2/w"]]),
        ("gen/", [made["gen/w"]]),
        (".*gen/w:0$", [made["gen/w"], made["disc/gen/w"]]),
        ("w", []),
        (net.scope, net.trainables.values()),
        (tower.vs_name, layer.parameters()),
    ]:
        found = towers.get_collection(GraphKeys.TRAINABLE_VARIABLES, scope)
        assert list(map(id, found)) == list(map(id, expected)), scope
    with pytest.raises(tfutil.Error, match="regular expression"):
        towers.get_collection("losses", "(")


def test_a_scope_picks_tensors_by_their_name_or_place_and_nothing_without_a_name():
    with tfutil.name_scope("early"):
        named = towers.identity(torch.tensor(0), "x")

    def add(x):
        towers.add_to_collection("losses", x)
        with tfutil.name_scope("inner"):
            for item in (x + 1, named, 7):
                towers.add_to_collection("losses", item)

    function = towers.TowerFunc(add, [towers.TensorSpec([], name="x")])
    for name, x in [("a", 1.0), ("b", 3.0)]:
        with TowerContext(name, True):
            function(torch.tensor(x))
    found = [towers.get_collection("losses", each) for each in ("a", "b/inner", "early/x:0", "")]
    assert found == [[1, 2], [4], [0, 0], [1, 2, 0, 3, 4, 0]]
    assert function.towers["b"].get_collection("losses", scope=".*inner") == [4]


def test_a_networks_name_picks_what_its_function_has_added():
    def scaled(x, gain=1):
        with tfutil.variable_scope("layer"):
            towers.add_to_collection("losses", gain * x.sum())
        return x

    inner = tfutil.Network("G", scaled, input_shapes=[[None, 1]])
    outer = tfutil.Network("D", lambda x: scaled(inner(x), 2), input_shapes=[[None, 1]])
    outer(torch.ones(1, 1))
    with TowerContext("t", True):
        inner(torch.ones(3, 1))
    found = [towers.get_collection("losses", each) for each in ("G/layer", "D", "t/G")]
    assert found == [[1], [2], [3]]
