"""The steps of gpu-check that import torch: `gpu_steps.py DEVICE STEP [ARGUMENT ...]`.

Each prints its rows as the benchmarks do, "  title: figures", and ends a bad one with FAILED.
"""

import importlib
import os
import platform
import runpy
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import benchmark
import numpy as np
import torch

import torchtfutil as tfutil
from torchtfutil.base import process_group

ROOT = Path(__file__).resolve().parents[1]
# TF32 rounds by about 1e-3, so it cannot pass for float32. A slope changes by more than a value
# does, since rounding moves a few activations across the kink of a leaky ReLU.
FLOAT32, FLOAT32_SLOPES, FLOAT16 = 1e-4, 1e-2, 2e-2
QUIET = {"randomize_noise": False}


def row(title, text, is_good=True):
    print(f"  {title}: {text}{'' if is_good else ' FAILED'}", flush=True)


def judge(title, found, expected, limit, order=np.inf):
    """The worst tensor's error, as a share of that tensor's own size."""
    errors = [
        np.linalg.norm((a - b).ravel(), order) / np.linalg.norm(b.ravel(), order)
        for a, b in zip(found, expected, strict=True)
        if a.any() or b.any()
    ]
    error = np.max(errors) if errors else np.nan
    row(title, f"error {error:.1e}, limit {limit:.0e}", error <= limit)


def machine(device):
    row("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    row(
        "packages",
        f"torchtfutil {tfutil.__version__}, torch {torch.__version__}, numpy {np.__version__}",
    )
    if not torch.get_device_module(device).is_available():
        sys.exit(f"torch finds no {device} device. To rehearse without one, add --device cpu.")
    if device == "cuda":
        gpu, driver = torch.cuda.get_device_properties(0), "unknown"
        with suppress(OSError, subprocess.SubprocessError, IndexError):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            driver = subprocess.check_output(query, text=True, timeout=20).split()[0]
        size = f"{gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}"
        row("GPU", f"{torch.cuda.device_count()} x {gpu.name}, {size}")
        row(
            "CUDA", f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, driver {driver}"
        )


def draw(net, z):
    return net.run(z, *[None] * (net.num_inputs - 1), return_as_list=True, **QUIET)


def pictures(device, builder, resolution=0, width=0, *flags):
    """`builder` is one of the benchmark's, or a file."""
    if builder in benchmark.FAMILIES:
        net = benchmark.own_network(builder, int(resolution), int(width), "float16" in flags)
        limit = FLOAT16 if flags else FLOAT32
        # Random styles of full strength magnify rounding, until even the CPU's result is 7e-5 off.
        for name in net.vars:
            if name.endswith(("/gain", "/shift")):
                net.set_var(name, net.get_var(name) / 10)
    else:  # it may have float16 blocks
        net, limit = tfutil.load(builder)[-1], FLOAT16
    z = np.random.RandomState(0).randn(2, *net.input_shape[1:]).astype(np.float32)
    expected, there = draw(net.use_passes(False), z), net.use_passes().to(device)
    judge("run", draw(there, z), expected, limit)
    judge("run, frozen", draw(there.freeze(), z), expected, limit)
    if builder == "modulated" and not flags:
        with torch.autocast(device, torch.float16):
            judge("run, autocast", draw(there, z), expected, FLOAT16)
        benchmark.choose_tf32(True)
        judge("run, with TF32 asked for", draw(there, z), expected, FLOAT16)
        benchmark.choose_tf32(False)
    if device == "cuda":  # the latents change after the capture
        x, labels = torch.ones(z.shape, device=device), [None] * (net.num_inputs - 1)
        call = torch.no_grad()(lambda: there(x, *labels, return_as_list=True, **QUIET))
        replay = benchmark.cuda_graph(call)
        x.copy_(torch.from_numpy(z))
        judge("CUDA graph", [y.float().cpu().numpy() for y in replay()], expected, limit)


