"""The packages that gpu-check needs, for a machine that may be offline and must stay as it is."""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".wheels"
FOR_TESTS = ("hypothesis", "pytest")


def name_of(text):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", text)[0]).lower()


def requirements():
    """By name: the package's dependencies, and those of the tests in tests/gpu."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    tools = [x for x in project["optional-dependencies"]["dev"] if name_of(x) in FOR_TESTS]
    return {name_of(each): each for each in project["dependencies"] + tools}


def is_met(requirement, folders):
    """Whether the first of the folders that has the package has it in its lowest version or up."""

    def numbers(version):
        return [int(each) for each in re.match(r"[\d.]*\d", version)[0].split(".")]

    found = next(metadata.distributions(name=name_of(requirement), path=folders), None)
    floor = re.search(r">=\s*([\d.]+)", requirement)
    return found is not None and (not floor or numbers(found.version) >= numbers(floor[1]))


def fill(site, wheels):
    """Puts torchtfutil in `site`, with the wheels that this Python lacks. Names what is missing."""
    for source, target in [("torchtfutil", "torchtfutil"), ("compat", "torchtfutil/compat")]:
        shutil.copytree(ROOT / source, site / target, ignore=shutil.ignore_patterns("__pycache__"))
    needed = requirements()
    for wheel in sorted(wheels.glob("*.whl")):
        name = name_of(wheel.name.partition("-")[0])
        if not is_met(needed.get(name, name), sys.path):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
    return [name for name, each in needed.items() if not is_met(each, [str(site), *sys.path])]


def command_for(missing):
    """What to run on a connected machine, to get wheels for this one."""
    library, version = platform.libc_ver()
    target = f"manylinux_{version}_{platform.machine()}"
    if library != "glibc":
        target = f"macosx_{platform.mac_ver()[0].partition('.')[0]}_0_{platform.machine()}"
    python = "{}.{}".format(*sys.version_info)
    options = f"--python-version {python} --platform {target.replace('.', '_')}"
    return f"scripts/gpu-check wheels {options} {' '.join(missing)}"


def platforms(tag):
    """pip takes a manylinux tag literally, though a machine also runs wheels for an older glibc."""
    if not (match := re.fullmatch(r"manylinux_2_(\d+)_(\w+)", tag)):
        return [tag]
    older = [f"manylinux_2_{minor}_{match[2]}" for minor in range(int(match[1]), 4, -1)]
    return [*older, f"manylinux2014_{match[2]}"]


def download(arguments):
    needed = requirements()
    parser = argparse.ArgumentParser(
        "gpu-check wheels", description="Download packages, with what they need, for gpu-check."
    )
    parser.add_argument("names", nargs="*", help="default: all but torch and numpy")
    parser.add_argument("--python-version", help="of the machine with the GPU, such as 3.12")
    parser.add_argument("--platform", help="likewise, such as manylinux_2_28_x86_64")
    parser.add_argument("--wheels", type=Path, default=WHEELS, help="the folder to fill")
    args = parser.parse_args(arguments)
    names = args.names or [name for name in needed if name not in ("torch", "numpy")]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={args.python_version}"] if args.python_version else []
    command += [f"--platform={each}" for each in platforms(args.platform)] if args.platform else []
    command += [needed.get(name_of(each), each) for each in names]
    with tempfile.TemporaryDirectory() as folder:
        if status := subprocess.run([*command, "--dest", folder], check=False).returncode:
            return status
        args.wheels.mkdir(parents=True, exist_ok=True)
        for wheel in Path(folder).glob("*.whl"):
            package = wheel.name.partition("-")[0]
            if name_of(package) != "numpy" or "numpy" in names:  # it is large, and seldom missing
                for earlier in args.wheels.glob(f"{package}-*.whl"):
                    earlier.unlink()
                shutil.move(wheel, args.wheels)
    sizes = [each.stat().st_size for each in args.wheels.glob("*.whl")]
    print(f"{args.wheels} holds {len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB in all.")
    return 0
