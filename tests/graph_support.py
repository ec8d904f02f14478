"""Graph files for the tests: from TensorFlow 1.15, from tensorflow-cpu, or written out."""

import io
import re
import zipfile

import numpy as np
from support import FIXTURES, assert_close

import torchtfutil as tfutil
from torchtfutil.base.picture_writer import as_image

FORMS = {"meta": "checkpoint/model-100.meta", "frozen": "frozen.pb", "saved": "saved_model"}


def unpack(folder, name):
    """The folder of one recorded GAN, and what TensorFlow computed with it."""
    with zipfile.ZipFile(FIXTURES / "graphs.zip") as archive:
        archive.extractall(folder, [each for each in archive.namelist() if each.startswith(name)])
    with np.load(folder / name / "expected.npz") as arrays:
        return folder / name, dict(arrays)


def node(name, op, *inputs, **attrs):
    """A node in text form. An attribute is given as the inside of its value."""
    listed = "".join(f' input: "{each}"' for each in inputs)
    listed += "".join(f' attr {{ key: "{k}" value {{ {v} }} }}' for k, v in attrs.items())
    return f'node {{ name: "{name}" op: "{op}"{listed} }}\n'


def dims(*sizes):
    return " ".join(f"dim {{ size: {-1 if size is None else size} }}" for size in sizes)


def placeholder(name, *sizes, dtype="DT_FLOAT"):
    return node(name, "Placeholder", dtype=f"type: {dtype}", shape=f"shape {{ {dims(*sizes)} }}")


def constant(name, values, *sizes):
    tensor = f"tensor {{ dtype: DT_FLOAT tensor_shape {{ {dims(*sizes)} }} float_val: {values} }}"
    return node(name, "Const", dtype="type: DT_FLOAT", value=tensor)


def text_graph(folder, *nodes, producer=134):
    path = folder / "graph.pbtxt"
    typed = [re.sub(r" }\n$", ' attr { key: "T" value { type: DT_FLOAT } } }\n', n) for n in nodes]
    typed = [a if 'key: "dtype"' in a else b for a, b in zip(nodes, typed, strict=True)]
    path.write_text("".join(typed) + f"versions {{ producer: {producer} }}")
    return path


def assert_graph_parity(folder, build, *arrays, shapes=None):
    """Run `build(tf, *inputs)` in tensorflow-cpu, and its GraphDef here. Gives our network."""
    from real_tensorflow import v1 as tf

    shapes = shapes or [[None, *x.shape[1:]] if x.ndim else [] for x in arrays]
    with tf.Graph().as_default() as graph, tf.Session() as session:
        inputs = [tf.placeholder(x.dtype, shape) for x, shape in zip(arrays, shapes, strict=True)]
        outputs = tf.nest.flatten(build(tf, *inputs))
        expected = session.run(outputs, dict(zip(inputs, arrays, strict=True)))
    (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    names = {"inputs": [x.name for x in inputs], "outputs": [y.name for y in outputs]}
    net = tfutil.load_graph(folder / "graph.pb", **names)
    for passes in (False, True):
        results = net.use_passes(passes).run(*arrays, return_as_list=True)
        for y, got, wanted in zip(outputs, results, map(np.asarray, expected), strict=True):
            assert got.dtype == wanted.dtype, y.name
            assert_close(got, wanted, what=y.name)
    return net


def randbytes(*shape):
    return np.random.RandomState(0).randint(256, size=shape, dtype=np.uint8)


def encoded(pixels, kind, **options):
    """The bytes of a picture file."""
    as_image(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def exported(folder, build):
    """The file of the graph that `build(tf)` makes in tensorflow-cpu."""
    from real_tensorflow import v1 as tf

    with tf.Graph().as_default() as graph:
        build(tf)
    (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return folder / "graph.pb"


def served(folder):
    """A model that swaps red and blue, from the base64 of a PNG to the same."""

    def build(tf):
        text = tf.placeholder(tf.string, [1], "text")
        x = tf.to_float(tf.io.decode_png(tf.io.decode_base64(text[0]), 3))[None] / 255
        weights = tf.constant(np.eye(3, dtype="float32")[None, None, ::-1], name="weights")
        image = tf.nn.conv2d(x, weights, 1, "SAME", name="image")
        pixels = tf.cast(image[0] * 255 + 0.5, tf.uint8, "pixels")
        tf.stack([tf.io.encode_base64(tf.raw_ops.EncodePng(image=pixels))], name="answer")

    return exported(folder, build)
