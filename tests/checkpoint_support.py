"""Checkpoints that TensorFlow writes for the tests, and ways to alter them."""

import os

import numpy as np
import pytest

from torchtfutil.compat.formats.checkpoints.table import Table, write_table


def tensorflow():
    return pytest.importorskip("tensorflow")


def strings(*items):
    return np.array(items, object)


def assert_identical(got, expected):
    assert sorted(got) == sorted(expected)
    for name, value in expected.items():
        ours = got[name]
        assert (ours.shape, ours.dtype) == (value.shape, value.dtype), name
        if value.dtype == object:
            assert ours.tolist() == value.tolist(), name
        else:
            assert ours.tobytes() == value.tobytes(), name


def tf_save(path, entries, version=2):
    """`entries` are (name, slice specification, array)."""
    tf = tensorflow()
    names, slices, arrays = zip(*entries, strict=True)
    tensors = [tf.constant(a, tf.string if a.dtype == object else None, a.shape) for a in arrays]
    names = {"tensor_names": names}
    if version == 2:
        tf.raw_ops.SaveV2(prefix=str(path), shape_and_slices=slices, tensors=tensors, **names)
    else:
        tf.raw_ops.SaveSlices(filename=str(path), shapes_and_slices=slices, data=tensors, **names)


def tf_save_shards(prefix, shards, version=2):
    count = len(shards)
    parts = [f"{prefix}-{number:05d}-of-{count:05d}" for number in range(count)]
    for part, entries in zip(parts, shards, strict=True):
        tf_save(part, entries, version)
    if version == 2:
        tensorflow().raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix=str(prefix), delete_old_dirs=False
        )


def tf_load(prefix):
    tf = tensorflow()
    types = tf.train.load_checkpoint(os.fspath(prefix)).get_variable_to_dtype_map()
    tensors = tf.raw_ops.RestoreV2(
        prefix=os.fspath(prefix),
        tensor_names=list(types),
        shape_and_slices=[""] * len(types),
        dtypes=list(types.values()),
    )
    return {
        name: np.asarray(each.numpy(), each.dtype.as_numpy_dtype)
        for name, each in zip(types, tensors, strict=True)
    }


def whole(values):
    return [(name, "", value) for name, value in values.items()]


def cut(name, array, axis, stops):
    """Entries for the slices of `array` that end at `stops` along `axis`."""
    entries = []
    for start, stop in zip([0, *stops], stops, strict=False):
        extents = [f"{start},{stop - start}" if i == axis else "-" for i in range(array.ndim)]
        specification = f"{' '.join(map(str, array.shape))} {':'.join(extents)}"
        entries.append((name, specification, array.take(range(start, stop), axis)))
    return entries


def rewrite_table(path, change):
    """`change` alters a dict of the entries. The checksums come out right."""
    entries = {key: bytes(value) for key, value in Table(path).items()}
    change(entries)
    with path.open("wb") as file:
        write_table(file, entries.items())
