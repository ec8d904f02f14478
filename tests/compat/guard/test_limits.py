"""Source that asks for too much, or whose text is meant for the terminal."""

import traceback
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from support import legacy_pickle, load_source, op_source

import torchtfutil as tfutil
from torchtfutil import limits

DOCS = Path(__file__).parents[3] / "docs"
HEADER = "import itertools, math, re"
NESTED = "a = (0,)\nfor _ in range(80):\n    a = (a, a)\n"
DOUBLED = "for _ in range(80):\n    "
BY_LIMIT = {
    "source_steps": [
        "while True:\n    try: pass\n    except: pass",
        "sum(range(10**12))",
        "max(itertools.count())",
        "list(map(max, map(range, [10**12])))",
        "i = iter([1])\nwhile True:\n    i = map(abs, i)",
        "np.ones([500, 500], int) @ np.ones([500, 500], int)",
        "np.linalg.inv(np.eye(400))",
    ],
    "source_bytes": [
        "np.zeros([10**6, 10**6])",
        "np.random.randn(10**6, 10**6)",
        "np.pad(np.ones(1), 10**12)",
        "np.ones(1).repeat(10**12)",
        "np.ones([10**5, 1]) * np.ones(10**5)",
        "np.ones([10**5, 1]) < np.ones(10**5)",
        "np.add(np.ones([10**5, 1]), np.ones(10**5))",
        "np.ones([1, 10**5])[np.zeros(10**5, int)]",
        "np.array([[0] * 10**4] * 10**6)",
        "a = [[0]]\na[0] *= 10**10",
        "list(itertools.product([0], repeat=10**12))",
        "'a'.zfill(10**12)",
        "staticmethod('a'.zfill)(10**12)",
        "class A:\n    __getitem__ = np.ones(1).repeat\nA()[10**12]",
        "('a' * 10**6).replace('a', 'b' * 10**6)",
        "('a' * 10**6).join(['b'] * 10**5)",
        "'%999999999999d' % 1",
        "'%*d' % (10**12, 1)",
        "f'{1:{10**12}}'",
        "'{:999999999999}'.format(1)",
        f"a = [0]\n{DOUBLED}a.extend(a)",
        f"a = [0]\n{DOUBLED}a[:0] = a",
        f"a = [0]\n{DOUBLED}a = [*a, *a]",
        f"a = 'a'\n{DOUBLED}a = f'{{a}}{{a}}'",
        *(NESTED + use for use in ("str(a)", "{a}", "{}[a]", "a[0] in [a]", "tf.constant(a)")),
    ],
    "integer_bits": [
        "10 ** 10 ** 10",
        "1 << 10**12",
        f"a = 3\n{DOUBLED}a *= a",
        "math.factorial(10**8)",
        "round(1, -10**9)",
    ],
    "variable_bytes": ["tf.get_variable('w', [10**6, 10**6])"],
    "graph_operations": ["while True:\n    x += x"],
    "tensor_bytes": [
        "return x * tf.reduce_sum(tf.ones([10**6, 10**6]))",
        "return tf.tile(x, [10**10, 1])",
        "return tf.add_n([tf.tile(x + i, [10**8, 1]) for i in range(50)])",
        "return tf.fill([tf.shape(x)[0] * 10**10], 1.0)",
        "return tf.cond(x[0, 0] > 0, lambda: x, lambda: x * tf.reduce_sum(tf.ones([10**11])))",
    ],
}


@pytest.fixture(autouse=True)
def quickly_reached(monkeypatch):
    for name, value in {
        "source_steps": 50_000,
        "graph_operations": 500,
        "source_bytes": 2**24,
    }.items():
        monkeypatch.setattr(limits, name, value)


@pytest.mark.parametrize(("name", "body"), [(k, v) for k, vs in BY_LIMIT.items() for v in vs])
def test_the_refusal_names_the_line_and_the_limit(name, body):
    with pytest.raises(tfutil.Error, match=rf"stored source, line.*limits\.{name}"):
        load_source(f"{body}\nreturn x", HEADER).run(np.ones([1, 3]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("try: build(x)\nexcept: pass", "RecursionError"),
        ("re.match('(a+)+$', 'a' * 60 + 'b')", "regular expression"),
        ("re.match('(a|a)*$', 'a' * 60 + 'b')", "regular expression"),
        ("re.search('a*' * 12 + 'b', 'a' * 200)", "regular expression"),
        ("np.zeros(1000, 'U100000000')", "array of type"),
        ("np.power(10**30, 10**10)", "plain numbers"),
    ],
)
def test_work_that_no_limit_could_allow(body, message):
    with pytest.raises(tfutil.Error, match=message):
        load_source(f"{body}\nreturn x", HEADER)


