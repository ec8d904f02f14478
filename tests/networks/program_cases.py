"""Programs for what only TensorFlow 1.15 has. scripts/tf1/make_program_fixtures.py records them.

Each takes `tf`, and returns a dict of arrays and text.
"""

import zlib

import numpy as np

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def noise(*shape, seed=0):
    return np.float32(np.random.RandomState(seed).standard_normal(shape))


def names(tensors):
    return " ".join(each.name for each in tensors)


def started(tf):
    """A session in which each variable has a value that follows from its name."""
    session = tf.Session()
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
    for variable in tf.global_variables():
        value = 0.5 * noise(*variable.shape.as_list(), seed=zlib.crc32(variable.name.encode()))
        variable.load(abs(value) + 0.5 if "variance" in variable.name else value, session)
    return session


def outcome(tf, results, *feeds, updates=(), inputs=()):
    """Names and shapes; results and gradients for each feed; and the variables at the end."""
    ys, trained = tf.nest.flatten(results), tf.trainable_variables()
    loss = tf.add_n([tf.reduce_sum(tf.sin(y)) for y in ys if y.dtype == tf.float32])
    gradients = [g for g in tf.gradients(loss, [*inputs, *trained]) if g is not None]
    found = {
        "variables": names(tf.global_variables()),
        "trained": names(trained),
        "shapes": str([y.shape.as_list() for y in ys]),
    }
    with started(tf) as session:
        for turn, feed in enumerate(feeds or [{}]):
            for index, value in enumerate(session.run(ys + gradients, feed)):
                found[f"{'result' if index < len(ys) else 'gradient'} {turn}/{index}"] = value
            for update in updates:  # one by one, since TensorFlow gives them no order
                session.run(update, feed)
        state = [each for each in tf.global_variables() if each not in trained]
        found.update(zip(names(state).split(), session.run(state)))
    return found


def refusal(function):
    try:
        function()
    except ValueError as error:
        return "exists" if "already exists" in str(error) else "missing"
    return "accepted"


@case
def shared_layers(tf):
    x, training = tf.placeholder(tf.float32, [None, 4, 4, 2]), tf.placeholder(tf.bool, [])
    l2 = tf.contrib.layers.l2_regularizer(0.1)

    def critic(x, reuse):
        with tf.variable_scope("D", reuse=reuse):
            x = tf.layers.conv2d(x, 3, 2, use_bias=False, kernel_regularizer=l2)
            x = tf.tanh(tf.layers.batch_normalization(x, momentum=0.5, training=training))
            x = tf.layers.conv2d_transpose(x, 2, 2, name="up", activity_regularizer=l2)
            x = tf.layers.dense(tf.layers.flatten(x), 3, tf.tanh, bias_regularizer=l2)
            x = tf.layers.batch_normalization(x, momentum=0.5, training=training)
            return tf.layers.dense(tf.layers.dropout(x, 0.5, training=False), 1)

    ys = [critic(x, None), critic(x * 2, True), critic(-x, tf.AUTO_REUSE)]
    ys += [tf.layers.dense(ys[0], 2, name="head", reuse=tf.AUTO_REUSE) for _ in range(2)]
    ys += [
        tf.layers.dense(ys[0], 2),
        tf.layers.dense(ys[1], 2),
        tf.layers.dense(ys[2], 2, reuse=True),
    ]
    with tf.variable_scope("E"):
        norm = tf.layers.BatchNormalization(momentum=0.5)
        dense = tf.layers.Dense(2, kernel_constraint=tf.abs)
        ys += [dense(norm(ys[3], training=True))]
    ys += [dense.apply(norm(ys[6], training=training))]
    ys += [tf.losses.get_regularization_loss(), tf.losses.get_regularization_loss("D/dense")]
    updates, image = tf.get_collection(tf.GraphKeys.UPDATE_OPS), noise(5, 4, 4, 2)
    counts = [len(tf.get_collection(tf.GraphKeys.UPDATE_OPS, each)) for each in ("D", "D/", "E")]
    feeds = ({x: image, training: each} for each in (True, False))
    return {
        **outcome(tf, ys, *feeds, updates=updates),
        "updates": str([*counts, len(norm.updates)]),
        "weights": names(norm.non_trainable_weights + dense.trainable_weights),
        "constraints": str([each.constraint is not None for each in dense.weights]),
        "again": refusal(lambda: critic(x, None)),
        "absent": refusal(lambda: tf.layers.dense(x, 2, name="other", reuse=True)),
    }


