import pickle

import numpy as np
import pytest
import torch
from real_tensorflow import v1 as tf
from support import assert_close

import torchtfutil as tfutil
from torchtfutil import layers


def assert_same(layer, function, x, **call):
    """Values and the input's gradient. `x` has its channels last, and so does `function`."""
    ours = torch.tensor(x).movedim(-1, 1).requires_grad_()
    y = pickle.loads(pickle.dumps(layer))(ours, **call)
    y.sin().sum().backward()
    with tf.Graph().as_default(), tf.Session() as session:
        expected = function(given := tf.constant(x))
        gradient = tf.gradients(tf.sin(expected), given)[0]
        assert_close(y.detach().movedim(1, -1), session.run(expected))
        if gradient is not None:
            assert_close(ours.grad.movedim(1, -1), session.run(gradient))


def drawn(seed):
    """A rank, an input, a window and strides."""
    random, rank = np.random.RandomState(seed), 1 + seed % 3
    x = random.standard_normal([2, *random.randint(3, 9, rank), 3]).astype("float32")
    torch.manual_seed(seed)
    window, strides = random.randint(1, 6, rank), random.randint(1, 4, rank)
    if rank == 3:  # unlike 1.15, tensorflow-cpu shifts a window that is smaller than its stride
        window = np.maximum(window, strides)
    return rank, x, window.tolist(), strides.tolist()


def kernel_and_bias(layer):
    weight = layer.weight.detach()
    return weight.permute(*range(2, weight.ndim), 1, 0).numpy(), layer.bias.detach().numpy()


@pytest.mark.parametrize("seed", range(9))
def test_convolution(seed):
    rank, x, window, strides = drawn(seed)
    layer = getattr(layers, f"SameConv{rank}d")(3, 4, window, strides)
    w, b = kernel_and_bias(layer)
    assert_same(layer, lambda x: tf.nn.convolution(x, w, "SAME", strides) + b, x)


@pytest.mark.parametrize("seed", range(9))
def test_transposed_convolution(seed):
    rank, x, window, strides = drawn(seed)
    layer = getattr(layers, f"SameConvTranspose{rank}d")(3, 4, window, strides)
    (w, b), shortfall = kernel_and_bias(layer), seed % 2
    sizes = [n * k - shortfall * (k > 1) for n, k in zip(x.shape[1:-1], strides, strict=True)]
    call = {"output_size": sizes} if shortfall else {}
    assert_same(layer, lambda x: tf.nn.conv_transpose(x, w, [2, *sizes, 4], strides) + b, x, **call)


@pytest.mark.parametrize("seed", range(6))
def test_pooling(seed):
    _, x, window, strides = drawn(seed)
    window = [min(a, b) for a, b in zip(window, x.shape[1:-1], strict=True)]
    for kind, pool in (
        (layers.SameMaxPool, tf.nn.max_pool_v2),
        (layers.SameAvgPool, tf.nn.avg_pool_v2),
    ):
        assert_same(kind(window, strides), lambda x, f=pool: f(x, window, strides, "SAME"), x)


@pytest.mark.parametrize("option", [{}, {"align_corners": True}, {"half_pixel_centers": True}])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_resize(mode, option):
    x = np.random.RandomState(0).standard_normal([2, 5, 4, 3]).astype("float32")
    resize = getattr(tf.image, f"resize_{mode.replace('nearest', 'nearest_neighbor')}")
    doubled = layers.Resize(scale_factor=2, mode=mode, **option)
    assert_same(doubled, lambda x: resize(x, [10, 8], **option), x)
    assert_same(doubled, lambda x: resize(x, [3, 7], **option), x, size=(3, 7))


def test_depth_and_space():
    x = np.random.RandomState(0).standard_normal([2, 4, 6, 12]).astype("float32")
    assert_same(layers.DepthToSpace(2), lambda x: tf.depth_to_space(x, 2), x)
    assert_same(layers.SpaceToDepth(2), lambda x: tf.space_to_depth(x, 2), x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.SameConv2d(3, 3, 3, padding=1), "Leave out padding"),
        (lambda: layers.SameConvTranspose2d(3, 3, 3, output_padding=1), "Leave out output_padding"),
        (lambda: layers.Resize(4, 2), "not both"),
        (lambda: layers.Resize(4, mode="linear"), "mode must be"),
        (lambda: layers.Resize()(torch.ones(1, 1, 2, 2)), "call it with a size"),
        (lambda: layers.SameMaxPool(2)(torch.ones(4, 4)), r"was given \[4, 4\]"),
    ],
)
def test_wrong_use(make, message):
    with pytest.raises(tfutil.Error, match=message):
        make()
