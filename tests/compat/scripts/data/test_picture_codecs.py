"""Decoding and encoding images, against real TensorFlow."""

import io
import itertools
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from program_support import assert_program_parity, outcome

from torchtfutil import limits


def noise(*shape, top=256):
    return np.random.default_rng(shape).integers(0, top, shape)


def png(colour_type, depth, *extra):
    """Of any layout, which no library writes."""
    samples = noise(5, 8 * {2: 3, 4: 2, 6: 4}.get(colour_type, 1), top=2**depth)
    samples[0, :3] = 1
    bits = (samples[..., None] >> np.arange(depth)[::-1] & 1).reshape(5, -1).astype(np.uint8)
    chunks = [b"IHDR" + struct.pack(">IIBB3x", 8, 5, depth, colour_type)]
    chunks += [each for each in extra if not each.startswith(b"tRNS")]
    chunks += [b"PLTE" + bytes(noise(3 * 2**depth).tolist())] if colour_type == 3 else []
    chunks += [each for each in extra if each.startswith(b"tRNS")]
    chunks += [b"IDAT" + zlib.compress(np.insert(np.packbits(bits, 1), 0, 0, 1).tobytes()), b"IEND"]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def saved(kind, mode="RGB", size=(19, 27), **options):
    image, file = Image.fromarray(noise(*size, 4).astype(np.uint8)), io.BytesIO()
    image.convert("RGB" if mode == "P" else mode).convert(mode).save(file, kind, **options)
    return file.getvalue()


def pngs():
    for kind, depths in {
        0: (1, 2, 4, 8, 16),
        2: (8, 16),
        3: (2, 8),
        4: (8, 16),
        6: (8, 16),
    }.items():
        clear = {0: b"\0\1", 2: b"\0\1" * 3, 3: b"\0\x80"}.get(kind)
        for depth in depths:
            yield png(kind, depth)
            yield from [png(kind, depth, b"tRNS" + clear)] if clear else []
    yield from (png(2, 8, b"sRGB\0"), png(6, 8, b"gAMA" + struct.pack(">I", 55000)))


def jpegs():
    for sampling, size in itertools.product((0, 1, 2), ((19, 27), (16, 32), (1, 3))):
        yield saved("JPEG", size=size, subsampling=sampling)
    yield from (saved("JPEG", "L"), saved("JPEG", progressive=True), saved("JPEG")[:-200])


def decodings(decoders, files):
    def program(tf):
        x = tf.placeholder(tf.string)
        fetches = decoders(tf, x)
        with tf.Session() as session:
            results = [outcome(session.run, y, {x: each}) for each in files for y in fetches]
        return results, [y.shape.ndims for y in fetches]

    assert_program_parity(program, 1e-7)


def test_every_kind_of_png():
    def decoders(tf, x):
        return [
            tf.image.decode_png(x, n, kind) for n in (0, 1, 3, 4) for kind in ("uint8", "uint16")
        ]

    decodings(decoders, [*pngs(), png(2, 8)[:-40], b"no image"])


def test_jpeg_has_tensorflows_pixels():
    def decoders(tf, x):
        options = [{"channels": 1}, {"channels": 3}, {"fancy_upscaling": False}]
        options += [{"dct_method": "INTEGER_ACCURATE"}, *({"ratio": n} for n in (1, 2, 4, 8))]
        return [*(tf.image.decode_jpeg(x, **each) for each in options), tf.io.is_jpeg(x)]

    decodings(decoders, list(jpegs()))
    plain = saved("JPEG", subsampling=0)
    decodings(lambda tf, x: [tf.io.decode_and_crop_jpeg(x, [2, 9, 5, n]) for n in (7, 99)], [plain])
    whole = saved("JPEG", "CMYK")
    decodings(lambda tf, x: [tf.io.decode_jpeg(x, 3), tf.io.extract_jpeg_shape(x)], [whole])


def test_decoders_take_other_formats():
    def decoders(tf, x):
        return [
            *(tf.image.decode_jpeg(x), tf.image.decode_png(x, 3), tf.image.decode_image(x)),
            tf.image.decode_image(x, 3, tf.float32, expand_animations=False),
        ]

    decodings(decoders, [saved("JPEG"), saved("PNG", "RGBA"), saved("GIF", "P"), png(2, 16), b""])
    frames = {"save_all": True, "append_images": [Image.new("L", (27, 19), 7)]}
    decodings(lambda tf, x: [tf.image.decode_gif(x)], [saved("GIF", "P", **frames)])
    bitmaps = [saved("BMP", mode) for mode in ("L", "RGB", "RGBA")]
    decodings(lambda tf, x: [tf.image.decode_bmp(x)], [*bitmaps, bitmaps[1][:-9]])


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_encoded_images_hold_the_same_pixels(channels):
    def program(tf):
        pixels = noise(2, 9, 11, channels, top=2**16)
        small = tf.constant(pixels.astype(np.uint8))
        pictures = [*tf.unstack(tf.map_fn(tf.image.encode_png, small, tf.string))]
        pictures += [tf.image.encode_png(tf.constant(pixels[0].astype(np.uint16)), 9)]
        fetches = [tf.image.decode_png(each, dtype=tf.uint16) for each in pictures]
        options = [{}, {"quality": 30, "chroma_downsampling": False, "density_unit": "cm"}]
        options += [{"optimize_size": True, "progressive": True, "xmp_metadata": "<a/>"}]
        fetches += [tf.image.encode_jpeg(small[0], **each) for each in options if channels % 2]
        with tf.Session() as session:
            return session.run(fetches)

    assert_program_parity(program)


def test_a_programs_own_decoder_has_no_limit(monkeypatch):
    monkeypatch.setattr(limits, "tensor_bytes", 1000)
    decodings(lambda tf, x: [tf.image.decode_image(x)], [saved("PNG"), saved("GIF", "P")])
