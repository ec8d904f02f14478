"""The comparisons in support.py, on which most other tests rest, can fail."""

import numpy as np
import pytest
from support import (
    assert_close,
    assert_gradients_close,
    assert_matches,
    fixture_arrays,
    fixture_network,
    randn,
)

X = randn(4, 3)


@pytest.mark.parametrize("scale", [1e-20, 1e-4, 1, 1e6])
def test_a_tensor_is_held_to_its_own_size(scale):
    assert_close(X * scale * 1.000001, X * scale)
    with pytest.raises(AssertionError):
        assert_close(X * scale * 1.0001, X * scale)


@pytest.mark.parametrize(
    ("got", "expected"),
    [
        ([1e-30], [0]),
        ([np.nan], [np.nan]),
        ([np.inf, 2], [np.inf, 1]),
        ([1, 1], [1]),
        ([1j], [-1j]),
    ],
)
def test_what_is_not_close(got, expected):
    with pytest.raises(AssertionError):
        assert_close(got, expected)


def test_a_large_gradient_hides_only_rounding_errors():
    assert_gradients_close([X, X * 1e-7], [X, X * 0])
    with pytest.raises(AssertionError, match="gradient 1"):
        assert_gradients_close([X, X * 1.01e-4], [X, X * 1e-4])


def test_a_recording_shows_an_error_in_one_small_gradient():
    net = fixture_network("layered_slim")
    net.vars["Conv2d_transpose/biases"].register_hook(lambda gradient: gradient * 1.01)
    with pytest.raises(AssertionError, match="by Conv2d_transpose/biases"):
        assert_matches(net, fixture_arrays("layered_slim"))
