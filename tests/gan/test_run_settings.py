"""`tfutil.train`: its defaults, its regularisers, and what it shows of a run."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import FIXTURES, assert_close, assert_same_variables, read_events
from torch import nn
from torch_networks import Judge, Painter, linear_judge

import torchtfutil as tfutil
from torchtfutil.base import process_group
from torchtfutil.gan import defaults, log, snapshots
from torchtfutil.gan.losses import Losses
from torchtfutil.gan.path_lengths import PathLengths
from torchtfutil.gan.players import Players
from torchtfutil.gan.settings import Settings
from torchtfutil.gan.trainer import Trainer, kept_share


class Styled(nn.Module):
    """In training, its second layer gets another sample's style."""

    def __init__(self, height=8, width=12):
        super().__init__()
        self.mapping, self.shape = nn.Linear(2, 4), (3, height, width)
        paint = nn.Linear(8, 3 * height * width)
        self.synthesis = nn.Sequential(nn.Flatten(), paint, nn.Tanh(), nn.Unflatten(1, self.shape))

    def forward(self, latents):
        w = self.mapping(latents)
        return self.synthesis(torch.stack([w, w.roll(int(self.training), 0)], 1))


def deep_judge():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Conv2d(2, 2, 3), nn.Flatten(), nn.Linear(64, 1))


def team_of(module):
    G = tfutil.Network("G", module, input_shapes=[[None, 2]])
    return Players(G, tfutil.Network("D", linear_judge, input_shapes=[G.output_shape]), G)


@pytest.fixture
def data(tmp_path):
    images = np.random.randint(256, size=[21, 3, 8, 12]).astype(np.uint8)
    np.savez(tmp_path / "data.npz", images=images, labels=np.arange(21) % 2)
    return tmp_path / "data.npz"


@pytest.fixture
def train(data, tmp_path):
    def call(name="run", **options):
        usual = {"generator": Styled, "discriminator": deep_judge, "latent_size": 2}
        usual |= {"data": data, "kimg": 0.032, "batch": 4}
        return tfutil.train(tmp_path / name, **usual | options)

    return call


def state_of(folder):
    return snapshots.read(folder).state


def suited(side=256, count=5000, is_new=False, **given):
    team = SimpleNamespace(image_shape=(3, side, side), grows=True)
    return defaults.suited({"data": "", **given}, team, count, is_new)


def test_defaults_follow_the_resolution_the_data_and_the_length():
    sides = [suited(side) for side in (32, 256, 1024)]
    assert [(x.batch, x.penalty, x.ema_kimg) for x in sides] == [
        (32, 0.1, 10),
        (16, 0.82, 5),
        (4, 52, 1.25),
    ]
    assert suited(32, count=40).batch == 16
    assert [suited(count=count).augment for count in (40, 200_000)] == ["ada", "none"]
    critic = suited(loss="wgan-gp")
    assert (critic.augment, critic.penalty) == ("none", 10)
    runs = [{"is_new": True, "kimg": 9000}, {}, {"count": 400}, {"kimg": 50}, {"kimg": 1}]
    assert [suited(**each).augment_kimg for each in runs] == [500, 100, 40, 10, 3.2]
    assert (suited(1024, batch=32).accumulate, suited(32, batch=64).accumulate) == (8, 1)
    for kimg, expected in [(2, (0.1, 0.2, 1)), (200, (1, 10, 20)), (9000, (1, 50, 50))]:
        x = Settings("", kimg=kimg).scheduled()
        assert (x.log_kimg, x.preview_kimg, x.snapshot_kimg) == expected


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 24])
def test_default_batches_are_valid(monkeypatch, ranks):
    monkeypatch.setattr(process_group, "get_world_size", lambda: ranks)
    for side in (4, 48, 300, 1024, 4096):
        for count in (1, 40, 10**6):
            for given in ({}, {"accumulate": 3}, {"batch": 24 * ranks}):
                found = suited(side, count, **given)
                rows = found.batch / ranks / found.accumulate
                assert rows % 4 == 0
                assert rows <= max(4096 / side, 4)


def test_the_half_life_of_the_average_ramps_up():
    settings = Settings("", batch=10, ema_kimg=1, ema_rampup=0.05)
    shares = [kept_share(settings, images) for images in (0, 200, 20_000, 90_000)]
    assert shares == pytest.approx([0, 0.5, 0.5**0.01, 0.5**0.01])


def test_path_lengths_are_by_the_mixed_styles():
    team, seen = team_of(Styled()), []
    paths, module = PathLengths(team), team.G.module
    module.mapping.requires_grad_(False)
    with module.synthesis.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        torch.manual_seed(1)
        got = paths.of(torch.zeros(3, 0), tfutil.Optimizer(use_loss_scaling=True))
    torch.manual_seed(1)
    w = module.mapping(torch.randn(3, 2))
    w, noise, paint = torch.cat([w, w.roll(1, 0)], 1), torch.randn(3, 288), module.synthesis[1]
    assert torch.equal(seen[0].flatten(1), w)
    slopes = (noise / 96**0.5 * (1 - paint(w).tanh() ** 2)) @ paint.weight
    expected = (slopes.square().sum(1) / 2).sqrt()
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(each.sum(), paint.weight)[0] for each in (got, expected)))


