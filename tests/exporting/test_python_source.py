"""The python format, whose text the pt2 and onnx formats are traced from too."""

import ast
import builtins
import json
import runpy
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_close,
    fixture_arrays,
    fixture_network,
    legacy_pickle,
    load_source,
    op_source,
    randn,
)

import torchtfutil as tfutil
from torchtfutil.compat.codegen import identifiers, module_text


@pytest.fixture
def exported(tmp_path):
    def export(net, **options):
        tfutil.export(net, tmp_path / "model.py", **options)
        return runpy.run_path(str(tmp_path / "model.py"))["load"]().requires_grad_(False)

    return export


@pytest.mark.filterwarnings("ignore:.*The export keeps today's values")
@pytest.mark.parametrize("name", ["growing", "critic", "styled"])
def test_it_gives_what_tensorflow_recorded(name, exported):
    net, recorded = fixture_network(name), fixture_arrays(name)
    inputs = [recorded[f"in{index}"] for index in range(net.num_inputs)]
    before = tfutil.run(net.vars)
    for number, call in enumerate(json.loads(str(recorded["about"]))["calls"]):
        tfutil.set_vars({net.vars[k]: v for k, v in {**before, **call.get("set", {})}.items()})
        module = exported(net, kwargs=call.get("kwargs"))
        outputs = module(*(torch.tensor(x) for x in inputs if x.size))
        for index, got in enumerate(outputs if isinstance(outputs, tuple) else [outputs]):
            assert_close(got.numpy(), recorded[f"{number}/out{index}"], what=f"call {number}")


def test_it_needs_only_torch_and_safetensors(styled, tmp_path):
    def only_those(name, *args):
        assert name.partition(".")[0] in ("torch", "safetensors", *sys.stdlib_module_names)
        return __import__(name, *args)

    tfutil.export(styled, path := tmp_path / "model.py", kwargs={"randomize_noise": False})
    model = {"__file__": path, "__name__": "model"}
    model["__builtins__"] = vars(builtins) | {"__import__": only_those}
    exec(path.read_text(), model)
    got = model["load"]()(torch.ones(5, 5), torch.ones(5, 2)).numpy(force=True)
    assert_close(got, styled.run(np.ones([5, 5]), np.ones([5, 2]), randomize_noise=False))


def test_it_is_named_after_the_layers_and_can_be_trained(growing, exported, tmp_path):
    module = exported(growing).requires_grad_()
    layers = {"stage0_seed", "stage1_up", "stage1_mix", "stage2_up", "stage2_mix", "paint2"}
    assert layers <= dict(module.named_children()).keys()
    assert torch.equal(module.stage1_mix.weight, growing.vars["Stage1/Mix/weight"])
    assert "F.conv2d(x, weight, padding=1)" in (tmp_path / "model.py").read_text()
    inputs = [torch.tensor(randn(2, shape[1])) for shape in growing.input_shapes]
    module(*(x for x in inputs if x.numel())).square().sum().backward()
    growing(*inputs).square().sum().backward()
    expected = growing.vars["Stage1/Up/weight"].grad
    assert_close(module.stage1_up.weight.grad.numpy(), expected.numpy())


