import numpy as np
from program_support import assert_program_parity


def test_ops_take_tensors_of_any_rank():
    def program(tf):
        x, labels = tf.placeholder(tf.float32), tf.placeholder(tf.float32)
        w = tf.Variable(np.arange(6, dtype=np.float32).reshape(3, 2) / 9)
        logits = tf.matmul(tf.reshape(x, [-1, tf.shape(x)[-1]]), w)
        loss = tf.reduce_mean(tf.square(labels - tf.nn.softmax(logits)))
        fetches = [loss, tf.gradients(loss, [w, x]), tf.shape(x)]
        fetches += [tf.reduce_mean(x), tf.reduce_max(x, tf.constant(-1)), tf.argmax(x, -1), x[0]]
        fetches += [tf.transpose(x), tf.concat([x, x], 0), tf.stack([x, x]), tf.split(x, 3, -1)]
        fetches += [tf.rank(x), tf.size(x), tf.expand_dims(x, 1), tf.nn.moments(x, [0])]
        with tf.Session() as session:
            session.run(w.initializer)
            values = np.random.default_rng(0).random((4, 3))
            feeds = ({x: values.reshape(s), labels: values[:, :2]} for s in ([4, 3], [2, 2, 3]))
            return [session.run(fetches, each) for each in feeds], tf.reduce_sum(x).shape.as_list()

    assert_program_parity(program)
