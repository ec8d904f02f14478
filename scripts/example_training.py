"""Fit a plain nn.Module to a sine wave with Network, Optimizer and autosummary.

python scripts/example_training.py LOG_DIR
torchrun --nproc-per-node 2 scripts/example_training.py LOG_DIR
"""

import sys

import torch
from torch import nn

import torchtfutil as tfutil


class Curve(nn.Sequential):
    def __init__(self, width=32):
        super().__init__(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))


def main(log_dir):
    tfutil.init_tf({"rnd.tf_random_seed": 0})
    net = tfutil.Network("Curve", Curve, input_shapes=[[None, 1]], width=64)
    optimizer = tfutil.Optimizer("Train", "tf.train.AdamOptimizer", learning_rate=0.01)
    writer = tfutil.create_summary_writer(log_dir)

    for step in range(1, 601):
        x = 6 * torch.rand(64, 1, device=net.device) - 3
        loss = tfutil.autosummary("Loss/error", (net(x) - x.sin()).square()).mean()
        optimizer.register_gradients(loss, net.trainables)
        optimizer.apply_updates()
        if step % 200 == 0:
            averages = tfutil.save_summaries(writer, step)
            if tfutil.get_rank() == 0:
                print(f"step {step}: mean squared error {averages['Loss/error']:.4f}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "example-log")
