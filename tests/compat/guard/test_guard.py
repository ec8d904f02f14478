"""All that is at stake here is a marker file in a temporary folder."""

import io
import pickle
import traceback
from types import ModuleType

import numpy as np
import pytest
import torch
from support import load_source

import torchtfutil as tfutil
from torchtfutil.compat.guard.importer import Importer
from torchtfutil.compat.ops.neural.custom_layers import Layer

ONES = np.ones([1, 3])


@pytest.mark.parametrize("when", ["import", "build", "handler"])
@pytest.mark.parametrize(
    "attempt",
    [
        "open(MARKER, 'w')",
        "import os; os.mkdir(MARKER)",
        "import pathlib; pathlib.Path(MARKER).touch()",
        "import subprocess; subprocess.run(['touch', MARKER])",
        "from numpy import save; save(MARKER, [1])",
        "np.ones(1).tofile(MARKER)",
        "getattr(np.ones(1), 'dump')(MARKER)",
        "exec('1')",
        "eval('open(MARKER, \"w\")')",
        "eval('open')(MARKER, 'w')",
        "__import__('os').mkdir(MARKER)",
        "dnnlib.util.call_func_by_name(MARKER, func_name='os.mkdir')",
        "dnnlib.util.get_obj_by_name('tf.cast.__globals__')",
        "import inspect; inspect.currentframe()",
        "import operator; operator.attrgetter('__globals__')(tf.cast)",
        "import re; re.match('a', 'a').re",
        "np.load(MARKER)",
        "np.ones(1).ctypes",
        "().__class__",
        "(lambda: 0).__globals__",
        "(i for i in ()).gi_frame",
        "'{0.__globals__}'.format(tf.cast)",
        "tf.cast.extra = 1",
        "globals()['<guard>'] = None",
        "globals().update(__builtins__={})",
        "import types; vars(types.SimpleNamespace()).update(__array_interface__={})",
        "dict.mro()",
        "Exception.add_note",
        "type(tf)('os', None)",
        "np.ndarray([1], object, b'0' * 8)",
        "from math import __loader__ as loader; loader.load_module('os')",
    ],
)
def test_reaching_outside_is_refused(attempt, when, tmp_path):
    header = f"MARKER = {str(tmp_path / 'marker')!r}\n"
    body = "x"
    if when == "import":
        header += attempt
    elif when == "build":
        body = f"{attempt}\nreturn x"
    else:
        body = f"try:\n    {attempt}\nexcept:\n    pass\nfinally:\n    return x"
    with pytest.raises(tfutil.Error, match=r"(tried to|not supported).*stored source, line"):
        load_source(body, header)
    assert not list(tmp_path.iterdir())


def test_objects_cannot_offer_numpy_an_address():
    header = "class Memory:\n    __array_interface__ = {}\n"
    with pytest.raises(tfutil.Error, match="defines __array_interface__"):
        load_source("x * np.array(Memory())", header)
    header = """
        class Open:
            def __getattr__(self, name):
                return {'shape': (3,), 'typestr': '<f4', 'data': b'0' * 12}
    """
    for value in ("Open()", "dnnlib.EasyDict(__array_interface__=Open().anything)"):
        net = load_source(f"x * np.array({value}).ndim", header)
        assert net.run(ONES)[0, 0] == 0  # an opaque object, not three floats


@pytest.mark.parametrize(
    "replacement",
    [
        "__builtins__['__import__'] = hook",
        "__builtins__ = {'__import__': hook}",
        "def assign():\n    global __builtins__\n    __builtins__ = {'__import__': hook}\nassign()",
    ],
)
def test_numpy_cannot_be_made_to_hand_over_the_guard(replacement):
    header = f"""
seen = []
def hook(name, scope, *rest):
    seen.append(scope)
{replacement}
try:
    @str
    @(lambda f: np.ones(2))
    def text(): pass
except:
    pass
"""
    assert load_source("x * len(seen)", header).run(ONES)[0, 0] == 0


def test_arguments_cannot_hand_over_real_objects(tmp_path):
    net = load_source("x", trust=True)
    for value in ([load_source("x")], slice(torch.ones(1))):
        net.static_kwargs["other"] = value
        tfutil.save(net, tmp_path / "net")
        with pytest.raises(tfutil.Error, match="does not hand to stored source"):
            tfutil.load(tmp_path / "net")


@pytest.mark.parametrize("claims", ["__module__, __qualname__ = 'builtins', ESC", "__module__ = 1"])
def test_a_traceback_shows_no_control_characters(claims):
    with pytest.raises(tfutil.Error) as caught:
        load_source("x", f"ESC = chr(27)\nclass Odd(Exception):\n    {claims}\nraise Odd('a')")
    assert "\x1b" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "body",
    [
        "try: yield\n    finally: raise error",
        "try: yield\n    except: raise error",
        "with Loud(): yield",
    ],
)
def test_a_dropped_generator_cannot_print(body):
    header = f"""
error = ValueError(chr(27))
class Loud:
    def __enter__(self): pass
    def __exit__(self, *details): raise error
def turns():
    {body}
next(turns())
"""
    load_source("x", header)


def test_handlers_run_while_the_user_handles_an_interrupt():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        net = load_source("x * gain", "try: gain = 1\nfinally: gain = 2")
    assert net.run(ONES)[0, 0] == 2


@pytest.mark.parametrize("field", ["tf.constant(1).constant", "tf.float32.torch"])
def test_our_own_fields_are_out_of_reach(field):
    with pytest.raises(tfutil.Error, match="tried to read the attribute"):
        load_source(f"{field}\nreturn x")
    body = f"try:\n    return {field}\nexcept AttributeError:\n    return 2 * x"
    assert load_source(body).run(ONES)[0, 0] == 2


