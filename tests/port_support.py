"""Originals that tensorflow-cpu builds and saves, for ports to be compared with."""

import numpy as np
import torch
from torch import nn

import torchtfutil as tfutil


def saved(folder, build, *shapes):
    """The path of `build(tf, weights, *inputs)` with its graph, and inputs with their outputs.

    `weights(name, *shape)` makes a variable with seeded values. Without `shapes`, `build` makes
    its own placeholders, and nothing is run.
    """
    from real_tensorflow import v1 as tf

    random = np.random.RandomState(0)

    def weights(name, *shape):
        value = random.standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))
        value = 0.2 + abs(value) if "variance" in name else value
        return tf.get_variable(name, initializer=np.float32(value))

    with tf.Graph().as_default(), tf.Session() as session:
        inputs = [tf.placeholder("float32", [None, *shape]) for shape in shapes]
        outputs = tf.nest.flatten(build(tf, weights, *inputs))
        outputs = [tf.identity(y, f"output{index}") for index, y in enumerate(outputs)]
        session.run(tf.global_variables_initializer())
        arrays = [np.float32(random.standard_normal([3, *shape])) for shape in shapes]
        expected = session.run(outputs, dict(zip(inputs, arrays, strict=True))) if shapes else []
        return tf.train.Saver().save(session, str(folder / "model")), arrays, expected


def dense(weights, name, x, width=4):
    return x @ weights(f"{name}/kernel", int(x.shape[1]), width) + weights(f"{name}/bias", width)


class Wired(nn.Module):
    """Square layers under the given names, and a function of them and the inputs."""

    def __init__(self, names, function):
        super().__init__()
        self.parts, self.function = nn.ModuleDict({x: nn.Linear(4, 4) for x in names}), function

    def forward(self, *inputs):
        return self.function(self.parts, *inputs)


def filled(module, source, *inputs, **options):
    tfutil.restore(
        module, source, mapping=tfutil.propose_mapping(module, source, *inputs, **options)
    )
    return module.eval()


@torch.no_grad()
def channels_last_call(module, *arrays):
    y = module(*(torch.tensor(x).movedim(-1, 1) for x in arrays))
    return [each.movedim(1, -1) for each in (y if isinstance(y, tuple) else [y])]
