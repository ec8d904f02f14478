import io
import math

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from support import FIXTURES, assert_close, load_source
from torch import nn

import torchtfutil as tfutil
from torchtfutil.base.checksums import weighted_sums

SGD = "tf.train.GradientDescentOptimizer"


def leaves(count, dtype=torch.float32):
    return [torch.ones(2, dtype=dtype, requires_grad=True) for _ in range(count)]


def step(optimizer, loss, variables):
    optimizer.register_gradients(loss, variables)
    return optimizer.apply_updates()


def test_gradients_are_averaged_and_reach_only_the_registered_variables():
    a, b, unused, other = leaves(4)
    a.grad = mine = torch.full([2], 9.0)
    optimizer = tfutil.Optimizer("T", SGD, 1)
    for gain in (1, 5):  # autograd gives a and b one and the same gradient tensor here
        optimizer.register_gradients(
            ((a + b + other) * torch.full([2], gain)).sum(), [a, b, unused]
        )
    assert optimizer.apply_updates() is True
    assert [each[0].item() for each in (a, b, unused, other)] == [-2, -2, 1, 1]
    assert (a.grad is mine, mine.tolist(), b.grad, other.grad) == (True, [9, 9], None, None)


def test_a_disconnected_variable_still_follows_its_momentum():
    a, b = leaves(2)
    optimizer = tfutil.Optimizer("T", "tf.train.MomentumOptimizer", 1, momentum=lambda: 0.5)
    step(optimizer, (a + b).sum(), {"a": a, "b": b})
    step(optimizer, a.sum(), [b, a])
    assert (a[0], b[0]) == (1 - 1 - 1.5, 1 - 1 - 0.5)


def test_two_optimizers_on_one_network_keep_their_gradients_apart():
    (w,) = leaves(1)
    first, second, shared = tfutil.Optimizer("A", SGD, 1), tfutil.Optimizer("B", SGD, 1), w * w
    first.register_gradients(shared.sum(), [w], retain_graph=True)
    second.register_gradients(10 * shared.sum(), [w])
    first.apply_updates()
    assert w[0] == -1
    second.apply_updates()
    assert w[0] == -21


@pytest.mark.parametrize("scaling", [False, True])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_gradient_changes_neither_weights_nor_slots(scaling, poison):
    results = []
    for gains in ([1, 2], [1, poison, 2]):
        a, b = leaves(2)
        optimizer = tfutil.Optimizer(use_loss_scaling=scaling, loss_scaling_inc=0)
        stepped = [step(optimizer, (a * a + b * gain).sum(), [a, b]) for gain in gains]
        assert stepped == list(map(math.isfinite, gains))
        results.append((a.tolist(), b.tolist()))
    assert results[0] == results[1]


def test_the_loss_scale_follows_the_log2_schedule_and_is_reported():
    (w,) = leaves(1)
    optimizer = tfutil.Optimizer("A/B", SGD, 0.5, True, 4, 0.25, 2)
    for gain in (1, 1, math.inf, 1):
        step(optimizer, w.sum() * gain, [w])
    assert optimizer.get_loss_scaling_var("cpu") == 2.75
    assert w[0].item() == pytest.approx(-0.5)
    assert optimizer.apply_loss_scaling(torch.ones(())).item() == pytest.approx(2**2.75)
    assert tfutil.save_summaries(None) == {
        "A.B/learning_rate": 0.5,
        "A.B/overflow_frequency": 0.25,
        "A.B/loss_scaling_log2": (4 + 4.25 + 4.5 + 2.5) / 4,  # the scales that the steps used
    }
    assert tfutil.Optimizer().get_loss_scaling_var("cpu") is None


@pytest.mark.parametrize(
    ("scaling", "message"), [(True, "collapsed"), (False, "100 steps in a row")]
)
def test_endless_overflow_warns_once_and_never_harms_the_weights(scaling, message):
    (w,) = leaves(1)
    optimizer = tfutil.Optimizer("T", SGD, 1, scaling)
    with pytest.warns(tfutil.NetworkWarning, match=message) as caught:
        assert not any(step(optimizer, w.sum() * math.nan, [w]) for _ in range(300))
    assert len(caught) == 1
    assert step(optimizer, w.sum() * 4, [w])
    assert w.tolist() == [-3, -3]


