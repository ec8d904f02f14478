"""tflib's conversions of images, against their formulas."""

import numpy as np
import pytest
from support import assert_close, legacy_pickle, op_source, randn

import torchtfutil as tfutil

RANKS = pytest.mark.parametrize(
    ("kind", "first", "last", "sides"),
    [("", "nchw", "nhwc", (4, 6)), ("3d_", "nchwd", "nhwdc", (4, 6, 2))],
)


def run(body, x):
    return tfutil.load(legacy_pickle(op_source(body, x=x.shape))).run(x)


@RANKS
def test_from_bytes(kind, first, last, sides):
    pixels = np.random.randint(256, size=[2, *sides, 3])
    call = f"tflib.convert_{kind}images_from_uint8(tf.cast(x, 'uint8')"
    plain, moved = run(f"{call}), {call}, [2, 5], {last}_to_{first}=True)", pixels)
    assert_close(plain, pixels / 127.5 - 1)
    assert_close(moved, np.moveaxis(2 + pixels / 85, -1, 1))


@RANKS
def test_to_bytes(kind, first, last, sides):
    x, call = randn(2, 3, *sides), f"tflib.convert_{kind}images_to_uint8(x"
    options = f"[0, 3], shrink=2, uint8_cast=False, {first}_to_{last}=True"
    pixels, small = run(f"{call}), {call}, {options})", x)
    assert (pixels.dtype, pixels.min(), pixels.max()) == (np.uint8, 0, 255)
    assert np.abs(pixels - np.clip(127.5 * (x + 1), 0, 255)).max() < 0.501
    blocks = x.reshape(2, 3, *(n for side in sides for n in (side // 2, 2)))
    means = blocks.mean(tuple(range(3, blocks.ndim, 2)))
    assert_close(small, np.moveaxis(85 * means + 0.5, 1, -1))
