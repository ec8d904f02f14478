import shutil
import unicodedata

import numpy as np
import pytest
from checkpoint_support import tf_save, tf_save_shards

import torchtfutil as tfutil
from torchtfutil.checkpoints import get_all_checkpoints, get_checkpoint_path

NAME = "modèle [v1.0]"


def save(prefix, step):
    tfutil.save_checkpoint_vars({"step": step}, prefix)


def step_of(path):
    return tfutil.load_checkpoint_vars(path)["step"]


@pytest.fixture
def run(tmp_path):
    """Its state file names step 20, which is neither the highest nor the last by name."""
    folder = tmp_path / "my [run] é"
    for step in (100, 9, 20):
        save(folder / f"{NAME}-{step}", step)
    (folder / f"{NAME}-20.meta").touch()
    return folder


@pytest.mark.parametrize("ending", ["", ".index", ".meta", ".data-00000-of-00001"])
def test_a_prefix_or_any_member(run, ending):
    for path in (run / f"{NAME}-20{ending}", unicodedata.normalize("NFD", f"{NAME}-20{ending}")):
        assert get_checkpoint_path(run / path) == str(run / f"{NAME}-20")


def test_a_folder_or_its_state_file(run, monkeypatch):
    shutil.copy(run / "checkpoint", run / "best.txt")
    for path in (run, f"{run}/", run / "checkpoint", run / "best.txt"):
        assert step_of(path) == 20
    monkeypatch.chdir(run)
    for path in (".", "checkpoint", f"{NAME}-20"):
        assert get_checkpoint_path(path) == f"./{NAME}-20"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "path",
    [
        NAME,
        r"/home/gone/mod\303\250le [v1.0]",
        rf"C:\\Users\\a b\\{NAME}",
        rf"C:\Users\new\train\{NAME}",
        f"./runs/1/{NAME}",
    ],
)
def test_state_files_from_elsewhere(run, path, encoding):
    text = f'all_model_checkpoint_paths: "{path}-100"\r\nmodel_checkpoint_path: "{path}-9"\r\n'
    (run / "checkpoint").write_bytes(text.encode(encoding))
    assert step_of(run) == 9


@pytest.mark.parametrize("path", [f"{NAME}-9", r"mod\350le [v1.0]-9", "été/plain-9"])
def test_a_name_in_a_code_page_never_gives_another_step(run, path):
    save(run / "plain-9", -1)
    save(run / "été/plain-9", 9)
    (run / "checkpoint").write_bytes(f'model_checkpoint_path: "{path}"'.encode("cp1252"))
    with pytest.raises(tfutil.Error, match=r"another encoding than UTF-8.*save the file as UTF-8"):
        step_of(run)
    assert step_of(run / f"{NAME}-9") == 9
    corrected = path.replace(r"\350", "è")
    (run / "checkpoint").write_text(f'model_checkpoint_path: "{corrected}"', "utf-8")
    assert step_of(run) == 9


def test_a_code_page_does_no_harm_outside_the_name(run):
    save(run / "plain-9", 9)
    state = '# été\nmodel_checkpoint_path: "C:/Users/José/plain-9"'
    (run / "checkpoint").write_bytes(state.encode("cp1252"))
    assert step_of(run) == 9


def test_saving_replaces_a_state_file_in_a_code_page(run):
    (run / "checkpoint").write_bytes(f'model_checkpoint_path: "{NAME}-9"'.encode("cp1252"))
    save(run / f"{NAME}-30", 30)
    assert step_of(run) == 30


def test_a_mistyped_first_line_is_reported(run):
    state = f'model_checkpoint_path = "{NAME}-9"\nall_model_checkpoint_paths: "{NAME}-100"'
    (run / "checkpoint").write_text(state, "utf-8")
    with pytest.warns(tfutil.NetworkWarning, match="has no line model_checkpoint_path:"):
        assert step_of(run) == 100


def test_a_copied_folder_gives_its_own_files(run, tmp_path):
    save(tmp_path / "copy" / f"{NAME}-20", -1)
    (tmp_path / "copy/checkpoint").write_text(f'model_checkpoint_path: "{run}/{NAME}-20"')
    assert step_of(tmp_path / "copy") == -1
    (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{run.name}/{NAME}-9"')
    assert step_of(tmp_path) == 9


def test_a_step_that_is_gone(run):
    save(run / "other-999", 999)
    (run / "checkpoint").write_text(f'model_checkpoint_path: "{NAME}-500"')
    with pytest.warns(tfutil.NetworkWarning, match=r"-500', which is gone. Using .*-100'"):
        assert step_of(run) == 100
    with pytest.raises(tfutil.Error, match=r"No such file.*Did you mean"):
        step_of(run / f"{NAME}-500")


def test_without_a_state_file(run):
    (run / "checkpoint").unlink()
    with pytest.warns(tfutil.NetworkWarning, match="Using the newest"):
        assert step_of(run) == 100


@pytest.mark.parametrize("state", [None, 'model_checkpoint_path: "gone-1"'])
def test_unrelated_prefixes_are_listed(tmp_path, state):
    for name in ("resnet_50.ckpt", "resnet_101.ckpt"):
        save(tmp_path / name, 0)
    (tmp_path / "checkpoint").write_text(state) if state else (tmp_path / "checkpoint").unlink()
    with pytest.raises(tfutil.Error, match=r"unrelated.*resnet_101.ckpt, resnet_50.ckpt"):
        step_of(tmp_path)


def test_v1_paths(tmp_path):
    entries = [[("step", "", np.array(5))], [("w", "", np.ones(2))]]
    tf_save_shards(tmp_path / "m-5", entries, version=1)
    (tmp_path / "m-5.meta").touch()
    for name in ("", "m-5", "m-5.meta", "m-5-00001-of-00002", "m-5-?????-of-00002"):
        assert get_checkpoint_path(tmp_path / name) == str(tmp_path / "m-5-?????-of-00002")
    tf_save(tmp_path / "m-10", [("step", "", np.array(10))], version=1)
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/x/m-5-?????-of-00002"')
    assert (step_of(tmp_path), step_of(tmp_path / "m-10.meta")) == (5, 10)
    assert [step_of(path) for path, _ in get_all_checkpoints(tmp_path, "m")] == [5, 10]


def test_all_checkpoints_of_a_prefix(run):
    for name in ("model-3", "model-best", "model-ema-4"):
        save(run / name, 0)
    expected = [(str(run / f"{NAME}-{step}.index"), step) for step in (9, 20, 100)]
    assert get_all_checkpoints(run, NAME) == expected
    assert get_all_checkpoints(str(run)) == [(str(run / "model-3.index"), 3)]


def test_paths_that_lead_nowhere(run, tmp_path):
    (run / f"{NAME}-9.index").unlink()
    for path, problem in (
        (run / f"{NAME}-9", r"-9\.index is missing"),
        (run / f"{NAME}-9.data-00000-of-00001", r"-9\.index is missing"),
        (tmp_path, "holds no checkpoint. Try one of its folders: my"),
        (tmp_path / "absent" / "m", "No such file"),
        ("gs://bucket/m", "is a URL"),
        ("", "not a path"),
    ):
        with pytest.raises(tfutil.Error, match=problem):
            step_of(path)
