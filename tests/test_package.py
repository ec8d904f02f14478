"""What users install."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "scripts" / "version-check"


def test_the_wheel_holds_every_file_and_no_top_level_compat(tmp_path):
    for name in ("torchtfutil", "compat"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "NOTICE"):
        shutil.copy(ROOT / name, tmp_path)
    files = [path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/**/*.*")]
    build = "from setuptools import build_meta; build_meta.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info" not in name}
    assert packed == {f"torchtfutil/{name.removeprefix('torchtfutil/')}" for name in files}


def test_the_version_check_names_tests_that_exist():
    named = re.findall(r"^  (tests/[\w/.]+)(?:::(\w+))?$", SCRIPT.read_text(), re.M)
    assert len(named) == SCRIPT.read_text().count("tests/") > 0
    for path, name in named:
        assert f"def {name}(" in (ROOT / path).read_text() if name else (ROOT / path).exists(), path
