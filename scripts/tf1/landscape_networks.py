"""A small style-based GAN (Karras et al., 2020), in TensorFlow 1. The demo pickle embeds this."""

import dnnlib.tflib as tflib
import numpy as np
import tensorflow as tf

WIDTH = 64  # of latents and styles
CHANNELS = {4: 64, 8: 64, 16: 48, 32: 32, 64: 16}  # for each size of the picture
LAYERS = 2 * len(CHANNELS)
MAPPING_PACE = 0.05  # the mapping is unstable if it learns as fast as the rest


def weight(shape, pace=1.0):
    """Stored large and scaled on use, so one learning rate suits every layer."""
    stored = tf.get_variable(
        "weight", shape, initializer=tf.initializers.random_normal(0, 1 / pace)
    )
    return stored * (pace / np.sqrt(np.prod(shape[:-1])))


def biased(x, pace=1.0):
    return x + tf.get_variable("bias", [x.shape[-1]], initializer=tf.initializers.zeros()) * pace


def bent(x):
    return tf.nn.leaky_relu(x) * np.sqrt(2)


def dense(name, x, units, pace=1.0):
    with tf.variable_scope(name):
        return biased(tf.matmul(x, weight([x.shape[1].value, units], pace)), pace)


def convolve(name, x, channels, size):
    with tf.variable_scope(name):
        kernel = weight([size, size, x.shape[3].value, channels])
        return biased(tf.nn.conv2d(x, kernel, [1, 1, 1, 1], "SAME"))


def styled(x, style, channels, size):
    """A convolution whose input channels the style turns up and down."""
    gains = 1 + dense("Style", style, x.shape[3].value)
    kernel = weight([size, size, x.shape[3].value, channels])
    x = tf.nn.conv2d(x * gains[:, None, None], kernel, [1, 1, 1, 1], "SAME")
    if size == 1:
        return x
    power = tf.matmul(tf.square(gains), tf.reduce_sum(tf.square(kernel), [0, 1]))
    return x * tf.rsqrt(power + 1e-8)[:, None, None]


def enlarged(x, size):
    return tf.image.resize_bilinear(x, [size, size], half_pixel_centers=True)


def mapping(latents_in, labels_in, label_size=0, **_):
    latents_in.set_shape([None, WIDTH])
    labels_in.set_shape([None, label_size])
    x = latents_in * tf.rsqrt(tf.reduce_mean(tf.square(latents_in), 1, keepdims=True) + 1e-8)
    if label_size:
        x += dense("Label", labels_in, WIDTH) * np.sqrt(label_size)
    for index in range(3):
        x = bent(dense(f"Dense{index}", x, WIDTH, MAPPING_PACE))
    return tf.tile(x[:, None], [1, LAYERS, 1], name="dlatents_out")


def synthesis(dlatents_in, randomize_noise=True, **_):
    dlatents_in.set_shape([None, LAYERS, WIDTH])
    styles, rows = tf.unstack(dlatents_in, axis=1), tf.shape(dlatents_in)[0]
    normal = tf.initializers.random_normal()

    def layer(x, index, size):
        noise = tf.get_variable(f"noise{index}", [1, 1, size, size], None, normal, trainable=False)
        if randomize_noise:
            noise = tf.random_normal([rows, 1, size, size])
        with tf.variable_scope(f"{size}x{size}/Conv{index}"):
            grain = tf.get_variable("grain", [], initializer=tf.initializers.zeros())
            x = styled(x, styles[index], CHANNELS[size], 3)
            return bent(biased(x + tf.reshape(noise, [-1, size, size, 1]) * grain))

    x = tf.tile(tf.get_variable("4x4/start", [1, 4, 4, CHANNELS[4]], None, normal), [rows, 1, 1, 1])
    image = None
    for level, size in enumerate(CHANNELS):
        if level:
            x = layer(enlarged(x, size), 2 * level - 1, size)
        x = layer(x, 2 * level, size)
        with tf.variable_scope(f"{size}x{size}/ToRGB"):
            paint = biased(styled(x, styles[2 * level + 1], 3, 1) * 0.25)
        image = paint if image is None else enlarged(image, size) + paint
    return tf.transpose(image, [0, 3, 1, 2], name="images_out")


def generator(
    latents_in,
    labels_in,
    label_size=0,
    truncation_psi=0.9,
    truncation_cutoff=LAYERS,
    style_mixing_prob=0.5,
    randomize_noise=True,
    is_training=False,
    is_validation=False,
    components=None,
    **_,
):
    if "synthesis" not in components:
        components.mapping = tflib.Network("G_mapping", func_name=mapping, label_size=label_size)
        components.synthesis = tflib.Network("G_synthesis", func_name=synthesis)
    latents_in.set_shape([None, WIDTH])
    labels_in.set_shape([None, label_size])
    styles = components.mapping.get_output_for(latents_in, labels_in)
    mean = tf.get_variable("dlatent_avg", [WIDTH], None, tf.initializers.zeros(), trainable=False)
    places = np.arange(LAYERS, dtype=np.float32)[:, None]
    if is_training:
        follow = tf.assign_add(mean, 0.01 * (tf.reduce_mean(styles[:, 0], 0) - mean))
        others = components.mapping.get_output_for(
            tf.random_normal(tf.shape(latents_in)), labels_in
        )
        rows = [tf.shape(latents_in)[0], 1, 1]
        is_late = tf.cast(tf.random_uniform(rows, 0, LAYERS - 1) < places, tf.float32)
        is_mixed = tf.cast(tf.random_uniform(rows) < style_mixing_prob, tf.float32)
        with tf.control_dependencies([follow]):
            styles += (others - styles) * is_late * is_mixed
    elif truncation_psi is not None and not is_validation:
        is_early = np.float32(places < (LAYERS if truncation_cutoff is None else truncation_cutoff))
        styles += (mean - styles) * is_early * (1 - truncation_psi)
    images = components.synthesis.get_output_for(styles, randomize_noise=randomize_noise)
    return tf.identity(images, name="images_out")


def discriminator(images_in, labels_in, label_size=0, **_):
    images_in.set_shape([None, 3, max(CHANNELS), max(CHANNELS)])
    labels_in.set_shape([None, label_size])
    x = bent(convolve("FromRGB", tf.transpose(images_in, [0, 2, 3, 1]), min(CHANNELS.values()), 1))
    for size in sorted(CHANNELS, reverse=True)[:-1]:
        with tf.variable_scope(f"{size}x{size}"):
            y = bent(convolve("Conv0", x, CHANNELS[size], 3))
            x, y = [tf.nn.avg_pool(each, [1, 2, 2, 1], [1, 2, 2, 1], "VALID") for each in (x, y)]
            y = bent(convolve("Conv1", y, CHANNELS[size // 2], 3))
            x = (convolve("Skip", x, CHANNELS[size // 2], 1) + y) * np.sqrt(0.5)
    with tf.variable_scope("4x4"):
        # The batch's variety gives a generator away if it has too little.
        variety = tf.reduce_mean(tf.sqrt(tf.nn.moments(x, [0])[1] + 1e-8))
        x = tf.concat([x, tf.ones_like(x[..., :1]) * variety], 3)
        x = bent(convolve("Conv", x, CHANNELS[4], 3))
        x = bent(dense("Dense", tf.reshape(x, [-1, 4 * 4 * CHANNELS[4]]), WIDTH))
    scores = dense("Score", x, 1)
    if label_size:
        scores += tf.reduce_sum(dense("Label", x, label_size) * labels_in, 1, keepdims=True)
    return tf.identity(scores, name="scores_out")