def test_scaling_rescues_a_penalty_that_underflows_in_float16():
    def moved(scaling):
        (w,) = leaves(1)
        optimizer = tfutil.Optimizer("T", SGD, 2.0**30, scaling, loss_scaling_init=20)
        x = torch.ones(2, requires_grad=True)
        score = (x * w).half().float().sum() * 2.0**-30
        (slope,) = torch.autograd.grad(optimizer.apply_loss_scaling(score), x, create_graph=True)
        step(optimizer, optimizer.undo_loss_scaling(slope).sum(), [w])
        return 1 - w[0].item()

    assert (moved(False), moved(True)) == (0, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_through_stored_source(styled, dtype):
    z, changes = torch.randn(4, 5), []
    for enabled in (False, True):
        net, optimizer = styled.clone(), tfutil.Optimizer("T", SGD, 1, True, 4)
        with torch.autocast("cpu", dtype, enabled=enabled):
            assert step(optimizer, net(z, None, randomize_noise=False).square().mean(), net)
        changes.append(
            torch.cat([(net.vars[k] - v).flatten() for k, v in styled.trainables.items()])
        )
    assert 0 < (changes[1] - changes[0]).norm() < 0.1 * changes[0].norm()


def test_a_custom_gradient_runs_under_the_same_autocast():
    body = """
        w = tf.constant(2 * np.eye(3), 'float32')
        return tf.custom_gradient(lambda a: (a @ w, lambda dy: dy @ w))(x)
    """
    x = torch.ones(1, 3, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = load_source(body)(x)
    y.sum().backward()
    assert x.grad.tolist() == [[2, 2, 2]]


def test_half_precision_variables_are_updated_in_float32():
    (w,) = leaves(1, torch.bfloat16)
    optimizer = tfutil.Optimizer("T", SGD, 2**-10)  # less than half the spacing below 1
    for _ in range(256):
        step(optimizer, w.sum(), [w])
    assert w.tolist() == [0.75, 0.75]
    tfutil.set_vars({w: [4, 0.75]})
    step(optimizer, w.sum(), [w])
    assert w.tolist() == [4, 0.75]


def test_sparse_gradients():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    step(tfutil.Optimizer("T", SGD, 1), table(torch.tensor([2, 2])).sum(), table)
    assert table.weight.flatten().tolist() == [0, 0, -2]


@pytest.mark.parametrize("kind", ["tf.train.AdamOptimizer", "torch.optim.Adam"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_carries_a_run_on_exactly(kind, dtype):
    def go(optimizer, w):
        for _ in range(3):
            step(optimizer, (w * w).sum(), [w])

    (w,), file = leaves(1, dtype), io.BytesIO()
    first, second = (tfutil.Optimizer("T", kind, 0.03, True, 3, 0.3) for _ in range(2))
    go(first, w)
    state, twin = first.state_dict(), w.detach().clone().requires_grad_()
    go(first, w)
    torch.save(state, file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    go(second, twin)
    assert torch.equal(w, twin)
    torch.testing.assert_close(
        *({**o.state_dict(), "rule": 0} for o in (first, second)), rtol=0, atol=0
    )


def test_state_version_1_still_loads():
    """The fixture had one momentum step with gradient 1, and a loss scale of 2**3."""
    (w,) = leaves(1)
    optimizer = tfutil.Optimizer("T", "tf.train.MomentumOptimizer", 1, True, momentum=0.5)
    optimizer.load_state_dict(torch.load(FIXTURES / "optimizer_v1.pt"))
    assert optimizer.get_loss_scaling_var() == 3
    step(optimizer, 0 * w.sum(), [w])
    assert w.tolist() == [0.5, 0.5]


def test_an_optimizer_that_was_pickled_before_steps_could_be_queued_goes_on():
    """The fixture is `(w, optimizer)`, after one step of Adam from 1, at a rate of 0.25."""
    w, optimizer = torch.load(FIXTURES / "optimizer_object.pt", weights_only=False)
    optimizer.register_gradients(w.sum(), [w])
    assert optimizer.queue_updates()
    assert w.tolist() == pytest.approx([0.5, 0.5], rel=1e-5)
    assert optimizer.state[w]["beta1_power"] == pytest.approx(0.9**2)


def two_layers():
    """Of one shape, so that only names or order can tell their slots apart."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    module[0].requires_grad_(False)
    return module


def unfrozen(module):
    return {name: each for name, each in module.named_parameters() if each.requires_grad}


def loss_at(module, index):
    return (module(torch.full([2], index + 1.0).to(module[0].weight)) - 3).square().sum()


THAWED = (2, 3, 6)  # the steps in which the first layer is trained
WAYS_TO_GIVE = [lambda m: m, nn.Module.parameters, unfrozen, lambda m: unfrozen(m).values()]


@pytest.mark.parametrize("kind", ["tf.train.AdamOptimizer", torch.optim.Adam])
@pytest.mark.parametrize("given", WAYS_TO_GIVE)
def test_a_layer_is_trained_while_it_is_not_frozen_with_its_own_bias_correction(kind, given):
    module, twin = two_layers(), two_layers()
    epsilon = {"eps" if kind is torch.optim.Adam else "epsilon": 1e-12}  # so the rules agree
    ours = tfutil.Optimizer("T", kind, 0.1, **epsilon)
    theirs = torch.optim.Adam(twin.parameters(), 0.1, eps=1e-12)
    module[0].weight.grad = torch.ones(2, 2)  # the user's, which must not be stepped along
    for index in range(8):
        for each in (module, twin):
            each[0].requires_grad_(index in THAWED)
        step(ours, loss_at(module, index), given(module))
        theirs.zero_grad()
        loss_at(twin, index).backward()
        theirs.step()
        for name, expected in twin.state_dict().items():
            assert_close(module.state_dict()[name], expected, what=name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("given", WAYS_TO_GIVE[:3])
def test_state_carries_a_run_on_wherever_layers_are_frozen_and_unfrozen(given, dtype):
    def train(resumes):
        module, optimizer = two_layers().to(dtype), tfutil.Optimizer(learning_rate=0.1)
        for index in range(8):
            if resumes:
                state, optimizer = optimizer.state_dict(), tfutil.Optimizer(learning_rate=0.1)
                optimizer.load_state_dict(state)
            module[0].requires_grad_(index in THAWED)
            step(optimizer, loss_at(module, index), given(module))
        return module.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_a_state_with_only_some_names_in_common_is_refused():
    (a, b, c), first, second = leaves(3), tfutil.Optimizer(), tfutil.Optimizer()
    step(first, (a + b).sum(), {"a": a, "b": b})
    second.load_state_dict(first.state_dict())
    with pytest.raises(tfutil.Error, match="it has a and lacks c"):
        step(second, (b + c).sum(), {"b": b, "c": c})
    step(second, (b + c).sum(), {"a": nn.Parameter(a, False), "b": b, "c": c})
    assert [x["beta1_power"] for x in second.state_dict()["slots"].values()] == [0.9, 0.9**2, 0.9]


def test_a_network_may_be_switched_off_between_its_gradients_and_its_step():
    (w,), optimizer = leaves(1), tfutil.Optimizer("T", SGD, 1)
    optimizer.register_gradients(w.sum(), [w])
    w.requires_grad_(False)
    optimizer.apply_updates()
    assert w.tolist() == [0, 0]
    with pytest.raises(tfutil.Error, match="do not require gradients"):
        optimizer.register_gradients(w.sum(), [w])


def test_a_loss_scale_that_is_set_within_a_step_does_not_change_the_step():
    (w,), optimizer = leaves(1), tfutil.Optimizer("T", SGD, 1, True, 4)
    for log2 in (7, 2):
        optimizer.register_gradients(w.sum(), [w])
        optimizer.get_loss_scaling_var().fill_(log2)
    optimizer.apply_updates()
    assert w.tolist() == [0, 0]


def test_state_version_1_of_adam_goes_to_the_layers_that_were_not_frozen():
    module, optimizer = two_layers(), tfutil.Optimizer()
    slots = {i: {"m": 0 * x, "v": 0 * x} for i, x in enumerate(module[1].state_dict().values())}
    slots[0] |= {"beta1_power": 0.5, "beta2_power": 0.5}
    state = {"version": 1, "rule": "AdamOptimizer", "shapes": [[2, 2], [2]], "slots": slots}
    optimizer.load_state_dict({**state, "masters": {}, "loss_scaling_log2": None})
    step(optimizer, loss_at(module, 0), module)
    slots = optimizer.state_dict()["slots"]
    assert {index: each["beta1_power"] for index, each in slots.items()} == {2: 0.45, 3: 0.45}


def test_state_version_2_still_loads():
    """The fixture had one momentum step with gradient 1 for "b", while "a" was frozen."""
    (a, b), kind = leaves(2), "tf.train.MomentumOptimizer"
    optimizer = tfutil.Optimizer("T", kind, 1, momentum=0.5)
    optimizer.load_state_dict(torch.load(FIXTURES / "optimizer_v2.pt"))
    step(optimizer, 0 * (a + b).sum(), {"b": b, "a": a})
    assert (a.tolist(), b.tolist()) == ([1, 1], [0.5, 0.5])


def test_the_checksums_of_a_gpu_see_each_change_and_do_not_depend_on_neighbours():
    def sums(*tensors):
        return weighted_sums([each.flatten().view(torch.uint8) for each in tensors]).tolist()

    x, ones = torch.randn(256, 256), torch.ones(512, 256)
    nudged = x.clone()
    nudged[7, 9] = torch.nextafter(x[7, 9], x[7, 9] + 1)
    changed = [x, -x, x.T, x.flip(0), x.flip(1), nudged, ones, 0 * ones, ones[0, :3].half()]
    changed += [x * torch.where(torch.arange(256) == column, -1, 1) for column in (0, 1)]
    together = sums(*changed)
    assert len(set(together)) == len(changed)
    assert together == [sums(torch.empty(0), each)[1] for each in changed]


def test_reset_forgets_the_slots():
    (w,) = leaves(1)
    optimizer = tfutil.Optimizer("T", "tf.train.MomentumOptimizer", 1, momentum=0.5)
    step(optimizer, w.sum(), [w])
    optimizer.reset_optimizer_state()
    step(optimizer, w.sum(), [w])
    assert w[0] == -1


def test_mistakes_are_named(styled):
    (w,), optimizer = leaves(1), tfutil.Optimizer()
    with pytest.raises(tfutil.Error, match="Call register_gradients"):
        optimizer.apply_updates()
    for loss, variables, message in [
        (1.0, [w], "must be a tensor"),
        (w.sum(), [], "one or more variables"),
        (w.sum(), styled.vars, "do not require gradients: contrast"),
    ]:
        with pytest.raises(tfutil.Error, match=message):
            optimizer.register_gradients(loss, variables)
    with pytest.warns(tfutil.NetworkWarning, match="has no gradient"):
        optimizer.register_gradients(w.detach().sum(), [w])
    with pytest.raises(tfutil.Error, match="in every step"):
        tfutil.run(optimizer.apply_updates())
    with pytest.raises(tfutil.Error, match="other variables"):
        optimizer.register_gradients(w.sum(), leaves(1))
    with pytest.raises(tfutil.Error, match="comes from AdamOptimizer"):
        tfutil.Optimizer("T", SGD).load_state_dict(optimizer.state_dict())
    other = tfutil.Optimizer()
    other.load_state_dict(optimizer.state_dict())
    with pytest.raises(tfutil.Error, match="belongs to other variables"):
        other.register_gradients(w.sum(), [w, *leaves(1)])


def test_huge_but_finite_gradients_are_applied():
    (w,) = leaves(1)
    assert step(tfutil.Optimizer("T", SGD, 2.0**-127), (w * 2.0**127).sum(), [w])
    assert w.tolist() == [0, 0]


def test_what_would_silently_not_train_is_refused(monkeypatch):
    (w, x), optimizer = leaves(2), tfutil.Optimizer()
    loss = torch.utils.checkpoint.checkpoint(lambda a: a * w, x, use_reentrant=True).sum()
    with pytest.raises(tfutil.Error, match="use_reentrant=False"):
        optimizer.register_gradients(loss, [w])
    optimizer.learning_rate = math.nan
    with pytest.raises(tfutil.Error, match="learning_rate must be a finite"):
        step(optimizer, w.sum(), [w])
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(tfutil.Error, match="init_tf"):
        optimizer.apply_updates()


def test_nan_that_a_skipped_step_leaves_in_running_statistics_is_pointed_out():
    norm = nn.BatchNorm1d(1)
    with pytest.warns(tfutil.NetworkWarning, match="running_mean"):
        step(tfutil.Optimizer(), norm(torch.full([2, 1], math.nan)).sum(), norm)


def test_an_autocast_block_around_the_loop_sees_each_step():
    layer, optimizer = nn.Linear(1, 1, bias=False), tfutil.Optimizer("T", SGD, 4)
    with torch.autocast("cpu", torch.bfloat16):
        first = layer(torch.ones(1))
        step(optimizer, first, layer)
        assert (first - layer(torch.ones(1))).item() == pytest.approx(4, abs=0.1)


def test_a_loss_given_as_a_function_trains_variables_that_are_not_trainable():
    body = """
        noise = tf.get_variable("noise", [3], initializer=tf.initializers.ones(), trainable=False)
        return x * noise * tf.get_variable("gain", initializer=2.0)
    """
    stored = [("noise", np.ones(3, np.float32)), ("gain", np.float32(2))]
    net, optimizer = load_source(body, variables=stored), tfutil.Optimizer("T", SGD, 0.125)
    noise, x = net.vars["noise"], torch.tensor([[1.0, 2.0, 3.0]])
    with pytest.raises(tfutil.Error, match="pass the loss as a function"):
        optimizer.register_gradients(net(x).sum(), [noise])
    for _ in range(2):
        step(optimizer, lambda: net(x).sum() + noise.square().sum(), [noise])
    once = 1 - (2 * x[0] + 2) / 8
    assert noise.tolist() == (once - (2 * x[0] + 2 * once) / 8).tolist()
    assert not noise.requires_grad
    assert list(net.trainables) == ["gain"]
