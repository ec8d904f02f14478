"""Putting back what Python, NumPy, Pillow and SciPy have dropped since 2019."""

import collections.abc
import ctypes
import functools
import gc
import importlib
import importlib.util
import inspect
import math
import sys
import time
from collections.abc import Callable, Iterator
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

import numpy as np

from torchtfutil.compat.scripts.system import scipy_pictures

#: By a module's name, what to do once it has been imported.
_REPAIRS: dict[str, Callable[[Any], None]] = {}
_ArgSpec = collections.namedtuple("_ArgSpec", "args varargs keywords defaults")


def put_back() -> None:
    """A module that is not imported yet is repaired when it is. SciPy takes long to import."""
    sys.meta_path.insert(0, _Watcher())
    if "imp" not in sys.modules and importlib.util.find_spec("imp") is None:
        members = {
            "new_module": ModuleType,
            "reload": importlib.reload,
            "load_source": _load_source,
        }
        _new_module("imp", members)
    for name, repair in _REPAIRS.items():
        if name in sys.modules:
            repair(sys.modules[name])


class _Watcher(MetaPathFinder):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if fullname in _REPAIRS else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _RepairingLoader(fullname, spec.loader.path)
        return spec


class _RepairingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _REPAIRS[self.name](module)


def _repairs(name: str) -> Callable[[Callable[[Any], None]], Any]:
    return functools.partial(_REPAIRS.setdefault, name)


def _add(owner: Any, /, **members: Any) -> None:
    for name, member in members.items():
        if name not in vars(owner):
            setattr(owner, name, member)


def _new_module(name: str, members: dict[str, Any]) -> ModuleType:
    module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None))
    vars(module).update(members)
    return module


def _load_source(name: str, pathname: str, file: Any = None) -> ModuleType:
    module = _new_module(name, {"__file__": pathname})
    SourceFileLoader(name, pathname).exec_module(module)
    return module


@_repairs("builtins")
def _python(_: Any) -> None:
    _add(collections, **{name: getattr(collections.abc, name) for name in collections.abc.__all__})
    _add(time, clock=time.process_time)
    _add(inspect, getargspec=lambda func: _ArgSpec(*inspect.getfullargspec(func)[:4]))


@_repairs("base64")
def _base64(module: Any) -> None:
    _add(module, encodestring=module.encodebytes, decodestring=module.decodebytes)


_NUMPY_RENAMES = """float_=float64 complex_=complex128 string_=bytes_ unicode=str_ unicode_=str_
    bool8=bool_ Inf=inf Infinity=inf infty=inf PINF=inf NaN=nan NAN=nan product=prod
    cumproduct=cumprod alltrue=all sometrue=any round_=round trapz=trapezoid row_stack=vstack"""


@_repairs("numpy")
def _numpy(_: Any) -> None:
    for name in ("stack", "hstack", "vstack", "dstack", "column_stack"):
        setattr(np, name, _taking_generators(getattr(np, name)))
    for name in ("percentile", "quantile", "nanpercentile", "nanquantile"):
        setattr(np, name, _taking_interpolation(getattr(np, name)))
    np.fromstring = _taking_bytes(np.fromstring)
    pairs = (each.split("=") for each in _NUMPY_RENAMES.split())
    _add(np, **{old: getattr(np, new) for old, new in pairs})
    _add(np, **{kind.__name__: kind for kind in (int, float, complex, object, str)})
    _add(np.lib, pad=np.pad)
    _add(np, NINF=-np.inf, math=math, asscalar=lambda a: a.item())
    _add(np, asfarray=lambda a, dtype=np.float64: np.asarray(a, np.result_type(dtype, 0.0)))
    _add(np, in1d=lambda ar1, ar2, **options: np.isin(ar1, ar2, **options).ravel())
    if not hasattr(np.ndarray, "tostring"):
        extend_class(np.ndarray, tostring=np.ndarray.tobytes)


def extend_class(kind: type, **members: Any) -> None:
    """A class that is written in C refuses `setattr`. This reaches the dict behind it."""
    gc.get_referents(vars(kind))[0].update(members)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _taking_generators(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*(list(x) if isinstance(x, Iterator) else x for x in args), **kwargs)

    return call


def _taking_interpolation(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, interpolation: str | None = None, **kwargs: Any) -> Any:
        return function(*args, **kwargs, **({"method": interpolation} if interpolation else {}))

    return call


def _taking_bytes(from_text: Any) -> Any:
    @functools.wraps(from_text)
    def call(string: Any, dtype: Any = float, count: int = -1, sep: str = "", **rest: Any) -> Any:
        if sep:
            return from_text(string, dtype, count, sep=sep, **rest)
        data = string.encode() if isinstance(string, str) else string
        return np.frombuffer(data, dtype, count, **rest).copy()

    return call


@_repairs("PIL.Image")
def _images(module: Any) -> None:
    _add(module, ANTIALIAS=module.LANCZOS, LINEAR=module.BILINEAR, CUBIC=module.BICUBIC)


@_repairs("PIL.ImageFont")
def _fonts(module: Any) -> None:
    for kind in (module.ImageFont, module.FreeTypeFont):
        _add(kind, getsize=lambda self, text: self.getbbox(text)[2:])


@_repairs("PIL.ImageDraw")
def _drawing(module: Any) -> None:
    _add(module.ImageDraw, textsize=lambda self, text, font=None: _text_size(self, text, font))


def _text_size(draw: Any, text: str, font: Any) -> tuple[int, int]:
    return draw.textbbox((0, 0), text, font)[2:]


@_repairs("scipy")
def _scipy(module: Any) -> None:
    def moved(name: str) -> Any:
        if name not in ("comb", "factorial", "logsumexp"):
            raise AttributeError(f"module 'scipy.misc' has no attribute {name!r}")
        return getattr(importlib.import_module("scipy.special"), name)

    members = {name: getattr(scipy_pictures, name) for name in scipy_pictures.__all__}
    _add(module, misc=sys.modules.get("scipy.misc") or _new_module("scipy.misc", {}))
    _add(module.misc, **members, __getattr__=moved)


@_repairs("scipy.ndimage")
def _ndimage(module: Any) -> None:
    _add(module, imread=scipy_pictures.imread)
    for name in ("filters", "fourier", "interpolation", "measurements", "morphology"):
        _add(module, **{name: sys.modules.setdefault(f"scipy.ndimage.{name}", module)})


@_repairs("scipy.signal")
def _signal(module: Any) -> None:
    names = "bartlett blackman blackmanharris boxcar gaussian hamming hann kaiser triang tukey"
    _add(module, **{name: getattr(module.windows, name) for name in names.split()})
    _add(module, hanning=module.windows.hann)


@_repairs("scipy.linalg")
def _linalg(module: Any) -> None:
    root = module.sqrtm

    @functools.wraps(root)
    def sqrtm(A: Any, disp: bool = True, blocksize: Any = None) -> Any:
        """Without `disp` it also gives the residual, which every FID script unpacks."""
        x = root(A)
        return x if disp else (x, np.linalg.norm(x @ x - A) ** 2 / np.linalg.norm(A))

    if "disp" not in inspect.signature(root).parameters:
        module.sqrtm = sqrtm


@_repairs("tensorboard.summary")
def _tensorboard_summary(module: Any) -> None:
    """TensorBoard 1 had the members of `v1` here, such as `pr_curve_raw_data_op`."""
    older = importlib.import_module("tensorboard.summary.v1")
    _add(module, **{name: x for name, x in vars(older).items() if not name.startswith("_")})
