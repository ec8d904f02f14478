import pytest
from support import assert_op_parity


@pytest.mark.parametrize(
    "body",
    [
        "tf.image.flip_left_right(x), tf.image.flip_up_down(x[0]), tf.image.transpose(x)",
        "tuple(tf.image.rot90(x, k)[:, :3, :3] + tf.zeros([3, 3, 3]) for k in range(-1, 3))",
        "tf.image.crop_to_bounding_box(x, 1, 2, 3, 2), tf.image.pad_to_bounding_box(x, 1, 0, 7, 8)",
        "tf.image.resize_with_crop_or_pad(x, 2, 9), tf.image.central_crop(x, 0.4)",
        "tf.image.grayscale_to_rgb(tf.image.rgb_to_grayscale(x)), tf.image.rgb_to_yuv(x)",
        "tf.image.yuv_to_rgb(x), tf.image.adjust_brightness(x, 0.5)",
        "tf.image.per_image_standardization(x), tf.image.per_image_standardization(x / 100)",
        "(*tf.image.image_gradients(x), tf.image.total_variation(x), tf.image.sobel_edges(x))",
    ],
)
def test_values_and_derivatives(body):
    assert_op_parity(body, x=(2, 5, 6, 3))


def test_contrast():
    assert_op_parity("tf.image.adjust_contrast(x, 0.5)", gradients="first", x=(2, 5, 6, 3))
