"""pt2 and onnx, run at batch sizes that the export has not seen."""

import functools

import numpy as np
import onnxruntime
import pytest
import torch
from support import assert_close, legacy_pickle, load_source, op_source, randn

import torchtfutil as tfutil


@pytest.fixture(scope="module", autouse=True)
def one_table_of_onnx_operations():
    """torch builds the same table for every export, which takes longer than these exports."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        once = functools.cache(ONNXRegistry.from_torchlib)
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(once))
        yield


def runner(path):
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()

        def run(*arrays):
            y = module(*map(torch.tensor, arrays))
            return (y[0] if isinstance(y, tuple) else y).numpy(force=True)

        return run
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


@pytest.fixture(params=["pt2", "onnx"])
def path(request, tmp_path):
    return tmp_path / f"model.{request.param}"


def test_a_generator_with_truncation_as_an_input(styled, path):
    fixed = {"randomize_noise": False}
    report = tfutil.export(styled, path, kwargs=fixed, expose={"truncation_psi": 0.7})
    assert report.paths == [path] and report.batch_sizes == [1, 3]
    z, labels = randn(5, 5), randn(5, 2)
    expected = styled.run(z, labels, truncation_psi=-0.25, **fixed)
    assert_close(runner(path)(z, labels, np.array(-0.25, np.float32)), expected)


def test_a_discriminator_below_and_above_its_group_size(critic, path):
    tfutil.export(critic, path)
    for images in (randn(2, 3, 8, 12), randn(12, 3, 8, 12)):
        assert_close(runner(path)(images), critic.run(images)[0])


def test_a_torch_module_is_exported_in_inference_mode(path):
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout())
    net = tfutil.Network("N", module, input_shapes=[[None, 3]])
    tfutil.export(net, path)
    assert module.training
    assert_close(runner(path)(randn(5, 3)), module[0](torch.tensor(randn(5, 3))).numpy(force=True))


def test_onnx_keeps_epsilons_noise_free_sizes_and_volumes(tmp_path):
    body = """
    y = tf.nn.conv3d(x, np.ones([2, 2, 2, 1, 3], np.float32), [1] * 5, "SAME")
    return tf.rsqrt(y * y + 1e-8) + tf.random_normal(tf.shape(y))
    """
    path = tmp_path / "model.onnx"
    tfutil.export(tfutil.load(legacy_pickle(op_source(body, x=(1, 2, 2, None, 1)))), path)
    y = runner(path)(np.zeros([10, 2, 2, 50, 1], np.float32))
    assert y.shape == (10, 2, 2, 50, 3)
    assert abs(y.mean() - 1e4) < 0.2 and abs(y.std() - 1) < 0.2
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape[0] == "batch"


def test_an_operation_that_onnx_lacks_is_named(tmp_path):
    with pytest.raises(tfutil.Error, match=r"cannot be exported as onnx.*digamma"):
        tfutil.export(load_source("tf.digamma(x * x + 1)"), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
