import pytest
import torch
from support import (
    FIXTURES,
    assert_same_variables,
    legacy_pickle,
    load_source,
    op_source,
    read_events,
)
from torch_networks import Classifier, nested

import torchtfutil as tfutil
from torchtfutil import backend as K

BODY = """
with tf.variable_scope("Conv"):
    w = tf.get_variable("weight", [3, 3, 2, 4])
    y = tf.nn.relu(tf.nn.conv2d(x, w, [1, 1, 1, 1], "SAME"), name="lit")
for _ in range(2):
    with tf.name_scope("Block"):
        y = tf.tanh(y * y + y, name="done")
with tf.variable_scope("Head"), tf.variable_scope("Dense"):
    y = tf.reduce_mean(tf.nn.max_pool(y, [1, 2, 2, 1], [1, 2, 2, 1], "VALID"), [1, 2])
    y = tf.matmul(y, tf.get_variable("weight", [4, 5]))
return tf.concat([y, y], 1, name="scores")
"""


def names(**filters):
    return [each.name for each in K.get_all_operations(**filters)]


def test_a_legacy_graph_has_the_names_and_types_of_tensorflow():
    from real_tensorflow import v1 as tf

    source = op_source(BODY, x=(1, 4, 4, 2))
    with tf.Graph().as_default() as graph, tf.variable_scope("N", use_resource=False):
        scope = {"tf": tf}
        exec(source[source.index("def build") :], scope)
        scope["build"](tf.placeholder(tf.float32, name="x"))
    variables = [("Conv/weight", torch.ones(3, 3, 2, 4)), ("Head/Dense/weight", torch.ones(4, 5))]
    net = tfutil.load(legacy_pickle(source, [(k, v.numpy()) for k, v in variables]))
    theirs = [
        (op.name, op.type)
        for op in graph.get_operations()
        if op.type != "Const" and "/weight/" not in op.name
    ]
    ours = [(op.name, op.type) for op in K.get_all_operations(graph=net) if op.type != "Transpose"]
    assert sorted(ours) == sorted(theirs)
    assert K.get_all_operations(graph=net)[-1].shape == [None, 10]
    assert names(otype="Tanh", scope="N/Block") == ["N/Block/done", "N/Block_1/done"]
    assert names(otype="MatMul", scope="Head", graph=net) == ["N/Head/Dense/MatMul"]
    assert names(otype="MatMul", scope="Dense", graph=net) == []
    assert names(otype="MatMul", scope="Dense", beginning_scope=False) == ["N/Head/Dense/MatMul"]
    assert names(scope="", graph=net) == ["N/x", "N/scores"]


def upstream(op):
    found, pending = set(), [op]
    while pending:
        if (each := pending.pop()) not in found:
            found.add(each)
            pending += each.inputs
    return {each.name for each in found}


@pytest.mark.parametrize("name", ["styled", "growing", "critic", "module", "function"])
def test_graphs_are_whole_and_ordered(name, request, tmp_path):
    if func := {"module": Classifier, "function": nested}.get(name):
        net = tfutil.Network("T", func, input_shapes=[[None, 3]])
    else:  # with components, a custom gradient, and assignments
        net = request.getfixturevalue(name)
    ops = K.get_all_operations(graph=net, sort=True)
    assert [K.get_operationID(op) for op in ops] == list(range(len(ops)))
    assert all(K.get_operationID(x) < K.get_operationID(op) for op in ops for x in op.inputs)
    variables = {f"{net.scope}/{key.replace('.', '/')}": v for key, v in net.vars.items()}
    assert sorted(names(otype="VariableV2", graph=net)) == sorted(variables)
    assert len(names(otype="Placeholder", graph=net)) == net.num_inputs
    ends = [op for op in ops if op.name.rpartition("/")[2] in net.output_names]
    reached = set().union(*map(upstream, ends))
    assert {key for key, v in variables.items() if v.requires_grad} | {ops[0].name} <= reached
    K.save_graph(tmp_path, net)
    nodes = read_events(tmp_path).Graph().node
    assert [(x.name, x.op) for x in nodes] == [(op.name, op.type) for op in ops]
    assert {x.lstrip("^") for node in nodes for x in node.input} <= {op.name for op in ops}
    assert len({op.name for op in ops}) == len(ops)


