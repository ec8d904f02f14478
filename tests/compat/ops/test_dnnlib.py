"""The expected side builds each operation from its definition: compat/oracle/cuda_ops.py."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, assert_op_parity, load_source, randn

FILTERS = ["k=[1, 3, 3, 1]", "k=None", "k=[[1, 2, 0], [3, 1, 1], [0, 5, 2]], factor=3, gain=2"]
SHAPES = {"NCHW": (2, 3, 6, 9), "NHWC": (2, 6, 9, 3)}


@pytest.mark.parametrize("layout", SHAPES)
@pytest.mark.parametrize("options", [*FILTERS, "k=[1, 2, 1], padding=-1"])
@pytest.mark.parametrize(
    "call",
    [
        "upsample_2d(x",
        "downsample_2d(x",
        "upsample_conv_2d(x, w / 4",
        "conv_downsample_2d(x, w / 4",
        "upsample_conv_2d(x, w[:1, :1]",
        "conv_downsample_2d(x, w[:1, :1]",
    ],
)
def test_resampling(call, options, layout):
    assert_op_parity(
        f"{call}, {options}, data_format={layout!r})", x=SHAPES[layout], w=(3, 3, 3, 2)
    )


def test_filter_2d_and_grouped_resampling():
    body = "filter_2d(x, [1, 3, 2, 1]), upsample_conv_2d(x, w), conv_downsample_2d(x, w)"
    assert_op_parity(body, x=(2, 4, 5, 6), w=(3, 3, 2, 6))


@settings(max_examples=25)
@given(st.lists(st.integers(1, 3), min_size=4, max_size=4), st.tuples(*[st.integers(-1, 4)] * 4))
def test_upfirdn_2d(factors, widths):
    body = f"upfirdn_2d(x, [[1, 2, 3], [-1, 0.5, 0]], *{factors}, *{widths})"
    assert_op_parity(body, x=(2, 5, 7, 2))


@pytest.mark.parametrize(
    "act", ["linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish"]
)
def test_fused_bias_act(act):
    body = f"fused_bias_act(x, b, act={act!r}), fused_bias_act(x, b[:2], 2, {act!r}, 0.1, 3, 1.5)"
    assert_op_parity(body, x=(2, 3, 2), b=(3,))


def test_helpers():
    body = """
        import tfutil
        assert tflib.is_tf_expression(x) and tfutil.shape_to_list(x.shape) == [None, 3]
        return tflib.log2(x * x), tflib.exp2(x), tflib.lerp(1, x, 3), tflib.lerp_clip(0, 2, x)
    """
    x = randn(2, 3)
    expected = np.log2(x * x), 2**x, 3 * x - 2, 2 * x.clip(0, 1)
    for got, wanted in zip(load_source(body).run(x), expected, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("layout", SHAPES)
def test_the_private_helpers_that_forks_call(layout):
    body = f"""
        from dnnlib.tflib.ops.upfirdn_2d import _setup_kernel, _simple_upfirdn_2d
        y = _simple_upfirdn_2d(x, _setup_kernel([1, 3, 2]), 2, 3, 2, 1, {layout!r})
        return y, tflib.flatten(x)
    """
    assert_op_parity(body, x=SHAPES[layout])
