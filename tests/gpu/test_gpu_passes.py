"""What a traced network costs on a GPU: its calls, and its modulation in each number type."""

import itertools
import random
import re
import runpy
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from support import FIXTURES, IMPORTS, assert_close, legacy_pickle, load_source, randn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import torchtfutil as tfutil
from torchtfutil.base.devices import module_of
from torchtfutil.compat.passes import product_sums

QUIET = {"randomize_noise": False}


class Calls(TorchDispatchMode):
    """All that reach torch's dispatcher, views too, with the shapes of their operands."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        shapes = [tuple(x.shape) if torch.is_tensor(x) else None for x in args]
        self.made.append((op.overloadpacket.__name__, shapes))
        return op(*args, **(kwargs or {}))


def generator(gpu, **kwargs):
    return tfutil.Network("G", "deep_styled.generator", **kwargs).to(gpu)


def latents(gpu, rows=1, seed=0):
    return torch.tensor(randn(rows, 8, seed=seed), device=gpu)


@torch.no_grad()
def test_a_frozen_generator_of_1024_pixels_makes_few_calls_and_always_the_same(gpu, waits):
    net, logs = generator(gpu).freeze(), []
    assert net(latents(gpu), None).shape == (1, 3, 1024, 1024)
    for z in (latents(gpu, seed=1), latents(gpu, seed=2)):
        with waits() as found, Calls() as calls:
            net(z, None)
        assert not found
        logs.append(calls.made)
    assert logs[0] == logs[1]
    assert len(logs[0]) < 250
    assert not {"_to_copy", "copy_", "_local_scalar_dense"} & {name for name, _ in logs[0]}


@pytest.mark.parametrize("grouped", [True, False])
def test_a_frozen_generator_draws_what_the_plain_graph_does(gpu, grouped):
    net = generator(gpu, levels=4, depth=1, grouped=grouped).freeze()
    plain = net.clone().use_passes(False)
    for rows in (1, 3):
        assert_close(*(each.run(randn(rows, 8), None, **QUIET) for each in (net, plain)))
        for each in (net, plain):
            each.set_var("Synthesis/Layer3/style_weight", randn(8, 8))
    assert net.run(randn(0, 8), None, **QUIET).shape == (0, 3, 32, 32)


def test_the_benchmark_counts_calls(gpu, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(FIXTURES / "styled.pkl"), "--device", str(gpu)])
    runpy.run_path(str(FIXTURES.parents[1] / "scripts/benchmark_calls.py"), run_name="__main__")
    plain, frozen = map(int, re.findall(r"(\d+) calls", capsys.readouterr().out))
    assert 0 < frozen < plain


def test_a_capture_keeps_alive_what_it_reads_and_prepares_nothing(gpu, monkeypatch):
    net = load_source('x * tf.exp(tf.get_variable("v", [3]))', variables=[("v", randn(3))])
    net, x = net.to(gpu).freeze(), torch.ones(1, 3, device=gpu)

    class Operands(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.mul.Tensor:
                self.prepared = StorageWeakRef(args[1].untyped_storage())
            return op(*args, **(kwargs or {}))

    with torch.no_grad():
        net(x)
    with monkeypatch.context() as patch:
        patch.setattr(module_of(gpu), "is_current_stream_capturing", lambda: True, raising=False)
        with torch.no_grad(), Operands() as seen:
            net(x)
        with pytest.raises(tfutil.Error, match="once before the capture"):
            net(x)
    net.set_var("v", np.zeros(3))
    assert net.run(x).tolist() == [[1] * 3]
    assert not seen.prepared.expired()


def test_prepared_weights_let_torch_swap_the_variables(gpu):
    net = load_source('x + tf.get_variable("v", [3])[None]', variables=[("v", randn(3))])
    net.to(gpu).freeze().run(randn(1, 3))
    torch.utils.swap_tensors(net.vars["v"], torch.nn.Parameter(torch.ones(3, device=gpu)))
    assert_close(net.run(randn(1, 3)), randn(1, 3) + 1)


def test_a_sum_of_three_products_is_not_reordered_for_ever(gpu, monkeypatch):
    body = """
        gains = x[:, :, None, None]
        return tf.tile(gains, [1, 1, 2, 2]) * gains + gains * 2 + gains * 3
    """
    net, x, turns = load_source(body), randn(2, 3), iter(range(100))

    def counted(*args, insert=product_sums.insert):
        assert next(turns, None) is not None
        return insert(*args)

    monkeypatch.setattr(product_sums, "insert", counted)
    assert_close(net.clone().to(gpu).run(x), net.run(x))


@torch.no_grad()
def test_a_cuda_graph_replays_a_frozen_generator(gpu):
    if gpu.type != "cuda":
        pytest.skip("needs CUDA")
    net, z = generator(gpu, levels=5, grows=True).freeze(), latents(gpu)
    plain, graphs = net.clone().use_passes(False), [torch.cuda.CUDAGraph() for _ in range(2)]
    images = []
    for graph, is_random in zip(graphs, (False, True), strict=True):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            net(z, None, randomize_noise=is_random)
        with torch.cuda.graph(graph):
            images.append(net(z, None, randomize_noise=is_random))
    for seed in (1, 2):
        z.copy_(latents(gpu, seed=seed))
        graphs[0].replay()
        assert_close(images[0], plain(z, None, **QUIET))
    drawn = [graphs[1].replay() or images[1].clone() for _ in range(2)]
    assert not torch.equal(*drawn)


# Dense layers


def dense_program(seed):
    """Layers on the rows of `x`, on one matrix, and on each other's results."""
    rng, results = random.Random(seed), []
    lines = ["x.set_shape([None, 5, 6])", "m = x[:, 0] + 1"]
    sources = rng.choice([["m"], ["x[:, {}]", "x[:, -{}, :]"], ["m", "tf.tanh(x[:, {}])"]])
    step, ending = rng.choice(["tf.square({})", "{}"]), rng.choice(["tf.sigmoid({})", "{}"])

    def dense(x, inputs, outputs):
        number = len(lines)
        bias = rng.choice(["", " + 1", f" + var({number}1, {outputs})", f" + var({number}1) + 2"])
        y = rng.choice(["{}", "{}", "tf.nn.leaky_relu({}) * 1.5", "({}) * 3"])
        text = f"{x} @ var({number}0, {inputs}, {outputs}){bias}"
        lines.append(f"t{number} = {y.format(text) if seed % 3 == 0 else text}")
        return f"t{number}"

    for _ in range(rng.randint(7, 10)):
        width, last = rng.choice([1, 3, 4, 4]), rng.choice([1, 2, 2])
        first = dense(rng.choice(sources).format(rng.randrange(5)), 6, width)
        second = ending.format(dense(step.format(first), width, last))
        results += [each + rng.choice(["", "[:, :, None, None]"]) for each in (first, second)]
    return "def build(x, **_):\n    " + "\n    ".join([*lines, "return " + ", ".join(results)])