@pytest.mark.parametrize(
    "body",
    [
        "tf.nn.conv2d(x, np.float32(k), [1, 2, 2, 1], 'SAME')",
        "tf.nn.conv2d(x, np.float32(k), [1] * 4, 'SAME', dilations=[1, 2, 2, 1])",
        "tf.nn.conv2d_transpose(x, np.float32(k), tf.shape(x) * [1, 2, 2, 1], [1, 2, 2, 1])",
        "tf.nn.avg_pool(x, 3, 2, 'SAME') + tf.nn.max_pool(x, 2, 2, 'SAME')",
        "tf.image.resize_bilinear(x, tf.shape(x)[1:3] * 2)",
        "tf.image.resize_bicubic(x, [5, 7]) + tf.image.resize_nearest_neighbor(x, [5, 7])",
        "tf.pad(x, [[0, 0], [1, 2], [2, 0], [0, 0]], 'REFLECT')[:, ::-2, 1:, ::-1]",
        "tf.cumsum(tf.gather(x, [1, 0], axis=3), 1, exclusive=True)",
        "tf.cast(tf.shape(x), tf.float32)[1] * tf.maximum(x, -np.inf) - tf.pow(2.0, x)",
        "tf.cast(tf.argmax(x, 1), tf.float64) * 0.1 + tf.cast(tf.range(2), tf.float64)",
        "tf.cond(tf.reduce_mean(x) > 0, lambda: tf.erf(x), lambda: -2.0 - x)",
        "tf.stack(tf.split(x, 2, 3), 1) + tf.random_uniform([tf.shape(x)[0], 1, 1, 1, 1])",
        "tf.cast(tf.depth_to_space(tf.concat([x, x], 3), 2), tf.float16) * 3",
        "tf.range(tf.shape(x)[0]), tf.range(0.5, tf.to_float(tf.shape(x)[1]), 1.5) + x[0, 0, 0, 0]",
        "tf.linspace(x[0, 0, 0, 0], 2.0, 4), tf.slice(x, [0, 1, 0, 1], [-1, 2, 3, -1])",
        "tf.truncated_normal(tf.shape(x)) + tf.ensure_shape(x, [None, None, None, 2])",
        "tf.pad(x, [[0, 0], [0, 0], [tf.shape(x)[0], 1], [0, 0]])",
        "tf.reduce_mean(tf.to_int32(x * 9), 1)",
        "tf.cast(x, tf.int32) // 2, tf.reduce_prod(x, 3), tf.where(x > 0, x, tf.ones_like(x))",
    ],
)
@pytest.mark.parametrize("size", [(6, 6), (None, None)])
def test_operations_at_fixed_and_free_sizes(body, size, exported):
    source = op_source(body, "k = np.arange(36).reshape(3, 3, 2, 2) / 9", x=(1, *size, 2))
    net, x = tfutil.load(legacy_pickle(source)), randn(2, size[0] or 7, size[1] or 10, 2)
    module = exported(net)
    torch.manual_seed(1)
    expected = net.get_output_for(x, return_as_list=True)
    torch.manual_seed(1)
    got = module(torch.tensor(x))
    for a, b in zip(got if isinstance(got, tuple) else [got], expected, strict=True):
        assert a.dtype == b.dtype
        assert_close(a.numpy(), b.numpy())


@pytest.mark.parametrize("keeps", [False, True])
def test_an_output_without_a_batch_axis_is_exported_as_it_is(keeps, exported):
    module, x = exported(load_source(f"x, tf.reduce_mean(x, keepdims={keeps})")), randn(4, 3)
    assert_close(module(torch.tensor(x))[1], x.mean(keepdims=keeps))


def test_an_array_argument_is_fixed_and_another_is_an_input(exported):
    net = load_source("x * kwargs.get('a', 1) + kwargs.get('b', 0) - kwargs.get('c', 0)")
    module = exported(net, kwargs={"b": np.arange(3.0)}, expose={"c": 0.5, "a": [1.0, 1, 1]})
    got = module(torch.ones(1, 3), torch.tensor(10.0), torch.tensor([2.0, 3, 4]))
    assert got.tolist() == [[-8, -6, -4]]


def test_an_input_that_is_no_float_is_shown_with_its_type(exported, capsys):
    module = exported(load_source("x * tf.to_float(kwargs.get('n', 1))"), expose={"n": 2})
    assert "Inputs: x, n (int64)." in capsys.readouterr().out
    assert module(torch.ones(1, 3), torch.tensor(5)).tolist() == [[5, 5, 5]]


@pytest.mark.parametrize("option", ["kwargs", "expose"])
def test_an_argument_that_a_component_ignores_is_pointed_out(option, styled, exported):
    with pytest.raises(tfutil.Error, match="no argument truncation_psi"):
        exported(styled.components.synthesis, **{option: {"truncation_psi": 0.7}})
    with pytest.warns(tfutil.NetworkWarning, match="Changing gain did not change"):
        exported(load_source("x + 0 * kwargs.get('gain', 1.0)"), **{option: {"gain": 0.7}})


