"""String ops, codecs, files and printing, against real TensorFlow."""

import gzip
import sys

import numpy as np
from program_support import assert_program_parity, outcome, run_in_tensorflow, run_program


def random_texts(pieces, shape):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(pieces, rng.integers(7))) for _ in range(np.prod(shape))]
    return np.array([each.encode() for each in texts], object).reshape(shape)


def assert_same_results(make, inputs, dtype="string", shape=None):
    def program(tf):
        x = tf.placeholder(dtype, shape)
        fetches = make(tf, x)
        with tf.Session() as session:
            return [outcome(session.run, y, {x: each}) for y in fetches for each in inputs]

    return assert_program_parity(program, 0)


def test_ops_on_random_text():
    def make(tf, x):
        rules = [("a*", "-"), ("(a|é)(.)", r"\2\\\1\0"), (r"\w$", ""), ("[$,]|^B", "&")]
        safe = [
            *(tf.string_join([x, "-", x], "/"), tf.reduce_join(x, separator="+")),
            *(tf.reduce_join(x, [0, 1]), tf.reduce_join(x, -1, True, ","), tf.strings.strip(x)),
            *(tf.strings.length(x), tf.strings.length(x, unit="UTF8_CHAR"), tf.substr(x, 0, 2)),
            tf.strings.substr(x + "éz", -2, 1, unit="UTF8_CHAR"),
            *(tf.strings.lower(x), tf.strings.upper(x), tf.strings.upper(x, "utf-8")),
            *(tf.regex_replace(x, *rule, flag) for rule in rules for flag in (True, False)),
            tf.strings.regex_full_match(x, r"\w*.?"),
            *(tf.string_split(x[0], s, flag) for s in (" ", ", ", "") for flag in (True, False)),
            *(tf.strings.split(x[0], sep, most) for sep in (None, "a") for most in (-1, 1)),
            *(
                tf.encode_base64(x),
                tf.encode_base64(x, True),
                tf.decode_base64(tf.encode_base64(x)),
            ),
        ]
        return [safe, tf.substr(x, 3, 1)]

    texts = random_texts(["a", "a", "B", "é", " ", ",", "\n", "$"], [3, 20])
    full, empty, *_ = assert_same_results(make, [texts, texts[:, :0]], shape=[3, None])
    assert isinstance(full, list) and isinstance(empty, list)  # one error would hide all results


def test_text_to_numbers():
    def make(tf, x):
        return [
            tf.string_to_number(x, kind) for kind in (tf.float32, tf.float64, tf.int32, tf.int64)
        ]

    assert_same_results(make, ["1", " -07 ", "1.5e3", ".1", "3000000000", "1_0", "", "-inf", "a"])
    assert_same_results(lambda tf, x: [tf.decode_base64(x)], ["YQ", "YQ==", "-_8", "+/8", "Y", ""])
    packed = gzip.compress(b"abc")
    assert_same_results(lambda tf, x: [tf.decode_compressed(x, "GZIP")], [[packed]])


def test_numbers_to_text():
    def make(tf, x):
        options = [{}, {"precision": 2, "width": 9}, {"scientific": True}, {"shortest": True}]
        whole = tf.as_string(tf.cast(x, tf.int64), width=5, fill="0")
        return [*(tf.as_string(x, **each) for each in options), whole, tf.as_string(x > 0)]

    assert_same_results(make, [[0, -1.25, 1e-7, 12345678]], "float32")


def test_decode_csv():
    def make(tf, x):
        return [
            tf.decode_csv(x, [[1], tf.constant([], tf.float32), ["none"]]),
            tf.decode_csv(x, [0.5, "?"], use_quote_delim=False, na_value="NA", select_cols=[0, 2]),
        ]

    lines = ["3,2.5,é", ",1,", '4,"5","a,""b"""', "NA,1,NA", "1,,a", "1,2", "1,2,3,4", "", '1,2,"']
    assert_same_results(make, [*lines, [lines[:3]]])


def test_sound():
    def make(tf, x):
        data = tf.audio.encode_wav(x, 8000)
        counts = [(-1, -1), (1, 3), (3, 12)]
        broken = tf.audio.decode_wav(tf.substr(data, 0, 50))
        return [data, *(tuple(tf.audio.decode_wav(data, *each)) for each in counts), broken.audio]

    sound = [*np.random.default_rng(0).normal(size=[8, 2]), [2.5 / 2**15, -0.5 / 2**15]]
    assert_same_results(make, [sound], "float32")


def test_files(tmp_path):
    def program(tf):
        folder = f"{tmp_path}/{tf.__name__}"
        name = tf.placeholder(tf.string, [])
        with tf.Session() as session:
            for each in ("b", "a"):
                session.run(tf.write_file(folder + "/new/" + name, name + "\0"), {name: each})
            found = tf.map_fn(tf.read_file, tf.matching_files(f"{folder}/new/*"))
            wrong = [tf.read_file(f"{folder}/c"), tf.write_file(f"{folder}/new", "")]
            return [outcome(session.run, each) for each in (found, *wrong)]

    assert_program_parity(program)


def test_printing(capfd):
    def program(tf):
        block = tf.constant(np.arange(56).reshape(2, 4, 7))
        values = [
            block,
            tf.constant([0.1234567, 2, 1e-9]),
            tf.constant("a'\n"),
            tf.constant([True]),
        ]
        values += [tf.constant([["é", "b"]]), tf.constant(1 / 3, tf.float64)]
        fetches = [tf.Print(1, values, "some ", 1, count) for count in (None, 7, 30, -1)]
        fetches += [tf.print("all", *values, {"b": values[3], "a": [1, values[5]]}, sep="|")]
        fetches += [tf.print(values[2], end="!"), tf.print(block, summarize=1)]
        fetches += [tf.print(values[1], summarize=-1, output_stream=sys.stderr)]
        with tf.Session() as session:
            capfd.readouterr()
            results = [session.run(each) for each in (*fetches, fetches[0])]
            return [*results, *capfd.readouterr().err.split("\n")]

    assert run_program(program) == run_in_tensorflow(program)
