"""The stand-in modules: their other names, version probes, and names that we lack."""

import gc
import importlib
import pickle
import sys

import numpy as np
import pytest
from program_support import real_tensorflow
from support import read_events

import torchtfutil
from torchtfutil.compat.scripts.absent_names import is_unknown_to_tensorflow
from torchtfutil.compat.scripts.program_names import PROGRAM_MEMBERS


@pytest.fixture
def tf():
    torchtfutil.compat.install()
    return importlib.import_module("tensorflow")


def test_probes_for_other_versions_fail_as_in_tensorflow(tf):
    for name in ("image_summary", "concat_v2", "pack", "mul", "random_normal_typo", "_private"):
        assert not hasattr(tf, name) and name not in dir(tf)
    assert not (hasattr(tf.train, "SummaryWriter") or hasattr(tf.nn, "deconv2d"))
    for line in ("import tensorflow.models.rnn", "from tensorflow.contrib import skflow"):
        with pytest.raises(ImportError):
            exec(line, {})
    for name in ("concat", "tpu", "raw_ops"):
        assert hasattr(tf, name) and name in dir(tf)
    assert tf.contrib.nccl.all_sum is tf.python.ops.nccl_ops.all_sum
    assert tf.__version__ == tf.VERSION == "1.15.5"


def test_no_name_is_declared_that_programs_could_not_see(tf):
    assert [name for name in PROGRAM_MEMBERS if is_unknown_to_tensorflow(name)] == []


def test_an_assignment_shows_through_every_alias(tf):
    import tensorflow.compat.v1 as v1
    import tensorflow_core
    from tensorflow.python.platform import flags

    v1.random_uniform, tensorflow_core.nn.dropout, tf.app.flags.note = 1, 2, 3
    from tensorflow.compat.v1.nn import dropout

    assert (tf.random_uniform, tf.compat.v1.compat.v1.random_uniform) == (1, 1)
    assert (dropout, tf.nn.dropout, tf.flags.note, flags.note) == (2, 2, 3, 3)
    assert tf.__spec__.name == "tensorflow"


def test_private_modules_have_the_public_functions(tf):
    from tensorflow.python.ops import array_ops

    names = {}
    exec("from tensorflow.python.ops.math_ops import *", names)
    assert (array_ops.concat, names["reduce_sum"]) == (tf.concat, tf.reduce_sum)


@pytest.mark.parametrize(
    ("module", "name", "public"),
    [
        ("python.client.session", "Session", ""),
        ("python.training.training", "Saver", ".train"),
        ("python.framework.errors_impl", "NotFoundError", ".errors"),
        ("contrib.layers.python.layers.layers", "batch_norm", ".contrib.layers"),
    ],
)
def test_inner_modules_can_be_imported_whole(module, name, public, tf):
    exec(f"from tensorflow.{module} import *", names := {})
    assert names[name] is getattr(importlib.import_module(f"tensorflow{public}"), name)


@pytest.fixture(scope="module")
def real():
    """Imported before `undo_installing` notes what to put back. It cannot be imported twice."""
    return real_tensorflow()


def test_tensorboard_parts_from_a_tensorflow_that_was_imported_earlier(real, monkeypatch):
    from tensorboard.compat import tf as chosen
    from torch.utils.tensorboard import SummaryWriter

    for name in ("__version__", "io"):  # as if it had chosen the real one
        monkeypatch.setitem(vars(chosen), name, getattr(real, name))
    torchtfutil.compat.install()
    assert importlib.import_module("tensorflow").__version__ == "1.15.5"
    with SummaryWriter("logs") as writer:
        writer.add_scalar("loss", 2)
    assert [each.value for each in read_events("logs").Scalars("loss")] == [2]


def test_importing_a_function_as_a_module_leaves_it_in_place(tf):
    relu = tf.nn.relu
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tensorflow.nn.relu")
    assert tf.nn.relu is relu


def test_what_we_lack_can_be_imported_and_held(tf, caplog):
    import tensorflow.contrib.tpu.python.tpu.tpu_function  # noqa: F401
    from tensorflow.contrib.tpu import CrossShardOptimizer

    class Unused(CrossShardOptimizer):
        def run(self, precision=tf.qint8):
            pass

    exec("from tensorflow.tpu import *", {})
    assert CrossShardOptimizer is tf.contrib.tpu.CrossShardOptimizer
    assert "tf.qint8" in repr(tf.qint8) and not caplog.records


@pytest.mark.parametrize(
    "use",
    [
        *("x()", "x.member()", "x == 1", "1 != x", "x in [1]", "{1: 2}.get(x)", "x or 1", "x[0]"),
        *("f'{x}'", "1 + x", "np.asarray(x)", "isinstance(1, x)", "x.setting = 1", "with x: pass"),
        *("pickle.dumps(x)", "tf.zeros([1], x)", "tf.constant(1.0) * x", "tf.identity([x])"),
    ],
)
def test_any_use_of_what_we_lack_is_an_error(use, tf):
    with pytest.raises(torchtfutil.Error, match=r"uses tf\.qint8.*--check"):
        exec(use, {"x": tf.qint8, "tf": tf, "np": np, "pickle": pickle})


def test_an_error_that_the_program_swallows_is_logged(tf, caplog):
    caplog.set_level("WARNING", "tensorflow")  # a real TensorFlow shares that logger
    line = sys._getframe().f_lineno + 2
    try:
        tf.tpu.rewrite()
    except Exception:
        gc.collect(0)
    assert f"line {line}: The program uses tf.tpu.rewrite" in caplog.text
