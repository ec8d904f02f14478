import os

import numpy as np
import pytest
import torch
from hypothesis import settings

import torchtfutil as tfutil
from torchtfutil.cli.main import main

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
pytest.register_assert_rewrite("support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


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
