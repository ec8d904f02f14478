"""Source that tests for a feature. The expected answers are those of TensorFlow 1.15.5."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest
from support import legacy_pickle, load_source, op_source

import torchtfutil as tfutil

ONES = np.ones([1, 3])
HEADER = """
import collections, itertools, math, os, six
from tensorflow.python.ops import nn_ops
def by_handler(owner, name):
    try:
        look_up(owner, name)
    except AttributeError:
        return False
    return True
def look_up(owner, name):
    return getattr(owner, name)
def answers(owner, name):
    has_default = getattr(owner, name, None) is not None
    return [hasattr(owner, name), has_default, by_handler(owner, name), name in dir(owner)]
"""
# An owner, names that it has (we lack the last), and names that it lacks.
NAMES = [
    ("tf", "concat __version__ decode_csv", "concat_v2 pack anything"),
    ("tf.nn", "relu ctc_loss", "gelu silu"),
    ("tf.compat.v1", "concat decode_csv", "contrib mul"),
    ("tf.compat.v1.nn", "relu ctc_loss", "gelu"),
    ("tf.contrib", "layers crf", "nccl gan"),
    ("tf.contrib.layers", "conv2d gdn", "anything"),
    ("tf.contrib.crf", "crf_decode", "anything"),
    ("tf.keras.layers", "Dense CuDNNLSTM", "MultiHeadAttention"),
    ("tf.image.ResizeMethod", "BILINEAR", "LANCZOS3"),
    ("nn_ops", "relu fractional_max_pool", "gelu"),
    ("x", "shape set_shape consumers", "numpy dims node assign ndim _keras_shape"),
    ("tf.constant(1.0)", "dtype eval", "constant numpy"),
    ("tf.zeros([1]).op", "name get_attr", "shape result"),
    ("x.shape", "ndims as_list as_proto", "sizes value"),
    ("x.shape[1]", "value assert_is_compatible_with", "rank"),
    ("x.dtype", "is_floating", "torch kind"),
    ("tf.get_variable_scope()", "reuse_variables get_variable", "record"),
    ("np", "sqrt float busday_count", "dnnlib concat broadcast_shapes float96"),
    ("np.random", "randn default_rng", "anything"),
    ("np.ones(1)", "shape itemset", "device mT"),
    ("math", "gcd", "prod isqrt"),
    ("collections", "Mapping ChainMap", "anything"),
    ("itertools", "product tee", "izip pairwise"),
    ("os.path", "join", "anything"),
    ("six", "PY3 add_metaclass", "anything"),
]


def truths(expressions, header="", **options):
    """What the expressions are in a build function."""
    body = f"tf.constant(np.array([{expressions}], 'f4').reshape(1, -1)) + 0 * x[:, :1]"
    return load_source(body, HEADER + header, **options).run(ONES)[0].astype(bool).tolist()


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize(("owner", "present", "absent"), NAMES)
def test_every_way_to_ask_gets_the_true_answer(owner, present, absent, trust):
    if trust and not owner.startswith(("tf", "x", "nn_ops")) and owner != "np":
        present, absent = present.split()[0].replace("Mapping", "deque"), "anything"  # real ones
    got = truths(f"answers({owner}, n) for n in {f'{present} {absent}'.split()}", trust=trust)
    assert got == [True] * 4 * len(present.split()) + [False] * 4 * len(absent.split())


def test_variables_classes_and_components_answer_too():
    source = op_source(
        """
        v = tf.get_variable('v', [], initializer=tf.zeros_initializer())
        part = kwargs['components'].setdefault('part', None) or tflib.Network('P', part_of)
        kwargs['components'].part = part
        asked = [(v, 'initializer'), (v, 'load'), (tf.Variable, 'assign'), (part, 'run')]
        asked += [(v, 'store'), (tf.Tensor, 'numpy'), (tf.TensorShape, 'sizes'), (part, 'module')]
        return x[:, :1] * [float(hasattr(*pair)) for pair in asked]
        """,
        "def part_of(x, **_):\n    x.set_shape([None, 3])\n    return x",
        x=(1, 3),
    )
    net = tfutil.load(legacy_pickle(source, [("v", 0.0)], version=4))
    assert net.run(ONES).tolist() == [[1] * 4 + [0] * 4]


def test_trusted_source_may_mark_a_tensor():
    body = "x.mark = 2\nreturn x * [getattr(x, 'mark', 5), getattr(x, 'node', 3), len(vars()) > 0]"
    assert load_source(body, trust=True).run(ONES).tolist() == [[2, 3, 1]]


IMPORTS = {
    "from tensorflow.python.ops import nccl_ops": True,
    "from tensorflow.contrib import crf": True,
    "import tensorflow.compat.v1 as v1": True,
    "from tensorflow import decode_csv": True,
    "from dnnlib.tflib import Optimizer, custom_ops, lerp": True,
    "import shutil": True,
    "import tensorflow.contrib.gan": False,
    "from tensorflow.contrib.nccl import all_sum": False,
    "from tensorflow.contrib.gan import *": False,
    "from tensorflow.python.ops import anything": False,
    "from tensorflow.python.ops.nn_ops import gelu": False,
    "from tensorflow.compat.v1 import contrib": False,
    "from numpy import concat": False,
    "from itertools import izip": False,
    "import cPickle": False,
}


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("handler", ["except ImportError", "except", "except ERRORS"])
def test_an_import_fails_where_it_did(handler, trust):
    blocks = (f"try:\n    {x}\n    GOT += [1]\n{handler}:\n    GOT += [0]\n" for x in IMPORTS)
    header = "GOT, ERRORS = [], (KeyError, ImportError)\n" + "".join(blocks)
    assert truths("GOT", header, trust=trust) == list(IMPORTS.values())


def test_a_sibling_passes_its_import_error_on(tmp_path):
    (tmp_path / "newer.py").write_text("from tensorflow.nn import gelu")
    header = "try:\n    import newer\nexcept ImportError:\n    newer = None"
    assert truths("newer is None", header, source_path=tmp_path) == [True]


def test_a_name_that_never_was_does_no_harm_until_it_is_used():
    header = "from tensorflow.contrib import gan\nold = tf.concat_v2\n"
    header += "try:\n    import config\nexcept ImportError:\n    raise SystemExit"
    assert load_source("x", header).run(ONES)[0, 0] == 1
    with pytest.raises(tfutil.Error, match=r"uses tf\.concat_v2"):
        load_source("old([x, x], 1)", header)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("tf.decode_csv(x) if hasattr(tf, 'decode_csv') else x", "tf.decode_csv"),
        ("getattr(tf.nn, 'ctc_loss', tf.abs)(x)", "tf.nn.ctc_loss"),
        ("try:\n    return x.eval()\nexcept AttributeError:\n    return x", "tf.Tensor.eval"),
        ("x if getattr(x, 'graph', None) is None else -x", "tf.Tensor.graph"),
        ("x if hasattr(tf.Session, 'anything') else -x", "tf.Session.anything"),  # not recorded
    ],
)
def test_what_we_lack_is_refused_and_never_passed_over(body, name):
    with pytest.raises(tfutil.Error, match=f"uses {name}, which is not supported"):
        load_source(body)


@pytest.mark.parametrize("file", ["tflib/tfutil.py", "tflib/__init__.py"])
def test_only_its_own_copy_tells_what_a_fork_added_to_dnnlib(tmp_path, file):
    asked = "hasattr(tflib, name) for name in ('lerp', 'set_vars', 'added', 'other')"
    with pytest.warns(tfutil.NetworkWarning, match=r"tflib\.added, .*the module dnnlib: "):
        assert truths(asked) == [True, True, False, False]
    (tmp_path / "dnnlib/tflib").mkdir(parents=True)
    (tmp_path / "dnnlib" / file).write_text("def added(x):\n    return x")
    assert truths(asked, source_path=tmp_path) == [True, True, True, False]


OPTION_TESTS = [
    "import config\nON = hasattr(config, 'wide')",
    "import config\nON = getattr(config, 'wide', False)",
    "import config\nON = 'wide' in dir(config)",
    "import config\nON = vars(config).get('wide')",
    "import config\nON = 'wide' in config.__dict__.keys()",
    "import config\ntry:\n    ON = bool(config.wide)\nexcept AttributeError:\n    ON = False",
    "import config\ntry:\n    ON = config.wide\nexcept:\n    ON = False",
    "try:\n    from config import wide as ON\nexcept ImportError:\n    ON = False",
    "from config import *\ntry:\n    ON = wide\nexcept NameError:\n    ON = False",
]
SAYS_NO = r"tests for config\.wide, .*answer was no.*supply the module config: .*--source-path"


def wide_or_not(header, size):
    source = op_source("x[:, :1] * tf.get_variable('w', [5 if ON else 3])", header, x=(1, 3))
    return legacy_pickle(source, [("w", np.ones(size))])


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("header", OPTION_TESTS)
def test_an_option_of_an_absent_module_is_taken_to_be_unset(header, trust, tmp_path):
    with pytest.warns(tfutil.NetworkWarning, match=SAYS_NO) as seen:
        assert tfutil.load(wide_or_not(header, 3), trust=trust).output_shape == [None, 3]
    assert len(seen) == 1
    misfit = pytest.raises(tfutil.Error, match=f"do not fit.*{SAYS_NO}")
    with pytest.warns(tfutil.NetworkWarning), misfit:
        tfutil.load(wide_or_not(header, 5), trust=trust)
    for text, size in (("wide = True", 5), ("other = 1", 3)):
        (tmp_path / "config.py").write_text(text)
        net = tfutil.load(wide_or_not(header, size), trust=trust, source_path=tmp_path)
        assert net.output_shape == [None, size]


def test_a_name_that_a_star_might_have_brought_is_told_of():
    with pytest.warns(tfutil.NetworkWarning, match=SAYS_NO):
        assert truths("'wide' in globals()", "from config import *") == [False]


@pytest.mark.parametrize(
    "body",
    [
        "x * config.gain",
        "x * len(vars(config))",
        "try:\n    return config.improve(x)\nexcept Exception:\n    return x",
    ],
)
def test_what_is_no_test_still_needs_the_module(body):
    with pytest.raises(tfutil.Error, match=r"uses config.*source_path"):
        load_source(body, "import config")


def test_a_failed_build_names_the_module_too():
    failure = pytest.raises(tfutil.Error, match=f"AssertionError.*{SAYS_NO}")
    with pytest.warns(tfutil.NetworkWarning), failure:
        load_source("assert hasattr(config, 'wide')\nreturn x", "import config")


def test_a_warning_that_is_an_error_cannot_be_caught_by_the_source():
    body = "try:\n    hasattr(config, 'wide')\nexcept Exception:\n    pass\nreturn x"
    with warnings.catch_warnings(action="error"), pytest.raises(tfutil.NetworkWarning):
        load_source(body, "import config")


def test_the_answer_holds_in_copies_and_files_and_is_told_once_for_each(tmp_path):
    body, header = "x * getattr(config, 'wide', 2)", "from kit import config"
    with pytest.warns(tfutil.NetworkWarning, match=r"kit\.config\.wide.* module kit: "):
        net = load_source(body, header)
    twins = [net.clone(), net.clone(is_validation=True), copy.deepcopy(net)]
    tfutil.save(twins, tmp_path / "saved")
    with pytest.warns(tfutil.NetworkWarning) as seen:
        twins += [*tfutil.load(tmp_path / "saved"), pickle.loads(pickle.dumps(net))]
    assert len(seen) == 2
    assert [each.run(ONES)[0, 0] for each in twins] == [2] * 7

    (tmp_path / "kit").mkdir()
    (tmp_path / "kit/config.py").write_text("wide = 7")
    net = tfutil.load(tmp_path / "saved", source_path=tmp_path)[0]
    for each in (net.clone(is_validation=True), tfutil.load(io.BytesIO(pickle.dumps(net)))):
        assert each.run(ONES)[0, 0] == 7


@pytest.mark.filterwarnings("ignore::torchtfutil.NetworkWarning")
def test_the_advice_works_on_the_command_line(tmp_path, command):
    path, out = tmp_path / "wide.pkl", tmp_path / "wide.safetensors"
    path.write_bytes(wide_or_not(OPTION_TESTS[0], 5).getvalue())
    command("convert", path, out, error="supply the module config")
    (tmp_path / "config.py").write_text("wide = True")
    command("convert", path, out, "--source-path", tmp_path)
    assert tfutil.load(out).output_shape == [None, 5]


def test_the_users_own_module_is_not_warned_of_a_package_that_is_absent(tmp_path, monkeypatch):
    header = "try:\n    import no_such_package\n    GAIN = 2\nexcept ImportError:\n    GAIN = 3"
    (tmp_path / "optional_user.py").write_text(op_source("x * GAIN", header, x=(1, 3)))
    monkeypatch.syspath_prepend(tmp_path)
    assert tfutil.Network("N", func="optional_user.build").run(ONES)[0, 0] == 3
