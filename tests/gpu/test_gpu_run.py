"""`run` on a GPU: its transfers, its waits, and its towers."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from graph_support import node, placeholder, text_graph
from support import assert_close, fixture_network, randn
from torch import nn

import torchtfutil as tfutil
from torchtfutil.base.devices import gpu_count, module_of
from torchtfutil.compat.trace.tracer import Trace
from torchtfutil.network import result_queue

QUIET = {"randomize_noise": False}
Z = randn(7, 5)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.shift = nn.Linear(5, 4), nn.BatchNorm1d(4), 0.0
        self.table = nn.Embedding(3, 4)

    def forward(self, x, labels, gain=1):
        y = (self.norm(self.linear(x)) + self.table(labels)) * gain + self.shift
        return y, y.sum(1)


def shifted():
    shapes = [[None, 5], [None]]
    return tfutil.Network("N", Shifted, input_shapes=shapes, input_dtypes=["float32", "int32"])


@pytest.fixture
def two_gpus(gpu):
    if gpu_count(gpu) < 2:
        pytest.skip("needs two GPUs")


def test_one_wait_for_all_minibatches_outputs_and_options(gpu, waits):
    net, inputs = shifted(), (Z.astype(np.float64), np.arange(7) % 3)
    options = {
        "minibatch_size": 2,
        "out_mul": 20,
        "out_add": np.array([99.0]),
        "out_dtype": "uint8",
    }
    options |= {"gain": randn(7, 4).astype(np.float64), "per_row": ["gain"]}
    expected = net.run(*inputs, **options)
    net.to(gpu)
    with waits() as found:
        got = net.run(*inputs, **options)
    assert len(found) == 1, found
    np.testing.assert_equal(got, expected)


def test_factors_are_not_uploaded_for_each_minibatch(gpu, logged):
    net = tfutil.Network("N", nn.Identity(), input_shapes=[[None, 5]]).to(gpu)
    with logged() as log:
        got = net.run(Z[:6], minibatch_size=2, out_mul=3, out_add=np.arange(5))
    assert sorted(size for size, _ in log.uploads) == [20, 40, 40, 40]
    assert_close(got, 3 * Z[:6] + np.arange(5))


@pytest.mark.parametrize("towers", [1, 3])
def test_a_long_run_takes_results_in_on_the_way(gpu, towers, monkeypatch):
    """The module's output is a buffer that its next call overwrites."""

    class Buffered(nn.Module):
        def forward(self, x):
            if getattr(self, "held", x[:0]).shape != x.shape or self.held.device != x.device:
                self.held = torch.empty_like(x)
            return self.held.copy_(x)

    def put(queue, *args, real=result_queue.ResultQueue.put):
        sizes.append(queue._size)
        real(queue, *args)

    sizes, x = [], randn(61, 2**14)
    monkeypatch.setattr(result_queue, "MAX_BYTES", 2**19)
    monkeypatch.setattr(result_queue.ResultQueue, "put", put)
    net = tfutil.Network("N", Buffered, input_shapes=[[None, 2**14]]).to(gpu)
    np.testing.assert_array_equal(net.run(x, minibatch_size=3, num_gpus=towers), x)
    assert max(sizes) <= 2**19


def test_results_that_have_arrived_do_not_stay_in_pinned_memory(gpu, logged, monkeypatch):
    def put(queue, *args, real=result_queue.ResultQueue.put):
        held.append(len(queue._entries))
        real(queue, *args)

    held = []
    net = tfutil.Network("N", lambda x: x * x.max().item(), input_shapes=[[None, 5]]).to(gpu)
    monkeypatch.setattr(result_queue.ResultQueue, "put", put)
    assert_close(net.run(Z, minibatch_size=1), Z * Z.max(1, keepdims=True))
    assert max(held) == 1


def test_an_output_on_the_host_that_the_next_minibatch_overwrites(gpu):
    held = torch.zeros(32, 5)
    net = tfutil.Network("N", lambda x: (x, held[: len(x)].copy_(x)), input_shapes=[[None, 5]])
    np.testing.assert_equal(net.to(gpu).run(Z, minibatch_size=2), (Z, Z))


