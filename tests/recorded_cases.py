"""The short cases of layers and programs, against what TensorFlow 1.15 gave for them."""

import json
import math

import program_cases
import torch
from layer_cases import CASES, TOLERANCES, seeded_values, source
from program_support import run_program
from support import (
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    assert_close,
    fixture_arrays,
    legacy_pickle,
)

import torchtfutil as tfutil


def assert_layer_case(case, device):
    recorded = fixture_arrays("layer_cases")
    about, expected = json.loads(str(recorded["about"]))[case], recorded[case]
    x, *values = seeded_values(about["variables"])
    variables = [(name, value) for (name, _), value in zip(about["variables"], values, strict=True)]
    net = tfutil.load(legacy_pickle(source(CASES[case]), variables), device=device)
    assert list(net.vars) == [name for name, _ in variables]
    assert list(net.trainables) == about["trainables"]
    assert net.output_shapes == about["output_shapes"]

    torch.manual_seed(0)
    x = torch.tensor(x, device=device, requires_grad=True)
    outputs = net.get_output_for(x, return_as_list=True)
    gradient = torch.autograd.grad(sum(y.sin().sum() for y in outputs), x)
    state = [value for name, value in net.vars.items() if name not in net.trainables]
    for number, got in enumerate([*outputs, *gradient, *state]):
        part, expected = expected[: got.numel()], expected[got.numel() :]
        tolerance = TOLERANCES.get(case, OUTPUT_TOLERANCE)
        assert_close(got.ravel(), part, tolerance, f"result {number}")
    assert not expected.size


def assert_program_case(case):
    recorded, found = fixture_arrays("program_cases"), run_program(program_cases.CASES[case])
    about, values = json.loads(str(recorded["about"]))[case], recorded[case]
    texts = {key: each for key, each in about.items() if isinstance(each, str)}
    assert {key: each for key, each in found.items() if isinstance(each, str)} == texts
    assert list(found) == list(about)
    for key, (dtype, shape) in ((k, v) for k, v in about.items() if k not in texts):
        expected, values = values[: math.prod(shape)], values[math.prod(shape) :]
        assert found[key].dtype == dtype, key
        tolerance = GRADIENT_TOLERANCE if key.startswith("gradient") else OUTPUT_TOLERANCE
        assert_close(found[key], expected.reshape(shape), tolerance, key)