def test_the_path_length_penalty_is_on_only_where_it_applies(train, tmp_path):
    plain = nn.Sequential(nn.Linear(2, 4096), nn.Unflatten(1, (1, 64, 64)))
    for module, weight in [(Styled(64, 64), 2), (Styled(), 0), (plain, 0)]:
        assert defaults.suited({"data": ""}, team_of(module), 9, True).pl_weight == weight
    with pytest.raises(tfutil.Error, match=r"no synthesis network.* Use --pl-weight 0"):
        train(generator=Painter, pl_weight=2)
    assert not (tmp_path / "run").exists()


def test_the_path_length_penalty_starts_from_the_generators_own_mean(train, tmp_path, monkeypatch):
    def lengths(self, labels, optimizer):
        return self._players.G.module.mapping.bias.sum() * 0 + torch.tensor(next(coming))

    coming = iter([[0.0, 0], [4.0, 6], [7.0, 11]])  # the first is for the trial
    monkeypatch.setattr(PathLengths, "of", lengths)
    train(pl_weight=2, log_kimg=0.016)
    events = read_events(tmp_path / "run")
    assert [each.value for each in events.Scalars("Loss/pl_penalty")] == [1, 8]
    assert events.Scalars("TrainG/learning_rate")[0].value == pytest.approx(0.002 * 4 / 5)
    assert state_of(tmp_path / "run")["progress"]["mean_path_length"] == 7


def test_every_loss_sees_augmented_images():
    class Doubler(tfutil.Augmenter):
        def forward(self, images):
            return 2 * images

    team = team_of(Styled(2, 2))
    team.fakes = lambda labels: torch.ones(len(labels), 3, 2, 2)
    batch = torch.full([3, 3, 2, 2], 2.0), torch.zeros(3, 0)
    r1, wgan = (Losses(team, kind, 10, tfutil.Optimizer(), Doubler()) for kind in ("r1", "wgan-gp"))
    fake, real, slope = 3, 6, 12**0.5 / 8
    assert wgan.generator(*batch).item() == -fake
    expected = fake - real + 10 * (slope - 1) ** 2 + 0.001 * real**2
    assert wgan.discriminator(*batch).item() == pytest.approx(expected)
    assert r1.r1(*batch).item() == pytest.approx(5 * (2 * slope) ** 2)


def test_frozen_layers_stay_still_only_for_that_run(train, tmp_path):
    first = train(kimg=0.004)
    again = {"generator": None, "discriminator": None, "latent_size": None}
    _, D, _ = train("second", fine_tune=first, freeze_d=2, **again)
    is_same = [torch.equal(x, first[1].vars[name]) for name, x in D.vars.items()]
    assert is_same == [True] * 4 + [False] * 2
    stored = tfutil.load(tmp_path / "second/network-final.safetensors", trust=True)[1]
    assert all(each.requires_grad for each in stored.vars.values())
    with pytest.raises(tfutil.Error, match="--freeze-d below 3"):
        train("third", freeze_d=3)


@pytest.mark.parametrize("loss", ["r1", "wgan-gp"])
def test_a_failed_step_and_resuming_give_the_unbroken_run(train, tmp_path, monkeypatch, loss):
    options = {"augment_strength": 0.5, "augment_kimg": 0.2, "pl_weight": 2, "pl_interval": 3}
    options |= {"freeze_d": 1, "loss": loss, "batch": 8, "accumulate": 2, "kimg": 0.08}
    whole, adapt = train("whole", **options), Trainer._adapt

    def fail(trainer):
        adapt(trainer)
        if trainer.progress.steps == 3:  # the strength and the mean length have just moved
            raise RuntimeError("Lost")

    with monkeypatch.context() as patch, pytest.raises(tfutil.Error, match="saved at 24"):
        patch.setattr(Trainer, "_adapt", fail)
        train(**options)
    for pair in zip(whole, train(resume=tmp_path / "run", **options), strict=True):
        assert_same_variables(*pair)
    reached = state_of(tmp_path / "run")["augmenter"]
    assert reached == state_of(tmp_path / "whole")["augmenter"]
    assert reached["strength"] != 0.5


def test_resuming_keeps_the_settings_but_for_those_given(train, tmp_path):
    out = tmp_path / "run"
    train(augment="fixed", augment_strength=0.25, kimg=0.016)
    first = state_of(out)["settings"]
    tfutil.train(resume=out, trust=True, kimg=0.02)
    assert state_of(out)["settings"] == first | {"kimg": 0.02}
    assert first["snapshot_kimg"] is None  # so that it follows a higher kimg
    tfutil.train(resume=out, trust=True, kimg=0.024, augment="ada", augment_strength=0.5)
    assert state_of(out)["augmenter"]["strength"] == 0.5
    tfutil.train(resume=out, trust=True, kimg=0.028, augment="none", loss="wgan-gp")
    assert (state_of(out)["augmenter"]["strength"], state_of(out)["settings"]["penalty"]) == (0, 10)
    with pytest.raises(tfutil.Error, match="--augment-target would do nothing"):
        tfutil.train(resume=out, trust=True, kimg=1, augment_target=0.5)


