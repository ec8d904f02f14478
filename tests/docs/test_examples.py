"""Runs the manual's examples, on small files under the names that its pages use."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch
import typer
from graph_support import unpack
from manual_support import ROOT, TUTORIAL, commands, examples

import torchtfutil as tfutil
from torchtfutil.cli.main import app

DEMO = ROOT / "torchtfutil" / "cli" / "demo_data" / "digits.pkl"


def pages(has_examples):
    found = [
        page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if has_examples(page)
    ]
    return pytest.mark.parametrize("page", found, ids=[page.name for page in found])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("network-snapshot", "snapshot", "ffhq", "cartoons"):
        shutil.copy(DEMO, f"{name}.pkl")
    shutil.copytree(unpack(tmp_path, "dcgan")[0] / "checkpoint", "checkpoint")
    shutil.copy(unpack(tmp_path, "cyclegan")[0] / "frozen.pb", "model.pb")
    tfutil.save_checkpoint_vars(
        {"w": np.ones(3), "w/Adam": np.ones(3)}, "train_log/model.ckpt-5000"
    )
    Path("tests").symlink_to(ROOT / "tests")
    Path("photos").mkdir()
    PIL.Image.new("RGB", (16, 12)).save("photos/first.png")


def names_that_pages_take_as_given():
    G, _, Gs = tfutil.load(DEMO)
    net = tfutil.Network("net", torch.nn.Linear(3, 1), input_shapes=[[None, 3]])
    tfutil.save(net, "model.safetensors")
    return {
        "tfutil": tfutil,
        "torchtfutil": tfutil,
        "G": G,
        "Gs": Gs,
        "base": Gs,
        "other": G,
        "net": net,
        "latents": np.ones([2, 6]),
        "steps": 2,
        "schedule": lambda step: 0.01,
        "next_batch": lambda: torch.ones(4, 3),
        "loss_of": lambda net, x: net(x).square(),
    }


@pages(lambda page: examples(page, "python"))
def test_python(page):
    scope = names_that_pages_take_as_given()
    handlers = list(tfutil.network_import_handlers)
    try:
        importlib.import_module("torchtfutil.compat.graphs.op_support")  # registers the real ops
        with mock.patch("torchtfutil.compat.ops.registry._register"):  # an example adds no op
            for text in examples(page, "python"):
                if "compat.install()" in text:  # it lasts for the whole process
                    subprocess.run([sys.executable, "-c", text], check=True)
                else:
                    exec(compile(text, page.name, "exec"), scope)
    finally:
        tfutil.network_import_handlers[:] = handlers


@pytest.mark.filterwarnings("ignore:Gs has 10 classes")
@pages(lambda page: page != TUTORIAL and commands(page))
def test_commands(page, command):
    for name, *args in commands(page):
        if name in ("train", "run"):  # one takes minutes, and the other a foreign script
            typer.main.get_command(app).commands[name].make_context(name, args)
        else:
            command(name, *args)
