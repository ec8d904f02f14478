"""Examples, record files and Python functions, against real TensorFlow."""

import pickle

import numpy as np
import pytest
from program_support import assert_program_parity, outcome, real_tensorflow, run_program, stand_in

from torchtfutil.compat.ir.supervisor import Unsupported

KINDS = {"bytes_list": "string", "float_list": "float32", "int64_list": "int64"}


def random_values(rng, field, count):
    if field == "bytes_list":
        return [rng.bytes(rng.integers(4)) for _ in range(count)]
    return (rng.normal(size=count) * 2**40).astype(KINDS[field]).tolist()


def random_feature(rng, field):
    """Mostly of the expected kind and size."""
    field = rng.choice(list(KINDS)) if rng.random() < 0.05 else field
    count = rng.choice([2, 2, 2, 2, 0, 3, 4, 70])
    return {} if rng.random() < 0.1 else {field: {"value": random_values(rng, field, count)}}


def random_example(tf, rng, field):
    features = {} if rng.random() < 0.2 else {"x": tf.train.Feature(**random_feature(rng, field))}
    return tf.train.Example(features={"feature": features})


@pytest.mark.parametrize("field", KINDS)
def test_random_examples(field):
    def program(tf):
        rng, dtype = np.random.default_rng(0), tf.as_dtype(KINDS[field])
        one, many = tf.placeholder(tf.string), tf.placeholder(tf.string, [None])
        default = random_values(rng, field, 2)
        features = [
            tf.FixedLenFeature([2], dtype),
            tf.FixedLenFeature([1, 2], dtype, default),
            tf.FixedLenSequenceFeature([2], dtype, True),
            tf.io.FixedLenSequenceFeature([], dtype, True, default[0]),
            tf.VarLenFeature(dtype),
        ]
        fetches = [tf.parse_single_example(one, {"x": each})["x"] for each in features]
        fetches += [tf.parse_example(many, {"x": each})["x"] for each in features]
        fetches += [tf.sparse.to_dense(fetches[4]), tf.sparse.to_dense(fetches[9], default[1])]
        results = [x.get_shape().as_list() for x in fetches[:10]]
        with tf.Session() as session:
            for size in [1, 2, 3] * 4:
                examples = [random_example(tf, rng, field) for _ in range(size)]
                data = [each.SerializeToString() for each in examples]
                results += [outcome(session.run, x, {one: data[0], many: data}) for x in fetches]
            results += [session.run(fetches[5:10], {many: []})]
            return results, outcome(session.run, fetches[0], {one: b"no example"})

    assert_program_parity(program, 0)


def test_random_sequence_examples():
    def program(tf):
        rng, x = np.random.default_rng(1), tf.placeholder(tf.string, [])
        context = {"x": tf.FixedLenFeature([2], tf.int64, [7, 8]), "y": tf.VarLenFeature(tf.string)}
        kinds = [tf.FixedLenSequenceFeature([2], tf.float32, flag) for flag in (False, True)]
        kinds += [tf.VarLenFeature(tf.float32)]
        fetches = [tf.parse_single_sequence_example(x, context, {"s": each}) for each in kinds]
        results = []
        with tf.Session() as session:
            for length in [None, 0, 1, 2, 3] * 4:
                steps = [random_feature(rng, "float_list") for _ in range(length or 0)]
                lists = {} if length is None else {"s": tf.train.FeatureList(feature=steps)}
                example = tf.train.SequenceExample(feature_lists={"feature_list": lists})
                if length:
                    example.context.feature["x"].int64_list.value.extend([length, -1])
                results += [
                    outcome(session.run, y, {x: example.SerializeToString()}) for y in fetches
                ]
        return results

    assert_program_parity(program, 0)


def test_examples_are_protocol_buffers():
    def program(tf):
        feature = tf.train.Feature(float_list=tf.train.FloatList(value=np.arange(2.0)))
        example = tf.train.Example(features=tf.train.Features(feature={"a": feature}))
        assert pickle.loads(pickle.dumps(example)) == example
        return str(example), example.SerializeToString().hex(), example.DESCRIPTOR.full_name

    assert_program_parity(program)


