"""Graphs that take and give strings, as served models do."""

import base64
import gzip
import io
import struct
import zlib

import numpy as np
import pytest
import torch
from graph_support import encoded, exported, randbytes, served
from PIL import Image
from support import assert_close

import torchtfutil as tfutil

PIXELS = randbytes(9, 11, 3)
PNG, JPEG, BMP = (encoded(PIXELS, kind) for kind in ("PNG", "JPEG", "BMP"))
GIF = encoded(PIXELS, "GIF", save_all=True, append_images=[Image.new("L", (11, 9), 7)])


def parity(folder, build, *values, shape=(), dtype="string", then=lambda y: y):
    """Feeds each value in turn to `build(tf, x)`. `then` is applied to both results."""
    from real_tensorflow import v1 as tf

    with tf.Graph().as_default() as graph, tf.Session() as session:
        x = tf.placeholder(dtype, shape, "x")
        outputs = tf.nest.flatten(build(tf, x))
        expected = [session.run(outputs, {x: value}) for value in values]
    (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    net = tfutil.load_graph(folder / "graph.pb", inputs="x", outputs=[y.name for y in outputs])
    for passes in (False, True):
        for value, wanted in zip(values, expected, strict=True):
            results = net.use_passes(passes).run(value, return_as_list=True)
            for y, ours, theirs in zip(outputs, results, wanted, strict=True):
                if y.dtype == tf.string:
                    assert type(ours) is type(theirs), y.name
                    ours, theirs = (np.array(each, object) for each in (ours, theirs))
                    assert ours.shape == theirs.shape, y.name
                    assert [*map(then, ours.flat)] == [*map(then, theirs.flat)], y.name
                else:
                    assert ours.dtype == theirs.dtype, y.name
                    assert_close(ours, np.asarray(theirs), what=y.name)
    return net


def pixels_of(data):
    return np.asarray(Image.open(io.BytesIO(data))).tolist()


def test_string_ops(tmp_path):
    def build(tf, x):
        s, raw, size = tf.strings, tf.raw_ops, tf.strings.length(x)
        return [
            *(s.substr(x, 0, 2), s.substr(x, [[0], [-1]], [[1], [3]], unit="UTF8_CHAR")),
            *(tf.equal(x, b"1\0"), tf.not_equal(x, x[0]), x + "!", size, s.strip(x)),
            *(s.join([x, "-", x], "é"), s.join([x[0]] * 70), s.reduce_join(x, 1, separator=",")),
            *(s.reduce_join(x, keepdims=True), s.length(x, unit="UTF8_CHAR"), s.lower(x)),
            *(
                s.upper(x[0, :2], "utf-8"),
                tf.as_string(size, width=3, fill="0"),
                tf.as_string(size > 2),
            ),
            *(tf.as_string(size / 3, 2, True), s.to_number(x[1]), s.to_number(x[1, 0], tf.int64)),
            *(s.regex_replace(x, r"(\d)", r"<\1>"), s.regex_replace(x, x[1, 0], x[0, 0])),
            *(s.regex_full_match(x, "[a-z ]+"), s.regex_full_match(x, x[1, 0])),
            tf.io.decode_base64(tf.io.encode_base64(x, pad=True)),
            *(tf.io.encode_base64(x), tf.io.decode_raw(x[0, 2], tf.int16, little_endian=False)),
            *raw.StringSplit(input=x[0], delimiter="b ", skip_empty=False),
            *raw.StringSplitV2(input=x[1], sep="2", maxsplit=1),
            *raw.StringSplitV2(input=x[0], sep="", maxsplit=0),
            *tf.io.decode_csv(x[1] + ";;b", [[0.0], [7], [""]], ";"),
            *(s.regex_replace(x, pattern, "-") for pattern in (".*?", "b*", "$")),
            raw.DecodeCompressed(bytes=gzip.compress(b"ab") * 2, compression_type="GZIP"),
            raw.DecodeCompressed(bytes=[zlib.compress(b"ab" * 9)], compression_type="ZLIB"),
        ]

    parity(tmp_path, build, [[" ab ", "Äb", b"1\0"], ["12", "-2.5", "1e3"]], shape=[None, 3])


def test_arranging_strings(tmp_path):
    def build(tf, x):
        first = tf.equal(x, x[0, 0])
        return [
            *(x[::-1, 1:], x[0, 1], x[:0], tf.transpose(x), tf.reshape(x, [-1]), tf.shape(x)),
            *(tf.concat([x, [["c", ""]]], 0), tf.stack([x, x], 1), tf.tile(x, [2, 1])),
            *(tf.gather(x, [1, 1], axis=1), tf.gather_nd(x, [[1, 0]]), tf.boolean_mask(x, first)),
            *(tf.where(first, x, x + x), tf.where_v2(first, "y", x), tf.fill(tf.shape(x), x[0, 0])),
            *(tf.pad(x, [[1, 0], [0, 1]], constant_values="p"), tf.zeros_like(x), tf.size(x)),
            *(*tf.unstack(x, axis=1), *tf.split(x, 2, 1), tf.squeeze(x[:1], 0), tf.reverse(x, [1])),
            *(tf.broadcast_to(x[0], [3, 2]), tf.slice(x, [1, 0], [1, -1]), tf.roll(x, 1, 0)),
            *(tf.cond(first[1, 1], lambda: x[0], lambda: x[1]), tf.stop_gradient(x)),
            *(
                tf.constant("fill", shape=[2, 2]),
                tf.constant([], tf.string),
                tf.ensure_shape(x, [2, 2]),
            ),
            *tf.identity_n([x, first]),
        ]

    parity(tmp_path, build, [[b"a\0", b""], [b"\xff", b"b"]], shape=[None, 2])


def test_decoders(tmp_path):
    def still(tf, x):
        return [tf.io.decode_png(x, 1), tf.io.decode_jpeg(x, 3), tf.io.decode_png(x)]

    def jpeg(tf, x):
        crop = tf.io.decode_and_crop_jpeg
        cropped = [crop(x, [1, 2, 6, 7]), crop(x, [1, 0, 2, 3], 1, 2)]
        cropped += [crop(x, [0, 3, 9, 5]), crop(x, [2, 0, 5, 2])]  # whose colours end at the edge
        return [*cropped, tf.io.extract_jpeg_shape(x, tf.int64), tf.io.decode_jpeg(x, ratio=2)]

    parity(tmp_path, still, PNG, JPEG)
    parity(tmp_path, jpeg, JPEG)
    parity(tmp_path, lambda tf, x: tf.io.decode_bmp(x), BMP)
    parity(tmp_path, lambda tf, x: tf.io.decode_gif(x), GIF)
    parity(tmp_path, lambda tf, x: tf.io.decode_png(x, dtype=tf.uint16), PNG)


def branching_decoder(tf, x):
    """The conditions that TensorFlow 1 writes for `decode_image`."""
    start = tf.strings.substr(x, 0, 3)

    def others():
        gif, bmp = (lambda: tf.io.decode_gif(x)), (lambda: tf.io.decode_bmp(x))
        return tf.cond(tf.equal(start, "GIF"), gif, bmp)

    return tf.cond(tf.equal(start, b"\x89PN"), lambda: tf.io.decode_png(x, 3), others)


@pytest.mark.parametrize("decode", [lambda tf, x: tf.io.decode_image(x), branching_decoder])
def test_an_image_of_any_kind(tmp_path, decode):
    parity(tmp_path, lambda tf, x: tf.reduce_max(decode(tf, x), 0), PNG, GIF, BMP)

    def resized(tf, x, index):
        return tf.image.resize_bilinear(decode(tf, x)[index], [4, 5])

    net = parity(tmp_path, lambda tf, x: resized(tf, x, None), PNG)
    with pytest.raises(tfutil.Error, match="has 4 axes, where the graph takes 3"):
        net.run(GIF)
    net = parity(tmp_path, lambda tf, x: resized(tf, x, ...), GIF)
    with pytest.raises(tfutil.Error, match="has 3 axes, where the graph takes 4"):
        net.run(PNG)


def test_the_options_of_decode_image(tmp_path):
    def build(tf, x):
        kinds = ((0, tf.float32), (3, tf.uint16), (3, tf.uint8))
        return [tf.io.decode_image(x, *each, expand_animations=False) for each in kinds]

    bitmaps = [encoded(randbytes(3, 5, n), "BMP") for n in (1, 3, 4)]
    parity(tmp_path, build, PNG, JPEG, GIF, encoded(randbytes(4, 4, 4), "PNG"), *bitmaps)
    parity(tmp_path, lambda tf, x: tf.io.decode_image(x, 4), PNG, *bitmaps)


def test_ranks_that_come_from_the_data(tmp_path):
    grey, row = encoded(PIXELS[..., :1], "PNG"), encoded(PIXELS[:1, :, :1], "PNG")
    parity(tmp_path, lambda tf, x: tf.squeeze(tf.io.decode_png(x)[None]), PNG, grey, row, PNG)

    def reshaped(tf, x):
        y = tf.reshape(np.arange(12.0), sizes := tf.io.decode_raw(x, tf.int32))
        return [
            y[..., ::-1],
            tf.fill(abs(sizes), 2),
            tf.broadcast_to(3, abs(sizes)),
            tf.reduce_sum(tf.transpose(tf.squeeze(y)), 0),
        ]

    shapes = [12], [3, 4], [2, 3, -1], [1, 2, 1, 1, 2, 1, 3]
    parity(tmp_path, reshaped, *(np.int32(each).tobytes() for each in shapes))


def test_encoders(tmp_path):
    def build(tf, x):
        jpeg, at = tf.image.encode_jpeg, tf.raw_ops.EncodeJpegVariableQuality
        return [
            *(tf.image.encode_png(x), tf.image.encode_png(x[0, ..., :1], 9), jpeg(x[0])),
            jpeg(x[1], quality=30, progressive=True, chroma_downsampling=False),
            at(images=x[0], quality=tf.shape(x)[0] * 20),
        ]

    batch = randbytes(2, 9, 11, 3)
    parity(tmp_path, build, batch, shape=[None] * 4, dtype="uint8", then=pixels_of)


def test_sound(tmp_path):
    def build(tf, x):
        file = tf.audio.encode_wav(x, 8000)
        return [file, *tf.audio.decode_wav(file), tf.audio.decode_wav(file, 3, 9).audio]

    parity(tmp_path, build, randbytes(7, 2) / 100 - 1.2, shape=[None, 2], dtype="float32")


def test_examples(tmp_path):
    from real_tensorflow import v1 as tf

    def example(count):
        message = tf.train.Example()
        message.features.feature["image"].bytes_list.value.append(b"a\0" * count)
        message.features.feature["steps"].int64_list.value.extend(range(2 * count))
        if count > 1:
            message.features.feature["gain"].float_list.value.extend([0.5, 2])
        return message.SerializeToString()

    def build(tf, x):
        features = {
            "image": tf.FixedLenFeature([], tf.string),
            "gain": tf.FixedLenFeature([2], tf.float32, [1, 3]),
            "steps": tf.FixedLenSequenceFeature([2], tf.int64, True, -1),
        }
        image = {"dense_keys": ["image"], "dense_shapes": [[1]], "dense_defaults": [[""]]}
        image |= {"sparse_keys": [], "sparse_types": []}
        return [
            tf.function(lambda x: tf.io.parse_example(x, features), autograph=False)(x),
            tf.io.parse_single_example(x[0], features),
            tf.raw_ops.ParseExample(serialized=x, names=[], **image),
            tf.raw_ops.ParseSingleExample(serialized=x[1], num_sparse=0, **image),
        ]

    net = parity(tmp_path, build, [example(1), example(3)], shape=[None])
    with pytest.raises(tfutil.Error, match="'image' is required"):
        net.run([b"", b""])
    sparse = {"steps": tf.VarLenFeature(tf.int64), "image": tf.FixedLenFeature([], tf.string)}
    with pytest.raises(tfutil.Error, match="sparse and ragged features are not supported"):
        parity(tmp_path, lambda tf, x: tf.io.parse_example(x, sparse)["image"], shape=[None])


# The network


def test_what_run_takes(tmp_path):
    net = parity(tmp_path, lambda tf, x: [x + "\0", tf.strings.length(x)], shape=[None])
    rows = [b"a\0", "é", b"", b"abc"]
    for given in (rows, tuple(rows), np.array(rows, object)):
        texts, sizes = net.run(given, minibatch_size=3, num_gpus=2)
        assert texts.dtype == object and sizes.tolist() == [2, 2, 0, 3]
        assert texts.tolist() == [b"a\0\0", "é\0".encode(), b"\0", b"abc\0"]
    assert net.run(np.array([b"a", b"bc"]))[1].tolist() == [1, 2]
    assert net.run(np.array(["é"]))[1].tolist() == [2]
    assert net.run(np.array([PNG, JPEG]))[1].tolist() == [len(PNG), len(JPEG)]
    assert net.run([])[0].shape == (0,)
    for given, options, message in [
        (np.array([b"a\0"]), {}, "drops the zero bytes"),
        (np.array([b"\1\2\3", b"\1\2\0"]), {}, "drops the zero bytes"),
        ([np.array(b"\1\0"), b"a"], {}, "drops the zero bytes"),
        (np.zeros(2), {}, "must hold strings"),
        (torch.zeros(2), {}, "must hold strings"),
        ([b"a", [b"b"]], {}, "must hold strings"),
        (b"a", {}, r"as in \[x\]"),
        (rows, {"out_mul": 2}, "holds strings"),
        (rows, {"input_transform": lambda x: x}, "holds strings"),
    ]:
        with pytest.raises(tfutil.Error, match=message):
            net.run(given, **options)


def test_an_input_without_a_shape_takes_any_rank(tmp_path):
    parity(tmp_path, lambda tf, x: tf.io.decode_raw(x, tf.uint8), b"a\0", [b"b", b"c"], shape=None)


def test_a_served_model_trains_saves_and_refuses_exports(tmp_path):
    path, text = served(tmp_path), [base64.urlsafe_b64encode(PNG)]
    net = tfutil.load_graph(path, inputs="text", outputs=["answer", "image"])
    answer, image = net.get_output_for(text)
    assert pixels_of(base64.urlsafe_b64decode(answer[0] + b"==")) == PIXELS[..., ::-1].tolist()
    (gradient,) = torch.autograd.grad(image.sum(), list(net.trainables.values()))
    assert_close(gradient[0, 0], np.repeat(PIXELS.sum((0, 1))[:, None] / 255, 3, 1))
    assert net.get_activations(text, layers="DecodeBase64") == {"DecodeBase64": PNG}
    tfutil.save(net, tmp_path / "net.safetensors")
    for copy in (tfutil.load(tmp_path / "net.safetensors"), net.clone()):
        assert copy.module(text)[0].tolist() == answer.tolist()
    for name in ("net.onnx", "net.pt2", "net.py"):
        with pytest.raises(tfutil.Error, match="strings at text, answer"):
            tfutil.export(net, tmp_path / name)


def test_the_default_inputs_are_strings_only_where_no_decoder_can_be(tmp_path):
    def ends(build):
        net = tfutil.load_graph(exported(tmp_path, build))
        return net.input_names, net.output_names

    def model(decode):
        return lambda tf: tf.negative(
            tf.to_float(decode(tf, tf.placeholder("string", [], "x"))), "y"
        )

    net = tfutil.load_graph(served(tmp_path))
    assert (net.input_names, net.output_names) == (["DecodePng"], ["pixels"])
    assert ends(model(branching_decoder)) == (["x"], ["y"])
    assert ends(model(lambda tf, x: tf.audio.decode_wav(x).audio)) == (["x"], ["y"])


def png_of_size(side):
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    return PNG[:12] + header + zlib.crc32(header).to_bytes(4) + PNG[33:]


def doubled(x, times):
    return doubled(x + x, times - 1) if times else x


BOMBS = {
    "png": (lambda tf, x: tf.io.decode_png(x), png_of_size(60_000)),
    "jpeg": (lambda tf, x: tf.io.decode_jpeg(x), JPEG.replace(b"\0\x09\0\x0b", b"\x70\0" * 2, 1)),
    "gif": (lambda tf, x: tf.io.decode_gif(x), GIF[:6] + b"\x8c\0" * 2 + GIF[10:]),
    "zlib": (lambda tf, x: tf.io.decode_compressed(x, "ZLIB"), zlib.compress(bytes(2**21))),
    "add": (lambda tf, x: doubled(x, 60), b"a"),
    "constants": (lambda tf, x: x + doubled(tf.constant("a"), 60), b"a"),
    "join": (lambda tf, x: tf.strings.reduce_join(tf.fill([999], x)), bytes(9999)),
    "copies": (lambda tf, x: tf.io.encode_base64(tf.fill([999], x)), bytes(9999)),
    "raw": (lambda tf, x: tf.io.decode_raw(tf.fill([999], x), tf.uint8), bytes(9999)),
    "width": (lambda tf, x: tf.as_string(tf.strings.length(x), width=2**30), b""),
    "regex": (lambda tf, x: tf.strings.regex_replace(x, ".", x), b"a" * 9999),
}


@pytest.mark.parametrize("kind", BOMBS)
def test_what_strings_grow_to_is_bounded(kind, tmp_path, monkeypatch):
    build, data = BOMBS[kind]
    monkeypatch.setattr(tfutil.limits, "tensor_bytes", 2**20)
    with pytest.raises(tfutil.Error, match=r"limits\.tensor_bytes"):
        parity(tmp_path, build).run(data)


@pytest.mark.parametrize("as_functions", [False, True])
def test_codecs_inside_loops(tmp_path, as_functions):
    def build(tf, x):
        def resized(file):
            image = branching_decoder(tf, file) if not as_functions else tf.io.decode_image(file, 3)
            return tf.image.resize_nearest_neighbor(image[None], [4, 5])[0]

        def both(x):
            images = tf.map_fn(resized, x, tf.uint8)
            return images, tf.map_fn(lambda y: tf.raw_ops.EncodePng(image=y), images, tf.string)

        return tf.function(both, autograph=False)(x) if as_functions else both(x)

    net = parity(
        tmp_path, build, [PNG, BMP, encoded(PIXELS[:5], "PNG")], shape=[None], then=pixels_of
    )
    assert net.run([BMP] * 3, minibatch_size=2)[1].shape == (3,)
    assert tfutil.load_graph(tmp_path / "graph.pb", outputs=net.output_names).input_names == ["x"]
