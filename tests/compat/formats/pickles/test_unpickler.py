import io
import os
import pickle
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import FIXTURES, legacy_pickle, op_source

import torchtfutil as tfutil
from torchtfutil.compat.formats.pickles.unpickler import read_pickle

SOURCE = op_source("x * tf.get_variable('w', [3]) + tf.get_variable('b', [])", x=(1, 3))
VARIABLES = [("w", np.arange(3.0)), ("b", np.float32(1))]
numeric = hnp.floating_dtypes() | hnp.integer_dtypes() | hnp.boolean_dtypes()


@given(
    hnp.arrays(numeric, hnp.array_shapes(min_dims=0, min_side=0)), st.integers(0, 5), st.booleans()
)
def test_arrays_come_back_bit_for_bit(array, protocol, transposed):
    array = array.T if transposed else array
    stored = {"array": array, "first": array.flat[0] if array.size else None, "type": array.dtype}
    got = read_pickle(io.BytesIO(pickle.dumps(stored, protocol)), "file", trust=False)
    for key in ("array", "first"):
        np.testing.assert_array_equal(got[key], stored[key], strict=key == "array")
    assert got["type"] == array.dtype


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_loads(protocol):
    net = tfutil.load(legacy_pickle(SOURCE, VARIABLES, protocol))
    assert net.run(np.ones([1, 3])).tolist() == [[1, 2, 3]]


def test_other_classes_need_trust(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    file = legacy_pickle(SOURCE, VARIABLES, extra=MakesAFolder()).getvalue()
    with pytest.raises(tfutil.Error, match=r"mkdir.*trust=True"):
        tfutil.load(io.BytesIO(file))
    assert not (tmp_path / "marker").exists()
    tfutil.load(io.BytesIO(file), trust=True)
    assert (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (VARIABLES[:1], "only in the source: b"),
        ([*VARIABLES, ("c", 0)], "only in the file: c"),
        ([("w", [1, 2]), ("b", 0)], r"w is \[2\] in the file but \[3\] in the source"),
        ([*VARIABLES, ("b", 0)], "two values for b"),
        ([("w", "abc"), ("b", 0)], "w must hold numbers"),
    ],
)
def test_variables_that_do_not_fit_are_named(variables, message):
    with pytest.raises(tfutil.Error, match=message):
        tfutil.load(legacy_pickle(SOURCE, variables))


def test_a_missing_component_is_not_left_at_its_initial_value(monkeypatch):
    monkeypatch.setattr(
        "torchtfutil.network.stored_state.network_import_handlers",
        [lambda state: {**state, "components": {}}],
    )
    with pytest.raises(tfutil.Error, match="only in the source: Painter/"):
        tfutil.load(FIXTURES / "styled.pkl")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"version": 6}, "version 6"),
        ({"build_func_name": "built"}, "no function 'built'.*'build'"),
        ({"build_module_src": "def build(:"}, "SyntaxError"),
        ({"build_module_src": "def build(x): return x"}, "must call set_shape"),
        ({"static_kwargs": None}, "'static_kwargs'"),
    ],
)
def test_bad_states(entries, message):
    with pytest.raises(tfutil.Error, match=message):
        tfutil.load(legacy_pickle(SOURCE, VARIABLES, **entries))


def test_import_handlers_run_in_order_and_on_components_first():
    seen = []

    def rename(state):
        return {**state, "name": "G"} if state["name"] == "N" else state

    def note(state):
        seen.append((state["name"], [type(each) for each in state["components"].values()]))
        return state

    tfutil.network_import_handlers.extend([rename, note])
    try:
        pickle.loads(pickle.dumps(tfutil.load(FIXTURES / "styled.pkl")))
    finally:
        tfutil.network_import_handlers.clear()
    assert seen == [("Painter", []), ("Mapper", []), ("G", [tfutil.Network] * 2)] * 2


def test_tensorflow_objects_in_arguments_are_stand_ins_that_cannot_be_changed():
    dtype = b"\x80\x02ctensorflow.python.framework.dtypes\nas_dtype\nK\x01\x85R"
    with pytest.raises(tfutil.Error, match="no pickled state"):
        tfutil.load(io.BytesIO(dtype + b"}X\x04\x00\x00\x00sizeK\x00sb."))
    assert read_pickle(io.BytesIO(dtype + b"."), "file", trust=False).size == 4


