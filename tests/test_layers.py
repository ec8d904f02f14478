"""The floors of docs/architecture.md, the names of files, and the place of private torch names."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
# From the top. A folder imports from itself, and from the rows below its own.
ROWS = [
    "__main__",
    "cli",
    "__init__",
    "compat.__init__",
    "compat.scripts",
    "gan exporting backend video porting",
    "judging",
    "drawing datasets",
    "checkpoints layers",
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


def imports_of(tree):
    """Those inside functions and those for type checkers count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert getattr(node, "level", 0) < 2, "a relative import stays in its folder"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                package, *parts = name.split(".")
                if package == "torchtfutil":
                    tries = [parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]]
                    yield next(each for each in map(".".join, tries) if each in FILES)


TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in FILES.items()}
IMPORTS = {name: set(imports_of(tree)) for name, tree in TREES.items()}


def folder_of(module):
    return ".".join(module.split(".")[: 2 if module.startswith("compat.") else 1])


def wrong_ways(imports):
    pairs = ((a, b) for a in imports for b in imports[a] if folder_of(a) != folder_of(b))
    return [f"{a} -> {b}" for a, b in pairs if HEIGHTS[folder_of(b)] >= HEIGHTS[folder_of(a)]]


def test_imports_only_go_down():
    assert wrong_ways(IMPORTS) == []


def test_there_is_no_circle_of_imports():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("base.names", "def f():\n    from torchtfutil.state import session"),
        ("compat.graphs.nodes", "import torchtfutil.compat.source.components"),
        ("state.scopes", "from torchtfutil import Error"),
    ],
)
def test_an_import_upwards_or_sideways_is_found(module, line):
    assert len(wrong_ways({module: set(imports_of(ast.parse(line)))})) == 1


def test_a_files_name_finds_one_file():
    counts = Counter(path.name for path in FILES.values() if path.name != "__init__.py")
    assert [name for name, count in counts.items() if count > 1] == []


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name != "_"


def defined_by(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(getattr(node, "ctx", None), ast.Store):
        is_own = not isinstance(node, ast.Attribute) or ast.unparse(node.value) == "self"
        return getattr(node, "attr", getattr(node, "id", None)) if is_own else None
    return None


# A private attribute that our source does not define is somebody else's.
OURS = {defined_by(node) for tree in TREES.values() for node in ast.walk(tree)}
PYTHONS = {"_asdict", "_fields", "_make", "_replace", "_getframe", "_Pickler", "_Unpickler"}
TORCHS = set(filter(is_private, [*dir(torch.nn.Module()), *dir(torch.Tensor)]))


def private_torch_names(tree):
    for node in ast.walk(tree):
        owner, names = node, []
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                yield from filter(is_private, path if "torch" in path[:2] else ())
        elif isinstance(node, ast.Constant) and node.value in TORCHS:
            yield node.value
        elif isinstance(node, ast.Attribute):
            owner, names = node.value, [node.attr]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            names = [x.value for x in node.args[1:2] if isinstance(x, ast.Constant)]
        for name in filter(is_private, names):
            path = ast.unparse(owner).split(".")
            is_torchs = path[0] in ("torch", "nn") or (name in TORCHS and path != ["self"])
            if is_torchs or not (name in OURS or name in PYTHONS):
                yield name


def test_private_torch_names_are_in_one_file():
    found = {name: set(private_torch_names(tree)) for name, tree in TREES.items()}
    assert {name for name, each in found.items() if each} == {"base.torch_internals"}


@pytest.mark.parametrize(
    "line",
    [
        "from torch.utils._pytree import tree_leaves",
        "from torch.fx.experimental import _config",
        "import torch._dynamo",
        "torch._foreach_add_(a, b)",
        "layer._modules",
        "node._sequence_nr()",
        "hasattr(layer, '_orig_mod')",
        "'_buffers' in vars(layer)",
    ],
)
def test_a_private_torch_name_is_found(line):
    assert list(private_torch_names(ast.parse(line)))
