"""A training step through Optimizer, as a ratio to the bare torch loop on the same network.

python scripts/benchmark_optimizer.py [--device cuda]
"""

import argparse
import statistics
import time

import torch
from torch import nn

import torchtfutil as tfutil
from torchtfutil.cli.demo import DATA

ROUNDS = 200


def perceptron():
    layers = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(512, 1))


def compare(title, net, inputs, **options):
    twin, variables = net.clone(), net.trainables
    bare, ours = torch.optim.Adam(twin.module.parameters(), 1e-5), tfutil.Optimizer(**options)

    def bare_step():
        bare.zero_grad()
        twin.module(*inputs).square().mean().backward()
        bare.step()

    def our_step():
        ours.register_gradients(net(*inputs).square().mean(), variables)
        ours.apply_updates()

    seconds = {bare_step: [], our_step: []}
    for _ in range(ROUNDS):  # in turns, so that both meet the same machine
        for step, taken in seconds.items():
            start = time.perf_counter()
            step()
            if net.device.type == "cuda":
                torch.cuda.synchronize()
            taken.append(time.perf_counter() - start)
    before, after = map(statistics.median, seconds.values())
    print(f"{title}: bare {1000 * before:.2f} ms, Optimizer {after / before:.3f} times that")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    tfutil.init_tf({"device": parser.parse_args().device, "rnd.tf_random_seed": 0})
    networks = {
        "demo discriminator": tfutil.load(DATA / "digits.pkl")[1],
        "4 x 512 perceptron": tfutil.Network("P", perceptron, input_shapes=[[None, 512]]),
    }
    variants = {
        "tf.train.AdamOptimizer": {},
        "torch.optim.Adam": {"tf_optimizer": torch.optim.Adam},
        "with loss scaling": {"use_loss_scaling": True, "loss_scaling_init": 10},
    }
    for name, net in networks.items():
        inputs = [torch.randn(64, *shape[1:], device=net.device) for shape in net.input_shapes]
        for variant, options in variants.items():
            compare(f"{name}, {variant}", net.clone(), inputs, learning_rate=1e-5, **options)


if __name__ == "__main__":
    main()
