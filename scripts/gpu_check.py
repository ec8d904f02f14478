"""Check torchtfutil on a GPU in under ten minutes, and print a table for a bug report.

It uses this Python as it is, and needs no network. `gpu-check wheels` downloads, on a connected
machine, the packages that this one lacks. The status is 1 if a row fails.
"""

import argparse
import hashlib
import os
import re
import resource
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import gpu_packages
from gpu_packages import ROOT

STEPS = ROOT / "scripts" / "gpu_steps.py"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
FAILED, SKIPPED = "FAILED", "skipped"
SECONDS = 570


@dataclass
class Step:
    name: str
    arguments: list  # for Python
    seconds: float = 200
    good: str = "passed"  # the word for a row that has not failed
    skip: str = ""  # the reason
    rows: list = field(default_factory=list)  # (title, result, figures)
    log: str = ""


def checks(args):
    """These run side by side, the longest first."""
    good, size, width = ("passed", 1024, 512) if args.is_real else ("rehearsed", 32, 8)

    def own(name, *arguments, seconds=200):
        return Step(name, [STEPS, args.device, *arguments], seconds, good)

    if args.peer:
        yield own("peer", "peer", args.peer, args.files[0], seconds=300)
    train = own("train in float16", "training", 0.8 if args.is_real else 0.032)
    torchrun = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    train.arguments[:0] = ["-m", "torch.distributed.run", "--nproc-per-node=1", *torchrun.split()]
    yield train
    for path in sorted((ROOT / "tests" / "gpu").glob("test_*.py")):
        options = "-m pytest -v --tb=short --durations=5 -p no:cacheprovider --junitxml=tests.xml"
        gpu = f"--gpu={args.device if args.is_real else 'sim'}"
        yield Step(f"tests, {path.name}", [*options.split(), gpu, path], good=good)
    for family in ("pixel_normed", "instance_normed", "modulated"):
        yield own(f"accuracy, {family} {size}", "pictures", family, size, width)
    name = f"accuracy, modulated {size}, float16 blocks"
    yield own(name, "pictures", "modulated", size, width, "float16")
    yield own("accuracy, derivatives", "slopes", width)
    for path in args.files:
        yield own(f"accuracy, {path.name}", "pictures", path)


def benchmarks(args):
    """These have the machine to themselves. Compiling is slow, so it comes last."""
    good, size, width = ("measured", 1024, 512) if args.is_real else ("rehearsed", 8, 8)
    common = f"--only-peer --no-cold-starts --resolution {size} --width {width}"
    common += f" --repeats {20 if args.is_real else 1}"
    peer = ["--peer", args.peer] if args.peer else []
    sources = [(path.name, [path]) for path in args.files] or [
        (f"modulated {size}", ["--family", "modulated"]),
        (f"modulated {size}, float16 blocks", ["--float16"]),
    ]

    def each_source(name, seconds, options, more=(), skip=""):
        for title, source in sources:
            given = [*source, *f"{common} {options}".split(), *more, *shlex.split(args.benchmark)]
            command = [STEPS, args.device, "benchmark.py", *given]
            yield Step(f"{name}, {title}", command, seconds, good, skip)

    yield from each_source("speed", 90, "--batch 1 8 --freeze --call", peer)
    skip = "" if args.device == "cuda" else "needs CUDA"
    only_calls = "--no-run --call --no-discriminator"
    yield from each_source("CUDA graph", 60, f"--batch 1 8 --cuda-graph {only_calls}", skip=skip)
    for precision in ("float32", "float16"):
        side, steps = (256, 16) if args.is_real else (8, 1)
        options = f"--precision {precision} --resolution {side} --width {width} --steps {steps}"
        options += " --batch 8 --photos 32 --photo-width 512"
        command = [STEPS, args.device, "benchmark_training.py", *options.split()]
        yield Step(f"speed of train, modulated {side}, {precision}", command, 90, good)
    if peer:
        yield from each_source("speed of a step", 60, "--batch --train --repeats 3", peer)
    skip = "torch cannot compile for a simulated GPU" if args.device == "sim" else ""
    yield from each_source("compile", 180, f"--batch 1 --compile {only_calls}", skip=skip)


