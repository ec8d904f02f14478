"""Helpers that the tests share."""

import io
import json
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
import torch

import torchtfutil as tfutil

FIXTURES = Path(__file__).parent / "fixtures"
OUTPUT_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4
IMPORTS = """\
import numpy as np, tensorflow as tf, dnnlib, dnnlib.tflib as tflib
from dnnlib.tflib.ops.fused_bias_act import fused_bias_act
from dnnlib.tflib.ops.upfirdn_2d import *
"""
#: The ops of stored source that have no converter.
NOT_FOR_GRAPH_FILES = (
    # Replaced or taken out when the file is read.
    *("Case", "StatelessCase", "Print", "PrintV2", "StringFormat"),
    # Of `tf.gradients` through a loop, or through branches that are functions.
    *("StackV2", "StackPushV2", "StackPopV2", "TensorArrayGradV3", "ControlTrigger"),
    *("OptionalNone", "OptionalFromValue", "OptionalGetValue"),
    "IgammaGradA",  # which stored source refuses too
    # No output of a network needs a summary.
    *("ScalarSummary", "HistogramSummary", "ImageSummary", "AudioSummaryV2", "TensorSummaryV2"),
    "MergeSummary",
)

_FORKING_TORCHRUN = """
import multiprocessing, torch.distributed.run
multiprocessing.set_forkserver_preload(["torch._dynamo", "torchtfutil.cli.main"])
torch.distributed.run.main()
"""


def fixture_network(name, device="cpu"):
    return tfutil.load(FIXTURES / f"{name}.pkl", device=device)


def fixture_arrays(name):
    with np.load(FIXTURES / f"{name}.npz") as arrays:
        return dict(arrays)


def assert_close(got, expected, tolerance=OUTPUT_TOLERANCE, what="", floor=0, equal_nan=False):
    """One tensor: the largest difference, as a fraction of its own largest finite magnitude."""
    got, expected = _as_array(got), _as_array(expected)
    assert got.shape == expected.shape, what
    limit = tolerance * _size(expected) + floor
    np.testing.assert_allclose(got, expected, 0, limit, equal_nan=equal_nan, err_msg=what)


def assert_gradients_close(got, expected, tolerance=GRADIENT_TOLERANCE, what=""):
    """Each against its own size. `got` is a sequence, or a dict that names them.

    Where terms cancel, as for a bias ahead of a normalisation, only their rounding errors are
    left. So the floor is twice float32's precision at the size of the largest gradient.
    """
    named = got.items() if isinstance(got, dict) else enumerate(got)
    floor = 2 * np.finfo(np.float32).eps * max(_size(_as_array(each)) for each in expected)
    for (name, ours), theirs in zip(named, expected, strict=True):
        assert_close(ours, theirs, tolerance, f"{what} gradient {name}", floor)


def split_like(joined, tensors):
    """A recording that holds its tensors end to end, cut into the shapes of `tensors`."""
    ends = np.cumsum([each.numel() for each in tensors])
    assert joined.shape == (ends[-1],)
    parts = np.split(joined, ends[:-1])
    return [part.reshape(each.shape) for part, each in zip(parts, tensors, strict=True)]


def _as_array(x):
    return x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x)


def _size(x):
    magnitudes = np.abs(x.astype(complex))
    return magnitudes[np.isfinite(magnitudes)].max(initial=0)


def assert_matches(net, recorded):
    """`net` has the names, shapes, outputs, state and derivatives that TensorFlow recorded."""
    about = json.loads(str(recorded["about"]))
    assert list(net.vars) == about["vars"]
    assert list(net.trainables) == about["trainables"]
    assert net.input_shapes == about["input_shapes"]
    assert net.output_shapes == about["output_shapes"]
    inputs = [recorded[f"in{index}"] for index in range(net.num_inputs)]
    start = tfutil.run(net.vars)
    for number, call in enumerate(about["calls"]):
        kwargs = call.get("kwargs", {})
        values = {net.vars[k]: v for k, v in {**start, **call.get("set", {})}.items()}
        tfutil.set_vars(values)
        outputs = net.run(*inputs, return_as_list=True, **kwargs)
        assert f"{number}/out{len(outputs)}" not in recorded
        for index, got in enumerate(outputs):
            assert got.dtype == recorded[f"{number}/out{index}"].dtype
            assert_close(got, recorded[f"{number}/out{index}"], what=f"call {number}, out{index}")
        for name in net.vars.keys() - net.trainables.keys():
            assert_close(net.get_var(name), recorded[f"{number}/var/{name}"], what=name)
        if f"{number}/grad1" in recorded:
            tfutil.set_vars(values)
            twice, apart = f"{number}/grad2" in recorded, "loss_per_output" in about
            for key, got in _derivatives(net, inputs, kwargs, twice, apart).items():
                expected = split_like(recorded[f"{number}/{key}"], list(got.values()))
                assert_gradients_close(got, expected, what=f"call {number}, {key}:")
    tfutil.set_vars({net.vars[name]: value for name, value in start.items()})


