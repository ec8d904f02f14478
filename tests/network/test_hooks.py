"""Hooks on the children of `net.module`, against the same hooks on a plain torch module."""

import copy
import io
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from graph_support import unpack
from support import assert_close, fixture_network, legacy_pickle, load_source, op_source, randn
from torch import nn
from twins import KINDS, Plain, X, twin

import torchtfutil as tfutil

QUIET = {"randomize_noise": False}


@pytest.fixture(params=KINDS)
def net(request, tmp_path):
    return twin(request.param, tmp_path)


def bend(module, inputs, output):
    return output.flip(1) * inputs[0].sum(1, keepdim=True)


def ablate(module, inputs, output):
    output[:, 1] = 0


def shift_input(module, inputs):
    return inputs[0] + 1


def with_keywords(module, inputs, kwargs, output):
    return output + len(kwargs) + 2


def replace_forward(module):
    """As GANSpace's instrumented model does."""
    original = module.forward
    module.forward = types.MethodType(lambda _, x: original(2 * x) + 1, module)


WAYS = {
    "returned": lambda m: m.register_forward_hook(bend),
    "in place": lambda m: m.register_forward_hook(ablate),
    "pre": lambda m: m.register_forward_pre_hook(shift_input),
    "keywords": lambda m: m.register_forward_hook(with_keywords, with_kwargs=True),
    "prepended": lambda m: [m.register_forward_hook(h, prepend=True) for h in (ablate, bend)],
    "backward": lambda m: m.register_full_backward_hook(lambda m, dx, dy: (3 * dx[0],)),
    "backward pre": lambda m: m.register_full_backward_pre_hook(lambda m, dy: (dy[0].flip(1),)),
    "forward": replace_forward,
}


def with_gradients(call, parameters):
    x = torch.tensor(X, requires_grad=True)
    y = call(x)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *parameters])


@pytest.mark.parametrize("way", WAYS)
def test_a_hook_does_what_it_does_in_torch(net, way):
    plain = Plain()
    before = with_gradients(plain, [])
    for module in (net.module, plain):
        WAYS[way](module.get_submodule("second"))
    expected = with_gradients(plain, plain.parameters())
    assert not torch.allclose(expected[1], before[1])
    for call in (net, net.module):
        for got, wanted in zip(
            with_gradients(call, net.trainables.values()), expected, strict=True
        ):
            assert_close(got, wanted)
    assert_close(net.run(X, minibatch_size=2), expected[0])
    assert_close(net.freeze().run(X), expected[0])
    assert_close(net.use_passes(False).run(X), expected[0])


def test_hooks_fire_once_in_order_until_they_are_removed(net):
    keys, seen, plain = list(net.module.state_dict()), [], Plain()
    handles = [
        net.module.get_submodule(name).register_forward_hook(
            lambda m, i, o, name=name: seen.append((name, i, o))
        )
        for name in ("third", "first", "second")
    ]
    net.run(X)
    assert [name for name, _, _ in seen] == ["first", "second", "third"]
    x = torch.tensor(X)
    for (_, (given,), output), layer in zip(seen, plain.children(), strict=True):
        assert_close(given, x)
        assert_close(output, x := layer(x))
    net.run(X * np.nan)  # which an unhooked call would make a second time
    assert len(seen) == 6 and list(net.module.state_dict()) == keys
    for handle in handles:
        handle.remove()
    assert_close(net.run(X), x)
    assert len(seen) == 6


def test_copies_keep_hooks_of_their_own_and_files_keep_none(net):
    plain = Plain()
    unhooked = plain(torch.tensor(X))
    plain.second.register_forward_hook(bend)
    handle = net.module.second.register_forward_hook(bend)
    copies = [net.clone(), copy.deepcopy(net), pickle.loads(pickle.dumps(net.module))]
    handle.remove()
    assert_close(net.run(X), unhooked)
    for each in copies:
        assert_close(each(torch.tensor(X)), plain(torch.tensor(X)))
    if net._body.torch_code is None:
        tfutil.save(copies[0], file := io.BytesIO())
        assert_close(tfutil.load(io.BytesIO(file.getvalue())).run(X), unhooked)


def test_a_hooks_exception_arrives_as_it_is(net):
    def fail(*_):
        raise TypeError("mine")

    net.module.first.register_forward_hook(fail)
    with pytest.raises(TypeError, match=r"^mine$"):
        net.run(X)


def test_a_hook_for_all_modules_sees_the_layers(net):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, i, o: seen.append(m)):
        net.run(X)
    assert seen.count(net.module.second) == 1


