"""How time and memory grow with the size of a graph. Linux and macOS only.

    python scripts/benchmark_graph_sizes.py [CASE ...] [--sizes 2000 20000] [--named]

Each case and size runs in a fresh process, and the two sizes run at once, on two cores. Times are
the processor's, and the mean of `--repeats`. Memory is the growth of the process's peak. IN USE is
the total of the load, two runs and a gradient. It fails if that total, or the one of all stages,
grows over 1.2 times as fast as the size.
"""

import argparse
import contextlib
import gc
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from tensorboard.compat.proto.attr_value_pb2 import AttrValue
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef
from tensorboard.compat.proto.variable_pb2 import VariableDef

import torchtfutil as tfutil
from torchtfutil.compat.codegen import module_text, standalone
from torchtfutil.compat.formats.checkpoints.messages import DTYPES
from torchtfutil.compat.graphs.node_tensors import write_tensor
from torchtfutil.compat.graphs.nodes import BOOL, FLOAT, INT32, STRING, shape_attr, type_attr

ALLOWANCE = 1.2
X = np.full([2, 3], 0.5, np.float32)
WEIGHTS = np.eye(3, dtype=np.float32)


class Sketch:
    """A graph with the input `x`, and the values of its variables."""

    def __init__(self):
        self.meta, self.values = MetaGraphDef(), {}
        self.meta.graph_def.versions.producer = 134
        self.add("x", "Placeholder", dtype=type_attr(FLOAT), shape=shape_attr((None, 3)))

    def add(self, name, op, *inputs, **attrs):
        typed = attrs if "dtype" in attrs else {"T": type_attr(FLOAT), **attrs}
        self.meta.graph_def.node.add(name=name, op=op, input=inputs, attr=typed)
        return name

    def constant(self, name, value, code=FLOAT):
        held = AttrValue()
        write_tensor(held.tensor, np.asarray(value, DTYPES[code]), code)
        return self.add(name, "Const", dtype=type_attr(code), value=held)

    def variable(self, name, value, *collections):
        self.values[name] = value
        self.add(name, "VariableV2", dtype=type_attr(FLOAT), shape=shape_attr(value.shape))
        self.add(f"{name}/Assign", "Assign", name, self.constant(f"{name}/start", value))
        record = VariableDef(variable_name=f"{name}:0", initializer_name=f"{name}/Assign")
        for key in ("variables", *collections):
            self.meta.collection_def[key].bytes_list.value.append(record.SerializeToString())
        return self.add(f"{name}/read", "Identity", name)

    def write(self, folder, end):
        """The end becomes the output `y`."""
        self.add("y", "Identity", end)
        if self.values:
            tfutil.save_checkpoint_vars(self.values, folder / "graph")
        path = folder / ("graph.meta" if self.values else "graph.pb")
        path.write_bytes((self.meta if self.values else self.meta.graph_def).SerializeToString())
        return path


# Each case adds about `size` nodes to the sketch, and gives the last.


def chain(sketch, size):
    y = "x"
    for i in range(size):
        y = sketch.add(f"step_{i}", ("Tanh", "Neg")[i % 2], y)
    return y


