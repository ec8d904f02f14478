"""What users install, and the direction of imports inside it."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENTRY_POINTS = (
    "checkpoints",
    "cli",
    "exporting",
    "gan",
    "storage",
    "resolver",
    "__init__",
    "__main__",
)
ENTRY_POINTS += ("backend", "video")  # which also offer their originals' checkpoint functions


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


def test_imports_go_from_entry_points_to_compat_to_the_core():
    def level(first_part):
        return 2 if first_part in ENTRY_POINTS else 1 if first_part == "compat" else 0

    for path in [*ROOT.glob("torchtfutil/**/*.py"), *ROOT.glob("compat/**/*.py")]:
        parts = path.relative_to(ROOT).with_suffix("").parts
        own = level(parts[0] if parts[0] == "compat" else parts[1])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torchtfutil"):
                for alias in node.names:
                    assert level(f"{node.module}.{alias.name}".split(".")[1]) <= own, path
