"""The floors of docs/architecture.md, and the names of files."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# From the top. A folder imports from itself, and from the rows below its own.
ROWS = [
    "__main__",
    "cli",
    "__init__",
    "compat.__init__",
    "compat.scripts",
    "gan exporting backend video",
    "checkpoints",
    "storage",
    "compat.oracle compat.codegen",
    "compat.source compat.graphs",
    "compat.guard",
    "compat.runtime",
    "compat.passes",
    "compat.ops",
    "compat.trace",
    "compat.formats compat.kernels",
    "compat.ir",
    "training towers",
    "network",
    "state",
    "base",
]
HEIGHTS = {folder: -depth for depth, row in enumerate(ROWS) for folder in row.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("torchtfutil."): path
    for path in [*ROOT.glob("torchtfutil/**/*.py"), *ROOT.glob("compat/**/*.py")]
}


def imports_of(text):
    """Those inside functions and those for type checkers count too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert getattr(node, "level", 0) < 2, "a relative import stays in its folder"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                package, *parts = name.split(".")
                if package == "torchtfutil":
                    tries = [parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]]
                    yield next(each for each in map(".".join, tries) if each in FILES)


IMPORTS = {name: set(imports_of(path.read_text("utf-8"))) for name, path in FILES.items()}


def folder_of(module):
    return ".".join(module.split(".")[: 2 if module.startswith("compat.") else 1])


def wrong_ways(imports):
    pairs = ((a, b) for a in imports for b in imports[a] if folder_of(a) != folder_of(b))
    return [f"{a} -> {b}" for a, b in pairs if HEIGHTS[folder_of(b)] >= HEIGHTS[folder_of(a)]]


def test_imports_only_go_down():
    assert wrong_ways(IMPORTS) == []


def test_there_is_no_circle_of_imports():
    imports = {name: () if folder_of(name) == "network" else each for name, each in IMPORTS.items()}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(FILES)


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("base.names", "def f():\n    from torchtfutil.state import session"),
        ("compat.graphs.nodes", "import torchtfutil.compat.source.components"),
        ("state.scopes", "from torchtfutil import Error"),
    ],
)
def test_an_import_upwards_or_sideways_is_found(module, line):
    assert len(wrong_ways({module: set(imports_of(line))})) == 1


def test_a_files_name_finds_one_file():
    counts = Counter(path.name for path in FILES.values() if path.name != "__init__.py")
    assert [name for name, count in counts.items() if count > 1] == []
