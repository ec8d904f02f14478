"""Time graphs on one image here and in tensorflow-cpu, in turns within one run.

    python scripts/benchmark_graphs.py GRAPH [--input TENSOR] [--output TENSOR ...] [--size 512]

TensorFlow opens the file with its own loaders and runs with its defaults, oneDNN included. Both
sides get the same number of threads, and take an array and give arrays.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import torch

import torchtfutil as tfutil

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def tensorflow_runner(args, net):
    import tensorflow.compat.v1 as tf

    config = tf.ConfigProto(intra_op_parallelism_threads=args.threads, allow_soft_placement=True)
    config.inter_op_parallelism_threads = args.threads
    session = tf.Session(graph=tf.Graph(), config=config)
    feed, fetches = net.input_names[0], net.output_names
    with session.graph.as_default():
        if args.graph.is_dir():
            signatures = tf.saved_model.load(session, ["serve"], str(args.graph)).signature_def
            signature = signatures["serving_default"]
            feed = signature.inputs[feed].name if feed in signature.inputs else feed
            fetches = [signature.outputs[k].name if k in signature.outputs else k for k in fetches]
        elif args.graph.suffix == ".meta":
            saver = tf.train.import_meta_graph(str(args.graph), clear_devices=True)
            saver.restore(session, str(args.graph.with_suffix("")))
        else:
            tf.import_graph_def(tf.GraphDef.FromString(args.graph.read_bytes()), name="")
    feed, *fetches = (name if ":" in name else f"{name}:0" for name in (feed, *fetches))
    return lambda x: session.run(fetches, {feed: x})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path, help="a SavedModel's folder, a .meta or a .pb file")
    parser.add_argument("--input")
    parser.add_argument("--output", nargs="+")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    net = tfutil.load_graph(args.graph, inputs=args.input, outputs=args.output, device="cpu")
    shape = [1, args.size, args.size, net.input_shape[3]]
    x = np.random.RandomState(0).uniform(size=shape).astype(np.float32)
    rivals = {
        "ours": lambda x: net.run(x, return_as_list=True),
        "tensorflow-cpu": tensorflow_runner(args, net),
    }
    pairs = zip(*(function(x) for function in rivals.values()), strict=True)
    difference = max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)
    print(f"{net.name} on {shape}, {args.threads} threads; the outputs differ by {difference:.1e}")
    times = {name: [] for name in rivals}
    for _ in range(args.repeats):
        for name, function in rivals.items():
            start = np.array([time.perf_counter(), time.process_time()])
            function(x)
            times[name].append([time.perf_counter(), time.process_time()] - start)
    best = (np.min(each, axis=0) for each in times.values())
    for title, ours, theirs in zip(("elapsed", "processor"), *best, strict=True):
        print(f"  {title} time: {ours:.3f} s; tensorflow-cpu {theirs:.3f} s ({theirs / ours:.2f}x)")


if __name__ == "__main__":
    main()
