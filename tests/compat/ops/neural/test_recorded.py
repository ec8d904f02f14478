"""Against TensorFlow 1.15: see scripts/tf1/make_layer_fixtures.py."""

import pytest
from layer_cases import CASES
from recorded_cases import assert_layer_case
from support import (
    assert_close,
    assert_matches,
    fixture_arrays,
    fixture_network,
)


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
    assert_layer_case(case, "cpu")
