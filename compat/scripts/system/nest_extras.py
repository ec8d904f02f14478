"""`tensorflow.python.util.nest`, which has more than `tf.nest`."""

from collections.abc import Callable
from typing import Any

from torchtfutil.compat.ops import nests
from torchtfutil.compat.ops.nests import NEST
from torchtfutil.compat.scripts.program_names import offer, program

_PRIVATE = "tensorflow.python.util.nest"
# These make no node, so they leave torch tensors as they are.
offer(f"{_PRIVATE} tensorflow.nest", "flatten")(nests.flatten)
offer(f"{_PRIVATE} tensorflow.nest", "pack_sequence_as")(nests.pack)
offer(f"{_PRIVATE} tensorflow.nest", "map_structure")(nests.map_structure)


@program("nest.is_nested")
@offer(_PRIVATE, "is_nested", "is_sequence")
def is_nested(seq: Any) -> bool:
    return isinstance(seq, NEST.kinds)


@offer(f"{_PRIVATE} tensorflow.nest")
def assert_same_structure(
    nest1: Any, nest2: Any, check_types: bool = True, expand_composites: bool = False
) -> None:
    for pair in _paired_parts(nest1, nest2, check_types):
        assert_same_structure(*pair, check_types)


@offer(_PRIVATE)
def flatten_up_to(shallow_tree: Any, input_tree: Any, check_types: bool = True) -> list[Any]:
    if not is_nested(shallow_tree):
        return [input_tree]
    pairs = _paired_parts(shallow_tree, input_tree, check_types)
    return [each for pair in pairs for each in flatten_up_to(*pair, check_types)]


@offer(_PRIVATE)
def map_structure_up_to(
    shallow_tree: Any, func: Callable[..., Any], *inputs: Any, check_types: bool = True
) -> Any:
    columns = [flatten_up_to(shallow_tree, each, check_types) for each in inputs]
    return nests.pack(shallow_tree, map(func, *columns))


def _paired_parts(model: Any, tree: Any, check_types: bool) -> list[tuple[Any, Any]]:
    """What the two hold, place by place. Their outermost levels must be alike."""
    if is_nested(model) and is_nested(tree) and check_types and _kind(model) != _kind(tree):
        raise TypeError(f"A {type(tree).__name__} is in the place of a {type(model).__name__}.")
    if _keys(model) != _keys(tree):
        raise ValueError(f"The structures differ: {model!r:.200} and {tree!r:.200}.")
    return [(model[key], tree[key]) for key in _keys(tree) or ()]


def _kind(tree: Any) -> Any:
    return dict if isinstance(tree, dict) else (isinstance(tree, list), getattr(tree, "_fields", 0))


def _keys(tree: Any) -> list[Any] | None:
    if not is_nested(tree):
        return None
    return sorted(tree) if isinstance(tree, dict) else list(range(len(tree)))