def test_the_check_moves_an_exposed_zero(exported, monkeypatch):
    wrong = "lambda x, shift: network(x, shift * 0)"
    monkeypatch.setattr(
        module_text, "_FILE", module_text._FILE.replace("network.to(device).eval()", wrong)
    )
    with pytest.raises(tfutil.Error, match="differs from the source"):
        exported(load_source("x + kwargs.get('shift', 0)"), expose={"shift": 0.0})


def test_no_tolerance_admits_another_shape(exported, monkeypatch):
    wrong = "lambda x: network(x)[:1]"
    monkeypatch.setattr(
        module_text, "_FILE", module_text._FILE.replace("network.to(device).eval()", wrong)
    )
    for tolerance, error in ((1e30, "gives other shapes"), (np.inf, "must be a finite number")):
        with pytest.raises(tfutil.Error, match=error):
            exported(load_source("-x"), tolerance=tolerance)


def test_updates_are_left_out_and_the_network_is_untouched(styled, exported):
    before = styled.get_var("centre")
    with pytest.warns(tfutil.NetworkWarning, match="updates centre at each call"):
        exported(styled, kwargs={"is_training": True})
    assert np.array_equal(styled.get_var("centre"), before)


def test_all_that_cannot_be_exported_is_named(tmp_path):
    net = load_source("tf.map_fn(tf.sin, x) + tf.gradients(tf.reduce_sum(x * x), x)[0]")
    with pytest.raises(tfutil.Error, match="cannot be exported") as caught:
        tfutil.export(net, tmp_path / "model.py")
    assert "a loop whose length is not fixed" in str(caught.value) and "tf.gradients" in str(
        caught.value
    )
    assert not list(tmp_path.iterdir())


def test_a_wrong_export_does_not_replace_the_file(growing, tmp_path, monkeypatch):
    wrong = "lambda *inputs: network(*inputs) * 1.001"
    monkeypatch.setattr(
        module_text, "_FILE", module_text._FILE.replace("network.to(device).eval()", wrong)
    )
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(tfutil.Error, match=r"differs from the source network by 1\.0e-03"):
        tfutil.export(growing, tmp_path / "model.py")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


@given(st.text())
def test_any_name_stays_a_name_or_a_comment(name):
    words = identifiers.prose(name)
    body = f' """{words}"""\n {identifiers.identifier(name)} = 1  # {words}'
    text = f"class {identifiers.class_name(name)}:\n{body}"
    (definition,) = ast.parse(text).body
    assert len(definition.body) == 2


def test_names_from_the_file_cannot_become_code_or_hide_torchs(exported):
    body = """
    for scope in ("forward", "torch", "a-b", "a_b"):
        with tf.variable_scope(scope):
            x = x * tf.get_variable("training", [3])
    return x
    """
    variables = [
        (f"{x}/training", np.float32([1, 2, 3])) for x in ("forward", "torch", "a-b", "a_b")
    ]
    pickled = legacy_pickle(op_source(body, x=(1, 3)), variables, name='"""\nraise SystemExit\\')
    assert exported(tfutil.load(pickled))(torch.ones(1, 3)).tolist() == [[1, 16, 81]]


@pytest.mark.parametrize(
    ("more", "kwargs", "is_advised"),
    [("0", {}, True), ("noise()", {}, False), ("noise()", {"randomize_noise": False}, False)],
)
def test_fixed_noise_is_advised_only_where_that_ends_the_draws(tmp_path, more, kwargs, is_advised):
    body = f"""
    noise = lambda: tf.random_normal(tf.shape(x))
    return x + (noise() if kwargs.get("randomize_noise", True) else 0) + {more}
    """
    net = tfutil.load(legacy_pickle(op_source(body, x=(None, 3))))
    report = str(tfutil.export(net, tmp_path / "model.py", kwargs=kwargs))
    assert "draws new random numbers" in report
    assert ("randomize_noise=False" in report) == is_advised
