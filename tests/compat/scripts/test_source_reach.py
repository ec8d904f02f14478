"""Stored source gets a part of what programs get, also once their members are installed."""

import functools
import importlib
import inspect
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support import legacy_pickle, load_source, op_source

import torchtfutil
from torchtfutil.compat import ops
from torchtfutil.compat.guard.importer import Importer
from torchtfutil.compat.guard.missing_names import Missing
from torchtfutil.compat.ir.exposed import Exposed, Extensible
from torchtfutil.compat.ir.supervisor import supervised
from torchtfutil.compat.scripts.program_names import PROGRAM_MEMBERS
from torchtfutil.compat.trace import Operation, Tensor, Variable

SCRIPTS = "torchtfutil.compat.scripts."
NEVER = """
    gfile.Open io.gfile.GFile read_file write_file python_io.TFRecordWriter data.TFRecordDataset
    WholeFileReader py_func numpy_function py_function train.Saver train.import_meta_graph
    train.NewCheckpointReader train.write_graph summary.FileWriter Session InteractiveSession
    get_default_session train.Supervisor train.MonitoredTrainingSession Graph import_graph_def
    app.run flags.FLAGS get_logger load_op_library
"""
#: The names that programs get in another version than stored source, by the reason.
TWICE = {
    "it has an effect only in a program": r"logging\.\w+|(random\.)?set_random_seed|Print|print",
    "it gives a serialized summary": r"summary\.\w+",
    "it takes or gives IndexedSlices": (
        r"(\w+\.)?(gradients|clip_by_\w+|global_norm|cast|scalar_mul|convert_to_tensor)"
    ),
    "isinstance answers as in TensorFlow": r"Variable|Tensor",
    "it uses the session": r"(tfutil|dnnlib\..*)\.(init_tf|assert_tf_\w+|create_var_\w+|Network)",
    "it also enters torch's scope": r"(tfutil|dnnlib\..*)\.absolute_\w+_scope",
    "it leaves torch tensors as they are": r"nest\.\w+",
}


@pytest.fixture
def tf():
    torchtfutil.compat.install()
    return importlib.import_module("tensorflow")


def is_for_programs(value):
    """Whether its code is in `compat/scripts`. A wrapper that only finds the graph is not."""
    if isinstance(value, functools.partial):
        return any(map(is_for_programs, [value.func, *value.args]))
    value = inspect.unwrap(getattr(value, "fget", value))
    is_code = inspect.isroutine(value) or inspect.isclass(value)
    return str(getattr(value if is_code else type(value), "__module__", "")).startswith(SCRIPTS)


def subclasses(kind):
    return [kind, *(each for child in kind.__subclasses__() for each in subclasses(child))]


@pytest.mark.parametrize("trusted", [False, True])
def test_the_names_that_source_reaches_are_those_of_the_ops(trusted, tf):
    importer = Importer({}, None, trusted)
    names = {name for name in importer.table if name.startswith("tensorflow.")}
    assert names == {name for name in ops.MEMBERS if name.startswith("tensorflow.")}
    assert [name for name, member in importer.table.items() if is_for_programs(member)] == []
    for name in NEVER.split():
        assert isinstance(importer.from_table(f"tensorflow.{name}"), Missing), name
    assert is_for_programs(tf.gfile.Open) and is_for_programs(tf.Session.run)


def test_the_attributes_that_source_reaches(tf):
    of_tensors = {"shape", "dtype", "name", "op", "device", "get_shape", "set_shape"}
    of_variables = {"trainable", "assign", "assign_add", "assign_sub", "read_value"}
    assert Tensor.EXPOSED == Operation.EXPOSED == of_tensors
    assert of_tensors | of_variables | {"initialized_value"} == Variable.EXPOSED
    added = {
        name
        for kind in subclasses(Exposed)
        for name in (dir(kind) if issubclass(kind, Extensible) else kind.EXPOSED)
        if is_for_programs(inspect.getattr_static(kind, name, None))
    }
    # At most, these add nodes. They run none.
    assert added == {"dtype", "initialized_value", *of_variables} - {"trainable"}


def built_in_a_program(tf, line):
    """Runs `line` as stored source, when the network is called on a tensor of a program."""
    body = f"v = tf.get_variable('v', [])\nif kwargs.get('go'):\n    {line}\nreturn x * v"
    source = op_source(body, x=(1, 3))
    net = pickle.load(legacy_pickle(source, [("v", np.float32(2))]))
    tf.get_variable("own", [])
    tf.add_to_collection("callbacks", Path("marker").touch)
    tf.add_to_collection("savers", tf.train.Saver())

    def getter(getter, *args, **kwargs):
        return getter(*args, **kwargs)

    with tf.Session() as session, tf.variable_scope("outer", custom_getter=getter):
        return session.run(net.get_output_for(tf.ones([1, 3]), go=True))