def fan(sketch, size):
    ends = []
    for i in range(size // 3):
        arm = sketch.add(f"arm_{i}/Sub", "Sub", "x", sketch.constant(f"arm_{i}/offset", i))
        ends.append(sketch.add(f"arm_{i}/end", "Identity", arm))
    return sketch.add("all", "ConcatV2", *ends, sketch.constant("axis", 1, INT32))


def gains(sketch, size):
    """Steps on a picture, which the passes gather."""
    y = sketch.add("pixel", "Reshape", "x", sketch.constant("shape", [-1, 3, 1, 1], INT32))
    y = sketch.add("picture", "Tile", y, sketch.constant("repeats", [1, 1, 32, 32], INT32))
    gain = sketch.constant("gain", 1.00001)
    for i in range(size):
        y = sketch.add(f"gain_{i}", "Mul", y, gain)
    return y


def running_sum(sketch, size):
    """Each step uses a value that comes from all the earlier variables."""
    y, total = "x", sketch.variable("first", X[0])
    for i in range(size // 6):
        total = sketch.add(f"sum_{i}", "Add", total, sketch.variable(f"term_{i}", X[0] / size))
        y = sketch.add(f"step_{i}", "Add", y, total)
    return y


def frozen_weights(sketch, size):
    y = "x"
    for i in range(size // 4):
        w = sketch.add(f"dense_{i}/w/read", "Identity", sketch.constant(f"dense_{i}/w", WEIGHTS))
        y = sketch.add(f"dense_{i}/MatMul", "MatMul", y, sketch.add(f"dense_{i}/Neg", "Neg", w))
    return y


def variables(sketch, size):
    """Each layer has weights and a moving average, with initializers, an update and a Saver."""
    y = "x"
    for i in range(size // 12):
        w = sketch.variable(f"layer_{i}/w", WEIGHTS, "trainable_variables")
        mean = sketch.variable(f"layer_{i}/mean", WEIGHTS[0])
        y = sketch.add(f"layer_{i}/Sub", "Sub", sketch.add(f"layer_{i}/dot", "MatMul", y, w), mean)
        step = sketch.add(f"layer_{i}/step", "Tanh", mean)
        update = sketch.add(f"layer_{i}/update", "AssignSub", f"layer_{i}/mean", step)
        sketch.meta.collection_def["update_ops"].node_list.value.append(update)
    keys = [name.encode() for name in sketch.values]
    texts = {"file": b"model", "keys": keys, "slices": [b""] * len(keys)}
    given = [sketch.constant(f"save/{name}", each, STRING) for name, each in texts.items()]
    sketch.add("save/read", "RestoreV2", *given, dtypes=AttrValue(list={"type": [1] * len(keys)}))
    for i, name in enumerate(sketch.values):
        sketch.add(f"save/Assign_{i}", "Assign", name, f"save/read:{i}")
    return y


def conditions(sketch, size):
    """Each asks about the data, so that both of its branches are kept."""
    y, zero = "x", sketch.constant("zero", 0)
    sketch.constant("axes", [0, 1], INT32)
    for i in range(size // 6):
        test = sketch.add(f"if_{i}/test", "Less", sketch.add(f"if_{i}/sum", "Sum", y, "axes"), zero)
        switch = sketch.add(f"if_{i}/Switch", "Switch", y, test)
        sides = [sketch.add(f"if_{i}/Neg", "Neg", switch)]
        sides.append(sketch.add(f"if_{i}/Tanh", "Tanh", f"{switch}:1"))
        y = sketch.add(f"if_{i}/Merge", "Merge", *sides, N=AttrValue(i=2))
    return y


def training_flag(sketch, size):
    """Conditions as batch norms and dropout have them, which all ask about one keyword."""
    y = "x"
    flag = sketch.add("is_training", "Placeholder", dtype=type_attr(BOOL), shape=shape_attr(()))
    for i in range(size // 4):
        switch = sketch.add(f"if_{i}/Switch", "Switch", y, flag)
        sides = [sketch.add(f"if_{i}/Neg", "Neg", switch)]
        sides.append(sketch.add(f"if_{i}/Tanh", "Tanh", f"{switch}:1"))
        y = sketch.add(f"if_{i}/Merge", "Merge", *sides, N=AttrValue(i=2))
    return y


def wide_condition(sketch, size):
    """One condition with many results, which share their work."""
    total = sketch.add("total", "Sum", "x", sketch.constant("axes", [0, 1], INT32))
    switch = sketch.add("Switch", "Switch", "x", sketch.add("test", "Less", total, total))
    step, y = f"{switch}:1", "x"
    for i in range(size // 3):
        step = sketch.add(f"step_{i}", "Tanh", step)
        y = sketch.add(f"sum_{i}", "Add", y, sketch.add(f"Merge_{i}", "Merge", switch, step))
    return y


def calls(sketch, size):
    """The size is that after the calls have been replaced."""
    function, typed = sketch.meta.graph_def.library.function.add(), {"T": type_attr(FLOAT)}
    function.signature.name, function.ret["b"] = "layer", "Neg:y:0"
    function.signature.input_arg.add(name="a", type=FLOAT)
    function.signature.output_arg.add(name="b", type=FLOAT)
    function.node_def.add(name="Tanh", op="Tanh", input=["a"], attr=typed)
    function.node_def.add(name="Neg", op="Neg", input=["Tanh:y:0"], attr=typed)
    y = "x"
    for i in range(size // 3):
        y = sketch.add(
            f"PartitionedCall_{i}", "PartitionedCall", y, f=AttrValue(func={"name": "layer"})
        )
    return y


def turns(sketch, size):
    """Here the size is the number of turns of a recurrence, each of which writes to an array."""
    count, whole = sketch.constant("count", size, INT32), {"T": type_attr(INT32)}
    sketch.add("array", "TensorArrayV3", count, dtype=type_attr(FLOAT))
    frame = {"frame_name": AttrValue(s=b"loop")}
    for name in ("count", "array", "x", sketch.constant("one", 1, INT32)):
        sketch.add(f"loop/{name}", "Enter", name, is_constant=AttrValue(b=True), **frame)
    starts = {"i": sketch.constant("zero", 0, INT32), "state": "x", "flow": "array:1"}
    for name, start in starts.items():
        enter = sketch.add(f"{name}/Enter", "Enter", start, **frame)
        merge = sketch.add(f"{name}/Merge", "Merge", enter, f"{name}/next", N=AttrValue(i=2))
        sketch.add(f"{name}/Exit", "Exit", sketch.add(name, "Switch", merge, "goes_on"))
    sketch.add("goes_on", "LoopCond", sketch.add("test", "Less", "i/Merge", "loop/count", **whole))
    state = sketch.add("Tanh", "Tanh", sketch.add("sum", "Add", "state:1", "loop/x"))
    flow = sketch.add("write", "TensorArrayWriteV3", "loop/array", "i:1", state, "flow:1")
    ends = sketch.add("increment", "Add", "i:1", "loop/one", **whole), state, flow
    for name, end in zip(starts, ends, strict=True):
        sketch.add(f"{name}/next", "NextIteration", end)
    places = sketch.add("places", "Range", "zero", count, "one", **whole)
    return sketch.add("all", "TensorArrayGatherV3", "array", places, "flow/Exit")


CASES = {
    "chain": chain,
    "fan": fan,
    "gains": gains,
    "running_sum": running_sum,
    "frozen_weights": frozen_weights,
    "variables": variables,
    "conditions": conditions,
    "training_flag": training_flag,
    "wide_condition": wide_condition,
    "calls": calls,
    "turns": turns,
}


def write(case, size, folder):
    sketch = Sketch()
    return sketch.write(Path(tempfile.mkdtemp(dir=folder)), CASES[case](sketch, size))


def stages(path, named):
    """Does each stage, and then yields its name."""
    net = tfutil.load_graph(path, device="cpu", **{"inputs": "x", "outputs": "y"} if named else {})
    yield "load"
    net.run(X)
    yield "first run"
    net.run(X)
    yield "later run"
    net.get_output_for(torch.tensor(X, requires_grad=True)).sum().backward()
    yield "gradient"
    with contextlib.redirect_stdout(io.StringIO()):
        net.print_layers()
    yield "print_layers"
    module_text.write(standalone.make(net.module, {}, {}, folds_weights=False), {})
    yield "export's text"


def peak_mib():
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def measure(path, tiny, named):
    list(stages(tiny, named))  # imports, and whatever else is done once
    gc.freeze()  # or one search of torch's own objects for garbage would outweigh a small graph
    gc.collect()
    found, start, peak = {}, time.process_time(), peak_mib()
    for stage in stages(path, named):
        found[f"{stage}, s"] = time.process_time() - start - sum(found.values())
        if stage == "gradient":
            totals = {"IN USE, s": time.process_time() - start, "IN USE, MiB": peak_mib() - peak}
    return found | totals | {"ALL, s": time.process_time() - start, "ALL, MiB": peak_mib() - peak}


def fresh_process():
    return multiprocessing.get_context("fork").Pool(1)


def in_fresh_process(function, *args):
    with fresh_process() as pool:
        return pool.apply(function, args)


def side_by_side(repeats, small, large, *args):
    """The small graph is measured again and again meanwhile, so that both meet the same noise."""
    small_runs, large_runs = [], []
    for _ in range(repeats):
        with fresh_process() as pool:
            pending = pool.apply_async(measure, (large, *args))
            while not (small_runs and pending.ready()):
                small_runs.append(in_fresh_process(measure, small, *args))
            large_runs.append(pending.get())
    return small_runs, large_runs


def report(case, sizes, results):
    """Prints the figures and their ratios. Returns how many totals have grown too fast."""
    failures = 0
    print(f"{case:20}" + "".join(f"{size:10,}" for size in sizes) + "     ratio")
    for title in results[0][0]:
        small, large = (np.mean([each[title] for each in runs]) for runs in results)
        ratio = large / max(small, 1 if "MiB" in title else 1e-9)  # a peak is known no more finely
        fails = title[0].isupper() and ratio > ALLOWANCE * sizes[1] / sizes[0]
        print(f"  {title:18}{small:10.3f}{large:10.3f}{ratio:10.1f}{'  TOO HIGH' * int(fails)}")
        failures += fails
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--sizes", type=int, nargs=2, default=[2000, 20_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--named", action="store_true", help="name the input and the output")
    args, failures = parser.parse_args(), 0
    tfutil.limits.source_seconds = 600  # so that a slow machine gives figures too
    tfutil.limits.graph_operations = 10**7  # for a loop that an export unrolls
    for case in args.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            tiny, *paths = (in_fresh_process(write, case, n, folder) for n in (50, *args.sizes))
            results = side_by_side(args.repeats, *paths, tiny, args.named)
        failures += report(case, args.sizes, results)
    sys.exit(int(failures > 0))


if __name__ == "__main__":
    main()
