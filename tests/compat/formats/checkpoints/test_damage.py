"""Damaged files give errors and never wrong numbers; failed writes lose nothing."""

import contextlib
import io
import json
import os
import random
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from checkpoint_support import assert_identical, cut, rewrite_table, strings, tf_save_shards, whole

import torchtfutil as tfutil
from torchtfutil.checkpoints import open_checkpoint
from torchtfutil.compat.formats.checkpoints import messages, table
from torchtfutil.compat.formats.wire import masked_crc32c, read_varint, varint

#: Set it higher for a long run.
ROUNDS = int(os.environ.get("TORCHTFUTIL_FUZZ_ROUNDS", "300"))
NUMBERS = {"bias": np.float32([1, 2, 3]), "step": np.array(7), "w": np.arange(12.0).reshape(4, 3)}
VALUES = {**NUMBERS, "words": strings(b"one", b"", b"three")}


def write(folder, kind):
    """The path to open, and what it holds."""
    if kind in ("npz", "safetensors"):
        tfutil.save_checkpoint_vars(NUMBERS, folder / f"m.{kind}")
        return folder / f"m.{kind}", NUMBERS
    first, second = cut("w", VALUES["w"], 0, [1, 4])
    others = whole({k: v for k, v in VALUES.items() if k != "w"})
    tf_save_shards(folder / "m", [[first, *others], [second]], {"v1": 1, "v2": 2}[kind])
    return folder / "m", VALUES


def mutated(data, rng):
    data, place = bytearray(data), rng.randrange(len(data))
    match rng.randrange(4):
        case 0:
            del data[place:]
        case 1:
            data[place] ^= 1 << rng.randrange(8)
        case 2:
            data[place] = rng.choice([0, 0x7F, 0x80, 0xFF])
        case 3:
            data[place : place + 1] = varint(rng.choice([2**31, 2**40, 2**62, 2**64 - 1]))
    return bytes(data)


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["v1", "v2", "npz", "safetensors"])
def test_fuzzed_files(tmp_path, kind):
    (path, values), rng, refused = write(tmp_path, kind), random.Random(0), 0
    files = {file: file.read_bytes() for file in sorted(tmp_path.iterdir())}
    tfutil.load_checkpoint_vars(path)
    with little_memory():
        for _ in range(ROUNDS):
            file = rng.choice(list(files))
            file.write_bytes(mutated(files[file], rng))
            try:
                got = tfutil.load_checkpoint_vars(path)
            except tfutil.Error:
                refused += 1
            else:
                if kind != "safetensors":  # which has no checksums
                    assert_identical(got, values)
            file.write_bytes(files[file])
    assert refused > ROUNDS / 2


@pytest.mark.parametrize("kind", ["v1", "v2"])
def test_fuzzed_blocks_with_good_checksums(tmp_path, kind):
    """What a checksum would have stopped reaches the parsers of blocks and entries."""
    (path, _), rng, refused = write(tmp_path, kind), random.Random(1), 0
    file = tmp_path / ("m.index" if kind == "v2" else "m-00000-of-00002")
    stored = file.read_bytes()
    size = read_varint(stored[-48:], 0)[0] - 5
    tfutil.load_checkpoint_vars(path)
    with little_memory():
        for _ in range(ROUNDS):
            block = mutated(stored[: size + 1], rng).ljust(size + 1, b"\0")[: size + 1]
            file.write_bytes(
                block + masked_crc32c(block).to_bytes(4, "little") + stored[size + 5 :]
            )
            try:
                tfutil.load_checkpoint_vars(path)
            except tfutil.Error:
                refused += 1
    assert refused > ROUNDS / 2


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "is cut off"),
        (lambda file: file.write_bytes(bytes(file.stat().st_size)), "fails its checksum"),
    ],
)
def test_errors_name_the_shard_and_the_tensor(tmp_path, change, problem):
    path, _ = write(tmp_path, "v2")
    change(tmp_path / "m.data-00001-of-00002")
    reader = open_checkpoint(path)
    with pytest.raises(tfutil.Error, match=rf"'w': .*m\.data-00001-of-00002 {problem}"):
        reader["w"]
    assert reader["bias"].tolist() == [1, 2, 3]


