# Sourced by demo and test: enters the repository's root and its virtual environment, .venv,
# which is made and filled if need be. $1 names the extras to install, such as "[dev]".
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python3}
if [ ! -x .venv/bin/pip ]; then
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "Python 3.11 or newer is needed. Set PYTHON to one, as in PYTHON=python3.12 $0" >&2
    exit 1
  }
  "$python" -m venv .venv
fi
export PATH="$PWD/.venv/bin:$PATH"
stamp=".venv/installed$1"
if ! cat pyproject.toml constraints.txt | cmp -s - "$stamp"; then
  echo "Installing into .venv; the first time takes a few minutes." >&2
  # Compiling every installed module takes most of the time, and few of them are imported.
  pip install --quiet --no-compile --constraint constraints.txt --editable ".$1"
  cat pyproject.toml constraints.txt >"$stamp"
fi
