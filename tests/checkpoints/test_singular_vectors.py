"""Spectral norms, against TensorFlow running the power method from the stored `u`."""

import contextlib

import pytest
import torch
from checkpoint_support import assert_identical, tensorflow
from support import assert_close, randn
from torch import nn

import torchtfutil as tfutil

pytestmark = pytest.mark.parametrize(
    "wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm], ids=["hook", "new"]
)
PICTURES = randn(2, 5, 5, 3)
# torch's layer, the stored kernel's shape, an input with its channels last, and TensorFlow's layer.
LAYERS = {
    "dense": (lambda: nn.Linear(3, 4, False), (3, 4), randn(5, 3), lambda tf, x, w: x @ w),
    "square": (lambda: nn.Linear(3, 3, False), (3, 3), randn(5, 3), lambda tf, x, w: x @ w),
    "conv": (
        *(lambda: nn.Conv2d(3, 4, (2, 3), bias=False), (2, 3, 3, 4), PICTURES),
        lambda tf, x, w: tf.nn.conv2d(x, w, 1, "VALID"),
    ),
    "transposed": (
        *(lambda: nn.ConvTranspose2d(3, 3, 2, bias=False), (2, 2, 3, 3), PICTURES),
        lambda tf, x, w: tf.nn.conv2d_transpose(x, w, [2, 6, 6, 3], 1, "VALID"),
    ),
    "table": (
        *(lambda: nn.Embedding(6, 4), (6, 4), torch.arange(6).numpy()),
        lambda tf, x, w: tf.gather(w, x),
    ),
}


def original(kind, values, turns=1):
    tf, (_, _, x, apply) = tensorflow(), LAYERS[kind]
    w, u = tf.constant(values["w"]), tf.reshape(values["u"], [-1])
    matrix = tf.reshape(w, [-1, w.shape[-1]])
    if values["u"].shape == (1, w.shape[-1]):
        matrix = tf.transpose(matrix)
    for _ in range(turns):
        v = tf.math.l2_normalize(tf.linalg.matvec(matrix, u, transpose_a=True))
        u = tf.math.l2_normalize(tf.linalg.matvec(matrix, v))
    return apply(tf, tf.constant(x), w / tf.einsum("i,ij,j", u, matrix, v)).numpy()


def output(kind, layer):
    x = torch.from_numpy(LAYERS[kind][2])
    return layer(x.movedim(-1, 1)).movedim(1, -1) if x.ndim == 4 else layer(x)


def values_of(kind, is_left=False):
    w = randn(*LAYERS[kind][1], seed=1)
    return {"w": w, "u": randn(*((w[..., 0].size, 1) if is_left else (1, w.shape[-1])), seed=2)}


@pytest.mark.parametrize(("is_left", "turns"), [(False, 1), (True, 1), (False, 3)])
@pytest.mark.parametrize("kind", LAYERS)
def test_eval_gives_tensorflows_outputs_and_goes_back_exactly(tmp_path, wrap, kind, is_left, turns):
    layer, values = wrap(LAYERS[kind][0](), n_power_iterations=turns), values_of(kind, is_left)
    is_other = kind == "transposed"
    with pytest.warns(match="dim=0") if is_other else contextlib.nullcontext():
        report = tfutil.restore(layer, values)
    assert_close(output(kind, layer.eval()).detach(), original(kind, values, turns), 1e-5)
    tfutil.save_checkpoint(layer, tmp_path / "back", like=report)
    assert_identical(tfutil.load_checkpoint_vars(tmp_path / "back"), values)


@pytest.mark.parametrize("kind", LAYERS)
def test_tensorflow_computes_what_a_trained_layer_does(tmp_path, wrap, kind):
    layer = wrap(LAYERS[kind][0](), dim=0)
    report = tfutil.restore(layer, values_of(kind))
    optimizer = torch.optim.SGD(layer.parameters(), 0.05)
    for _ in range(2):
        optimizer.zero_grad()
        output(kind, layer).sin().mean().backward()
        optimizer.step()
    path = tfutil.save_checkpoint(layer, tmp_path / "back", like=report)
    expected = original(kind, tfutil.load_checkpoint_vars(path))
    assert_close(output(kind, layer.eval()).detach(), expected, 1e-5)


def test_a_norm_that_tensorflow_cannot_come_to_is_reported(tmp_path, wrap):
    tfutil.restore(layer := wrap(nn.Linear(3, 4, False)), values_of("dense"))
    next(layer.buffers()).mul_(100)
    with pytest.warns(tfutil.NetworkWarning, match="no u gives that"):
        tfutil.save_checkpoint(layer, tmp_path / "back")


def test_torchs_own_vectors_are_copied(wrap):
    theirs, ours = (nn.Sequential(wrap(nn.Linear(3, 3))) for _ in range(2))
    tfutil.restore(ours, theirs.state_dict())
    assert_identical(tfutil.run(ours.state_dict()), tfutil.run(theirs.state_dict()))
