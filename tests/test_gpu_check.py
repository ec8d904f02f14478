"""gpu-check's own logic, with steps that import nothing."""

import importlib
import socket
import time
import zipfile
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"
HANGS = """
import subprocess, time
child = subprocess.Popen(["sleep", "99"], start_new_session=True)
print("  child:", child.pid)
time.sleep(99)
"""


@pytest.fixture
def packages(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module("gpu_packages")


@pytest.fixture
def check(packages, monkeypatch, tmp_path, capsys):
    """Runs steps that are given as source, and gives the status and the table's rows."""
    module = importlib.import_module("gpu_check")
    (tmp_path / "machine.py").write_text("print('  GPU: none')")
    monkeypatch.setattr(module, "STEPS", tmp_path / "machine.py")
    monkeypatch.setattr(module, "benchmarks", lambda _: [module.Step("late", [], skip="why")])
    monkeypatch.setattr(packages, "fill", lambda *_: [])

    def call(*options, limit=60, **sources):
        steps = [module.Step(name, ["-c", source], limit) for name, source in sources.items()]
        monkeypatch.setattr(module, "checks", lambda _: steps)
        status = module.main(["--out", str(tmp_path / "out"), *options])
        table = capsys.readouterr().out
        assert table == (tmp_path / "out/table.md").read_text()
        cells = [[x.strip() for x in line.split("|")[1:-1]] for line in table.splitlines()]
        return status, {title: rest for title, *rest in cells}

    return call


def test_good_and_skipped_rows(check):
    status, rows = check(good="print('noise\\n  error: 1e-6')")
    assert (status, rows["all"][0]) == (0, "passed")
    assert (rows["good: error"], rows["late"]) == (["passed", "1e-6"], ["skipped", "why"])
    assert check("--device", "cpu", good="print('  a: b')")[1]["all"][0] == "rehearsed"


@pytest.mark.parametrize(
    "source", ["print('  error: 1 FAILED')", "print('  a: b'); exit(3)", "pass", "1 / 0"]
)
def test_a_bad_step_fails_the_check_and_the_next_still_runs(check, source):
    status, rows = check(bad=source, good="print('  a: b')")
    assert (status, rows["all"][0], rows["good: a"][0]) == (1, "FAILED", "passed")


def test_a_step_without_time_is_no_pass(check):
    status, rows = check("--seconds", "0", good="print('  a: b')")
    assert status == 1
    assert "good: a" not in rows


def test_the_table_names_no_home_and_no_host(check, tmp_path):
    message = f"{Path.home()}/a/b.py on {socket.gethostname()}"
    assert (
        check(bad=f"raise OSError({message!r})")[1]["bad"][1] == "status 1: OSError: b.py on HOST"
    )
    assert message in (tmp_path / "out/log.txt").read_text()


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")
def test_a_hanging_step_is_stopped_with_its_children(check, tmp_path):
    status, rows = check(limit=2, hangs=HANGS)
    assert (status, rows["hangs"]) == (1, ["FAILED", "stopped at its limit of 2 s"])
    assert "line 5 in <module>" in (tmp_path / "out/log.txt").read_text()
    state = Path("/proc", rows["hangs: child"][1], "stat")
    time.sleep(0.1)
    assert not state.exists() or ") Z " in state.read_text()


@pytest.mark.parametrize(
    ("cases", "expected"),
    [
        (["", "<skipped/>"], ["passed", "1 passed, 1 skipped"]),
        (["<skipped/>"], ["skipped", "1 skipped"]),
        (["", "<failure/>", "<error/>"], ["FAILED", "1 passed, 2 failed"]),
    ],
)
def test_tests_are_counted(check, cases, expected):
    report = "".join(f'<testcase name="t">{each}</testcase>' for each in cases)
    source = f"with open('tests.xml', 'w') as file: file.write('<all>{report}</all>')"
    assert check(tests=source)[1]["tests"] == expected


def test_only_wheels_that_python_lacks_are_used(packages, monkeypatch, tmp_path):
    needed = ["numpy>=2.0", "pytest>=998", "not_here>=1.10", "too-old>=1.10", "no-wheel"]
    monkeypatch.setattr(packages, "requirements", lambda: {packages.name_of(x): x for x in needed})
    for name, version in [("numpy", 999), ("pytest", 999), ("not_here", "1.10"), ("too_old", 1.9)]:
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-{version}.dist-info/METADATA", f"Version: {version}\n")
    assert packages.fill(tmp_path / "site", tmp_path) == ["too-old", "no-wheel"]
    brought = {each.name.partition("-")[0] for each in (tmp_path / "site").iterdir()}
    assert brought == {"torchtfutil", "pytest", "not_here", "too_old"}
    assert (tmp_path / "site/torchtfutil/compat/guard/known_names.txt").exists()
