"""The commands take a training snapshot: by its run's folder, by URL and by its name on the hub."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from judge_support import metric_pickle, pixels
from support import FIXTURES, assert_same_variables

import torchtfutil as tfutil

SNAPSHOT = FIXTURES / "snapshot_v1.safetensors"
IN_RUN = "run/snapshot-000000016.safetensors"


@pytest.fixture(autouse=True)
def run_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    shutil.copy(SNAPSHOT, tmp_path / IN_RUN)


@pytest.fixture
def names(server):
    server.repositories["a/b"] = {"s.safetensors": SNAPSHOT.read_bytes()}
    url = server.add("s.safetensors", SNAPSHOT.read_bytes())
    return {"folder": "run", "url": url, "hub": "hf://a/b"}


def test_it_becomes_the_pickle_of_the_old_training_loops(command, names):
    command("export", names["url"], "exported.pkl")
    command("blend", names["folder"], names["hub"], "blended.pkl")
    stored = tfutil.load(SNAPSHOT)
    for name in ("exported.pkl", "blended.pkl"):
        for role, net in zip(("G", "D", "Gs"), tfutil.load(name), strict=True):
            assert_same_variables(net, stored[role])


@pytest.mark.parametrize("place", ["folder", "url", "hub"])
def test_commands(place, names, command, server):
    model = names[place]
    np.savez("data.npz", images=pixels(8, 3, 8, 12), labels=np.arange(8) % 2)

    assert "Gs" in command("inspect", model)
    command("convert", model, "converted.safetensors")
    assert "from Gs" in command("generate", model, "--seeds", 1, "--class", 0, "--out", "drawn")
    assert "of Gs" in command("directions", model, "--count", 1, "--samples", 20, "--out", "found")
    options = ["--data", "data.npz", "--metrics", "kid", "--num-images", 4]
    features = server.add("f.pkl", metric_pickle(Path("f.pkl")).read_bytes())
    assert ": kid " in command("metrics", model, *options, "--features", features)
    project = ["drawn/seed0001.png", "--class", 0, "--steps", 1, "--perceptual", features]
    command("project", model, *project, "--out", "projected")
    assert server.downloads() == ["s.safetensors"] * (place != "folder") + ["f.pkl"]


def test_a_runs_folder_protects_the_snapshot_that_it_stands_for(command):
    command("blend", "run", SNAPSHOT, IN_RUN, "--force", error="is the input itself")


def test_runs_on_other_images_are_not_judged_by_the_first_ones(command):
    content = tfutil.load(SNAPSHOT)
    content["training"]["settings"]["data"] = "other.npz"
    tfutil.save(content, "other.safetensors")
    options = "--features", metric_pickle(Path("f.pkl"))
    command("metrics", "run", "other.safetensors", *options, error="on other.npz. Give --data")
