"""Finding the state of TensorFlow's Adam and Momentum optimizers in a checkpoint."""

import collections
import re
from collections.abc import Iterable, Sequence

from torchtfutil.base.errors import Error, listing
from torchtfutil.checkpoints.name_map import Rename
from torchtfutil.compat.formats.checkpoints import tensor_names
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.state.session import current_value
from torchtfutil.training.optimizer import Optimizer
from torchtfutil.training.update_rules import AdamOptimizer, MomentumOptimizer

# In a graph, slots take the optimizer's name and are numbered in this order.
_RULES: dict[type, tuple[str, tuple[str, ...]]] = {
    AdamOptimizer: ("Adam", ("m", "v")),
    MomentumOptimizer: ("Momentum", ("momentum",)),
}
_ROUNDING = 1e-6  # the stored powers are float32


class StoredSlots:
    def __init__(self, reader: CheckpointReader, optimizer: Optimizer, rename: Rename) -> None:
        if not isinstance(optimizer, Optimizer) or optimizer.optimizer_class not in _RULES:
            kind = getattr(optimizer, "optimizer_class", type(optimizer)).__name__
            raise Error(
                "optimizer= takes a torchtfutil.Optimizer of tf.train.AdamOptimizer or "
                f"tf.train.MomentumOptimizer, not {kind}."
            )
        self._reader, self._optimizer, self._rename = reader, optimizer, rename
        self.kind, self._slot_names = _RULES[optimizer.optimizer_class]
        self._keys = {tensor_names.plain(key): key for key in reader}
        self._by_variable: dict[str, list[str]] = collections.defaultdict(list)
        self._object_optimizers: set[str] = set()
        self.used: set[str] = set()
        numbered = re.compile(rf"/(?i:{self.kind})[A-Za-z]*(_\d+)?$")
        for name in self._keys:
            variable, is_object, slot = name.partition(tensor_names.OBJECT_SLOT)
            if is_object:
                if slot.rpartition("/")[2] in self._slot_names:
                    self._by_variable[variable].append(name)
            elif numbered.search(name) and (owner := tensor_names.owner_of(name, self._keys)):
                self._by_variable[owner].append(name)

    def keys_for(self, variable: str) -> dict[str, str]:
        """A stored variable's slots, from our name for each to its key. Empty if it has none."""
        found = sorted(self._by_variable.get(variable, []), key=_in_order_of_creation)
        if len(found) > len(self._slot_names):
            found = self._not_left_out(found)
        if found and len(found) != len(self._slot_names):
            raise Error(
                f"{self.kind} keeps {' and '.join(self._slot_names)} for a variable, but "
                f"{variable} has {listing(found)}. Map any of another optimizer to None."
            )
        slots = (name.partition(tensor_names.OBJECT_SLOT)[2] for name in found)
        self._object_optimizers.update(slot.rpartition("/")[0] for slot in slots)
        keys = [self._keys[name] for name in found]
        self.used.update(keys)
        return dict(zip(self._slot_names, keys, strict=False))

    def shared(self) -> dict[str, float]:
        """What the optimizer keeps for all its variables. Call `keys_for` first."""
        scopes = self._object_optimizers - {""}
        counters = [name for scope in scopes if (name := f"{scope}/iter") in self._keys]
        if self.kind == "Momentum":
            if counters:
                raise Error(
                    f"The momentum in {self._reader.path} is that of Keras's SGD, which has the "
                    "learning rate multiplied in. Restore without optimizer=."
                )
            return {}
        settings = AdamOptimizer.checked(self._optimizer.optimizer_kwargs)
        betas = {name: current_value(settings[name], name) for name in ("beta1", "beta2")}
        if counters:  # Keras counts the steps
            steps = self._one_value(counters, "step count")
            return {f"{name}_power": beta**steps for name, beta in betas.items()}
        return {f"{name}_power": self._power(name, beta, scopes) for name, beta in betas.items()}

    def _power(self, setting: str, beta: float, scopes: set[str]) -> float:
        """TensorFlow stores the power for the coming step, and we keep that of the last."""
        names = [name for name in self._keys if re.search(rf"(^|/){setting}_power(_\d+)?$", name)]
        own = [name for name in names if name.rpartition("/")[0] in scopes]
        power = self._one_value(own or names, f"{setting}_power")
        if not 0 <= power <= beta * (1 + _ROUNDING):
            raise Error(
                f"{setting}_power is {power:g} in {self._reader.path}, which is no power of "
                f"{beta:g}. Give the Optimizer the {setting} that the checkpoint was trained with."
            )
        return min(power / beta, 1.0) if beta else 0.0

    def _one_value(self, names: Sequence[str], what: str) -> float:
        infos = {name: self._reader.tensors[self._keys[name]] for name in names}
        names = [name for name, info in infos.items() if info.is_numeric and info.size == 1]
        values = {name: float(self._reader[self._keys[name]].item()) for name in names}
        if len(set(values.values())) > 1:
            values = {name: values[name] for name in self._not_left_out(values)}
        if len(set(values.values())) != 1:
            held = f"several ({listing(names)}); map all but one to None" if names else "none"
            raise Error(f"Adam needs its {what}, and {self._reader.path} has {held}.")
        self.used.update(self._keys[name] for name in values)
        return next(iter(values.values()))

    def _not_left_out(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._rename(name) is not None]


def _in_order_of_creation(name: str) -> tuple[int, str]:
    number = re.search(r"_(\d+)$", name)
    return int(number[1]) if number else 0, name
