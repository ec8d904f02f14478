"""Run by training/test_ranks.py, alone and under torchrun. Each rank saves what it ends with."""

import copy
import math
import sys
import warnings
from pathlib import Path

import torch
from support import FIXTURES
from torch import nn
from torch_networks import Classifier

import torchtfutil as tfutil
from torchtfutil import video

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


def own_draws():
    """Each rank has its own data, and wraps a module that it has initialised by itself."""
    if tfutil.get_rank() == 0:
        tfutil.Network("OnlyHere", Classifier, input_shapes=[[None, 3]])
    G = tfutil.Network("G", "styled.generator")
    C = tfutil.Network("C", Classifier(), input_shapes=[[None, 3]])
    bare = nn.BatchNorm1d(2)
    bare.bias.requires_grad_(False)  # state that is kept in a parameter
    Gs, Cs = G.clone("Gs"), C.clone("Cs")
    start = values(G=G)
    averages = [Gs.setup_as_moving_average_of(G, 0.9), Cs.setup_as_moving_average_of(C, 0.9)]
    optimizers = [tfutil.Optimizer() for _ in range(3)]
    for _ in range(3):
        for optimizer, trained in zip(optimizers, (G, bare, C), strict=True):
            images = G(torch.randn(4, 5), None, is_training=True)
            loss = bare(C(images.mean([2, 3]))).sin().mean()
            optimizer.register_gradients(loss, trained)
            bare.bias += torch.randn_like(bare.bias)
            assert optimizer.apply_updates()
        tfutil.run(averages)
    end = values(G=G, Gs=Gs, C=C, Cs=Cs) | tfutil.run(bare.state_dict())
    return {"start": start, "end": end, "draw": torch.randn(()).item()}


def lone_changes(dtype, changer):
    """After each change by one rank: its outcome, and that of every rank making the change.

    The ranks have the same data, so leaving out one rank's gradients makes no difference.
    """
    x = torch.linspace(-1, 2, 12).reshape(4, 3).to(dtype)

    def start():
        torch.manual_seed(0)
        net = tfutil.Network("N", Classifier().to(dtype), input_shapes=[[None, 3]])
        optimizer = tfutil.Optimizer("T", "tf.train.AdamOptimizer", 0.01, True, 4, 1)
        average, first = net.clone("Average"), net.clone("First")
        update, states = average.setup_as_moving_average_of(net, 0.5), []
        changes = {
            "nothing": lambda: states.append(optimizer.state_dict()),
            "keep": lambda: states.append(optimizer.state_dict()),
            "copy": lambda: [each.copy_vars_from(first) for each in (net, average)],
            "state": lambda: optimizer.load_state_dict(states[-1]),
            "data": lambda: net.module.head.weight.data.neg_(),
            "scale": lambda: optimizer.get_loss_scaling_var().sub_(3),
            "late set": lambda: net.set_var("head.bias", [1, 2]),
            "late reset": optimizer.reset_optimizer_state,
            "late state": lambda: optimizer.load_state_dict(states[-1]),
        }
        return net, average, optimizer, update, changes

    def outcomes(is_changer):
        net, average, optimizer, update, changes = start()
        for name, change in changes.items():
            if is_changer and "late" not in name:
                change()
            optimizer.register_gradients(net(x, is_training=True).float().sin().mean(), net)
            if is_changer and "late" in name:
                change()
            assert optimizer.apply_updates()
            update()
            state = [optimizer.state_dict() | {"rule": 0, "names": 0}, net.vars, average.vars]
            yield name, copy.deepcopy(state)

    return dict(outcomes(tfutil.get_rank() == changer)), dict(outcomes(True))


def frozen_layers():
    """Each rank has its own weights and data, and the optimizer is given only a list."""
    torch.manual_seed(tfutil.get_rank())
    module, optimizer, ends = Classifier(), tfutil.Optimizer(), []
    module.hidden.requires_grad_(False)
    for step in range(4):
        if step == 1 and tfutil.get_rank() == 0:
            module.hidden.bias.data.fill_(5)
        module.hidden.requires_grad_(step == 2)
        trained = [each for each in module.parameters() if each.requires_grad]
        loss = module(torch.randn(4, 3)).sin().mean()
        video.apply_gradients(
            optimizer,
            video.compute_averaged_gradients(optimizer, [loss], var_list=trained),
            trained,
        )
        ends.append(copy.deepcopy(module.state_dict()))
    return ends


def frozen_network():
    """Its results after each step. Rank 0 alone changes first its `lod`, and then a weight."""
    G, optimizer, results = load("growing").freeze().requires_grad_(False), tfutil.Optimizer(), []
    module = nn.ModuleList([G, nn.Linear(1, 1)])
    for name in (None, "lod", next(iter(G.trainables))):
        if name and tfutil.get_rank() == 0:
            G.set_var(name, G.get_var(name) + 1.25)
        optimizer.register_gradients(module[1].bias.sum(), module)
        optimizer.apply_updates()
        results.append(G.run(torch.ones(2, 6), None))
    return results


def additions_by_one_rank():
    """Rank 0 alone wraps the module, and keeps further layers in it, before and after a step."""
    torch.manual_seed(tfutil.get_rank())
    module, optimizer = Classifier(), tfutil.Optimizer()
    module.hidden.requires_grad_(False)
    names, trained = list(module.state_dict()), [x for x in module.parameters() if x.requires_grad]
    wrappers = []
    for step in range(2):
        if tfutil.get_rank() == 0:
            wrappers.append(tfutil.Network("N", module, input_shapes=[[None, 3]]))
            module.add_module(f"best{step}", nn.BatchNorm1d(2).requires_grad_(False))
            module.hidden.bias.data.fill_(step)
        optimizer.register_gradients(module(torch.randn(4, 3)).sin().mean(), trained)
        optimizer.apply_updates()
    return {name: module.state_dict()[name] for name in names}


