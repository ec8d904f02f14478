"""`tf.train.Saver` and the functions for checkpoints, against TensorFlow."""

import os
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from program_support import assert_program_parity, run_in_tensorflow, run_program

import torchtfutil
from torchtfutil.base import process_group
from torchtfutil.compat.scripts.train import skipped_saves

VALUES = {
    "net/w": np.arange(6, dtype=np.float32).reshape(2, 3),
    "net/half": np.float16([0.5]),
    "fine": np.float64(1 / 3),
    "step": np.int64(2**40 + 1),
    "flags": np.array([True, False]),
}


@pytest.fixture
def parity(tmp_path, monkeypatch):
    """Each side runs in an empty folder of its own."""

    def in_new_folder(program, tf):
        folder = tmp_path / str(len(os.listdir(tmp_path)))
        folder.mkdir()
        monkeypatch.chdir(folder)
        return program(tf)

    return lambda program: assert_program_parity(lambda tf: in_new_folder(program, tf))


def declared(tf, start=lambda x: x):
    return {name: tf.get_variable(name, initializer=start(x)) for name, x in VALUES.items()}


def started(tf):
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    return session


def save_values(tf, path="run/model"):
    with tf.Graph().as_default():
        declared(tf)
        return tf.train.Saver().save(started(tf), path)


@pytest.mark.parametrize(
    ("writer", "reader"), [(run_program, run_in_tensorflow), (run_in_tensorflow, run_program)]
)
def test_each_restores_the_others_variables(tmp_path, writer, reader):
    def restore(tf):
        variables, session = declared(tf, np.zeros_like), tf.Session()
        tf.train.Saver().restore(session, tf.train.latest_checkpoint(str(tmp_path)))
        return session.run(variables)

    writer(lambda tf: save_values(tf, str(tmp_path / "model")))
    for name, value in reader(restore).items():
        np.testing.assert_array_equal(value, VALUES[name], strict=True)


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("run/model.ckpt", {"max_to_keep": 2}),
        ("{}/run/model.npz", {"max_to_keep": None}),
        ("{}/run/model", {"max_to_keep": 3, "save_relative_paths": True, "pad_step_number": True}),
        ("run/", {"max_to_keep": 1, "keep_checkpoint_every_n_hours": 1e-12}),
    ],
)
def test_which_files_are_kept_and_listed(parity, path, options):
    def program(tf):
        step, here, seen = tf.Variable(7), os.getcwd(), []
        saver, session = tf.train.Saver(**options), started(tf)
        for number in (1, np.int64(2), 1, step, 9):
            prefix = saver.save(session, path.format(here), number, write_meta_graph=number == 1)
            state = tf.train.get_checkpoint_state("run")
            seen += [prefix, saver.last_checkpoints, sorted(os.listdir("run"))]
            seen += [Path("run/checkpoint").read_text(), tf.train.latest_checkpoint("run")]
            seen.append(list(state.all_model_checkpoint_paths))
        return repr(seen).replace(here, "")

    parity(program)


def test_names_shapes_and_errors(parity):
    def program(tf):
        path, session, errors = save_values(tf), tf.Session(), tf.errors
        flat, whole = tf.Variable(tf.zeros([6])), tf.Variable(tf.zeros([2, 3], tf.int32))
        with pytest.raises(errors.FailedPreconditionError):
            tf.train.Saver().save(session, "run/early")
        for var_list, where, kind in [
            ([flat], path, errors.NotFoundError),
            ({"net/w": flat}, path, errors.InvalidArgumentError),
            ({"net/w": whole}, path, errors.InvalidArgumentError),
            ([flat], "run/absent", ValueError),
            ([flat], None, ValueError),
        ]:
            with pytest.raises(kind):
                tf.train.Saver(var_list).restore(session, where)
        for var_list in ([], {"a": flat, "b": flat}):
            with pytest.raises(ValueError):
                tf.train.Saver(var_list)
        before = session.run(tf.report_uninitialized_variables())
        saver = tf.train.Saver({"net/w": flat}, reshape=True, filename=path)
        session.run(saver.saver_def.restore_op_name)
        after = session.run(tf.report_uninitialized_variables())
        return before, after, session.run(flat), tf.train.latest_checkpoint(".")

    parity(program)


def test_the_meta_file_knows_the_stored_names(parity):
    def program(tf):
        with tf.Graph().as_default():
            w = tf.Variable([1.0, 2.0])
            tf.summary.histogram("w", tf.identity(w * 3, "out"))
            path = tf.train.Saver({"other": w}).save(started(tf), "run/model")
        saver, session = tf.train.import_meta_graph(f"{path}.meta"), tf.Session()
        saver.restore(session, path)
        return session.run("out:0"), tf.train.list_variables(saver.save(session, "run/again"))

    parity(program)