def test_branches_and_loops_are_part_of_the_graph():
    net = load_source("""
y = tf.cond(tf.reduce_sum(x) > 0, lambda: tf.sin(x), lambda: tf.cos(x), name="either")
_, y = tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.exp(y)), [tf.constant(0), y])
return tf.identity(y, name="out")
""")
    ops = K.get_all_operations(graph=net)
    (merge,) = K.get_all_operations("Merge", graph=net)
    assert [x.type for x in merge.inputs] == ["Sin", "Cos", "Greater"]
    assert {"N/x", merge.name, *names(otype="Exp", graph=net)} <= upstream(ops[-1])
    assert {"Exp", "Less"} <= {op.type for op in ops}


def test_a_torch_graph_is_captured_without_a_trace_left():
    net = tfutil.Network("C", Classifier, input_shapes=[[None, 3]])
    twin, seed = net.clone("Twin"), torch.get_rng_state()
    ops = K.get_all_operations(lambda kind: kind != "VariableV2", graph=net)
    assert [(op.name, op.shape) for op in ops] == [
        ("C/features", [None, 3]),
        ("C/hidden/MatMul", [None, 4]),
        ("C/norm/FusedBatchNormV3", [None, 4]),
        ("C/act/Relu", [None, 4]),
        ("C/head/MatMul", [None, 2]),
        ("C/Mul", [None, 2]),
        ("C/AddV2", [None, 2]),
        ("C/output", [None, 2]),
    ]
    assert [x.name for x in ops[4].inputs] == ["C/act/Relu", "C/head/weight", "C/head/bias"]
    assert_same_variables(net, twin)
    assert net.module.training
    assert torch.equal(seed, torch.get_rng_state())


def test_the_default_graph_is_the_sessions(fresh_session, tmp_path):
    with pytest.raises(tfutil.Error, match="no network"):
        K.save_graph(tmp_path)
    first, second = (tfutil.Network(k, nested, input_shapes=[[None, 3]]) for k in "AB")
    tfutil.get_variable("step", [])
    with tfutil.create_session():
        assert names() == []
    assert names() == [*names(graph=first), *names(graph=second), "step"]
    assert names(device="/cpu:0") == names(device=lambda name: "CPU" in name) == names()
    assert names(device="/gpu:0") == []
    op = K.get_all_operations("MatMul", graph=second)[1]
    assert op.name == "B/Inner/Head/MatMul"
    assert K.get_operationID(op, fresh_session) == K.get_operationID(op) + len(names(graph=first))
    assert K.get_all_operations(footprint=K.get_operation_footprint(op)) == [op]
    for call, message in (
        (lambda: K.get_operationID(op, first), "not an operation of that graph"),
        (lambda: names(graph=first.module), "graph must be a Network"),
        (lambda: names(scope="("), "scope must be a regular expression"),
        (lambda: names(otype=3), "otype must be"),
    ):
        with pytest.raises(tfutil.Error, match=message):
            call()


def test_a_node_keeps_its_type_under_any_name():
    net = load_source("""
y = tf.nn.bias_add(tf.pad(x, [[0, 0], [1, 1]], "REFLECT", "a"), tf.zeros([5]), name="b")
return tf.cumsum(tf.squared_difference(y, 1.0, "c"), name="d")
""")
    types = {op.name: op.type for op in K.get_all_operations(graph=net)}
    expected = {"N/a": "MirrorPad", "N/b": "BiasAdd", "N/c": "SquaredDifference", "N/d": "Cumsum"}
    assert expected.items() <= types.items()


def test_each_node_of_a_graph_file_has_its_type_once():
    net = tfutil.load(FIXTURES / "format_v1_graph.safetensors")
    theirs = [node.op for node in net.module.function.graph.values()]
    for kind in ("Conv2D", "Conv2DBackpropInput", "Tanh"):
        assert len(names(otype=kind, graph=net)) == theirs.count(kind) > 0
