import io
import math

import pytest
import torch
import torch.utils.checkpoint
from support import FIXTURES, load_source
from torch import nn

import torchtfutil as tfutil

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
        "A.B/loss_scaling_log2": (4.25 + 4.5 + 2.5 + 2.75) / 4,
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
