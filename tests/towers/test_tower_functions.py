import weakref

import numpy as np
import pytest
import torch
from torch_networks import perceptron

import torchtfutil as tfutil
from torchtfutil import towers
from torchtfutil.towers import TensorSpec, TowerContext, TowerFunc, TrainTowerContext

SIGNATURE = [TensorSpec([None, 3], torch.float32, "x")]


def model(x):
    with tfutil.variable_scope("dense"):
        hidden = towers.identity(x * tfutil.get_variable("w", [3]), "out")
    towers.identity(-x, "x")  # the input keeps this name
    towers.add_to_collection("activations", hidden)
    return {"cost": hidden.sum()}


def test_handles_find_tensors_and_variables_by_name():
    function, x = TowerFunc(model, SIGNATURE), torch.ones(2, 3)
    with TowerContext("tower0", True):
        result = function(x)
    with TrainTowerContext("tower1", "own", 1, 2):
        function(2 * x)
    with tfutil.variable_scope("", reuse=True), TowerContext("predict", False, "own"):
        function(np.full([1, 3], 3))
    first, second, predict = handles = function.towers
    assert (len(handles.training()), list(handles.inference())) == (2, [predict])
    assert handles["tower1"] is handles[1] is handles[-2] is second
    assert first.outputs is first.output is result
    assert first["x:0"] is first.inputs[0] is x
    assert first["cost"] is result["cost"]
    assert predict.get_variable("dense/w") is second["dense/w:0"] is not first["dense/w"]
    for factor, handle in enumerate(handles, 1):
        out, w = handle.get_tensors(["dense/out", "dense/w"])
        assert torch.equal(out[0], factor * w)
        assert handle.get_collection("activations")[0] is out
    for look, kind, message in (
        (lambda: first["dense/ou"], KeyError, "Did you mean 'dense/out'"),
        (lambda: first.get_variables(["dense/out"]), KeyError, "no variable 'dense/out'"),
        (lambda: handles["tower2"], KeyError, "'tower0', 'tower1', 'predict'"),
        (lambda: handles[3], IndexError, "among 3 towers"),
    ):
        with pytest.raises(tfutil.Error, match=message) as caught:
            look()
        assert isinstance(caught.value, kind)


def test_handles_find_the_outputs_and_variables_of_networks():
    net = tfutil.Network("P", perceptron, input_shapes=[[None, 3]])
    function = towers.TowerFuncWrapper(net, net.input_templates)
    with TowerContext("tower0", True):
        output = function(torch.ones(1, 3))
    assert function.towers[0]["P/output"] is output
    assert function.towers[0]["P/Head/bias:0"] is net.vars["Head/bias"]


def test_names_inside_a_network_belong_to_the_tower():
    net = tfutil.Network(
        "N", lambda x: 2 * towers.identity(x + 1, "inner"), input_shapes=[[None, 3]]
    )
    function = TowerFunc(net, SIGNATURE)
    for index in range(2):
        with TrainTowerContext(f"tower{index}", index=index, total=2):
            function(torch.full([1, 3], float(index)))
    assert [handle["inner"][0, 0] for handle in function.towers] == [1, 2]


def test_steps_pile_up_neither_handles_nor_graphs():
    references = []

    def watched(x):
        assert all(each() is None for each in references)  # freed before the next is built
        outputs = model(x)
        references.extend(
            map(weakref.ref, (outputs["cost"], *towers.get_collection("activations")))
        )
        return outputs

    function = TowerFunc(watched, SIGNATURE)
    for step in range(5):
        with TowerContext("tower0", True):
            function(torch.full([1, 3], float(step)))
    assert len(function.towers) == 1
    assert function.towers[0]["x"].tolist() == [[4, 4, 4]]
    assert function.towers[0]["cost"].requires_grad


def test_wrapping_twice_changes_nothing():
    function = TowerFunc(torch.neg, SIGNATURE)
    assert TowerFunc(function, []) is function
    assert function.input_signature is SIGNATURE
    with TowerContext("", False):
        assert function(torch.ones(1, 3)).sum() == -3


def test_mistakes():
    function = TowerFunc(model, SIGNATURE)
    with pytest.raises(tfutil.Error, match="under a TowerContext"):
        function(torch.ones(1, 3))
    for inputs, message in (
        ([], r"takes 1 input \(x\), but was given 0"),
        ([torch.ones(3)], r"Input x .* shape \[None, 3\], but has \[3\]"),
        ([torch.ones(1, 3).long()], "Input x .* must be float32, but is int64"),
    ):
        with pytest.raises(tfutil.Error, match=message), TowerContext("", True):
            function(*inputs)
    for signature, message in (
        (SIGNATURE * 2, "Duplicated"),
        ([TensorSpec([], name="a/b")], "Invalid input name 'a/b'"),
        ([TensorSpec([])], "Invalid input name None"),
        (["x"], r"input_signature\[0\] must be a TensorSpec"),
    ):
        with pytest.raises(tfutil.Error, match=message):
            TowerFunc(model, signature)