@case
def slim_layers(tf):
    slim, x = tf.contrib.slim, tf.placeholder(tf.float32, [None, 4, 4, 2])
    training = tf.placeholder_with_default(True, [])
    norm = {"decay": 0.5, "is_training": training, "scale": True}
    options = {"weights_regularizer": slim.l2_regularizer(0.1), "activation_fn": tf.tanh}

    def net(x, reuse):
        with tf.variable_scope("G", reuse=reuse):
            x = slim.conv2d(x, 3, 2, normalizer_fn=slim.batch_norm, normalizer_params=norm)
            x = slim.max_pool2d(slim.repeat(x, 2, slim.layers.conv2d, 2, 1), 2, scope="pool")
            x = tf.contrib.slim.conv3d_transpose(tf.contrib.slim.conv3d(x[:, None], 2, 1), 2, 1)
            x = tf.contrib.slim.convolution(tf.contrib.slim.conv1d(x[:, 0, 0], 2, 1), 3, 1)
            x = slim.fully_connected(slim.flatten(tf.contrib.slim.bias_add(x)), 4)
            return x * tf.contrib.slim.variable("gain", [4]) + slim.model_variable("shift", [4])

    with slim.arg_scope([slim.conv2d, slim.fully_connected], **options):
        with slim.arg_scope([slim.conv2d, slim.max_pool2d], outputs_collections="ends"):
            ys = [net(x, None)]
        ys += [net(x * 2, True), tf.contrib.slim.one_hot_encoding([2, 0], 3)]
    both = tf.contrib.slim.sum_regularizer([slim.l1_regularizer(0.1), slim.l2_regularizer(0.2)])
    tf.contrib.slim.apply_regularization(both, tf.contrib.slim.get_variables_by_name("biases"))
    tf.contrib.slim.utils.collect_named_outputs("ends", "last", ys[0])
    ys += tf.losses.get_regularization_losses()
    feeds = ({x: noise(5, 4, 4, 2), training: each} for each in (True, False))
    lists = [
        tf.contrib.slim.get_variables_to_restore(["G"], ["G/Conv", "G/Repeat"]),
        tf.contrib.slim.get_variables_by_suffix("gamma"),
        tf.contrib.slim.get_trainable_variables("G/Conv/") + tf.contrib.slim.get_local_variables(),
        [tf.contrib.slim.get_unique_variable("G/gain"), slim.get_model_variables()[-1]],
    ]
    return {
        **outcome(tf, ys, *feeds, updates=tf.get_collection(tf.GraphKeys.UPDATE_OPS)),
        "ends": " ".join(tf.contrib.slim.utils.convert_collection_to_dict("ends")),
        "lists": "; ".join(map(names, lists)),
        "keys": tf.contrib.slim.utils.get_variable_collections({"a": "b"}, "a"),
    }


@case
def updates_in_place(tf):
    x, training = tf.placeholder(tf.float32, [None, 2, 2, 3]), tf.placeholder(tf.bool)
    options = {"decay": 0.5, "updates_collections": None, "is_training": training}
    ys = [
        tf.contrib.layers.batch_norm(x, scale=True, **options),
        tf.contrib.layers.batch_norm(x[:, 0, 0], **options),
        tf.contrib.layers.batch_norm(x[:, 0], **options),
    ]
    return outcome(tf, ys, *({x: noise(4, 2, 2, 3), training: t} for t in (True, False, True)))


@case
def templates_and_getters(tf):
    def block(x):
        return tf.layers.dense(tf.layers.dense(x, 2), 2) * tf.get_variable("gain", [])

    def doubling(getter, name, *args, **kwargs):
        variable = getter(name, *args, **kwargs)
        return variable * 2 if name.endswith(("kernel", "weights")) else variable

    x = tf.constant(noise(3, 2))
    first, second = tf.make_template("t", block), tf.make_template("t", block, True)
    with tf.variable_scope("outer", custom_getter=doubling) as scope:
        ys = [first(x), second(x), tf.contrib.layers.fully_connected(x, 2, tf.tanh)]
        with tf.variable_scope("inner", custom_getter=doubling):
            ys += [block(x)]
    ys += [first(-x), second(-x)]
    lists = first.trainable_variables, second.variables, scope.trainable_variables()
    return {**outcome(tf, ys), "lists": "; ".join(map(names, lists))}


@case
def cells(tf):
    x, lengths = tf.placeholder(tf.float32, [None, 4, 2]), tf.placeholder(tf.int64, [None])
    stack = [
        tf.nn.rnn_cell.DropoutWrapper(tf.nn.rnn_cell.BasicLSTMCell(3), output_keep_prob=1.0),
        tf.nn.rnn_cell.ResidualWrapper(tf.nn.rnn_cell.GRUCell(3)),
        tf.nn.rnn_cell.DeviceWrapper(tf.nn.rnn_cell.BasicRNNCell(2, tf.sin), "/cpu:0"),
    ]
    joined = [tf.contrib.rnn.BasicLSTMCell(2, state_is_tuple=False), tf.contrib.rnn.GRUCell(2)]
    chosen = [
        tf.nn.rnn_cell.MultiRNNCell(stack),
        tf.nn.rnn_cell.MultiRNNCell(joined, state_is_tuple=False),
        tf.nn.rnn_cell.LSTMCell(3, True, 0.4, num_proj=2, proj_clip=0.1, forget_bias=0.5),
        tf.contrib.rnn.OutputProjectionWrapper(tf.contrib.rnn.LayerNormBasicLSTMCell(4), 2),
    ]
    ys = [
        tf.nn.dynamic_rnn(
            cell, x, lengths if index % 2 == 0 else None, None, tf.float32, scope=name
        )
        for index, (cell, name) in enumerate(zip(chosen, (None, "b", "c", "d")))
    ]
    state = tf.nn.rnn_cell.LSTMStateTuple(ys[2][1].c, x[:, 0])
    ys += [chosen[2](x[:, 1], state), tf.nn.rnn_cell.GRUCell(2)(x[:, 0], x[:, 1], scope="e")]
    ys += [tf.nn.rnn_cell.GRUCell(2)(x[:, 0], x[:, 1]) for _ in range(2)]
    again = lambda: tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(3), x, dtype=tf.float32, scope="c")  # noqa: E731
    return {
        **outcome(tf, ys, {x: noise(3, 4, 2), lengths: [3, 0, 2]}, inputs=[x]),
        "sizes": str([(cell.state_size, cell.output_size) for cell in chosen]),
        "weights": names(chosen[2].weights + chosen[3].weights),
        "again": refusal(again),
    }


