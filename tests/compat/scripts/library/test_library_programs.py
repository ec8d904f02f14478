"""Programs on dnnlib and tfutil: networks in their graphs, forks' additions and snapshots."""

import importlib
import pickle
import pickletools
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, randn

import torchtfutil

MODELS = """
import tensorflow as tf
import settings
try:
    from dnnlib import tflib
except ImportError:
    pass

SHIFT = 0.0
print("imported")

def dense(x, **kwargs):
    x.set_shape([None, 3])
    with tf.variable_scope("Dense"):
        hidden = tf.matmul(x, tf.get_variable("weight", [3, 2]))
    count = tf.get_variable("count", [], initializer=tf.zeros_initializer(), trainable=False)
    return tf.identity(hidden * settings.GAIN + SHIFT + count, name="out")

def outer(x, components=None, **kwargs):
    if "inner" not in components:
        components.inner = tflib.Network("Inner", func_name=dense)
    return components.inner.get_output_for(x)

def unlabelled(x, labels, joins=False, **kwargs):
    x.set_shape([None, 3]), labels.set_shape([None, 0])
    return tf.concat([x, labels], 1) if joins else x * 2
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))
    importlib.invalidate_caches()


@pytest.fixture
def tf(tmp_path):
    write({"models.py": MODELS, "settings.py": "GAIN = 1.0"})
    sys.path.insert(0, str(tmp_path))
    torchtfutil.compat.install(source_path=tmp_path)
    return importlib.import_module("tensorflow")


@pytest.fixture
def tflib(tf):
    return importlib.import_module("dnnlib.tflib")


@pytest.fixture
def net(tflib):
    tflib.init_tf()
    return tflib.Network("N", func_name="models.dense")


def test_a_program_may_use_the_names_of_a_torch_module(net, tf):
    expected, flag = net.run(x := randn(2, 3)), tf.placeholder(tf.bool)
    net.training, net.forward = flag, net.get_output_for(x)
    assert net.training is flag
    assert_close(net.run(x), expected)


def test_a_network_is_a_part_of_the_graph(net, tf, tflib):
    x, value, weight = tf.placeholder(tf.float32), randn(4, 3), net.vars["Dense/weight"]
    y = net.get_output_for(x)
    (slope,) = tf.gradients(tf.reduce_sum(y), list(net.trainables.values()))
    for seed in (1, 2):
        tflib.set_vars({weight: (matrix := randn(3, 2, seed=seed))})
        assert_close(tflib.run(y, {x: value}), value @ matrix)
    assert_close(slope.eval({x: value}), value.T @ np.ones((4, 2), np.float32))
    feeds, layers = {net.input_templates[0]: value}, {k: y for k, y, _ in net.list_layers()}
    for each in (net.output_templates[0], layers["Dense"]):
        assert_close(tflib.run(each, feeds), value @ matrix)
    with pytest.raises(KeyError, match="Dense/weight"):
        net.find_var("Dense/weights")


def test_a_moving_average_reads_the_values_from_before_its_run(net, tf, tflib):
    average, beta = net.clone("average"), tf.placeholder(tf.float32, [])
    update, start = average.setup_as_moving_average_of(net, beta), net.get_var("Dense/weight")
    tflib.set_vars({net.vars["Dense/weight"]: start + 4, net.vars["count"]: 7})
    tflib.run([tf.assign_add(net.vars["Dense/weight"], start * 0 + 100), update], {beta: 0.75})
    assert_close(average.get_var("Dense/weight"), start + 1)
    assert average.get_var("count") == 7
    del average.trainables["Dense/weight"]  # as programs freeze a layer
    average.copy_trainables_from(net)
    assert_close(average.get_var("Dense/weight"), start + 1)
    tflib.run(average.setup_as_moving_average_of(net))
    assert_close(average.get_var("Dense/weight"), start + 104)


def test_a_transform_of_run_is_tensorflow_code(net, tf):
    def spread(y, copies):
        return tf.reshape(tf.tile(y, [1, copies]), [tf.shape(y)[0], -1, y.shape.as_list()[1]])

    got = net.run(x := randn(4, 3), output_transform={"func": spread, "copies": 3})
    assert_close(got, np.stack([x @ net.get_var("Dense/weight")] * 3, 1))


def test_a_hooked_network_cannot_join_the_graph(net):
    net.module.Dense.register_forward_hook(lambda module, inputs, output: -output)
    with pytest.raises(torchtfutil.Error, match="has hooks, which cannot run"):
        net.get_output_for(randn(2, 3))


def test_run_takes_any_labels_that_are_never_read(tflib):
    x, labels = randn(2, 3), np.ones(1)
    assert_close(tflib.Network("N", "models.unlabelled").run(x, labels), x * 2)
    with pytest.raises(torchtfutil.Error, match="labels"):
        tflib.Network("N", "models.unlabelled", joins=True).run(x, labels)


def test_a_build_function_sees_the_programs_globals(tflib, capsys):
    models, settings = map(importlib.import_module, ("models", "settings"))
    models.SHIFT, settings.GAIN, x = 1.0, 3.0, randn(1, 3)
    net = tflib.Network("N", func_name=models.outer)
    product = x @ net.get_var("Inner/Dense/weight")
    assert_close(net.get_output_for(x).eval(), product * 3 + 1)
    models.SHIFT = 5.0
    assert_close(net.get_output_for(x).eval(), product * 3 + 5)
    assert capsys.readouterr().out == "imported\n"
    # As in the original, a snapshot has its module's text, which imports the live settings.
    assert_close(pickle.loads(pickle.dumps(net)).run(x), product * 3)


def test_a_function_is_registered_once_and_stays_wrapped(tflib):
    text = """
        import functools
        import tensorflow as tf

        KNOWN = []

        def registered(function):
            KNOWN.append(function)
            return function

        def doubled(function):
            return functools.wraps(function)(lambda x: function(x) * 2)

        @doubled
        def shift(x):
            return x + 1

        @registered
        def build(x, **kwargs):
            x.set_shape([None, 1])
            return tf.identity(shift(x))
    """
    write({"registry.py": text})
    module = importlib.import_module("registry")
    assert tflib.Network("N", func_name=module.build).run([[1.0]]).tolist() == [[4]]
    assert [module.build] == module.KNOWN


def test_variables_get_their_values_once(tf, tflib):
    tflib.init_tf({"rnd.np_random_seed": 5})
    state = np.random.get_state()[1].tolist(), np.random.get_state()[2]
    tflib.create_session({"rnd.np_random_seed": 6})
    assert (np.random.get_state()[1].tolist(), np.random.get_state()[2]) == state
    kept, fresh = tf.Variable(1.0), tf.Variable(2.0)
    large = tflib.create_var_with_large_initial_value(np.arange(3), name="labels")
    with pytest.raises(torchtfutil.Error, match="labels"):
        tflib.set_vars({fresh: 9, large: [1]})
    tflib.set_vars({kept: 5})
    tflib.init_uninitialized_vars()
    assert [each.eval().tolist() for each in (kept, fresh, large)] == [5, 2, [0, 1, 2]]


def test_autosummaries_are_averaged_and_written_with_the_graphs_own(net, tf, tflib):
    from dnnlib.tflib.autosummary import autosummary, save_summaries

    x, writer = tf.placeholder(tf.float32, [None]), tf.summary.FileWriter("logs")
    passed = autosummary("fed", x, passthru=x * 2, condition=x[0] > 0)
    tf.summary.scalar("count", net.vars["count"] + 3)
    net.setup_weight_histograms()
    for value in ([1, 2], [-5], [np.inf], [6]):
        assert passed.eval({x: value}).tolist() == [each * 2 for each in value]
    assert (autosummary("now", 4), autosummary("now", 8.0)) == (4, 8)
    save_summaries(writer, 1)
    autosummary("now", 1)
    save_summaries(writer, 2)
    _, *events = tf.train.summary_iterator(next(Path("logs").iterdir()))
    got = [{each.tag: each.simple_value for each in event.summary.value} for event in events]
    always = {"count": 3, "N_weight/Dense": 0}
    assert got == [{"fed": 3, "now": 6, **always}, {"now": 1, **always}]


def test_a_runs_settings_can_be_read_back_and_a_file_stops_it(tflib):
    job = """
        import dnnlib, pathlib, settings
        def work(submit_config, rate):
            context = dnnlib.RunContext(submit_config, settings)
            for _ in range(2):
                context.update()
                print("stops:", context.should_stop())
                pathlib.Path(dnnlib.make_run_dir_path("abort.txt")).touch()
        """
    write({"job.py": job})
    import dnnlib

    folder = Path(dnnlib.submit_run(dnnlib.SubmitConfig(), "job.work", rate=2).run_dir)
    assert (folder / "log.txt").read_text().endswith("stops: False\nstops: True\n")
    assert (folder / "config.txt").read_text() == "{'GAIN': 1.0}\n"
    assert pickle.loads((folder / "submit_config.pkl").read_bytes()).run_func_kwargs == {"rate": 2}


FORK = {
    "dnnlib/__init__.py": "raise SystemExit",
    "dnnlib/util.py": """
        import absent_package, math
        raise SystemExit
        _UNITS = {}
        _UNITS["turn"] = 2 * math.pi
        def format_time(seconds): raise SystemExit
        def describe(unit): return format_time(_UNITS[unit])
        """,
    "dnnlib/tflib/__init__.py": "from . import extra\nfrom .tfutil import *\nfrom .stars import *",
    "dnnlib/tflib/stars.py": "STARS = 5",
    "dnnlib/tflib/extra.py": "from . import tfutil\ndef nine(): return tfutil.squared(3.0)",
    "dnnlib/tflib/tfutil.py": """
        import tensorflow as tf
        def run(x): raise SystemExit
        def lerp(a, b, t, clip=False): return b if clip and t > 1 else a + (b - a) * t
        def exp2(x): return 1 + 2**x
        def squared(x): return run(tf.square(x))
        """,
    "dnnlib/tflib/network.py": """
        from . import tfutil
        from .. import util
        class Network:
            def __init__(self, name=None, func_name=None, frozen="-", seed=None, **kwargs):
                self.frozen = frozen
                raise SystemExit(seed)
            def _init_fields(self):
                self.frozen = "-"
            def _init_graph(self):
                raise SystemExit
                self.trainables = {k: v for k, v in self.vars.items() if self.frozen not in k}
            def __getstate__(self):
                state = dict()
                state["version"] = 3
            def run(self, *arrays):
                if len(arrays) > self.num_inputs:
                    arrays = arrays[: self.num_inputs]
                raise SystemExit
            @property
            def size(self): return len(self.vars)
            def freeze(self): return tfutil.run(self.vars["count"])
            def twin(self):
                net = object.__new__(Network)
                net._init_fields()
                net.name, net.static_kwargs = "twin", util.EasyDict(self.static_kwargs)
                net._build_func = self._build_func
                net._init_graph()
                net.copy_vars_from(self)
                return net
        """,
}


def test_a_forks_additions_come_from_its_files(tf):
    write(FORK)
    import dnnlib.tflib.extra
    from dnnlib import tflib
    from dnnlib.util import describe

    net = tflib.Network("N", "models.dense", "Dense")
    assert list(net.trainables) == ["count"] and tflib.lerp(0, 4, 2, clip=True) == 4
    assert tflib.exp2(3) == 9
    assert (describe("turn"), dnnlib.tflib.extra.nine(), tflib.STARS) == ("6s", 9, 5)
    np.testing.assert_array_equal(net.run(x := randn(2, 3), None), net.run(x))
    twin = net.twin()
    assert (net.size, net.freeze(), twin.name) == (2, 0, "twin")
    np.testing.assert_array_equal(twin.get_var("Dense/weight"), net.get_var("Dense/weight"))
    with pytest.raises(torchtfutil.Error, match=r"dnnlib\.util\.nothing"):
        dnnlib.util.nothing()
    with pytest.raises(torchtfutil.Error, match="parameter seed"):
        tflib.Network("N", "models.dense", seed=1)


OLDEST = {"tfutil.py": "class Network:\n def __getstate__(self): return {'version': 2}"}


@pytest.mark.parametrize(
    ("files", "library", "version"),
    [(FORK, "dnnlib.tflib.network", 3), (OLDEST, "tfutil", 2), ({}, "dnnlib.tflib.network", 4)],
)
def test_a_snapshot_has_the_form_of_the_programs_library(net, files, library, version):
    write(files)
    with open("snapshot", "wb") as file:
        pickle.dump((net, np.ones(2), net), file, protocol=pickle.HIGHEST_PROTOCOL)
    codes = [(code.name, x) for code, x, _ in pickletools.genops(Path("snapshot").read_bytes())]
    assert codes[0] == ("PROTO", 4) and "STACK_GLOBAL" not in dict(codes)
    assert {x for name, x in codes if name == "GLOBAL"} == {
        *(f"{library} Network", "numpy.core.multiarray _reconstruct", "numpy ndarray"),
        *("numpy dtype", "numpy.core.multiarray scalar"),
    }
    assert codes[codes.index(("SHORT_BINUNICODE", "version")) + 2][1] == version
    first, _, again = torchtfutil.load("snapshot")
    assert first is again
    np.testing.assert_array_equal(first.run(x := randn(2, 3)), net.run(x))
