"""A command replaces only what it wrote from the same sources, unless it is forced."""

import os
import shutil

import numpy as np
import pytest
from checkpoint_support import tf_save
from support import FIXTURES, legacy_pickle, op_source

import torchtfutil as tfutil
from torchtfutil.checkpoints import model_file

UNKNOWN, EDITED, ANOTHER = "nothing shows that", "has changed since", "result of another command"
BUNDLE = ["m.ckpt.index", "m.ckpt.data-00000-of-00001"]
CASES = [
    (["convert", "m.safetensors"], ["m.safetensors"]),
    (["convert", "m.npz"], ["m.npz"]),
    (["convert", "m.ckpt"], BUNDLE),
    (["convert", "m.ckpt.index"], BUNDLE),
    (["export", "m.py"], ["m.py", "m.weights.safetensors"]),
    (["export", "m.pkl"], ["m.pkl"]),
    (["blend", "base.pkl", "m.safetensors", "--amount=0"], ["m.safetensors"]),
    (["blend", "base.pkl", "m.pkl", "--amount=0"], ["m.pkl"]),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    source = op_source("x * tf.get_variable('w', [3])", x=(1, 3))
    for value, name in enumerate(("base.pkl", "a.pkl", "b.pkl")):
        weights = [("w", np.full(3, value, "float32"))]
        (tmp_path / name).write_bytes(legacy_pickle(source, weights).getvalue())
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def refused(command, folder):
    def call(*args, error):
        before = contents(folder)
        command(*args, error=error)
        assert contents(folder) == before

    return call


@pytest.mark.parametrize(("words", "files"), CASES, ids=[" ".join(case[0]) for case in CASES])
def test_only_its_own_unchanged_output_is_replaced(command, refused, folder, words, files):
    first, second = ([words[0], name, *words[1:]] for name in ("a.pkl", "b.pkl"))
    for path in (folder / name for name in files):
        path.write_text("the user's work")
        refused(*first, error=f"{path.name} exists, and {UNKNOWN}")
        path.write_text("")  # as mktemp leaves it
    command(*first)
    command(words[0], folder / "a.pkl", *words[1:])
    refused(*second, error=ANOTHER)
    for path in (folder / name for name in files):
        status, written = path.stat(), path.read_bytes()
        path.write_bytes(written[:-1] + bytes([written[-1] ^ 1]))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        refused(*first, error=f"{path.name} {EDITED}")
        path.write_bytes(written)
    command(*second, "--force")
    command(*second)
    (stored,) = tfutil.load_checkpoint_vars(files[-1]).values()
    assert stored.tolist() == [2, 2, 2]
    assert set(contents(folder)) - {"checkpoint"} == {"base.pkl", "a.pkl", "b.pkl", *files}


@pytest.mark.parametrize("name", ["m.pt2", "m.onnx", "m.pt", "b.pkl"])
def test_the_refusal_comes_before_any_network_is_built(refused, folder, monkeypatch, name):
    monkeypatch.delattr(model_file, "Loader")
    shutil.copy("base.pkl", name)
    refused("export", "a.pkl", name, error=UNKNOWN)


def test_other_files_of_ours_are_kept(command, refused):
    tfutil.save(tfutil.load("b.pkl"), "saved.safetensors")
    shutil.copy(FIXTURES / "snapshot_v1.safetensors", "snapshot.safetensors")
    os.symlink("saved.safetensors", "link.safetensors")
    for name in ("saved", "snapshot", "link"):
        refused("convert", "a.pkl", f"{name}.safetensors", error=UNKNOWN)
    command("export", "a.pkl", "m.py")
    refused("convert", "a.pkl", "m.weights.safetensors", error=ANOTHER)


def test_a_v1_checkpoint_is_not_hidden(refused, folder):
    tf_save(folder / "m.ckpt", [("w", "", np.ones(2))], version=1)
    refused("convert", "a.pkl", "m.ckpt", error=UNKNOWN)


def test_force_does_not_replace_an_input(refused):
    os.link("a.pkl", "link.pkl")
    for args in (["export", "a.pkl", "link.pkl"], ["blend", "a.pkl", "b.pkl", "b.pkl"]):
        refused(*args, "--force", error="is the input itself")


def test_without_its_records_a_command_works_once(command, refused, folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "a.pkl"))
    command("convert", "a.pkl", "m.npz")
    refused("convert", "a.pkl", "m.npz", error=UNKNOWN)


def test_a_record_that_was_cut_off_spoils_no_other(command, folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    command("convert", "a.pkl", "m.npz")
    (ledger,) = folder.glob("cache/*/*/*")
    ledger.write_bytes(ledger.read_bytes()[:-9])
    command("convert", "a.pkl", "n.npz")
    assert "Wrote" in command("convert", "a.pkl", "n.npz")


def test_the_demo_knows_its_own_file(command, refused, folder):
    tfutil.save(tfutil.load("a.pkl"), "digits.safetensors")
    refused("demo", "--out", folder, error=UNKNOWN)
    command("demo", "--out", folder, "--force")
    assert "Drew" in command("demo", "--out", folder)
    shutil.copy("a.pkl", "landscapes.pkl")
    refused("demo", "--out", folder, error="landscapes.pkl exists")
