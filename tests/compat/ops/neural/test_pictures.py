import numpy as np
import pytest
from program_support import assert_program_parity, run_program
from support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, assert_close, assert_op_parity, randn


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


def test_colours_and_pixel_types():
    def program(tf):
        pixels = np.random.RandomState(0).randint(0, 256, (2, 4, 5, 3))
        pixels[0, 0, :3] = [[0, 0, 0], [9, 9, 9], [255, 255, 0]]
        small, x = tf.constant(pixels, tf.uint8), tf.constant(pixels / 255, tf.float32)
        ys = [tf.image.rgb_to_hsv(x), tf.image.hsv_to_rgb(x), tf.image.adjust_hue(x, -0.3)]
        ys += [tf.image.adjust_saturation(x, 1.7), tf.image.adjust_gamma(x, 0.5, 2)]
        ys += [tf.image.adjust_hue(2 * x - 1, 0.4), tf.image.adjust_saturation(2 * x - 1, 0.4)]
        ys += [tf.image.adjust_brightness(small, 0.3), tf.image.rgb_to_grayscale(small)]
        ys += [tf.image.convert_image_dtype(x * 3 - 1, tf.uint8, saturate=True)]
        for dtype in (tf.float32, tf.uint8, tf.uint16, tf.int8):
            ys += [tf.image.convert_image_dtype(each, dtype) for each in (x, small)]
        return tf.Session().run(ys)

    assert_program_parity(program)


@pytest.mark.parametrize("of_gradients", [False, True])
def test_measures_of_likeness(of_gradients):
    def program(tf):
        a = tf.sigmoid(randn(2, 13, 14, 2))
        b = a * 0.8 + tf.sigmoid(randn(2, 13, 14, 2, seed=1)) * 0.2
        ys = [tf.image.psnr(a, b, 1.0), tf.image.ssim(a, b, 1.0), tf.image.ssim(a[0], b[0], 2, 4)]
        ys += [tf.image.ssim_multiscale(a, b, 1.0, (0.3, 0.5, 0.2), filter_size=3)]
        ys += [tf.image.psnr(tf.cast(a * 255, tf.uint8), tf.cast(b * 255, tf.uint8), 255)]
        return tf.Session().run([tf.gradients(ys[i], b) for i in (0, 3)] if of_gradients else ys)

    assert_program_parity(program, GRADIENT_TOLERANCE if of_gradients else OUTPUT_TOLERANCE)


def test_random_changes_are_the_plain_ones_by_amounts_in_their_ranges():
    image = np.float32([[[0.2, 0.4, 0.6], [0.6, 0.3, 0.2]]] * 2) * [[[1]], [[0.5]]]

    def program(tf):
        x = tf.constant(image, tf.float32)
        hue, saturation = (lambda y, i=i: tf.image.rgb_to_hsv(y)[0, 0, i] for i in (0, 1))
        amounts = {
            (-0.2, 0.2): (tf.image.random_brightness(x, 0.2) - x)[0, 0, 0],
            (-0.1, 0.1): hue(tf.image.random_hue(x, 0.1)) - hue(x),
            (0.5, 1.2): saturation(tf.image.random_saturation(x, 0.5, 1.2)) / saturation(x),
            (0.5, 2.0): (tf.image.random_contrast(x, 0.5, 2.0)[0, 0, 0] - 0.3) / -0.1,
        }
        flips = tf.image.random_flip_left_right(x), tf.image.random_flip_up_down([x] * 2)
        with tf.Session() as session:
            return [session.run([amounts, flips]) for _ in range(60)]

    amounts, flips = zip(*run_program(program), strict=True)
    for low, high in amounts[0]:
        places = [(each[low, high] - low) / (high - low) for each in amounts]
        assert -1e-4 < min(places) < 0.3 and 0.7 < max(places) < 1 + 1e-4
    seen = set()
    for single, batch in flips:
        turned = [not np.allclose(y, image) for y in (single, *batch)]
        for y, is_turned, axis in zip((single, *batch), turned, (1, 0, 0), strict=True):
            assert_close(y, np.flip(image, axis) if is_turned else image)
        seen.add(tuple(turned))
    assert len(seen) > 4  # so the images of a batch are flipped independently
