"""Writes tests/fixtures/graphs.zip: four tiny models, exported in three ways by TensorFlow 1.15.

.venv-tf1/bin/python scripts/tf1/make_graph_fixtures.py
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

ARCHIVE = Path(__file__).resolve().parents[2] / "tests" / "fixtures" / "graphs"
layers = tf.layers


def dcgan():
    """Latents to pictures, with contrib's batch norm, which updates its averages as it goes."""
    z, flag = tf.placeholder("float32", [None, 6], "z"), tf.placeholder("bool", name="is_training")

    def normed(x):
        options = {"decay": 0.9, "epsilon": 1e-5, "scale": True, "updates_collections": None}
        return tf.nn.relu(tf.contrib.layers.batch_norm(x, is_training=flag, **options))

    with tf.variable_scope("generator"):
        x = normed(tf.reshape(layers.dense(z, 2 * 2 * 8), [-1, 2, 2, 8]))
        x = normed(layers.conv2d_transpose(x, 4, 5, 2, "same"))
        y = tf.tanh(layers.conv2d_transpose(x, 3, 5, 2, "same"))
    with tf.variable_scope("discriminator"):
        score = layers.dense(layers.flatten(tf.nn.leaky_relu(layers.conv2d(y, 4, 5, 2, "same"))), 1)
    tf.train.AdamOptimizer().minimize(tf.reduce_mean(tf.nn.softplus(score)))
    return z, flag, y, (4, 6)


def pix2pix():
    """A U-Net behind a queue, with batch norm and dropout under tf.cond."""
    queue = tf.FIFOQueue(2, ["float32", "float32"], [[12, 12, 3]] * 2)
    source, target = queue.dequeue_many(3, name="batch")
    flag = tf.placeholder_with_default(False, [], "is_training")
    with tf.variable_scope("generator"):
        first = layers.conv2d(source * 2 - 1, 4, 4, 2, "same")
        x = layers.conv2d(tf.maximum(first, 0.2 * first), 6, 4, 2, "same")
        x = tf.nn.relu(layers.batch_normalization(x, training=flag, momentum=0.5))
        x = layers.conv2d_transpose(x, 4, 4, 2, "same")
        x = layers.batch_normalization(x, training=flag, momentum=0.5, fused=False)
        x = layers.dropout(x, tf.placeholder_with_default(0.0, [], "rate"), training=flag)
        x = tf.nn.relu(tf.concat([x, first], 3))
        y = tf.tanh(layers.conv2d_transpose(x, 3, 4, 2, "same"))
    tf.summary.scalar("loss", tf.reduce_mean(tf.abs(y - target)))
    return source, flag, y, (3, 12, 12, 3)


def cyclegan():
    """Residual blocks for any size, with resource variables, instance norm and reflections."""
    image = tf.placeholder("float32", [None, None, None, 3], "real_A")
    flag = tf.placeholder("bool", [], "phase")

    def block(x, width, size, stride=1):
        x = tf.pad(x, [[0, 0], [size // 2] * 2, [size // 2] * 2, [0, 0]], "REFLECT")
        return tf.contrib.layers.instance_norm(layers.conv2d(x, width, size, stride))

    with tf.variable_scope("generator", use_resource=True):
        x = tf.nn.relu(block(tf.nn.relu(block(image, 4, 7)), 6, 3, 2))
        x += block(tf.nn.relu(block(x, 6, 3)), 6, 3)
        x = tf.image.resize_nearest_neighbor(x, 2 * tf.shape(x)[1:3])
        x = layers.conv2d(x, 4, 3, padding="same", dilation_rate=2)
        x = tf.nn.relu(layers.batch_normalization(x, training=flag, momentum=0.5))
        y = tf.tanh(layers.conv2d(x, 3, 1))
    return image, flag, y, (2, 12, 16, 3)


def convlstm():
    """Reads three frames with dynamic_rnn, and predicts more in a loop with a condition inside."""
    video = tf.placeholder("float32", [None, 5, 8, 8, 1], "video")
    flag = tf.placeholder_with_default(False, [], "is_training")
    with tf.variable_scope("generator"):
        cell, head = (
            tf.contrib.rnn.Conv2DLSTMCell(
                input_shape=[8, 8, 1], output_channels=4, kernel_shape=[3, 3]
            ),
            layers.Conv2D(1, 1),
        )
        outputs, state = tf.nn.dynamic_rnn(cell, video[:, :3], dtype="float32")
        first = tf.sigmoid(head(outputs[:, -1]))

        def predict(time, frame, state, frames):
            output, state = cell(tf.cond(flag, lambda: video[:, time + 2], lambda: frame), state)
            frame = tf.sigmoid(head(output))
            return time + 1, frame, state, frames.write(time, frame)

        start = 1, first, state, tf.TensorArray("float32", 3).write(0, first)
        frames = tf.while_loop(lambda time, *_: time < 3, predict, start)[3]
        y = tf.transpose(frames.stack(), [1, 0, 2, 3, 4])
    loss = tf.losses.log_loss(video[:, 3:], y[:, :2])
    step = tf.train.AdamOptimizer(0.02).minimize(loss)

    def train(session, random):
        """On dots that move one pixel to the right in each frame."""
        for _ in range(300):
            still = np.float32(random.uniform(size=(8, 8, 8, 1)) < 0.1)
            clips = np.stack([np.roll(still, time, 2) for time in range(5)], 1)
            last, _ = session.run([loss, step], {video: clips, flag: True})
        print("The predictor's loss is", last)

    return video, flag, y, (3, 5, 8, 8, 1), train


def export(build, folder):
    x, flag, y, shape, *training = build()
    y, random, session = tf.identity(y, "fake"), np.random.RandomState(0), tf.get_default_session()
    session.run(tf.global_variables_initializer())
    own = [v for v in tf.global_variables("generator") if "Adam" not in v.name]
    for variable in own:
        value = 0.3 * random.standard_normal(variable.shape.as_list())
        variable.load(0.5 + abs(value) if "variance" in variable.name else value)
    for train in training:
        train(session, random)

    (folder / "checkpoint").mkdir(parents=True)
    tf.train.Saver().save(session, str(folder / "checkpoint" / "model"), 100)
    (folder / "checkpoint" / "checkpoint").write_text('model_checkpoint_path: "model-100"\n')
    tf.saved_model.simple_save(session, str(folder / "saved_model"), {"in": x}, {"out": y})
    graph_def = tf.get_default_graph().as_graph_def()
    frozen = tf.graph_util.convert_variables_to_constants(session, graph_def, ["fake"])
    (folder / "frozen.pb").write_bytes(frozen.SerializeToString())

    trained = tf.trainable_variables("generator")
    gradients = tf.gradients(tf.reduce_sum(tf.sin(y)), [*trained, x])
    arrays = {"x": np.float32(random.uniform(size=shape)), "input": x.name}
    arrays["trainables"] = [v.op.name for v in trained]
    updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    for mode, others in (("inference", []), ("training", updates)):
        feeds = {x: arrays["x"], flag: mode == "training"}
        arrays[mode], found, _ = session.run([y, gradients, others], feeds)
        arrays[f"{mode}/gradient"] = np.concatenate([each.ravel() for each in found])
    arrays.update({f"after/{v.op.name}": session.run(v) for v in own if not v.trainable})
    np.savez(folder / "expected.npz", **arrays)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        for each in (dcgan, pix2pix, cyclegan, convlstm):
            with tf.Graph().as_default(), tf.Session():
                export(each, Path(root, each.__name__))
        shutil.make_archive(str(ARCHIVE), "zip", root)
