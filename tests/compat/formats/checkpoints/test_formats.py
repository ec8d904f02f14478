"""Each format against the library that defines it."""

import contextlib
import os
import pickle
import subprocess
import sys
from unittest import mock

import cramjam
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoint_support import (
    assert_identical,
    cut,
    rewrite_table,
    strings,
    tensorflow,
    tf_load,
    tf_save,
    tf_save_shards,
    whole,
)
from hypothesis import given
from hypothesis import strategies as st

import torchtfutil as tfutil
from torchtfutil.base.arrays import view_as_numpy
from torchtfutil.checkpoints import open_checkpoint
from torchtfutil.compat.formats.checkpoints import messages, v1
from torchtfutil.compat.formats.checkpoints.damage import Damage
from torchtfutil.compat.formats.wire import field_span, masked_crc32c, read_varint, varint

V1_TYPES = (
    *("float16", "float32", "float64", "complex64", "complex128", "bool", "object"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16"),
)
V2_TYPES = (*V1_TYPES, "uint32", "uint64", "bfloat16", "float8_e5m2", "float8_e4m3fn")


@st.composite
def arrays(draw, types, sizes):
    dtype, shape = np.dtype(draw(st.sampled_from(types))), draw(sizes)
    random, count = np.random.default_rng(draw(st.integers(0, 99))), int(np.prod(shape))
    if dtype.hasobject:
        items = [random.bytes(n) + b"\0" * (n % 2) for n in random.choice([0, 1, 2, 200], count)]
        return strings(*items).reshape(shape)
    if dtype.kind not in "iu":
        return (
            (random.standard_normal(count) * random.integers(0, 2, count))
            .astype(dtype)
            .reshape(shape)
        )
    return np.frombuffer(random.bytes(count * dtype.itemsize), dtype).reshape(shape)


def checkpoints(types, smallest=0):
    names = st.text("ab/_.é [1", min_size=1, max_size=6).filter(lambda name: ".." not in name)
    sizes = st.lists(st.integers(smallest, 3), max_size=4)
    return st.dictionaries(names, arrays(types, sizes), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def new_path(tmp_path_factory):
    return lambda name="model.ckpt": tmp_path_factory.mktemp("case") / name


@given(checkpoints(V2_TYPES))
def test_bundles_go_both_ways(new_path, values):
    theirs, ours = new_path(), new_path()
    tf_save(theirs, whole(values))
    assert_identical(tfutil.load_checkpoint_vars(theirs), values)
    tfutil.save_checkpoint_vars(values, ours)
    assert_identical(tf_load(ours), values)


@given(checkpoints(V1_TYPES))
def test_v1_files(new_path, values):
    tf_save(path := new_path(), whole(values), version=1)
    assert_identical(tfutil.load_checkpoint_vars(path), values)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_large_v1_tensors_are_not_copied(tmp_path, dtype):
    draws = np.random.RandomState(0).standard_normal((4, 600, 500))
    values = {"w" * (n + 1): x.astype(dtype) for n, x in enumerate(draws)}  # at each alignment
    tf_save(path := tmp_path / "v1", whole(values), version=1)
    with mock.patch.object(v1, "_decoded", side_effect=AssertionError):
        got = tfutil.load_checkpoint_vars(path)
    assert_identical(got, values)
    assert all(x.flags.aligned and x.flags.writeable for x in got.values())


@given(st.binary(max_size=12))
def test_a_field_is_found_where_protobuf_finds_it(noise):
    for data in (noise, b"\x12\x06\x1a\x04\x2a\x02ab" + noise):
        if (span := field_span(memoryview(data), (2, 3, 5))) is None:
            assert data == noise or noise
            continue
        with contextlib.suppress(Damage):
            assert messages.parse("SavedSlices", data).data.values.float32 == [data[span]]


@given(st.data(), st.sampled_from([1, 2]))
def test_slices_in_any_order_and_shard(new_path, data, version):
    sizes = st.lists(st.sampled_from([2, 3, 70]), min_size=1, max_size=3).filter(
        lambda shape: np.prod(shape) < 1000
    )
    array = data.draw(arrays(V1_TYPES, sizes))
    axis = data.draw(st.integers(0, array.ndim - 1))
    inner = data.draw(st.sets(st.integers(1, array.shape[axis] - 1), min_size=1, max_size=4))
    entries = data.draw(
        st.permutations(cut("é/w", array, axis, [*sorted(inner), array.shape[axis]]))
    )
    tf_save_shards(prefix := new_path(), [entries[::2], entries[1::2]], version)
    assert_identical(tfutil.load_checkpoint_vars(prefix), {"é/w": array})


@pytest.mark.parametrize("version", [1, 2])
def test_slice_keys_where_their_numbers_grow_a_byte(tmp_path, version):
    array = np.random.randint(0, 256, 2**20 + 9, np.uint8)
    stops = [63, 64, 128, 8191, 8192, 2**20 - 1, 2**20, len(array)]
    tf_save(tmp_path / "m", cut("w", array, 0, stops), version)
    assert_identical(tfutil.load_checkpoint_vars(tmp_path / "m"), {"w": array})


def test_tables_of_many_blocks(tmp_path):
    values = {f"{n:04d}/{'x' * 700}": np.full(200, n, np.float32) for n in range(800)}
    for version in (1, 2):
        tf_save(tmp_path / f"theirs{version}", whole(values), version)
        assert_identical(tfutil.load_checkpoint_vars(tmp_path / f"theirs{version}"), values)
    tfutil.save_checkpoint_vars(values, tmp_path / "ours")
    assert_identical(tf_load(tmp_path / "ours"), values)


def compress_table(path):
    """Today's TensorFlow reads Snappy blocks, but no longer writes them. For one data block."""
    stored = path.read_bytes()
    data_size = read_varint(stored[-48:], 0)[0] - 5  # the metaindex follows the block's trailer
    table = bytearray()

    def add(block):
        packed = bytes(cramjam.snappy.compress_raw(block)) + b"\x01"
        handle = varint(len(table)) + varint(len(packed) - 1)
        table.extend(packed + masked_crc32c(packed).to_bytes(4, "little"))
        return handle

    restart, data = bytes(4) + b"\1\0\0\0", add(stored[:data_size])
    handles = add(restart) + add(bytes([0, 1, len(data)]) + b"\xff" + data + restart)
    path.write_bytes(table + handles.ljust(40, b"\0") + stored[-8:])
    assert len(table) < data_size


@pytest.mark.parametrize(("version", "table"), [(1, "m"), (2, "m.index")])
def test_snappy(tmp_path, version, table):
    values = {f"layer{n}/{'deep/' * 9}w": np.full(30, n, np.float32) for n in range(20)}
    tf_save(tmp_path / "m", whole(values), version)
    compress_table(tmp_path / table)
    assert_identical(tf_load(tmp_path / "m"), values)
    assert_identical(tfutil.load_checkpoint_vars(tmp_path / "m"), values)


def test_big_endian_bundle(tmp_path):
    values = np.array([1.5 + 2j, -3], np.complex64)
    tfutil.save_checkpoint_vars({"w": values.byteswap()}, tmp_path / "m")
    header = messages.new("BundleHeader", num_shards=1, endianness=1, version={"producer": 1})
    rewrite_table(
        tmp_path / "m.index", lambda table: table.update({b"": header.SerializeToString()})
    )
    assert_identical(tf_load(tmp_path / "m"), {"w": values})
    assert_identical(tfutil.load_checkpoint_vars(tmp_path / "m"), {"w": values})


def test_quantized_and_four_bit_types(tmp_path):
    tf = tensorflow()
    small = np.array([-8, 7, 1], ml_dtypes.int4)
    tensors = [tf.constant([-3, 4], tf.qint8), tf.constant(small)]
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "m"),
        tensor_names=["q", "s"],
        shape_and_slices=["", ""],
        tensors=tensors,
    )
    assert_identical(
        tfutil.load_checkpoint_vars(tmp_path / "m"), {"q": np.int8([-3, 4]), "s": small}
    )


