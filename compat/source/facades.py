"""The parts of NumPy and the standard library that stored source may use, by dotted name."""

import collections
import functools
import math
import posixpath
from collections.abc import Callable
from typing import Any

import numpy as np

from torchtfutil.compat.source import operations
from torchtfutil.compat.source.stand_ins import opaque
from torchtfutil.compat.trace import supervisor
from torchtfutil.compat.trace.exposed import names

_NUMPY_VALUES = names(
    "pi e inf nan newaxis float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 "
    "uint64 bool_ number integer floating"
)
_NUMPY_FUNCTIONS = names(
    "abs absolute all allclose amax amin any argmax argmin around array array_equal asarray ceil "
    "clip concatenate cos cumprod cumsum dot exp exp2 expand_dims flip floor hstack isscalar log "
    "log10 log2 max maximum mean min minimum ndim ones_like power prod reshape rint round shape "
    "sign sin sqrt square squeeze stack std sum tan tanh transpose vstack where zeros_like"
)
# Functions whose result can dwarf their arguments, with its number of elements.
_NUMPY_SIZED: dict[str, Callable[..., Any]] = {
    "zeros": lambda shape, *_, **__: _count(shape),
    "ones": lambda shape, *_, **__: _count(shape),
    "full": lambda shape, *_, **__: _count(shape),
    "eye": lambda N, M=None, *_, **__: _count([N, N if M is None else M]),
    "arange": lambda start=0, stop=0, step=1, *_, **__: abs(float(stop - start) / float(step)),
    "linspace": lambda start, stop, num=50, *_, **__: np.size(start) * _count(num),
    "tile": lambda A, reps: np.size(A) * _count(reps),
    "repeat": lambda a, repeats, axis=None: np.size(a) * int(np.max(repeats)),
    "outer": lambda a, b: np.size(a) * np.size(b),
}
_DROPPED_BY_NUMPY = {
    "int": int,
    "float": float,
    "bool": bool,
    "float_": np.float64,
    "Inf": np.inf,
    "NaN": np.nan,
}
_UNBOUNDED_MATH = ("factorial", "comb", "perm", "lcm", "prod")


def numpy_members() -> dict[str, Any]:
    members = {name: getattr(np, name) for name in _NUMPY_VALUES} | _DROPPED_BY_NUMPY
    members |= {name: _budgeted(name) for name in (*_NUMPY_FUNCTIONS, *_NUMPY_SIZED)}
    members |= {"product": members["prod"], "ndarray": opaque(np.ndarray)}
    return {f"numpy.{name}": member for name, member in members.items()}


def standard_members() -> dict[str, Any]:
    """Made anew for each network, because the source may change `os.environ` or `sys.path`."""
    environment: dict[str, str] = {}
    maths = [name for name in dir(math) if name[0] != "_" and name not in _UNBOUNDED_MATH]
    paths = ("join", "dirname", "basename", "splitext", "normpath")
    operators = ("add", "sub", "mul", "truediv", "floordiv")
    return {
        **{f"math.{name}": getattr(math, name) for name in maths},
        **{f"os.path.{name}": getattr(posixpath, name) for name in paths},
        **{f"operator.{name}": functools.partial(operations.binary, name) for name in operators},
        **{f"warnings.{name}": _ignore for name in ("warn", "filterwarnings", "simplefilter")},
        "collections.OrderedDict": collections.OrderedDict,
        "collections.defaultdict": collections.defaultdict,
        "functools.partial": lambda *args, **kwargs: functools.partial(*args, **kwargs),
        "functools.reduce": functools.reduce,
        "functools.wraps": lambda wrapped: lambda wrapper: wrapper,
        "os.environ": environment,
        "os.getenv": environment.get,
        "os.path.abspath": posixpath.normpath,  # these two would tell of the real file system
        "os.path.realpath": posixpath.normpath,
        "os.sep": "/",
        "sys.path": [],
        "sys.version_info": (3, 7, 0),
    }


def _budgeted(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if name in _NUMPY_SIZED:
            supervisor.spend(supervisor.ARRAY_BYTES, 8 * int(_NUMPY_SIZED[name](*args, **kwargs)))
            return getattr(np, name)(*args, **kwargs)
        result = getattr(np, name)(*args, **kwargs)
        supervisor.spend(supervisor.ARRAY_BYTES, result.nbytes if type(result) is np.ndarray else 0)
        return result

    call.__name__ = name
    return call


def _count(shape: Any) -> int:
    return math.prod(map(int, shape)) if np.iterable(shape) else int(shape)


def _ignore(*args: Any, **kwargs: Any) -> None:
    """A stranger's source has no say in our warnings."""
