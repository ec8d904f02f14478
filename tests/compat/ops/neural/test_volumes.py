"""`upfirdn_3d` and its relatives, against their sums written out in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_gradients_close, legacy_pickle, op_source, randn

import torchtfutil as tfutil

HEADER = "from dnnlib.tflib.ops.upfirdn_3d import *"
CUBE = np.arange(1.0, 28).reshape(3, 3, 3) ** 2  # no mirror or swap of axes leaves it the same
RAMP = [1, 2, 4, 3]
LAYOUTS = pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])


def network(body, **shapes):
    return tfutil.load(legacy_pickle(op_source(body, HEADER, **shapes)))


def resampled(x, taps, up=(1, 1, 1), down=(1, 1, 1), widths=((0, 0),) * 3):
    """Repeat the samples, pad with zeros, convolve where the filter fits, and drop samples."""
    for axis, count in enumerate(up, 2):
        x = x.index_select(axis, torch.arange(x.shape[axis] * count) // count)
    x = F.pad(x, [width for pair in reversed(widths) for width in pair])
    y = 0
    for index in np.ndindex(taps.shape):
        axes = zip(index, taps.shape, x.shape[2:], down, strict=True)
        window = [slice(count - 1 - i, side - i, step) for i, count, side, step in axes]
        y = y + taps[index] * x[..., *window]
    return y


def smoothed(x, k, gain, widths, up=1, down=1):
    taps = np.array(k, float)
    taps = taps[:, None, None] * taps[:, None] * taps if taps.ndim == 1 else taps
    return resampled(x, gain * taps / taps.sum(), [up] * 3, [down] * 3, [widths] * 3)


def derivatives(function, arrays, dtype):
    leaves = [torch.tensor(each, dtype=dtype, requires_grad=True) for each in arrays]
    y = function(*leaves)
    first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
    return y, first, torch.autograd.grad(first[0].square().sum(), leaves)


def assert_computes(body, formula, layout, **shapes):
    """`shapes` and `formula` are channels-first, whatever the network's `layout`."""
    arrays = [randn(*shape, seed=seed) / 3 for seed, shape in enumerate(shapes.values())]
    axis = layout.index("C")
    arrays[0] = np.moveaxis(arrays[0], 1, axis)
    net = network(body, **{name: x.shape for name, x in zip(shapes, arrays, strict=True)})
    y, first, second = derivatives(
        lambda x, *w: formula(x.movedim(axis, 1), *w).movedim(1, axis), arrays, torch.float64
    )
    assert net.output_shape == [None, *y.shape[1:]]
    assert_close(net.run(*arrays), y)
    got = derivatives(net, arrays, torch.float32)
    assert_close(got[0], y)
    assert_gradients_close(got[1], first)
    assert_gradients_close(got[2], second)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", {}),
        ("upx=2, upz=3", {"up": (2, 1, 3)}),
        ("upy=2, downx=3, downy=2", {"up": (1, 2, 1), "down": (1, 2, 3)}),
        (
            "downz=2, padx0=2, pady1=1, padz0=3",
            {"down": (2, 1, 1), "widths": [(2, 0), (0, 1), (3, 0)]},
        ),
        ("padx1=-1, pady0=-1, padz0=1, padz1=-2", {"widths": [(0, -1), (-1, 0), (1, -2)]}),
    ],
)
def test_upfirdn_3d(options, settings):
    taps = randn(2, 3, 4, seed=5)
    body = f"upfirdn_3d(x, {taps.tolist()}, {options})"
    assert_computes(body, lambda x: resampled(x, taps, **settings), "NDHWC", x=(2, 2, 4, 5, 7))