@pytest.mark.parametrize("seed", range(4))
def test_batched_dense_layers_give_what_single_ones_do(gpu, seed):
    print(source := dense_program(seed))
    shapes = (map(int, each.split(",")) for each in re.findall(r"var\(([\d, ]+)\)", source))
    variables = [
        (f"v{n}", np.float32(np.random.RandomState(n).standard_normal(s))) for n, *s in shapes
    ]
    header = 'def var(n, *shape): return tf.get_variable("v%d" % n, shape)\n'
    net = tfutil.load(legacy_pickle(IMPORTS + header + source, variables), device=gpu).freeze()
    x, plain = randn(3, 5, 6), net.clone().use_passes(False)
    x[1, :, 2] = np.inf
    with Calls() as calls:
        results = net.run(x)
    assert "baddbmm" in dict(calls.made)
    for got, expected in zip(results, plain.run(x), strict=True):
        assert_close(got, expected, equal_nan=True)


@pytest.mark.parametrize(
    "w", ['tf.get_variable("w", [3, 9])', "tf.constant(np.eye(3, 9), 'float32')"]
)
def test_a_weight_that_steps_share_is_not_stacked(gpu, w):
    body = f"""
        w, steps = {w}, tf.tile(x[:, None], [1, 6, 1])
        return tf.add_n([steps[:, t] @ w * 0.5 for t in range(6)])
    """
    net, x = load_source(body, variables=[("w", randn(3, 9))] * ("variable" in w)), randn(2, 3)
    with Calls() as calls:
        assert_close(net.clone().to(gpu).freeze().run(x), net.run(x))
    assert "baddbmm" not in dict(calls.made)


