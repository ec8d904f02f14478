"""Training on a GPU, for tests/gpu. As a program it is one of two ranks, and saves its results."""

import math
import os
import sys
from pathlib import Path
from unittest import mock

import gpu_waits
import numpy as np
import simulated_device
import simulated_ranks
import torch
from drawn_networks import Strokes
from torch import nn

import torchtfutil as tfutil
from torchtfutil.gan import snapshots
from torchtfutil.gan.trainer import Trainer


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.mapping, self.synthesis = nn.Linear(5 + 2, 4), Strokes()
        self.register_buffer("drift", torch.zeros(()))

    def forward(self, z, labels):
        self.drift += z.mean()  # each rank has other latents
        w = self.mapping(torch.cat([z, labels], 1))[:, None].repeat(1, 3, 1)
        return self.synthesis(w, 0, True).tanh()


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.look, self.judge = nn.Linear(180, 3), nn.Linear(3, 1 + 2)

    def forward(self, images):
        return self.judge(self.look(images.flatten(1)).tanh()).split([1, 2], 1)


def networks():
    """Small, since a simulated GPU is slow."""
    G = tfutil.Network("G", Generator, input_shapes=[[None, 5], [None, 2]])
    return G, tfutil.Network("D", Critic, input_shapes=[[None, 3, 6, 10]])


def train(folder, device, steps, around_step=None, **options):
    """With all that a step can have. Returns the networks and the last snapshot's state."""
    data = folder / f"data{tfutil.get_rank()}.npz"
    images = np.random.RandomState(0).randint(256, size=[9, 3, 6, 10]).astype(np.uint8)
    np.savez(data, images=images, labels=np.arange(9) % 2)
    defaults = {"augment": "ada", "augment_strength": 0.3, "augment_target": 0.99, "mirror": True}
    defaults |= {"augment_kinds": "color", "pl_weight": 2, "pl_interval": 2, "r1_interval": 2}
    defaults |= {"data": data, "kimg": 0.008 * steps - 1e-6, "batch": 8}
    defaults |= {} if "fine_tune" in options else {"fine_tune": networks()}

    def step(trainer, batch, original=Trainer.step):
        return (around_step or (lambda call: call()))(lambda: original(trainer, batch))

    with (
        mock.patch.object(Trainer, "step", step),
        mock.patch("torchtfutil.state.summaries.create_summary_writer", return_value=None),
    ):
        trained = tfutil.train(folder / "run", device=device, **defaults | options)
    return trained, snapshots.read(folder / "run").state if tfutil.get_rank() == 0 else None


def draws_after_a_build_on_the_cpu(gpu):
    with tfutil.create_session({"device": "cpu"}):
        built = tfutil.Network(
            "Host", nn.Linear, in_features=2, out_features=2, input_shapes=[[None, 2]]
        )
    return tfutil.run(built.vars), torch.randn(3, device=gpu).tolist()


def queued_steps(gpu):
    """Rank 1 alone overflows in the first step, and rank 0 alone asks for outcomes early."""
    w, outcomes = torch.zeros(2, device=gpu, requires_grad=True), []
    optimizer, rank = (
        tfutil.Optimizer("T", learning_rate=1, use_loss_scaling=True),
        tfutil.get_rank(),
    )
    for gain in (math.inf if rank else 1, 1, 1):
        with gpu_waits.listed(gpu) as waits:
            optimizer.register_gradients(w.sum() * gain, [w])
            outcomes.append(optimizer.queue_updates())
        assert rank or bool(outcomes[-1]) == (len(outcomes) > 1)
    scale = optimizer.get_loss_scaling_var().item()
    return list(map(bool, outcomes)), w.tolist(), scale, waits


def main(folder, kind):
    if kind == simulated_device.NAME:
        simulated_ranks.install()
    elif kind == "cuda" and torch.cuda.device_count() == 1:
        # NCCL refuses two ranks on one GPU. Gloo takes them, and is what Windows has.
        os.environ["LOCAL_RANK"], torch.distributed.is_nccl_available = "0", lambda: False
    tfutil.init_tf({"device": kind, "rnd.tf_random_seed": 1})
    gpu = tfutil.get_default_session().device
    results = {"device": gpu.index, "built": draws_after_a_build_on_the_cpu(gpu)}
    results["queued"] = queued_steps(gpu)
    trained, _ = train(folder, kind, 2, precision="float16")
    results["trained"] = [tfutil.run(each.vars) for each in trained]
    torch.save(results, folder / f"{tfutil.get_rank()}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
