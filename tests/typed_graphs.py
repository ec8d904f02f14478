"""Graph files of the ops of typed_ops.py, with TensorFlow's results."""

import numpy as np
from support import assert_close

import torchtfutil as tfutil
from torchtfutil.base.arrays import DTYPE_NAMES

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
