"""Write docs/supported-names.md from the tables of functions and of graph ops."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Container, Iterable
from pathlib import Path

from torchtfutil.compat.graphs import function_calls, op_support
from torchtfutil.compat.guard.importer import Importer
from torchtfutil.compat.ops.registry import CONVERTERS
from torchtfutil.compat.scripts import facade

PAGE = Path(__file__).parent.parent / "docs" / "supported-names.md"
SHORT_NAMES = {"tensorflow": "tf", "numpy": "np"}
INTRODUCTION = """\
# Supported names

Graph files may use [these ops](#graph-ops). Stored source may use the names after them, also
through `tensorflow.compat.v1` and from-imports. TensorFlow's have the parameters of version 1.15.
Your [programs](old-scripts.md) get those of TensorFlow and dnnlib, and [more](#only-for-programs).
`python scripts/list_names.py` writes this page.

## Differences from TensorFlow

The rows on seeds, update ops, printing, summaries and `tf.gradients` do not apply to programs.

| Names | Difference |
|---|---|
| Random operations | They draw from torch's generator, so `seed=` and `tf.set_random_seed` do nothing. |
| `float16` | A CPU computes it in float32, so results differ by TensorFlow's own rounding. |
| Integer overflow | `tf.reduce_mean`, `//` and sizes give the true result where TensorFlow 1 wraps round. |
| Exports | They call torch's own max pooling and roots, so pooling passes a NaN on, and gradients at ties and at masked roots are torch's. |
| `tf.GraphKeys.UPDATE_OPS` | As in NVIDIA's training loops, they run only where the source depends on them. |
| `tf.image` colour functions | They take floating-point pixels only, and differ on those that are not finite. |
| Segments and counts | Ids that are out of order are reduced as they are, and negative ones are left out. TensorFlow's CPU kernels refuse both. |
| Codecs | A GIF's transparent pixels show their palette colour, or the earlier frame. A cropped JPEG with `INTEGER_ACCURATE` can differ in its first and last column. |
| Regular expressions | They run in Python's `re`: `\\s` also matches a vertical tab, and `(?i)` holds only for ASCII. |
| `BlockLSTMV2` | Its gradient is the true one, which TensorFlow 2.22's is not. |
| `TensorScatterMax` and its kin | They pass a NaN on. |
| `nccl_all_reduce` | It takes every device to hold the same value, since one call sees the whole batch. |
| `tf.svd`, `tf.linalg.eigh` | A vector may have the opposite sign. |
| `tf.print`, `tf.Print`, `tf.logging` | They write nothing. |
| `autosummary`, `tf.summary` | Each call records them for `save_summaries`, even if no output needs them, unless that would take a further assignment, random draw, branch or component. Text, audio, tensors and `autoimages` are not written; a warning names them. Exports and `torch.func` record nothing. |
| `tf.gradients` | Refused with respect to a constant. |
| `tf.while_loop`, `tf.map_fn`, `tf.scan` | They run one turn at a time, within the [guard's limits](security.md). |
| `tf.linalg.diag` and its kin | In source, `k`, `num_rows`, `num_cols` and `padding_value` are refused: TensorFlow 1.15 ignores them, and TensorFlow 2 obeys them. |
| Axes and permutations | They must be known when the source is traced. A graph file may compute the axes of a reduction or of `ExpandDims`. |
"""  # noqa: E501  (a row of a table is one line)
PROGRAMS = """\
## Only for programs

Stored source can reach none of these. `torchtfutil run --check SCRIPT` lists what a program lacks.
A name under `tf.python`, `tf.core` or `tf.contrib` is left out if a public one means the same.
"""


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _section(title: str, names: Iterable[str]) -> str:
    return f"## {title}\n\n{textwrap.fill(_listed(names), 100)}\n"


def _by_package(names: Iterable[str]) -> dict[str, list[str]]:
    packages = defaultdict(list)
    for name in names:
        package, _, member = name.rpartition(".")
        root, dot, rest = package.partition(".")
        packages[SHORT_NAMES.get(root, root) + dot + rest].append(member)
    return dict(sorted(packages.items(), key=lambda x: (x[0].split(".")[0] != "tf", x[0])))


def _program_names(shared: Container[str]) -> list[str]:
    table = facade.members()
    hidden = {name for name in table if re.match(r"tensorflow\.(python|core|contrib)\.", name)}
    public = {(name.rpartition(".")[2], id(table[name])) for name in table.keys() - hidden}
    return [
        name
        for name, member in table.items()
        if name not in shared
        and not (name in hidden and (name.rpartition(".")[2], id(member)) in public)
        and not re.search(r"\._|\.flags\.", name)
    ]


def page() -> str:
    table = Importer({}, None, trusted=False).table
    ops = [*CONVERTERS, *op_support.STRUCTURAL, *function_calls.INLINED]
    sections = [INTRODUCTION, _section("Graph ops", ops)]
    sections += [_section(*each) for each in _by_package(table).items()]
    own = {k: _listed(v) for k, v in _by_package(_program_names(table)).items()}
    lines = [f"- **{k}**: {v}" for k, v in own.items()]
    lines.append("- **tf.flags**, **tf.app.flags**: all of `absl.flags`")
    wrapped = (textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)
    return "\n".join([*sections, PROGRAMS, *wrapped, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
