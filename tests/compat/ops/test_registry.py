"""Every registered name is documented, and compared with TensorFlow somewhere."""

import ast
import re
import runpy
from pathlib import Path

import op_type_cases
from support import assert_op_parity, load_source

from torchtfutil.compat.ir.dtypes import DType
from torchtfutil.compat.ops import MEMBERS

ROOT = Path(__file__).parents[3]
#: Where source lives that real TensorFlow runs, live or to record a fixture.
COMPARED = ("tests/compat/ops/**/*.py", "tests/networks/*.py", "scripts/tf1/*.py")
FIELD = r"\{[^{}]*\}"


def test_the_page_of_supported_names_is_current():
    script = runpy.run_path(ROOT / "scripts" / "list_names.py")
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run scripts/list_names.py"


def names_in(text, known):
    """Those of `known` that `text` spells out, or builds in an f-string from its lists of words.

    Tests that only expect an error do not count.
    """
    tree = ast.parse(text)
    parts = map(ast.unparse, tree.body)
    text = "\n".join(part for part in parts if "pytest.raises" not in part or "parity" in part)
    literals = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    lists = (each for each in literals if isinstance(each, str) and re.fullmatch(r"[\w .]+", each))
    word = "(?:{})".format("|".join({re.escape(w) for each in lists for w in each.split()}))
    found = set()
    for chain in set(re.findall(rf"tf((?:\.(?:\w|{FIELD})+)+)", text)):
        pattern = "tensorflow" + word.join(map(re.escape, re.split(FIELD, chain)))
        found.update(filter(re.compile(pattern).fullmatch, known) if "{" in chain else ())
        found.update(f"tensorflow{chain[: m.end()]}" for m in re.finditer(r"\w+", chain))
    # Private modules are imported by name.
    private = (name for name in known if name.startswith("tensorflow.python."))
    found.update(name for name in private if ".".join(name.split(".")[-2:]) + "(" in text)
    return found & set(known)


def test_the_search_for_names_finds_no_more_than_is_there():
    text = """
WORDS = "sum max"
def test_a():
    assert_op_parity(f"tf.reduce_{name}(tf.nn.relu(x))")
def test_b():
    with pytest.raises(Error):
        load_source("tf.sin(x)")
"""
    found = {name.removeprefix("tensorflow.") for name in names_in(text, MEMBERS)}
    assert found == {"reduce_sum", "reduce_max", "nn.relu"}


def test_every_function_has_a_parity_test_under_one_of_its_names():
    functions = {k: v for k, v in MEMBERS.items() if k.startswith("tensorflow.") and callable(v)}
    functions = {k: v for k, v in functions.items() if "nccl" not in k}  # which needs GPUs
    paths = [path for pattern in COMPARED for path in ROOT.glob(pattern) if path != Path(__file__)]
    found = {name for path in paths for name in names_in(path.read_text("utf-8"), functions)}
    tested = {id(functions[name]) for name in found}
    assert [name for name, function in functions.items() if id(function) not in tested] == []


def test_the_ops_of_every_function_are_checked_for_graph_files():
    """By `assert_parity`, or else from what TensorFlow 1.15 has built."""
    functions = {k: v for k, v in MEMBERS.items() if k.startswith("tensorflow.") and callable(v)}
    texts = [text for text, _ in op_type_cases.sources().values()]
    for path in ROOT.glob(COMPARED[0]):
        parts = list(map(ast.unparse, ast.parse(path.read_text("utf-8")).body))
        is_other_test = re.compile(r"(?s)(?=.*def test_)(?!.*(parity|check)\()").match
        if "parity(" in (text := "\n".join(part for part in parts if not is_other_test(part))):
            texts.append(text)
    found = {id(functions[name]) for text in set(texts) for name in names_in(text, functions)}
    # In a graph file, the other devices of an nccl op hold other values.
    lacking = [name for name, f in functions.items() if id(f) not in found and "nccl" not in name]
    assert lacking == [], "use these in a parity test, or in op_type_cases.py"


def test_nccl_reduces_over_devices_that_all_hold_the_whole_batch():
    header = "from tensorflow.python.ops.nccl_ops import gen_nccl_ops as nccl"
    body = "[nccl.nccl_all_reduce(x, kind, 3, 'n') for kind in ('sum', 'prod', 'max')]"
    assert [y[0, 0] for y in load_source(body, header).run([[2.0] * 3])] == [6, 8, 2]


def test_types_and_constants_are_tensorflows():
    types = [k.replace("tensorflow", "tf", 1) for k, v in MEMBERS.items() if isinstance(v, DType)]
    facts = [f"{name}.{fact}" for name in types for fact in ("size", "is_floating", "is_unsigned")]
    facts += [f"tf.logging.{level}" for level in ("DEBUG", "INFO", "WARN", "ERROR", "FATAL")]
    assert_op_parity(f"x * [int(fact) for fact in [{', '.join(facts)}]]", x=(2, 1))
