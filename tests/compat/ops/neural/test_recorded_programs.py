"""Against TensorFlow 1.15: see scripts/tf1/make_program_fixtures.py."""

import json
import math

import pytest
from program_cases import CASES
from program_support import run_program
from support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, assert_close, fixture_arrays


@pytest.mark.parametrize("case", CASES)
def test_layers_cells_and_warps_in_a_program(case):
    recorded, found = fixture_arrays("program_cases"), run_program(CASES[case])
    about, values = json.loads(str(recorded["about"]))[case], recorded[case]
    texts = {key: each for key, each in about.items() if isinstance(each, str)}
    assert {key: each for key, each in found.items() if isinstance(each, str)} == texts
    assert list(found) == list(about)
    for key, (dtype, shape) in ((k, v) for k, v in about.items() if k not in texts):
        expected, values = values[: math.prod(shape)], values[math.prod(shape) :]
        assert found[key].dtype == dtype, key
        tolerance = GRADIENT_TOLERANCE if key.startswith("gradient") else OUTPUT_TOLERANCE
        assert_close(found[key], expected.reshape(shape), tolerance, key)
