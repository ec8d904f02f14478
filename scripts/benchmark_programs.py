"""A TensorFlow 1 training program, timed here and in real TensorFlow, one after the other.

    python scripts/benchmark_programs.py [--tensorflow PYTHON] [--steps 32] [SCRIPT [ARGS]]

A step is the time from one `Session.run` of the program's most frequent operations to the next.
Without a script it times the smallest run that there is. PYTHON must have TensorFlow 1.15.
"""

import argparse
import collections
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time

WARM_UP = 2  # steps


def resident_megabytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def trivial_program(tf):
    x = tf.placeholder(tf.float32, [None])
    y, session = tf.group(x * 2 + 1), tf.Session()
    while True:
        session.run(y, {x: [1.0, 2.0]})


def watch(plan):
    """Runs in the program's own process, under either Python."""
    import tensorflow as tf

    run, starts, memory = tf.Session.run, collections.defaultdict(list), []

    def watched(session, fetches, *args, **kwargs):
        listed = fetches if isinstance(fetches, (list, tuple)) else [fetches]
        key = tuple(x for x in listed if isinstance(x, tf.Operation))
        times = starts[key] if key else []
        times.append(time.time())
        if len(times) > len(memory) * 50 + WARM_UP:
            memory.append(resident_megabytes())
        if len(times) > WARM_UP + plan["steps"]:
            step = (times[-1] - times[WARM_UP]) / plan["steps"]
            found = {"first": times[1] - plan["start"], "step": step, "memory": memory}
            with open(plan["result"], "w") as file:
                json.dump(found, file)
            os._exit(0)
        return run(session, fetches, *args, **kwargs)

    tf.Session.run = watched
    if not plan["command"]:
        trivial_program(tf)
    sys.argv = plan["command"]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    runpy.run_path(sys.argv[0], run_name="__main__")


def measure(launcher, args):
    with tempfile.TemporaryDirectory() as folder:
        result = os.path.join(folder, "result.json")
        plan = {
            "command": args.command,
            "steps": args.steps,
            "result": result,
            "start": time.time(),
        }
        command = [*launcher, __file__, "--watch", json.dumps(plan)]
        done = subprocess.run(command, capture_output=True, text=True)
        if not os.path.exists(result):
            sys.exit(f"The program ended before {args.steps} steps:\n{done.stdout}{done.stderr}")
        with open(result) as file:
            return json.load(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensorflow", metavar="PYTHON")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--watch", type=json.loads, help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.watch:
        watch(args.watch)
        return
    ours = measure([sys.executable, "-m", "torchtfutil", "run"], args)
    theirs = args.tensorflow and measure([args.tensorflow], args)
    for key, title in (("first", "until the first step has ended"), ("step", "a step")):
        other = (
            f"; TensorFlow {theirs[key]:.3g} s ({theirs[key] / ours[key]:.2f}x)" if theirs else ""
        )
        print(f"{title}: {ours[key]:.3g} s{other}")
    samples = ours["memory"][:: max(len(ours["memory"]) // 8, 1)]
    print("resident MB, at even intervals:", *map(round, samples))


if __name__ == "__main__":
    main()
