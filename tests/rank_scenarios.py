"""Run by training/test_ranks.py, alone and under torchrun. Each rank saves what it ends with."""

import math
import sys
from pathlib import Path

import torch
from support import FIXTURES
from torch import nn
from torch_networks import Classifier

import torchtfutil as tfutil

SGD = "tf.train.GradientDescentOptimizer"


def share(*shape, seed):
    """The same draws in every run; interleaved, as minibatch statistics group by stride."""
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return whole[tfutil.get_rank() :: tfutil.get_world_size()].to(
        tfutil.get_default_session().device
    )


def values(**networks):
    return {
        f"{key}/{k}": v for key, net in networks.items() for k, v in tfutil.run(net.vars).items()
    }


def load(name):
    return tfutil.load(FIXTURES / f"{name}.pkl")


def penalty(D, images, optimizer):
    images = images.detach().requires_grad_()
    total = optimizer.apply_loss_scaling(D(images)[0].sum())
    (slope,) = torch.autograd.grad(total, images, create_graph=True)
    return (optimizer.undo_loss_scaling(slope).flatten(1).norm(dim=1) - 1).square().mean()


def wgan_gp():
    G, D = load("growing"), load("critic")
    G_opt, D_opt = (tfutil.Optimizer(name, SGD, 0.02, name == "D", 8) for name in "GD")
    for step in range(2):
        reals, fakes = share(16, 3, 8, 12, seed=step), G(share(16, 6, seed=step), None)
        mixed = torch.lerp(reals, fakes, share(16, 1, 1, 1, seed=step).sigmoid())
        loss = (D(fakes)[0] - D(reals)[0]).mean() + 10 * penalty(D, mixed, D_opt)
        D_opt.register_gradients(loss, D.trainables)
        assert D_opt.apply_updates()
        G_opt.register_gradients(-D(G(share(16, 6, seed=9), None))[0].mean(), G.trainables)
        assert G_opt.apply_updates()
    return values(G=G, D=D)


def penalty_only():
    D = load("critic")
    for optimizer in [tfutil.Optimizer(name, learning_rate=0.1, epsilon=0.01) for name in "AB"] * 2:
        optimizer.register_gradients(penalty(D, share(16, 3, 8, 12, seed=0), optimizer), D)
        assert optimizer.apply_updates()
    return values(D=D)


def uneven_calls():
    w, optimizer = torch.zeros((), requires_grad=True), tfutil.Optimizer("T", SGD, 1)
    for gain in [[1, 2], [6]][tfutil.get_rank()]:
        optimizer.register_gradients(w * gain, [w])
    optimizer.apply_updates()
    return w.item()


def nan_on_one_rank():
    outcomes = []
    for scaling in (False, True):
        w, optimizer = (
            torch.zeros((), requires_grad=True),
            tfutil.Optimizer("T", SGD, 1, scaling, 4, 0),
        )
        for gain in (math.nan if tfutil.get_rank() else 1, 1):
            optimizer.register_gradients(w * gain, [w])
            outcomes.append((optimizer.apply_updates(), w.item()))
    return outcomes, optimizer.get_loss_scaling_var().item()


def own_draws(precision=None):
    """Each rank has its own data, and wraps a module that it has initialised by itself."""
    if tfutil.get_rank() == 0:
        tfutil.Network("OnlyHere", Classifier, input_shapes=[[None, 3]])
    G = tfutil.Network("G", "styled.generator")
    C = tfutil.Network("C", Classifier(), input_shapes=[[None, 3]])
    bare = nn.BatchNorm1d(2).to(G.device)
    bare.bias.requires_grad_(False)  # state that is kept in a parameter
    Gs, Cs = G.clone("Gs"), C.clone("Cs")
    start = values(G=G)
    averages = [Gs.setup_as_moving_average_of(G, 0.9), Cs.setup_as_moving_average_of(C, 0.9)]
    optimizers = [
        tfutil.Optimizer(use_loss_scaling=bool(precision), loss_scaling_init=6) for _ in range(3)
    ]
    for _ in range(3):
        for optimizer, trained in zip(optimizers, (G, bare, C), strict=True):
            with torch.autocast(G.device.type, precision, enabled=bool(precision)):
                images = G(torch.randn(4, 5), None, is_training=True)
                loss = bare(C(images.mean([2, 3]))).sin().mean()
            optimizer.register_gradients(loss, trained)
            bare.bias += torch.randn_like(bare.bias)
            assert optimizer.apply_updates()
        tfutil.run(averages)
    end = values(G=G, Gs=Gs, C=C, Cs=Cs) | tfutil.run(bare.state_dict())
    return {"start": start, "end": end, "draw": torch.randn(()).item()}


def summaries(folder):
    tfutil.save_summaries(None)
    rank, writer = tfutil.get_rank(), tfutil.create_summary_writer(folder / "log")
    tfutil.autosummary("shared", torch.full([1 + 2 * rank], 4.0 * rank))
    tfutil.autosummary(f"rank{rank}", 7 + rank)
    return tfutil.save_summaries(writer, 5), writer is None, "tensorflow" in sys.modules


def main(folder, device):
    tfutil.init_tf({"device": device, "rnd.tf_random_seed": 1})
    if device == "cuda":
        results = {
            "own_draws": own_draws(torch.float16),
            "backend": torch.distributed.get_backend(),
        }
    else:
        results = {"wgan_gp": wgan_gp(), "penalty_only": penalty_only()}
    if device == "cpu" and tfutil.get_world_size() > 1:
        results |= {each.__name__: each() for each in (uneven_calls, nan_on_one_rank, own_draws)}
        results["summaries"] = summaries(folder)
    torch.save(results, folder / f"{tfutil.get_rank()}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
