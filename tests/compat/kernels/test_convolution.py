"""Bands, Winograd's method and our derivatives, against torch's convolution in float64."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import assert_close

from torchtfutil.compat.kernels import window_kernels
from torchtfutil.compat.kernels.tuned import (
    banded_convolution,
    bands,
    derivatives,
    products,
    winograd,
)
from torchtfutil.compat.kernels.tuned.affine import Affine
from torchtfutil.compat.kernels.tuned.filters import Filter, TransposedFilter


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


layers = given(
    batch=st.integers(1, 3),
    size=st.tuples(st.integers(1, 30), st.integers(1, 9)),
    taps=pairs(1, 5),
    strides=pairs(1, 3),
    padding=st.just("SAME") | st.tuples(pairs(0, 4), pairs(0, 4)),
    groups=st.sampled_from([1, 2]),
    band_bytes=st.sampled_from([1, 700, 3000, 2**20]),
    source_rows=st.sampled_from([0, 1, 4]),
    affines=st.tuples(*[st.sampled_from([None, "one", "channel", "sample"])] * 4),
    as_products=st.booleans(),
)


def coefficients(kinds, batch):
    """A scale and a shift for 4 inputs, and for 6 outputs."""
    parts = []
    for kind, channels in zip(kinds, (4, 4, 6, 6), strict=True):
        sizes = {"one": (1, 1), "channel": (1, channels), "sample": (batch, channels)}
        parts.append(kind and torch.randn(*sizes[kind], 1, 1))
    return Affine(*parts[:2]), Affine(*parts[2:])


def exactly(x, scale, shift):
    return x.double() * (1 if scale is None else scale) + (0 if shift is None else shift)


@contextlib.contextmanager
def thresholds(band_bytes, as_products):
    with (
        mock.patch.object(bands, "BAND_BYTES", band_bytes),
        mock.patch.object(products, "MIN_WEIGHTS", 0 if as_products else 10**9),
    ):
        yield


def in_bands(x, rows):
    parts = (part for sample in x.split(1) for part in sample.split(rows, 2))
    return bands.stream(x.shape, parts) if rows else x


def fits(size, taps, strides, padding):
    widths = window_kernels.padding_widths(padding, size, taps, strides)
    counts = window_kernels.window_counts(size, widths, taps, strides)
    assume(min(counts) > 0)
    return counts


@settings(max_examples=300)
@layers
def test_convolve(
    batch, size, taps, strides, padding, groups, band_bytes, source_rows, affines, as_products
):
    dilations = (groups, 1)
    x, w = torch.randn(batch, 4, *size), torch.randn(6, 4 // groups, *taps)
    fits(size, window_kernels.filter_spans(w, dilations), strides, padding)
    before, after = coefficients(affines, batch)
    expected = window_kernels.convolve(exactly(x, *before), w.double(), strides, padding, dilations)
    by_winograd = strides[0] == groups == 1 and taps[0] in winograd.TAPS
    prepared = Filter(w, strides, dilations, groups, by_winograd)
    with thresholds(band_bytes, as_products):
        y = banded_convolution.convolve(
            in_bands(x, source_rows), prepared, padding, [before], [after]
        )
        assert_close(bands.whole(y).numpy(), exactly(expected, *after).numpy())


@settings(max_examples=300)
@layers
def test_convolve_transposed(
    batch, size, taps, strides, padding, groups, band_bytes, source_rows, affines, as_products
):
    x = torch.randn(batch, 4, *fits(size, taps, strides, padding))
    w, shape = torch.randn(4, 6 // groups, *taps), (batch, 6, *size)
    image = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    forwards = window_kernels.convolve(image, w.double(), strides, padding, (1, 1))
    before, after = coefficients(affines, batch)
    (expected,) = torch.autograd.grad(forwards, image, exactly(x, *before))
    prepared = TransposedFilter(w, strides, groups, strides[0] == 2 and taps[0] in (3, 4))
    with thresholds(band_bytes, as_products):
        x = in_bands(x, source_rows)
        y = banded_convolution.convolve_transposed(x, prepared, shape, padding, [before], [after])
        assert_close(bands.whole(y).numpy(), exactly(expected, *after).numpy())


@pytest.mark.parametrize("rows", [0, 1, 4])
def test_moments_keep_a_small_spread_around_a_large_mean(rows):
    x = 1000 + torch.randn(2, 3, 9, 5) + torch.arange(9.0)[:, None]
    expected = torch.var_mean(x.double(), (2, 3), correction=0, keepdim=True)[::-1]
    for got, exact in zip(bands.moments_of_planes(in_bands(x, rows)), expected, strict=True):
        assert_close(got.numpy(), exact.numpy())


def test_a_deep_network_needs_no_deep_recursion():
    x = torch.randn(1, 2, 6, 3)
    y = in_bands(x, 2)
    for _ in range(1000):
        y = bands.apply(torch.neg, None, y)
    assert torch.equal(bands.whole(y), x)


@pytest.mark.parametrize(("rank", "groups", "gap"), [(1, 1, 2), (2, 1, 1), (2, 2, 1), (3, 1, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_derivatives_match_finite_differences(rank, groups, gap, transposed):
    options = ([2] * rank, "SAME", [gap] * rank, derivatives.convolve)
    x = torch.randn(1, 2, *[2 if transposed else 4] * rank, dtype=torch.float64, requires_grad=True)
    w = torch.randn(2, 2 // groups, *[3] * rank, dtype=torch.float64, requires_grad=True)

    def layer(x, w):
        if transposed:
            return window_kernels.convolve_transposed(x, w, (1, 2, *[4] * rank), *options)
        return window_kernels.convolve(x, w, *options)

    assert torch.autograd.gradcheck(layer, (x, w), fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, (x, w), fast_mode=True)


@pytest.mark.parametrize("padding", ["SAME", ((0, 0), (2, 2)), ((3, 3), (0, 1))])
@pytest.mark.parametrize("height", [34, 35, 36])
def test_derivatives_by_winograd_match_torchs_in_float64(padding, height):
    def both_orders(x, w, *apply):
        y = window_kernels.convolve(x, w, (1, 1), padding, (1, 1), *apply)
        first = torch.autograd.grad(y.sin().sum(), (x, w), create_graph=True)
        return y, *first, *torch.autograd.grad(first[0].square().sum(), (x, w))

    x, w = torch.randn(2, 48, height, 34), torch.randn(50, 48, 3, 3) / 20
    expected = both_orders(x.double().requires_grad_(), w.double().requires_grad_())
    with (
        mock.patch.object(winograd, "restore_rows", wraps=winograd.restore_rows) as used,
        mock.patch.object(winograd, "spread_rows", wraps=winograd.spread_rows) as for_filter,
    ):
        results = both_orders(x.requires_grad_(), w.requires_grad_(), derivatives.convolve)
    assert used.called and for_filter.called == (results[0].shape[2] in (32, 36))
    for got, exact in zip(results, expected, strict=True):
        assert_close(got.numpy(force=True), exact.numpy(force=True))


@pytest.mark.parametrize("padding", ["SAME", ((0, 0), (0, 0)), ((1, 1), (2, 2))])
@pytest.mark.parametrize(("taps", "size"), [(2, 6), (3, 8), (3, 9), (4, 8), (5, 7)])
def test_a_strided_filters_gradient_in_phases_is_torchs(padding, taps, size, monkeypatch):
    def slope(*apply):
        options = (2, 2), padding, (1, 1), *apply
        y = window_kernels.convolve(x, w, *options).sin()
        y = window_kernels.convolve_transposed(y, w, x.shape, *options)
        return torch.autograd.grad(y.sin().sum(), w)

    monkeypatch.setattr(derivatives, "_MIN_PHASE_CHANNELS", 1)
    x = torch.randn(2, 3, size, size + 1, dtype=torch.float64)
    w = torch.randn(4, 3, taps, taps, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(slope(derivatives.convolve), slope())


def test_a_gradient_penalty_uses_no_large_kernel_and_no_needless_gradient(critic):
    x = torch.randn(4, 3, 8, 12, requires_grad=True)
    scores = critic(x)[0]
    with torch.profiler.profile() as first:
        (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    with torch.profiler.profile() as second:
        slope.square().sum().backward()
    assert "aten::convolution_backward" not in {event.key for event in first.key_averages()}
    names = {event.key for event in second.key_averages()}
    assert "aten::convolution_backward" in names
    assert "ConvolutionBackwardBackward0" not in names


def test_torch_func_works_on_a_network(critic):
    x = torch.randn(4, 3, 8, 12, requires_grad=True)
    (expected,) = torch.autograd.grad(critic(x)[0].sum(), x)
    got = torch.func.grad(lambda x: critic(x)[0].sum())(x)
    assert_close(got.numpy(force=True), expected.numpy())
