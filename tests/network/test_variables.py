"""A network's fields and variables, and copying between networks."""

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_variables, fixture_arrays, randn

import torchtfutil as tfutil


def changed(net, before):
    return {name for name in net.vars if not np.array_equal(net.get_var(name), before[name])}


def test_fields(critic, styled):
    assert (critic.name, critic.scope, styled.scope) == ("N", "N", "N_1")
    assert (critic.num_inputs, critic.num_outputs) == (1, 2)
    assert (critic.input_names, critic.output_names) == (["images_in"], ["scores_out", "rest"])
    assert (critic.input_shape, critic.output_shape) == ([None, 3, 8, 12], [None, 1])
    assert tfutil.shape_to_list(critic.input_templates[0].shape) == [None, 3, 8, 12]
    assert list(styled.own_vars) == ["contrast", "centre"]
    assert styled.components.mapping.vars["Dense/weight"] is styled.vars["Mapper/Dense/weight"]
    assert set(map(id, styled.module.parameters())) == set(map(id, styled.trainables.values()))


def test_accessors(styled):
    variable = styled.vars["Mapper/Dense/weight"]
    assert styled.get_var_localname(variable) == "Mapper/Dense/weight"
    assert styled.get_var_localname("N/centre:0") == "centre"
    assert styled.find_var("N/centre:0") is styled.find_var("centre") is styled.vars["centre"]
    assert styled.find_var("center") is None
    styled.set_var(variable, np.ones([7, 4]))
    styled.get_var(variable)[:] = 5
    assert (variable == 1).all()
    with pytest.raises(tfutil.Error, match=r"no variable 'center'.*'centre'"):
        styled.set_var("center", np.zeros(4))
    with pytest.raises(tfutil.Error, match=r"centre has shape \[1\].*\[4\]"):
        styled.set_var("centre", [0])


def test_resets_reach_what_they_name(styled):
    before = tfutil.run(styled.vars)
    styled.reset_own_vars()
    assert changed(styled, before) == {"centre"}
    styled.reset_trainables()
    assert changed(styled, before) == {"centre", *styled.trainables}
    assert styled.get_var("Painter/Block0/bias").tolist() == [0.25] * 4
    styled.reset_vars()
    assert changed(styled, before) == styled.vars.keys() - {"contrast", "Painter/contrast"}


def test_copies_reach_what_they_name(styled):
    other, wanted = styled.clone(), tfutil.run(styled.vars)
    other.reset_vars()
    other.copy_trainables_from(styled, strict=True)
    assert changed(other, wanted) == {"centre", "Painter/noise0", "Painter/noise1"}
    assert other.copy_own_vars_from(styled).copied == ["contrast", "centre"]
    assert changed(other, wanted) == {"Painter/noise0", "Painter/noise1"}
    other.copy_vars_from(styled, strict=True)
    assert_same_variables(other, styled)


def test_copying_reports_both_sides(growing):
    with pytest.warns(tfutil.NetworkWarning, match="no place for 6 variables.*Stage2/Up/weight"):
        small = growing.clone(stages=2)
    for method in (small.copy_vars_from, small.copy_own_vars_from, small.copy_trainables_from):
        with pytest.warns(tfutil.NetworkWarning, match="not copied: Stage2/Up/weight"):
            method(growing)
    with pytest.warns(tfutil.NetworkWarning, match="will not average .* Stage2/Up/weight"):
        small.setup_as_moving_average_of(growing)
    assert small.copy_report.missing == []
    assert {name.partition("/")[0] for name in small.copy_report.unused} == {"Stage2", "Paint2"}
    before = tfutil.run(growing.vars)
    small.reset_vars()
    with pytest.raises(tfutil.Error, match="only in N: Stage2/Up/weight"):
        growing.copy_vars_from(small, strict=True)
    assert not changed(growing, before)
    with pytest.warns(tfutil.NetworkWarning, match="no value for 6 variables.*Stage2/Up/weight"):
        assert growing.copy_vars_from(small).missing == small.copy_report.unused
    with pytest.raises(tfutil.Error, match=r"Seed/weight is \[6, 24\] .* but \[8, 24\]"):
        growing.clone(label_size=2)