@pytest.mark.filterwarnings("ignore:`torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", KINDS[:2])
def test_what_cannot_work_is_refused(kind, tmp_path):
    net = twin(kind, tmp_path)
    for hook, message in [
        (lambda m, i, o: o[:, :1], r"layer second of .* has shape \[4, 1\].*\[4, 3\]"),
        (lambda m, i, o: o.numpy(), "must be a tensor, not ndarray"),
    ]:
        with net.module.second.register_forward_hook(hook):
            with pytest.raises(tfutil.Error, match=message):
                net.run(X)
            with pytest.raises(tfutil.Error, match="has hooks, which no export"):
                tfutil.export(net, tmp_path / "net.py")
            with pytest.raises(tfutil.Error, match="cannot follow the hooks"):
                torch.jit.trace(net.module, torch.tensor(X))
    with pytest.raises(tfutil.Error, match="runs only as a part of its network"):
        net.module.second(torch.tensor(X))
    with pytest.raises(tfutil.Error, match="cannot be replaced"):
        net.module.second = nn.Identity()
    with pytest.raises(AttributeError, match="Did you mean 'second'"):
        net.module.get_submodule("secnod")


def test_a_tool_may_put_each_child_back(net):
    children = list(net.module.named_children())
    nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(net))
    net.module.first = net.module.first
    assert list(net.module.named_children()) == children
    assert_close(net.run(X), Plain()(torch.tensor(X)))


def hook_all(net):
    """The outputs of each child, by its name in `list_layers`."""
    seen = {}
    for name, child in list(net.module.named_modules())[1:]:
        child.register_forward_pre_hook(lambda m, i: None)
        child.register_forward_hook(
            lambda m, i, o, name=name: seen.setdefault(name.replace(".", "/"), []).append(o)
        )
    return seen


def assert_each_layer_fires(net, inputs, but=(), **kwargs):
    names = [x.name for x in net.list_layers() if x.name not in (*net.vars, *but)]
    expected = net.get_activations(*inputs, layers=names, **kwargs)
    output, seen = net.run(*inputs, **kwargs), hook_all(net)
    assert_close(net.run(*inputs, **kwargs), output)
    assert seen.keys() - {x.name for x in net.components.values()} == set(names)
    for name in names:
        assert_close(*seen[name], expected[name], what=name)
        assert net.module.get_submodule(name) in set(net.module.modules())


def test_each_layer_of_components():
    inputs = randn(2, 5), randn(2, 2)
    assert_each_layer_fires(fixture_network("styled"), inputs, randomize_noise=False)


def test_each_layer_of_a_recorded_graph(tmp_path):
    net = tfutil.load_graph(unpack(tmp_path, "pix2pix")[0] / "frozen.pb")
    assert_each_layer_fires(net, [randn(2, *net.input_shape[1:])])


@pytest.mark.parametrize(
    ("lod", "skipped"),
    [(0.5, []), (1, ["Stage2/Up", "Stage2/Mix", "Paint2"])],
)
def test_only_the_branch_that_is_taken_fires(lod, skipped):
    net = fixture_network("growing")
    net.set_var("lod", lod)
    assert_each_layer_fires(net, [randn(2, 6), None], skipped)


def test_a_components_hooks_see_and_change_its_call():
    net, z = fixture_network("styled"), torch.randn(2, 5)
    mapping, synthesis = net.components.mapping, net.components.synthesis
    centre = net.vars["centre"]
    expected = synthesis(centre.lerp(-mapping(z, None), 0.6), **QUIET)
    assert net.module.get_submodule("mapping") is mapping.module
    mapping.module.register_forward_hook(lambda m, i, o: o.neg_())
    assert_close(net(z, None, **QUIET), expected)
    seen = []

    def silence(module, inputs, kwargs):
        seen.append(kwargs)
        return inputs, {**kwargs, **QUIET}

    synthesis.module.register_forward_pre_hook(silence, with_kwargs=True)
    assert_close(net.run(z, None, randomize_noise=True), expected)
    assert seen[0]["randomize_noise"] is True


def test_a_hook_on_a_component_network_fires_once_in_its_own_calls_and_its_parents():
    original, z, seen = fixture_network("styled"), torch.randn(2, 5), []
    for net in (original.clone(), pickle.loads(pickle.dumps(original)), original):
        mapping = net.components.mapping
        codes = mapping(z, None)
        expected = net.components.synthesis(net.vars["centre"].lerp(-codes, 0.6), **QUIET)
        mapping.register_forward_pre_hook(lambda m, i: seen.append(m))
        mapping.register_forward_hook(lambda m, i, o: -o)
        assert_close(mapping(z, None), -codes)
        assert_close(net(z, None, **QUIET), expected)
    assert len(seen) == 6


def test_hooks_leave_the_noise_of_a_seed_and_the_updates():
    results = []
    for prepare in (id, hook_all):
        prepare(net := fixture_network("styled"))
        torch.manual_seed(1)
        results.append((net.run(randn(2, 5), None, is_training=True), net.get_var("centre")))
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected)


