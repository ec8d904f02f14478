"""Short uses of what only TensorFlow 1.15 has. scripts/tf1/make_layer_fixtures.py records them.

`x` is an image of [batch, 4, 6, 4], `row` a sequence and `box` a volume, both cut from it.
"""

import textwrap

import numpy as np

SHAPE = (3, 4, 6, 4)


def source(body):
    lines = textwrap.dedent(body if "return " in body else f"return {body}")
    return (
        "import tensorflow as tf\n"
        "from tensorflow.python.training import moving_averages\n"
        "def build(x, **kwargs):\n"
        "    x.set_shape([None, 4, 6, 4])\n"
        "    row, box = x[:, 0], tf.reshape(x, [-1, 2, 4, 6, 2])\n" + textwrap.indent(lines, "    ")
    )


def seeded_values(variables):
    """`variables` are pairs of name and shape. The first value is the input."""
    random = np.random.RandomState(0)
    yield np.float32(random.standard_normal(SHAPE))
    for name, shape in variables:
        value = np.float32(0.5 * random.standard_normal(shape))
        yield abs(value) + np.float32(0.5) if name.endswith(("variance", "step")) else value


_RANKS = {"1": "row", "2": "x", "3": "box"}

CASES = {
    "pooling": ", ".join(
        f"tf.layers.{kind}Pooling{n}D(2, 2, 'same')({x}), "
        f"tf.layers.{lower}_pooling{n}d({x}, 2, 1), "
        f"tf.keras.layers.{kind}Pooling{n}D()({x}), "
        f"tf.keras.layers.Global{kind}Pooling{n}D('channels_first')({x})"
        for n, x in _RANKS.items()
        for kind, lower in (("Average", "average"), ("Max", "max"))
    ),
    "padding and cropping": ", ".join(
        f"tf.keras.layers.{kind}{n}D()({x}[:, :3]), tf.keras.layers.{kind}{n}D({amount})({x})"
        for n, x in _RANKS.items()
        for kind, amount in (("UpSampling", 1), ("ZeroPadding", 1), ("Cropping", 0))
    ),
    "upsampling": """
        smooth = tf.keras.layers.UpSampling2D((2, 3), interpolation='bilinear')
        return smooth(x), tf.keras.layers.UpSampling2D((3, 1), 'channels_first')(x)
    """,
    "plain keras layers": """(
        tf.keras.layers.Flatten('channels_first')(x), tf.keras.layers.Dropout(0.5)(x),
        tf.keras.layers.Reshape([12, 8])(x), tf.keras.layers.Permute([3, 1, 2])(x),
        tf.keras.layers.Activation('softsign')(x), tf.keras.layers.Softmax(1)(x),
        tf.keras.layers.LeakyReLU()(x), tf.keras.layers.ELU(0.5)(x),
        tf.keras.layers.ReLU(1.5, 0.1, 0.2)(x), tf.layers.Flatten()(x), tf.layers.Dropout()(x),
        tf.keras.activations.relu(x, 0.2, 1.0), tf.keras.activations.elu(x, 2.0),
        tf.keras.activations.linear(x), tf.keras.activations.get('selu')(x),
    )""",
    "keras weights": """(
        tf.keras.layers.Dense(2, 'tanh')(x), tf.keras.layers.Dense(3, use_bias=False)(row),
        tf.keras.layers.Embedding(5, 2)(tf.abs(x[:, 0, 0])),
        tf.keras.layers.DepthwiseConv2D(2, 2, 'same', 2)(x),
        tf.keras.layers.Conv1D(2, 2, padding='causal', dilation_rate=2)(row),
        tf.keras.layers.Conv2D(2, 3, 2, 'same')(x), tf.keras.layers.Conv3D(2, 2)(box),
        tf.keras.layers.SeparableConv1D(2, 3, depth_multiplier=2)(row),
        tf.keras.layers.SeparableConv2D(2, 2, 2)(x),
        tf.keras.layers.Conv2DTranspose(1, 3, 2, 'same', output_padding=1)(x),
        tf.keras.layers.Conv3DTranspose(1, 2, (2, 1, 1))(box),
        tf.keras.layers.BatchNormalization(1)(row), tf.keras.layers.LayerNormalization([1, 3])(x),
    )""",
    "layer classes": """(
        tf.layers.Conv1D(2, 3, 2)(row), tf.layers.Conv2D(2, 2, name='a')(x),
        tf.layers.Conv2D(1, 2, name='a')(x), tf.layers.Conv3D(2, 2, padding='same')(box),
        tf.layers.conv3d(box, 1, 2, 2), tf.layers.SeparableConv1D(2, 2)(row),
        tf.layers.separable_conv1d(row, 2, 3, 2, 'same'), tf.layers.SeparableConv2D(2, 3)(x),
        tf.layers.Conv2DTranspose(1, 1, 2)(x), tf.layers.Conv3DTranspose(1, 2)(box),
        tf.layers.conv3d_transpose(box, 1, 3, (1, 2, 1), 'same'),
        tf.layers.BatchNormalization(center=False)(x, training=True),
        tf.layers.BatchNormalization([1, 2])(row),
    )""",
    "slim layers": """(
        tf.contrib.layers.fully_connected(row, 2), tf.contrib.layers.linear(row, 2),
        tf.contrib.layers.conv2d(x, 2, 3, 2), tf.contrib.layers.conv2d(x, 1, 2, rate=2),
        tf.contrib.layers.conv2d_transpose(x, 1, 3, 2, 'VALID', biases_initializer=None),
        tf.contrib.layers.separable_conv2d(x, 2, 3, 2), tf.contrib.layers.avg_pool2d(x, 3, 1),
        tf.contrib.layers.max_pool2d(x, 3, padding='SAME'), tf.contrib.layers.avg_pool3d(box, 2),
        tf.contrib.layers.max_pool3d(box, 2, 1), tf.contrib.layers.dropout(x, is_training=False),
        tf.contrib.layers.flatten(x), tf.contrib.layers.softmax(x),
        tf.contrib.layers.unit_norm(x, 2),
        tf.contrib.layers.repeat(row, 2, tf.contrib.layers.fully_connected, 2, scope='r'),
        tf.contrib.layers.stack(x, tf.contrib.layers.conv2d, [(2, 1), (1, 3)]),
    )""",
    "slim batch norm": """
        options = dict(decay=0.5, scale=True, updates_collections=None)
        return (
            tf.contrib.layers.batch_norm(x, is_training=False),
            tf.contrib.layers.batch_norm(row, **options),
            tf.contrib.layers.batch_norm(row[:, 0], **options),
            tf.contrib.layers.batch_norm(x, zero_debias_moving_mean=True, **options),
        )
    """,
    "argument scopes": """
        scaled = tf.contrib.framework.add_arg_scope(lambda y, gain=1, shift=0: y * gain + shift)
        with tf.contrib.framework.arg_scope([scaled], gain=2, shift=1) as outer:
            with tf.contrib.framework.arg_scope([scaled], gain=3):
                a, b = scaled(row), scaled(row, shift=5)
        with tf.contrib.framework.arg_scope(outer):
            c = scaled(row)
        return a, b, c, scaled(row)
    """,
    "collections": """
        a = tf.contrib.framework.model_variable('a', [4])
        b = tf.get_variable('b', [4], trainable=False)
        tf.get_variable('c', [4])
        tf.get_local_variable('d', [4], initializer=tf.constant_initializer(3))
        tf.contrib.framework.add_model_variable(b)
        tf.add_to_collection(tf.GraphKeys.MOVING_AVERAGE_VARIABLES, b)
        tf.add_to_collections(['mine', 'mine', 'yours'], a)
        tf.get_collection_ref('mine').append(b)
        lists = (
            tf.get_collection('mine'), tf.local_variables(), tf.trainable_variables(),
            tf.model_variables(), tf.moving_average_variables(),
            tf.contrib.framework.get_variables(suffix='c'),
            tf.contrib.framework.get_model_variables(),
        )
        return tuple(row[:, :1] * tf.stack(each) for each in lists)
    """,
    "regularizers": """
        choices = (
            tf.keras.regularizers.l1(), tf.keras.regularizers.l2(0.5),
            tf.keras.regularizers.l1_l2(), tf.contrib.layers.l1_regularizer(0.5),
            tf.contrib.layers.l2_regularizer(0.5), tf.contrib.layers.l1_l2_regularizer(0.5, 0.25),
        )
        for number, each in enumerate(choices):
            tf.get_variable('w%d' % number, [3], regularizer=each)
        return row[..., :1] * tf.stack(tf.get_collection(tf.GraphKeys.REGULARIZATION_LOSSES))
    """,
    "templates and scopes": """
        shared = tf.make_template('t', lambda y, n: tf.layers.dense(y, n), n=4)
        other = tf.make_template('t', lambda y: y * tf.get_variable('w', []))
        with tf.name_scope('outer'), tf.colocate_with(x):
            length = len(tf.contrib.framework.get_name_scope().split('/'))
        with tf.init_scope():
            gain = tf.get_variable('gain', [])
        with tf.variable_scope('inner'):
            with tf.variable_scope(tf.VariableScope(False, 'N/absolute')):
                gain *= tf.get_variable('gain', [])
        return other(shared(shared(row))) * gain + length + int(isinstance(x, tf.Tensor))
    """,
    "updates": """
        a, b, c, d, e, f = (tf.get_variable(name, [4], trainable=False) for name in 'abcdef')
        mean = tf.reduce_mean(row, [0, 1])
        return tuple(row * y for y in (
            tf.assign_sub(a, tf.stop_gradient(mean)), tf.scatter_update(b, [2, 0], [1.0, 2.0]),
            tf.scatter_add(c, [1, 1], [1.0, 2.0]), tf.scatter_sub(d, 3, 1.0),
            tf.stop_gradient(moving_averages.assign_moving_average(e, mean, 0.75, False)),
            tf.stop_gradient(moving_averages.assign_moving_average(f, mean, 0.75)),
        ))
    """,
    "smart_cond": """
        choose = lambda test: tf.contrib.framework.smart_cond(test, lambda: row, lambda: -row)
        return choose(True), choose(tf.constant(False)), choose(tf.reduce_max(x) > 0)
    """,
    "warps": """
        one, each = [0.9, 0.2, -0.3, -0.1, 1.1, 0.4, 0.01, 0.02], tf.stop_gradient(x[:, 0, :2])
        each = tf.reshape(each, [-1, 8]) * [0.2, 0.2, 1, 0.2, 0.2, 1, 0.01, 0.01] + one
        return (
            tf.contrib.image.transform(x, one, output_shape=[4, 6]),
            tf.contrib.image.transform(x, each, 'BILINEAR', [5, 3]),
        )
    """,
    "summaries": """
        notes = [tf.summary.tensor_summary('a', x), tf.summary.audio('b', row, 8000)]
        notes += [tf.summary.merge(notes), tf.summary.merge_all()]
        notes += [tf.contrib.summary.scalar('c', x[0, 0, 0, 0]), tf.contrib.summary.image('d', x)]
        with tf.control_dependencies([*notes, tf.contrib.summary.histogram('e', x)]):
            return row * 2
    """,
    # The logarithms of two moments of what each draws.
    "initializers": """
        choices = (
            tf.glorot_uniform_initializer(), tf.uniform_unit_scaling_initializer(2.0),
            tf.initializers.identity(3.0), tf.initializers.he_normal(),
            tf.initializers.he_uniform(), tf.initializers.lecun_normal(),
            tf.initializers.lecun_uniform(), tf.keras.initializers.get('glorot_normal'),
            tf.keras.initializers.RandomNormal(), tf.keras.initializers.TruncatedNormal(),
            tf.keras.initializers.RandomUniform(), tf.contrib.layers.xavier_initializer(),
            tf.contrib.layers.xavier_initializer(False),
            tf.contrib.layers.variance_scaling_initializer(),
            tf.contrib.layers.variance_scaling_initializer(1.0, 'FAN_OUT', True),
        )
        draws = tf.stack([each([400, 900]) for each in choices])
        sizes = tf.math.reduce_std(draws, [1, 2]), tf.reduce_mean(tf.abs(draws), [1, 2])
        return x[:, :1, :1, 0] * 0 + tf.log(tf.stack(sizes))
    """,
}
#: Cases that draw random numbers, with the difference that 360,000 draws leave room for.
TOLERANCES = {"initializers": 1e-3}
