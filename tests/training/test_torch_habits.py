"""Clipping, parameter groups and schedulers, each beside a plain torch loop."""

import copy
import gc
import io
import math
import pickle
import warnings

import pytest
import torch
from support import FIXTURES
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler as schedulers

import torchtfutil as tfutil

pytestmark = pytest.mark.filterwarnings("error")  # torch warns of a wrong order of steps
SGD, MOMENTUM = "tf.train.GradientDescentOptimizer", "tf.train.MomentumOptimizer"


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()


def loss_at(module, index):
    x = torch.randn(5, 3, generator=torch.Generator().manual_seed(index)).double()
    return (module(x) - 3).square().mean()


def groups_of(module):
    return [
        {"params": module[0].parameters(), "lr": 0.02, "momentum": 0.5},
        {"params": module[2].parameters()},
    ]


def assert_same(ours, theirs, tolerance=1e-12):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=tolerance)


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


def by_torch(module, _):
    clip_grad_value_(module.parameters(), 1.5)
    return clip_grad_norm_(module.parameters(), 2.0)


def by_hand(module, _):
    for each in module.parameters():
        each.grad = each.grad.clamp(-1.5, 1.5)
    norm = torch.cat([each.grad.flatten() for each in module.parameters()]).norm()
    for each in module.parameters():
        each.grad *= min(1, 2 / (norm.item() + 1e-6))
    return norm


def by_the_method(_, optimizer):
    gradients = [each.clamp_(-1.5, 1.5) for each in optimizer.averaged_gradients().values()]
    norm = nn.utils.get_total_norm(gradients)
    for each in gradients:
        each.mul_(min(1, 2 / (norm.item() + 1e-6)))
    return norm


@pytest.mark.parametrize("scaling", [False, True])
@pytest.mark.parametrize("clip", [None, by_torch, by_hand, by_the_method])
def test_clipping_sees_the_unscaled_average(clip, scaling):
    module, twin = model(), model()
    limits = {} if clip else {"clip_value": 1.5, "clip_norm": lambda: 2}
    ours = tfutil.Optimizer("T", SGD, 0.3, scaling, 9, 1, **limits)
    theirs, norms = torch.optim.SGD(twin.parameters(), 0.3), []
    for index in range(8):
        theirs.zero_grad()
        for part in (index, 100 + index):
            ours.register_gradients(loss_at(module, part), module)
            (loss_at(twin, part) / 2).backward()
        norm = clip and clip(module, ours)
        assert ours.apply_updates()
        norms.append(by_torch(twin, None).item())
        theirs.step()
        assert (norm if clip else ours.gradient_norm).item() == pytest.approx(norms[-1], 1e-12)
        for a, b in zip(module.parameters(), twin.parameters(), strict=True):
            assert a.grad is None
            torch.testing.assert_close(ours.averaged_gradients()[a], b.grad)
    assert min(norms) < 2 < max(norms)
    assert_same(module, twin)
    if not clip:
        assert tfutil.save_summaries(None)["T/gradient_norm"] == pytest.approx(sum(norms) / 8)


@pytest.mark.parametrize("foreach", [None, True])
def test_the_gradient_of_a_16_bit_variable_is_clipped_in_float32(foreach):
    w, optimizer = nn.Parameter(torch.ones(2).half()), tfutil.Optimizer("T", SGD, 1, True, 2)
    optimizer.register_gradients((w.float() * torch.tensor([3, 4])).sum(), [w])
    assert clip_grad_norm_([w], 1, foreach=foreach) == 5
    w.grad *= 0.5
    optimizer.apply_updates()
    assert optimizer.averaged_gradients()[w].tolist() == pytest.approx([0.3, 0.4], abs=1e-6)


@pytest.mark.parametrize("options", [{"clip_value": 1}, {"use_loss_scaling": True}])
def test_clipping_does_not_hide_an_overflow(options):
    w, optimizer = leaf(1.0), tfutil.Optimizer("T", SGD, 1, **options)
    optimizer.register_gradients(w * math.inf, [w])
    if optimizer.use_loss_scaling:
        clip_grad_value_([w], 1)
    assert (optimizer.apply_updates(), w.item()) == (False, 1)


def test_what_the_user_makes_of_the_gradients_is_tested_again():
    w, optimizer = leaf(1.0), tfutil.Optimizer("T", SGD, 1, True, 3)
    optimizer.register_gradients(w.sum(), [w])
    w.grad.div_(0)
    assert (optimizer.apply_updates(), w.item()) == (False, 1)