def weights_that_differ_at_every_step():
    w, optimizer = torch.zeros((), requires_grad=True), tfutil.Optimizer("T", SGD, 1)
    for _ in range(3):
        optimizer.register_gradients(w * [1, 3][tfutil.get_rank()], [w])
        if tfutil.get_rank() == 0:
            w.data.fill_(10)
        optimizer.apply_updates()
    return w.item()


def disagreements():
    rank, errors = tfutil.get_rank(), []
    for options, frozen in [({"learning_rate": rank + 1}, 0), ({"beta1": rank / 2}, 0), ({}, rank)]:
        pair = [nn.Parameter(torch.zeros(()), index != frozen) for index in range(2)]
        optimizer = tfutil.Optimizer(**options)
        optimizer.register_gradients(sum(pair), pair)
        try:
            optimizer.apply_updates()
        except tfutil.Error as error:
            errors.append(str(error))
    return errors


class Branches(nn.Module):
    """In each step, the branch is used by no rank, by one, or by both."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.branch, self.head = nn.Linear(3, 8), nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, step, part):
        x = self.body(share(8, 3, seed=2 * step + part)).tanh()
        x = self.branch(x) if (step % 4) >> tfutil.get_rank() & 1 else x
        return (self.head(x) - 1).square().mean()

    def groups(self):
        rest = [*self.body.parameters(), *self.branch.parameters()]
        return [{"params": rest}, {"params": self.head.parameters(), "weight_decay": 0.0}]


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.05], total_steps=21)


def plain_ddp():
    module, norms = Branches(), []
    ddp = nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(module.groups(), weight_decay=0.1)
    scheduler = one_cycle(optimizer)
    for step in range(20):
        optimizer.zero_grad()
        with ddp.no_sync():
            (ddp(step, 0) / 2).backward()
        (ddp(step, 1) / 2).backward()
        norms.append(nn.utils.clip_grad_norm_(module.parameters(), 1).item())
        optimizer.step()
        scheduler.step()
    return module.state_dict(), norms


def like_ddp(is_built_in, resumes_at=None):
    states = None
    for step in range(20):
        if step in (0, resumes_at):
            module = Branches()
            options = {"params": module.groups(), "clip_norm": 1 if is_built_in else None}
            optimizer = tfutil.Optimizer(
                "T", torch.optim.AdamW, 1, True, 8, 1, weight_decay=0.1, **options
            )
            parts = module, optimizer, one_cycle(optimizer)
            for part, state in zip(parts, states or (), strict=False):
                part.load_state_dict(state)
        for part in range(2):
            optimizer.register_gradients(module(step, part))
        if not is_built_in:
            for each in module.parameters():  # an unused one must stay unused
                each.grad = each.grad.clone()
            nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimizer.apply_updates()
        parts[2].step()
        states = copy.deepcopy([each.state_dict() for each in parts])
    return states[0]


def one_rank_looks():
    """Rank 0 alone reads the gradient, then it alone changes it, and then rank 1 its rate."""
    w, optimizer, outcomes = torch.zeros((), requires_grad=True), tfutil.Optimizer("T", SGD, 1), []
    for gain, rate in [(1, 1), (2, 1), (1, 1 + tfutil.get_rank())]:
        optimizer.register_gradients(w * [1, 3][tfutil.get_rank()], [w])
        if tfutil.get_rank() == 0:
            w.grad *= gain
        optimizer.learning_rate = rate
        try:
            outcomes.append(optimizer.apply_updates())
        except tfutil.Error as error:
            outcomes.append(str(error))
    return *outcomes, w.item()


def augmentation():
    """Alone, rank 0 would raise the strength and rank 1 would not."""
    augmenter, scores = tfutil.Augmenter(kimg=0.1), torch.tensor([1.0, 1, 1, 1, -1])
    signs = [augmenter.adapt(scores if tfutil.get_rank() else scores.abs()) for _ in range(4)]
    return signs[0], augmenter.strength


def summaries(folder):
    tfutil.save_summaries(None)
    rank, writer = tfutil.get_rank(), tfutil.create_summary_writer(folder / "log")
    tfutil.autosummary("shared", torch.full([1 + 2 * rank], 4.0 * rank))
    tfutil.autosummary(f"rank{rank}", 7 + rank)
    return tfutil.save_summaries(writer, 5), writer is None, "tensorflow" in sys.modules


def main(folder):
    tfutil.init_tf({"device": "cpu", "rnd.tf_random_seed": 1})
    scenarios = [wgan_gp, penalty_only, uneven_calls, nan_on_one_rank, own_draws, frozen_layers]
    scenarios += [weights_that_differ_at_every_step, disagreements, additions_by_one_rank]
    scenarios += [frozen_network]
    results = {each.__name__: each() for each in scenarios}
    with warnings.catch_warnings(action="error", category=tfutil.NetworkWarning):
        results["lone"] = [lone_changes(torch.float32, 0), lone_changes(torch.bfloat16, 1)]
    results["ddp"], results["one_rank_looks"] = plain_ddp(), one_rank_looks()
    results["like_ddp"] = {x: (like_ddp(x), like_ddp(x, 9)) for x in (False, True)}
    results["augmentation"] = augmentation()
    results["summaries"] = summaries(folder)
    torch.save(results, folder / f"{tfutil.get_rank()}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
