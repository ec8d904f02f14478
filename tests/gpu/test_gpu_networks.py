import numpy as np
import pytest
import torch
from support import (
    assert_close,
    assert_matches,
    fixture_arrays,
    fixture_network,
    load_source,
    randn,
)
from torch_networks import Classifier, nested

import torchtfutil as tfutil
from torchtfutil.base.transfers import Download, upload

QUIET = {"randomize_noise": False}


@pytest.mark.parametrize("case", ["growing", "critic", "styled"])
def test_matches_tensorflow(gpu, case):
    assert_matches(fixture_network(case, gpu), fixture_arrays(case))


def test_to_moves_the_same_tensors_and_saving_brings_them_back(gpu, styled, tmp_path):
    expected, tensors = styled.run(randn(2, 5), None, **QUIET), styled.vars
    styled.to(gpu)
    assert all(
        tensor.device == gpu and styled.vars[name] is tensor for name, tensor in tensors.items()
    )
    assert_close(styled.run(randn(2, 5), None, **QUIET), expected)
    tfutil.save(styled, tmp_path / "net")
    np.testing.assert_array_equal(
        tfutil.load(tmp_path / "net").run(randn(2, 5), None, **QUIET), expected
    )


def test_float16_layers_are_float16(gpu):
    net = fixture_network("styled", gpu)
    found = net.get_activations(randn(2, 5), None, layers="Painter/Block1", dtype="float16")
    assert found["Painter/Block1"].dtype == torch.float16
    half, full = (
        net.run(randn(2, 5), None, dtype=each, **QUIET) for each in ("float16", "float32")
    )
    assert_close(half, full, tolerance=1e-2)


def test_an_initializer_may_need_what_the_gpu_lacks(mps):
    start = "lambda *a, **k: tf.cast(tf.random_uniform([3], 4, 5, tf.float64), tf.float32)"
    source = f"x * tf.get_variable('w', [3], initializer={start})"
    net = load_source(source, variables=[("w", randn(3))]).to(mps)
    net.reset_vars()
    assert abs(net.get_var("w") - 4.5).max() <= 0.5


def test_an_expanded_tensor_is_uploaded(gpu):
    assert upload(torch.arange(3).expand(2, 3), gpu).tolist() == [[0, 1, 2]] * 2


def test_reads_and_events_count_as_waits(gpu, waits):
    """Otherwise the tests that limit waits would pass on CUDA whatever the code did."""
    x = torch.ones(2, device=gpu)
    with waits() as found:
        first, second = Download([x]), Download([upload(torch.zeros(2), gpu)])
        assert not found
        assert (second.wait()[0].tolist(), first.wait()[0].tolist()) == ([0, 0], [1, 1])
        assert len(found) == 1
        x.sum().item()
    assert len(found) == 2


@pytest.mark.parametrize("func", [Classifier, nested])
def test_torch_kinds(gpu, func):
    net = tfutil.Network("N", func, input_shapes=[[None, 3]])
    expected = net.run(randn(2, 3))
    assert net.to(gpu).clone().device.type == gpu.type
    assert_close(net.run(randn(2, 3)), expected)


@pytest.mark.parametrize("speed", ["freeze", "compile"])
def test_a_tuned_network_draws_the_same(gpu, speed):
    if speed == "compile" and gpu.type == "sim":
        pytest.skip("torch's compiler cannot make code for a simulated GPU")
    net, plain = fixture_network("styled", gpu), fixture_network("styled").use_passes(False)
    got = getattr(net, speed)().run(randn(2, 5), None, **QUIET)
    assert_close(got, plain.run(randn(2, 5), None, **QUIET))
