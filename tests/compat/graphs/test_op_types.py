"""Each op gives TensorFlow's values on each type that TensorFlow has a CPU kernel for."""

import os
import random

import numpy as np
import pytest
from support import assert_close

import torchtfutil as tfutil
from torchtfutil.base.arrays import DTYPE_NAMES
from torchtfutil.compat.graphs import op_support  # noqa: F401 (which registers the ops)
from torchtfutil.compat.ops.registry import CONVERTERS

ROUNDS = int(os.environ.get("TORCHTFUTIL_FUZZ_ROUNDS", 0))
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}
INTEGERS = [name for name in DTYPE_NAMES if "int" in name]
#: Ops that are refused on these types. No graph gets such a gradient from `tf.gradients`.
REFUSED = {
    **dict.fromkeys(("MaxPoolGrad", "MirrorPadGrad", "StridedSliceGrad"), ("int64", "uint64")),
    **dict.fromkeys(("Dilation2DBackpropInput", "Dilation2DBackpropFilter"), INTEGERS),
    "ClipByValue": ("complex64", "complex128"),
    "Tile": ("uint16",),  # by TensorFlow itself, once it runs
    "Range": ("float16",),  # by TensorFlow itself, for constants
}
#: Those that torch needs help with on several types, and that every sample therefore has.
DELICATE = "ArgMax Conv2DBackpropInput Dilation2D FloorDiv MaxPool MaxPoolWithArgmax ScatterNd"


def typed_network(folder, dtype, ops, seed):
    """One graph of all these ops, its inputs, and TensorFlow's outputs by name.

    With an odd seed, all operands but one are constants, which take other paths.
    """
    import typed_ops
    from real_tensorflow import v1 as tf

    arrays = typed_ops.values(dtype, seed)
    ops = [op for op in ops if dtype not in REFUSED.get(op, ()) and typed_ops.recipe_of(op)]
    plain = tf.ConfigProto()
    plain.graph_options.rewrite_options.disable_meta_optimizer = True
    plain.graph_options.place_pruned_graph = True  # some nodes have no kernel
    with tf.Graph().as_default() as graph, tf.Session(config=plain) as session:
        tensors = {name: tf.constant(x) for name, x in arrays.items()}
        arrays = {"x": arrays["x"]} if seed % 2 else arrays
        inputs = {name: tf.placeholder(dtype, x.shape, name) for name, x in arrays.items()}
        outputs = {y.name: y for op in ops for y in typed_ops.results_of(op, tensors | inputs)}
        expected = session.run(outputs, {inputs[name]: x for name, x in arrays.items()})
    (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    net = tfutil.load_graph(folder / "graph.pb", inputs=list(inputs), outputs=list(outputs))
    return net, list(arrays.values()), {name: np.asarray(y) for name, y in expected.items()}


def assert_same(results, expected, dtype):
    for got, (name, wanted) in zip(results, expected.items(), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind in "iub":
            np.testing.assert_array_equal(got, wanted, name)
        else:
            pair = got.astype(complex), wanted.astype(complex)
            assert_close(*pair, TOLERANCES.get(dtype, 1e-5), name, equal_nan=True)


@pytest.mark.parametrize("seed", range(ROUNDS or 2))
@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_ops_on_a_type(tmp_path, dtype, seed):
    """uint64 gets every op: a kernel that takes its bits for a signed number fails silently."""
    ops = sorted(CONVERTERS)
    if not (ROUNDS or dtype == "uint64"):
        ops = sorted({*DELICATE.split(), *random.Random(f"{dtype}{seed}").sample(ops, 30)})
    net, arrays, expected = typed_network(tmp_path, dtype, ops, seed)
    assert_same(net.run(*arrays, return_as_list=True), expected, dtype)


@pytest.mark.parametrize("dtype", ["uint16", "uint64"])
def test_an_export_wraps_round_too(tmp_path, dtype):
    ops = ["AddV2", "Mul", "FloorDiv", "Less", "Maximum", "Sum", "MaxPool", "RightShift"]
    net, arrays, expected = typed_network(tmp_path, dtype, ops, 0)
    tfutil.export(net, tmp_path / "net.py", example=arrays, tolerance=0, verbose=False)
    assert_same(net.run(*arrays, return_as_list=True), expected, dtype)
