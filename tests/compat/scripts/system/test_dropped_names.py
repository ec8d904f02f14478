"""What libraries have dropped since 2019."""

import collections
import importlib.util
import inspect
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageFont
import pytest

import torchtfutil
from torchtfutil.compat.scripts.system import scipy_pictures

DRAWS = np.random.RandomState(0)
GREY, COLOUR = DRAWS.rand(19, 11) * 3 - 1, DRAWS.rand(19, 11, 3).astype(np.float32)
ALPHA = DRAWS.randint(0, 256, (19, 11, 4)).astype(np.uint8)


@pytest.mark.parametrize(
    ("call", "shape", "checksum"),
    [  # from SciPy 1.2.3 with NumPy 1.18 and Pillow 9.5
        ("imresize(GREY, (5, 16))", (5, 16), 1331131119),
        ("imresize(COLOUR, 150, 'bicubic')", (28, 16, 3), 4116197087),
        ("imresize(ALPHA, (5, 16), 'lanczos')", (5, 16, 4), 644789133),
        ("imresize(ALPHA, 0.5, 'nearest')", (9, 5, 4), 2940338069),
        ("imresize(GREY, (4, 4), mode='F').round(3)", (4, 4), 3274390984),
        ("bytescale(COLOUR, 0.2, 0.7, 200, 10)", (19, 11, 3), 3771858840),
        ("fromimage(toimage(COLOUR.T))", (11, 19, 3), 179640663),
        ("imsave('a.png', ALPHA) or imread('a.png', flatten=True)", (19, 11), 1128201926),
        ("imrotate(COLOUR, 30)", (19, 11, 3), 2451008909),
    ],
)
def test_pictures_have_the_old_scipys_numbers(call, shape, checksum):
    result = eval(call, globals() | vars(scipy_pictures))
    assert (result.shape, zlib.crc32(result.tobytes())) == (shape, checksum)


def test_python_numpy_and_pillow():
    torchtfutil.compat.install()
    x = np.arange(6, dtype=np.int16).reshape(2, 3).T
    again = np.fromstring(x.tostring(), np.int16)
    again += 1  # it is a copy
    assert again.tolist() == [1, 4, 2, 5, 3, 6]
    assert np.fromstring("1 2", int, sep=" ").tolist() == [1, 2]
    assert (np.product([2, 3]), np.int, np.asfarray([1]).dtype) == (6, int, np.float64)
    assert isinstance([], collections.Iterable) and time.clock() > 0
    assert inspect.getargspec(lambda a, b=1, **c: 0) == (["a", "b"], None, "c", (1,))
    assert PIL.Image.ANTIALIAS == PIL.Image.LANCZOS
    font = PIL.ImageFont.load_default()
    assert font.getsize("aaa")[0] > font.getsize("a")[0] > 0


def test_imp_is_there_in_a_python_without_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "imp", None)
    del sys.modules["imp"]
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: None if x == "imp" else find(x))
    torchtfutil.compat.install()
    imp = sys.modules["imp"]
    Path("old.py").write_text("RATE = 2")
    assert imp.load_source("settings", str(Path("old.py").absolute())).RATE == 2
    assert (sys.modules["settings"].RATE, imp.new_module("a").__name__) == (2, "a")


def test_a_newer_scipy_is_repaired_when_it_is_imported(monkeypatch, tmp_path):
    for name in [name for name in sys.modules if name.partition(".")[0] == "scipy"]:
        monkeypatch.delitem(sys.modules, name)
    files = {
        "__init__": "",
        "linalg": "def sqrtm(A): return A**0.5",
        "ndimage/__init__": "zoom = 1",
    }
    for name, text in files.items():
        (path := Path("scipy", f"{name}.py")).parent.mkdir(exist_ok=True)
        path.write_text(text)
    sys.path.insert(0, str(tmp_path))
    torchtfutil.compat.install()
    try:
        import scipy.linalg
        import scipy.misc
        from scipy.ndimage.interpolation import zoom
    finally:
        sys.modules.pop("scipy.misc", None)
    assert (scipy.misc.imresize, zoom) == (scipy_pictures.imresize, 1)
    root, residual = scipy.linalg.sqrtm(np.diag([4.0, 9.0]), disp=False)
    assert (root.tolist(), residual) == ([[2, 0], [0, 3]], 0)


def test_tensorboards_first_summaries():
    torchtfutil.compat.install()
    from tensorboard import summary

    assert summary.pr_curve_raw_data_op is summary.v1.pr_curve_raw_data_op