@LAYOUTS
@pytest.mark.parametrize(
    ("call", "settings", "sides"),
    [
        (f"filter_3d(x, {RAMP}, 2", (RAMP, 2, (2, 1)), [4, 6, 8]),
        (f"filter_3d(x, {CUBE.tolist()}", (CUBE, 1, (1, 1)), [4, 6, 8]),
        ("upsample_3d(x", ([1, 1], 4, (1, 0), 2), [8, 12, 16]),
        (f"upsample_3d(x, {RAMP}, 3, 0.5", (RAMP, 4.5, (3, 0), 3), [12, 18, 24]),
        (f"upsample_3d(x, {RAMP[:3]}", (RAMP[:3], 4, (2, 0), 2), [8, 12, 16]),
        ("downsample_3d(x", ([1, 1], 1, (1, 0), 1, 2), [2, 3, 4]),
        (f"downsample_3d(x, {RAMP}, 3, 2", (RAMP, 2, (3, 0), 1, 3), [2, 2, 3]),
        (f"downsample_3d(x, {RAMP[:3]}", (RAMP[:3], 1, (2, 0), 1, 2), [2, 3, 4]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_filters(call, settings, sides, layout):
    def formula(x):
        y = smoothed(x, *settings)
        assert list(y.shape[2:]) == sides
        return y

    assert_computes(f"{call}, data_format={layout!r})", formula, layout, x=(2, 2, 4, 6, 8))


def spread(x, w, factor):
    """Each sample adds a copy of the filter, of which only the first two axes are mirrored."""
    size, _, _, depth, units = w.shape
    groups = x.shape[1] // depth
    x, w = x.unflatten(1, (groups, depth)), w.flip(0, 1).unflatten(4, (groups, -1))
    spans = [(side - 1) * factor + 1 for side in x.shape[3:]]
    y = x.new_zeros(len(x), units, *(span + size - 1 for span in spans))
    for index in np.ndindex(size, size, size):
        window = [slice(i, i + span, factor) for i, span in zip(index, spans, strict=True)]
        y[..., *window] += torch.einsum("ngcdhw,cgo->ngodhw", x, w[index]).flatten(1, 2)
    return y


@LAYOUTS
@pytest.mark.parametrize(
    ("options", "w", "factor", "settings"),
    [
        ("None", (3, 3, 3, 4, 3), 2, ([1, 1], 4, (0, 0))),
        (f"{RAMP}", (3, 3, 3, 2, 6), 2, (RAMP, 4, (1, 1))),
        (f"{RAMP}, 3, 0.5", (2, 2, 2, 4, 1), 3, (RAMP, 4.5, (2, 1))),
    ],
)
def test_upsample_conv_3d(options, w, factor, settings, layout):
    body = f"upsample_conv_3d(x, w, {options}, data_format={layout!r})"
    shapes = {"x": (2, 4, 2, 3, 4), "w": w}
    assert_computes(body, lambda x, w: smoothed(spread(x, w, factor), *settings), layout, **shapes)


@LAYOUTS
@pytest.mark.parametrize(
    ("options", "w", "factor", "settings"),
    [
        ("None", (3, 3, 3, 2, 3), 2, ([1] * 6, 1, (3, 3))),
        (f"{RAMP}", (3, 3, 3, 2, 3), 2, (RAMP, 1, (2, 2))),
        (f"{RAMP}, 3, 2", (1, 1, 1, 2, 1), 3, (RAMP, 2, (1, 0))),
    ],
)
def test_conv_downsample_3d(options, w, factor, settings, layout):
    def formula(x, w):
        return F.conv3d(smoothed(x, *settings), w.permute(4, 3, 0, 1, 2), stride=factor)

    body = f"conv_downsample_3d(x, w, {options}, data_format={layout!r})"
    assert_computes(body, formula, layout, x=(2, 2, 4, 6, 8), w=w)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("upfirdn_3d(x, [[[1]]], upy=0)", "factors must be positive"),
        ("filter_3d(x, [[1, 2], [3, 4]])", "must be a cube"),
        ("upsample_conv_3d(x, tf.ones([3, 3, 1, 2, 2]))", "needs a cubic filter"),
        ("conv_downsample_3d(x, tf.ones([3, 3, 2, 2]))", "needs a cubic filter"),
    ],
)
def test_what_is_refused(body, message):
    with pytest.raises(tfutil.Error, match=message):
        network(body, x=(1, 2, 4, 4, 4))
