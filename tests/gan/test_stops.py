"""What becomes of a run that is stopped, diverges, cannot log, or meets another in its folder."""

import errno
import io
import itertools
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import assert_same_variables
from torch import nn

import torchtfutil as tfutil
from torchtfutil.base import files, picture_writer
from torchtfutil.cli.main import main
from torchtfutil.datasets.data import TrainingSet
from torchtfutil.gan import loop, snapshots
from torchtfutil.gan.losses import Losses
from torchtfutil.gan.trainer import Trainer

FINAL = "network-final.safetensors"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(command, tmp_path, out):
    """Four steps of 8 images, with a snapshot after every second."""
    np.save(tmp_path / "data.npy", np.random.randint(256, size=[21, 3, 8, 12]).astype(np.uint8))
    options = ["--generator", "torch_networks.Painter", "--latent-size", 2]
    options += ["--discriminator", "torch_networks.linear_judge", "--data", tmp_path / "data.npy"]
    options += ["--kimg", 0.032, "--batch", 8, "--snapshot-kimg", 0.016, "--out", out]
    return lambda *more, **expected: command("train", *options, *more, **expected)


@pytest.fixture
def after(monkeypatch):
    """Has `action` follow the given call of a method, and get its arguments."""

    def arrange(owner, name, call, action):
        original, calls = getattr(owner, name), itertools.count(1)

        def method(*args):
            result = original(*args)
            if next(calls) == call:
                action(*args)
            return result

        method.__name__ = name
        monkeypatch.setattr(owner, name, method)

    return arrange


def raising(error):
    def action(*args, **kwargs):
        raise error

    return action


def assert_ends_as_an_unbroken_run(train, out):
    train("--out", out / "whole")
    ours, whole = (tfutil.load(each / FINAL, trust=True) for each in (out, out / "whole"))
    for pair in zip(ours, whole, strict=True):
        assert_same_variables(*pair)


@pytest.mark.parametrize(
    ("owner", "name", "call", "error"),
    [
        (Losses, "generator", 4, torch.OutOfMemoryError("No room\nand details")),  # D has stepped
        (tfutil.Optimizer, "queue_updates", 9, KeyboardInterrupt()),  # so has G, but not Gs
        (TrainingSet, "batch", 5, BrokenPipeError("No data")),  # the first call is for reals.png
    ],
)
def test_any_failure_leaves_a_snapshot_of_the_last_whole_step(
    train, after, out, owner, name, call, error
):
    after(owner, name, call, raising(error))
    train(error=f". The run is saved at 24 images; use --resume {out}.")
    train("--resume", out)
    assert_ends_as_an_unbroken_run(train, out)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGHUP")
@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_hangup_leaves_a_snapshot_unless_nohup_ignores_it(train, after, out, is_ignored):
    after(Trainer, "step", 1, lambda *_: signal.raise_signal(signal.SIGHUP))
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN if is_ignored else signal.SIG_DFL)
    try:
        train(error=None if is_ignored else "Stopped by SIGHUP. The run is saved at 8 images")
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert max(snapshots.in_folder(out)) == (32 if is_ignored else 8)


def test_further_presses_of_ctrl_c_do_not_cost_the_snapshot(train, after, monkeypatch, out):
    def press(*_):
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=itertools.count(0, 5).__next__))
    after(Trainer, "step", 1, press)
    after(TrainingSet, "identity", 1, lambda *_: (press(), press()))  # while it is being written
    train(error="Stopped by SIGINT. The run is saved at 8 images")
    assert list(snapshots.in_folder(out)) == [8]


def test_a_snapshot_that_cannot_be_written_names_the_last(train, after, monkeypatch, out):
    full = raising(tfutil.Error("The disk is full."))
    after(Trainer, "step", 3, lambda *_: monkeypatch.setattr(snapshots, "save", full))
    train(error=f"The disk is full. Go on from the last with --resume {out}.")


@pytest.mark.filterwarnings("always::torchtfutil.NetworkWarning")
def test_failures_of_logging_do_not_stop_training(train, monkeypatch, out):
    from torch.utils.tensorboard import SummaryWriter

    class Closed(io.StringIO):
        write = raising(BrokenPipeError(errno.EPIPE, "Broken pipe"))

    for owner, name in [(picture_writer, "save_png"), (SummaryWriter, "add_scalar")]:
        monkeypatch.setattr(owner, name, raising(OSError("No space")))
    with monkeypatch.context() as streams:
        streams.setattr(sys, "stdout", Closed())
        streams.setattr(sys, "stderr", io.StringIO())
        train("--log-kimg", 0.008)
        assert sys.stderr.getvalue().count("Training goes on, but could not write") == 3
        streams.setattr(sys, "stderr", Closed())
        train("--resume", out, "--kimg", 0.04)
    assert max(snapshots.in_folder(out)) == 40
    assert (out / FINAL).exists()


