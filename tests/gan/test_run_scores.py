"""`train --metrics`."""

import json
import signal

import numpy as np
import pytest
from judge_support import metric_pickle, pixels
from support import assert_same_variables, read_events

import torchtfutil as tfutil
from torchtfutil.judging.generated_images import GeneratedImages

pytestmark = pytest.mark.filterwarnings("ignore:FID comes out too high")
METRICS = ["--metrics", "fid,ppl", "--features", "features.pkl", "--num-images", 10]


@pytest.fixture
def train(tmp_path, monkeypatch, styled, command):
    monkeypatch.chdir(tmp_path)
    metric_pickle(tmp_path / "features.pkl")
    np.savez("data.npz", images=pixels(21, 3, 8, 12), labels=np.arange(21) % 2)
    tfutil.save((styled, tfutil.Network("D", "critics.conditional")), "pair")
    options = ["--fine-tune", "pair", "--data", "data.npz", "--batch", 4, "--augment", "none"]
    options += ["--kimg", 0.008, "--snapshot-kimg", 0.004, "--pl-weight", 0]
    return lambda *more, **kwargs: command("train", *options, *more, **kwargs)


def recorded(path):
    return [json.loads(line) for line in (path / "metrics.jsonl").read_text().splitlines()]


def test_scores_are_recorded_and_change_nothing(train, command, tmp_path, monkeypatch):
    printed = train("--out", "judged", *METRICS)
    train("--out", "plain")
    finals = (tfutil.load(f"{each}/network-final.safetensors") for each in ("judged", "plain"))
    for ours, theirs in zip(*finals, strict=True):
        assert_same_variables(ours, theirs)

    lines = recorded(tmp_path / "judged")
    assert [each["kimg"] for each in lines] == [0, 0, 0.004, 0.004, 0.008, 0.008]
    events = read_events(tmp_path / "judged").Scalars("Metrics/fid")
    assert [each.value for each in events] == pytest.approx([x["value"] for x in lines[::2]])
    line = f"(10 images against 21 real ones; {tmp_path / 'features.pkl'})"
    assert printed.count(line) == (tmp_path / "judged" / "log.txt").read_text().count(line) == 3
    assert printed.count("FID comes out too high") == 1

    again = command("metrics", "judged", *METRICS, "--json").splitlines()  # with the run's data
    assert [json.loads(x)["value"] for x in again] == pytest.approx([x["value"] for x in lines[4:]])
    monkeypatch.chdir("plain")
    command("train", "--resume", "../judged", "--kimg", 0.012)
    assert recorded(tmp_path / "judged")[:-2] == lines


def test_a_bad_feature_network_fails_before_the_run(train, tmp_path):
    metric_pickle(tmp_path / "features.pkl", pairs=True)
    train("--out", "run", *METRICS, error="gives no features")
    train("--out", "run", *METRICS[2:], error="--features needs --metrics")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("is_told_to_stop", [False, True])
def test_a_later_failure_does_not_stop_the_run_but_a_signal_does(
    train, tmp_path, monkeypatch, is_told_to_stop
):
    take, calls = GeneratedImages.take, []

    def failing(images, numbers):
        calls.extend([numbers] * (len(numbers) > 1))
        if len(calls) == 2 and len(numbers) > 1:
            if not is_told_to_stop:
                raise MemoryError
            signal.raise_signal(signal.SIGTERM)
        return take(images, numbers)

    monkeypatch.setattr(GeneratedImages, "take", failing)
    train("--out", "run", *METRICS, error="Stopped by SIGTERM" if is_told_to_stop else None)
    assert "no metrics: " in (tmp_path / "run" / "log.txt").read_text()
    assert {x["kimg"] for x in recorded(tmp_path / "run")} == {0, 0 if is_told_to_stop else 0.008}
