import pytest

from torchtfutil.compat.kernels.tuned import bands, winograd
from torchtfutil.compat.passes import channelwise


@pytest.fixture
def small_thresholds(monkeypatch):
    """Tiny images get the kernels of large ones."""
    monkeypatch.setattr(bands, "BAND_BYTES", 500)
    monkeypatch.setattr(winograd, "MIN_CHANNELS", 0)
    monkeypatch.setattr(winograd, "MIN_PIXELS", 1)
    monkeypatch.setattr(channelwise, "MIN_PIXELS", 2)
