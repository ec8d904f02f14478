"""Each op gives TensorFlow's values on each type that TensorFlow has a CPU kernel for."""

import os
import random

import pytest
from typed_graphs import assert_same, typed_network

import torchtfutil as tfutil
from torchtfutil.base.arrays import DTYPE_NAMES
from torchtfutil.compat.graphs import op_support  # noqa: F401 (which registers the ops)
from torchtfutil.compat.ops.registry import CONVERTERS

ROUNDS = int(os.environ.get("TORCHTFUTIL_FUZZ_ROUNDS", 0))
#: Those that torch needs help with on several types, and that every sample therefore has.
DELICATE = "ArgMax Conv2DBackpropInput Dilation2D FloorDiv MaxPool MaxPoolWithArgmax ScatterNd"


@pytest.mark.parametrize("seed", range(ROUNDS or 2))
@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_ops_on_a_type(tmp_path, dtype, seed):
    """uint64 gets every op: a kernel that takes its bits for a signed number fails silently."""
    ops = sorted(CONVERTERS)
    if not (ROUNDS or dtype == "uint64"):
        ops = sorted({*DELICATE.split(), *random.Random(f"{dtype}{seed}").sample(ops, 30)})
    net, arrays, expected = typed_network(tmp_path, dtype, ops, seed)
    assert_same(net.run(*arrays, return_as_list=True), expected, dtype)


@pytest.mark.parametrize("dtype", ["uint16", "uint64"])
def test_an_export_wraps_round_too(tmp_path, dtype):
    ops = ["AddV2", "Mul", "FloorDiv", "Less", "Maximum", "Sum", "MaxPool", "RightShift"]
    net, arrays, expected = typed_network(tmp_path, dtype, ops, 0)
    tfutil.export(net, tmp_path / "net.py", example=arrays, tolerance=0, verbose=False)
    assert_same(net.run(*arrays, return_as_list=True), expected, dtype)
