"""Against TensorFlow 1.15: see scripts/tf1/make_layer_fixtures.py."""

import json

import pytest
import torch
from layer_cases import CASES, TOLERANCES, seeded_values, source
from support import (
    OUTPUT_TOLERANCE,
    assert_close,
    assert_matches,
    fixture_arrays,
    fixture_network,
    legacy_pickle,
)

import torchtfutil as tfutil


@pytest.mark.parametrize("name", ["layered_layers", "layered_slim"])
def test_layers_stored_in_training_mode(name):
    net = fixture_network(name)
    assert net.static_kwargs.is_training
    assert_matches(net, fixture_arrays(name))


def test_keras_layers_and_plain_variables():
    net, recorded = fixture_network("layered_keras"), fixture_arrays("layered_keras")
    assert list(net.vars) == list(recorded["vars"])
    assert_close(net.run(recorded["x"]), recorded["y"])


@pytest.mark.parametrize("case", CASES)
def test_short_cases(case):
    recorded = fixture_arrays("layer_cases")
    about, expected = json.loads(str(recorded["about"]))[case], recorded[case]
    x, *values = seeded_values(about["variables"])
    variables = [(name, value) for (name, _), value in zip(about["variables"], values, strict=True)]
    net = tfutil.load(legacy_pickle(source(CASES[case]), variables), device="cpu")
    assert list(net.vars) == [name for name, _ in variables]
    assert list(net.trainables) == about["trainables"]
    assert net.output_shapes == about["output_shapes"]

    torch.manual_seed(0)
    x = torch.tensor(x, requires_grad=True)
    outputs = net.get_output_for(x, return_as_list=True)
    gradient = torch.autograd.grad(sum(y.sin().sum() for y in outputs), x)
    state = [value for name, value in net.vars.items() if name not in net.trainables]
    for number, got in enumerate([*outputs, *gradient, *state]):
        part, expected = expected[: got.numel()], expected[got.numel() :]
        tolerance = TOLERANCES.get(case, OUTPUT_TOLERANCE)
        assert_close(got.detach().numpy().ravel(), part, tolerance, f"result {number}")
    assert not expected.size
