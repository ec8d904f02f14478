"""Speed and memory of (G, D, Gs) snapshots, with each rival timed in turns in the same run.

    python scripts/benchmark.py [FILE ...] [--peer PEER.py] [--batch 1 8] [--train] [--compile]

Without a file it makes full-size networks of its own. PEER.py defines `load(path)`, which returns
a torch module for each network of the file; each takes one tensor and returns one.
TF32 is off for every rival, or with --tf32 on for every one.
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
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

FAMILIES = ("pixel_normed", "instance_normed", "modulated")


def timed(function, device):
    wait = torch.get_device_module(device).synchronize
    wait = wait if device.index is None or device.type == "mps" else partial(wait, device)
    wait()
    start = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - start


def compare(title, rivals, args):
    # A GPU loads its kernels, and grows its pools of memory, over the first calls.
    times, warm_ups = {name: [] for name in rivals}, 1 if args.device.type == "cpu" else 3
    for _ in range(warm_ups + args.repeats):
        for name, function in rivals.items():
            times[name].append(timed(function, args.device))
    medians = {name: 1000 * statistics.median(each[warm_ups:]) for name, each in times.items()}
    report(title, medians, "{:.2f} ms")
    if "compiled" in times:
        print(f"  {title}, first compiled call: {times['compiled'][0]:.1f} s", flush=True)


def report(title, figures, form):
    ours = figures.pop("ours")
    others = (f"{name} {form.format(x)} ({x / ours:.2f}x)" for name, x in figures.items())
    print(f"  {title}: {'; '.join([form.format(ours), *others])}", flush=True)


def load_ours(path, device, passes=True):
    import torchtfutil as tfutil  # late, since a peer's process should not pay for it

    return [net.use_passes(passes) for net in tfutil.load(path, device=device)]


def load_peer(path, args):
    networks = [net.to(args.device) for net in runpy.run_path(args.peer)["load"](str(path))]
    choose_tf32(args.tf32)  # again, since the peer may have made its own choice
    return networks


def choose_tf32(is_on):
    """By default torch would round a peer's convolutions, and not ours."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_on


def is_ours(net):
    return hasattr(net, "get_output_for")  # a Network is a torch module too


def runner(net, x):
    """From an array to an array, as `run` does."""
    if is_ours(net):
        return lambda: net.run(x.numpy(), *[None] * (net.num_inputs - 1))
    device = next(net.eval().parameters()).device
    return torch.no_grad()(lambda: net(x.to(device)).cpu().numpy())


def caller(net, x):
    """From a tensor to a tensor, both on the device."""
    labels = [None] * (net.num_inputs - 1) if is_ours(net) else []
    return torch.no_grad()(partial(net.eval(), x, *labels))


def cuda_graph(call):
    """A function that replays `call`, and returns the same tensor each time."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()

    def replay(_call=call):  # the graph reads the tensors that `call` holds
        graph.replay()
        return result

    return replay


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
            *(["--tf32"] * args.tf32),
        ]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    figures = {who: measure(who) for who in names}
    report(f"file to first {batch}", {who: x[0] for who, x in figures.items()}, "{:.2f} s")
    report(f"peak memory, batch {batch}", {who: x[1] for who, x in figures.items()}, "{:.0f} MB")


def measure_network(rivals, batch, args):
    net = rivals["ours"]
    if args.freeze or args.cuda_graph:
        rivals["frozen"] = net.clone().freeze()
    if args.compile:
        rivals["compiled"] = net.clone().freeze().compile()
    x = torch.randn(batch, *net.input_shape[1:])
    if args.run:
        runs = {who: runner(each, x) for who, each in rivals.items()}
        if "no passes" in runs:
            with Convolutions() as alone:
                runs["no passes"]()
            runs["convolutions alone"] = alone.replay
        compare(f"{net.name}.run, batch {batch}", runs, args)
    if args.call or args.cuda_graph:
        calls = {who: caller(each, x.to(args.device)) for who, each in rivals.items()}
        if args.cuda_graph:
            calls["CUDA graph"] = cuda_graph(calls["frozen"])
        compare(f"{net.name}(x), batch {batch}", calls, args)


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
            measure_network({who: each[index] for who, each in rivals.items()}, batch, args)
        if args.cold_starts:
            compare_cold(path, rivals, batch, size, args)
    if args.train:
        steps = {k: training_step(*x[:2], args.train, size, args.device) for k, x in rivals.items()}
        compare(f"training step with R1, batch {args.train}", steps, args)


def own_network(builder, resolution, width, float16=False):
    """On the session's device. With `float16`, the four largest sizes are in that type."""
    import torchtfutil as tfutil

    options = {"resolution": resolution, "width": width} | ({"num_fp16_res": 4} if float16 else {})
    name = "D" if builder == "discriminator" else "G"
    return tfutil.Network(name, f"benchmark_networks.{builder}", **options)


def make_files(folder, args):
    import torchtfutil as tfutil

    for resolution in args.resolution:
        D = own_network("discriminator", resolution, args.width, args.float16)
        for family in ["modulated"] if args.float16 else args.family:
            G = own_network(family, resolution, args.width, args.float16)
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
    parser.add_argument("--width", type=int, default=512, help="the most channels of a layer")
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--float16", action="store_true", help="modulated, with float16 blocks")
    parser.add_argument("--tf32", action="store_true")
    parser.add_argument("--batch", type=int, nargs="*", default=[1, 8])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--discriminator", action=switch, default=True)
    parser.add_argument("--cold-starts", action=switch, default=True)
    parser.add_argument("--train", type=int, nargs="?", const=4, default=0, metavar="BATCH")
    parser.add_argument("--run", action=switch, default=True, help="time from array to array")
    parser.add_argument("--call", action="store_true", help="time from tensor to tensor")
    parser.add_argument("--freeze", action="store_true")
    parser.add_argument("--compile", action="store_true", help="of a frozen network")
    parser.add_argument("--cuda-graph", action="store_true", help="of a frozen network's call")
    parser.add_argument("--cold", help=argparse.SUPPRESS)
    args = parser.parse_args()
    choose_tf32(args.tf32)
    if args.cold:
        return cold_start(args)
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        for path in args.files or make_files(folder, args):
            measure_file(path, args)


if __name__ == "__main__":
    main()