def test_new_variables_of_a_clone_are_initialised(growing):
    with pytest.warns(tfutil.NetworkWarning, match="Stage3"):
        larger = growing.clone(stages=4)
    assert 0.8 < larger.get_var("Stage3/Up/weight").std() < 1.2
    assert not larger.get_var("Stage3/Up/bias").any()


def test_convert_in_both_libraries_forms(styled, growing):
    with pytest.warns(tfutil.NetworkWarning, match="Half has no place"):
        assert growing.convert("Half", "growing.part", last=1).output_shapes[1] == [None, 3, 4, 6]
    again = styled.convert("styled.generator", new_name="Again", truncation_psi=1)
    assert (again.name, again.static_kwargs) == ("Again", {"label_size": 2, "truncation_psi": 1})
    assert_same_variables(again, styled)


def test_moving_average(styled):
    average, betas = styled.clone(), [0.75]
    average.reset_vars()
    start, target = tfutil.run([average.vars, styled.vars])
    update = average.setup_as_moving_average_of(styled, beta=lambda: betas[0])
    update()
    betas[0] = torch.tensor(0.5)
    tfutil.run(update)
    tfutil.run(update, {"beta": 0.2})
    for name in styled.vars:
        kept = 0.75 * 0.5 * 0.2 if name in styled.trainables else 0
        assert_close(average.get_var(name), kept * start[name] + (1 - kept) * target[name])


def test_two_halves_make_the_whole_and_the_second_takes_any_field(growing):
    recorded = fixture_arrays("growing")
    kwargs = {"first": 1, "latent_depth": 4, "latent_size": [None, 4, 2, 3]}
    with pytest.warns(tfutil.NetworkWarning, match="no place"):
        a = growing.clone_and_update("A", {"last": 0}, "growing.part")
        b = growing.clone_and_update("B", kwargs=kwargs, func="growing.part")
    field = a.run(recorded["in0"])[0]
    assert_close(b.run(field)[1], recorded["0/out0"])

    tensors, module = b.vars, b.module
    b.update_latent_size(7, 5)
    assert (b.input_shape, b.output_shapes[1]) == ([None, 4, 7, 5], [None, 3, 28, 20])
    assert b.module is module
    assert all(b.vars[name] is tensor for name, tensor in tensors.items())
    assert b.run(randn(1, 4, 7, 5))[1].shape == (1, 3, 28, 20)
    assert_close(b.run(field, latent_size=[None, 4, 2, 3])[1], recorded["0/out0"])
    with pytest.raises(tfutil.Error, match=r"\[None, 4, 7, 5\]"):
        b.run(field)


def test_update_leaves_nothing_stale(styled):
    z = randn(2, 5)
    expected = styled.run(z, None, truncation_psi=0.1, randomize_noise=False)
    styled.run(z, None)
    styled.update({"label_size": 2, "truncation_psi": 0.1, "randomize_noise": False})
    np.testing.assert_array_equal(styled.run(z, None), expected)
    styled.update({"label_size": 2, "truncation_psi": 0.1})
    assert not np.array_equal(styled.run(z, None), expected)


def test_update_sets_unused_variables_aside_and_refuses_new_ones(growing, tmp_path):
    original = growing.clone()
    growing.update({"stages": 2})
    tfutil.save(growing, tmp_path / "small")
    assert tfutil.load(tmp_path / "small").output_shape == [None, 3, 4, 6]
    growing.update({})
    with pytest.raises(tfutil.Error, match="Stage3/Up/weight is new"):
        growing.update({"stages": 4})
    assert growing.static_kwargs == {}
    assert_same_variables(growing, original)


@pytest.mark.parametrize(
    ("method", "use"),
    [
        ("find_var", lambda net: net.get_var("weight")),
        ("reset_own_vars", lambda net: net.reset_vars()),
        ("get_output_for", lambda net: net.get_activations(randn(2, 3), layers="output")),
        ("clone_and_update", lambda net: net.convert(new_func_name=torch.nn.Linear)),
    ],
)
def test_methods_use_what_a_subclass_overrides(method, use):
    calls = []

    def override(self, *args, **kwargs):
        calls.append(method)
        return getattr(tfutil.Network, method)(self, *args, **kwargs)

    kind = type("Own", (tfutil.Network,), {method: override})
    use(kind("N", torch.nn.Linear, in_features=3, out_features=1, input_shapes=[[None, 3]]))
    assert calls == [method]