def _derivatives(net, arrays, kwargs, twice, loss_per_output):
    """Those of scripts/tf1/recording.py. The stored fixtures have one loss for all outputs."""
    inputs = [torch.tensor(each, device=net.device, requires_grad=True) for each in arrays]
    leaves = {f"in{index}": x for index, x in enumerate(inputs)} | dict(net.trainables)

    def gradients(terms):
        loss, wanted = sum(terms) + 0 * inputs[0].sum(), list(leaves.values())
        return torch.autograd.grad(loss, wanted, create_graph=True, materialize_grads=True)

    outputs = enumerate(net.get_output_for(*inputs, return_as_list=True, **kwargs))
    losses = {f"out{i}": y.float().sin().sum() for i, y in outputs if y.is_floating_point()}
    found = {}
    for name, loss in losses.items() if loss_per_output else [("all", sum(losses.values()))]:
        names, first = [f"of {name} by {leaf}" for leaf in leaves], gradients([loss])
        found.setdefault("grad1", {}).update(zip(names, first, strict=True))
        if twice:
            second = gradients(g.square().sum() for g in first[: len(inputs)])
            found.setdefault("grad2", {}).update(zip(names, second, strict=True))
    return found


def assert_parity(source, func, shapes, **options):
    """The parity helper: run TF1 source in tensorflow-cpu, pickle it there, and compare ours."""
    from recording import record  # imports TensorFlow, which takes seconds

    pickled, recorded = record(source, func, shapes, **options)
    assert_matches(tfutil.load(io.BytesIO(pickled), device="cpu"), recorded)
    assert_graph_files_have(json.loads(str(recorded["about"]))["ops"])


def assert_graph_files_have(ops):
    """These are what TensorFlow builds for some stored source, and for its derivatives."""
    from torchtfutil.compat.graphs.op_support import is_supported

    lacking = [op for op in ops if not (is_supported(op) or op in NOT_FOR_GRAPH_FILES)]
    assert not lacking, f"stored source has {lacking}, so add converters for graph files"


def assert_op_parity(body, gradients=True, **shapes):
    """`body` is an expression, or statements with a return. Only `x` has a free batch size."""
    assert_parity(op_source(body, **shapes), "build", shapes.values(), gradients=gradients)


def op_source(body, header="", **shapes):
    static = {k: [None, *v[1:]] if k == "x" else list(v) for k, v in shapes.items()}
    lines = [f"{name}.set_shape({shape})" for name, shape in static.items()]
    lines.append(textwrap.dedent(body) if "return " in body else f"return {body}")
    function = f"def build({', '.join(shapes)}, **kwargs):\n"
    return (
        IMPORTS
        + textwrap.dedent(header)
        + "\n"
        + function
        + textwrap.indent("\n".join(lines), "    ")
    )


def legacy_pickle(source, variables=(), protocol=4, **entries):
    """A pickle of one network, as the Progressive GAN library would write it."""
    state = {
        "version": 2,
        "name": "N",
        "static_kwargs": {},
        "build_module_src": source,
        "build_func_name": "build",
        "variables": list(variables),
        **entries,
    }
    module = ModuleType("tfutil")
    module.Network = type("Network", (), {"__module__": "tfutil", "__getstate__": lambda _: state})
    with mock.patch.dict(sys.modules, tfutil=module):
        return io.BytesIO(pickle.dumps(module.Network(), protocol))


def load_source(body, header="", variables=(), **options):
    """A network of one input `x`, [None, 3], loaded from a pickle and so under the guard."""
    source = op_source(body, header, x=(1, 3))
    return tfutil.load(legacy_pickle(source, variables), device="cpu", **options)


def randn(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def assert_same_variables(a, b):
    assert list(a.vars) == list(b.vars)
    assert list(a.trainables) == list(b.trainables)
    for name in a.vars:
        assert a.vars[name].dtype == b.vars[name].dtype
        assert a.get_var(name).tobytes() == b.get_var(name).tobytes(), name


def launch(ranks, *args, forked=False):
    """Start `args` under real torchrun, with the ranks talking over loopback.

    `forked` ranks are spared the imports. They share a hash seed and run no exit handlers, so
    compare their results with those of other processes.
    """
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = ["-c", _FORKING_TORCHRUN] if forked else ["-m", "torch.distributed.run"]
    options += ["--start-method=forkserver", "--run-path"] if forked else []
    return start([sys.executable, *torchrun, f"--nproc-per-node={ranks}", *options, *args])


def start(command):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    folders = FIXTURES.parent, FIXTURES.parent / "networks", os.environ.get("PYTHONPATH")
    paths = os.pathsep.join(str(each) for each in folders if each)
    added = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "PYTHONPATH": paths}
    return subprocess.Popen(
        list(map(str, command)),
        env=os.environ | added | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, succeeds=True):
    """Its output. The time limit only turns a hang into a failure."""
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.terminate()
    assert (process.returncode == 0) == succeeds, output
    return output


def read_events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), size_guidance={"histograms": 0}).Reload()
