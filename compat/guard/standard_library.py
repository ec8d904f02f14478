"""The part of the standard library that stored source may use, by dotted name."""

import collections
import collections.abc
import contextlib
import fractions
import functools
import inspect
import itertools
import math
import numbers
import operator
import posixpath
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from torchtfutil.compat.guard import (
    attributes,
    calls,
    classes,
    guarded_operators,
    ownership,
    patterns,
)
from torchtfutil.compat.guard.stand_ins import Members, opaque
from torchtfutil.compat.guard.value_sizes import afford, spread, ticking
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import names
from torchtfutil.compat.ops.nests import named_results

# By name, because a newer Python adds functions whose cost nobody has bounded.
_MATH = names(
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh degrees dist e erf erfc "
    "exp exp2 expm1 fabs floor fmod frexp fsum gamma gcd hypot inf isclose isfinite isinf isnan "
    "isqrt ldexp lgamma log log10 log1p log2 modf nan nextafter pi pow radians remainder sin sinh "
    "sqrt tan tanh tau trunc ulp"
)
_COUNTING = names("factorial comb perm")
_BINARY = names("add sub mul truediv floordiv mod pow matmul eq ne lt le gt ge")
_COMBINATIONS = names("product permutations combinations combinations_with_replacement")
_ITERATORS = names(
    "chain compress count cycle dropwhile filterfalse groupby islice repeat starmap takewhile "
    "zip_longest"
)
_ABSTRACT = names("Callable Iterable Iterator Mapping Sequence Sized")
_LOG_CALLS = names("debug info warn warning error critical exception log setLevel basicConfig")
_VERSION = named_results("version_info", "major minor micro")(3, 7, 0)
_FLOAT_INFO = Members(
    "sys.float_info", {name: getattr(sys.float_info, name) for name in ("epsilon", "min", "max")}
)


def members() -> dict[str, Any]:
    """Made anew for each network, because the source may change `os.environ` or `sys.path`."""
    environment: dict[str, str] = {}
    modules = {
        **_shared_modules(),
        "os": {"environ": environment, "getenv": environment.get, "sep": "/", "name": "posix"},
        "random": _random(),
        "sys": {
            "path": [],
            "argv": [""],
            "version_info": _VERSION,
            "platform": "linux",
            "float_info": _FLOAT_INFO,
            "maxsize": sys.maxsize,
            **dict.fromkeys(("stdout", "stderr"), _silent("a stream", ("write", "flush"))),
        },
    }
    table = {f"{module}.{k}": v for module, found in modules.items() for k, v in found.items()}
    return table | patterns.members()


