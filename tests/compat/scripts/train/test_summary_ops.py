"""`tf.summary` and its files, against TensorFlow."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from program_support import assert_program_parity, real_tensorflow, run_program, stand_in

import torchtfutil
from torchtfutil.base import process_group


def values_in(tf, data):
    return list(tf.Summary.FromString(data).value)


def events_in(tf, folder):
    return [x for path in sorted(folder.iterdir()) for x in tf.train.summary_iterator(str(path))]


def test_tags_names_and_collections():
    def program(tf):
        x = tf.placeholder(tf.float32, [])
        made = [tf.summary.scalar(name, x) for name in ("loss", "loss", "/w:0 e", "a/b")]
        tf.identity(x, "taken")
        made.append(tf.summary.scalar("taken", 3))
        with tf.name_scope("tower"):
            made.append(tf.summary.scalar("loss", x * 2, family="my family"))
            made.append(tf.summary.histogram("loss", x))
            tf.summary.scalar("apart", x, collections=["test"])
        assert tf.summary.merge_all("empty") is None
        merged = [tf.summary.merge_all(**x) for x in ({}, {"scope": "tower"}, {"key": "test"})]
        with tf.Session() as session:
            results = session.run([*merged, tf.summary.merge([merged[2], made[0]])], {x: 1.5})
        found = [[(v.tag, v.simple_value) for v in values_in(tf, each)] for each in results]
        return found, [each.name for each in made + merged]

    assert_program_parity(program)


def test_histograms():
    random = np.random.default_rng(0)
    cases = [random.normal(size=300) * 10.0**power for power in (-13, 0, 19)]
    cases += [np.arange(-3, 4, dtype=np.int32), np.zeros([2, 2], np.float32), np.zeros(0)]

    def program(tf):
        with tf.Session() as session:
            results = session.run([tf.summary.histogram("h", each) for each in cases])
            with pytest.raises(tf.errors.InvalidArgumentError, match="Nan in summary histogram"):
                session.run(tf.summary.histogram("h", [1, np.nan]))
        found = [values_in(tf, each)[0].histo for each in results]
        exact = [repr([h.min, h.max, h.num, *h.bucket_limit, *h.bucket]) for h in found]
        return exact, [(h.sum, h.sum_squares) for h in found]

    assert_program_parity(program)


def test_images():
    random = np.random.default_rng(1)
    signed = random.normal(size=[4, 5, 6, 3]).astype(np.float32)
    signed[0, 1, 2, 1] = np.inf
    grey, rgba = np.abs(signed[1:, ..., :1]), random.integers(0, 256, [1, 3, 2, 4], np.uint8)

    def program(tf):
        made = [tf.summary.image("x", each) for each in (signed, grey, grey * 1e-8)]
        merged = tf.summary.merge([*made, tf.summary.image("one", rgba, max_outputs=1)])
        with tf.Session() as session:
            found = values_in(tf, session.run(merged))
        pixels = [np.array(Image.open(io.BytesIO(v.image.encoded_image_string))) for v in found]
        return pixels, [(v.tag, v.image.height, v.image.width, v.image.colorspace) for v in found]

    assert_program_parity(program)


def test_sounds_and_texts():
    sounds = np.random.default_rng(2).normal(size=[4, 50, 2]).astype(np.float32)
    sounds[0, :2, 0] = np.array([2.5, -2.5]) / 2**15

    def program(tf):
        tf.summary.audio("stereo", sounds, 8000)
        tf.summary.audio("mono", sounds[..., 0], tf.constant(44100.0), max_outputs=1)
        tf.summary.text("note", tf.constant([["a", "b"]]))
        with tf.Session() as session:
            return [str(each) for each in values_in(tf, session.run(tf.summary.merge_all()))]

    assert_program_parity(program)


def test_mistakes_are_refused_as_in_tensorflow():
    def program(tf):
        once = tf.summary.scalar("a", 1.0)
        wrong = [tf.summary.merge([once, once]), tf.summary.scalar("b", [1.0, 2.0])]
        wrong.append(tf.summary.image("c", tf.zeros([1, 3, 8, 8])))
        with tf.Session() as session:
            for each in wrong:
                with pytest.raises(tf.errors.InvalidArgumentError):
                    session.run(each)
        with pytest.raises(TypeError):
            tf.summary.scalar("d", tf.constant(True))

    assert_program_parity(program)


def test_tensorflow_reads_the_events(tmp_path):
    def program(tf):
        summary = tf.summary.scalar("a", tf.placeholder(tf.float32, [], "x"))
        with tf.Session() as session, tf.summary.FileWriter(tmp_path, session.graph) as writer:
            writer.add_summary(session.run(summary, {"x:0": 2}), np.int64(7))
            writer.add_run_metadata(tf.RunMetadata(), "first")
            with pytest.raises(TypeError, match="result of running"):
                writer.add_summary(summary)
        with pytest.warns(torchtfutil.NetworkWarning, match="closed"):
            writer.add_summary(tf.Summary())
        writer.reopen()
        writer.add_summary(tf.Summary(value=[tf.Summary.Value(tag="b", simple_value=3)]), 8)
        return events_in(tf, tmp_path)

    ours, events = run_program(program), events_in(real_tensorflow(), tmp_path)
    assert list(map(str, ours)) == list(map(str, events))
    kinds = "file_version graph_def summary tagged_run_metadata file_version summary"
    assert [each.WhichOneof("what") for each in events] == kinds.split()
    found = [(each.step, v.tag, v.simple_value) for each in events for v in each.summary.value]
    assert found == [(7, "a", 2), (8, "b", 3)]
    assert "x" in [x.name for x in real_tensorflow().GraphDef.FromString(events[1].graph_def).node]


def test_a_file_writer_takes_the_averages(tmp_path):
    tf = stand_in()
    torchtfutil.autosummary("loss", torch.tensor([1.0, 2.0]))
    torchtfutil.save_summaries(tf.summary.FileWriter(tmp_path), 5)
    found = [
        (x.step, v.tag, v.simple_value) for x in events_in(tf, tmp_path) for v in x.summary.value
    ]
    assert found == [(5, "loss", 1.5)]


def test_another_rank_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(process_group, "get_rank", lambda: 1)
    tf = stand_in()
    with tf.summary.FileWriter(tmp_path / "logs", tf.Graph()) as writer:
        writer.add_summary(tf.Summary(), 1)
    assert not list(tmp_path.iterdir())
