"""Flags, logs, files, settings and the small helpers of programs."""

import functools
import gzip
import itertools
import logging
import os
import re
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from absl import flags as absl_flags
from program_support import assert_program_parity, outcome, real_tensorflow, run_program, stand_in

import torchtfutil


def test_flags_parse_themselves_at_the_first_read(monkeypatch):
    flags, names = stand_in().app.flags, ("rate", "sizes")
    monkeypatch.setitem(vars(absl_flags.FLAGS), "__flags_parsed", False)
    monkeypatch.setattr(sys, "argv", ["train.py", "--rate=0.5"])
    flags.DEFINE_float(flag_name="rate", default_value=1, docstring="The rate.")
    flags.DEFINE_list("sizes", "1,2", "The sizes.")
    try:
        assert (flags.FLAGS.rate, absl_flags.FLAGS.sizes) == (0.5, ["1", "2"])
        flags.FLAGS.rate = 2
        assert flags.FLAGS.__flags["rate"].value == flags.FLAGS["rate"].value == 2
    finally:
        for name in names:
            delattr(flags.FLAGS, name)


def test_app_run_under_the_command(command, monkeypatch):
    for name, value in {"handlers": [], "level": logging.root.level}.items():
        monkeypatch.setattr(logging.root, name, value)  # absl takes over logging
    monkeypatch.setattr("faulthandler.enable", lambda: None)
    Path("train.py").write_text(
        "import tensorflow as tf\n"
        "tf.flags.DEFINE_boolean('train', True, 'Whether to.')\n"
        "def main(argv):\n"
        "    print(tf.flags.FLAGS.train, argv, tf.flags.FLAGS.find_module_defining_flag('train'))\n"
        "    del tf.flags.FLAGS.train\n"
        "tf.app.run()"
    )
    output = command("run", "train.py", "--notrain", "--other", "x")
    assert output == "False ['train.py', '--other', 'x'] train.py\n"


def test_logging(capsys, monkeypatch):
    log = stand_in().logging
    monkeypatch.setattr(logging.root, "handlers", [])
    before = logging.getLogger("tensorflow").level
    log.set_verbosity(log.INFO)
    try:
        log.debug("hidden")
        for step in range(4):
            log.log_every_n(log.INFO, "every %d", 3, step)
            log.log_first_n(log.WARN, "first %d", 1, step)
    finally:
        log.set_verbosity(before)
    lines = [line for line in capsys.readouterr().err.splitlines() if ":tensorflow:" in line]
    expected = ["INFO:tensorflow:every 0", "WARNING:tensorflow:first 0", "INFO:tensorflow:every 3"]
    assert list(dict.fromkeys(lines)) == expected


def test_files_and_their_errors(tmp_path, monkeypatch):
    def program(tf):
        monkeypatch.chdir(tmp_path)
        os.mkdir(name := str(len(os.listdir())))
        os.chdir(name)
        old, new = tf.gfile, tf.io.gfile
        old.MakeDirs("a/b"), new.makedirs("a/b"), old.MkDir("a")
        with old.Open("a/.x", "w") as file:
            file.write("é\r\n"), file.write(b"two")
        with old.FastGFile("a/.x", "ab") as file:
            file.write("\n")
        old.Copy(oldpath="a/.x", newpath="a/y")
        text, data = new.GFile("a/y"), old.GFile("a/y", "rb")
        steps = [
            *(text.readline, text.tell, text.readlines, text.size, lambda: data.read(3)),
            lambda: (data.seek(-2, 2), list(data))[1],
            lambda: text.write("x"),
            lambda: old.Open("a/z", "w").read(),
            lambda: old.Open("absent").read(),
            lambda: old.Open("a").read(),
            lambda: old.Open("a/y", "x"),
            lambda: old.Copy("a/.x", "a/y"),
            lambda: new.rename("a/.x", "a/y"),
            lambda: new.rename("a/y", "a/b/z"),
            lambda: [sorted(old.Glob(each)) for each in ("a/*", ["a/*/?", "a/.x"], "absent/*")],
            lambda: [(top, sorted(b), sorted(c)) for top, b, c in old.Walk("a", in_order=False)],
            lambda: (new.stat("a/.x").length, old.Stat("a").is_directory, new.isdir("a/.x")),
            lambda: sorted(old.ListDirectory("a")),
            lambda: old.ListDirectory("absent"),
            lambda: old.MkDir("absent/inner"),
            lambda: new.remove("absent"),
            lambda: old.Exists("unknown://bucket/x"),
            lambda: (old.DeleteRecursively("a"), new.exists(Path("a")))[1],
        ]
        return [repr(outcome(step)) for step in steps]

    assert_program_parity(program)


def test_settings_are_nested_and_checked():
    def program(tf):
        config = tf.ConfigProto(gpu_options=tf.GPUOptions(allow_growth=True))
        config.graph_options.optimizer_options.global_jit_level = tf.OptimizerOptions.ON_1
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.device_count["GPU"] = 0
        with tf.Session(config=config) as session:
            options = tf.RunOptions(report_tensor_allocations_upon_oom=True)
            session.run(tf.tables_initializer())
            value = session.run(tf.constant(2) + 1, options=options)
        return value, str(config), outcome(setattr, config.gpu_options, "allow_grwth", True)

    assert_program_parity(program)
    cpu = stand_in().python.client.device_lib.list_local_devices()[0]
    assert (cpu.name, cpu.device_type) == ("/device:CPU:0", "CPU")


