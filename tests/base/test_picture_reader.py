"""Pictures of every depth, type and tag give the pixels that their formats define."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

import torchtfutil as tfutil
from torchtfutil.base import picture_reader

GREY = (np.arange(24).reshape(4, 6) * 11).astype(np.uint8)
COLOUR = np.dstack([GREY, GREY[::-1], 255 - GREY])
DEEP = GREY.astype(np.uint16) * 257
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def shown(path):
    return np.asarray(picture_reader.read(path, keeps_alpha=False)).astype(int)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(rows, bits, colour_type, before=b"", after=b""):
    head = chunk(b"IHDR", struct.pack(">2I5B", 6, len(rows), bits, colour_type, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + bytes(row) for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + head + before + body + after + chunk(b"IEND", b"")


def tiff(data, bits, sample_format=1, photometric=1, subfile=0):
    tags = {254: subfile, 256: 6, 257: 4, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 4}
    tags |= {279: len(data), 339: sample_format}
    table = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + len(data))
    return start + data + struct.pack("<H", len(tags)) + table + bytes(4)


def big_endian(array):
    return [row.astype(">u2").tobytes() for row in array]


def levels(white):
    return (GREY * (white / 255)).round().astype(np.int64)


FORMS = {
    "16-bit PNG": png(big_endian(DEEP), 16, 0),
    "16-bit colour PNG": png(big_endian(np.dstack([DEEP] * 3)), 16, 2),
    "16-bit PNG with alpha": png(big_endian(np.dstack([DEEP, DEEP | 65535])), 16, 4),
    "10-bit PGM": b"P5 6 4 1023\n" + levels(1023).astype(">u2").tobytes(),
    "16-bit PGM": b"P5 6 4 65535\n" + DEEP.astype(">u2").tobytes(),
    "text PGM": b"P2 6 4 1000\n" + " ".join(map(str, levels(1000).ravel())).encode() + b"\n",
    "12-bit PPM": b"P6 6 4 4095\n" + np.dstack([levels(4095)] * 3).astype(">u2").tobytes(),
    "12-bit TIFF": tiff(bytes.fromhex("".join(f"{x:03x}" for x in levels(4095).ravel())), 12),
    "16-bit TIFF": tiff(DEEP.astype("<u2").tobytes(), 16),
    "16-bit TIFF whose 0 is white": tiff((~DEEP).astype("<u2").tobytes(), 16, photometric=0),
    "32-bit TIFF": tiff(levels(2**32 - 1).astype("<u4").tobytes(), 32),
    "float TIFF": tiff((GREY / 255).astype("<f4").tobytes(), 32, 3),
    "damaged tags": png(GREY, 8, 0, chunk(b"eXIf", b"nonsense")),
    "damaged profile": png(GREY, 8, 0, chunk(b"iCCP", b"x\0\0" + zlib.compress(b"nonsense"))),
    "sRGB's gamma": png(GREY, 8, 0, chunk(b"gAMA", struct.pack(">I", 45455))),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_depth_gives_the_same_levels(form, tmp_path):
    (path := tmp_path / "a").write_bytes(FORMS[form])
    np.testing.assert_array_equal(shown(path), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tiff(GREY.astype("<f4").tobytes(), 32, 3), "run from 0 to 253"),
        (tiff(np.full(24, np.nan, "<f4").tobytes(), 32, 3), "run from nan"),
        (tiff(DEEP.astype("<u4").tobytes(), 32), "white is 4294967295"),
        (tiff(GREY.astype("<i4").tobytes(), 32, 2), "signed integers"),
        (tiff(GREY.astype("<i2").tobytes(), 16, 2), "signed integers"),
        (tiff(GREY.tobytes(), 8, subfile=1), "preview"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 6 4\n", "it is no image"),
        (png(GREY, 8, 0)[:-30], "truncated"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_picture_that_cannot_be_known_is_refused(content, message, tmp_path):
    (path := tmp_path / "a.tif").write_bytes(content)
    with pytest.raises(tfutil.Error, match=rf"a\.tif: .*{message}"):
        shown(path)


@pytest.mark.parametrize(
    ("rows", "bits", "kind", "clear", "expected"),
    [
        (big_endian(DEEP[:1]), 16, 0, [11 * 257], [0, 255, 22, 33, 44, 55]),
        (
            big_endian(np.dstack([DEEP[:1] & 65280] * 3)),
            16,
            2,
            [11 * 256] * 3,
            [0, 255, 22, 33, 44, 55],
        ),
        (GREY[:1], 8, 0, [11], [0, 255, 22, 33, 44, 55]),
        ([b"\x01\x23\x45"], 4, 0, [1], [0, 255, 34, 51, 68, 85]),
        ([b"\x18\x00"], 2, 0, [1], [0, 255, 170, 0, 0, 0]),
        ([b"\x40"], 1, 0, [0], [255] * 6),
    ],
    ids=["16", "48", "8", "4", "2", "1"],
)
def test_a_transparent_value_shows_white(rows, bits, kind, clear, expected, tmp_path):
    tag = chunk(b"tRNS", struct.pack(f">{len(clear)}H", *clear))
    (path := tmp_path / "a.png").write_bytes(png(rows, bits, kind, tag))
    assert shown(path)[0, :, 1].tolist() == expected


def test_the_white_of_one_bit_can_be_transparent(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png([b"\x40"], 1, 0, chunk(b"tRNS", b"\0\1")))
    alpha = np.asarray(picture_reader.read(path, keeps_alpha=True))[0, :, 3]
    assert alpha.tolist() == [255, 0, 255, 255, 255, 255]


@pytest.mark.parametrize("kind", ["png", "tif", "lzw.tif", "deep.png", "webp", "jpg", "avif"])
def test_every_orientation_is_shown_upright(kind, tmp_path):
    upright = np.kron(GREY, np.ones([8, 8], np.uint8))
    ways = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    ways += [upright.T, upright.T[::-1], upright.T[::-1, ::-1], upright.T[:, ::-1]]
    options = {"compression": "tiff_lzw"} if kind == "lzw.tif" else {}
    options |= {} if "tif" in kind else {"lossless": True, "quality": 100}
    for orientation, stored in enumerate(ways, 1):
        (tags := Image.Exif())[0x0112] = orientation
        image = Image.fromarray(stored.astype(np.uint16) * 257 if "deep" in kind else stored)
        image.save(path := tmp_path / f"a.{kind}", exif=tags, **options)
        assert picture_reader.header(path).size == (48, 32)
        assert np.abs(shown(path)[:, :, 0] - upright).max() <= (kind in ("jpg", "avif"))


def test_colours_are_brought_to_srgb(tmp_path):
    swapped = SRGB.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    sheer = np.dstack([COLOUR, GREY])
    Image.fromarray(sheer).save(path := tmp_path / "a.png", icc_profile=swapped)
    got = np.asarray(picture_reader.read(path, keeps_alpha=True)).astype(int)
    assert np.abs(got - sheer[:, :, [2, 1, 0, 3]]).max() <= 1
    Image.fromarray(COLOUR).quantize().save(path, icc_profile=swapped)
    assert np.abs(shown(path) - COLOUR[:, :, ::-1]).max() <= 1
    Image.fromarray(COLOUR).save(path, icc_profile=SRGB)
    np.testing.assert_array_equal(shown(path), COLOUR)
    (linear := PngImagePlugin.PngInfo()).add(b"gAMA", struct.pack(">I", 100000))
    Image.fromarray(COLOUR).save(path, pnginfo=linear)
    assert np.abs(shown(path) - 255 * (COLOUR / 255) ** (1 / 2.2)).max() <= 0.5
    Image.new("CMYK", (1, 1), (255, 0, 55, 0)).save(path := tmp_path / "a.tif")
    assert shown(path).tolist() == [[[0, 255, 200]]]


def test_all_that_is_left_out_is_named_but_litter(tmp_path):
    names = [f"{index}.heic" for index in range(20)] + [".old.png", "sub/", "README"]
    litter = [".DS_Store", "a/Thumbs.db", "__MACOSX/a.png", "._a.png"]
    many = [f"{index}.txt" for index in range(500)] + [".git/a", ".git/b"]
    picture_reader.name_left_out(tmp_path, litter)
    with pytest.warns(tfutil.NetworkWarning) as caught:
        picture_reader.name_left_out(tmp_path, names + litter + many)
    named = str(caught[0].message).rpartition(": ")[2].removesuffix(".").split(", ")
    assert sorted(named) == sorted([*names, ".git/", "all 500 .txt files"])