@case
def directions(tf):
    x, lengths = tf.placeholder(tf.float32, [3, None, 2]), [2, 3]
    cell, steps, ys = tf.nn.rnn_cell.BasicRNNCell, tf.unstack(x), []
    for given, reuse in ((lengths, None), (None, True)):
        with tf.variable_scope("net", reuse=reuse):
            options = {"sequence_length": given, "dtype": tf.float32}
            ys += tf.nn.bidirectional_dynamic_rnn(cell(2), cell(3), x, time_major=True, **options)
            ys += tf.nn.static_bidirectional_rnn(cell(2), cell(1), steps, scope="s", **options)
            ys += tf.nn.static_rnn(tf.nn.rnn_cell.LSTMCell(2), steps, **options)
    found = outcome(tf, ys, {x: noise(3, 2, 2)}, inputs=[x])
    del found["shapes"]  # TensorFlow learns the batch size from the lengths
    return found


@case
def own_cells(tf):
    class Gain(tf.layers.Layer):
        def build(self, shape):
            penalty = tf.contrib.layers.l1_regularizer(0.5)
            self.gain = self.add_weight("gain", shape[-1:], regularizer=penalty)

        def call(self, x):
            return x * self.gain

    class CountingCell(tf.nn.rnn_cell.RNNCell):
        output_size = {"y": tf.TensorShape([2, 2])}  # noqa: RUF012
        state_size = {"time": tf.TensorShape([]), "h": tf.TensorShape([2, 2])}  # noqa: RUF012

        def zero_state(self, batch_size, dtype):
            return {**super().zero_state(batch_size, dtype), "time": tf.zeros([], tf.int32)}

        def call(self, x, state):
            h = tf.tanh(
                tf.layers.dense(state["h"], 2) + Gain()(x["a"]) * tf.to_float(state["time"])
            )
            return {"y": h}, {"time": state["time"] + 1, "h": h}

    class OldCell(tf.contrib.rnn.RNNCell):
        state_size = output_size = 2

        def __init__(self):
            pass

        def __call__(self, x, state, scope=None):
            with tf.variable_scope(scope or "Old"):
                return (tf.tanh(x + state * tf.get_variable("w", [2])),) * 2

    class Built(tf.contrib.rnn.LayerRNNCell):
        state_size = output_size = 2

        def build(self, shape):
            self.w = self.add_variable("w", [shape[1]])

        def call(self, x, state):
            return x * self.w, state + x

    x, gain = tf.placeholder(tf.float32, [2, 3, 2, 2]), Gain(name="mine")
    ys = [tf.nn.dynamic_rnn(CountingCell(), {"a": x}, [2, 1], dtype=tf.float32), gain(gain(x))]
    ys += [tf.nn.static_rnn(c, tf.unstack(x[0]), dtype=tf.float32) for c in (OldCell(), Built())]
    ys += tf.losses.get_regularization_losses("mine")
    return outcome(tf, ys, {x: noise(2, 3, 2, 2)}, inputs=[x])


@case
def warps(tf):
    x, angles = tf.placeholder(tf.float32, [None, 5, 6, 2]), [0.3, -1.1]
    turn = tf.contrib.image.angles_to_projective_transforms(angles, 5.0, 6.0)
    move = tf.contrib.image.translations_to_projective_transforms([0.3, 1.2])
    both = tf.contrib.image.compose_transforms(turn, tf.tile(move, [2, 1]))
    matrices = tf.contrib.image.flat_transforms_to_matrices(both) * [1.1, 0.8, 1]
    rows = tf.contrib.image.matrices_to_flat_transforms(matrices * 2)
    y = tf.contrib.image.transform(x, rows, "BILINEAR", [4, 7])
    ys = [
        tf.reshape(
            tf.gradients(tf.sin(y), x)[0], [2, 5, 6, 2]
        ),  # so that it is differentiated again
        tf.contrib.image.rotate(x, angles, "BILINEAR"),
        tf.contrib.image.rotate(tf.cast(tf.abs(x[0]) * 50, tf.uint8), 0.7),
        tf.contrib.image.translate(x[0, :, :, 0], [1, -2]),
    ]
    found = outcome(tf, ys, {x: noise(2, 5, 6, 2)}, inputs=[x])
    del found["shapes"]  # TensorFlow knows fewer of the sizes
    return found