def test_a_capture_refuses_an_input_on_the_host(gpu, monkeypatch):
    if gpu.type == "mps":
        pytest.skip("MPS has no CUDA graphs")
    net = tfutil.Network("N", nn.Identity(), input_shapes=[[None, 5]]).to(gpu)
    monkeypatch.setattr(module_of(gpu), "is_current_stream_capturing", lambda: True, raising=False)
    with pytest.raises(tfutil.Error, match="cannot capture a copy from the host"):
        net(torch.ones(2, 5))


def test_a_value_that_an_integer_input_cannot_hold_is_refused(gpu):
    with pytest.raises(tfutil.Error, match=r"Input labels of N must be int32.*0\.5"):
        shifted().to(gpu).run(Z, np.full(7, 0.5))


def test_numpys_float64_goes_to_a_gpu_without_it(mps, styled):
    z, options = Z.astype(np.float64), {"out_mul": np.float64(2), "out_add": np.ones([3, 1, 1])}
    expected = styled.run(z, None, **options, **QUIET)
    assert_close(styled.to(mps).run(z, None, **options, **QUIET), expected)
    styled.set_var(name := next(iter(styled.vars)), np.ones(styled.vars[name].shape))
    assert (styled.get_var(name) == 1).all()


def test_float64_inputs_and_results_of_a_gpu_without_it(mps, tmp_path):
    nodes = placeholder("x", None, 5, dtype="DT_DOUBLE"), node("y", "Square", "x")
    net = tfutil.load_graph(text_graph(tmp_path, *nodes), device=mps)
    for got in (net.run(Z), net(torch.tensor(Z, device=mps)).numpy()):
        np.testing.assert_array_equal(got, Z.astype(np.float64) ** 2, strict=True)
    net = tfutil.Network("N", nn.Identity(), input_shapes=[[None, 5]]).to(mps)
    got = net.run(Z, out_dtype="float64")
    np.testing.assert_array_equal(got, Z.astype(np.float64), strict=True)