def test_device_specs():
    def program(tf):
        texts = ["", "/gpu:1", "CPU", "/job:a/replica:0/task:2/device:TPU:3", "/device:GPU:*", "/x"]
        parsed = [outcome(lambda x: tf.DeviceSpec.from_string(x).to_string(), x) for x in texts]
        spec = tf.DeviceSpec(device_type="gpu", device_index=0)
        spec.merge_from(tf.DeviceSpec(device_index=1))
        with tf.device(tf.train.replica_device_setter(0)), tf.device(spec):
            return parsed, tf.constant(1).device, spec.device_index

    assert_program_parity(program)


def test_nests():
    real_tensorflow()
    from tensorflow.python.util import nest

    pair = namedtuple("pair", "a b")
    trees = [1, "ab", [1, 2], (1, 2), [1, [2, 3]], pair(1, (2, 3)), {"b": 1, "a": [2]}]
    trees += [{"a": 1, "b": 2}, {"a": 1, "c": 2}, [1], []]
    ours = stand_in().python.util.nest
    for a, b in itertools.product(trees, repeat=2):
        got, expected = (
            [
                module.is_nested(a),
                outcome(module.assert_same_structure, a, b),
                outcome(module.map_structure_up_to, a, lambda x, y: [x, y], b, b),
            ]
            for module in (ours, nest)
        )
        assert re.sub(r"\w+Error", "", str(got)) == re.sub(r"\w+Error", "", str(expected)), (a, b)
    ours.assert_same_structure([1, 2], (1, 2), check_types=False)


def test_hyperparameters_keep_their_types():
    make = functools.partial(
        stand_in().contrib.training.HParams, rate=0.1, steps=2, on=False, name="a", sizes=(1, 2)
    )
    parsed = make().parse("rate=1, steps=3,on=true,sizes=[4, 5 6],name=b.c")
    expected = {"rate": 1.0, "steps": 3, "on": True, "name": "b.c", "sizes": [4, 5, 6]}
    assert repr(parsed.values()) == repr(expected)
    assert make().parse_json(parsed.to_json()).values() == expected
    assert repr(make().override_from_dict({"rate": 2}).rate) == "2.0"
    assert (parsed.get("steps"), parsed.get("absent", 7), "on" in parsed) == (3, 7, True)
    for text in ("steps=1.5", "absent=1", "steps=1,steps=2", "sizes=1", "steps=[1]", "on=2x", "=1"):
        assert outcome(make().parse, text) == "ValueError", text
    for name, value in {"steps": 1.0, "on": 1, "rate": True, "name": 3, "sizes": ["a"]}.items():
        assert outcome(make().set_hparam, name, value) == "ValueError", name
    assert outcome(make().add_hparam, "rate", 1) == outcome(lambda: make(parse=1)) == "ValueError"


def test_mnist_is_fetched_once_and_batched_by_epochs(tmp_path):
    (source := tmp_path / "source").mkdir()
    labels = np.arange(7, dtype=np.uint8)
    for part in ("train", "t10k"):
        for kind, x in (("labels", labels), ("images", labels.repeat(6).reshape(7, 2, 3))):
            header = np.array([0x800 + x.ndim, *x.shape], ">u4").tobytes()
            packed = gzip.compress(header + x.tobytes())
            (source / f"{part}-{kind}-idx{x.ndim}-ubyte.gz").write_bytes(packed)
    read = functools.partial(
        stand_in().examples.tutorials.mnist.input_data.read_data_sets,
        "data",
        validation_size=2,
        source_url=f"{source.as_uri()}/",
    )
    sets = read(dtype="uint8", reshape=False)
    assert (sets.validation.labels.tolist(), sets.test.images.shape) == ([0, 1], (7, 2, 3, 1))
    source.rename("gone")
    train = read(one_hot=True, seed=3).train
    images, hot = map(np.concatenate, zip(*(train.next_batch(3) for _ in range(3)), strict=True))
    draws = np.random.RandomState(3)
    first = labels[2:][draws.permutation(5)]
    expected = [*first, *first[draws.permutation(5)][:4]]
    assert (hot.argmax(1).tolist(), train.epochs_completed) == (expected, 1)
    np.testing.assert_allclose(images, np.outer(expected, np.ones(6)) / 255, 1e-6)
    Path("data/t10k-labels-idx1-ubyte.gz").write_text("<html>")
    with pytest.raises(torchtfutil.Error, match=r"t10k-labels.* is damaged"):
        read()


def test_slim_counts_variables(capsys):
    def program(tf):
        variables = [tf.get_variable("w", [2, 3]), tf.Variable(0, dtype=tf.int64, name="n")]
        return tf.contrib.slim.model_analyzer.analyze_vars(variables, print_info=True)

    assert run_program(program) == (7, 32)
    assert "w:0 (float32 2x3) [6, bytes: 24]\n" in capsys.readouterr().out
