"""Which ops and attributes are supported. Any other attribute could change a result unnoticed."""

import importlib
import pkgutil
import re
from collections.abc import Iterable

from torchtfutil.base.errors import counted, listing
from torchtfutil.compat import graphs
from torchtfutil.compat.graphs.nodes import EXITS, MERGES, SWITCHES, VARIABLES, Node
from torchtfutil.compat.ops.registry import CONVERTERS

# Importing a file of converters registers them.
for _module in pkgutil.iter_modules(graphs.__path__, f"{graphs.__name__}."):
    if _module.name.endswith("_ops"):
        importlib.import_module(_module.name)

#: The ops that give a graph its structure, which `frames` handles itself.
STRUCTURAL = (
    *(*VARIABLES, *SWITCHES, *MERGES, *EXITS),
    *("Const", "Placeholder", "PlaceholderWithDefault", "NoOp"),
)
_OUTSIDE = re.compile(r"PyFunc|File|Save|Restore|Reader|Summary")

# The attributes that no converter reads. These repeat the number and the types of the inputs.
_OF_INPUTS = (
    "N R S T U TI Ta Tb Tk SrcT Index Taxis Tblock_shape Tcrops Tdim Tidx Tindex Tindices Tlen "
    "Tmultiples Tnumsegments Tpaddings Tparams Tperm Tshape Tshift Tlabels Tsegmentids shape_type "
    "Tcomplex Treal TInput Tdense OUT_TYPE element_dtype"
)
# These choose among kernels that agree. Random numbers come from torch, whatever the seeds.
_HINTS = "use_cudnn_on_gpu use_locking validate_indices grad_a grad_b grad_x grad_y seed seed2"
_ALWAYS_HARMLESS = frozenset(f"{_OF_INPUTS} {_HINTS}".split())
_OF_STRUCTURAL = (
    "dtype",
    "shape",
    "value",
    "container",
    "shared_name",
    "debug_name",
    "allowed_devices",
)
_REFUSING_BAD_INDICES = ("", "DEFAULT", "ERROR")


def is_supported(op: str) -> bool:
    return op in CONVERTERS or op in STRUCTURAL


def is_refused(node: Node) -> bool:
    return not is_supported(node.op) or bool(unread(node))


def complaint(needed: Iterable[Node], title: str) -> str:
    """The sentences that list the nodes which are refused. Empty if there are none."""
    names: dict[str, list[str]] = {}
    for node in filter(is_refused, needed):
        kind = node.op
        if is_supported(node.op):
            given = listing(f"{name}={node.attr(name)!r:.40}" for name in unread(node))
            kind += f" with the attribute {given}"
        names.setdefault(kind, []).append(node.name)
    if not names:
        return ""
    places = "; ".join(f"{op} ({listing(each, 3)})" for op, each in list(names.items())[:100])
    is_outside = any(map(_OUTSIDE.search, names))
    note = " A graph never gets to read or write a file or call Python." * is_outside
    return (
        f"{title} needs {counted(len(names), 'op')} that {'is' if len(names) == 1 else 'are'} not "
        f"supported: {places}.{note}"
    )


def unread(node: Node) -> list[str]:
    """The node's attributes that would be ignored or misread, though they may matter."""
    return sorted(name for name in node.attrs if not _is_understood(node, name))


def _is_understood(node: Node, name: str) -> bool:
    """A name with an underscore is a note of TensorFlow's runtime, and no part of the op."""
    if name.startswith("_") or name in _ALWAYS_HARMLESS:
        return True
    if name == "bad_indices_policy":
        return node.attr(name) in _REFUSING_BAD_INDICES
    if (converter := CONVERTERS.get(node.op)) is None:
        return name in _OF_STRUCTURAL
    if name in converter.defaults:  # it gets text, which loses the bytes that are no UTF-8
        return (text := node.attrs[name].s).decode(errors="replace").encode() == text
    return name in converter.ignored
