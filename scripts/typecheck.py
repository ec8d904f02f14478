"""Run mypy on a copy of the source in its installed layout, with compat/ inside torchtfutil/."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "torchtfutil")
        shutil.copytree(ROOT / "torchtfutil", package)
        shutil.copytree(ROOT / "compat", package / "compat")
        options = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"]
        command = [sys.executable, "-m", "mypy", *options, "torchtfutil"]
        return subprocess.run(command, cwd=folder, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