def slopes(device, width):
    G, D = (benchmark.own_network(each, 32, int(width)) for each in ("modulated", "discriminator"))
    z, reals = torch.randn(2, *G.input_shape[1:]), torch.randn(2, *D.input_shape[1:])

    def of(net, loss):
        found = torch.autograd.grad(loss, list(net.trainables.values()), materialize_grads=True)
        # One number, such as a noise's strength, is a sum that may cancel to almost nothing.
        return [each.detach().cpu().numpy() for each in found if each.ndim]

    def both(place):
        first = of(G, D.to(place)(G.to(place)(z.to(place), **QUIET)).sum())
        x = reals.to(place).detach().requires_grad_()
        (slope,) = torch.autograd.grad(D(x).sum(), x, create_graph=True)
        return first, of(D, slope.square().sum())

    titles = "G's gradients through D", "D's gradients of the R1 penalty"
    for title, expected, found in zip(titles, both("cpu"), both(device), strict=True):
        judge(title, found, expected, FLOAT32_SLOPES, order=2)


def training(device, kimg):
    """Under torchrun: fine-tunes the demo's network on its own pictures."""
    if device == "cpu":  # most CPUs are far too slow in float16 for the demo's size
        G, D = (benchmark.own_network(each, 8, 8) for each in ("modulated", "discriminator"))
        before = G, D, G.clone("Gs")
    else:
        before = tfutil.load(ROOT / "torchtfutil/cli/demo_data/landscapes.pkl")
    z = np.random.RandomState(0).randn(32, *before[2].input_shape[1:])
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        data, out = Path(folder, "images.npy"), Path(folder, "run")
        np.save(data, np.clip(draw(before[2], z)[0] * 127.5 + 128, 0, 255).astype(np.uint8))
        options = {"precision": "float16", "batch": 4, "kimg": float(kimg), "device": device}
        after = tfutil.train(out, fine_tune=before, data=data, **options)
        state = tfutil.load(out, device="cpu")["training"]
    backend = torch.distributed.get_backend()
    # A rank that trains alone has little to send.
    sent = torch.arange(5.0, device="cuda" if device == "cuda" else "cpu")
    is_back = process_group.values_of(0, [sent], sent.device)[0].equal(sent)
    is_good = is_back and (device != "cuda" or backend == "nccl")
    row("process group", f"one rank, {backend}", is_good)
    for old, new in zip(before[:2], after[:2], strict=True):
        moves = [np.abs(new.get_var(name) - old.get_var(name)).max() for name in old.trainables]
        scale = float(state["optimizers"][old.name]["loss_scaling_log2"])
        text = (
            f"{np.count_nonzero(moves)} of {len(moves)} variables moved, loss scale 2^{scale:.2f}"
        )
        is_good = np.isfinite(moves).all() and np.median(moves) > 0 and scale > 0
        row(
            f"{old.name} after {state['progress']['steps']} steps",
            text,
            is_good and new.device.type == device,
        )
    process_group.leave()


def peer(device, program, path):
    """A peer may compile its kernels at its first call, which should not wait for the timings."""
    args = SimpleNamespace(peer=program, device=torch.device(device), tf32=False)
    x = torch.randn(1, *tfutil.load(path)[-1].input_shape[1:])
    picture = benchmark.runner(benchmark.load_peer(path, args)[-1], x)()
    row("first picture", list(picture.shape), np.isfinite(picture).all())


def main(device, step, *arguments):
    if device == "sim":
        sys.path.append(str(ROOT / "tests"))
        importlib.import_module("simulated_device").install()
    torch.manual_seed(0)
    if step.endswith(".py"):
        sys.argv = [step, *arguments, "--device", device]
        runpy.run_path(str(ROOT / "scripts" / step), run_name="__main__")
        return
    with tfutil.create_session({"device": "cpu"}):
        globals()[step](device, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
