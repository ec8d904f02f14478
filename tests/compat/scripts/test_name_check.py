"""`torchtfutil run --check`."""

import sys
import textwrap
from pathlib import Path

import pytest

from torchtfutil.cli.main import main


@pytest.fixture
def check(capsys):
    """The findings for `main.py`, and whether they failed it. `__` in a name is a slash."""

    def call(**files):
        for name, text in files.items():
            path = Path("work", name.replace("__", "/").replace("init", "__init__") + ".py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text).lstrip("\n") + "\nopen('ran', 'w')\n")
        finders = list(sys.meta_path)
        with pytest.raises(SystemExit) as stop:
            main(["run", "--check", "work/main.py"])
        assert not Path("ran").exists() and sys.meta_path == finders
        lines = capsys.readouterr().out.splitlines()
        return [each for each in lines if ", line " in each], stop.value.code or None

    return call


def test_it_follows_modules_and_aliases(check):
    found, failure = check(
        main="""
            import tensorflow.compat.v1 as v1, parts.layers
            from common import *
            v1.tpu.rewrite(v1.nn.relu)
            remote.CrossShardOptimizer(layers.conv2d)
            def late():
                from parts import late as module
                return parts.layers.hidden.qint8, tf.Session.absent
            call(func="named.loss")
            """,
        common="""
            import tensorflow as tf
            contrib = tf.contrib
            layers = contrib.layers
            from tensorflow.contrib import tpu as remote
            """,
        parts__init="",
        parts__layers="import tensorflow as hidden\nfrom .inner import f",
        parts__inner="from tensorflow.tpu import *\ndef f(x=shard): return len(x)",
        parts__late="import dnnlib\ndnnlib.util.absent(dnnlib.submit_config.run_dir)",
        named="import tensorflow\ndef loss(): tensorflow.quint8",
        unused="import tensorflow\ntensorflow.qint16",
    )
    assert found == [
        "main.py, line 3: tf.tpu.rewrite",
        "main.py, line 4: tf.contrib.tpu.CrossShardOptimizer",
        "main.py, line 7: tf.Session.absent",
        "main.py, line 7: tf.qint8",
        "named.py, line 2: tf.quint8",
        "parts/inner.py, line 2: tf.tpu.shard",
        "parts/late.py, line 2: dnnlib.util.absent",
    ]
    assert "uses 7 names" in failure


def test_probes_shadows_and_idle_imports_pass(check):
    text = """
        import tensorflow as tf
        from tensorflow.contrib.tpu import CrossShardOptimizer
        try:
            writer = tf.train.SummaryWriter
            import tensorflow.models.rnn as rnn
        except:
            writer = tf.summary.scalar
        if "concat_v2" in dir(tf):
            def concat(x): return tf.concat_v2(x)
        stack = tf.pack if hasattr(tf, "pack") else tf.stack
        tf.own = tf.contrib._warning = None
        def f(tf): return tf.qint8, rnn.rnn, writer.anything
        print(tf.own, tf.__version__, tf.flags.FLAGS.rate, tf.float32.max)
        """
    note = "(only imported, which does no harm)"
    assert check(main=text) == (
        [f"main.py, line 2: tf.contrib.tpu.CrossShardOptimizer {note}"],
        None,
    )


def test_a_probe_excuses_only_what_tensorflow_lacks(check):
    text = "import tensorflow as tf\ntry: tf.tpu.rewrite()\nexcept: pass\ntf.pack([])"
    assert check(main=text)[0] == [
        "main.py, line 2: tf.tpu.rewrite",
        "main.py, line 4: tf.pack (TensorFlow 1.15 lacks it too)",
    ]


def test_of_a_copy_of_dnnlib_only_the_additions_in_use_count(check):
    found, _ = check(
        main="import dnnlib.tflib as tflib\ntflib.init_tf()\ntflib.added()",
        dnnlib__init="",
        dnnlib__tflib__init="from .tfutil import *",
        dnnlib__tflib__tfutil="""
            import tensorflow as tf
            def init_tf(): tf.qint8
            def idle(): tf.qint16
            def added(): init_tf(), helper()
            def helper(): tf.quint8
            """,
    )
    assert found == ["dnnlib/tflib/tfutil.py, line 5: tf.quint8"]


def test_circles_end_and_bad_syntax_is_placed(check):
    circle = {"main": "from a import *\nx.y", "a": "from b import *\nfrom b import x"}
    assert check(**circle, b="from a import *\nfrom a import x") == ([], None)
    assert "b.py, line 2: " in check(b="\nimport os\nprint 'old'")[1]
