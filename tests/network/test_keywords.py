"""A keyword gets a warning exactly when the call does not read it. Other warnings are errors."""

import pickle
import textwrap
import warnings

import numpy as np
import pytest
import torch
from support import IMPORTS, legacy_pickle, load_source, op_source, randn

import torchtfutil as tfutil

X = np.ones([1, 3], np.float32)
HELPERS = """
    import functools
    def scale(x, gain=1, **rest): return x * gain
    def shift(x, **rest): return x + 1
    class Options:
        def __init__(self, **options):
            for key in options: setattr(self, key, options[key])
"""


def unread(call, *args, **kwargs):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(*args, **kwargs)
    return sorted({str(x.message).split()[0] for x in caught if "has no effect" in str(x.message)})


def build(signature, body):
    source = f"{IMPORTS}\ndef build(x, {signature}):\n    x.set_shape([None, 3])\n"
    return tfutil.load(legacy_pickle(source + textwrap.indent(textwrap.dedent(body), "    ")))


@pytest.mark.parametrize(
    "body",
    [
        "x * kwargs.get('gain', 1)",
        "x * kwargs.pop('ga' + 'in', 1)",
        "x * (2 if 'gain' in kwargs else 1)",
        "x * dnnlib.EasyDict({'gain': 1, **kwargs}).gain",
        "x * getattr(dnnlib.EasyDict(kwargs), 'gain', 1)",
        "x * {key: kwargs.copy()[key] if key == 'gain' else 0 for key in kwargs}.get('gain', 1)",
        "scale(x, **kwargs)",
        "functools.partial(scale, **dict(kwargs))(x)",
        "scale(x, **{key: 2 for key in kwargs if type(key) is str})",
    ],
)
@pytest.mark.parametrize("value", [2.0, torch.tensor(2.0), np.full(3, 2.0)], ids=type)
def test_source_reads_one_keyword_and_not_the_other(body, value):
    net = load_source(body, "import dnnlib\n" + textwrap.dedent(HELPERS))
    assert net.run(X, gain=value, is_training=False, is_validation=True).tolist() == [[2, 2, 2]]
    if "for key" not in body:
        for _ in range(2):  # the second call finds its trace in the cache
            assert unread(net.run, X, gain=value, rest=value) == ["rest"]
    assert net._body.takes_argument("gain")


@pytest.mark.parametrize(
    "body",
    [
        "x * max([1, *(v for v in kwargs.values() if v)])",
        "x * max([1, *(v for _, v in kwargs.items() if v)])",
        "x * max([1, *(kwargs[key] for key in kwargs)])",
        "x * max([1, *(kwargs.get(key) for key in kwargs)])",
        "x * getattr(Options(**kwargs), 'gain', 1)",
    ],
)
def test_values_that_are_taken_without_their_names_count_as_read(body):
    assert load_source(body, HELPERS).run(X, gain=2).tolist() == [[2, 2, 2]]


@pytest.mark.parametrize(
    "body",
    [
        "x + 1  # gain",
        "scale(x, gain=3)",
        "scale(shift(x, **kwargs))",
        "x * dict(gain=2)['gain']",
        "x * (kwargs.get('gain', 1) if kwargs.get('loud') else 1)",
    ],
)
def test_the_same_word_elsewhere_is_no_read(body):
    net = load_source(body, HELPERS)
    assert unread(net.run, X, gain=3) == unread(net.module, X, gain=3) == ["gain"]
    assert not net._body.takes_argument("gain")
    assert net._body.unread_arguments({"gain": 3}) == ["gain"]


def test_parameters_that_are_ignored_or_replaced():
    body = """
        if is_validation:
            psi = 1
        twice *= 2
        return x * psi * twice * (cutoff if psi != 1 else 1)
    """
    net = build("psi=1, cutoff=1, twice=1, idle=1, is_validation=False", body)
    assert unread(net.run, X, psi=0.5, twice=3, idle=2) == ["idle"]
    assert unread(net.run, X, psi=0.5, is_validation=True) == ["psi"]
    assert unread(net.run, X, psi=1, cutoff=5) == []  # it would count if psi were another
    assert net._body.unread_arguments({"psi": 0.5, "is_validation": True}) == ["psi"]
    assert unread(build("a=1", "return x * locals()['a']").run, X, a=2) == []


