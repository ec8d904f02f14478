import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_op_parity

both_layouts = pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
both_paddings = pytest.mark.parametrize("padding", ["SAME", "VALID"])


def arranged(layout, batch, channels, *spatial):
    return [batch, channels, *spatial] if layout[1] == "C" else [batch, *spatial, channels]


@both_layouts
@both_paddings
@pytest.mark.parametrize(
    ("kernel", "strides"), [((3, 3), (1, 1)), ((2, 4), (1, 1)), ((3, 2), (2, 3)), ((1, 1), (2, 2))]
)
def test_conv2d(layout, padding, kernel, strides):
    steps = arranged(layout, 1, 1, *strides)
    body = f"tf.nn.conv2d(x, w / 4, {steps}, {padding!r}, data_format={layout!r})"
    assert_op_parity(body, x=arranged(layout, 2, 3, 7, 10), w=(*kernel, 3, 4))


@both_layouts
def test_conv2d_with_groups_and_explicit_padding(layout):
    widths = arranged(layout, [0, 0], [0, 0], [2, 0], [1, 3])
    body = f"tf.nn.conv2d(x, w / 4, strides=2, padding={widths}, data_format={layout!r})"
    assert_op_parity(body, x=arranged(layout, 2, 6, 5, 8), w=(3, 3, 2, 9))


@both_layouts
@both_paddings
def test_dilated_conv2d(layout, padding):
    gaps = arranged(layout, 1, 1, 2, 3)
    body = f"tf.nn.conv2d(x, w / 4, 1, {padding!r}, data_format={layout!r}, dilations={gaps})"
    assert_op_parity(body, x=arranged(layout, 2, 3, 7, 10), w=(3, 2, 3, 4))


@both_layouts
@both_paddings
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_conv2d(layout, padding, stride):
    steps = arranged(layout, 1, 1, stride, stride)
    body = f"tf.nn.depthwise_conv2d(x, w / 2, {steps}, {padding!r}, data_format={layout!r})"
    assert_op_parity(body, x=arranged(layout, 2, 3, 7, 10), w=(3, 2, 3, 2))


@pytest.mark.parametrize("layout", ["NDHWC", "NCDHW"])
@both_paddings
def test_three_dimensions(layout, padding):
    steps, window = arranged(layout, 1, 1, 1, 2, 2), arranged(layout, 1, 1, 2, 3, 2)
    rest = f"{steps}, {padding!r}, data_format={layout!r}"
    body = f"tf.nn.conv3d(x, w / 4, {rest}), tf.nn.avg_pool3d(x, {window}, {rest}), "
    body += f"tf.nn.max_pool3d(x, {window}, {rest})"
    assert_op_parity(body, x=arranged(layout, 2, 2, 4, 5, 7), w=(2, 3, 2, 2, 3))


@both_layouts
@both_paddings
@pytest.mark.parametrize("kind", ["avg", "max"])
@pytest.mark.parametrize(("window", "strides"), [((2, 2), (2, 2)), ((3, 4), (2, 1))])
def test_pooling(layout, padding, kind, window, strides):
    sizes = f"{arranged(layout, 1, 1, *window)}, {arranged(layout, 1, 1, *strides)}"
    body = f"tf.nn.{kind}_pool(x, {sizes}, {padding!r}, data_format={layout!r})"
    assert_op_parity(body, x=arranged(layout, 2, 3, 7, 10))


axes = st.tuples(st.integers(4, 9), st.integers(1, 4), st.integers(1, 3))  # size, kernel, stride


@settings(max_examples=30)
@given(
    axes, axes, st.sampled_from(["SAME", "VALID"]), st.sampled_from(["NHWC", "NCHW"]), st.booleans()
)
def test_conv2d_transpose(rows, columns, padding, layout, grouped):
    sizes, kernel, strides = zip(rows, columns, strict=True)
    small = [(n - (k if padding == "VALID" else 1)) // s + 1 for n, k, s in (rows, columns)]
    shape = str(arranged(layout, "N", 6 if grouped else 3, *sizes)).replace("'N'", "tf.shape(x)[0]")
    steps = arranged(layout, 1, 1, *strides)
    body = (
        f"tf.nn.conv2d_transpose(x, w / 4, {shape}, {steps}, {padding!r}, data_format={layout!r})"
    )
    assert_op_parity(body, x=arranged(layout, 2, 4, *small), w=(*kernel, 3, 4))
