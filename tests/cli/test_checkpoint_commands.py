import json
import pickle

import numpy as np
import pytest
from checkpoint_support import assert_identical, strings
from support import FIXTURES, legacy_pickle

import torchtfutil as tfutil
from torchtfutil.cli import demo
from torchtfutil.cli.main import main

W = np.ones((2, 3), np.float32)
MODEL = {"w": W, "w/ExponentialMovingAverage": W, "bn/mean/EMA": W[0], "RMSProp/w": W}
TRAINING = {"w/Adam": W, "w/AdamOptimizer_1": W, "beta1_power": W[0, 0], "global_step": np.array(5)}
STEERING = "\x1b]0;title\x07\x9b2J\rx\u202e"


@pytest.fixture
def prefix(tmp_path):
    tfutil.save_checkpoint_vars(MODEL | TRAINING, tmp_path / "run" / "m.ckpt")
    return tmp_path / "run" / "m.ckpt"


def test_inspect_reads_only_the_index(command, prefix):
    prefix.with_name("m.ckpt.data-00000-of-00001").unlink()
    lines = [line.split() for line in command("inspect", prefix.parent).splitlines()]
    assert ["w", "[2,", "3]", "float32"] in lines
    assert ["global_step", "[]", "int64", "training", "only"] in lines
    assert lines[-1][:3] == ["8", "tensors", "(35"]
    listed = json.loads(command("inspect", "--json", prefix))["variables"]
    assert {each["name"] for each in listed if each["training_only"]} == set(TRAINING)
    command("inspect", "--source", prefix, error="no source")


@pytest.mark.parametrize("name", ["out.npz", "out.safetensors", "out.ckpt-5", "out.index"])
def test_convert(command, prefix, tmp_path, name):
    assert "Wrote 8 tensors" in command("convert", prefix, tmp_path / name)
    assert_identical(tfutil.load_checkpoint_vars(tmp_path / name), MODEL | TRAINING)
    assert "Dropped 4" in command("convert", prefix, tmp_path / name, "--drop-training")
    assert_identical(tfutil.load_checkpoint_vars(tmp_path / name), MODEL)


def test_convert_shows_progress_on_a_terminal(prefix, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with pytest.raises(SystemExit):
        main(["convert", str(prefix), str(tmp_path / "out.npz")])
    assert "144/144 bytes" in capsys.readouterr().err


def test_convert_keeps_its_input_and_an_earlier_output(command, prefix, tmp_path):
    for out in (prefix, f"{prefix}.index"):
        command("convert", prefix.parent, out, "--drop-training", error="the input itself")
    data = prefix.with_name("m.ckpt.data-00000-of-00001")
    data.write_bytes(data.read_bytes()[:-1])
    (tmp_path / "out.npz").write_text("old")
    command("convert", prefix, tmp_path / "out.npz", "--force", error="cut off")
    assert (tmp_path / "out.npz").read_text() == "old"


@pytest.mark.filterwarnings("default")
def test_strings_are_left_out_of_safetensors_with_a_warning(tmp_path, capsys):
    tfutil.save_checkpoint_vars({"w": W, "words": strings(b"a")}, tmp_path / "m")
    with pytest.raises(SystemExit):
        main(["convert", str(tmp_path), str(tmp_path / "out.safetensors")])
    assert "left out: words (string)" in capsys.readouterr().err
    assert_identical(tfutil.load_checkpoint_vars(tmp_path / "out.safetensors"), {"w": W})


def test_a_pickle_whose_source_cannot_run(command, tmp_path):
    source = "raise ValueError('no luck')"
    path = tmp_path / "net.pkl"
    path.write_bytes(legacy_pickle(source, [("a/w", W)], static_kwargs={"depth": 3}).getvalue())
    text = command("inspect", path)
    for part in ("depth=3", "a/w  [2, 3]  float32", "no luck"):
        assert part in text
    described = json.loads(command("inspect", "--json", path))
    assert described["networks"][0]["variables"][0]["shape"] == [2, 3]
    assert "no luck" in described["error"]
    command("convert", path, tmp_path / "out.npz")
    command("convert", path, tmp_path / "out.safetensors", error="no luck")
    command("convert", path, tmp_path / "out.safetensors", "--variables-only")
    for name in ("net.pkl", "out.npz", "out.safetensors"):
        assert_identical(tfutil.load_checkpoint_vars(tmp_path / name), {"a/w": W})


def test_variables_of_components_and_of_several_networks(styled, tmp_path):
    expected = {name: np.asarray(value) for name, value in tfutil.run(styled.vars).items()}
    assert_identical(tfutil.load_checkpoint_vars(FIXTURES / "styled.pkl"), expected)
    tfutil.save([styled, styled.clone()], tmp_path / "both")
    both = {f"{i}/{styled.name}/{k}": v for i in (0, 1) for k, v in expected.items()}
    assert_identical(tfutil.load_checkpoint_vars(tmp_path / "both"), both)
    scopes = {name.split("/")[0] for name in tfutil.load_checkpoint_vars(demo.DATA / "digits.pkl")}
    assert scopes == {"G", "D", "Gs"}


def test_a_file_steers_neither_the_terminal_nor_a_path(command, tmp_path):
    name = f"/../{STEERING}\nforged"
    entries = {"name": name, "static_kwargs": {name: name}, "build_func_name": name}
    broken = legacy_pickle(f"# {STEERING}\nraise ValueError({name!r})", [(name, W)], **entries)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/net").write_bytes(broken.getvalue())
    (tmp_path / "in/dict").write_bytes(pickle.dumps({name: W}))
    texts = [command("inspect", "--source", tmp_path / "in/net")]
    for file in (tmp_path / "in/net", tmp_path / "in/dict"):
        texts += [command("inspect", file), command("inspect", "--json", file)]
        texts.append(command("convert", file, tmp_path / "out/m.ckpt", "--force"))
        command("convert", file, tmp_path / "out/m.npz", error="out of the folder")
    assert all(text.replace("\n", "").isprintable() for text in texts)
    assert "\nforged" not in command("inspect", tmp_path / "in/dict")
    written = {path.name for path in tmp_path.rglob("*") if path.is_file()} - {"net", "dict"}
    assert written == {"checkpoint", "m.ckpt.index", "m.ckpt.data-00000-of-00001"}
