import pytest

import torchtfutil as tfutil


@pytest.fixture
def stored(tmp_path):
    def save(values):
        tfutil.save_checkpoint_vars(values, tmp_path / "m")
        return tmp_path / "m"

    return save
