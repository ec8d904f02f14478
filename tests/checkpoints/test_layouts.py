"""`restore` where shapes do not settle the layout. Outputs are compared with the mathematics."""

import ast
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, randn
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import torchtfutil as tfutil
from torchtfutil import checkpoints

K, X = randn(3, 3), randn(5, 3, seed=1)
SHAPES = {"input_shapes": [[None, 3]]}
DOUBT = "whether or not"


class Own(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))


def holding(**layers):
    return nn.ModuleDict(layers)


def advice(*args, match=DOUBT, **options):
    with pytest.raises(tfutil.Error, match=match) as caught:
        tfutil.restore(*args, **options)
    return ast.literal_eval(re.search(r"transpose=(\{.*?\})", str(caught.value))[1])


def assert_is_dense(layer, kernel=K):
    assert_close(layer(torch.from_numpy(X)).detach(), X @ kernel)


@pytest.mark.parametrize("layout", [None, "tensorflow"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 3), (1, 0)),
        ((3, 2), (1, 0)),
        ((3, 2, 3), (2, 1, 0)),
        ((2, 3, 3), (0, 2, 1)),
        ((3, 3, 3, 3), (3, 2, 0, 1)),
        ((3, 3, 2, 4), (3, 2, 0, 1)),
        ((1, 3, 3, 3), (0, 3, 1, 2)),
        ((2, 2, 2, 2, 2), (4, 3, 0, 1, 2)),
    ],
)
def test_an_unknown_layer_is_refused_with_advice_that_works(stored, shape, axes, layout):
    value = randn(*shape)
    wanted = value.transpose(axes)
    model, path = holding(fc=Own(*wanted.shape)), stored({"fc/weight": value})
    transpose = advice(model, path, layout=layout, match=f"{DOUBT}|makes it fit")
    assert not model.fc.weight.any()
    tfutil.restore(model, path, layout=layout, transpose=transpose)
    np.testing.assert_array_equal(model.fc.weight.detach(), wanted)


@pytest.mark.parametrize(
    ("transpose", "wanted"),
    [
        (True, K.T),
        (False, K),
        ({Own: True}, K.T),
        ({"block": True}, K.T),
        ({"block": True, "block.own": False}, K),
        ({Own: False, "block.own.weight": [1, 0]}, K.T),
    ],
)
def test_a_statement_leaves_known_layers_alone(stored, transpose, wanted):
    model = holding(block=holding(own=Own(3, 3), fc=nn.Linear(3, 3, False), e=nn.Embedding(3, 3)))
    path = stored({f"block/{name}/weight": K for name in model.block})
    tfutil.restore(model, path, transpose=transpose)
    for layer, value in zip(model.block.values(), (wanted, K.T, K), strict=True):
        np.testing.assert_array_equal(layer.weight.detach(), value)


@pytest.mark.parametrize(
    ("transpose", "problem"),
    [
        ({"fc.wieght": True}, "Did you mean 'fc.weight'"),
        ({nn.Linear: True}, "nor a layer or class"),
        ({"fc": (0, 0)}, "axes 0 to 1"),
        ({"fc": "yes"}, "True, False or an order"),
        ((1, 0), "or a dict"),
    ],
)
def test_bad_statements(stored, transpose, problem):
    with pytest.raises(tfutil.Error, match=problem):
        tfutil.restore(holding(fc=Own(3, 3)), stored({"fc/weight": K}), transpose=transpose)


def test_what_leaves_no_doubt(stored, tmp_path):
    for values, options in (
        ({"a.weight": K}, {}),
        ({"a/weight": K}, {"layout": "torch"}),
        ({"a/weight": K + K.T}, {}),
        ({"a/weight": K, "b/weight": K[:2]}, {}),  # b shows how the class lays a kernel out
        ({"a/weight": randn(3, 3, 2, 2)}, {}),
        ({"a/weight": randn(1, 1, 3, 3)}, {}),
    ):
        model = holding(**{name[0]: Own(*value.shape) for name, value in values.items()})
        tfutil.restore(model, stored(values), **options)
        for name, value in values.items():
            np.testing.assert_array_equal(model[name[0]].weight.detach(), value)


def test_the_other_places_of_an_unknown_layout(stored):
    class Doubled(nn.Module):
        def forward(self, x):
            return 2 * x.T

    extended, wrapped = nn.Linear(3, 3, False), nn.Linear(3, 3, False)
    extended.adapter = nn.Parameter(torch.zeros(3, 3))
    parametrize.register_parametrization(wrapped, "weight", Doubled())
    bare = nn.ParameterDict({"a": torch.zeros(3, 3), "b": torch.zeros(2, 3)})
    for layer, values, name in (
        (extended, {"kernel": K, "adapter": K}, "adapter"),
        (bare, {"a": K, "b": K[:2]}, "a"),
        (wrapped, {"kernel": K}, "parametrizations.weight.original"),
    ):
        path = stored({f"fc/{key}": value for key, value in values.items()})
        assert advice(holding(fc=layer), path) == {f"fc.{name}": True}
    assert advice(Own(3, 3), stored({"weight": K})) == {"weight": True}
    with pytest.raises(tfutil.Error, match="cannot be converted"):
        layer = parametrizations.orthogonal(nn.Linear(3, 3, False))
        tfutil.restore(layer, stored({"kernel": K}), strict=False)