@pytest.mark.parametrize(
    "work",
    [
        "tf.nn.conv2d(tf.ones([1, 900, 900, 1]), tf.ones([900, 900, 1, 1]), 1, 'SAME')",
        "tf.ones([600, 600]) @ tf.ones([600, 600])",
        "tf.linalg.inv(tf.ones([600, 600]))",
    ],
)
def test_heavy_work_on_constants_is_not_done_at_import(work, monkeypatch):
    monkeypatch.undo()
    assert load_source("x", f"result = {work}").run(np.ones([1, 3]))[0, 0] == 1
    with pytest.raises(tfutil.Error, match="heavy work outside a build function"):
        load_source("x * tf.reduce_sum(result)", f"result = {work}")


def test_tensors_that_are_freed_do_not_add_up():
    body = "y = tf.tile(x, [10**8, 1])\nfor _ in range(9):\n    y += 1\nreturn y"
    assert load_source(body).output_shape == [None, 3]


def test_time_and_length_are_limited(monkeypatch):
    monkeypatch.setattr(limits, "source_characters", 1000)
    with pytest.raises(tfutil.Error, match="source_characters"):
        load_source("x", "#" * 1000)
    monkeypatch.setattr(limits, "source_steps", 10**12)
    monkeypatch.setattr(limits, "source_seconds", 0.05)
    with pytest.raises(tfutil.Error, match="source_seconds"):
        load_source("while True: pass\nreturn x")


def test_a_limit_can_be_raised_and_holds_for_saved_files(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "integer_bits", 10_000)
    tfutil.save(load_source("x * (2**5000 // 2**4999)"), tmp_path / "n")
    assert tfutil.load(tmp_path / "n").run(np.ones([1, 3]))[0, 0] == 2
    monkeypatch.undo()
    with pytest.raises(tfutil.Error, match="integer_bits"):
        tfutil.load(tmp_path / "n")


def test_the_docs_state_every_limit():
    pages = "".join((DOCS / name).read_text("utf-8") for name in ("security.md", "files.md"))
    assert [each.name for each in fields(limits) if f"| `{each.name}` |" not in pages] == []


def test_arrays_that_are_freed_do_not_add_up():
    net = load_source("x * sum(np.ones(2**18)[0] for _ in range(40))")
    assert net.run(np.ones([1, 3]))[0, 0] == 40


def test_the_limit_on_tensors_grows_with_the_inputs():
    source = op_source("tf.tile(x, [1, 1, 64, 64])", x=(1, 512, 256, 256))
    assert tfutil.load(legacy_pickle(source)).output_shape == [None, 512, 16384, 16384]


def test_arguments_cannot_multiply_themselves(monkeypatch):
    monkeypatch.setattr(tfutil.limits, "unpickled_objects", 20_000)
    value = [0]
    for _ in range(80):
        value = [value, value]
    with pytest.raises(tfutil.Error, match=r"too large|limits\."):
        tfutil.load(legacy_pickle(op_source("x", x=(1, 3)), static_kwargs={"a": value}))


@pytest.mark.parametrize(
    "body",
    [
        "raise ValueError(TEXT)",
        "raise ValueError('plain') from KeyError(TEXT)",
        "try: assert False, TEXT\nexcept: open('x')",
        "getattr(tf, TEXT)(x)",
        "tf.get_variable(TEXT, [1])",
        "(\x1b[2J",
    ],
)
def test_text_cannot_steer_the_terminal(body, capsys):
    with pytest.raises(tfutil.Error) as caught:
        load_source(f"print(TEXT)\n{body}\nreturn x", r"TEXT = '\x1b[2J\x07\r\x9b\u202e'")
    shown = "".join(traceback.format_exception(caught.value)) + "".join(capsys.readouterr())
    assert shown.replace("\n", "").isprintable()


def test_printing_a_network_cannot_steer_the_terminal():
    header = "def part(z, **kwargs):\n    z.set_shape([None, 3])\n    return z"
    body = """
        if 'part' not in kwargs['components']:
            kwargs['components'].part = tflib.Network(chr(27), func_name=part)
        return x
    """
    net = tfutil.load(legacy_pickle(op_source(body, header, x=(1, 3)), name="\x1b", version=4))
    assert "\x1b" not in f"{net!r} {net.components!r} {net.module!r}"
