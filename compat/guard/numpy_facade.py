"""The part of NumPy that stored source may use, with NumPy 1's names and results."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from torchtfutil.compat.guard import array_costs
from torchtfutil.compat.guard.stand_ins import Members, opaque
from torchtfutil.compat.guard.value_sizes import afford, weighed, weight
from torchtfutil.compat.ir.exposed import names

_VALUES = names(
    "pi e euler_gamma inf nan newaxis float16 float32 float64 half single double complex64 "
    "complex128 int8 int16 int32 int64 int_ intc intp uint8 uint16 uint32 uint64 bool_ generic "
    "number integer signedinteger floating"
)
_FUNCTIONS = names(
    # Element by element
    "abs absolute add angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh around "
    "bitwise_and bitwise_or bitwise_xor cbrt ceil clip conj conjugate cos cosh deg2rad degrees "
    "divide divmod equal exp exp2 expm1 fabs floor floor_divide fmod gcd greater greater_equal "
    "heaviside hypot imag isclose isfinite isinf isnan lcm left_shift less less_equal log log10 "
    "log1p log2 logical_and logical_not logical_or logical_xor maximum minimum mod multiply "
    "nan_to_num negative not_equal power rad2deg radians real reciprocal remainder right_shift "
    "rint round sign sin sinc sinh sqrt square subtract tan tanh true_divide trunc where "
    # Reductions and questions
    "all allclose amax amin any argmax argmin argsort argwhere array_equal average count_nonzero "
    "cumprod cumsum dtype finfo iinfo interp isscalar issubdtype iterable max mean median min "
    "ndim nonzero prod searchsorted shape size sort std sum trace unique var "
    # Making
    "arange array asarray ascontiguousarray bartlett blackman copy diag eye full full_like "
    "geomspace hamming hanning identity indices kaiser linspace logspace meshgrid ones ones_like "
    "tri tril triu zeros zeros_like "
    # Arranging
    "append array_split atleast_1d atleast_2d atleast_3d broadcast_to column_stack concatenate "
    "delete diagonal diff dstack expand_dims flip fliplr flipud hstack moveaxis pad ravel repeat "
    "reshape roll rollaxis rot90 split squeeze stack swapaxes take tile transpose vstack "
    # Products
    "convolve correlate cross dot einsum inner kron matmul outer tensordot "
    "linalg.cholesky linalg.det linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.inv "
    "linalg.lstsq linalg.matrix_power linalg.norm linalg.pinv linalg.qr linalg.slogdet "
    "linalg.solve linalg.svd fft.fft fft.fft2 fft.fftfreq fft.fftshift fft.ifft fft.ifft2 "
    "fft.ifftshift fft.irfft fft.irfft2 fft.rfft fft.rfft2 fft.rfftfreq"
)
_OLD_NAMES = {
    "alltrue": "all",
    "cumproduct": "cumprod",
    "empty": "zeros",  # uninitialised memory would show what the process held before
    "empty_like": "zeros_like",
    "product": "prod",
    "round_": "round",
    "row_stack": "vstack",
    "sometrue": "any",
    "float_": "float64",
    "complex_": "complex128",
    "bool8": "bool_",
    **dict.fromkeys(("Inf", "Infinity", "infty", "PINF"), "inf"),
    **dict.fromkeys(("NaN", "NAN"), "nan"),
}
#: Refused as attempts to reach outside. Any other name is merely not supported.
FORBIDDEN = names(
    "save savez savez_compressed savetxt load loadtxt genfromtxt fromfile fromregex memmap lib "
    "core _core ctypeslib DataSource f2py testing distutils frombuffer"
)
# The position of `size` among the arguments of each way to draw.
_DRAWS = {
    **dict.fromkeys(names("random random_sample standard_normal"), 0),
    **dict.fromkeys(names("choice exponential poisson"), 1),
    **dict.fromkeys(names("beta binomial gamma laplace lognormal normal randint uniform"), 2),
}


def members() -> dict[str, Any]:
    """Made anew for each network, since it has a generator of its own."""
    return _shared_members() | {f"numpy.random.{k}": v for k, v in _random_members().items()}


@functools.cache
def _shared_members() -> dict[str, Any]:
    table = {name: getattr(np, name) for name in _VALUES}
    table |= {name: _function(name) for name in _FUNCTIONS}
    table |= {old: table[new] for old, new in _OLD_NAMES.items()}
    table |= {kind.__name__: kind for kind in (int, float, bool, complex, str)}
    table |= {"ndarray": opaque(np.ndarray), "NINF": -np.inf, "__version__": "1.18.5"}
    table |= {"mgrid": _Grid(np.mgrid), "ogrid": _Grid(np.ogrid)}
    table["asscalar"] = lambda a: np.ndarray.item(np.asarray(weighed(a)))
    table["asfarray"] = lambda a, dtype=np.float64: table["asarray"](a, dtype)
    table["set_printoptions"] = table["seterr"] = lambda *args, **kwargs: None
    return {f"numpy.{name}": member for name, member in table.items()}


def _function(dotted: str) -> Callable[..., Any]:
    name = dotted.rpartition(".")[2]

    def call(*args: Any, **kwargs: Any) -> Any:
        args = tuple(list(each) if isinstance(each, Iterator) else each for each in args)
        array_costs.admit(name, args, kwargs)
        function: Any = functools.reduce(getattr, dotted.split("."), np)
        if dotted.startswith("fft.") and args and not name.endswith(("freq", "shift")):
            args = (np.asarray(args[0]) * np.float64(1), *args[1:])  # always in double precision
        return _as_in_numpy_1(name, function, args, kwargs)

    call.__name__ = name
    return call


def _as_in_numpy_1(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name == "array" and kwargs.get("copy") is False:
        kwargs["copy"] = None
    if name == "reshape" and "newshape" in kwargs:
        args = (*args, kwargs.pop("newshape"))
    if name == "linspace" and len(args) > 2:
        args = (*args[:2], int(args[2]), *args[3:])
    if isinstance(function, np.ufunc) and function.nin == len(args) == 2:
        args = promoted(args[0], args[1]), promoted(args[1], args[0])
    result = function(*args, **kwargs)
    if name in ("floor", "ceil", "trunc") and np.asarray(result).dtype.kind in "iu":
        return result * np.float64(1)
    return list(result) if name == "meshgrid" else result


def promoted(value: Any, other: Any) -> Any:
    """In NumPy 1 a float64 scalar did not widen a float32 array, but a number widened a scalar."""
    if isinstance(other, np.ndarray) and other.ndim:
        is_number = isinstance(value, np.number) and value.dtype.kind == other.dtype.kind
        value = value.item() if is_number or isinstance(value, np.integer) else value
        return _widening(value, other.dtype) if type(value) is int else value
    if isinstance(other, np.number) and type(value) in (int, float) and abs(value) < 2**63:
        return np.asarray(value)[()]
    return value


def _widening(value: int, dtype: np.dtype) -> Any:
    """In NumPy 1, an integer too large for an array's type gave the result a wider type."""
    if dtype.kind not in "iu" or np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        return value
    needed = np.min_scalar_type(value if dtype.kind == "u" or value < 0 else -value - 1)
    return needed.type(value)


