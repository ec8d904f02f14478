"""Speed and memory of (G, D, Gs) snapshots, with each rival timed in turns in the same run.

    python scripts/benchmark.py [FILE ...] [--peer PEER.py] [--batch 1 8] [--train] [--compile]

Without a file it makes full-size networks of its own. PEER.py defines `load(path)`, which returns
a torch module for each network of the file; each takes one tensor and returns one.
"""

import argparse
import json
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F

FAMILIES = ("pixel_normed", "instance_normed", "modulated")


def timed(function, device):
    start = time.perf_counter()
    function()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def compare(title, rivals, args):
    times = {name: [] for name in rivals}
    for _ in range(1 + args.repeats):
        for name, function in rivals.items():
            times[name].append(timed(function, args.device))
    report(title, {name: statistics.median(each[1:]) for name, each in times.items()}, "{:.4f} s")


def report(title, figures, form):
    ours = figures.pop("ours")
    others = (f"{name} {form.format(x)} ({x / ours:.2f}x)" for name, x in figures.items())
    print(f"  {title}: {'; '.join([form.format(ours), *others])}", flush=True)


def load_ours(path, device, passes=True):
    import torchtfutil as tfutil  # late, since a peer's process should not pay for it

    return [net.use_passes(passes) for net in tfutil.load(path, device=device)]


def load_peer(path, args):
    return [net.to(args.device) for net in runpy.run_path(args.peer)["load"](str(path))]


def is_ours(net):
    return hasattr(net, "get_output_for")  # a Network is a torch module too


def runner(net, x):
    """From an array to an array, as `run` does."""
    if is_ours(net):
        return lambda: net.run(x.numpy(), *[None] * (net.num_inputs - 1))
    device = next(net.parameters()).device
    return torch.no_grad()(lambda: net.eval()(x.to(device)).cpu().numpy())


class Convolutions(torch.overrides.TorchFunctionMode):
    """Records the convolutions that mix channels, to run them alone and channels-last."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (F.conv2d, F.conv_transpose2d) and args[1].shape[1] > 1:
            x, w = (each.contiguous(memory_format=torch.channels_last) for each in args[:2])
            self.calls.append((function, x, w, *args[2:]))
        return function(*args, **(kwargs or {}))

    def replay(self):
        for function, *args in self.calls:
            function(*args)


def training_step(G, D, batch, shape, device):
    """One step of each network, with the non-saturating loss, R1 and Adam."""

    def call(net, x):
        if not is_ours(net):
            return net.train()(x)
        labels = [None] * (net.num_inputs - 1)
        return net(x, *labels, is_training=True, return_as_list=True)[0]

    owned = [list(net.parameters()) for net in (G, D)]
    optimizers = [torch.optim.Adam(each, 1e-4) for each in owned]

    def descend(index, loss):
        loss.mean().backward(inputs=owned[index])
        optimizers[index].step()
        optimizers[index].zero_grad()

    def step():
        latents = torch.randn(batch, shape, device=device)
        fakes = call(G, latents)
        descend(0, F.softplus(-call(D, fakes)))
        with torch.no_grad():
            fakes = call(G, latents)
        reals = torch.randn_like(fakes, requires_grad=True)
        scores = call(D, reals)
        (slope,) = torch.autograd.grad(scores.sum(), reals, create_graph=True)
        losses = F.softplus(call(D, fakes)) + F.softplus(-scores)
        descend(1, losses.mean() + 5 * slope.square().sum() / batch)

    return step


def cold_start(args):
    """In a process of its own: from the file to the first image, after the imports."""
    who, batch, size = json.loads(args.cold)
    if who != "peer":
        import torchtfutil  # noqa: F401

    def draw():
        path = args.files[0]
        held.extend(
            load_peer(path, args) if who == "peer" else load_ours(path, args.device, who == "ours")
        )
        runner(held[-1], torch.randn(batch, size))()

    held = []
    seconds = timed(draw, args.device)
    print(json.dumps([seconds, peak_megabytes(args.device)]))


def peak_megabytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, ru_maxrss starts at the parent's
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def compare_cold(path, names, batch, size, args):
    def measure(who):
        options = ["--device", str(args.device), "--cold", json.dumps([who, batch, size])]
        command = [
            sys.executable,
            __file__,
            path,
            *options,
            *(["--peer", args.peer] * bool(args.peer)),
        ]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    figures = {who: measure(who) for who in names}
    report(f"file to first {batch}", {who: x[0] for who, x in figures.items()}, "{:.2f} s")
    report(f"peak memory, batch {batch}", {who: x[1] for who, x in figures.items()}, "{:.0f} MB")


def measure_file(path, args):
    rivals = {"ours": load_ours(path, args.device)}
    if not args.only_peer:
        rivals["no passes"] = load_ours(path, args.device, passes=False)
    if args.peer:
        rivals["peer"] = load_peer(path, args)
    size = rivals["ours"][-1].input_shape[1]
    print(f"{Path(path).name}: {rivals['ours'][-1]!r}")
    for batch in args.batch:
        for index in (-1, 1)[: 1 + args.discriminator]:
            net = rivals["ours"][index]
            x = torch.randn(batch, *net.input_shape[1:])
            runs = {who: runner(networks[index], x) for who, networks in rivals.items()}
            if "no passes" in runs:
                with Convolutions() as alone:
                    runs["no passes"]()
                runs["convolutions alone"] = alone.replay
            if args.compile:
                runs["compiled"] = runner(net.clone().compile(), x)
            compare(f"{net.name}.run, batch {batch}", runs, args)
        if args.cold_starts:
            compare_cold(path, rivals, batch, size, args)
    if args.train:
        steps = {k: training_step(*x[:2], args.train, size, args.device) for k, x in rivals.items()}
        compare(f"training step with R1, batch {args.train}", steps, args)


def make_files(folder, resolutions):
    import torchtfutil as tfutil

    for resolution in resolutions:
        D = tfutil.Network("D", "benchmark_networks.discriminator", resolution=resolution)
        for family in FAMILIES:
            G = tfutil.Network("G", f"benchmark_networks.{family}", resolution=resolution)
            path = Path(folder, f"{family}-{resolution}.safetensors")
            tfutil.save((G, D, G.clone("Gs")), path)
            yield path
            path.unlink()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    switch, default = argparse.BooleanOptionalAction, "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("files", nargs="*")
    parser.add_argument("--peer")
    parser.add_argument("--only-peer", action="store_true", help="leave out the other rivals")
    parser.add_argument("--device", type=torch.device, default=torch.device(default))
    parser.add_argument("--resolution", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--batch", type=int, nargs="*", default=[1, 8])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--discriminator", action=switch, default=True)
    parser.add_argument("--cold-starts", action=switch, default=True)
    parser.add_argument("--train", type=int, nargs="?", const=4, default=0, metavar="BATCH")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--cold", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cold:
        return cold_start(args)
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        for path in args.files or make_files(folder, args.resolution):
            measure_file(path, args)


if __name__ == "__main__":
    main()
