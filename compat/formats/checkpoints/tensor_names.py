"""What TensorFlow's names say about a checkpoint's tensors."""

import re
from collections.abc import Container, Iterable

from torchtfutil.base.names import without_output_index
from torchtfutil.compat.formats.checkpoints import messages
from torchtfutil.compat.formats.checkpoints.damage import reported
from torchtfutil.compat.formats.checkpoints.reader import STRING, CheckpointReader

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
OBJECT_SLOT = "/.OPTIMIZER_SLOT/"
_OBJECT_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"

_TENSORPACK = re.compile(
    r"/(Adam(_1)?|Momentum|Adadelta(_1)?|RMSProp(_1)?|Adagrad|AccumGrad)$"
    r"|(^|/)EMA/|^AccumGrad|^apply_gradients"
)
_SLOT = re.compile(
    r"/((Adam|AdamW|AdaMax|Nadam|Momentum|Adadelta|RMSProp|Adagrad|ProximalAdagrad|Ftrl)"
    r"(Optimizer)?(_\d+)?|adam_[mv])$"
)
_COUNTER = re.compile(r"(^|/)(beta[12]_power(_\d+)?|global_step|save_counter)$")
_OBJECT_OPTIMIZER = re.compile(r"(^|/)(\w+_)?optimizer(_\w+)?/")


def is_training_name(name: str) -> bool:
    """tensorpack's guess at whether only training uses this variable."""
    return bool(_TENSORPACK.search(without_output_index(name)))


def training_only(names: Iterable[str]) -> set[str]:
    """Optimizers' slots and settings, step counters, and what describes TF2's objects.

    Moving averages are not among them: they may be the better weights, or a norm's statistics.
    """
    names = list(names)
    # In an object checkpoint a slot's key holds the path of its optimizer.
    slots = (plain(name).partition(OBJECT_SLOT)[2] for name in names)
    optimizers = tuple({f"{slot.rpartition('/')[0]}/" for slot in slots if slot})

    def is_for_training(name: str) -> bool:
        if name == OBJECT_GRAPH or OBJECT_SLOT in name or _COUNTER.search(plain(name)):
            return True
        if name.endswith(_OBJECT_VALUE):
            return name.startswith(optimizers) or bool(_OBJECT_OPTIMIZER.search(name))
        return ".ATTRIBUTES/" in name or is_training_name(name) or bool(_SLOT.search(name))

    return set(filter(is_for_training, names))


def plain(name: str) -> str:
    """Without the `:0` of a graph or the ending of an object checkpoint's key."""
    return without_output_index(name).removesuffix(_OBJECT_VALUE)


def owner_of(name: str, variables: Container[str]) -> str | None:
    """The variable of a slot or average, called `[SCOPE/]VARIABLE/SUFFIX`."""
    parts = name.split("/")[:-1]
    tails = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((tail for tail in tails if tail in variables), None)


def stored_objects(reader: CheckpointReader) -> list[dict[str, str]]:
    """For each object of an object checkpoint, its keys with the names that its variables had."""
    if reader.tensors.get(OBJECT_GRAPH) != ((), STRING):
        return []
    with reported(reader.path, OBJECT_GRAPH):
        nodes = messages.parse("ObjectGraph", reader[OBJECT_GRAPH].item()).nodes
    text = messages.name_of
    return [{text(x.checkpoint_key): text(x.full_name) for x in node.attributes} for node in nodes]