def test_a_dict_that_numpy_saved_is_an_array_of_one_object():
    file = io.BytesIO()
    np.save(file, {"conv": {"weights": np.arange(3.0)}})
    file.seek(file.getvalue().index(b"\n") + 1)
    got = read_pickle(file, "file", trust=False)
    assert (got.shape, got.dtype) == ((), object)
    assert got.item()["conv"]["weights"].tolist() == [0, 1, 2]


def test_arrays_of_objects_keep_their_layout():
    array = np.array([[1, "a", None], [(2, 3), [4], 5.5]], object).T
    got = read_pickle(io.BytesIO(pickle.dumps(array)), "file", trust=False)
    assert got.tolist() == array.tolist()


leaves = st.none() | st.integers() | st.floats() | st.complex_numbers() | st.text() | st.binary()
keys = st.integers(0, 7)
trees = st.recursive(
    leaves | st.builds(bytearray, st.binary()) | st.builds(range, keys) | st.builds(slice, keys),
    lambda x: (
        st.lists(x)
        | st.tuples(x, x)
        | st.dictionaries(leaves | st.tuples(keys, keys), x)
        | st.dictionaries(keys, x).map(OrderedDict)
        | st.dictionaries(st.text(), x).map(tfutil.EasyDict)
        | st.sets(keys)
        | st.frozensets(keys)
    ),
    max_leaves=10,
)


@pytest.mark.parametrize("protocol", range(6))
@given(value=trees)
def test_plain_values_read_as_pickle_reads_them(value, protocol):
    file = io.BytesIO(pickle.dumps(value, protocol) + b"next")
    got, expected = read_pickle(file, "file", trust=False), pickle.loads(file.getvalue())
    assert (type(got), repr(got), file.read()) == (type(expected), repr(expected), b"next")


@pytest.mark.parametrize("protocol", range(2, 6))
def test_arrays_with_permuted_axes_come_back_writable(protocol):
    array = np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0)
    got = read_pickle(io.BytesIO(pickle.dumps(array, protocol)), "file", trust=False)
    got += 1
    np.testing.assert_array_equal(got, array + 1)


def test_python_2_wrote_an_arrays_bytes_as_text():
    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffK\x00K\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    file = b"\x80\x02" + array + b"(K\x01K\x02\x85" + dtype + b"\x89U\x02\xe9\xfftb."
    assert read_pickle(io.BytesIO(file), "file", trust=False).tolist() == [0xE9, 0xFF]


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize(
    "module", ["network", "dnnlib.tflib.network", "my.fork.net_v2", "__main__"]
)
def test_the_network_class_may_be_in_any_module(module, trust):
    file = legacy_pickle(SOURCE, VARIABLES, 3).getvalue()
    file = file.replace(b"ctfutil\n", f"c{module}\n".encode())
    assert tfutil.load(io.BytesIO(file), trust=trust).run(np.ones([1, 3])).tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("state", [b"}X\x01\x00\x00\x00aK\x07s", b"h\x00"], ids=["copy", "itself"])
def test_an_easydict_that_has_attributes_too(state, trust):
    file = b"\x80\x02ceasydict\nEasyDict\n)\x81q\x00X\x01\x00\x00\x00aK\x07s" + state + b"b."
    got = read_pickle(io.BytesIO(file), "file", trust)
    assert (got, got.a) == ({"a": 7}, 7)


@pytest.mark.parametrize(
    "place", ["compat.formats.pickles.unpickler._Maker.make", "storage.stored_file.identify"]
)
def test_a_fault_of_ours_is_not_blamed_on_the_file(place, monkeypatch):
    monkeypatch.setattr(f"torchtfutil.{place}", lambda *args: int("a bug"))
    for source in (FIXTURES / "critic.pkl", io.BytesIO((FIXTURES / "critic.pkl").read_bytes())):
        with pytest.raises(tfutil.Error, match="a bug in torchtfutil"):
            tfutil.load(source)
