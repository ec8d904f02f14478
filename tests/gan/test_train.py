"""`torchtfutil train`, from end to end."""

import socket
import sys

import numpy as np
import pytest
from PIL import Image
from support import (
    FIXTURES,
    assert_same_variables,
    finish,
    fixture_network,
    launch,
    read_events,
    start,
)

import torchtfutil as tfutil
from torchtfutil.cli.main import main
from torchtfutil.gan import snapshots
from torchtfutil.gan.players import Players, cast

KILLED = FIXTURES.parent / "killed_training.py"
SHORT = ["--kimg", 0.096, "--batch", 8, "--snapshot-kimg", 0.032, "--log-kimg", 0.048]
GROWING = ["--generator", "growing.generator", "--discriminator", "critics.growing"]
GROWING += ["--lod-hold-kimg", 0.024, "--lod-fade-kimg", 0.032, "--loss", "wgan-gp"]
TORCH = ["--generator", "torch_networks.Painter", "--discriminator", "torch_networks.linear_judge"]


@pytest.fixture
def data(tmp_path):
    images = np.random.randint(256, size=[21, 3, 8, 12]).astype(np.uint8)
    np.savez(tmp_path / "data.npz", images=images, labels=np.arange(21) % 2)
    return ["--data", tmp_path / "data.npz"]


@pytest.fixture
def pair(tmp_path, styled):
    critic = tfutil.Network("D", "critics.conditional")
    tfutil.save((styled, critic), tmp_path / "pair")
    return ["--fine-tune", tmp_path / "pair"]


def final(folder):
    return tfutil.load(folder / "network-final.safetensors", trust=True)


def assert_same_runs(a, b):
    for ours, theirs in zip(final(a), final(b), strict=True):
        assert_same_variables(ours, theirs)


def test_fine_tuning_writes_snapshots_grids_and_summaries(command, data, pair, tmp_path):
    out = tmp_path / "run"
    assert "kimg 0.1  G loss" in command("train", *pair, *data, *SHORT, "--out", out)
    assert sorted(snapshots.in_folder(out)) == [32, 64, 96]
    for name in ("reals.png", "fakes-000000000.png", "fakes-000000096.png"):
        with Image.open(out / name) as grid:
            assert grid.size == (120, 48)
    events = read_events(out)
    assert [each.step for each in events.Scalars("Loss/G")] == [48, 96]
    assert events.Scalars("TrainD/learning_rate")[0].value == pytest.approx(0.002 * 16 / 17)
    assert [each.step for each in events.Scalars("Loss/r1_penalty")] == [48]
    assert len(events.Images("Samples")) == 3

    snapshot, before = (
        tfutil.load(out / "snapshot-000000096.safetensors"),
        fixture_network("styled"),
    )
    moved = {
        role: np.abs(
            snapshot[role].get_var("Painter/start") - before.get_var("Painter/start")
        ).max()
        for role in ("G", "Gs")
    }
    assert moved["Gs"] > 0.8 * moved["G"] > 0  # even in so short a run, Gs follows G
    assert_same_variables(snapshot["Gs"], final(out)[2])
    assert "from Gs" in command(
        "generate", out / "snapshot-000000096.safetensors", "--seeds", 0, "--class", 0, "--out", out
    )
    command("train", *pair, *data, *SHORT, "--out", out, error="--resume")


def test_new_networks_with_a_lod_grow(command, data, tmp_path):
    command("train", *GROWING, *data, *SHORT, "--out", tmp_path, "--log-kimg", 0.008)
    lods = [each.value for each in read_events(tmp_path).Scalars("Progress/lod")]
    assert lods == [1, 1, 1, 1, 0.75, 0.5, 0.25, 0, 0, 0, 0, 0]
    halfway = tfutil.load(tmp_path / "snapshot-000000064.safetensors")
    # The optimizers start afresh when the fade ends, in the step before this snapshot.
    assert halfway["training"]["optimizers"]["G"]["slots"][0]["beta2_power"] == 0.99
    assert tfutil.load(tmp_path / "snapshot-000000032.safetensors")["Gs"].get_var("lod") == 1