def test_sparse_tensors_in_datasets():
    def program(tf, batches_first=True):
        maps = (
            {"feature": {"x": tf.train.Feature(int64_list={"value": range(n)})}} for n in (1, 3)
        )
        records = [tf.train.Example(features=each).SerializeToString() for each in maps]
        data, wanted = tf.data.Dataset.from_tensor_slices(records), {"x": tf.VarLenFeature("int64")}
        if batches_first:
            data = data.batch(2).map(lambda x: tf.parse_example(x, wanted))
        else:
            data = data.map(lambda x: tf.parse_single_example(x, wanted)).batch(2)
        x = tf.data.make_one_shot_iterator(data).get_next()["x"]
        with tf.Session() as session:
            return session.run([x, tf.sparse.to_dense(x)])

    assert_program_parity(program)
    with pytest.raises(Unsupported, match="batch of sparse"):
        run_program(lambda tf: program(tf, batches_first=False))


@pytest.mark.parametrize("compression", ["", "ZLIB", "GZIP"])
def test_record_files_go_both_ways(tmp_path, compression):
    path, rng = str(tmp_path / "records"), np.random.default_rng(0)
    records = [b"", bytes(300_000), *(rng.bytes(n) for n in (1, 100_000, 7))]
    ours, theirs = stand_in(), real_tensorflow()
    for writing, reading in ((ours, theirs), (theirs, ours)):
        with writing.io.TFRecordWriter(path, writing.io.TFRecordOptions(compression)) as writer:
            for each in records:
                writer.write(each)
        assert list(reading.python_io.tf_record_iterator(path, compression)) == records
    whole = (tmp_path / "records").read_bytes()
    for damaged in (whole[:-40], whole[:-40] + b"?" + whole[-39:]):
        (tmp_path / "records").write_bytes(damaged)
        with pytest.raises(ours.errors.DataLossError, match="records"):
            list(ours.io.tf_record_iterator(path, compression))
    with pytest.raises(ours.errors.NotFoundError):
        next(ours.io.tf_record_iterator(path + "?"))


def test_decode_raw():
    def program(tf):
        x, rng = tf.placeholder(tf.string), np.random.default_rng(0)
        kinds = [tf.uint8, tf.int16, tf.uint16, tf.int64, tf.float16, tf.float32, tf.float64]
        fetches = [tf.decode_raw(x, kind, order) for kind in kinds for order in (True, False)]
        data = [rng.integers(1, 100, 16, np.uint8).tobytes() for _ in range(2)]
        with tf.Session() as session:
            given = (data[0], [data], b"", b"abc", [b"ab", b"abcd"])
            return [outcome(session.run, y, {x: each}) for y in fetches for each in given]

    assert_program_parity(program, 0)


def test_py_func():
    def raising(kind):
        def function():
            raise kind("no")

        return function

    def program(tf):
        seen, buffer = [], np.zeros(2, np.float32)

        def echo(*values):
            seen.append([type(each).__name__ for each in values])
            return values

        inputs = [tf.constant(1.5), tf.constant([[1]]), tf.constant("a\0"), ["b", "c"], True]
        fetches = [tf.py_func(echo, inputs, [tf.float32, tf.int32, tf.string, tf.string, tf.bool])]
        fetches += [tf.py_func(lambda: None, [], []), tf.numpy_function(lambda: "é", [], tf.string)]
        fetches += [tf.py_func(lambda: buffer, [], tf.float32, stateful=False) * 2]
        fetches += [tf.py_func(lambda: 1.0, [], each) for each in (tf.float32, tf.float64)]
        fetches += [tf.py_func(lambda: [1, 2], [], tf.int64)]
        kinds = [ValueError, TypeError, StopIteration, MemoryError, NotImplementedError, KeyError]
        fetches += [tf.py_func(raising(kind), [], tf.int32) for kind in kinds]
        with tf.Session() as session:
            return [outcome(session.run, each) for each in fetches], seen, fetches[2].shape.ndims

    assert_program_parity(program)
