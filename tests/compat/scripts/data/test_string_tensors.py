"""String tensors in the ops that move elements, against real TensorFlow."""

import numpy as np
import pytest
from program_support import assert_program_parity, run_program

from torchtfutil.base.errors import Error
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.trace import convert

WORDS = [[b"a", b"", b"c\0"], ["dé".encode(), b"\xff\0e", b"a"]]


def moves(tf, x):
    def doubled(count, text):
        return count + 1, text + text

    array = tf.TensorArray(tf.string, 2).write(0, x[1]).write(1, x[0])
    return [
        *(tf.identity(x), tf.reshape(x, [-1]), tf.transpose(x), tf.squeeze(x[:1], 0)),
        *(x[1, 0], x[:, ::-1], x[None, ..., 1:], tf.slice(x, [0, 1], [2, 1])),
        *(tf.stack([x, x[::-1]], 1), tf.unstack(x, axis=1), tf.concat([x, [["p", "q", "r"]]], 0)),
        *(tf.gather(x, [2, 0, 2], axis=1), tf.gather_nd(x, [[1, 1]]), tf.tile(x, [2, 1])),
        *(tf.gather(x, [[1], [2]], batch_dims=1), tf.split(x, 3, 1), tf.expand_dims(x, 1)),
        *(tf.where(tf.equal(x, "a"), x + "!", x), tf.boolean_mask(x, tf.not_equal(x, ""))),
        *(tf.pad(x, [[1, 0], [0, 1]]), tf.pad(x, [[0, 0], [1, 1]], constant_values="-")),
        *(tf.shape(x), tf.size(x), tf.zeros_like(x), tf.fill([2], x[0, 0]), tf.roll(x, 1, 1)),
        *(tf.stop_gradient(x), array.stack(), tf.map_fn(lambda row: "<" + row[::-1], x)),
        tf.map_fn(lambda row: row, x[:0]),
        tf.cond(tf.equal(x[0, 0], "a"), lambda: x[0], lambda: x[1]),
        tf.while_loop(lambda count, text: count < 2, doubled, [0, x[1, 0]])[1],
    ]


@pytest.mark.parametrize("is_fed", [False, True])
def test_strings_move_like_numbers(is_fed):
    def program(tf):
        x = tf.placeholder(tf.string, [None, 3]) if is_fed else tf.constant(WORDS)
        fetches = moves(tf, x)
        with tf.Session() as session:
            results = session.run(fetches, {x: WORDS} if is_fed else {})
            again = session.run(fetches, {x: np.array([["u", "v", "w"], ["x", "y", "z"]])})
            shuffled = session.run(tf.random_shuffle(x[0]), {x: WORDS})
        assert type(results[4]) is bytes
        return results, again, sorted(shuffled)

    assert_program_parity(program)


def test_constants_and_types():
    def program(tf):
        values = ["é", np.array([b"a"]), np.array([["b"]], object), [b"ends in\0"]]
        constants = [*map(tf.constant, values), tf.constant([], tf.string)]
        constants += [tf.constant("a", shape=[2]), tf.convert_to_tensor(["a", constants[0]])]
        types = [tf.as_dtype(each).name for each in ("string", np.bytes_, object, 7)]
        with tf.Session() as session:
            return session.run(constants), types, tf.get_static_value(constants[1])

    assert_program_parity(program)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda tf, x: x * x,
        lambda tf, x: -x,
        lambda tf, x: x + 1,
        lambda tf, x: tf.cast(x, tf.int64),
        lambda tf, x: tf.reduce_sum(x),
        lambda tf, x: tf.constant(["a", 1]),
        lambda tf, x: tf.Variable(x),
        lambda tf, x: tf.Session().run(tf.unique(x)),
        lambda tf, x: tf.Session().run(x, {x: [1]}),
    ],
)
def test_strings_are_no_numbers(misuse):
    with pytest.raises((TypeError, ValueError, Error), match=r"string|bytes or text"):
        run_program(lambda tf: misuse(tf, tf.constant(["a"])))


def test_stored_source_has_no_strings():
    with supervisor.supervised("A network", trusted=False):
        for attempt in (lambda: convert("a"), lambda: dtypes.as_dtype("string")):
            with pytest.raises(TypeError):
                attempt()