def test_a_backward_pass_or_a_copy_in_between_does_not_meet_the_registered_gradients():
    w, optimizer = leaf(1.0), tfutil.Optimizer("T", SGD, 1)
    for _ in range(2):
        optimizer.register_gradients(2 * w, [w])
        (10 * w).backward()
        twin = copy.deepcopy(w)
    optimizer.apply_updates()
    assert (w.item(), w.grad.item(), twin.grad.item()) == (-1, 20, 20)


@pytest.mark.parametrize("keep", [torch.clone, torch.tensor, copy.deepcopy, copy.copy])
def test_a_copy_of_grad_has_its_values(keep):
    w, optimizer = leaf(1.0), tfutil.Optimizer("T", SGD, 1, True, 3)
    optimizer.register_gradients(2 * w, [w])
    with warnings.catch_warnings(action="ignore"):  # torch.tensor advises a clone
        kept = keep(w.grad)
    optimizer.apply_updates()
    assert kept.tolist() == [2]


def test_an_export_in_between_does_not_end_the_accumulation():
    layer, optimizer = nn.Linear(1, 1), tfutil.Optimizer("T", SGD, 1)
    for gain in (1, 3):
        optimizer.register_gradients(gain * layer.bias, layer)
        torch.export.export(layer, (torch.ones(1),))
    assert layer.bias.grad.item() == 2


def test_grad_follows_a_change_of_type_and_is_given_back_by_a_dropped_optimizer():
    layer, optimizer = nn.Linear(1, 1), tfutil.Optimizer()
    optimizer.register_gradients(layer.bias, layer)
    optimizer.zero_grad()
    optimizer.register_gradients(3 * layer.double().bias, layer)
    assert (layer.bias.grad.dtype, layer.bias.grad.item()) == (torch.float64, 3)
    del optimizer
    gc.collect()
    assert layer.bias.grad is None


def test_uses_of_grad_that_have_no_meaning_are_named():
    w, first, second = leaf(1.0), tfutil.Optimizer("A", SGD, 1), tfutil.Optimizer("B", SGD, 1)
    first.register_gradients(2 * w, [w])
    second.register_gradients(3 * w, [w])
    with pytest.raises(tfutil.Error, match="ambiguous"):
        clip_grad_norm_([w], 1)
    first.apply_updates()
    kept = w.grad
    assert kept.item() == 3
    with pytest.raises(tfutil.Error, match="no more can be added"):
        second.register_gradients(w.sum(), [w])
    second.zero_grad()
    with pytest.raises(tfutil.Error, match="Keep a clone"):
        kept.sum()
    second.register_gradients(5 * w, [w])
    w.grad = None
    with pytest.warns(tfutil.NetworkWarning, match="set or cleared"):
        second.apply_updates()
    assert w.item() == 1 - 2 - 5


def test_a_modules_zero_grad_between_two_calls_gets_a_warning():
    layer, optimizer = nn.Linear(1, 1), tfutil.Optimizer()
    optimizer.register_gradients(layer.bias, layer)
    layer.zero_grad()
    with pytest.warns(tfutil.NetworkWarning, match="set or cleared"):
        optimizer.register_gradients(3 * layer.bias, layer)
    assert layer.bias.grad.item() == 2


SCHEDULERS = {
    "step": lambda o: schedulers.StepLR(o, 3, 0.5),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda n: n / 4),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=10),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=2),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, total_iters=3), schedulers.CosineAnnealingLR(o, 5, 0.001)], [3]
    ),
}


def advance(scheduler):
    scheduler.step(*[1.0] * isinstance(scheduler, schedulers.ReduceLROnPlateau))


def in_torch(optimizer, module, scheduler):
    for index in range(8):
        optimizer.zero_grad()
        loss_at(module, index).backward()
        optimizer.step()
        advance(scheduler)
    return module