def test_readers(parity):
    def program(tf):
        reader = tf.train.NewCheckpointReader(save_values(tf))
        for fail in (lambda: reader.get_tensor("w"), lambda: tf.train.NewCheckpointReader("no")):
            with pytest.raises(tf.errors.NotFoundError):
                fail()
        return (
            [reader.get_tensor(name) for name in VALUES],
            sorted((name, x.name) for name, x in reader.get_variable_to_dtype_map().items()),
            [reader.has_tensor("step"), tf.train.checkpoint_exists("run/other")],
            sorted(reader.debug_string().splitlines()),
            tf.train.list_variables("run"),
            tf.train.load_variable("run", "net/w:0"),
            list(tf.train.checkpoints_iterator("run", timeout=0)),
        )

    parity(program)


def test_a_damaged_file_changes_no_variable(tmp_path):
    def program(tf):
        path = save_values(tf, tmp_path / "model")
        data = Path(f"{path}.data-00000-of-00001")
        data.write_bytes(data.read_bytes()[:-1] + b"?")
        variables, session = declared(tf, np.zeros_like), started(tf)
        with pytest.raises(tf.errors.DataLossError, match="checksum"):
            tf.train.Saver().restore(session, path)
        return session.run(variables)

    assert not any(each.any() for each in run_program(program).values())


def test_starting_from_a_checkpoint(parity):
    def program(tf):
        save_values(tf)
        names = ["copy/w", "single", "old/net/w", "cold"]
        variables = [tf.get_variable(name, initializer=tf.ones([2, 3])) for name in names]
        tf.train.init_from_checkpoint("run", {"net/": "copy/", "net/w": "single", "/": "old/"})
        for wrong in ({"absent": "cold"}, {"fine": "cold"}, {"net": "copy/"}):
            with pytest.raises(ValueError):
                tf.train.init_from_checkpoint("run", wrong)
        return started(tf).run(variables)

    parity(program)


def test_slims_ways_to_restore(tmp_path):
    def program(tf):
        path, slim = save_values(tf, tmp_path / "model"), tf.contrib.slim
        variables, _ = declared(tf, np.zeros_like), tf.Variable(1.0, name="net/new")
        session, chosen = started(tf), slim.get_variables_to_restore(["net"], ["net/h"])
        with pytest.warns(torchtfutil.NetworkWarning, match="lacks net/new"):
            slim.assign_from_checkpoint_fn(path, chosen, ignore_missing_vars=True)(session)
        session.run(*slim.assign_from_checkpoint(path, [variables["step"]]))
        return session.run(variables)

    for name, value in run_program(program).items():
        np.testing.assert_array_equal(value, VALUES[name] * (name in ("net/w", "step")))


def test_another_rank_waits_for_the_file_of_rank_0(tmp_path, monkeypatch):
    """An older checkpoint has the same name. A thread plays rank 0, and is late."""
    here, is_waiting = threading.current_thread(), threading.Event()

    def program(tf):
        w, path = tf.Variable(1.0), str(tmp_path / "model")
        saver, session, first = tf.train.Saver(), started(tf), started(tf)
        saver.save(session, path)
        w.load(2, session), w.load(2, first)
        monkeypatch.setattr(process_group, "get_rank", lambda: threading.current_thread() is here)
        monkeypatch.setattr(skipped_saves.time, "sleep", lambda _: is_waiting.set())
        before = {each: each.read_bytes() for each in tmp_path.iterdir()}
        assert saver.save(session, path) == path
        assert before == {each: each.read_bytes() for each in tmp_path.iterdir()}
        late = threading.Thread(target=lambda: is_waiting.wait(60) and saver.save(first, path))
        late.start()
        w.load(3, session)
        saver.restore(session, path)
        late.join()
        monkeypatch.setattr(skipped_saves, "_PATIENCE", 0)
        saver.save(session, path, 5)
        with pytest.warns(torchtfutil.NetworkWarning, match="rank 0"):
            assert tf.train.latest_checkpoint(tmp_path) == path
        return session.run(w)

    assert run_program(program) == 2


def test_a_remote_path_is_not_taken_for_a_local_folder(tmp_path):
    def program(tf):
        tf.Variable(1.0)
        saver, session = tf.train.Saver(), started(tf)
        for use in (
            tf.summary.FileWriter,
            tf.train.latest_checkpoint,
            partial(saver.save, session),
        ):
            with pytest.raises(tf.errors.UnimplementedError, match="not a local file"):
                use("gs://bucket/run")

    run_program(program)
    assert not list(tmp_path.iterdir())