def test_each_component_answers_for_itself(styled):
    z, parts = randn(1, 5), styled.components
    w = parts.mapping.run(z, None)
    options = {"truncation_psi": 0.5, "randomize_noise": False}
    assert unread(styled.run, z, None, truncation=0.5, **options) == ["truncation"]
    assert unread(parts.synthesis.run, w, **options) == ["truncation_psi"]
    assert unread(parts.mapping.run, z, None, **options) == sorted(options)
    takes = [[net._body.takes_argument(k) for k in options] for net in (styled, *parts.values())]
    assert sorted(takes) == [[False, False], [False, True], [True, True]]
    for net in (styled.clone(randomize_noise=False), *parts.values()):
        assert {type(key) for key in net.static_kwargs} <= {str}


class Scaled(torch.nn.Module):
    def forward(self, x, idle=0, **options):
        self.last = options
        return x * options.get("gain", 1)


def summed(x, **options):
    return x * sum(options.values(), 0)


def handing_on(x, components, **options):
    if not components:
        components.a = tfutil.Network("A", Scaled, input_shapes=[[None, 3]])
        components.b = tfutil.Network(
            "B", lambda x, bias=0, **_: x + bias, input_shapes=[[None, 3]]
        )
    return components.b(components.a(x, **options), **options)


def test_torch_code_with_any_keywords():
    scaled, adding, parent = (
        tfutil.Network("N", each, input_shapes=[[None, 3]]) for each in (Scaled, summed, handing_on)
    )
    assert unread(scaled.run, X, gain=2, gian=2, idle=1, is_training=True) == ["gian", "idle"]
    assert {type(key) for key in pickle.loads(pickle.dumps(scaled.module.last))} == {str}
    assert adding.run(X, a=1, b=2).tolist() == [[3, 3, 3]]
    assert parent.run(X, gain=2, bias=1).tolist() == [[3, 3, 3]]
    assert unread(parent.run, X, gain=2, other=1) == ["other"]
    assert parent.clone(gain=2, bias=1).run(X).tolist() == [[3, 3, 3]]


def test_commands_judge_as_the_call_does(command, tmp_path):
    body = "x[:, :, None, None] * (kwargs.get('b', 1) if kwargs.get('a') else 1)  # truncation_psi"
    tfutil.save(load_source(body), file := tmp_path / "net.safetensors")
    options = "--seeds", 1, "--truncation-psi", 0.5, "--out", tmp_path
    command("generate", file, *options, error="no truncation_psi")
    command("export", file, tmp_path / "out.py", "--set", "b=2", error="argument b that")
    command("export", file, tmp_path / "out.py", "--set", "a=true", "--set", "b=2")


def test_static_keywords_that_were_just_given(styled):
    late = "x * (kwargs.get('rate', 1) if kwargs.get('is_training') else 1)"
    stored = tfutil.load(legacy_pickle(op_source(late, x=(1, 3)), static_kwargs={"left_over": 1}))
    assert unread(stored.clone, rate=2, gian=2) == ["gian"]
    assert unread(stored.update, {**stored.static_kwargs, "gian": 2}) == ["gian"]
    assert unread(stored.clone, left_over=2) == ["left_over"]
    given = {"randomize_noise": False, "truncation_psi": 1, "truncation": 1}
    assert unread(styled.clone, **given) == ["truncation"]
    assert unread(styled.convert, "styled.generator", **given) == ["truncation"]
    facts = {"label_size": 2, "resolution": 8, "num_channels": 3}
    assert unread(tfutil.Network, "G", "styled.generator", **facts, **given) == ["truncation"]


def test_static_keywords_of_torch_code():
    class Ignoring(torch.nn.Linear):
        def __init__(self, width=1, **rest):
            super().__init__(3, width)

    for func in (Ignoring, lambda x, width=1, **_: x * width):
        assert unread(tfutil.Network, "N", func, input_shapes=[[None, 3]], width=2, a=1) == ["a"]


def test_stored_arguments_cannot_choose_the_function():
    stored = tfutil.load(
        legacy_pickle(op_source("x", x=(1, 3)), static_kwargs={"func": "os.getcwd"})
    )
    with pytest.raises(tfutil.Error, match="func or func_name, not both"):
        tfutil.Network("G", func_name="styled.generator", **stored.static_kwargs)
