"""The benchmark runs. What it measures is not judged here."""

import runpy
import sys
from pathlib import Path

import torch

SCRIPTS = Path(__file__).parents[1] / "scripts"


def test_it_builds_and_runs_its_own_networks(monkeypatch, capsys, request):
    options = "--resolution 8 --width 8 --batch 1 --repeats 1 --only-peer --no-cold-starts"
    options += " --freeze --call --device cpu"
    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", True))
    monkeypatch.setattr(sys, "argv", ["benchmark.py", *options.split()])
    monkeypatch.syspath_prepend(SCRIPTS)
    runpy.run_path(str(SCRIPTS / "benchmark.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("Gs.run, batch 1") == printed.count("D(x), batch 1") == 3
    assert printed.count("frozen") == 12


def test_the_training_benchmark_runs(monkeypatch, capsys):
    options = "--batch 4 --steps 1 --photos 10 --photo-width 40 --device cpu"
    demo = SCRIPTS.parent / "torchtfutil/cli/demo_data/digits.pkl"
    monkeypatch.setattr(sys, "argv", ["benchmark_training.py", str(demo), *options.split()])
    monkeypatch.syspath_prepend(SCRIPTS)
    runpy.run_path(str(SCRIPTS / "benchmark_training.py"), run_name="__main__")
    assert capsys.readouterr().out.count("%") == 2