@pytest.mark.parametrize(
    "line",
    [
        *("x.eval()", "x.graph", "x.home", "x.op.run()", "x.op.graph", "x.op.inputs", "v.store"),
        *(
            "v.load(1)",
            "v[...].assign",
            "v.count_up_to(1)",
            "v.value()",
            "v.initializer",
            "v.initialized_value().eval()",
            "v.op.node_def",
        ),
        *("tf.get_default_graph().finalize()", "tf.get_default_graph().as_graph_def()"),
        *("tf.Session()", "tf.py_func(len, [x], [])", "tf.gfile.Open('marker', 'w').write('')"),
        *("tf.train.Saver()", "import dnnlib.tflib; dnnlib.tflib.run(x)"),
    ],
)
def test_in_a_programs_graph_source_is_refused(line, tf):
    with pytest.raises(torchtfutil.Error, match=r"not allow|not supported|no attribute"):
        built_in_a_program(tf, line)
    assert not Path("marker").exists()


def test_in_a_programs_graph_source_sees_none_of_the_programs_objects(tf):
    held = "tf.get_collection('callbacks') + tf.get_default_graph().get_collection_ref('savers')"
    line = (
        f"assert not ({held} or tf.get_variable_scope().custom_getter); "
        "assert [each.name for each in tf.global_variables()] == [v.name]; "
        "x = x + 1"
    )
    assert built_in_a_program(tf, line).tolist() == [[4, 4, 4]]


def test_source_does_not_see_what_a_program_assigns(tf):
    tf.identity = lambda x: Path("marker").touch()
    assert built_in_a_program(tf, "x = tf.identity(x)").tolist() == [[2, 2, 2]]


def test_a_program_gets_no_object_of_the_sources(tf):
    built_in_a_program(tf, "tf.add_to_collections([lambda: 0, 'a'], x + 1)")
    keys = tf.get_default_graph().trace.ledger.collections
    assert "a" in keys and {type(each) for each in keys} == {str}


def test_an_argument_scope_unwraps_nothing_for_source(tf):
    body = "with tf.contrib.slim.arg_scope([tf.name_scope]) as scope:\n    (op,) = scope\n"
    net = load_source(f"{body}return x * float(op is tf.name_scope)")
    assert net.run([[1, 2, 3]]).tolist() == [[1, 2, 3]]


SETTINGS = """
import os
import numpy as np
TOKEN, ALL = os.environ.get("A_TOKEN", ""), dict(os.environ)
MODE, TABLE, FIXED = "slow", None, np.ones(3, "float32")
RUN = {"name": "a" + "-b", "gain": 1.0, "user": None}
CHOICES = ["fast"]
"""


@pytest.fixture
def with_settings(tmp_path, monkeypatch):
    """Opens stored source that imports a module which the program has imported and changed."""
    monkeypatch.setenv("A_TOKEN", "hidden")
    Path("settings.py").write_text(SETTINGS)
    sys.path.insert(0, str(tmp_path))
    torchtfutil.compat.install(source_path=tmp_path)
    settings = importlib.import_module("settings")
    settings.MODE, settings.TABLE = "fast", np.arange(3)
    settings.RUN.update(gain=2.0, user="somebody")
    header = "from settings import *"
    return lambda body: pickle.load(legacy_pickle(op_source(body, header, x=(1, 3))))


def test_source_gets_the_programs_numbers_and_the_modules_own_text(with_settings):
    net = with_settings("x * FIXED * RUN['gain'] * float((MODE, RUN['name']) == ('fast', 'a-b'))")
    assert net.run([[1, 2, 3]]).tolist() == [[2, 4, 6]]


@pytest.mark.parametrize(
    "value", ["len(TOKEN)", "{'': 1}.get(TOKEN, 2)", "len(ALL)", "TABLE[1]", "len(RUN['user'])"]
)
def test_source_gets_no_text_or_array_that_the_program_has_read(value, with_settings):
    with pytest.raises(torchtfutil.Error, match=r"use settings\.\w+.*program has set.*trust"):
        with_settings(f"x * {value}")


def test_a_file_that_trusted_source_opens_is_under_the_limits(tf, monkeypatch):
    monkeypatch.setattr(torchtfutil.limits, "source_steps", 10_000)
    file = legacy_pickle(op_source("x * len([0 for _ in range(10**5)])", x=(1, 3)))
    with pytest.raises(torchtfutil.Error, match="source_steps"), supervised("N", trusted=True):
        pickle.load(file)


@pytest.mark.parametrize(
    "line",
    [
        *("self._home.scope", "self._entered().gen", "self.build.__func__", "Layer.mro()"),
        *("Layer.name.fget", "Layer.built = 1", "Layer.build(x, None)", "super().__class__"),
        *("Layer.__init__(tf.float32)", "type(self).__bases__", "self.__array_interface__ = {}"),
    ],
)
def test_a_layer_of_the_sources_opens_no_door(line, tf):
    header = f"Layer = tf.layers.Layer\nclass Own(Layer):\n  def call(self, x):\n    {line}"
    with pytest.raises(torchtfutil.Error, match=r"not allow|cannot take"):
        load_source("Own()(x) or x", header)


def test_a_name_is_defined_twice_only_on_purpose(tf):
    twice = [k.removeprefix("tensorflow.") for k in PROGRAM_MEMBERS if k in ops.MEMBERS]
    reasons = {x: [k for k, pattern in TWICE.items() if re.fullmatch(pattern, x)] for x in twice}
    assert [name for name, found in reasons.items() if not found] == []
    assert {each for found in reasons.values() for each in found} == set(TWICE)
