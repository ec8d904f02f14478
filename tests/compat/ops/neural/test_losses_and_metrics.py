import numpy as np
import pytest
from program_support import assert_program_parity, run_program
from support import randn

WEIGHTS = np.float32([[2], [0], [0.5], [1]])
CLASSES = np.int32([2, 0, 1, 1])


def test_losses_with_their_weights_reductions_and_collections():
    def program(tf):
        x, weight = tf.placeholder(tf.float32, [None, 3]), tf.placeholder(tf.float32, [])
        z, kinds = tf.one_hot(CLASSES, 3), tf.losses.Reduction
        ys = [
            tf.losses.absolute_difference(z, x, WEIGHTS),
            tf.losses.mean_squared_error(z, x, weight, "mine"),
            tf.losses.mean_squared_error(z, x, 0.0),
            tf.losses.hinge_loss(z, x, WEIGHTS, reduction=kinds.MEAN),
            tf.losses.huber_loss(z, x, WEIGHTS, 0.7, reduction=kinds.SUM),
            tf.losses.log_loss(z, tf.sigmoid(x), WEIGHTS, reduction=kinds.SUM_OVER_BATCH_SIZE),
            tf.losses.cosine_distance(z, x, 1, WEIGHTS),
            tf.losses.sigmoid_cross_entropy(z, x, label_smoothing=0.2),
            tf.losses.softmax_cross_entropy(z, x, WEIGHTS[:, 0], 0.2),
            tf.losses.sparse_softmax_cross_entropy(CLASSES[:, None], x, WEIGHTS),
            tf.losses.compute_weighted_loss(x, WEIGHTS, None, None, kinds.NONE),
        ]
        tf.losses.add_loss(tf.reduce_max(x))
        tf.add_to_collection(tf.GraphKeys.REGULARIZATION_LOSSES, tf.reduce_min(x))
        totals = tf.losses.get_total_loss(), tf.losses.get_total_loss(False)
        results = [ys, totals, tf.losses.get_losses("mine"), [tf.gradients(y, x) for y in ys]]
        return tf.Session().run(results, {x: randn(4, 3), weight: 3})

    assert_program_parity(program)


def test_weights_do_not_broadcast_from_the_last_axis():
    with pytest.raises(ValueError, match="do not fit"):
        run_program(lambda tf: tf.losses.absolute_difference(randn(3, 3), randn(3, 3), randn(3)))


def test_metrics_add_up_batches_in_local_variables():
    def program(tf):
        x = tf.placeholder(tf.float32, [4, 3])
        guess, z = tf.argmax(x, 1), tf.one_hot(CLASSES, 3)
        pairs = [
            tf.metrics.mean(x),
            tf.metrics.mean(x, WEIGHTS[:, 0], ["values"], ["updates"]),
            tf.metrics.mean_tensor(x, WEIGHTS),
            tf.metrics.accuracy(CLASSES[:, None], guess, WEIGHTS),
            tf.metrics.mean_absolute_error(z, x),
            tf.metrics.mean_squared_error(z, x, name="mine"),
            tf.metrics.root_mean_squared_error(z, x),
            tf.metrics.precision(z, x > 0, WEIGHTS),
            tf.metrics.recall(z, x > 0),
            tf.metrics.true_positives(z, x > 0),
            tf.metrics.true_negatives(z, x > 0),
            tf.metrics.false_positives(z, x > 0),
            tf.metrics.false_negatives(z, x > 0, WEIGHTS),
            tf.metrics.mean_iou(tf.constant(CLASSES), guess, 4),
        ]
        values = [value for value, _ in pairs] + tf.get_collection("values")
        updates = [update for _, update in pairs] + tf.get_collection("updates")
        found = [[each.name for each in tf.local_variables()], len(tf.global_variables())]
        with tf.Session() as session:
            session.run(tf.local_variables_initializer())
            for seed in range(2):
                found += [session.run(values), session.run(updates, {x: randn(4, 3, seed=seed)})]
            return [*found, session.run(values)]

    assert_program_parity(program)
