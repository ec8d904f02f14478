import numpy as np
import pytest
import torch
from support import GRADIENT_TOLERANCE, assert_close, randn

import torchtfutil as tfutil

STEPS = 50


def tensorflow_weights(name, rates, settings, starts, targets):
    from real_tensorflow import tf

    with tf.Graph().as_default(), tf.Session() as session:
        weights = [tf.Variable(each) for each in starts]
        rate, target = tf.placeholder(tf.float32, []), tf.placeholder(tf.float32, [])
        loss = sum(tf.reduce_sum(tf.square(tf.sin(each) - target)) for each in weights)
        step = getattr(tf.train, name)(learning_rate=rate, **settings).minimize(loss)
        session.run(tf.global_variables_initializer())
        for pair in zip(rates, targets, strict=True):
            session.run(step, dict(zip((rate, target), pair, strict=True)))
        return session.run(weights)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GradientDescent", {}),
        ("Momentum", {"momentum": 0.8}),
        ("Momentum", {"momentum": 0.8, "use_nesterov": True}),
        ("Adam", {}),
        ("Adam", {"beta1": 0.0, "beta2": 0.99, "epsilon": 0.5, "use_locking": False}),
        ("RMSProp", {}),
        ("RMSProp", {"decay": 0.7, "momentum": 0.5, "epsilon": 0.5}),
        ("RMSProp", {"centered": True, "momentum": 0.3, "epsilon": 0.5}),
        ("Adagrad", {}),
        ("Adagrad", {"initial_accumulator_value": 2.0}),
        ("Ftrl", {"l1_regularization_strength": 0.1, "l2_regularization_strength": 0.2}),
        ("Adadelta", {}),
        ("Adadelta", {"rho": 0.8, "epsilon": 0.5}),
    ],
)
def test_fifty_steps_agree_with_tensorflow(name, settings):
    name, starts = f"{name}Optimizer", [randn(3, 5), randn(1, seed=1).reshape(())]
    scale = 20 if (name, settings) == ("AdadeltaOptimizer", {}) else 1  # or it hardly moves
    rates, targets = scale * np.linspace(0.05, 0.01, STEPS), 0.3 * randn(STEPS, seed=2)
    weights = [torch.tensor(each, requires_grad=True) for each in starts]
    optimizer = tfutil.Optimizer("T", f"tf.train.{name}", iter(rates).__next__, **settings)
    for target in targets:
        optimizer.register_gradients(
            sum((w.sin() - target).square().sum() for w in weights), weights
        )
        optimizer.apply_updates()
    expected = tensorflow_weights(name, rates, settings, starts, targets)
    assert np.abs(expected[0] - starts[0]).max() > 0.01
    for got, wanted, start in zip(tfutil.run(weights), expected, starts, strict=True):
        assert_close(got, wanted)
        assert_close(got - start, wanted - start, GRADIENT_TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("torch.optim.AdamW", {"weight_decay": 0.3}), (torch.optim.Adam, {"fused": True})],
)
def test_torch_classes_work_as_they_do_alone(kind, settings):
    ours, theirs = (torch.tensor(randn(4, 3), requires_grad=True) for _ in range(2))
    optimizer = tfutil.Optimizer("T", kind, torch.tensor(0.125), **settings)
    bare = optimizer.optimizer_class([theirs], lr=0.125, **settings)
    for _ in range(5):
        optimizer.register_gradients(ours.T.reshape(-1).cumsum(0).sin(), [ours])
        optimizer.apply_updates()
        bare.zero_grad()
        theirs.T.reshape(-1).cumsum(0).sin().sum().backward()
        bare.step()
    assert_close(*tfutil.run([ours, theirs]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tf_optimizer": "tf.train.Adam"}, "'tf.train.AdamOptimizer'"),
        ({"tf_optimizer": "torch.nn.Linear"}, "not an optimizer class"),
        ({"tf_optimizer": "tf.train.MomentumOptimizer"}, "needs momentum="),
        ({"betas": (0, 0.9)}, "no setting 'betas'.*beta1"),
        ({"tf_optimizer": torch.optim.SGD, "beta1": 0}, "'beta1'"),
        ({"lr": 1}, "learning_rate="),
    ],
)
def test_bad_settings_are_refused_at_once(options, message):
    with pytest.raises(tfutil.Error, match=message):
        tfutil.Optimizer(**options)


def test_adam_takes_variables_of_any_layout_and_type_together():
    start = torch.tensor(randn(2, 3, 4, 5))
    gapped = torch.zeros(2, 3, 4, 10)[..., ::2].copy_(start)
    last = start.contiguous(memory_format=torch.channels_last)
    weights = [x.requires_grad_() for x in (start.clone(), gapped, last, start.double())]
    optimizer = tfutil.Optimizer(learning_rate=0.1, epsilon=0.5)
    for _ in range(3):
        optimizer.register_gradients(sum(each.sin().sum() for each in weights), weights)
        optimizer.apply_updates()
    assert (weights[0] - start).abs().max() > 0.01
    for each in weights[1:]:
        assert_close(each.detach().float(), weights[0].detach())