def family_of(pid):
    """It and its descendants. torchrun's workers leave their parent's process group."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(path.parent.name)] = int(path.read_text().rpartition(")")[2].split()[1])
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found


def stop(process):
    """SIGABRT has each Python write to the log where it was."""
    family = family_of(process.pid)
    for number, pause in [(signal.SIGABRT, 0.3), (signal.SIGKILL, 0)]:
        for pid in family:
            with suppress(OSError):
                os.kill(pid, number)
        time.sleep(pause)
    with suppress(subprocess.TimeoutExpired):  # a process can be stuck in the driver
        process.wait(2)


def anonymous(text):
    """Of a path, only the last name is kept."""
    text = re.sub(r"(?<![\w/])~?(/[^/\s'\"]+)+/", "", text.replace(str(Path.home()) + "/", "~/"))
    names = "|".join(map(re.escape, (socket.gethostname(), socket.gethostname().split(".")[0])))
    return re.sub(rf"\b({names})\b[\w.-]*", "HOST", text.replace(str(Path.home()), "~"))[:200]


def rows_of_tests(path, good):
    counts, rows = {"passed": 0, "skipped": 0, "failed": 0}, []
    for case in ElementTree.parse(path).iter("testcase"):
        fault = next((each for each in case if each.tag in ("failure", "error")), None)
        is_skipped = case.find("skipped") is not None
        counts["failed" if fault is not None else "skipped" if is_skipped else "passed"] += 1
        if fault is not None and len(rows) < 5:
            rows.append((anonymous(case.get("name")), FAILED, anonymous(fault.get("message", ""))))
    result = FAILED if rows else good if counts["passed"] else SKIPPED
    return [("", result, ", ".join(f"{n} {word}" for word, n in counts.items() if n)), *rows]


def run(step, work, environment, began, total):
    """`total` seconds from `began` are for all steps. If they are many, each step gets more."""
    start = time.monotonic()
    seconds = min(step.seconds * max(total / SECONDS, 1), began + total - start)
    if step.skip or began + total - start < 5:
        reason = step.skip or "no time was left to start it; raise --seconds, or use --only"
        step.rows = [("", SKIPPED if step.skip else FAILED, reason)]
        return
    folder, fault = Path(tempfile.mkdtemp(dir=work)), ""
    with open(folder / "out", "w") as out, open(folder / "err", "w") as err:
        command = [sys.executable, *map(str, step.arguments)]
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        fault = f"stopped at its limit of {seconds:.0f} s"
        stop(process)
    printed, errors = ((folder / name).read_text(errors="replace") for name in ("out", "err"))
    if (folder / "tests.xml").exists() and not fault:
        rows = rows_of_tests(folder / "tests.xml", step.good)
    else:
        found = [] if "pytest" in command else re.findall(r"^  (\w.*?): (.+)$", printed, re.M)
        rows = [
            (title, FAILED if text.endswith(FAILED) else step.good, text.removesuffix(FAILED))
            for title, text in found
        ]
    has_failed = any(result == FAILED for _, result, _ in rows)
    if not fault and (not rows or (process.returncode and not has_failed)):
        lines = re.findall(r"^(?:\[rank0\]: )?([\w.]*(?:Error|Exception): .*)", errors, re.M)
        cause = (lines or errors.strip().splitlines()[-1:] or ["it gave no figures"])[0]
        fault = f"status {process.returncode}: {anonymous(cause)}"
    step.rows = rows + [("", FAILED, fault)] * bool(fault)
    took = f"{step.name} ({time.monotonic() - start:.0f} s)"
    step.log = f"======== {took}\n{printed}{errors}\n"
    print(f"{took}{' FAILED' if fault or has_failed else ''}", file=sys.stderr, flush=True)


def commit():
    """A copy without .git is known by a checksum of its source."""
    with suppress(OSError, subprocess.SubprocessError):
        if (ROOT / ".git").exists():
            command = ["git", "describe", "--always", "--dirty"]
            return subprocess.check_output(command, cwd=ROOT, text=True, timeout=10).strip()
    paths = sorted(x for name in ("torchtfutil", "compat") for x in (ROOT / name).rglob("*.py"))
    checksum = hashlib.sha256(b"".join(each.read_bytes() for each in paths)).hexdigest()
    return f"unknown; the source's checksum is {checksum[:10]}"


def failures(steps):
    return sum(result == FAILED for step in steps for _, result, _ in step.rows)


def table(steps):
    lines = ["| Step | Result | Figures |", "|---|---|---|"]
    for step in steps:
        for title, result, text in step.rows:
            cells = ": ".join(filter(None, (step.name, title))), result, text
            lines.append(f"| {' | '.join(' '.join(x.replace('|', '/').split()) for x in cells)} |")
    return "\n".join(lines) + "\n"


def environment_for(work):
    """With every cache in `work`, so that this Python's own folders stay as they are."""
    paths = [work / "site", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    caches = "PYTHONPYCACHEPREFIX", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        **{name: str(work / name.lower()) for name in caches},
        **os.environ,
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback),
        **dict.fromkeys(["PYTHONUNBUFFERED", "PYTHONFAULTHANDLER"], "1"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
        "TMPDIR": str(work),
    }


