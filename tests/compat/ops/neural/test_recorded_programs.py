"""Against TensorFlow 1.15: see scripts/tf1/make_program_fixtures.py."""

import pytest
from program_cases import CASES
from recorded_cases import assert_program_case


@pytest.mark.parametrize("case", CASES)
def test_layers_cells_and_warps_in_a_program(case):
    assert_program_case(case)
