"""The cases that hold every op to TensorFlow on the CPU, on a GPU. So a new op comes here too."""

import functools

import layer_cases
import numpy as np
import op_type_cases
import program_cases
import pytest
import torch
from graph_support import FORMS, unpack
from program_support import run_program
from recorded_cases import assert_layer_case, assert_program_case
from support import assert_close, legacy_pickle, load_source, op_source, randn
from typed_graphs import assert_same, typed_network

import torchtfutil as tfutil
from torchtfutil.base.structures import leaves
from torchtfutil.compat.graphs import op_support  # noqa: F401 (which registers the ops)
from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.kernels import control_kernels
from torchtfutil.compat.kernels.list_values import Elements
from torchtfutil.compat.ops.registry import CONVERTERS


@pytest.fixture(scope="module")
def every_op(tmp_path_factory):
    pytest.importorskip("tensorflow")
    ops = sorted(CONVERTERS)
    return functools.cache(lambda x: typed_network(tmp_path_factory.mktemp(x), x, ops, 0))


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [("float16", "gpu"), ("float32", "gpu"), ("float32", "mps"), ("int64", "strictest")],
)
def test_every_op_of_graph_files(request, every_op, dtype, kind):
    device, (net, arrays, expected) = request.getfixturevalue(kind), every_op(dtype)
    assert_same(net.to(device).run(*arrays, return_as_list=True), expected, dtype)


# Those with a tolerance of their own draw random numbers.
@pytest.mark.parametrize("case", [x for x in layer_cases.CASES if x not in layer_cases.TOLERANCES])
def test_layers_and_their_gradients(strictest, case):
    assert_layer_case(case, strictest)


@pytest.mark.parametrize("case", program_cases.CASES)
def test_layers_in_a_program(strictest, case):
    with tfutil.create_session({"device": strictest}):
        assert_program_case(case)


@pytest.mark.parametrize("case", op_type_cases.CASES)
def test_the_rest_of_stored_source_runs(strictest, case):
    """Most of these draw random numbers, which differ between devices."""
    text = layer_cases.source(op_type_cases.CASES[case])

    def program(tf):
        exec(text[text.index("def build") :], names := {"tf": tf})
        outputs = names["build"](x := tf.placeholder(tf.float32))
        with tfutil.create_session({"device": strictest}), tf.Session() as session:
            session.run(tf.global_variables_initializer())
            return session.run(outputs, {x: randn(2, 4, 6, 4)})

    assert all(np.isfinite(y).all() for y in leaves(run_program(program)))


WIDE = "tf.cast(x, tf.float64)"
#: Each would lose the small term in float32, or has a kernel that some GPU lacks.
GAPS = {
    "float64": f"tf.cast(({WIDE} + 1e9) - 1e9, tf.float32)",
    "a float64 output": f"tf.gather({WIDE}, tf.argmax(x, 1), axis=1) + 1e9",
    "float64 in a branch": f"""
        wide = {WIDE} + 1e9
        pick = lambda: tf.cast(tf.where(x > 0, wide, wide + 1) - 1e9, tf.float32)
        return tf.cond(tf.reduce_max(x) > 0, pick, lambda: x)
    """,
    "float64 in a loop": f"""
        step = lambda i, y: (i + 1, tf.where(x > 0, y, y + tf.cast(i, tf.float64)))
        _, y = tf.while_loop(lambda i, y: i < 3, step, [0, {WIDE} + 1e9])
        return tf.cast(y - 1e9, tf.float32)
    """,
    "a quotient of sizes": "x * tf.cast(tf.shape(x)[0] / 3, tf.float32)",
    "integer products": """
        n = tf.cast(x * 3e4, tf.int32)
        return x * 0, tf.matmul(n, n, transpose_b=True), tf.einsum('ij,ij->i', n, n)
    """,
    "a decomposition": "tf.linalg.eigh(tf.matmul(x, x, transpose_a=True))[0] + x",
}


@pytest.mark.parametrize("passes", [False, True])
@pytest.mark.parametrize("case", GAPS)
def test_the_host_computes_what_a_gpu_lacks(strictest, case, passes):
    def results(device):
        net = load_source(GAPS[case]).to(device).use_passes(passes)
        x = torch.tensor(randn(4, 3), device=device, requires_grad=True)
        outputs = net.get_output_for(x, return_as_list=True)
        return *outputs, *torch.autograd.grad(outputs[0].sum(), x)

    for got, expected in zip(results(strictest), results("cpu"), strict=True):
        assert got.dtype == expected.dtype
        assert_close(got, expected, 1e-5 if got.dtype == torch.float32 else 1e-14)


def test_float64_variables_are_refused_with_advice_that_works(mps):
    variables = [("w", np.float64([1, 2, 3]))]
    body = f"tf.cast({WIDE} * tf.get_variable('w', [3], tf.float64), tf.float32)"
    with pytest.raises(tfutil.Error, match=r"has no float64.*'cpu'"):
        tfutil.load(legacy_pickle(op_source(body, x=(1, 3)), variables), device=mps)
    net = load_source(body, variables=variables).float().to(mps)
    assert_close(net.run(randn(2, 3)), randn(2, 3) * [1, 2, 3])