def test_v1_errors(tmp_path):
    path, _ = write(tmp_path, "v1")
    (tmp_path / "lone").write_bytes((tmp_path / "m-00000-of-00002").read_bytes()[:-9])
    with pytest.raises(tfutil.Error, match=r"lone \(\d+ bytes\) is cut off"):
        open_checkpoint(tmp_path / "lone")
    (tmp_path / "m-00001-of-00002").unlink()
    with pytest.raises(tfutil.Error, match="m-00001-of-00002 is missing"):
        open_checkpoint(path)
    (tmp_path / "m-00000-of-00002").rename(tmp_path / "half")
    with pytest.raises(tfutil.Error, match=r"'w': .*half lacks some of its slices"):
        tfutil.load_checkpoint_vars(tmp_path / "half")


@pytest.mark.parametrize(
    ("name", "fields", "problem"),
    [
        ("bias", {"offset": 2**40}, "'bias'.*data-00000-of-00002 is cut off"),
        ("bias", {"offset": -4}, "'bias'.* is cut off or damaged"),
        ("bias", {"shard_id": 5}, "'bias'.* shard 5 of 2"),
        ("bias", {"offset": 0}, "over another tensor"),
        ("bias", {"shape": {"dim": [{"size": 2**40}]}}, "'bias'.* gives 12 bytes"),
        ("bias", {"shape": {"dim": [{"size": -1}]}}, "'bias' the impossible shape"),
        ("bias", {"offset": 999, "size": 12 << 40, "shape": {"dim": [{"size": 2**40}]}}, "cut off"),
        ("words", {"shape": {"dim": [{"size": 2**40}]}}, "'words'"),
        ("w", {"shape": {"dim": [{"size": 2**40}]}}, "'w'.* lacks some of its slices"),
    ],
)
def test_an_index_that_lies(tmp_path, name, fields, problem):
    def change(entries):
        entry = messages.parse("BundleEntry", entries[name.encode()])
        entry.MergeFrom(messages.new("BundleEntry", **fields))  # a shape gains a dimension
        entries[name.encode()] = entry.SerializeToString()

    path, _ = write(tmp_path, "v2")
    rewrite_table(tmp_path / "m.index", change)
    with little_memory(), pytest.raises(tfutil.Error, match=problem):
        tfutil.load_checkpoint_vars(path)


def test_overlapping_slices(tmp_path):
    rows = np.ones((2, 3))
    shards = [[("w", "4 3 0,2:-", rows)], [("w", "4 3 1,2:-", rows)]]
    tf_save_shards(tmp_path / "m", shards, version=1)
    with pytest.raises(tfutil.Error, match="overlap"):
        tfutil.load_checkpoint_vars(tmp_path / "m")


def test_a_snappy_block_that_claims_too_much():
    with pytest.raises(ValueError, match="claims more"):
        table._expanded(memoryview(varint(2**31) + b"\0a"), 1)


def test_array_headers_that_claim_too_much(tmp_path):
    header = io.BytesIO()
    described = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(header, described)
    (tmp_path / "w.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
        archive.write(tmp_path / "w.npy", "w.npy")
    text = json.dumps({"w": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}})
    (tmp_path / "m.safetensors").write_bytes(len(text).to_bytes(8, "little") + text.encode())
    for name in ("w.npy", "m.npz", "m.safetensors"):
        with little_memory(), pytest.raises(tfutil.Error, match=f"{name} is cut off"):
            tfutil.load_checkpoint_vars(tmp_path / name)