@functools.cache
def _shared_modules() -> dict[str, dict[str, Any]]:
    abstract = {name: opaque(getattr(collections.abc, name)) for name in _ABSTRACT}
    return {
        "abc": {"ABC": object, "abstractmethod": lambda method: method},
        "collections": {
            **abstract,
            **{
                name: getattr(collections, name) for name in ("OrderedDict", "defaultdict", "deque")
            },
            "Counter": opaque(collections.Counter),
            "namedtuple": classes.namedtuple,
        },
        "collections.abc": abstract,
        "contextlib": {"contextmanager": lambda function: contextlib.contextmanager(function)},
        "copy": {"copy": _copy, "deepcopy": _deepcopy},
        "enum": {"Enum": classes.ENUM, "auto": object, "unique": lambda enumeration: enumeration},
        "fractions": {"Fraction": _fraction, "gcd": math.gcd},
        "functools": {
            "lru_cache": functools.lru_cache,
            "partial": lambda f, /, *a, **k: functools.partial(calls.metered(f), *a, **k),
            "reduce": lambda f, *args: functools.reduce(calls.metered(f), *args),
            "wraps": lambda wrapped: lambda wrapper: _named_like(wrapper, wrapped),
        },
        "inspect": _inspect(),
        "itertools": _itertools(),
        "logging": {
            **dict.fromkeys(_LOG_CALLS, ignore),
            "DEBUG": 10,
            "INFO": 20,
            "WARNING": 30,
            "ERROR": 40,
            "getLogger": lambda name=None: _silent("a logger", _LOG_CALLS),
        },
        "math": _math(),
        "numbers": {
            name: opaque(getattr(numbers, name)) for name in ("Number", "Real", "Integral")
        },
        "operator": {
            **{name: functools.partial(guarded_operators.binary, name) for name in _BINARY},
            **{name: getattr(operator, name) for name in ("neg", "not_", "index")},
            "itemgetter": lambda *keys: _getter(
                lambda x, key: guarded_operators.Items(x)[key], keys
            ),
            "attrgetter": lambda *keys: _getter(_dotted_attribute, keys),
        },
        "os.path": {
            **{name: getattr(posixpath, name) for name in ("join", "dirname", "basename", "split")},
            "splitext": posixpath.splitext,
            # The real `abspath` and `realpath` would reveal the file system.
            **dict.fromkeys(("normpath", "abspath", "realpath"), posixpath.normpath),
        },
        "pprint": {"pprint": ignore},
        "six": {
            "PY2": False,
            "PY3": True,
            "string_types": (str,),
            "integer_types": (int,),
            "iteritems": lambda mapping: attributes.read(mapping, "items")(),
        },
        "six.moves": {"range": range, "xrange": range, "zip": zip, "map": map},
        "time": {name: getattr(time, name) for name in ("time", "perf_counter")},
        **{x.__module__: {x.__name__: held} for x, held in attributes.NAMESPACE_CLASSES.items()},
        "typing": {
            "NamedTuple": classes.NAMED_TUPLE,
            "TYPE_CHECKING": False,
            "cast": lambda kind, value: value,
        },
        "warnings": dict.fromkeys(("warn", "filterwarnings", "simplefilter"), ignore),
    }


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stored source must not write to the user's output, logs or warnings."""


def _silent(title: str, methods: Any) -> Members:
    return Members(title, dict.fromkeys(methods, ignore))


def _fraction(numerator: Any = 0, denominator: Any = None) -> Members:
    """Enough to reduce an aspect ratio. Arithmetic could make integers of any size."""
    if not all(isinstance(each, numbers.Real | None) for each in (numerator, denominator)):
        supervisor.unsupported("fractions.Fraction of anything but numbers")
    value = fractions.Fraction(numerator, denominator)

    def limit_denominator(max_denominator: int = 1_000_000) -> Members:
        return _fraction(value.limit_denominator(max_denominator))

    parts = {"numerator": value.numerator, "denominator": value.denominator}
    return Members("a fraction", {**parts, "limit_denominator": limit_denominator})


def _math() -> dict[str, Any]:
    def counting(name: str) -> Callable[..., int]:
        def call(n: Any, *args: Any) -> int:
            supervisor.require(supervisor.INTEGER_BITS, n)
            return getattr(math, name)(int(n) if n == int(n) else n, *args)

        return call

    def prod(values: Any, start: Any = 1) -> Any:
        return functools.reduce(functools.partial(guarded_operators.binary, "mul"), values, start)

    table = {name: getattr(math, name) for name in _MATH}
    return table | {name: counting(name) for name in _COUNTING} | {"prod": prod}


def _itertools() -> dict[str, Any]:
    def counted(function: Callable[..., Iterator[Any]], is_sized: bool = False) -> Any:
        def call(*args: Any, **kwargs: Any) -> Iterator[Any]:
            if is_sized:  # these copy their pools, and make room for a whole result, at once
                lengths = [n for n in spread((*args, *kwargs.values())) if isinstance(n, int)]
                afford(64 * len(spread([*map(spread, args)])) * max(lengths, default=1))
            options = {key: calls.metered(value) for key, value in kwargs.items()}
            return ticking(function(*map(calls.metered, args), **options))

        return call

    def accumulate(iterable: Any, func: Any = None) -> Iterator[Any]:
        return itertools.accumulate(
            iterable, func or functools.partial(guarded_operators.binary, "add")
        )

    table = {name: counted(getattr(itertools, name)) for name in _ITERATORS}
    table |= {name: counted(getattr(itertools, name), is_sized=True) for name in _COMBINATIONS}
    flattening = {"from_iterable": counted(itertools.chain.from_iterable)}
    table["chain"] = Members("itertools.chain", flattening, table["chain"])
    return table | {"accumulate": counted(accumulate)}