NESTED = """
def inner(x, **_):
    x.set_shape([None, 3])
    with tf.variable_scope("Twice"):
        y = 2 * x
    return y, tf.sin(y)

def middle(x, components=None, **_):
    x.set_shape([None, 3])
    if not components:
        components.inner = tflib.Network("Inner", inner)
    return tf.add(*components.inner.get_output_for(x))

def build(x, components=None, **_):
    x.set_shape([None, 3])
    if not components:
        components.middle = tflib.Network("Middle", middle)
    return components.middle.get_output_for(components.middle.get_output_for(x))
"""


def test_a_nested_component_with_linked_outputs_that_is_called_twice():
    source = "import tensorflow as tf, dnnlib.tflib as tflib\n" + NESTED
    net = tfutil.load(legacy_pickle(source, version=4))
    net.run(X)
    net.module.get_submodule("Middle/Inner/Twice").register_forward_hook(lambda m, i, o: o + 1)
    net.module.Middle.Inner.register_forward_hook(lambda m, i, o: (o[0], -o[1]))

    def middle(x):
        return 2 * x + 1 - np.sin(2 * x + 1)

    assert_close(net.run(X), middle(middle(X)))


def test_hooks_that_would_cut_a_gradient_between_outputs_are_refused():
    slope = NESTED.replace("tf.add(*", "(lambda a, b: tf.gradients(b, a)[0])(*")
    source = "import tensorflow as tf, dnnlib.tflib as tflib\n" + slope
    net = tfutil.load(legacy_pickle(source, version=4))
    net.module.Middle.Inner.register_forward_hook(lambda m, i, o: None)
    with pytest.raises(tfutil.Error, match="would cut that link"):
        net.run(X)


def test_a_layer_in_a_loop_fires_at_each_turn():
    net = load_source(
        """
        def turn(i, y):
            with tf.variable_scope("Step"):
                y = tf.sin(y)
            return i + 1, y
        return tf.while_loop(lambda i, y: i < 3, turn, [0, x])[1]
        """
    )
    net.module.Step.register_forward_hook(lambda m, i, o: 2 * o)
    assert_close(net.run(X), 2 * np.sin(2 * np.sin(2 * np.sin(X))))


def test_a_layer_with_a_value_that_others_use_too():
    net = load_source(
        """
        with tf.variable_scope("Both"):
            early = tf.sin(x)
            late = tf.exp(early)
        return early + late + x
        """
    )
    net.module.Both.register_forward_pre_hook(lambda m, i: -i[0])
    net.module.Both.register_forward_hook(lambda m, i, o: 3 * o)
    assert_close(net.run(X), np.sin(-X) + 3 * np.exp(np.sin(-X)) + X)


def test_a_scope_that_the_call_numbers_differently_is_refused():
    body = """
        for _ in range(3 if kwargs.get("is_template_graph") else 2):
            with tf.variable_scope("Up"):
                x = 2 * x
        return x
    """
    net = tfutil.load(legacy_pickle(op_source(body, x=(1, 3))))
    net.module.Up_2.register_forward_hook(ablate)
    with pytest.raises(tfutil.Error, match="numbers them differently"):
        net.run(X)
    seen = hook_all(net)
    with pytest.warns(tfutil.NetworkWarning, match="Up, Up_1, Up_2 do not fire"):
        assert_close(net.run(X), 4 * X)
    assert list(seen) == ["x"]


def test_a_hook_on_a_layer_that_the_call_leaves_out_gets_a_warning():
    net = load_source(
        """
        if kwargs.get("psi") != 1:
            with tf.variable_scope("Truncation"):
                x = 0.5 * x
        with tf.variable_scope("Unused"):
            tf.sin(x)
        return x + 1
        """
    )
    net.module.Truncation.register_forward_hook(lambda m, i, o: -o)
    assert_close(net.run(X), 1 - X / 2)
    with pytest.warns(tfutil.NetworkWarning, match="hooks on Truncation do not fire"):
        assert_close(net.run(X, psi=1), X + 1)
    net.module.Unused.register_forward_hook(ablate)
    with pytest.warns(tfutil.NetworkWarning, match="hooks on Unused do not fire"):
        net.run(X)


def test_hooks_outlast_an_update_and_bypass_the_compiler(tmp_path):
    net, plain = twin("source", tmp_path).compile(backend="no such backend"), Plain()
    for module in (net.module, plain):
        module.second.register_forward_hook(bend)
    net.update({"is_training": False})
    with ThreadPoolExecutor(4) as threads:
        for index, got in enumerate(threads.map(net.run, [X + i for i in range(4)])):
            assert_close(got, plain(torch.tensor(X + index)))
