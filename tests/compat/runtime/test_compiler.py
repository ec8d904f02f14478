"""`compile` runs any part of a graph, and leaves the graph as it was."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import assert_close, randn

from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ir.blocks import Context, GraphStore
from torchtfutil.compat.kernels import autograd_kernels
from torchtfutil.compat.ops.registry import member
from torchtfutil.compat.runtime.compiler import compile
from torchtfutil.compat.trace import tracer

CPU = torch.device("cpu")
X, Y = randn(2, 3), randn(2, 3, seed=1)
tf = SimpleNamespace(
    **{
        name: member(name)
        for name in ("sin", "exp", "gradients", "cond", "get_variable", "assign_add", "constant")
    }
)


@pytest.fixture
def trace():
    trace = tracer.Trace(GraphStore("N"), is_template=True, device=CPU)
    with supervisor.supervised("N", trusted=False), tracer.tracing(trace):
        yield trace


def inputs(trace):
    return [trace.input(name, (None, 3), dtypes.float32) for name in "xy"]


def run(trace, executable, *arrays):
    with torch.no_grad():
        results = executable(Context(trace.store, CPU), *map(torch.tensor, arrays))
    return [each.numpy(force=True) for each in results]


def layout(trace):
    return [(node, node.op, node.target, node.args) for node in trace.block.graph.nodes]


def test_a_graph_goes_on_growing_after_parts_of_it_have_run(trace):
    x, y = inputs(trace)
    h, unused = tf.sin(x), tf.exp(y)
    first, before = compile(trace, [h], [x]), layout(trace)
    assert_close(run(trace, first, X)[0], np.sin(X))
    (slope,) = tf.gradients(h * unused, x)
    chosen = tf.cond(y[0, 0] > 0, lambda: tf.gradients(h * h, x)[0], lambda: x)
    got = run(trace, compile(trace, [slope, chosen], [y, x]), abs(Y), X)
    assert_close(got[0], np.cos(X) * np.exp(abs(Y)))
    assert_close(got[1], np.sin(2 * X))
    assert layout(trace)[: len(before)] == before
    assert_close(run(trace, first, Y)[0], np.sin(Y))


def test_a_fed_tensor_cuts_off_what_it_is_computed_from(trace):
    x, y = inputs(trace)
    h = tf.sin(x)
    (slope,) = tf.gradients(h * h * y, h)
    got = run(trace, compile(trace, [h * y, slope], [h, y]), X, Y)
    assert_close(got[0], X * Y)
    assert_close(got[1], 2 * X * Y)


def test_only_what_is_fetched_has_an_effect_or_a_cost(trace):
    x, _ = inputs(trace)
    count = tf.get_variable("count", [], trainable=False)
    trace.store.variable("count").zero_()
    step, y = tf.assign_add(count, 1.0), tf.sin(x) + count
    tf.gradients(y, x)
    forward = compile(trace, [y], [x])
    assert_close(run(trace, forward, X)[0], np.sin(X))
    assert [run(trace, compile(trace, [step]))[0] for _ in range(2)] == [1, 2]
    assert_close(run(trace, forward, X)[0], np.sin(X) + 2)
    assert autograd_kernels.watch not in {node.target for node in forward.block.graph.nodes}


def test_wrong_feeds_are_refused(trace):
    x, y = inputs(trace)
    with pytest.raises(ValueError, match="the input y needs a value"):
        compile(trace, [x * y], [x])
    for feeds in ([x, x], [x, tf.constant(1.0)]):
        with pytest.raises(ValueError, match="an input or a computed tensor"):
            compile(trace, [x], feeds)
