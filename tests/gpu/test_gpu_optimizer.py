"""`Optimizer`, summaries and moving averages on a GPU: the CPU's results, and few waits."""

import copy
import math
import warnings

import pytest
import torch
from support import assert_close
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import torchtfutil as tfutil
from torchtfutil import video

RULES = ["GradientDescent", "Momentum", "Adam", "RMSProp", "Adagrad", "Adadelta", "Ftrl"]
KINDS = [*(f"tf.train.{name}Optimizer" for name in RULES), "torch.optim.AdamW"]
GAINS = [math.inf, 1, 2, math.nan, 3, math.inf, math.inf, 1, -2]


def start(device, kind="tf.train.AdamOptimizer", scaling=True, dtype=torch.float32, **options):
    options |= {"momentum": 0.5} if "Momentum" in kind else {}
    values = torch.linspace(-1, 1, 6).view(2, 3), torch.ones(())
    variables = [nn.Parameter(each.to(device, dtype)) for each in values]
    return variables, tfutil.Optimizer("T", kind, 0.125, scaling, 4, 0.25, **options)


def register(variables, optimizer, gain):
    """With the inner gradient of a penalty."""
    w, b = variables
    x = torch.ones_like(w, requires_grad=True)
    (slope,) = torch.autograd.grad(
        optimizer.apply_loss_scaling((w * x).sin().sum()), x, create_graph=True
    )
    optimizer.register_gradients(optimizer.undo_loss_scaling(slope).sum() * gain + b * b, variables)


def assert_same_ends(got, expected):
    for variables, optimizer in (got, expected):
        assert all(each.isfinite().all() for each in variables)
        assert optimizer.state_dict()["slots"] or "Descent" in optimizer.optimizer_class.__name__
    ends = [(x, {**optimizer.state_dict(), "rule": 0}) for x, optimizer in (got, expected)]
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-6, check_device=False)


