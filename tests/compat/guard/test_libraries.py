"""NumPy, built-ins and the standard library under the guard, against real Python."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import load_source

import torchtfutil as tfutil
from torchtfutil.compat.guard import numpy_facade
from torchtfutil.compat.guard.importer import Importer
from torchtfutil.compat.ir import supervisor

HEADER = """
import abc, collections, contextlib, copy, enum, functools, inspect, itertools, math, numbers
import operator, random, re, sys, types, typing
import numpy as np
A = np.array([[2.0, 0.5, 0.25], [0.5, 3.0, 1.0], [0.25, 1.0, 4.0]])
V, I = np.array([0.25, 0.5, 0.75]), np.array([2, 0, 1])
Pair = collections.namedtuple('Pair', 'a b')
class Size(typing.NamedTuple):
    h: int
    w: int = 3
    def area(self):
        return self.h * self.w
class Mode(enum.Enum):
    UP = enum.auto()
    DOWN = enum.auto()
class Layer(abc.ABC):
    __slots__ = ('_gain',)
    def __init__(self, gain):
        self.gain = gain
    @property
    def gain(self):
        return self._gain
    @gain.setter
    def gain(self, value):
        self._gain = 2 * value
class Options(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__
    def __init__(self, **values):
        dict.__init__(self, values)
class Record:
    def __init__(self, **values):
        "Keeps them."
        self.__dict__.update(values)
        self.before = copy.copy(vars(self))
    def __enter__(self):
        return self
    def __exit__(self, kind, error, traceback):
        return kind is KeyError
def handled():
    with Record():
        try:
            {}[1]
        except (KeyboardInterrupt, SystemExit):
            return 1
        finally:
            globals()['ended'] = True
    return ended
@contextlib.contextmanager
def given(value):
    yield value
def used(a, b=2, *rest, c=3, **more):
    with given(a) as same:
        first, *others = sorted(locals())
    return same, first, others
@functools.lru_cache(None)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
"""
# NumPy's functions, by the arguments that they are called with.
CALLS = {
    "V": "abs absolute angle arccos arcsin arcsinh arctan arctanh around cbrt ceil conj conjugate "
    "cos cosh deg2rad degrees exp exp2 expm1 fabs floor imag isfinite isinf isnan log log10 log1p "
    "log2 logical_not nan_to_num negative rad2deg radians real reciprocal rint round sign sin sinc "
    "sinh sqrt square tan tanh trunc diag atleast_1d atleast_2d atleast_3d fft.fft fft.ifft "
    "fft.rfft fft.irfft fft.fftshift fft.ifftshift",
    "A": "all amax amin any argmax argmin argsort argwhere average count_nonzero cumprod cumsum "
    "isscalar iterable max mean median min ndim nonzero prod shape size sort std sum trace unique "
    "var array asarray ascontiguousarray copy ones_like zeros_like tril triu diagonal diff flip "
    "fliplr flipud ravel rot90 squeeze transpose linalg.cholesky linalg.det linalg.eigvals "
    "linalg.eigvalsh linalg.inv linalg.norm linalg.pinv fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2",
    "A, V": "add arctan2 divide divmod equal floor_divide fmod greater greater_equal heaviside "
    "hypot isclose less less_equal logical_and logical_or logical_xor maximum minimum mod multiply "
    "not_equal power remainder subtract true_divide allclose array_equal append cross dot inner "
    "kron matmul outer linalg.solve",
    "I, I": "bitwise_and bitwise_or bitwise_xor gcd lcm left_shift right_shift convolve correlate "
    "meshgrid repeat take searchsorted",
    "4": "arange arccosh bartlett blackman eye hamming hanning identity ones tri zeros "
    "fft.fftfreq fft.rfftfreq",
    "3, 2": "full geomspace kaiser linspace logspace",
    "[V, V]": "column_stack concatenate dstack hstack stack vstack",
    "A, 1": "array_split delete expand_dims full_like pad roll rollaxis split tile "
    "linalg.matrix_power",
    "A, 0, 1": "clip moveaxis swapaxes",
    "V, V, I": "interp where",
    "A, A": "tensordot",
    "V, (3, 3)": "broadcast_to",
    "A, -1": "reshape",
    "(2, 3)": "indices",
    "'...ij,j', A, V": "einsum",
    "np.int32, np.integer": "issubdtype",
}
EXPRESSIONS = [
    *(f"np.{name}({args})" for args, names in CALLS.items() for name in names.split()),
    *(f"tuple(np.linalg.{name}(A))" for name in ("eig", "eigh", "qr", "slogdet", "svd")),
    "np.linalg.lstsq(A, V, rcond=None)[0]",
    "np.dtype('float32').type(2), np.finfo(np.float32).eps, np.iinfo('uint8').max",
    "np.mgrid[0:2, -1:1:3j], np.pi, np.float32([1, 2])[:, np.newaxis], np.int32(2.5)",
    "np.pad(A, [(1, 0), (0, 2)], 'reflect'), A[I, ::-1], A[A > 1], A.dot(V).astype('int32')",
    "np.random.seed(3), np.random.poisson(4, 5), np.random.randn(2), np.random.permutation(5)",
    "np.random.seed(4), np.random.choice(['a', 'b'], 3), np.random.uniform(-1, 1, size=[2, 2])",
    "np.random.RandomState(1).normal(0, 2, (2, 2)), np.random.RandomState(2).randint(9)",
    "random.seed(5), random.random(), random.sample(range(9), 3)",
    "int('12'), len(range(3)), isinstance(range(2), range), min(1, 2), max([1, 3], key=abs)",
    "all(i for i in (1, 2)), list(enumerate('ab', 1)), dict(zip('ab', reversed([1.5, 2])))",
    "str(1), float(2), repr('a'), round(2.5), hasattr(A, 'shape'), type(1) is int, sum([[1]], [])",
    "ValueError('a').args, Exception().args, NotImplementedError().args, eval('math.pi')",
    "list(map(str, filter(None, [0, 1]))), divmod(7, 2), 1 < 2 <= 2 in [2], -V, {*I.tolist()}",
    "f'{1.5:>{8}.2f}{\"a\"!r}', '%03d %s' % (1, 'a'), '7'.zfill(3), '_'.join(c for c in 'ab')",
    "Pair(1, b=2)._replace(a=5).a, Pair._fields, Size(2).area(), Layer(2).gain, used(1)",
    "Options(a=2).a, dict(vars(Record(a=1))), Record.__init__.__doc__, handled(), id(A) == id(A)",
    "hasattr([], '__len__'), hasattr(1, '__iter__'), hasattr(A, 'ctypes'), getattr(1, 'a', 2)",
    "list(map(str.upper, 'ab')), '{0[1]}{a[b].real}'.format([1, 2], a={'b': 3})",
    "sys.version_info.major, sys.version_info >= (3, 5), sys.float_info.epsilon",
    "Mode.DOWN.value, Mode.UP.name, str(Mode.UP), Mode.UP == Mode.DOWN, fibonacci(60)",
    "types.SimpleNamespace(a=1).a, copy.deepcopy({'a': [V]}), dict.fromkeys('ab')",
    "list(collections.deque([1, 2, 3], 2)), isinstance([], collections.abc.Sequence)",
    "list(itertools.product('ab', repeat=2)), list(itertools.islice(itertools.count(), 3))",
    "list(itertools.chain.from_iterable([[1], [2]])), list(itertools.accumulate([1, 2, 3]))",
    "functools.reduce(operator.mul, [2, 3]), functools.partial(max, 1)(2)",
    "operator.itemgetter(1)('ab'), operator.attrgetter('dtype.name')(A)",
    "math.factorial(5), math.ceil(math.log(9, 2)), isinstance(np.float32(1), numbers.Real)",
    "list(inspect.signature(used).parameters), inspect.getfullargspec(used).defaults",
    "re.sub('_[0-9]/', '/', 'G_1/w'), re.match(r'(\\d+)x(?P<w>\\d+)', '4x8').groupdict()",
    "math.prod([2, 3], start=2), inspect.getfullargspec(functools.partial(used, 1)).args",
    "copy.copy(Record(a=[1])).a, copy.deepcopy(Record(a=[V])).a, copy.copy(2), len(vars(Record()))",
    "[(each.a is V, each.a) for each in (copy.copy(Record(a=V)), copy.deepcopy(Record(a=V)))]",
    "Record().__class__ is Record, hasattr(math, 'pi'), re.compile(re.compile('a')).findall('aa')",
    "re.compile('A', re.I).findall('aA'), re.split('/', 'a/b'), re.search('z', 'a') is None",
]


def guarded(text):
    with supervisor.supervised("N", trusted=False):
        return Importer({}, None, False).run_main(text, "", "stored source").globals["result"]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_the_result_is_real_pythons(expression):
    text, real = f"{HEADER}result = {expression}", {}
    exec(text, real)
    np.testing.assert_equal(guarded(text), real["result"])


def test_a_partial_in_a_class_is_no_method():
    """As in Python before 3.14."""
    members = "    f, g = functools.partial(lambda *args: args, 1), operator.sub"
    text = f"import functools, operator\nclass A:\n{members}\nresult = A().f(2), A().g(5, 3)"
    assert guarded(text) == ((1, 2), 2)


@pytest.mark.parametrize(
    "line", ["t'{1}'", "def f[T](): pass", "import math; math.sumprod([], [])"]
)
def test_a_newer_python_offers_nothing_more(line):
    with pytest.raises(tfutil.Error):
        load_source("x", line)


def test_every_numpy_function_is_compared():
    tested = set(re.findall(r"np\.([\w.]+)\(", " ".join(EXPRESSIONS)))
    assert tested >= numpy_facade._FUNCTIONS


def test_numpy_1_results():
    text = """result = (
        np.ceil(3), np.maximum(np.ones(1, 'f4'), np.float64(2)), np.fft.fft(np.ones(2, 'f4')),
        np.linspace(0, 1, 3.0), np.array([1], copy=False), np.stack(x for x in [1.0, 2.0]))"""
    types = [each.dtype.name for each in guarded(f"import numpy as np\n{text}")]
    assert types == ["float64", "float32", "complex128", "float64", "int64", "float64"]


@pytest.mark.parametrize(
    ("dtype", "factor", "expected"),  # as NumPy 1.18 gives them
    [
        ("u1", "2", "uint8"),
        ("u1", "300", "uint16"),
        ("u1", "-2", "int16"),
        ("i1", "np.int64(128)", "int16"),
    ],
)
def test_an_integer_widens_an_array_that_cannot_hold_it(dtype, factor, expected):
    result = guarded(f"import numpy as np\nresult = np.ones(1, {dtype!r}) * {factor}")
    assert (result.dtype.name, result[0]) == (expected, eval(factor))


def test_source_follows_the_users_seed_but_cannot_set_it():
    expected = np.random.RandomState(7).rand(2)
    np.random.seed(7)
    assert (
        guarded("import numpy as np\nresult = np.random.rand()\nnp.random.seed(1)") == expected[0]
    )
    assert np.random.rand() == expected[1]


def test_numpy_functions_take_dimensions():
    net = load_source("x * int(np.prod(x.shape[1:]) + (np.array([x.shape[1]]) * 2)[0])")
    assert net.run(np.ones([1, 3]))[0, 0] == 9


@given(
    st.lists(st.sampled_from(["a", "b*", "(a|b)", r"\w+", "(ab)?", "$", "[^a]{1,2}"]), max_size=4),
    st.text("ab/", max_size=12),
)
def test_ordinary_patterns_are_never_refused(parts, text):
    pattern = "".join(parts)
    assert guarded(f"import re\nresult = re.findall({pattern!r}, {text!r})") == re.findall(
        pattern, text
    )


def test_a_numpy_name_that_is_lacking_is_not_called_an_attack():
    with pytest.raises(tfutil.Error, match=r"uses np\.busday_count, which is not supported"):
        load_source("x * np.busday_count(1)")