def test_a_finished_run_asks_for_a_higher_kimg(train, tmp_path):
    ended, final = train(), tmp_path / "run/network-final.safetensors"
    final.unlink()
    with pytest.warns(tfutil.NetworkWarning, match="raise --kimg above 0.032"):
        train(resume=tmp_path / "run")
    assert_same_variables(tfutil.load(final, trust=True)[0], ended[0])


def test_a_version_1_snapshot_goes_on_without_what_it_lacked(data, tmp_path):
    snapshot = FIXTURES / "snapshot_v1.safetensors"
    G, _, Gs = tfutil.train(tmp_path / "run", resume=snapshot, data=data, kimg=0.024)
    before, state = tfutil.load(snapshot), state_of(tmp_path / "run")
    kept = before["training"]["settings"] | {"data": str(data), "kimg": 0.024}
    off = {"augment": "none", "pl_weight": 0, "freeze_d": 0, "preview_kimg": 50}
    assert state["settings"].items() >= (kept | off).items()
    for name, x in G.trainables.items():
        assert torch.equal(Gs.vars[name], before["Gs"].vars[name].lerp(x, 1 - 0.5 ** (8 / 10_000)))


def test_a_version_2_snapshot_goes_on_with_all_its_state(data, tmp_path):
    snapshot = FIXTURES / "snapshot_v2.safetensors"
    tfutil.train(tmp_path / "run", resume=snapshot, data=data, kimg=0.024)
    before, state = tfutil.load(snapshot)["training"], state_of(tmp_path / "run")
    given = {"data": str(data), "kimg": 0.024}
    assert state["settings"].items() >= (before["settings"] | given).items()
    assert (before["augmenter"]["steps"], state["augmenter"]["steps"]) == (1, 2)
    assert state["augmenter"]["strength"] == before["augmenter"]["strength"] != 0.5
    assert state["progress"]["mean_path_length"] == before["progress"]["mean_path_length"] > 0
    assert state["data"] == before["data"]


def test_a_run_shows_how_it_goes(train, tmp_path, capsys, monkeypatch):
    def step(trainer, batch):
        clock.now += 3000 if trainer.progress.steps else 10**6
        original(trainer, batch)

    clock, original, out = SimpleNamespace(now=0), Trainer.step, tmp_path / "run"
    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(log, "perf_counter", lambda: clock.now)
    train(log_kimg=0.012, preview_kimg=0.016, ema_rampup=0)
    printed = capsys.readouterr().out
    assert "--batch 4 --accumulate 1" in printed
    assert "--augment ada --augment-target 0.6" in printed
    assert re.findall("time left (.*)", printed) == ["4h 10m", "1h 40m", "0m 00s"]
    assert (out / "log.txt").read_text().partition("\n")[2].strip() == printed.strip()
    for prefix in ("fakes", "G-fakes"):
        assert sorted(int(x.stem[-9:]) for x in out.glob(f"{prefix}-*")) == [0, 16, 32]
    assert len({each.read_bytes() for each in out.glob("*fakes-*32.png")}) == 2
    assert list(snapshots.in_folder(out)) == [32]

    options = json.loads((out / "training_options.json").read_text())
    tfutil.train(tmp_path / "again", **options)
    ends = (tfutil.load(x / snapshots.FINAL_NAME, trust=True)[0] for x in (out, tmp_path / "again"))
    assert_same_variables(*ends)
    with pytest.raises(tfutil.Error, match="diverged"):
        train(resume=out, kimg=0.04, learning_rate=1e9)
    assert re.search(
        r"time left.*\nerror: The run has diverged", (out / "log.txt").read_text(), re.S
    )


def test_another_programs_options_are_not_replaced(train, tmp_path):
    (tmp_path / "training_options.json").write_text('{"total_kimg": 25000}')
    with pytest.raises(tfutil.Error, match="which another program wrote"):
        train(".")


class Counting(Styled):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, latents):
        self.calls += 1
        return super().forward(latents)


def test_previews_and_the_callers_state_do_not_change_a_run(train):
    seldom = train("seldom", generator=Counting, discriminator=Judge)
    with torch.no_grad():
        often = train(generator=Counting, discriminator=Judge, preview_kimg=0.004)
    for pair in zip(seldom, often, strict=True):
        assert_same_variables(*pair)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"kimgs": 1}, "Did you mean 'kimg'"),
        ({"batch": 4.5}, "batch must be of type int"),
        ({"data": np.zeros(3)}, "data must be a path"),
        ({"augment": "on"}, "must be one of ada, fixed, none"),
        ({"augment": "fixed"}, "needs --augment-strength"),
        ({"augment_strength": 2}, "from 0 to 1"),
        ({"augment_target": 1}, "below 1"),
        ({"augment_kinds": ["blit", "colour"]}, "no augmentation 'colour'"),
    ],
)
def test_bad_options_write_nothing(train, tmp_path, options, error):
    with pytest.raises(tfutil.Error, match=error):
        train(**options)
    assert not (tmp_path / "run").exists()
