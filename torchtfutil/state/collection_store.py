"""A session's collections and named tensors, kept apart by tower.

TensorFlow built a tower once. Here it runs in every step, so each run replaces what the tower's
last run added, and nothing piles up.
"""

import itertools
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchtfutil.base import modes
from torchtfutil.base.modes import Additions, TowerRun
from torchtfutil.state.scopes import current_place


class GraphKeys:
    """TensorFlow's names for the standard collections."""

    GLOBAL_VARIABLES = VARIABLES = "variables"
    LOCAL_VARIABLES = "local_variables"
    TRAINABLE_VARIABLES = "trainable_variables"
    MODEL_VARIABLES = "model_variables"
    MOVING_AVERAGE_VARIABLES = "moving_average_variables"
    METRIC_VARIABLES = "metric_variables"
    TRAINABLE_RESOURCE_VARIABLES = "trainable_resource_variables"
    SUMMARIES = "summaries"
    UPDATE_OPS = "update_ops"
    LOSSES = "losses"
    REGULARIZATION_LOSSES = "regularization_losses"
    WEIGHTS, BIASES, ACTIVATIONS = "weights", "biases", "activations"
    GLOBAL_STEP, TRAIN_OP, INIT_OP = "global_step", "train_op", "init_op"
    LOCAL_INIT_OP, READY_OP, SUMMARY_OP = "local_init_op", "ready_op", "summary_op"
    READY_FOR_LOCAL_INIT_OP = "ready_for_local_init_op"
    SAVERS, SAVEABLE_OBJECTS = "savers", "saveable_objects"
    QUEUE_RUNNERS = "queue_runners"
    TABLE_INITIALIZERS = "table_initializer"


@dataclass
class Owned:
    """The variables that a tower has made, over all its runs."""

    names: list[str] = field(default_factory=list)  # in the session's store
    #: The variables of networks and modules, by id. This does not keep them alive.
    others: weakref.WeakValueDictionary[int, torch.Tensor] = field(
        default_factory=weakref.WeakValueDictionary
    )
    other_names: dict[int, str] = field(default_factory=dict)


class CollectionStore:
    def __init__(self) -> None:
        self.owned: dict[Hashable, Owned] = {}
        self._additions: dict[Hashable, Additions] = {None: Additions()}
        self._networks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def begin(self, run: TowerRun) -> None:
        with self._lock:
            self._additions[run.key] = run.additions

    def add(self, key: str, item: Any, token: Hashable = None) -> None:
        if modes.probing.get():
            return
        run = modes.tower.get()
        home = run.private if run and key in run.frozen_keys else self._current()
        entry = item, current_place()
        with self._lock:
            home.collections.setdefault(key, {})[token or next(self._numbers)] = entry

    def items(self, key: str) -> list[Any]:
        return [item for item, _ in self.entries(key)]

    def entries(self, key: str) -> list[tuple[Any, str]]:
        """Each item with the name scope in which it was added."""
        with self._lock:
            return [x for each in self._visible() for x in each.collections.get(key, {}).values()]

    def clear(self, key: str) -> None:
        with self._lock:
            for each in self._visible():
                each.collections.pop(key, None)

    def name_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if not modes.probing.get():
            self._current().tensors[name] = tensor

    def tensors(self) -> dict[str, torch.Tensor]:
        with self._lock:
            return {k: v for each in self._visible() for k, v in each.tensors.copy().items()}

    def add_network(self, network: Any) -> None:
        with self._lock:
            self._networks[next(self._numbers)] = network
        if run := modes.tower.get():
            run.new_networks.append(network)

    def networks(self) -> list[Any]:
        """The live networks in order of creation, except those that are components."""
        with self._lock:
            built = [each for each in self._networks.values() if hasattr(each, "_body")]
        parts = {id(part) for each in built for part in each.components.values()}
        return [each for each in built if id(each) not in parts]

    def _current(self) -> Additions:
        run = modes.tower.get()
        return run.additions if run else self._additions[None]

    def _visible(self) -> list[Additions]:
        """A tower does not see the towers after it, whose items are still the last step's."""
        if (run := modes.tower.get()) is None:
            return list(self._additions.values())
        earlier = itertools.takewhile(lambda key: key != run.key, self._additions)
        return [*(self._additions[key] for key in earlier), run.additions, run.private]