def test_subclasses_of_linear(stored):
    class Scaled(nn.Linear):
        def forward(self, x):
            return F.linear(2 * x, self.weight / 2)

    class Turned(nn.Linear):
        def forward(self, x):
            return x @ (self.weight * 1)

    class TurnedBack(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight.T, self.bias)

    class Spelled(nn.Linear):
        def forward(self, x):
            return x @ self.weight.t()

    for kind in (Scaled, Turned, TurnedBack, Spelled):
        tfutil.restore(layer := kind(3, 3, False), stored({"kernel": K}))
        assert_is_dense(layer)


def test_averages_and_slots_follow_the_statement(stored):
    values = {"fc/weight": K + K.T, "fc/weight/Momentum": K, "fc/weight/EMA": 2 * K}
    model, path = holding(fc=Own(3, 3)), stored(values)
    optimizer = tfutil.Optimizer("T", "MomentumOptimizer", 1.0, momentum=1.0)
    options = {"optimizer": optimizer, "strict": False}
    transpose = advice(model, path, **options)
    tfutil.restore(model, path, ema="EMA", transpose=transpose, **options)
    optimizer.register_gradients(0 * model.fc.weight.sum(), model)
    optimizer.apply_updates()
    np.testing.assert_array_equal(model.fc.weight.detach(), 2 * K.T - K.T)


def as_in_tensorflow(x):
    return x @ (tfutil.get_variable("fc/weight", [3, 3]) * 1.0)


def as_in_torch(x):
    return F.linear(x, tfutil.get_variable("fc/weight", [3, 3]))


def two_as_in_torch(x):
    return F.linear(as_in_torch(x), tfutil.get_variable("out/weight", [2, 3]))


def test_torch_functions(stored):
    plain, turned = (tfutil.Network("N", f, **SHAPES) for f in (as_in_tensorflow, as_in_torch))
    path = stored({"fc/weight": K})
    tfutil.restore(plain, path)
    tfutil.restore(turned, path, transpose=advice(turned, path))
    assert_is_dense(plain)
    assert_is_dense(turned)
    path = stored({"fc.weight": 2 * K.T})
    tfutil.restore(plain, path, transpose=advice(plain, path))
    tfutil.restore(turned, path)
    assert_is_dense(plain, 2 * K)
    assert_is_dense(turned, 2 * K)


def with_a_layer(x, components):
    if not components:
        components.fc = tfutil.Network("Layer", nn.Linear(3, 3), **SHAPES)
    return components.fc(x)


@pytest.mark.parametrize("func", [as_in_tensorflow, two_as_in_torch, as_in_torch, with_a_layer])
def test_a_round_trip_is_right_or_refused(tmp_path, func):
    net = tfutil.Network("N", func, **SHAPES)
    wanted, prefix = net.run(X), checkpoints.save_variables(net, tmp_path / "m")
    tfutil.save(net, tmp_path / "saved")
    options = {"layout": "torch"} if func in (as_in_torch, with_a_layer) else {}
    if options:
        with pytest.raises(tfutil.Error, match=DOUBT):
            tfutil.restore(net, prefix)
    for restore in (
        lambda: tfutil.restore(net, prefix, **options),
        lambda: tfutil.restore(net, tmp_path / "saved"),
        lambda: checkpoints.restore_variables(prefix),
        lambda: checkpoints.get_checkpoint_restore_saver(prefix)[0].restore(None, prefix),
    ):
        net.reset_vars()
        restore()
        np.testing.assert_array_equal(net.run(X), wanted)


def test_a_saved_function_does_not_say_how_it_lays_out_a_kernel(tmp_path):
    net, model = tfutil.Network("N", as_in_tensorflow, **SHAPES), holding(fc=nn.Linear(3, 3, False))
    net.set_var("fc/weight", K)
    tfutil.save(net, tmp_path / "saved")
    with pytest.raises(tfutil.Error, match=DOUBT):
        tfutil.restore(model, tmp_path / "saved")
    tfutil.restore(model, tmp_path / "saved", layout="tensorflow")
    assert_is_dense(model.fc)


def test_nor_does_the_state_dict_of_an_unknown_layer(stored):
    with pytest.raises(tfutil.Error, match=DOUBT):
        tfutil.restore(holding(fc=nn.Linear(3, 3)), stored({"fc.w": K, "fc.bias": K[0]}))


def test_between_a_legacy_network_and_torch(stored, tmp_path):
    legacy = tfutil.Network("N", "square.dense")
    kernel = legacy.vars["fc/weight"]
    layer, options, path = Own(3, 3), {"mapping": {"fc": ""}}, tmp_path / "saved"
    tfutil.save(legacy, path)
    tfutil.restore(layer, path, transpose=advice(layer, path, **options), **options)
    assert torch.equal(layer.weight, kernel.T)
    path, before = stored({"fc.weight": 2 * layer.weight}), kernel.clone()
    tfutil.restore(legacy, path, transpose=advice(legacy, path))
    assert torch.equal(kernel, 2 * before)


def test_an_integer_is_not_rounded(stored):
    with pytest.raises(tfutil.Error, match="beyond the range"):
        tfutil.restore(Own(1), stored({"weight": np.array([2**24 + 1])}))
