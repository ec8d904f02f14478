"""Every kind of `func` gives a whole Network."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import FIXTURES, assert_close, assert_same_variables, randn
from torch import nn
from torch_networks import Classifier, make_classifier, nested, perceptron

import torchtfutil as tfutil

SHAPES = {"input_shapes": [[None, 3]]}
X = randn(5, 3)
KINDS = {
    "class": lambda: tfutil.Network("N", Classifier, width=6, **SHAPES),
    "factory": lambda: tfutil.Network("N", make_classifier, width=6, **SHAPES),
    "instance": lambda: tfutil.Network("N", Classifier(6), **SHAPES),
    "name": lambda: tfutil.Network("N", func_name="torch_networks.Classifier", **SHAPES),
    "function": lambda: tfutil.Network("N", "torch_networks.perceptron", width=6, **SHAPES),
    "nested": lambda: tfutil.Network("N", nested, width=6, **SHAPES),
}


@pytest.fixture(params=KINDS)
def net(request):
    return KINDS[request.param]()


def test_fields_and_layers(net):
    assert (net.input_names, net.input_shapes) == (["features"], [[None, 3]])
    assert net.output_shapes == [[None, 2]]
    held = [id(variable) for layer in net.list_layers() for variable in layer.trainables]
    assert sorted(held) == sorted(map(id, net.module.parameters()))
    assert sorted(held) == sorted(map(id, net.trainables.values()))


def test_running_and_looking_change_nothing(net):
    before = net.clone()
    net.print_layers()
    assert_close(net.run(X, minibatch_size=2), net.run(X))
    assert_same_variables(net, before)
    assert net.module.training
    net.run(X, is_training=True)
    assert any((net.vars[k] != before.vars[k]).any() for k in net.vars.keys() - net.trainables)


def test_copies_are_equal_and_independent(net):
    expected, twins = net.run(X), [net.clone(), pickle.loads(pickle.dumps(net))]
    tensors = net.vars
    net.reset_vars()
    assert all(net.vars[name] is tensor for name, tensor in tensors.items())
    assert not np.allclose(net.run(X), expected, atol=1e-7, rtol=0)
    for twin in twins:
        np.testing.assert_array_equal(twin.run(X), expected)


@pytest.mark.parametrize("kind", ["class", "function", "nested"])
def test_update_and_reset_use_the_real_builder(kind):
    net = KINDS[kind]()
    bias = list(net.trainables.values())[-1]
    bias.data.zero_()
    expected = 3 * net.run(X)
    net.update({"width": 6, "scale": 3})
    assert_close(net.run(X), expected)
    net.reset_trainables()
    assert bias.tolist() == [7, 7]


def test_an_instance_is_wrapped_as_it_is():
    module = Classifier().eval()
    expected = module(torch.tensor(X), shift=1)
    net = tfutil.Network(None, module, shift=1, **SHAPES)
    net.update({"shift": 2})
    assert (net.module, net.name) == (module, "Classifier")
    assert_close(net(X), expected + 1)
    module.requires_grad_(False)
    assert len(net.trainables) == 6


def test_activations_are_taken_before_later_in_place_steps():
    net = KINDS["class"]()
    found = net.get_activations(X, layers=["hidden", "norm"], is_training=False)
    assert_close(found["hidden"], net.module.hidden(torch.tensor(X)))
    assert found["norm"].min() < 0
    net = KINDS["nested"]()
    expected = np.tanh(X @ net.get_var("Inner/Hidden/weight") + 7)
    assert_close(
        net.get_activations(X, layers="Inner/Hidden")["Inner/Hidden"].detach().numpy(), expected
    )


def test_free_axes_lazy_modules_and_integer_inputs():
    conv = tfutil.Network("C", lambda: nn.LazyConv2d(5, 3), input_shapes=[[None, 2, None, 9]])
    conv.reset_vars()
    assert conv.output_shape == [None, 5, None, 7]
    table = tfutil.Network("T", nn.Embedding(4, 2), input_shapes=[[None]], input_dtypes=["int64"])
    np.testing.assert_array_equal(table.run([3, 0]), table.get_var("weight")[[3, 0]])


@pytest.mark.parametrize(
    ("func", "kwargs", "message"),
    [
        (Classifier, {}, "needs input_shapes"),
        (Classifier, {"input_shapes": [None, 3]}, "needs input_shapes"),
        (Classifier, {"input_shapes": [[None, 4]]}, r"failed on zeros of input_shapes=\[\[None, 4"),
        (Classifier, {"depth": 1, **SHAPES}, "'depth'"),
        (perceptron, {"depth": 1, **SHAPES}, "'depth'"),
        (lambda a, b: a, SHAPES, r"2 inputs \(a, b\)"),
        (lambda a: {"y": a, "n": 1}, SHAPES, "must return a tensor.* int as n"),
        ("nowhere.build", {}, "No module for 'nowhere.build'"),
        ("growing.generater", {}, "'generator'"),
        (None, {}, "func must be"),
    ],
)
def test_bad_builders(func, kwargs, message):
    with pytest.raises(tfutil.Error, match=message):
        tfutil.Network("N", func, **kwargs)


def test_tf1_source_is_read_without_importing_it_or_tensorflow():
    script = f"""
import sys
sys.path.append({str(FIXTURES.parent)!r})
import torchtfutil
net = torchtfutil.Network(func="networks.styled.generator", label_size=1)
print(net.name, net.run([[0] * 5], None).shape, net.get_var("Painter/Block0/bias")[0])
print([name for name in sys.modules if name.startswith(("tensorflow", "networks", "dnnlib"))])
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines() == ["generator (1, 3, 8, 12) 0.25", "[]"]


def test_a_tf1_function_object_is_read_as_text_too():
    import growing

    assert tfutil.Network("D", growing.discriminator).output_names == ["scores_out", "rest"]


def test_a_module_inside_a_function_is_not_trained_by_building_or_running():
    def outer(x, components):
        if not components:
            components.inner = tfutil.Network("Inner", Classifier, **SHAPES)
        return components.inner(x)

    net = tfutil.Network("N", outer, **SHAPES)
    net.run(X, is_validation=True)
    assert net.get_var("Inner/norm.num_batches_tracked") == 0
    net.run(X, is_training=True)
    assert net.get_var("Inner/norm.num_batches_tracked") == 1


def test_layers_made_inside_a_function_are_pointed_out():
    with pytest.warns(tfutil.NetworkWarning, match="did not get from get_variable"):
        tfutil.Network("N", lambda x: nn.Linear(3, 2)(x), **SHAPES)


def test_a_clone_keeps_what_was_changed_in_the_module():
    net = KINDS["instance"]()
    net.module.double().requires_grad_(False).norm.eval()
    for twin in (net.clone(), pickle.loads(pickle.dumps(net))):
        assert (len(twin.trainables), twin.module.norm.training) == (6, False)
        assert twin.run(X).dtype == np.float64


def test_a_script_can_name_its_own_tf1_function_without_running_twice(tmp_path):
    (tmp_path / "tensorflow.py").touch()
    (tmp_path / "script.py").write_text("""
import tensorflow as tf
import torchtfutil
def build(x):
    x.set_shape([None, 2])
    return tf.square(x)
if __name__ == "__main__":
    print(torchtfutil.Network("N", build).run([[2, 3]]))
""")
    output = subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True)
    assert output == "[[4. 9.]]\n"