# Modulation


def modulated_layer(gpu, kind, size=3):
    """The network, and what its calls are made in."""
    net = tfutil.Network("N", "deep_styled.layer", size=size, declared=kind).to(gpu)
    if kind.startswith("autocast"):
        return net, torch.autocast(gpu.type, getattr(torch, kind.split()[1]))
    return net.to(getattr(torch, kind.split()[1])) if "converted" in kind else net, nullcontext()


HALVES = ["float16", "converted float16", "autocast float16"]


@pytest.mark.parametrize(
    "kind", [*HALVES, "converted bfloat16", "autocast bfloat16", "beside float16"]
)
def test_samples_share_a_filter_in_any_type(gpu, kind):
    net, mode = modulated_layer(gpu, kind)
    exact, tolerance = net.clone().cpu().float().use_passes(False), 5e-2 if "bf" in kind else 5e-3
    inputs = [torch.tensor(x, requires_grad=True) for x in (randn(3, 16, 5, 5), randn(3, 8))]

    def observe(net):
        y = net(*inputs)[0].float()
        return y, *torch.autograd.grad(y.sin().sum(), [*inputs, net.vars["weight"]])

    with mode, Calls() as calls:
        found = observe(net)
    # No tensor holds a filter for each sample.
    assert max(np.prod(shape) for _, each in calls.made for shape in each if shape) <= 3 * 16 * 25
    assert all(shapes[0][0] == 3 for name, shapes in calls.made if name == "convolution")
    for got, expected in zip(found, observe(exact), strict=True):
        assert_close(got.float(), expected, tolerance)


def test_autocast_leaves_a_sum_of_integer_squares_exact(gpu):
    body = (
        "tf.reduce_sum(tf.square([[[1, 1, 1], [3, 1, 1]]] * tf.cast(x, 'int32')[:, None]), [1, 2])"
    )
    with torch.autocast(gpu.type, torch.float16):
        assert load_source(body).to(gpu).run(np.full((1, 3), 5001.0)).item() == 14 * 5001**2


@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize("size", [1, 3])
def test_nothing_overflows_in_float16_that_did_not_before(gpu, kind, size):
    net, mode = modulated_layer(gpu, kind, size)
    plain, w, compared = net.clone().use_passes(False), randn(size, size, 16, 4), 0
    exact = net.clone().cpu().float().use_passes(False)
    for activations, styles, weights in itertools.product([1, 6e4], [1e-4, 1, 1e4], [1e-3, 1, 1e3]):
        for each in (net, plain, exact):  # one channel has no filter, and one meets its like
            each.set_var(
                "weight",
                np.stack([w[..., 0] * 0, abs(w[..., 1]), w[..., 2], w[..., 3]], -1) * weights,
            )
            each.set_var("style_bias", np.full(16, styles - 1))
        inputs = activations * np.minimum(abs(randn(2, 16, 5, 5)), 1), randn(2, 8) * styles / 8
        with mode, torch.no_grad():
            got, before = (each(*inputs)[0].float().cpu() for each in (net, plain))
        with torch.no_grad():
            expected = exact(*inputs)[0]
        is_kept = before.isfinite() & (expected.abs() < 6e4)
        assert got[is_kept].isfinite().all()
        errors = [(each - expected)[is_kept].abs().max() for each in (got, before)]
        assert errors[0] <= 2 * errors[1] + 2e-3 * expected[is_kept].abs().max()
        compared += bool(expected[is_kept].abs().max() > 1e4)
    assert compared >= 3