@pytest.mark.parametrize("kind", [MOMENTUM, torch.optim.SGD])
@pytest.mark.parametrize("way", ["no groups", "params", "added"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_groups_and_schedulers_equal_torchs_and_resume_exactly(name, way, kind):
    def train(resumes_at):
        module, states, scheduler = model(), None, None
        for index in range(8):
            if index in (0, resumes_at):
                params = groups_of(module) if way == "params" else None
                optimizer = tfutil.Optimizer("T", kind, 0.05, params=params, momentum=0.9)
                for group in groups_of(module) if way == "added" else ():
                    optimizer.add_param_group(group)
                scheduler = SCHEDULERS[name](optimizer)
            if index == resumes_at:
                optimizer.load_state_dict(states[0])
                scheduler.load_state_dict(states[1])
            given = module if way == "no groups" else None
            optimizer.register_gradients(loss_at(module, index), given)
            optimizer.apply_updates()
            advance(scheduler)
            torch.save([optimizer.state_dict(), scheduler.state_dict()], file := io.BytesIO())
            states = torch.load(io.BytesIO(file.getvalue())) if index + 1 == resumes_at else None
        return module

    twin = model()
    theirs = torch.optim.SGD(
        twin.parameters() if way == "no groups" else groups_of(twin), 0.05, 0.9
    )
    assert_same(whole := train(None), in_torch(theirs, twin, SCHEDULERS[name](theirs)))
    assert_same(train(5), whole, 0)


def test_a_scheduler_cycles_beta1_of_tensorflows_adam():
    w, optimizer = leaf(0.0), tfutil.Optimizer(beta2=0.5)
    scheduler = schedulers.OneCycleLR(optimizer, 0.1, 10, base_momentum=0.25, max_momentum=0.75)
    for _ in range(3):
        optimizer.register_gradients(w.sum(), [w])
        optimizer.apply_updates()
        scheduler.step()
    slots = optimizer.state[w]
    assert (slots["beta1_power"], slots["beta2_power"]) == pytest.approx((0.75 * 0.5 * 0.25, 0.125))


def test_a_group_has_tensorflows_names_and_follows_the_users_changes():
    a, b = leaf(0.0), leaf(0.0)
    groups = [{"params": a, "learning_rate": 2, "beta1": 0.5, "name": "a"}, {"params": {"b": b}}]
    optimizer = tfutil.Optimizer(params=groups, epsilon=0)  # so a step's size is its rate
    for rates in ([2, 0.001], [4, 8]):
        before = a.item(), b.item()
        optimizer.register_gradients(a + b)
        optimizer.apply_updates()
        assert [before[0] - a.item(), before[1] - b.item()] == pytest.approx(rates, 1e-4)
        groups[0]["learning_rate"], optimizer.learning_rate = 4, 8
    assert [optimizer.state[x]["beta1_power"] for x in (a, b)] == [0.25, 0.9**2]
    assert tfutil.save_summaries(None)["Train/learning_rate_1"] == pytest.approx(4.0005)


def test_a_group_that_is_added_later_leaves_the_others_their_slots():
    module, twin = model(), model()
    ours = tfutil.Optimizer("T", torch.optim.AdamW, 0.1, params=module[2].named_parameters())
    theirs = torch.optim.AdamW(twin[2].parameters(), 0.1)
    for index in range(4):
        if index == 2:
            ours.add_param_group({"params": module[0], "weight_decay": 0.5})
            theirs.add_param_group({"params": twin[0].parameters(), "weight_decay": 0.5})
        ours.register_gradients(loss_at(module, index))
        ours.step()
        twin.zero_grad()
        loss_at(twin, index).backward()
        theirs.step()
    assert_same(module, twin)


def test_the_users_dicts_are_the_live_groups():
    a, b = leaf(0.0), leaf(0.0)
    groups = [{"params": iter([("a", a)]), "lr": 4}, {"params": []}]
    optimizer = tfutil.Optimizer("T", SGD, 2, params=groups)
    schedulers.ConstantLR(optimizer, 0.5)
    assert [each["lr"] for each in groups] == [2, 1]
    assert groups[0]["param_names"] == ["a"]
    for members in ([a], [b]), ([b], [a]):
        groups[0]["params"][:], groups[1]["params"][:] = members
        optimizer.register_gradients(a + 10 * b)
        optimizer.apply_updates()
    assert (a.item(), b.item()) == (-3, -30)


def test_a_rate_that_is_a_tensor_is_scheduled_for_each_group_and_a_skipped_step_counts():
    a, b, rate = leaf(0.0), leaf(0.0), torch.tensor(1.0)
    optimizer = tfutil.Optimizer("T", SGD, rate, params=[{"params": a}, {"params": b}])
    scheduler = schedulers.LambdaLR(optimizer, [lambda n: 2**n, lambda n: 3**n])
    for gain in (math.nan, 1):
        optimizer.register_gradients(gain * (a + b))
        optimizer.apply_updates()
        scheduler.step()
    assert (a.item(), b.item(), rate.item()) == (-2, -3, 4)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_refuses_a_rate_that_is_a_function(name):
    with pytest.raises(tfutil.Error, match="is a function"):
        SCHEDULERS[name](tfutil.Optimizer(learning_rate=lambda: 1))


def test_a_state_holds_settings_only_if_they_were_scheduled_or_set_in_the_groups():
    first, second = tfutil.Optimizer(learning_rate=1), tfutil.Optimizer(learning_rate=2)
    first.learning_rate = 3
    second.load_state_dict(first.state_dict())
    assert second.learning_rate == 2
    first.param_groups[0]["lr"] = 4
    second.load_state_dict(first.state_dict())
    assert second.learning_rate == 4


def test_state_version_3_still_loads(styled, tmp_path):
    """The fixture had a momentum step with gradient 1, and StepLR then halved rates of 1 and 4."""
    a, b = leaf(0.0), leaf(0.0)
    tfutil.save([styled, torch.load(FIXTURES / "optimizer_v3.pt")], tmp_path / "state.safetensors")
    groups = [{"params": {"a": a}}, {"params": {"b": b}}]
    optimizer = tfutil.Optimizer("T", MOMENTUM, 9, params=groups, momentum=0.5)
    optimizer.load_state_dict(tfutil.load(tmp_path / "state.safetensors")[1])
    optimizer.register_gradients(0 * (a + b))
    optimizer.apply_updates()
    assert (a.item(), b.item()) == (-0.25, -1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_scheduled_optimizer_goes_on_by_itself(duplicate):
    def go(module, optimizer, scheduler):
        for index in range(2):
            optimizer.register_gradients(loss_at(module, index))
            clip_grad_norm_(module.parameters(), 1)
            optimizer.apply_updates()
            scheduler.step()
        return module

    module = model()
    optimizer = tfutil.Optimizer("T", MOMENTUM, 0.1, params=groups_of(module), momentum=0.9)
    parts = module, optimizer, schedulers.StepLR(optimizer, 1, 0.5)
    go(*parts)
    assert_same(go(*duplicate(parts)), go(*parts), 0)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.RMSprop])
def test_a_torch_class_leaves_an_unused_parameter_alone(kind):
    own, twins = ([leaf(1.0), leaf(2.0)] for _ in range(2))
    ours, theirs = (
        tfutil.Optimizer("T", kind, 0.1, weight_decay=0.5),
        kind(twins, 0.1, weight_decay=0.5),
    )
    for calls in ([0, 0], [0, 1], [1, 1], [1, 0], [0, 0]):  # the one that each call uses
        theirs.zero_grad()
        for used in calls:
            ours.register_gradients(own[used] ** 2, own)
            (twins[used] ** 2 / 2).backward()
        assert [x.grad is None for x in own] == [x.grad is None for x in twins]
        ours.apply_updates()
        theirs.step()
        torch.testing.assert_close(own, twins)
    assert [ours.state[x]["step"] for x in own] == [4, 3]


def test_a_step_hook_sees_each_step_that_is_taken():
    w, optimizer, seen = leaf(1.0), tfutil.Optimizer("T", SGD, 1, clip_value=3), []
    optimizer.register_step_post_hook(lambda *_: seen.append((w.item(), w.grad.item())))
    for gain in (2, math.nan, 5):
        optimizer.register_gradients(gain * w, [w])
        optimizer.apply_updates()
    assert seen == [(-1, 2), (-4, 3)]


def test_mistakes_with_groups_are_named():
    a, b = leaf(0.0), leaf(0.0)
    two = [{"params": [a]}, {"params": [b]}]
    for params, message in [
        ([{"params": [a]}, {"params": [a, b]}], "two parameter groups"),
        ([{"lr": 1}], "dict with 'params'"),
        ([{"params": {a}}], "not a set"),
        ([{"params": [a], "weight_decay": 0.1}], "no setting 'weight_decay'"),
    ]:
        with pytest.raises(tfutil.Error, match=message):
            tfutil.Optimizer(params=params)
    with pytest.raises(tfutil.Error, match="no parameter group for b"):
        tfutil.Optimizer(params=two[:1]).register_gradients(a + b, {"a": a, "b": b})
    with pytest.raises(tfutil.Error, match="one or more variables"):
        tfutil.Optimizer().register_gradients(a + b)
    with pytest.raises(tfutil.Error, match="its own rate"):
        tfutil.Optimizer(params=[{"params": [a], "lr": 1}]).learning_rate = 2
    with pytest.raises(tfutil.Error, match="params=groups"):
        tfutil.Optimizer().register_gradients(a + b, two)
    schedulers.StepLR(early := tfutil.Optimizer(), 1)
    with pytest.raises(tfutil.Error, match="params=groups"):
        early.add_param_group(two[0])
    with pytest.raises(tfutil.Error, match="1 parameter group, not 2"):
        tfutil.Optimizer(params=two).load_state_dict(early.state_dict())
    (negative := tfutil.Optimizer(clip_norm=-1)).register_gradients(a + b, [a, b])
    with pytest.raises(tfutil.Error, match="above 0"):
        negative.apply_updates()
