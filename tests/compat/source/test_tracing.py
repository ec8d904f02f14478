"""When source is traced again, and that no result is stale."""

import numpy as np
import pytest
import torch
from support import assert_close, legacy_pickle, load_source, op_source, randn
from torch.utils._python_dispatch import TorchDispatchMode

import torchtfutil as tfutil
from torchtfutil.compat.runtime import build_call, traced_module

QUIET = {"randomize_noise": False}


@pytest.fixture
def traced(monkeypatch):
    """The names of the functions that get traced."""
    names, record = [], build_call.record

    def spy(trace, function, *args):
        names.append(function.name)
        return record(trace, function, *args)

    monkeypatch.setattr(build_call, "record", spy)
    return names


def test_one_trace_serves_every_batch_size(styled, traced):
    z = randn(7, 5)
    whole = styled.run(z, None, **QUIET)
    traced.clear()
    for size in (1, 2, 5):
        assert_close(styled.run(z, None, minibatch_size=size, **QUIET), whole)
    assert traced == []


def test_a_new_float_retraces_only_the_function_that_gets_it(styled, traced):
    styled.run(randn(1, 5), None, **QUIET)
    traced.clear()
    for psi in np.linspace(0, 1, 40):
        styled.run(randn(1, 5), None, truncation_psi=psi, **QUIET)
    assert traced == ["generator"] * 40
    assert len(styled.module._programs) == traced_module.MAX_CACHED_TRACES


def test_tensor_and_array_arguments_are_graph_inputs(traced):
    net = load_source("x * kwargs.get('gain', 1) + kwargs.get('more', [0])[0]")
    traced.clear()
    for value in (1.0, 2.0):
        gain = torch.tensor(value, requires_grad=True)
        y = net(torch.ones(2, 3), more=[np.full(3, value)], gain=gain)
        y.sum().backward()
        assert (y.tolist(), gain.grad) == ([[2 * value] * 3] * 2, 6)
    assert traced == ["build"]


@pytest.mark.parametrize(
    "use", ["np.sum(k)", "np.sum(k == k[-1]) * k[-1]", "k[-1] if isinstance(k, np.ndarray) else 0"]
)
def test_source_that_needs_an_arrays_values_gets_them(use):
    net = load_source(f"k = kwargs.get('k', np.ones(2))\nreturn x * ({use})")
    for value in (2.0, 3.0):
        assert net.run(np.ones([1, 3]), k=np.array([0, value]))[0, 0] == value


def test_values_that_compare_equal_get_their_own_traces():
    net = load_source("x * len(repr(kwargs.get('v')))")
    for value in (1, 1.0, True, 0.0, -0.0, [1], (1,)):
        assert net.run(np.ones([1, 3]), v=value)[0, 0] == len(repr(value))


def test_arguments_changed_in_place_are_seen(styled):
    z = randn(2, 5)
    expected = styled.run(z, None, truncation_psi=0.1, **QUIET)
    styled.run(z, None)
    styled.static_kwargs.truncation_psi = 0.1
    styled.components.synthesis.static_kwargs.randomize_noise = False
    np.testing.assert_array_equal(styled.run(z, None), expected)


def test_every_way_of_changing_a_variable_is_seen():
    net = load_source("x * (2 * tf.get_variable('w', []))", variables=[("w", 1)])
    changes = [
        lambda v: net.set_var("w", v),
        lambda v: net.vars["w"].data.fill_(v),
        lambda v: net.module.load_state_dict({"w": torch.tensor(float(v))}, assign=True),
    ]
    for value, change in enumerate(changes, 2):
        change(value)
        assert net.run(np.ones([1, 3]))[0, 0] == 2 * value
    swapped = torch.func.functional_call(net.module, {"w": torch.tensor(9.0)}, torch.ones(1, 3))
    assert swapped[0, 0] == 18


def test_a_first_call_in_inference_mode_does_not_spoil_training():
    net = load_source("x * np.arange(3)")
    with torch.inference_mode():
        net(torch.ones(1, 3))
    x = torch.ones(1, 3, requires_grad=True)
    net(x).sum().backward()
    assert x.grad.tolist() == [[0, 1, 2]]


def test_loading_neither_convolves_nor_draws_random_numbers(request):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.__name__.partition(".")[0])
            return func(*args, **(kwargs or {}))

    seen = set()
    with Watcher():
        request.getfixturevalue("styled")
    assert "copy_" in seen
    assert not seen & {"convolution", "mm", "normal_", "uniform_"}


def test_a_misspelt_argument_is_pointed_out(styled):
    with pytest.warns(tfutil.NetworkWarning, match="no effect.*'truncation_psi'") as caught:
        styled.run(randn(1, 5), None, truncation_pis=0.5)
    assert caught[0].filename == __file__


def test_arguments_that_need_other_variables_are_an_error(growing):
    with pytest.raises(tfutil.Error, match="need a variable Stage3/Up/weight"):
        growing.run(randn(1, 6), None, stages=4)


def test_numpy_1_habits():
    body = """
        scale = np.ones(3, np.float32) * np.sqrt(4)
        return x * tf.constant(scale) * np.int(2.9) * np.float(1) * np.product([1, 2])
    """
    assert load_source(body).run(np.ones([1, 3]))[0, 0] == 8


def test_fields_follow_arguments_changed_in_place(growing):
    growing.static_kwargs.stages = 2
    assert growing.output_shape == [None, 3, 4, 6]


def test_outputs_never_share_memory_with_the_network():
    net = load_source("tf.get_variable('w', [1]), tf.ones([1])", variables=[("w", [1])])
    with torch.no_grad():
        for _ in range(2):
            assert [y.mul_(5).item() for y in net(torch.ones(1, 3))] == [5, 5]


def test_integer_arrays_keep_their_range():
    net = load_source("v = kwargs.get('v', np.ones(1, int))\nreturn x * tf.to_float(v * v)")
    assert net.run(np.ones([1, 3]), v=np.array([10**5]))[0, 0] == 1e10


def test_update_replaces_a_components_function_and_refuses_new_trainability():
    header = """
        def up(x, **_):
            x.set_shape([None, 3])
            return x + 1
        def down(x, **_):
            return up(x) - 2
    """
    body = """
        parts = kwargs['components']
        if not parts:
            parts.inner = tflib.Network('Inner', globals()[kwargs.get('way', 'up')])
        w = tf.get_variable('w', [], trainable=kwargs.get('trains', True))
        return parts.inner.get_output_for(x) * w
    """
    source = op_source(body, header, x=(1, 3))
    net = tfutil.load(legacy_pickle(source, [("w", 1)], version=4))
    assert net.run(np.zeros([1, 3]))[0, 0] == 1
    net.update({"way": "down"})
    assert net.run(np.zeros([1, 3]))[0, 0] == -1
    with pytest.raises(tfutil.Error, match="w changes"):
        net.update({"trains": False})


def test_a_components_own_arguments_survive_cloning_and_an_empty_update(styled):
    expected = styled.run(randn(2, 5), None, **QUIET)
    styled.components.synthesis.update(QUIET)
    styled.update()
    np.testing.assert_array_equal(styled.clone("Twin").run(randn(2, 5), None), expected)
