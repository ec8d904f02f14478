"""Small feature networks with the interfaces and the structure of the published ones."""

import io
import tarfile

import numpy as np
import pytest
import torch
from support import legacy_pickle, randn

_MAPS = """
import tensorflow as tf

def maps(images):
    images.set_shape([None, 3, None, None])
    x = tf.transpose(tf.cast(images, tf.float32), [0, 2, 3, 1]) / 127.5 - 1
    with tf.variable_scope("Conv", reuse=tf.AUTO_REUSE):
        weight = tf.get_variable("weight", [3, 3, 3, 6], trainable=False)
        return tf.tanh(tf.nn.conv2d(x, weight, [1, 1, 1, 1], "VALID"))
"""
_FEATURES = "def build(images, **_):\n    return tf.reduce_mean(maps(images), [1, 2])"
_DISTANCE = "def build(a, b, **_):\n    return tf.reduce_mean((maps(a) - maps(b)) ** 2, [1, 2, 3])"
WEIGHT = randn(3, 3, 3, 6) / 4


def metric_pickle(path, pairs=False, weight=WEIGHT):
    source = _MAPS + (_DISTANCE if pairs else _FEATURES)
    path.write_bytes(legacy_pickle(source, [("Conv/weight", weight)]).read())
    return path


def plain_maps(pixels):
    """What the pickles compute, in plain torch."""
    x = torch.as_tensor(pixels).double().cpu().expand(-1, 3, -1, -1) / 127.5 - 1
    return torch.conv2d(x, torch.from_numpy(WEIGHT).permute(3, 2, 0, 1).double()).tanh()


def plain_features(pixels):
    return plain_maps(pixels).mean((2, 3)).numpy()


def pixels(count, channels=3, height=12, width=12, seed=0):
    """Noise around a colour of its own in each picture, so that the features differ."""
    random = np.random.RandomState(seed)
    colours = random.randint(40, 216, (count, channels, 1, 1))
    return (colours + random.randint(-40, 40, (count, channels, height, width))).astype(np.uint8)


def inception_like(folder, jpeg=None):
    """With a JPEG, the 2015 graph in its archive; without, TF-GAN's. Also gives its pool."""
    from real_tensorflow import v1 as tf

    def layer(x, name, depth):
        seed = sum(name.encode())
        weight = tf.constant(randn(3, 3, int(x.shape[3]), depth, seed=seed) / 4)
        x = tf.nn.conv2d(x, weight, 2, "VALID", name=f"{name}/Conv2D")
        mean, variance, beta, gamma = np.abs(randn(4, depth, seed=seed))
        x = tf.nn.batch_norm_with_global_normalization(x, mean, variance, beta, gamma, 1e-3, False)
        with tf.control_dependencies([tf.check_numerics(x, "")]):
            return tf.nn.relu(tf.identity(x), name)

    with tf.Graph().as_default() as graph:
        if jpeg:
            x = tf.cast(tf.image.decode_jpeg(tf.constant(jpeg), 3), tf.float32)
            x = (tf.image.resize_bilinear(tf.expand_dims(x, 0), [19, 19]) - 128) * (1 / 128)
        else:
            x = tf.placeholder(tf.float32, [None, 19, 19, 3], "Mul")
        x = layer(x, "conv", 5)
        x = tf.raw_ops.Concat(concat_dim=3, values=[layer(x, "left", 4), layer(x, "right", 3)])
        x = tf.nn.avg_pool(x, [1, 4, 4, 1], [1, 1, 1, 1], "VALID", name="pool_3")
        x = tf.matmul(tf.reshape(x, [1 if jpeg else -1, 7]), randn(7, 10))
        x = tf.nn.bias_add(x, randn(10), name="logits")
        if jpeg:
            tf.nn.softmax(x, name="softmax")

    def pool(pictures):
        pictures = pictures.transpose(0, 2, 3, 1)
        with graph.as_default(), tf.Session() as session:
            if jpeg:
                rows = [session.run("pool_3:0", {"DecodeJpeg:0": each}) for each in pictures]
                return np.concatenate(rows)[:, 0, 0]
            fed = session.run((tf.image.resize_bilinear(pictures, [19, 19]) - 128) / 128)
            return session.run("pool_3:0", {"Mul:0": fed})[:, 0, 0]

    members = {"graph_def.pb": graph.as_graph_def().SerializeToString(), "LICENSE": b"Some terms."}
    if jpeg:
        labels = b'# Labels\nentry {\n  target_class: 1\n  target_class_string: "n1"\n}\n'
        members |= {"panda.jpg": jpeg, "label_map_proto.pbtxt": labels, "names.txt": b"n1\tone\n"}
    with tarfile.open(folder / "inception.tgz", "w:gz") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return folder / "inception.tgz", pool


def save_hub_model(folder):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8},'
        '"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}'
    )
    return model