def _random() -> dict[str, Any]:
    """As with NumPy, a seed from the source does not reach the global generator."""
    generator: Any = random

    def seed(a: Any = None) -> None:
        nonlocal generator
        generator = random.Random(a)

    def draw(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: getattr(generator, name)(*args, **kwargs)

    draws = names("random uniform randint randrange gauss choice sample shuffle")
    return {name: draw(name) for name in draws} | {"seed": seed}


def _inspect() -> dict[str, Any]:
    def own(function: Any) -> Any:
        inner = function
        while type(inner) is functools.partial:
            inner = inner.func
        if not ownership.is_source_function(inner):
            supervisor.unsupported("inspect on a function from outside the source")
        return function

    def signature(function: Any) -> Members:
        def describe(p: inspect.Parameter) -> Members:
            default = empty if p.default is p.empty else p.default
            found = {"name": p.name, "kind": int(p.kind), "default": default}
            return Members("a parameter", constants | found)

        parameters = inspect.signature(own(function)).parameters
        return Members(
            "a signature", {"parameters": {k: describe(p) for k, p in parameters.items()}}
        )

    def getfullargspec(function: Any) -> Any:
        return classes.namedtuple("FullArgSpec", inspect.FullArgSpec._fields)(
            *inspect.getfullargspec(own(function))
        )

    def getargspec(function: Any) -> Any:
        fields = ("args", "varargs", "keywords", "defaults")
        return classes.namedtuple("ArgSpec", fields)(*getfullargspec(function)[:4])

    empty = object()
    kinds: Any = type(inspect.Parameter.VAR_KEYWORD)
    constants = {kind.name: int(kind) for kind in kinds} | {"empty": empty}
    return {
        **{function.__name__: function for function in (signature, getfullargspec, getargspec)},
        "Parameter": Members("inspect.Parameter", constants),
        "isclass": inspect.isclass,
        "isfunction": inspect.isfunction,
    }


def _named_like(wrapper: Any, wrapped: Any) -> Any:
    if ownership.is_source_function(wrapper) and ownership.is_source_function(wrapped):
        wrapper.__name__, wrapper.__wrapped__ = wrapped.__name__, wrapped  # for the input names
    return wrapper


def _getter(read: Callable[[Any, Any], Any], keys: tuple[Any, ...]) -> Callable[[Any], Any]:
    return lambda x: read(x, keys[0]) if len(keys) == 1 else tuple(read(x, key) for key in keys)


def _dotted_attribute(owner: Any, dotted: str) -> Any:
    return functools.reduce(attributes.read, str.split(dotted, "."), owner)


def _copy(value: Any, inner: Callable[[Any], Any] = lambda part: part) -> Any:
    """Only what the source can change is copied."""
    value = value.copy() if isinstance(value, attributes.Namespace) else value
    kind = type(value)
    supervisor.spend(supervisor.STEPS)
    if kind is np.ndarray:
        return value.copy()
    if kind in (*attributes.CONTAINERS, collections.Counter) and isinstance(value, dict):
        copied = value.copy() if kind is collections.defaultdict else kind()
        for key, each in value.items():
            copied[key] = inner(each)
        return copied
    if kind in (list, tuple, set):
        return kind(map(inner, value))
    if kind is collections.deque:
        return kind(map(inner, value), value.maxlen)
    if kind in attributes.NAMESPACE_CLASSES:
        return kind(**{key: inner(each) for key, each in vars(value).items()})
    if ownership.is_source_class(kind):
        if isinstance(value, collections.abc.Collection | BaseException):
            supervisor.unsupported(f"copy on a {kind.__name__}")
        copied = object.__new__(kind)
        vars(copied).update({key: inner(each) for key, each in vars(value).items()})
        return copied
    return value


def _deepcopy(value: Any) -> Any:
    copies: dict[int, Any] = {}

    def copy(part: Any) -> Any:
        if id(part) not in copies:
            copies[id(part)] = _copy(part, copy)
        return copies[id(part)]

    return copy(value)