@pytest.mark.parametrize("scaling", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_rule_skips_as_on_a_cpu_and_waits_once(gpu, waits, kind, scaling):
    ours, cpus = (start(device, kind, scaling, clip_norm=2) for device in (gpu, "cpu"))
    for gain in GAINS[:5]:
        for each in (cpus, ours):
            with waits() as found:
                for _ in range(2):
                    register(*each, tfutil.autosummary("gain", gain))
                tfutil.autosummary("w", each[0][0], condition=each[0][1] > 0)
                assert each[1].apply_updates() is math.isfinite(gain)
        assert len(found) == 1, found
    assert_same_ends(ours, cpus)


@pytest.mark.parametrize("asks", [(), (1, 4, 5)])
@pytest.mark.parametrize(
    "options",
    [{}, {"scaling": False, "clip_value": 1, "clip_norm": 2}, {"dtype": torch.bfloat16}],
    ids=str,
)
def test_queued_steps_end_as_those_of_a_cpu(gpu, options, asks):
    """The second variable is frozen for a while, beta2 changes, and two steps are under way."""
    ends, summaries = [], []
    for device in (gpu, "cpu"):
        variables, optimizer = start(device, **options)
        outcomes = []
        for index, gain in enumerate(GAINS):
            variables[1].requires_grad_(index not in (0, 1, 4))
            optimizer.param_groups[0]["betas"] = (0.5, 0.9 - index / 20)
            for part in range(2):
                register(variables, optimizer, gain)
                if index in asks and not part:  # while gradients are being summed
                    assert bool(outcomes[-1]) == math.isfinite(GAINS[index - 1])
            outcomes.append(optimizer.queue_updates())
        summaries.append(tfutil.save_summaries(None))
        ends.append(copy.deepcopy((variables, optimizer)))
        assert list(map(bool, outcomes)) == list(map(math.isfinite, GAINS))
    if "dtype" in options:  # their rounding differs from device to device
        for got, expected in zip(ends[0][0], ends[1][0], strict=True):
            assert_close(got.float(), expected.float(), 0.02)
    else:
        assert_same_ends(*ends)
    assert summaries[0] == pytest.approx(summaries[1], rel=1e-4)


def test_a_loop_with_two_optimizers_waits_once(gpu, waits):
    first, second = start(gpu), start(gpu, "torch.optim.SGD")
    net = tfutil.Network("N", nn.Linear(2, 2), input_shapes=[[None, 2]]).to(gpu)
    average = net.clone().half().setup_as_moving_average_of(net, 0.5)
    for gain in GAINS[:5]:
        with waits() as found:
            for _ in range(2):
                register(*first, gain)
                outcome = first[1].queue_updates()
            register(*second, 1)
            assert second[1].apply_updates()
            assert bool(outcome) == math.isfinite(gain)
            average()
        assert len(found) == 1, found


@pytest.mark.parametrize("watcher", ["hook", "scale", "norm", "state", "reset", "grad"])
def test_nothing_that_the_user_sees_lags_behind_a_queued_step(gpu, watcher):
    def seen(device):
        (variables, optimizer), found = start(device, clip_norm=math.inf), []
        if watcher == "hook":
            optimizer.register_step_post_hook(lambda *_: found.append(1))
        scale = optimizer.get_loss_scaling_var() if watcher == "scale" else None
        looks = {
            "scale": lambda: scale.item(),
            "norm": lambda: optimizer.gradient_norm is None,
            "state": lambda: optimizer.state[variables[0]].get("beta1_power", 1),
            "reset": lambda: optimizer.reset_optimizer_state() or len(optimizer.state),
        }
        for gain in GAINS[:4]:
            register(variables, optimizer, gain)
            if watcher == "grad":  # an overflow counts, even if it is then hidden
                variables[0].grad.nan_to_num_(0, 0, 0)
            optimizer.queue_updates()
            found.append(looks.get(watcher, lambda: 0)())
        return [*found, variables[1].item(), optimizer.state_dict()["loss_scaling_log2"]]

    assert seen(gpu) == pytest.approx(seen("cpu"), rel=1e-5)


def test_a_global_hook_may_ask_for_the_outcome_of_the_step_before(gpu):
    def end(device):
        (variables, optimizer), outcomes = start(device), []

        def ask(*_):
            assert all(outcomes)

        with register_optimizer_step_pre_hook(ask):
            for gain in (1, 2, 3):
                register(variables, optimizer, gain)
                outcomes.append(optimizer.queue_updates())
        return variables, optimizer

    assert_same_ends(end(gpu), end("cpu"))


@pytest.mark.parametrize("step", ["apply_updates", "queue_updates"])
def test_the_edges_of_float32(gpu, step):
    w = torch.ones(2, device=gpu, requires_grad=True)
    optimizer = tfutil.Optimizer("T", use_loss_scaling=True, loss_scaling_init=-4)
    # The first is finite only while it is scaled, and the second's norm overflows.
    for gain, is_finite in [(4, False), (0.5, True)]:
        optimizer.register_gradients((w * 2.0**127).sum() * gain, [w])
        assert bool(getattr(optimizer, step)()) == is_finite


@pytest.mark.parametrize("is_queued", [False, True])
def test_nan_in_running_statistics_is_pointed_out(gpu, is_queued):
    def step(value):
        optimizer.register_gradients(norm(torch.full([2, 1], value, device=gpu)).sum(), norm)
        return bool(optimizer.queue_updates() if is_queued else optimizer.apply_updates())

    norm, optimizer = nn.BatchNorm1d(1).to(gpu), tfutil.Optimizer()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert not step(math.nan)
        assert not is_queued or step(1.0)  # a queued step's warning comes with the next
    assert sum("running_mean" in str(each.message) for each in caught) == 1


def test_summaries_never_wait_and_are_read_in_one_wait(gpu, waits):
    x, yes, no = torch.arange(4.0, device=gpu), torch.ones((), device=gpu), torch.tensor(False)
    with waits() as found:
        for value, condition in [(x, True), (x + 9, no), (x / 0, yes), (4, yes), (99, 1 - yes)]:
            tfutil.autosummary("mixed", value, condition=condition)
        tfutil.autosummary("host", torch.ones(2), condition=yes)
    assert found == []
    with waits() as found:
        assert tfutil.save_summaries(None) == {"mixed": 2, "host": 1}
    assert len(found) <= 1


def test_summaries_do_not_drift_without_float64(mps):
    """In float32, 1 added to 2**24 is lost."""
    for value in [2**24] + [1] * 63:
        tfutil.autosummary("x", torch.full((), value, device=mps))
    assert tfutil.save_summaries(None) == {"x": (2**24 + 63) / 64}


@pytest.mark.parametrize("kind", ["tf.train.AdamOptimizer", "torch.optim.AdamW"])
def test_steps_without_float64(strictest, kind):
    ours, cpus = start(strictest, kind), start("cpu", kind)
    for variables, optimizer in (ours, cpus):
        for gain in GAINS[:4]:
            register(variables, optimizer, gain)
            optimizer.queue_updates()
        losses = [(variables[0] * gain).sum() + variables[1] for gain in (1, 2)]
        assert video.apply_gradients(optimizer, video.compute_averaged_gradients(optimizer, losses))
    assert_same_ends(ours, cpus)