def options(arguments):
    def existing(text):
        if not Path(text).exists():
            raise argparse.ArgumentTypeError(f"{text} does not exist")
        return Path(text).absolute()

    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=existing, help="(G, D, Gs) to time in place of its own networks")
    add("--peer", type=existing, help="a port to time beside the files, as in benchmark.py")
    add(
        "--device",
        choices=["cuda", "mps", "cpu", "sim"],
        default="cuda",
        help="cpu and sim rehearse",
    )
    add("--out", type=Path, help="a folder for table.md and log.txt")
    add("--only", type=re.compile, default="", help="a pattern for the names of the steps to run")
    add("--seconds", type=float, default=SECONDS, help="the limit for all steps together")
    add("--benchmark", default="", help="more options for benchmark.py: --benchmark=--tf32")
    add("--wheels", type=Path, default=gpu_packages.WHEELS, help="the folder of missing packages")
    args = parser.parse_args(arguments)
    if args.peer and not args.files:
        parser.error("--peer needs a file that it can load")
    args.is_real = args.device in ("cuda", "mps")
    return args


def check(args, work):
    start, environment = time.monotonic(), environment_for(work)
    names = [step.name for group in (checks, benchmarks) for step in group(args)]
    if not any(map(args.only.search, names)):
        sys.exit(f"--only matches none of these steps: {'; '.join(names)}")
    given = {"--device": args.device, "--only": args.only.pattern, "--benchmark": args.benchmark}
    given = " ".join(f"{name} {value}" for name, value in given.items() if value)
    head = Step("", [], rows=[("commit", "", commit()), ("options", "", given)])
    steps = [head, Step("machine", [STEPS, args.device, "machine"], good="")]

    def record():
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
            (args.out / "table.md").write_text(table(steps))
            (args.out / "log.txt").write_text("".join(each.log for each in steps))

    def run_all(group, workers):
        chosen = [step for step in group if args.only.search(step.name)]
        steps.extend(chosen)
        shared = {"OMP_NUM_THREADS": str(CORES // workers)} | environment
        with ThreadPoolExecutor(workers) as pool:
            for _ in pool.map(lambda x: run(x, work, shared, start, args.seconds), chosen):
                record()

    record()
    if missing := gpu_packages.fill(work / "site", args.wheels):
        advice = f"run `{gpu_packages.command_for(missing)}` on a connected machine"
        head.rows.append(("missing or too old", FAILED, f"{advice}, and bring the folder here"))
    run(steps[1], work, environment, start, args.seconds)
    if failures(steps[1:]):
        steps.append(Step("all other steps", [], rows=[("", SKIPPED, "they would fail alike")]))
    else:
        run_all(checks(args), workers=min(max(CORES // 2, 1), 8))
        if failures(step for step in steps if step.name == "peer"):
            args.peer = None  # our own figures are still worth having
        run_all(benchmarks(args), workers=1)
    count, good = failures(steps), "passed" if args.is_real else "rehearsed"
    summary = f"failed rows: {count}; {time.monotonic() - start:.0f} s"
    summary += "" if args.is_real else "; no GPU was used, and the figures say nothing of one"
    steps.append(Step("all", [], rows=[("", FAILED if count else good, summary)]))
    record()
    print(table(steps), end="")
    return int(count > 0)


def main(arguments):
    if arguments[:1] == ["wheels"]:
        return gpu_packages.download(arguments[1:])
    args = options(arguments)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        return check(args, Path(work))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # see `stop`
    sys.exit(main(sys.argv[1:]))
