"""`restore`: stored values into a network that exists already."""

from typing import Literal

from torch import nn

from torchtfutil.arrays import view_as_numpy
from torchtfutil.checkpoints import opening
from torchtfutil.checkpoints.filling import Filling, target_name
from torchtfutil.checkpoints.layouts import LAYOUTS, Transpose
from torchtfutil.checkpoints.mapping import NameMapping
from torchtfutil.checkpoints.pairing import AVERAGE, RestoreReport
from torchtfutil.compat.checkpoints.numpy_files import MemoryReader
from torchtfutil.compat.checkpoints.reader import CheckpointReader
from torchtfutil.compat.pickles.unpickler import StoredNetwork
from torchtfutil.errors import Error
from torchtfutil.network.module_state import ModuleState
from torchtfutil.network.network import Network
from torchtfutil.network.state import stored_module_state
from torchtfutil.storage import reading
from torchtfutil.storage.reading import PathOrFile, StoredFile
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
    opened, scope, origin, other = opening.open_any(path), "", None, None
    if isinstance(opened, StoredFile) and not opening.holds_networks(opened):
        opened = opening.as_reader(opened)
    if isinstance(opened, StoredFile):
        opened, origin, other = _one_network(opened, target, network)
    elif network is not None:
        scope = str(network).rstrip("/")
    average = ema if isinstance(ema, str) else AVERAGE if ema else None
    with opened as reader:
        filling = Filling(
            target,
            reader,
            mapping=mapping,
            layout=layout,
            origin=origin,
            transpose=transpose,
            average=average,
            scope=scope,
            state=other,
        )
        return filling.run(strict, optimizer)


def restore_from(
    target: Network | nn.Module, file: StoredFile, strict: bool, network: str | int | None
) -> RestoreReport:
    """For a run that goes on, so the networks become just what they were."""
    reader, origin, other = _one_network(file, target, network)
    return Filling(target, reader, origin=origin, state=other).run(strict, exact=True)


def _one_network(
    file: StoredFile, target: Network | nn.Module, network: str | int | None
) -> tuple[CheckpointReader, str, ModuleState]:
    """Its variables, whose network it is, and the rest of its state."""
    stored = dict(reading.find(file.content, StoredNetwork))
    names = {label: opening.name_of(each) for label, each in stored.items()}
    if network is None:
        network = next(iter(stored)) if len(stored) == 1 else target_name(target)
    chosen = stored[reading.choose(names, str(network), file.title, "network=")]
    arrays = [(k, view_as_numpy(v)) for k, v in opening.stored_variables(chosen).items()]
    origin = "torch" if "torch_builder" in reading.state_of(chosen) else "tensorflow"
    return MemoryReader(file.title, "network", arrays), origin, _module_state(chosen)


def _module_state(stored: StoredNetwork) -> ModuleState:
    """With that of its components, under the prefixes of their variables."""
    found = stored_module_state(reading.state_of(stored))
    for part in reading.components_of(stored):
        for kind, values in _module_state(part).items():
            found[kind] |= {f"{opening.name_of(part)}/{k}": v for k, v in values.items()}
    return found