def test_questions_about_tensors_get_tensorflows_answers():
    body = "x * [getattr(x, 'value', 2), hasattr(x, 'dims'), tf.DType(1) == x.dtype]"
    assert load_source(f"{body} * tf.dtypes.DType(3).size").run(ONES).tolist() == [[8, 0, 4]]


def test_numpy_shows_no_bare_memory():
    with pytest.raises(tfutil.Error, match="where= and no out="):
        load_source("x * np.add(np.ones(3), 1, where=False)")
    net = load_source("x * np.add(np.ones(3), 1, out=np.zeros(3), where=[True, False, True])")
    assert net.run(ONES).tolist() == [[2, 0, 2]]


def test_the_only_real_classes_of_ours_on_offer_are_inert_data_and_layers():
    """Their constructors and class methods are open to source."""
    offered = Importer({}, None, trusted=False).table.values()
    classes = (x for x in offered if isinstance(x, type) and "torch" in x.__module__)
    ours = {x.__name__ for x in classes if not issubclass(x, Layer)}  # see test_stored_cells.py
    assert ours == {"Dimension", "TensorShape", "TensorArray", "EasyDict", "LSTMStateTuple"}
    assert not any(isinstance(x, ModuleType | torch.Tensor) for x in offered)


def test_trust_lifts_the_guard(tmp_path):
    marker = tmp_path / "marker"
    load_source("x", f"import pathlib\npathlib.Path({str(marker)!r}).touch()", trust=True)
    assert marker.exists()


def test_saved_files_get_the_guard_too(tmp_path):
    tfutil.save(load_source("x", "open", trust=True), tmp_path / "harmless")
    tfutil.save(load_source("x * ().__class__([2])[0]", trust=True), tmp_path / "nosy")
    assert tfutil.load(tmp_path / "harmless").run(ONES)[0, 0] == 1
    with pytest.raises(tfutil.Error, match="trust=True"):
        tfutil.load(tmp_path / "nosy")


def test_what_is_never_used_is_never_refused(monkeypatch):
    monkeypatch.setenv("GAIN", "5")
    header = """
        import os, sys, scipy.ndimage, matplotlib.pyplot as plt
        from training import misc
        import logging, typing
        log, Sizes = logging.getLogger(__name__), typing.List[int]
        sys.path.append(os.path.dirname(os.path.abspath(__file__)))
        plt.switch_backend('agg')
        unused = tf.contrib.layers.xavier_initializer()
        def dead_code(a: tf.Nothing):
            return open(undefined_name).__class__
        if __name__ == '__main__':
            dead_code()
    """
    assert load_source("x * int(os.environ.get('GAIN', 2))", header).run(ONES)[0, 0] == 2


@pytest.mark.parametrize("trust", [False, True])
def test_ordinary_python_keeps_its_meaning(trust):
    header = """
        import functools, math
        class Base:
            def __init__(self, start):
                self.__total, self.items = start, [0, 0]
            def __call__(self):
                self.__total += 1
                return self.__total
        class Counter(Base):
            def __init__(self):
                super().__init__(0)
        def _helper(a, *, b=2):
            return a * b
    """
    body = """
        count, table = Counter(), np.zeros([2, 3])
        count.items[count()] += 5
        table[1, 1:] -= 1
        alias = table
        alias *= 2
        def bump():
            nonlocal total
            total += globals()['_helper'](1)
        total = 0
        bump()
        text = '{}{n:02d}{0.real}'.replace('{}', '{0}').format(1, n=2) + f'{total}' + '%d' % 3
        root = functools.reduce(lambda a, b: a + b, (math.sqrt(i) for i in (4, 9)))
        return x * [count() + count.items[1], table.sum(), int(text) + root]
    """
    assert load_source(body, header, trust=trust).run(ONES).tolist() == [[7, -4, 102128]]


def test_an_unsupported_name_is_not_hidden_by_a_fallback():
    body = "try:\n    return tf.decode_csv(x)\nexcept Exception:\n    return x"
    with pytest.raises(tfutil.Error, match=r"N uses tf\.decode_csv.*stored source, line 8"):
        load_source(body)


def test_sibling_modules_are_guarded_and_saved_with_the_network(tmp_path):
    (tmp_path / "src/kit").mkdir(parents=True)
    (tmp_path / "src/kit/gains.py").write_text("from .base import TWO\nSIX = 3 * TWO\n")
    (tmp_path / "src/kit/base.py").write_bytes(b"\xef\xbb\xbfTWO = 2\r\n")
    (tmp_path / "src/nosy.py").write_text("VALUE = open('x')\n")
    header = "import nosy\nfrom kit import gains"
    with pytest.raises(tfutil.Error, match=r"kit\.gains\.SIX.*source_path"):
        load_source("x * gains.SIX", header)
    with pytest.raises(tfutil.Error, match=r"Importing nosy failed.*open"):
        load_source("x * nosy.VALUE", header, source_path=tmp_path / "src")
    tfutil.save(load_source("x * gains.SIX", header, source_path=tmp_path / "src"), tmp_path / "n")
    assert tfutil.load(tmp_path / "n").run(ONES)[0, 0] == 6


def test_trust_survives_plain_pickling_but_a_file_cannot_claim_it():
    net = load_source("x * len(xml.dom.minidom.__name__)", "import xml.dom.minidom", trust=True)
    assert pickle.loads(pickle.dumps(net)).run(ONES)[0, 0] == 15
    with pytest.raises(tfutil.Error, match="trust=True"):
        tfutil.load(io.BytesIO(pickle.dumps(net)))
