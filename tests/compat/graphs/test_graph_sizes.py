"""The work that a graph costs is in proportion to its nodes, and too many are refused at once."""

import cProfile
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto.attr_value_pb2 import AttrValue

import torchtfutil as tfutil
from torchtfutil.compat.graphs import nodes

SIZES = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "benchmark_graph_sizes.py"))
Sketch, X = SIZES["Sketch"], SIZES["X"]


def calls_in(path):
    with cProfile.Profile(builtins=False) as profile:
        list(SIZES["stages"](path, named=False))
    return sum(each.callcount for each in profile.getstats())


@pytest.mark.parametrize("case", SIZES["CASES"])
def test_each_further_node_costs_the_same_number_of_calls(tmp_path, monkeypatch, case):
    monkeypatch.setattr("rich.console.Console.print", lambda *args: None)  # which is only slow
    step = {"running_sum": 108, "gains": 36}.get(case, 24)  # past the bounds of the passes
    sizes = (12, step, 2 * step, 3 * step)
    warm_up, *paths = (SIZES["write"](case, size, tmp_path) for size in sizes)
    calls_in(warm_up)
    first, second = np.diff([calls_in(path) for path in paths])
    assert 0 < second < 1.03 * first


def doubling_calls(sketch, depth):
    """Each function calls the next twice. The last negates."""
    for level in range(depth + 1):
        function = sketch.meta.graph_def.library.function.add()
        function.signature.name, function.ret["b"] = f"F{level}", "second:b:0"
        function.signature.input_arg.add(name="a", type=nodes.FLOAT)
        function.signature.output_arg.add(name="b", type=nodes.FLOAT)
        op = f"F{level + 1}" if level < depth else "Neg"
        function.node_def.add(name="first", op=op, input=["a"])
        function.node_def.add(name="second", op=op, input=["first:b:0"])
    return sketch.add("call", "F0", "x")


@pytest.mark.parametrize("outputs", [None, "y"])
def test_functions_are_counted_before_any_node_is_made(tmp_path, monkeypatch, outputs):
    path = (sketch := Sketch()).write(tmp_path, doubling_calls(sketch, 20))
    monkeypatch.delattr(nodes.Node, "of")
    with pytest.raises(tfutil.Error, match=rf"has {2**22 + 1:,} nodes.*limits\.graph_operations"):
        tfutil.load_graph(path, outputs=outputs)


def follow(error, monkeypatch):
    for name, value in re.findall(r"limits\.(\w+) = ([\d_]+)", str(error.value)):
        monkeypatch.setattr(tfutil.limits, name, int(value))


@pytest.mark.parametrize("case", ["conditions", "calls"])
def test_the_limits_that_a_refusal_gives_are_enough(tmp_path, monkeypatch, case):
    path = SIZES["write"](case, 60, tmp_path)
    for name in ("graph_operations", "source_steps", "unpickled_objects"):
        monkeypatch.setattr(tfutil.limits, name, 20)
    with pytest.raises(tfutil.Error, match="more than the 20 of") as error:
        tfutil.load_graph(path)
    follow(error, monkeypatch)
    assert tfutil.load_graph(path).run(X).shape == X.shape


def test_only_the_nodes_between_the_inputs_and_the_outputs_count(tmp_path, monkeypatch):
    path = SIZES["write"]("chain", 100, tmp_path)
    tfutil.save(tfutil.load_graph(path), tmp_path / "whole.safetensors")
    monkeypatch.setattr(tfutil.limits, "graph_operations", 30)
    assert tfutil.load_graph(path, outputs="step_9").run(X).shape == X.shape
    assert tfutil.load_graph(path, inputs="step_89", outputs="y").run(X).shape == X.shape
    with pytest.raises(tfutil.Error, match="has 51 nodes to run"):
        tfutil.load_graph(path, outputs="step_49")
    with pytest.raises(tfutil.Error, match="has 102 nodes to run"):
        tfutil.load(tmp_path / "whole.safetensors")
    monkeypatch.setattr(tfutil.limits, "unpickled_objects", 200)
    with pytest.raises(tfutil.Error, match="holds 102 nodes") as error:
        tfutil.load_graph(path, outputs="step_9")
    follow(error, monkeypatch)
    assert tfutil.load_graph(path, outputs="step_9").run(X).shape == X.shape


@pytest.mark.parametrize("op", ["ConcatV2", "Pack"])
def test_hundreds_of_parts_keep_their_order(tmp_path, op):
    sketch, count = Sketch(), 300
    parts = [("x", "minus")[i % 7 == 0] for i in range(count)]
    sketch.add("minus", "Neg", "x")
    if op == "Pack":
        end = sketch.add("all", op, *parts, axis=AttrValue(i=-1))
    else:
        end = sketch.add("all", op, *parts, sketch.constant("axis", -1, nodes.INT32))
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    join = np.stack if op == "Pack" else np.concatenate
    expected = join([x if each == "x" else -x for each in parts], -1)
    np.testing.assert_array_equal(tfutil.load_graph(sketch.write(tmp_path, end)).run(x), expected)
