import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import IMPORTS, assert_op_parity, assert_parity

ALIGNMENTS = ["", "align_corners=True", "half_pixel_centers=True"]
SIZES = st.tuples(st.integers(1, 30), st.integers(1, 30))


@settings(max_examples=15)
@given(SIZES, SIZES, st.sampled_from(["x", "tf.transpose(x, [0, 3, 2, 1])"]))
def test_every_method_and_alignment(before, after, image):
    calls = [
        f"tf.image.resize_{method}({image}, {after}, {alignment})"
        for method in ("bilinear", "nearest_neighbor", "bicubic", "area")
        for alignment in ALIGNMENTS[: 3 if method != "area" else 2 if min(before) > 1 else 1]
    ]
    assert_op_parity(", ".join(calls), gradients=False, x=(2, *before, 3))


@pytest.mark.parametrize(
    "body",
    [
        "tuple(tf.image.resize(x, [9, 4], method) for method in range(4))",
        "tf.image.resize_images(x[0], (3, 9), tf.image.ResizeMethod.BICUBIC, align_corners=True)",
        "tf.image.resize(x, [20, 20], tf.image.ResizeMethod.AREA, preserve_aspect_ratio=True)",
        "tuple(tf.image.resize(tf.cast(x * 9, tf.int32), s, m) "
        "for s in ([5, 7], [6, 6]) for m in (0, 1))",
        "tuple(tf.image.crop_and_resize(x, [[0.1, 0.2, 0.9, 0.7], [1.1, -0.2, 0.3, 0.9]], [1, 0], "
        "s, m, 7) for s in ([4, 6], [1, 3]) for m in ('bilinear', 'nearest'))",
    ],
)
def test_resize(body):
    assert_op_parity(body, gradients=False, x=(2, 5, 7, 3))


@pytest.mark.parametrize("method", ["bilinear", "nearest_neighbor", "bicubic"])
def test_gradients(method):
    sizes = ([9, 4], [3, 14])
    calls = [f"tf.image.resize_{method}(x, {size}, {how})" for size in sizes for how in ALIGNMENTS]
    assert_op_parity(", ".join(calls), gradients="first", x=(2, 5, 7, 3))


def test_the_gradient_of_crop_and_resize():
    boxes = [[0.1, 0.2, 0.9, 0.7], [1.1, -0.2, 0.3, 0.9]]
    body = f"tf.image.crop_and_resize(x, {boxes}, [1, 0], [4, 6], extrapolation_value=7)"
    assert_op_parity(body, gradients="first", x=(2, 5, 7, 3))


def test_unknown_height_and_width():
    source = """
def build(x, **kwargs):
    x.set_shape([None, None, None, 3])
    twice = [tf.image.resize(x, tf.shape(x)[1:3] * 2, method) for method in range(4)]
    return (*twice, tf.image.resize(x, [4, 9]), tf.nn.lrn(x), tf.nn.moments(x, [1, 2])[1])
"""
    assert_parity(IMPORTS + source, "build", [(2, 5, 7, 3)], gradients=False)