def test_object_checkpoints_and_saved_models(tmp_path):
    tf = tensorflow()
    module = tf.Module()
    module.w = tf.Variable([1.0, 2.0])
    tf.saved_model.save(module, str(tmp_path / "saved"))
    for path in ("saved", "saved/saved_model.pb", "saved/variables"):
        got = tfutil.load_checkpoint_vars(tmp_path / path)
        assert_identical(got, tf_load(tmp_path / "saved/variables/variables"))
    tf.train.Checkpoint(net=module, data=iter(tf.data.Dataset.range(3))).save(str(tmp_path / "c"))
    with pytest.warns(tfutil.NetworkWarning, match="no arrays. Left out: data/"):
        got = tfutil.load_checkpoint_vars(tmp_path)
    assert got["net/w/.ATTRIBUTES/VARIABLE_VALUE"].tolist() == [1, 2]


def test_tensorflows_saver_finds_and_restores_ours(tmp_path):
    tf = tensorflow()
    for step in (1, 2):
        tfutil.save_checkpoint_vars({"a/w:0": torch.full([2], step)}, tmp_path / f'é "m"-{step}')
    listed = tf.train.get_checkpoint_state(str(tmp_path)).all_model_checkpoint_paths
    assert list(listed) == [str(tmp_path / f'é "m"-{step}') for step in (1, 2)]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variable = tf.compat.v1.get_variable("a/w", [2], tf.int64)
        tf.compat.v1.train.Saver().restore(session, tf.train.latest_checkpoint(str(tmp_path)))
        assert session.run(variable).tolist() == [2, 2]