@pytest.mark.parametrize(
    "options",
    [
        [*GROWING, "--mirror"],
        [*TORCH, "--conditional", "--accumulate", 2, "--r1-interval", 3, "--precision", "float16"],
    ],
)
def test_resuming_gives_the_unbroken_run(command, data, tmp_path, options):
    command("train", *options, *data, *SHORT, "--out", tmp_path / "whole")
    command("train", *options, *data, *SHORT, "--out", tmp_path / "parts", "--kimg", 0.04)
    command("train", "--resume", tmp_path / "parts", "--kimg", 0.072, "--trust")
    command("train", *options, *data, *SHORT, "--resume", tmp_path / "parts")
    assert_same_runs(tmp_path / "whole", tmp_path / "parts")


def test_accumulation_gives_the_step_of_the_whole_batch(command, data, tmp_path):
    def train(rounds):
        out = tmp_path / str(rounds)
        options = ["--kimg", 0.008, "--batch", 8, "--accumulate", rounds, "--out", out]
        options += ["--augment", "none"]
        command("train", "--generator", "torch_networks.plain_painter", *TORCH[2:], *data, *options)
        state = snapshots.read(out / "snapshot-000000008.safetensors").state
        return state["optimizers"]["D"]["slots"][0]["v"].numpy()

    np.testing.assert_allclose(train(4), train(1), rtol=1e-4)


def test_two_ranks_killed_four_times_restart_and_end_with_the_unbroken_runs_weights(
    data, pair, tmp_path
):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    options = ["train", *pair, *data, *SHORT, "--r1-interval", 3, "--pl-weight", 2]
    options += ["--augment-strength", 0.5, "--augment-kimg", 0.4, "--out"]
    finish(launch(2, "-m", "torchtfutil", *options, whole))
    deaths = "early:1:1,snapshot:0:2,early:1:2,polite:1:1"
    output = finish(launch(2, "--max-restarts=4", KILLED, deaths, *options, broken, forked=True))
    for rank, images in [(1, 64), (0, 72)]:
        lost = f"Rank {rank} has lost contact with another, which has died or stopped."
        assert f"{lost} The run is saved at {images} images" in output
    assert "Stopped by SIGTERM. The run is saved at 80 images" in output
    assert not list(broken.glob(".*tmp*"))
    assert_same_runs(whole, broken)