X = np.float32([[1, 2, 3], [4, 5, 6]])
#: `at` is [1, 7, -3]. The results are those that TensorFlow documents for a GPU.
OUT_OF_RANGE = {
    "tf.gather(x, at)": [[4, 5, 6], [0, 0, 0], [0, 0, 0]],
    "tf.gather(x[:0], at)": np.zeros([3, 3]),
    "tf.gather_nd(x, at[:, None])": [[4, 5, 6], [0, 0, 0], [0, 0, 0]],
    "tf.nn.embedding_lookup(x, at)": [[4, 5, 6], [0, 0, 0], [0, 0, 0]],
    "tf.scatter_nd(at[:, None], x[0], [2])": [0, 1],
    "tf.tensor_scatter_nd_update(x[1], at[:, None], x[0])": [4, 1, 6],
    "tf.scatter_add(tf.get_local_variable('v', [2], initializer=tf.ones), at, x[0])": [1, 2],
    "tf.unsorted_segment_sum(x[0], at, 2)": [0, 1],
    "tf.unsorted_segment_prod(x[1], at, 2)": [1, 4],
    "tf.nn.sparse_softmax_cross_entropy_with_logits(labels=at[:2], logits=x * 0)": [
        np.log(3),
        np.nan,
    ],
}


@pytest.mark.parametrize("call", OUT_OF_RANGE)
def test_an_index_out_of_range_neither_ends_the_process_nor_waits(gpu, waits, call):
    net = load_source(f"at = tf.cast(x[0], tf.int32) * [1, 3, -1] + [0, 1, 0]\nreturn {call}")
    with pytest.raises(tfutil.Error):
        net(torch.tensor(X))
    x = torch.tensor(X, device=gpu)
    assert_close(net.to(gpu)(x), OUT_OF_RANGE[call], equal_nan=True)
    with waits() as found:
        net(x)
    assert not found


@pytest.mark.parametrize(
    "call",
    [
        "tf.random.categorical(tf.log(-x), 2)",
        "tf.random.poisson(-x, [])",
        "tf.dynamic_stitch([-tf.cast(x, tf.int32)], [x])",
    ],
)
def test_other_bad_values_are_errors(gpu, call):
    with pytest.raises(tfutil.Error, match="N failed at"):
        load_source(call).to(gpu)(X)


@pytest.mark.parametrize(
    ("name", "flag"), [("dcgan", "is_training"), ("cyclegan", "phase"), ("pix2pix", None)]
)
def test_a_graph_file_waits_once_in_a_run(gpu, waits, tmp_path, name, flag):
    folder, expected = unpack(tmp_path, name)
    names, values = [str(expected["input"]), flag], [expected["x"], False]
    count = 2 if flag else 1
    ends = {"inputs": names[:count], "outputs": ["fake:0"]}
    net = tfutil.load_graph(folder / FORMS["meta"], device=gpu, **ends)
    net.run(*values[:count])
    with waits() as found:
        assert_close(net.run(*values[:count]), expected["inference"])
    assert len(found) <= 1, found


SIZES = """
    shape = tf.cast(tf.cast(tf.shape(x), tf.float32) * 1.5, tf.int32)
    with tf.control_dependencies([tf.assert_positive(shape)]):
        y = tf.pad(x, tf.stack([shape * 0, shape - tf.shape(x)], 1))
    y = tf.image.resize_nearest_neighbor(y[None, ..., None], shape * 2, True)[0, ..., 0]
    y = tf.cond(shape[0] > 3, lambda: y[shape[0] :], lambda: -y)
    return tf.while_loop(lambda i, y: i < shape[1], lambda i, y: (i + 1, tf.sin(y)), [0, y])[1]
"""


def test_what_follows_from_sizes_is_worked_out_without_a_wait(gpu, waits):
    on_cpu, net = load_source(SIZES), load_source(SIZES).to(gpu)
    for rows in (2, 4, 2):
        net(x := torch.tensor(randn(rows, 3), device=gpu))
        with waits() as found:
            y = net(x)
        assert not found
        assert_close(y, on_cpu(x.cpu()))


def test_an_empty_tensor_array_has_no_lengths(gpu):
    found = control_kernels.lengths(Context(None, gpu), Elements(0, False, None), (3,), torch.float)
    assert (found.shape, found.device) == ((0,), gpu)


def test_a_first_call_can_be_inside_torch_func(gpu):
    net, x = load_source("tf.sin(x * [1.0, 2, 3])").to(gpu), torch.tensor(randn(2, 3), device=gpu)
    expected = np.cos(randn(2, 3) * [1, 2, 3]) * [1, 2, 3]
    assert_close(torch.func.grad(lambda x: net(x).sum())(x), expected)
