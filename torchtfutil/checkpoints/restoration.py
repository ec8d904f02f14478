"""`restore`: stored values into a network that exists already."""

from typing import Literal

from torch import nn

from torchtfutil.base.errors import Error
from torchtfutil.checkpoints import file_variables
from torchtfutil.checkpoints.file_variables import NetworkReader
from torchtfutil.checkpoints.layouts import LAYOUTS, Transpose
from torchtfutil.checkpoints.name_map import NameMapping
from torchtfutil.checkpoints.name_pairs import AVERAGE, RestoreReport
from torchtfutil.checkpoints.transaction import Transaction, target_name
from torchtfutil.compat.formats.pickles.unpickler import StoredNetwork
from torchtfutil.network.carried_state import are_equal
from torchtfutil.network.network import Network
from torchtfutil.network.stored_state import field
from torchtfutil.storage import stored_file
from torchtfutil.storage.saved_file import NamedObject
from torchtfutil.storage.stored_file import PathOrFile, StoredFile
from torchtfutil.training.optimizer import Optimizer


def restore(
    target: Network | nn.Module,
    path: PathOrFile,
    *,
    mapping: NameMapping = None,
    strict: bool = True,
    network: str | int | None = None,
    ema: bool | str = False,
    optimizer: Optimizer | None = None,
    layout: Literal["tensorflow", "torch"] | None = None,
    transpose: Transpose = None,
) -> RestoreReport:
    """Fill `target` from a checkpoint, a saved file or a pickle, running none of its code.

    Torch's layers get TensorFlow's names and layouts converted. Nothing changes unless all fits.

    - `mapping` leads from stored names to the target's: a dict of names or scopes, a list of
      `(pattern, replacement)` rules, or a function. `None` as a result leaves a variable out.
    - `strict` makes a leftover on either side an error, unless only training needs it.
    - `network` picks one of a file's networks by index, key or name (the default is the target's
      name), or a scope of a checkpoint.
    - `ema` prefers `NAME/ExponentialMovingAverage` to `NAME`; text gives another suffix.
    - `optimizer` receives the stored Adam or Momentum slots.
    - `layout` says whose layout the kernels have, where their names would mislead.
    - `transpose` is for variables whose own layout is not known, as in a layer of your own. From a
      variable, layer or class to `True` (convert as a kernel), `False` or an order of axes.
    """
    if not isinstance(target, Network | nn.Module):
        raise Error(f"restore fills a Network or an nn.Module, not a {type(target).__name__}.")
    if layout not in LAYOUTS:
        raise Error(f"layout must be 'tensorflow' or 'torch', not {layout!r}.")
    opened, scope, is_alike = file_variables.open_any(path), "", True
    if isinstance(opened, StoredFile) and file_variables.holds_networks(opened):
        chosen = _choose(opened, target, network)
        opened, is_alike = NetworkReader(chosen, opened.title), _is_built_alike(target, chosen)
    elif network is not None:
        scope = str(network).rstrip("/")
    average = ema if isinstance(ema, str) else AVERAGE if ema else None
    with file_variables.as_reader(opened) as reader:
        transaction = Transaction(target, reader, mapping, layout, transpose, average, scope)
        return transaction.run(strict, optimizer, is_built_alike=is_alike)


def restore_from(
    target: Network | nn.Module, file: StoredFile, strict: bool, network: str | int | None
) -> RestoreReport:
    """For a resumed run: the networks get exactly their stored state, frozen layers included."""
    reader = NetworkReader(_choose(file, target, network), file.title)
    return Transaction(target, reader).run(strict, exact=True)


def _choose(
    file: StoredFile, target: Network | nn.Module, network: str | int | None
) -> StoredNetwork:
    stored = dict(stored_file.find(file.content, StoredNetwork))
    names = {label: file_variables.name_of(each) for label, each in stored.items()}
    if network is None:
        network = next(iter(stored)) if len(stored) == 1 else target_name(target)
    return stored[stored_file.choose(names, str(network), file.title, "network=")]


def _is_built_alike(target: Network | nn.Module, stored: StoredNetwork) -> bool:
    """Whether the static arguments agree. A module instance has none to compare."""
    state = stored_file.state_of(stored)
    if not isinstance(target, Network) or not getattr(state.get("torch_builder"), "name", None):
        return True
    if isinstance(getattr(target._builder, "func", None), nn.Module):
        return True
    ours, theirs = target.static_kwargs, field(state, "static_kwargs", dict)
    plain = [key for key, value in theirs.items() if not any(stored_file.find(value, NamedObject))]
    return ours.keys() == theirs.keys() and all(are_equal(ours[k], theirs[k]) for k in plain)