def _grid_length(axis: slice) -> Any:
    is_count = isinstance(axis.step, complex)  # as in `0:1:5j`
    return abs(axis.step if is_count else (axis.stop - (axis.start or 0)) / (axis.step or 1))


class _Grid:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, key: Any) -> Any:
        axes = key if isinstance(key, tuple) else (key,)
        sizes = list(map(_grid_length, axes))
        afford(16 * len(axes) * array_costs.count(sizes))
        return self._real[key]


def _random_members() -> dict[str, Any]:
    """Draws use NumPy's global generator until the source sets a seed, and then a private one."""
    generator: Any = np.random

    def seed(seed: Any = None) -> None:
        nonlocal generator
        generator = np.random.RandomState(weighed(seed))

    def random_state(seed: Any = None) -> Members:
        own = np.random.RandomState(weighed(seed))
        methods = {**_draws(lambda: own), "seed": lambda seed=None: own.seed(weighed(seed))}
        return Members("np.random.RandomState", methods)

    return {**_draws(lambda: generator), "seed": seed, "RandomState": random_state}


def _draws(generator: Callable[[], Any]) -> dict[str, Any]:
    def draw(name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            array_costs.admit(name, args, kwargs)
            afford(8 * _drawn_count(name, args, kwargs))
            return getattr(generator(), name)(*args, **kwargs)

        call.__name__ = name
        return call

    return {name: draw(name) for name in (*_DRAWS, "rand", "randn", "permutation", "shuffle")}


def _drawn_count(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    if name in ("rand", "randn"):
        return array_costs.count(args)
    position = _DRAWS.get(name, len(args))
    size = args[position] if position < len(args) else kwargs.get("size")
    drawn = 1 if size is None else array_costs.count(size)
    if name in ("choice", "permutation"):  # an integer stands for its range
        pool = args[0] if args else kwargs.get("a", 0)
        return drawn + (int(pool) if isinstance(pool, int | np.integer) else weight(pool) // 8)
    return drawn
