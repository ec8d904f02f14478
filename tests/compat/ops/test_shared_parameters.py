"""A function that ends in shared parameters is called as if it declared them itself."""

import inspect

import pytest
from support import load_source

import torchtfutil as tfutil
from torchtfutil.compat.ops.shared_parameters import ending_in


@ending_in(lambda a=1, b=2, c=3: (a, b, c))
def example(x, a=1, between=0, *, options):
    return x, a, between, options


def test_the_shared_parameters_follow_the_own_ones():
    assert str(inspect.signature(example)) == "(x, a=1, between=0, b=2, c=3)"
    assert example(9) == (9, 1, 0, (1, 2, 3))
    assert example(9, 8, 7, 6) == (9, 8, 7, (8, 6, 3))
    assert example(c=5, a=4, x=9) == (9, 4, 0, (4, 2, 5))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("upsample_2d(x, colour=1)", r"upsample_2d\(\) got an unexpected keyword argument"),
        ("tf.contrib.slim.fully_connected(x, 2, options=1)", "unexpected keyword argument"),
        ("tf.assert_rank(x, 2, None, None, None, None, None)", "too many positional"),
    ],
)
def test_a_wrong_call_is_blamed_on_the_source(body, message):
    with pytest.raises(tfutil.Error, match=f"cannot be built.*{message}"):
        load_source(body)
