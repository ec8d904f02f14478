import numpy as np
import pytest
import torch
from support import assert_close, assert_same_variables

import torchtfutil as tfutil


def shifted(net):
    other = net.clone()
    tfutil.set_vars({variable: variable + 2 for variable in other.vars.values()})
    return other


@pytest.mark.parametrize(
    ("options", "scopes"),
    [
        ({}, ("",)),
        ({"names": "Stage1"}, ("Stage1/",)),
        ({"names": ["*/Up/w*", "lod"]}, ("Stage1/Up/weight", "Stage2/Up/weight", "lod")),
        ({"resolutions": 6}, ("Stage1/", "Paint1/")),
        ({"resolutions": range(4, 99), "names": "Paint*"}, ("Paint1/", "Paint2/")),
    ],
)
def test_only_the_chosen_variables_move(growing, options, scopes):
    before = growing.clone()
    result = tfutil.blend(growing, shifted(growing), 0.25, **options)
    assert result.copy_report.copied == [x for x in growing.vars if x.startswith(scopes)]
    for name in growing.vars:
        assert_close(result.get_var(name), growing.get_var(name) + 0.5 * name.startswith(scopes))
    assert_same_variables(growing, before)


def test_a_copy_is_exact(styled):
    other = shifted(styled)
    assert_same_variables(tfutil.blend(styled, other), other)


def test_noise_goes_by_its_size_and_a_scope_by_its_name(styled):
    chosen = tfutil.blend(styled, styled, resolutions=[12]).copy_report.copied
    assert chosen == ["Painter/noise1", "Painter/Block1/weight", "Painter/Block1/bias"]

    def shrink(x):
        with tfutil.variable_scope("8x8"):
            return x[:, :, ::2, ::2] * tfutil.get_variable("gain", [1])

    net = tfutil.Network("D", shrink, input_shapes=[[None, 3, 8, 8]])
    assert tfutil.blend(net, net, resolutions=8).copy_report.copied == ["8x8/gain"]


def test_counters_are_not_interpolated():
    net = tfutil.Network("N", torch.nn.BatchNorm1d(3), input_shapes=[[None, 3]])
    assert tfutil.blend(net, shifted(net), 0.75).get_var("num_batches_tracked") == 2


def test_what_would_be_ignored_is_refused(growing, styled):
    for other, options, message in [
        (growing, {"names": ["Stage1", "Stage9"]}, "matches 'Stage9'"),
        (growing, {"names": []}, "chooses nothing"),
        (growing, {"resolutions": [5]}, "resolutions are: 3, 6, 12"),
        (growing, {"amount": np.nan}, "finite number"),
        (styled, {}, "it lacks lod"),
        (tfutil.Network("G", "growing.generator", label_size=9), {}, "Stage0/Seed/weight is"),
    ]:
        with pytest.raises(tfutil.Error, match=message):
            tfutil.blend(growing, other, **options)
