"""`half()`, `bfloat16()`, `double()`, `float()` and `to(dtype)`, against plain torch and NumPy."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from graph_support import constant, node, placeholder, text_graph
from support import (
    FIXTURES,
    assert_close,
    assert_same_variables,
    fixture_network,
    legacy_pickle,
    load_source,
    op_source,
    randn,
)
from torch import nn
from torch.overrides import TorchFunctionMode
from twins import KINDS, Plain, X, twin

import torchtfutil as tfutil
from torchtfutil.base.arrays import as_tensor

SHORT = [torch.float16, torch.bfloat16]
TYPES = [*SHORT, torch.float64]
QUIET = {"randomize_noise": False}


@pytest.fixture(params=KINDS)
def net(request, tmp_path):
    return twin(request.param, tmp_path)


def assert_same(got, expected):
    torch.testing.assert_close(as_tensor(got, ""), expected.detach(), rtol=0, atol=0)


class Products(TorchFunctionMode):
    """Notes the types that products and convolutions compute in."""

    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.__name__.startswith(("conv", "matmul")):
            self.types.add(result.dtype)
        return result


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_it_computes_as_a_converted_torch_module_does(net, dtype):
    net.run(X)
    net.module.to(dtype)
    plain = Plain().to(dtype)
    expected = plain(torch.tensor(X).to(dtype))
    assert_same(net.run(X, minibatch_size=4), expected)
    assert_same(y := net(X), expected)
    templates = [*net.input_templates, *net.output_templates]
    assert {x.dtype for x in (*templates, *(x.output for x in net.list_layers()))} == {dtype}
    got = torch.autograd.grad(y.sum(), list(net.trainables.values()))
    for pair in zip(got, torch.autograd.grad(expected.sum(), plain.parameters()), strict=True):
        assert_same(*pair)
    net.module.second.register_forward_hook(lambda m, i, o: o.double())
    if net._body.torch_code is None:  # which takes a hook's result back to its own type
        assert_same(net.run(X), expected)


def test_each_spelling(net):
    variables = net.vars
    for convert, dtype in [
        (lambda: net.to(torch.float64), torch.float64),
        (lambda: net.to("cpu"), torch.float64),
        (lambda: net.to(dtype=torch.float32), torch.float32),
        (lambda: net.to("cpu", torch.bfloat16, non_blocking=True), torch.bfloat16),
        (lambda: net.to(torch.zeros(1).half()), torch.float16),
        (net.double, torch.float64),
        (nn.Sequential(net).float, torch.float32),
    ]:
        convert()
        assert net(X).dtype == dtype
    assert all(net.vars[name] is x for name, x in variables.items())
    with pytest.raises(tfutil.Error, match=r"computes in .* not torch.int32"):
        net.to(torch.int32)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_copies_and_files_keep_the_type(net, dtype):
    expected = net.to(dtype)(X)
    tfutil.save(net, file := io.BytesIO())
    copies = [net.clone(), copy.deepcopy(net), net.clone_and_update(kwargs={})]
    trust, files = net._body.torch_code is not None, (file.getvalue(), pickle.dumps(net))
    copies += [tfutil.load(io.BytesIO(each), trust=trust) for each in files]
    net.update({})
    for each in (net, pickle.loads(pickle.dumps(net)), *copies):
        assert_same_variables(each, net)
        assert_same(each.run(X), expected)
    assert_same(pickle.loads(pickle.dumps(net.module))(torch.tensor(X).to(dtype)), expected)


def test_a_file_of_version_4():
    net = tfutil.load(FIXTURES / "format_v4.safetensors")
    assert_same(net.run(X), Plain().bfloat16()(torch.tensor(X).bfloat16()))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_exports(tmp_path, dtype):
    net = fixture_network("styled").to(dtype)
    options = {"kwargs": QUIET, "expose": {"truncation_psi": 0.5}, "verbose": False}
    tfutil.export(net, tmp_path / "net.py", **options)
    exec((tmp_path / "net.py").read_text(), exported := {"__name__": "exported"})
    inputs = [torch.randn(2, 5), torch.randn(2, 2), torch.tensor(0.5)]
    with Products() as products:
        exported["load"](tmp_path / "net.weights.safetensors")(*(x.to(dtype) for x in inputs))
    assert products.types == {dtype}
    with pytest.raises(tfutil.Error, match=r"Export net.clone\(\).float\(\)"):
        tfutil.export(net, tmp_path / "net.pkl")
    tfutil.export(net.clone().float(), tmp_path / "net.pkl", verbose=False)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", ["styled", "growing", "critic"])
def test_whole_networks_with_the_same_noise(name, dtype):
    net = fixture_network(name)
    inputs = [randn(4, *shape[1:]) for shape in net.input_shapes]
    torch.manual_seed(1)
    expected = net(*inputs, return_as_list=True)[0]
    for passes in (True, False):
        for has_gradients in (True, False):
            torch.manual_seed(1)
            with torch.set_grad_enabled(has_gradients), Products() as products:
                y = net.to(dtype).use_passes(passes)(*inputs, return_as_list=True)[0]
            assert products.types == {y.dtype} == {dtype}
            assert_close(y.double(), expected, max(1e-5, 8 * torch.finfo(dtype).eps))


def test_a_component_can_have_a_type_of_its_own():
    net, z = fixture_network("styled"), randn(2, 5)
    expected = net.run(z, None, **QUIET)
    net.components.synthesis.module.half()
    for each in (net, net.clone(truncation_psi=0.6), pickle.loads(pickle.dumps(net))):
        with Products() as products:
            y = each.run(z, None, **QUIET)
        assert products.types == {torch.float32, torch.float16} and y.dtype == np.float32
        assert_close(y, expected, 8e-3)


def test_double_has_the_digits_of_constants_and_arguments():
    net = load_source(
        """
        third = tf.constant(1.0) / 3
        y = tf.cast(tf.cast(x * 0.1, tf.float16), tf.float32) + np.sqrt([2, 3, 5]) + third
        y = tf.cond(tf.reduce_sum(x) < 1e9, lambda: tf.nn.leaky_relu(-y, 0.3), lambda: y)
        y = tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, tf.sin(y) * 0.7), [0, y])[1]
        return y * kwargs.get("gain", 1) / tf.cast(tf.shape(x)[0] - 1, tf.float32)
        """
    ).double()
    x, gain = np.random.randn(4, 3), np.random.randn(3)
    y = -0.3 * (x * 0.1 + np.sqrt([2, 3, 5]) + 1 / 3)
    assert_close(net.run(x, gain=gain), np.sin(np.sin(y) * 0.7) * 0.7 * gain / 3, 1e-14)


def test_gradcheck(net):
    for each, shape in ((net, (2, 3)), (fixture_network("growing"), (1, 6))):
        x, others = torch.randn(shape).double().requires_grad_(), [None] * (each.num_inputs - 1)
        each.double()
        for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
            assert check(lambda x: each(x, *others), [x], fast_mode=True)  # noqa: B023


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_sizes_and_places_are_not_rounded(dtype):
    body = """
        rows = tf.cast(tf.shape(x)[0], tf.float32)
        share = tf.cond(tf.shape(x)[0] > 5, lambda: rows * 0.7, lambda: rows)
        count = tf.cast(share, tf.int32)
        turns = tf.while_loop(lambda t: t < 300.0, lambda t: t + 1.0, [0.0])
        places = tf.cast(tf.range(rows) + tf.sign(x[:, 0]), tf.int32)
        images = tf.image.resize_nearest_neighbor(x[None, :, :, None], [count, 3])
        return images, places, turns, tf.reduce_sum(x * x) / (rows * 1e3)
    """
    net, x = load_source(body).to(dtype), np.full([4110, 3], 300, np.float32)
    images, places, turns, energy = net(x)
    assert images.shape[1] == int(np.float32(4110) * np.float32(0.7)) == 2877
    assert places.tolist() == list(range(1, 4111)) and turns == 300
    assert energy.dtype == dtype and energy == 270


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_graph_without_variables(tmp_path, dtype):
    nodes = placeholder("x", None, 2), constant("w", [1, 2, 3, 4], 2, 2)
    net = tfutil.load_graph(text_graph(tmp_path, *nodes, node("y", "MatMul", "x", "w")))
    tfutil.save(net.to(dtype), file := io.BytesIO())
    x = torch.randn(3, 2, dtype=torch.float64)
    expected = x.to(dtype) @ torch.tensor([[1, 2], [3, 4]], dtype=dtype)
    assert_same(tfutil.load(io.BytesIO(file.getvalue()))(x), expected)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_gradients_scans_and_spectra_inside_the_source(dtype):
    body = """
        w = tf.get_variable("w", [3])
        slope, by_w = tf.gradients(tf.sin(x * w), [x, w])
        sums = tf.scan(lambda total, row: total + row, slope, tf.zeros([3]))
        return sums + by_w + tf.abs(tf.signal.fft(tf.complex(x, x)))
    """
    w, x = np.float32([0.5, 1, 2]), X.astype(float)
    net = tfutil.load(legacy_pickle(op_source(body, x=(1, 3)), [("w", w)])).to(dtype)
    expected = (np.cos(x * w) * w).cumsum(0) + (np.cos(x * w) * x).sum(0)
    got = net.run(x).astype(float)
    assert_close(got, expected + abs(np.fft.fft(x + 1j * x)), 8 * torch.finfo(dtype).eps)


def test_a_torch_function():
    def scaled(x):
        return x @ tfutil.get_variable("weight", [3, 2])

    net = tfutil.Network("F", scaled, input_shapes=[[None, 3]]).double()
    for each in (net, net.clone_and_update(kwargs={})):
        assert_close(each.run(X), X.astype(float) @ net.get_var("weight"), 1e-14)
        assert {layer.output.dtype for layer in each.list_layers()} == {torch.float64}


@pytest.mark.parametrize("dtype", SHORT, ids=str)
def test_ops_that_torch_lacks_in_16_bits(dtype):
    body = """
        means = tf.nn.avg_pool3d(x[None, :, :, None, None], [1, 2, 3, 1, 1], [1] * 5, "VALID")
        return tf.reshape(means, [-1]), tf.linalg.det(x[:3])
    """
    x = torch.tensor(X).to(dtype)
    means, determinant = load_source(body).to(dtype)(x)
    tolerance, rows = torch.finfo(dtype).eps, x.double().mean(1)
    assert_close(means.double(), (rows[1:] + rows[:-1]) / 2, tolerance)
    assert_close(determinant.double(), x[:3].double().det(), tolerance)


@pytest.mark.parametrize("dtype", SHORT, ids=str)
def test_a_dropout_that_keeps_all_changes_nothing(dtype):
    body = """
        keep, draws = tf.get_variable("keep", []), tf.random_uniform(tf.shape(x))
        return x * tf.floor(keep + draws) * tf.cast(draws < tf.reduce_mean(x), x.dtype)
    """
    net = load_source(body, variables=[("keep", np.float32(1))]).to(dtype)
    assert_same(net(x := torch.ones(10_000, 3, dtype=dtype)), x)


@pytest.mark.parametrize("dtype", [*TYPES, torch.float32], ids=str)
def test_a_declared_float16_is_not_what_a_step_falls_back_on(dtype):
    body = """
        x = tf.cast(x, tf.float16)
        return x * tf.rsqrt(tf.square(x)) + tf.random_normal(tf.shape(x), dtype=x.dtype)
    """
    torch.manual_seed(1)
    expected = 1 + torch.randn(4, 3)
    torch.manual_seed(1)
    got = load_source(body).to(dtype)(torch.full([4, 3], 512.0))
    assert_close(got.double(), expected, max(1e-6, 2 * torch.finfo(dtype).eps))