@pytest.mark.parametrize(
    ("kind", "culprit"),
    [
        ("npz", "numpy_files.canonical"),
        ("npz", "numpy_files.checked_shape"),
        ("safetensors", "plain_safetensors.checked_shape"),
    ],
)
def test_a_fault_of_ours_is_not_called_damage(tmp_path, monkeypatch, kind, culprit):
    path, _ = write(tmp_path, kind)
    monkeypatch.setattr(f"torchtfutil.compat.formats.checkpoints.{culprit}", None)
    with pytest.raises(tfutil.Error, match=r"TypeError.* bug in torchtfutil"):
        tfutil.load_checkpoint_vars(path)


@pytest.mark.parametrize(
    "header",
    [
        {"w": 1},
        {"__metadata__": [1]},
        {"w": {"dtype": [], "shape": [], "data_offsets": [0, 0]}},
        {"w": {"dtype": "U8", "shape": 0, "data_offsets": [0, 0]}},
        {"w": {"dtype": "U8", "shape": [0], "data_offsets": [0, "0"]}},
    ],
)
def test_malformed_safetensors_entries(tmp_path, header):
    text = json.dumps(header).encode()
    (tmp_path / "m").write_bytes(len(text).to_bytes(8, "little") + text)
    with pytest.raises(tfutil.Error, match="has a damaged header"):
        tfutil.load_checkpoint_vars(tmp_path / "m")


def test_a_file_that_is_replaced_while_open(tmp_path):
    path, _ = write(tmp_path, "safetensors")
    reader = open_checkpoint(path)
    tfutil.save_checkpoint_vars({k: v + 1 for k, v in NUMBERS.items()}, path)
    with pytest.raises(tfutil.Error, match="has changed"):
        reader["w"]


@pytest.mark.parametrize("name", ["m.index", "m.data-00000-of-00001"])
def test_a_file_that_was_never_downloaded(tmp_path, name):
    tfutil.save_checkpoint_vars(NUMBERS, tmp_path / "m")
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(tfutil.Error, match=f"{name} is a Git LFS pointer"):
        tfutil.load_checkpoint_vars(tmp_path)


@pytest.mark.parametrize("failing", ["m.data-00000-of-00001", "m.index", "checkpoint"])
def test_a_failed_write_keeps_the_old_checkpoint(tmp_path, monkeypatch, failing):
    def replace(self, target):
        if target.name == failing:
            raise OSError(28, "No space left on device")
        return os.replace(self, target)

    tfutil.save_checkpoint_vars(NUMBERS, tmp_path / "m")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(tfutil.Error, match="No space"):
        tfutil.save_checkpoint_vars({"other": [1]}, tmp_path / "m")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("values", "name", "problem"),
    [
        ({"w": [1]}, "m.npy", "Cannot write .npy"),
        ({"w": [1]}, "", "is a folder"),
        ({"w": [1], "w:0": [2]}, "m", "one name"),
        ({"": [1]}, "m", "cannot be the name"),
        ({1: [1]}, "m", "must be text"),
        ({"w": [[1], [2, 3]]}, "m", "cannot be read as an array"),
        ({"w": None}, "m.npz", "numbers or strings"),
        ({"w": ["text", 1]}, "m.npz", "numbers or strings"),
        ({"w": "text"}, "m.safetensors", r"cannot hold 'w' \(string\)"),
        ({"../w": [1]}, "m.npz", "out of the folder"),
        ("m", "m", "dict of arrays"),
    ],
)
def test_what_cannot_be_saved(tmp_path, values, name, problem):
    with pytest.raises(tfutil.Error, match=problem):
        tfutil.save_checkpoint_vars(values, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_another_file_called_checkpoint_is_kept(tmp_path):
    (tmp_path / "checkpoint").write_text("my notes")
    with pytest.warns(tfutil.NetworkWarning, match="not a state file"):
        tfutil.save_checkpoint_vars(NUMBERS, tmp_path / "m")
    assert (tmp_path / "checkpoint").read_text() == "my notes"