@pytest.mark.parametrize(
    ("options", "sign"),
    [
        (["--learning-rate", 1e9], "the weights of G have grown"),
        (["--learning-rate", 1e9, "--kimg", 0.008], "the weights of G have grown"),
        (["--learning-rate", 1e9, "--precision", "float16", "--loss", "wgan-gp"], "diverged"),
        (["--learning-rate", 1e4, "--kimg", 0.008], "have grown"),
    ],
)
def test_a_run_that_diverges_at_once_writes_no_networks(train, out, options, sign):
    train(*options, error=sign)
    assert not list(out.glob("*.safetensors"))
    train()  # as the error advises


@pytest.mark.parametrize(
    ("role", "name", "factor", "sign"),
    [
        ("D", "weight", torch.nan, "the weights of D are not finite"),
        ("Gs", "body.0.bias", torch.inf, "the weights of Gs are not finite"),
        ("G", "body.1.running_var", torch.inf, "the statistics of G are not finite"),
    ],
)
@pytest.mark.parametrize("is_stopped", [False, True])
def test_divergence_names_the_last_good_snapshot(
    train, after, out, role, name, factor, sign, is_stopped
):
    def spoil(trainer, batch):
        getattr(trainer.players, role).vars[name].data.mul_(factor)
        if is_stopped:
            signal.raise_signal(signal.SIGTERM)

    after(Trainer, "step", 3 if is_stopped else 4, spoil)
    good = out / "snapshot-000000016.safetensors"
    train(error=f"{sign}. The last good snapshot is {good}; use --resume {out} with a lower")
    assert list(out.glob("*.safetensors")) == [good]


def test_samples_may_blow_up_while_the_weights_stay_small(train, after, monkeypatch, out):
    def forward(self, x):
        return 1e5 * x.view(-1, 3, 8, 12)

    after(Trainer, "step", 4, lambda *_: monkeypatch.setattr(nn.Unflatten, "forward", forward))
    train(error="the samples of G have grown")
    assert list(snapshots.in_folder(out)) == [16]


@pytest.mark.parametrize(("kimg", "steps"), [(0.008, "1 step"), (0.8, "50 steps")])
def test_a_loss_whose_steps_are_all_skipped_is_divergence(train, monkeypatch, out, kimg, steps):
    def r1(self, reals, labels):
        return self.players.judge(reals, labels)[0].mean() * torch.nan

    monkeypatch.setattr(Losses, "r1", r1)
    options = ["--kimg", kimg, "--snapshot-kimg", 1, "--r1-interval", 1]
    train(*options, error=f"the gradients of the r1 loss were not finite in {steps} in a row")
    assert not list(out.glob("*.safetensors"))


def test_a_second_run_is_kept_out_of_the_folder(train, after, out):
    def intrude(*_):
        with pytest.raises(SystemExit, match="Another run is training in"):
            main(["train", "--resume", str(out), "--trust"])

    after(Trainer, "step", 3, intrude)
    train()
    assert_ends_as_an_unbroken_run(train, out)


def test_only_the_runs_own_final_networks_are_replaced(train, out):
    train()
    train("--resume", out, "--kimg", 0.04)
    G, D, Gs = tfutil.load(out / FINAL, trust=True)
    D.set_var("weight", D.get_var("weight") + 1)
    tfutil.save((G, D, Gs), out / FINAL)
    train("--resume", out, "--kimg", 0.048, error="Rename that file")
    (out / FINAL).rename(out / "mine.safetensors")
    train("--resume", out, "--kimg", 0.048)


def test_resuming_clears_only_our_temporary_files(train, out):
    train("--kimg", 0.016)
    killed = files.atomic_write(out / "any")  # kept, so that it does not clear up itself
    ours = [killed.__enter__(), out / ".tmpAb12Cd"]
    ours[1].write_bytes((out / FINAL).read_bytes()[:500])
    others = [out / name for name in (".tmpbackup", ".notes.tmp", "a.tmp")]
    for each in others:
        each.write_text("Mine")
    train("--resume", out)
    assert [each.exists() for each in ours + others] == [False] * 2 + [True] * 3


def test_a_restart_resumes_only_the_run_of_its_own_launch(train, after, monkeypatch, out):
    def attempt(count, *options, **expected):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(count))
        return train(*options, **expected)

    after(Trainer, "step", 3, raising(RuntimeError("Lost")))
    attempt(0, error="saved at 24")
    attempt(1, "--seed", 1, error="holds another run")
    assert "snapshot-000000016" not in attempt(1)
    for count in (0, 1):
        attempt(count, error="holds another run")