def test_a_rank_exits_by_itself_when_another_dies(data, pair, tmp_path):
    """As across machines, where no one launcher can stop both."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        group = [
            "env",
            "MASTER_ADDR=127.0.0.1",
            f"MASTER_PORT={probe.getsockname()[1]}",
            "WORLD_SIZE=2",
        ]
    script = [
        sys.executable,
        KILLED,
        "step:1:2",
        "train",
        *pair,
        *data,
        *SHORT,
        "--out",
        tmp_path,
    ]
    survivor, victim = (start([*group, f"RANK={rank}", *script]) for rank in (0, 1))
    finish(victim, succeeds=False)
    assert "The run is saved at 16 images" in finish(survivor, succeeds=False)


def test_snapshot_version_1_still_resumes(command, data, tmp_path):
    snapshot = FIXTURES / "snapshot_v1.safetensors"
    command("train", "--resume", snapshot, *data, "--out", tmp_path, "--kimg", 0.024)
    state = snapshots.read(tmp_path / "snapshot-000000024.safetensors").state
    assert state["progress"]["steps"] == 3
    assert state["optimizers"]["G"]["slots"][0]["beta2_power"] == pytest.approx(0.99**3)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (["--batch", 9, "--accumulate", 2], "multiple of 2"),
        (["--kimg", 0], "--kimg must be more than 0"),
        (["--initial-resolution", 4], "no lod"),
        (["--generator", "x"], "either --fine-tune"),
        (["--latent-size", 4], "for use with --generator"),
        (["--data", "absent"], "Cannot read the training set"),
        (["--resume", FIXTURES / "styled.pkl"], "not a training snapshot"),
        (["--resume", FIXTURES.parent], "holds no snapshot"),
    ],
)
def test_bad_options_write_nothing(command, data, pair, tmp_path, options, error):
    command("train", *pair, *data, *SHORT, "--out", tmp_path / "run", *options, error=error)
    assert not (tmp_path / "run").exists()


def test_damage_or_changes_in_the_data_cost_neither_the_run_nor_its_classes(
    command, pair, tmp_path
):
    for index in range(40):
        path = tmp_path / "set" / ("cat", "dog")[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.randint(256, size=[8, 12, 3]).astype(np.uint8)).save(path)
    out, options = tmp_path / "run", [*pair, *SHORT, "--data", tmp_path / "set"]
    command("train", *options, "--out", tmp_path / "set/run", error="inside")
    command("train", *options, "--out", out, "--labels", "any.npy", error="order of --labels")
    command("train", *options, "--out", out, "--kimg", 0.008)
    path.write_bytes(path.read_bytes()[:-50])
    command("train", "--resume", out, "--kimg", 1, error="39.png: image file is truncated")
    path.unlink()
    with pytest.raises(tfutil.NetworkWarning, match="had 40 images and now has 39"):
        main(["train", "--resume", str(out), "--traceback"])
    (tmp_path / "set/cat").rename(tmp_path / "set/fox")
    command("train", "--resume", out, error="were cat, dog, but are now dog, fox")


def test_fine_tuning_thaws_only_a_network_that_was_saved_wholly_frozen(tmp_path):
    sizes = {"latent_size": 2, "label_size": 0, "num_channels": 3}
    G = tfutil.Network("G", TORCH[1], input_shapes=[[None, 2], [None, 0]], **sizes)
    D = tfutil.Network("D", "torch_networks.Judge", input_shapes=[[None, 3, 8, 12]])
    G.module.body[0].requires_grad_(False)
    D.module.requires_grad_(False)
    tfutil.save((G, D), tmp_path / "pair")
    team = Players(*cast(tfutil.load(tmp_path / "pair", trust=True), "pair", []))
    assert [each.requires_grad for each in team.G.module.parameters()] == [False, False, True, True]
    assert [each.requires_grad for each in team.D.module.parameters()] == [True, True]


def test_resuming_refuses_other_networks_and_other_runs_folders(command, data, tmp_path):
    a, b, options = tmp_path / "a", tmp_path / "b", [*TORCH, *data, *SHORT]
    command("train", *options, "--out", a, "--conditional")
    command("train", *options, "--out", b, "--kimg", 0.008)
    command("train", "--resume", a, error="Repeat the first run's --generator")
    command("train", "--resume", a, *options, error="was built with")
    command("train", "--resume", a, "--out", b, "--trust", error="holds another run")
    command("train", "--resume", a / "snapshot-000000032.safetensors", error="later snapshots")


def test_a_grown_run_does_not_shrink_when_resumed(command, data, tmp_path):
    command("train", *GROWING, *data, *SHORT, "--out", tmp_path)
    command("train", "--resume", tmp_path, "--kimg", 0.104, "--lod-hold-kimg", 9)
    assert final(tmp_path)[0].get_var("lod") == 0


def test_a_run_that_only_skips_is_an_error(command, data, tmp_path):
    options = [
        "--generator",
        "growing.generator",
        "--discriminator",
        "critics.broken",
        "--batch",
        2,
    ]
    assert "skipped 100%" in command(
        "train", *options, *data, "--out", tmp_path, "--log-kimg", 0.05, error="D are not finite"
    )
    assert not (tmp_path / "network-final.safetensors").exists()


def test_a_discriminator_that_cannot_use_the_label_is_pointed_out(styled, critic):
    with pytest.warns(tfutil.NetworkWarning, match="neither takes nor predicts"):
        Players(styled, critic, styled.clone())
