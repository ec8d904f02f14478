import gc
import os
import socket

import numpy as np
import pytest
import simulated_device
import torch
from hypothesis import settings

import torchtfutil as tfutil
from torchtfutil.cli.main import main

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
pytest.register_assert_rewrite("support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", help="for tests/gpu: cuda, mps, or sim to simulate")


def pytest_configure(config):
    if not str(config.option.gpu).startswith("cuda"):
        # New sessions, threads and subprocesses would choose it, and tests expect the CPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    if config.option.gpu == simulated_device.NAME:
        simulated_device.install()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """With torch and TensorFlow imported, each full search for garbage would take seconds."""
    gc.set_threshold(50_000)
    try:
        return (yield)
    finally:
        gc.freeze()


@pytest.fixture(autouse=True)
def fresh_session():
    torch.manual_seed(0)
    np.random.seed(0)
    with tfutil.create_session({"device": "cpu"}) as session:
        yield session


@pytest.fixture(autouse=True, scope="session")
def cache_folder(tmp_path_factory):
    """Keeps the commands' records of their outputs out of the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def command(capsys):
    """Runs the command line in this process, and gives its output."""

    def call(*args, error=None):
        torch.manual_seed(0)
        with pytest.raises(SystemExit) as stop:
            main([str(each) for each in args])
        if error is None:
            assert not stop.value.code
        else:
            assert stop.value.code.startswith("error: ")
            assert error in stop.value.code
        return capsys.readouterr().out

    return call


def _network_fixture(name):
    @pytest.fixture(name=name)
    def load():
        from support import fixture_network

        return fixture_network(name)

    return load


growing, critic, styled = map(_network_fixture, ("growing", "critic", "styled"))


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A server of files that is also the hub, with empty caches in `tmp_path / "cache"`."""
    from huggingface_hub import constants
    from server_support import serving

    from torchtfutil.storage import downloader

    def on_loopback(host, *args, real=socket.getaddrinfo, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"The test tried to reach {host}.")
        return real(host, *args, **kwargs)

    with serving() as running:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, running.url)
        monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.setenv("HF_TOKEN", "hf_of_the_test")
        monkeypatch.setattr(constants, "ENDPOINT", running.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache" / "huggingface"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(downloader, "_PAUSE_SECONDS", 0)
        yield running
