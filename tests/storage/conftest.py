import tempfile

import pytest
from archive_support import model_files


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Tests run in an empty folder, and none may leave a temporary file."""
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    yield tmp_path / "temporary"
    assert list((tmp_path / "temporary").glob("torchtfutil*")) == []


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    return model_files(tmp_path_factory.mktemp("forms"))
