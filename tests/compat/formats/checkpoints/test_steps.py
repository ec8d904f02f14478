"""Every entry point takes the same step for the same path, and `convert` does not change it."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint_support import tensorflow, tf_load, tf_save, tf_save_shards
from google.protobuf import text_format
from graph_support import constant, dims, node, placeholder
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

import torchtfutil as tfutil
from torchtfutil.checkpoints import get_checkpoint_path, get_checkpoint_restore_saver

pytestmark = pytest.mark.filterwarnings("ignore::torchtfutil.NetworkWarning")
FLOAT = "type: DT_FLOAT"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "log [1]").mkdir()
    monkeypatch.chdir(tmp_path / "log [1]")
    return tmp_path / "log [1]"


def graph(name, op="Mul", weight=None):
    """For an input of 1, `Mul` gives the weight, and `Add` one more."""
    weight = weight or node("w", "VariableV2", dtype=FLOAT, shape=f"shape {{ {dims(1)} }}")
    text = placeholder("x", None, 1) + weight + node("y", op, "x", "w", T=FLOAT)
    meta = text_format.Parse(f"graph_def {{ {text} versions {{ producer: 134 }} }}", MetaGraphDef())
    message = meta if name.endswith(".meta") else meta.graph_def
    is_text = name.endswith(".pbtxt")
    Path(name).write_bytes(str(message).encode() if is_text else message.SerializeToString())


def save(name, value, **more):
    tfutil.save_checkpoint_vars({"w": np.float32([value]), **more}, name)


def train(name, *steps):
    for step in steps:
        save(f"{name}-{step}", step)


def delete(*patterns):
    for path in [path for pattern in patterns for path in Path().glob(pattern)]:
        path.unlink()


def output(path, **options):
    return tfutil.load_graph(path, **options).run(np.ones([1, 1])).item()


def weight(path):
    return tfutil.load_checkpoint_vars(path)["w"].item()


def assert_step(path, expected):
    module = torch.nn.ParameterDict({"w": torch.zeros(1)})
    tfutil.restore(module, path)
    variable = torch.zeros(1)
    saver, prefix = get_checkpoint_restore_saver(path, {"w": variable})
    saver.restore(None, prefix)
    found = [output(path), weight(path), weight(get_checkpoint_path(path))]
    assert [*found, module["w"].item(), variable.item()] == [expected] * 5, path


def test_a_graph_that_was_written_once(folder):
    graph("m-0.meta")
    train("m", 0, 300, 100, 200)
    with warnings.catch_warnings(action="error"):
        for path in (folder, ".", "checkpoint", "m-200"):
            assert_step(path, 200)
        for ending in ("", ".index", ".data-00000-of-00001"):
            assert_step(f"m-100{ending}", 100)
        assert_step("m-0.meta", 0)
        assert tfutil.load_graph(".").name == "m_200"
        assert output("m-0.meta", checkpoint=".") == 200
        assert output(".", checkpoint="m-100.index") == output("m-0", checkpoint="m-100") == 100
    delete("m-0.[di]*")
    for path in (".", "m-0.meta"):
        assert_step(path, 200)
    delete("m-200.*")
    for path in (".", "checkpoint", "m-0.meta"):
        assert_step(path, 300)
    delete("checkpoint")
    assert_step(".", 300)
    for path in ("m-0", "m-0.index", "m-200"):
        for read in (output, weight):
            with pytest.raises(tfutil.Error, match=r"index is missing|No such file"):
                read(path)


def test_the_commands_take_the_same_step(command, tmp_path):
    graph("m-0.meta")
    train("m", 0, 100, 200)
    np.save(tmp_path / "x.npy", np.ones([1, 1], "float32"))
    for path, step in ((".", 200), ("m-100.index", 100)):
        out = tmp_path / str(step)
        assert json.loads(command("inspect", path, "--json"))["path"].endswith(f"m-{step}")
        command("convert", path, out / "plain.npz")
        command("convert", path, out / "net.safetensors", "--output", "y")
        command("export", path, out / "net.py")
        command("apply", path, tmp_path / "x.npy", "--out", out)
        for name in ("plain.npz", "net.safetensors", "net.weights.safetensors", "x.npy"):
            (value,) = tfutil.load_checkpoint_vars(out / name).values()
            assert value.item() == step, name


def test_a_step_takes_the_last_graph_before_it():
    train("m", 5, 10, 20, 30, 40)
    graph("m-10.meta")
    graph("m-30.meta", "Add")
    graph("graph.pbtxt", "Sub")
    assert [output(f"m-{step}") for step in (5, 20, 30, 40)] == [5, 20, 31, 41]


@pytest.mark.parametrize(
    "name", ["m.meta", "m.ckpt.meta", "graph-0712-1.meta", "graph.pbtxt", "m.pb"]
)
def test_a_graph_without_a_step(name):
    graph(name)
    graph("frozen.pb", weight=constant("w", 7, 1))
    Path("projector_config.pbtxt").write_text("embeddings { }")
    Path("._m.meta").write_bytes(b"\0\5")
    train("m.ckpt", 100, 200)
    assert_step(".", 200)
    assert_step("m.ckpt-100", 100)
    assert (output(name), output("frozen.pb")) == (200, 7)
    save("best", 150)
    assert output(name) == output(".") == 150


def test_the_prefix_of_a_run_with_one_graph():
    graph("m.meta")
    train("m", 100, 200)
    assert_step("m", 200)


def test_steps_that_a_script_numbered_itself():
    graph("epoch_0.ckpt.meta")
    for step in (0, 10, 20):
        save(f"epoch_{step}.ckpt", step)
    assert_step(".", 20)
    assert_step("epoch_10.ckpt", 10)
    save("other.ckpt", 5)
    with pytest.raises(tfutil.Error, match=r"other\.ckpt\.meta is missing"):
        output(".")


def test_a_frozen_graph_is_no_step():
    graph("frozen.pb", weight=constant("w", 7, 1))
    assert output(".") == 7
    train("m", 100)
    with pytest.raises(tfutil.Error, match=r"Its folder has frozen\.pb\. Pass"):
        output(".")
    with pytest.raises(tfutil.Error, match="is a frozen graph"):
        output("frozen.pb", checkpoint="m-100")


def test_several_models_in_one_folder():
    train("a", 0, 100)
    train("b", 0, 200)
    graph("a-0.meta")
    for path in (".", "b-200"):
        with pytest.raises(tfutil.Error, match=r"b-200\.meta is missing.*has a-0\.meta"):
            output(path)
    assert output("a-0.meta", checkpoint="b-200") == 200
    graph("b-0.meta", "Add")
    assert [output("."), output("a-100"), output(".", checkpoint="a-100")] == [201, 100, 100]
    save("best", 5)
    with pytest.raises(tfutil.Error, match=r"best\.meta is missing"):
        output("best")
    save("b-200", 200)
    delete("a-0.[di]*")
    assert_step("a-0.meta", 100)
    delete("a-100.*")
    for read in (output, weight):
        with pytest.raises(tfutil.Error, match="a checkpoint that is gone"):
            read("a-0.meta")


def test_a_graph_that_lacks_a_steps_variables_is_not_its_graph():
    graph("m-0.meta")
    save("m-0", 0)
    save("m-100", 100, **{"w/Adam": np.float32([1]), "global_step": 100})
    save("m-200", 200, added_layer=np.float32([1]))
    assert output("m-100") == 100
    with pytest.raises(tfutil.Error, match=r"m-200\.meta is missing"):
        output(".")


def test_another_step_does_not_stand_in_for_a_deleted_one():
    train("m", 200)
    for names in (["m-300.meta"], ["m-100.meta", "m-200.meta"]):
        for name in names:
            graph(name)
        for read in (output, weight):
            with pytest.raises(tfutil.Error, match="a checkpoint that is gone"):
                read(names[0])


def test_a_state_file_that_leads_to_another_folder():
    train("steps/m", 100, 200)
    Path("checkpoint").write_text('model_checkpoint_path: "steps/m-100"')
    graph("graph.pbtxt")
    assert output(".") == output("graph.pbtxt") == weight(".") == 100


def test_v1_steps():
    graph("m-0.meta")
    for step in (0, 100):
        tf_save(f"m-{step}", [("w", "", np.float32([step]))], version=1)
    tf_save_shards("m-200", [[("w", "", np.float32([200]))]], version=1)
    for path, step in ((".", 200), ("m-100", 100), ("m-200-00000-of-00001", 200), ("m-0.meta", 0)):
        assert_step(path, step)


@pytest.mark.parametrize("state", ["m.ckpt-200", "m.ckpt-300", None])
def test_converting_keeps_the_latest_step(command, state):
    graph("m.ckpt-0.meta")
    train("m.ckpt", 0, 100, 200)
    delete("checkpoint")
    text = f'model_checkpoint_path: "{state}"\n'
    if state:
        Path("checkpoint").write_text(text)
    for name in ("slim.ckpt", "m.ckpt-999", "slim.npz"):
        command("convert", "m.ckpt-100", name)
        assert_step(".", 200)
    assert_step("slim.ckpt", 100)
    assert [path.read_text() for path in Path().glob("checkpoint")] == [text] * bool(state)
    command("convert", "m.ckpt-100", "m.ckpt-200", error="--force")
    command("convert", "m.ckpt-0", "slim.ckpt", error="--force")
    if state == "m.ckpt-300":
        command("convert", "m.ckpt-100", state, error="would become its folder's latest step")


def test_converting_a_run_into_a_new_folder(command):
    train("m", 100, 200, 300)
    for step in (100, 300, 200):
        command("convert", f"m-{step}", f"new/m.ckpt-{step}")
    command("convert", "m-100", "new/slim.ckpt")
    assert tf_load(tensorflow().train.latest_checkpoint("new"))["w"] == 300
    text = Path("new/checkpoint").read_text()
    delete("new/*.ckpt*")
    command("convert", "m-100", "new/slim.ckpt")
    command("convert", "m-300", "new/m.ckpt-300")
    assert Path("new/checkpoint").read_text() == text