@pytest.mark.parametrize("name", ["styled", "growing"])
@pytest.mark.usefixtures("two_gpus")
def test_a_second_run_on_two_gpus_moves_no_weights_and_traces_nothing(
    gpu, name, logged, monkeypatch
):
    net, options = fixture_network(name, gpu), QUIET if name == "styled" else {}
    z = randn(4, *net.input_shape[1:])
    expected = fixture_network(name).run(z, None, **options)
    with logged() as first:
        net.run(z, None, num_gpus=2, **options)
    monkeypatch.setattr(Trace, "__init__", None)
    with logged() as second:
        assert_close(net.run(z, None, num_gpus=2, **options), expected)
    assert len(first.moves) == len(net.vars) + 1
    assert [size for size, _ in second.moves] == [8 * len(net.vars)]  # their checksums
    assert [size for size, _ in second.uploads] == [z.nbytes // 2] * 2
    assert len(second.waits) == 3, second.waits  # for the checksums, and for each GPU


def double_each(net):
    for x in net.trainables.values():
        x.data.mul_(2)


def negate_columns(net):
    for x in net.trainables.values():
        if x.ndim > 1:
            x.data[..., 1].neg_()


CHANGES = {
    "through data": double_each,
    "signs": negate_columns,
    "initializers": lambda net: net.reset_vars(),
    "static argument": lambda net: net.update({**net.static_kwargs, "truncation_psi": 0.1}),
    "hook": lambda net: net.components.synthesis.module.register_forward_hook(lambda *a: -a[2]),
    "type": lambda net: net.half(),
}


@pytest.mark.usefixtures("two_gpus")
def test_the_other_gpu_follows_each_change_of_stored_source(gpu):
    net = fixture_network("styled", gpu)
    before = net.run(Z, None, num_gpus=2, **QUIET)
    for name, change in CHANGES.items():
        change(net)
        expected = net.run(Z, None, minibatch_size=4, **QUIET)
        assert np.abs(expected - before).max() > 1e-4, name
        assert_close(before := net.run(Z, None, num_gpus=2, **QUIET), expected)


@pytest.mark.usefixtures("two_gpus")
def test_the_other_gpu_follows_a_module_and_keeps_no_state_of_its_own(gpu):
    net, inputs = shifted().to(gpu), (Z, np.arange(7) % 3)
    net.run(*inputs, num_gpus=2, is_training=True)  # each tower moves its running mean
    net.module.shift = 3.0
    net.module.linear.bias = nn.Parameter(torch.ones(4, device=gpu))
    for got, expected in zip(net.run(*inputs, num_gpus=2), net.run(*inputs), strict=True):
        assert_close(got, expected)


@pytest.mark.usefixtures("two_gpus")
def test_towers_draw_other_numbers_and_a_seed_repeats_them(gpu):
    net = tfutil.Network("N", lambda x: torch.randn_like(x), input_shapes=[[None, 5]]).to(gpu)

    def drawn():
        torch.manual_seed(3)
        return net.run(randn(8, 5), num_gpus=2, minibatch_size=4)

    assert len(np.unique(drawn())) == 40
    np.testing.assert_array_equal(drawn(), drawn())


@pytest.mark.usefixtures("two_gpus")
def test_the_other_gpu_gets_subclasses_attributes_and_keywords(gpu):
    class Doubled(nn.Parameter):
        pass

    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = Doubled(torch.ones(5)), nn.Parameter(torch.ones(5))
            self.bias.gain, self.plain = 3, torch.arange(5.0, device=gpu)

        def forward(self, x, shift=0):
            y = x * self.weight * (2 if isinstance(self.weight, Doubled) else 1)
            return y + self.bias * getattr(self.bias, "gain", 1) + self.plain + shift

    with tfutil.create_session({"device": gpu}):
        net = tfutil.Network("N", Odd, input_shapes=[[None, 5]])
    got = net.run(Z, num_gpus=2, shift=torch.ones(5, device=gpu))
    assert_close(got, 2 * Z + 4 + np.arange(5))
    assert net.module.plain.device == gpu


@pytest.mark.usefixtures("two_gpus")
def test_towers_share_the_generator_of_a_layer(gpu):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(0)

        def forward(self, x):
            return torch.randn(x.shape, generator=self.generator).to(x.device)

    net = tfutil.Network("N", Noisy, input_shapes=[[None, 5]]).to(gpu)
    assert len(np.unique([net.run(Z[:6], num_gpus=2) for _ in range(2)])) == 60


def test_a_run_does_not_repeat_what_another_thread_draws_meanwhile(gpu):
    """With a keyword that may have a value for each row, `run` first tries the network out."""

    def noise(x, gain=1):
        if x.device.type != "cpu":
            drawn.append(pool.submit(torch.randn, 20, device=x.device).result().cpu().numpy())
        return x * gain

    drawn = []
    net = tfutil.Network("N", noise, input_shapes=[[None, 5]]).to(gpu)
    with ThreadPoolExecutor(1) as pool:
        net.run(Z, minibatch_size=4, gain=randn(7, 1))
    assert len(np.unique(drawn)) == 20 * len(drawn) > 40


@pytest.mark.parametrize("end", ["moved", "deleted"])
@pytest.mark.usefixtures("two_gpus")
def test_the_copies_go_with_the_network(gpu, end):
    def ran():
        def note(module, _):
            seen.append((weakref.ref(next(module.parameters())), net.name))

        net = fixture_network("styled", gpu)
        net.module.register_forward_pre_hook(note)  # it refers to the network
        net.run(Z, None, num_gpus=2)
        return net

    seen = []
    net = ran()
    assert seen[1][0]().device != gpu
    if end == "moved":
        net.to(net.device)
    else:
        del net
        gc.collect()
    assert seen[1][0]() is None