def test_the_index_alone_lists_the_tensors(tmp_path):
    tfutil.save_checkpoint_vars({"w": np.ones((2, 3), np.int16), "s": "text"}, tmp_path / "m")
    (tmp_path / "m.data-00000-of-00001").unlink()
    reader = open_checkpoint(tmp_path / "m")
    assert reader.get_variable_to_shape_map() == {"s": [], "w": [2, 3]}
    assert reader.get_variable_to_dtype_map() == {"s": object, "w": np.int16}
    assert ("w:0" in reader, reader.get("x")) == (True, None)
    with pytest.raises(tfutil.Error, match="Did you mean 'w'"):
        reader.get_tensor("ww")


@given(checkpoints(V2_TYPES))
def test_npz_round_trip(new_path, values):
    tfutil.save_checkpoint_vars(values, path := new_path("m.npz"))
    assert_identical(tfutil.load_checkpoint_vars(path), values)
    with np.load(path, allow_pickle=True) as theirs:
        got = {k: v.astype(object) if v.dtype.kind == "S" else v for k, v in theirs.items()}
    assert_identical(got, values)


@given(checkpoints([each for each in V2_TYPES if each not in ("object", "complex128")], 1))
def test_safetensors_go_both_ways(new_path, values):
    tfutil.save_checkpoint_vars(values, ours := new_path("m.safetensors"))
    tensors = safetensors.torch.load_file(ours)
    for name, value in values.items():
        got = tensors[name]
        assert (got.shape, str(got.dtype)) == (value.shape, f"torch.{value.dtype.name}")
        assert view_as_numpy(got.flatten().view(torch.uint8)).tobytes() == value.tobytes()
    safetensors.torch.save_file({k: v.clone() for k, v in tensors.items()}, theirs := new_path())
    assert_identical(tfutil.load_checkpoint_vars(theirs), values)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_archives_as_numpy_writes_them(tmp_path, save):
    grid = np.arange(6, dtype=np.float32).reshape(2, 3)
    given = {"f:0": np.asfortranarray(grid), "big": grid.astype(">f4"), "text": ["é", ""]}
    save(tmp_path / "m.npz", **given, nested={"w": grid})
    expected = {"f": grid, "big": grid, "text": strings("é".encode(), b""), "nested/w": grid}
    assert_identical(tfutil.load_checkpoint_vars(tmp_path / "m.npz"), expected)


def test_pickled_dicts(tmp_path):
    w, b = np.ones((2, 2), np.float32), np.zeros(2)
    content = {"conv": {b"weights": w}, "fc": [w, b], "none": None}
    np.save(tmp_path / "m.npy", content)
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(content))
    for name in ("m.npy", "m.pkl"):
        got = tfutil.load_checkpoint_vars(tmp_path / name)
        assert_identical(got, {"conv/weights": w, "fc/0": w, "fc/1": b})
        assert got["fc/0"].flags.writeable
    np.save(tmp_path / "lone.npy", w)
    assert_identical(tfutil.load_checkpoint_vars(tmp_path / "lone.npy"), {"lone": w})


@pytest.mark.parametrize(("name", "save"), [("m.npy", np.save), ("m.npz", np.savez)])
def test_a_pickled_array_runs_no_code(tmp_path, name, save):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    save(tmp_path / name, {"w": Payload()})
    with pytest.raises(tfutil.Error, match="mkdir"):
        tfutil.load_checkpoint_vars(tmp_path / name)
    assert not (tmp_path / "marker").exists()


def test_tensorflow_is_not_needed(tmp_path):
    code = (
        "import sys; sys.modules['tensorflow'] = None; import torchtfutil as t;"
        "t.save_checkpoint_vars({'w': [1, 2]}, 'm'); print(t.load_checkpoint_vars('.')['w'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).strip() == b"[1 2]"
