"""No attribute of a node is ignored, unless that cannot change a result."""

import numpy as np
import pytest
import torch
from graph_support import assert_graph_parity, node, placeholder, text_graph

import torchtfutil as tfutil
from torchtfutil.compat.graphs import op_support
from torchtfutil.compat.graphs.nodes import CUDA_OPS, Node
from torchtfutil.compat.ops import registry

X = placeholder("x", None)


def test_every_attribute_that_tensorflow_defines_is_accounted_for():
    from tensorflow.python.framework import op_def_registry

    plug_ins = (*CUDA_OPS, "ImageProjectiveTransform")
    for op in {*registry.CONVERTERS, *op_support.STRUCTURAL}.difference(plug_ins):
        attrs = {each.name: each.default_value for each in op_def_registry.get(op).attr}
        assert not op_support.unread(Node("n", op, attrs=attrs)), op


def test_unread_attributes_are_listed_at_once(tmp_path):
    nodes = (
        node("a", "Relu", "x", leak="f: 0.5", _note="i: 1"),
        node("c", "StringJoin", "x", separator=r"""s: "\377" """),
        node("b", "GatherNd", "a", "x", bad_indices_policy='s: "ERROR"'),
        node("y", "GatherNd", "b", "c", bad_indices_policy='s: "IGNORE"'),
    )
    listed = r"leak=0.5 \(a\).*GatherNd with the attribute bad_indices_policy='IGNORE' \(y\)"
    with pytest.raises(tfutil.Error, match=listed) as caught:
        tfutil.load_graph(text_graph(tmp_path, X, *nodes))
    assert "StringJoin with the attribute separator" in str(caught.value)  # which is no UTF-8


def test_types_of_results(tmp_path):
    def build(tf, a):
        return [
            tf.raw_ops.BatchMatMulV3(x=a, y=a, Tout=tf.int32),
            *tf.raw_ops.TopKV2(input=a, k=1, index_type=tf.int64),
        ]

    assert_graph_parity(tmp_path, build, np.int8([[[100, -128], [127, 3]]]))


def gradient(net):
    x = torch.tensor([0.3], requires_grad=True)
    net(x).backward()
    return x.grad.item()


def test_a_replaced_gradient_is_followed_or_refused(tmp_path):
    def load(*nodes):
        tfutil.save(tfutil.load_graph(text_graph(tmp_path, X, *nodes), outputs="y"), saved)
        return tfutil.load(saved)

    saved = tmp_path / "net.safetensors"
    custom = node("y", "IdentityN", "f", "x", _gradient_op_type='s: "CustomGradient-1"')
    assert gradient(load(node("y", "Round", "x", _gradient_op_type='s: "Identity"'))) == 1
    assert gradient(load(node("f", "Neg", "x"), custom)) == -1
    for nodes in (
        [node("y", "Round", "x", _gradient_op_type='s: "Mine"')],
        [node("f", "Round", "x"), custom],
        [node("r", "Identity", "x"), node("f", "Identity", "r"), custom],
    ):
        net = load(*nodes)
        assert net.run([1.75]) == (2 if "Round" in nodes[0] else 1.75)
        with pytest.raises(tfutil.Error, match="that the graph does not hold"):
            gradient(net)


@pytest.mark.parametrize("value", [0.5, np.float32(0.5), torch.tensor(0.5), 2**40])
def test_a_keyword_is_not_cut_to_an_integer(tmp_path, value):
    zero = node("zero", "Const", dtype="type: DT_INT32", value="tensor { dtype: DT_INT32 }")
    count = node("count", "PlaceholderWithDefault", "zero", dtype="type: DT_INT32")
    nodes = placeholder("x", None, dtype="DT_INT32"), zero, count, node("y", "Add", "x", "count")
    net = tfutil.load_graph(text_graph(tmp_path, *nodes))
    assert net.run([1], count=torch.tensor(2.0)) == 3
    with pytest.raises(tfutil.Error, match="count must be int32"):
        net.run([1], count=value)
