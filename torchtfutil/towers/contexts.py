"""Tower contexts: which tower the calling thread is computing."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from torchtfutil.base import modes
from torchtfutil.base.dotted_names import read_only
from torchtfutil.base.errors import Error, listing
from torchtfutil.base.modes import Additions, TowerRun
from torchtfutil.base.names import join_path
from torchtfutil.state import scopes
from torchtfutil.state.collection_store import GraphKeys, Owned
from torchtfutil.state.session import Session, get_default_session
from torchtfutil.towers.named_tensors import VARIABLE_KEYS, in_scope

#: tensorpack's collection for moving averages. Only the main training tower adds to it.
MOVING_SUMMARY_OPS_KEY = "MOVING_SUMMARY_OPS"
_SUMMARY_KEYS = frozenset({GraphKeys.SUMMARIES, MOVING_SUMMARY_OPS_KEY})


@dataclass
class Contents:
    """What one run of a tower holds. It outlasts the `with` block."""

    session: Session
    owned: Owned
    additions: Additions

    def collection(self, key: str, scope: Any = None) -> list[Any]:
        run = modes.tower.get()
        run = run if run and run.additions is self.additions else None
        if key not in VARIABLE_KEYS:
            home = run.private if run and key in run.frozen_keys else self.additions
            return in_scope(list(home.collections.get(key, {}).values()), scope, self.session)
        if run:
            self.take_ownership(run)
        store, everything = self.session._store, key == GraphKeys.GLOBAL_VARIABLES
        names = [k for k in self.owned.names if store.has_variable(k)]
        own = [store.variable(k) for k in names if everything or store.is_trainable(k)]
        own += [v for v in self.owned.others.values() if everything or v.requires_grad]
        return in_scope([(each, "") for each in own], scope, self.session)

    def take_ownership(self, run: TowerRun) -> list[str]:
        """Record the run's new variables as the tower's, and give the trainable ones' names."""
        store = self.session._store
        self.owned.names = list(dict.fromkeys([*self.owned.names, *run.new_variables]))
        others = {id(variable): (name, variable) for name, variable in run.new_parameters}
        for network in run.new_networks:
            if hasattr(network, "_body"):
                others |= {id(v): (f"{network.scope}/{k}", v) for k, v in network.own_vars.items()}
        self.owned.other_names |= {key: name for key, (name, _) in others.items()}
        self.owned.others.update({key: variable for key, (_, variable) in others.items()})
        names = [k for k in run.new_variables if store.has_variable(k) and store.is_trainable(k)]
        return names + [name for name, variable in others.values() if variable.requires_grad]


#: The calling thread's run of a tower, what it holds, and the blocks that end with it.
_entry: ContextVar[tuple[TowerRun, Contents, ExitStack]] = ContextVar("tower entry")


class BaseTowerContext(ABC):
    """Make one with `TowerContext`. Entering a tower of the same name again is its next step."""

    name: str = read_only("_name", "The name that the tower was given, which may be empty.")
    ns_name: str = read_only("_name", "The name scope, which is the tower's name.")
    vs_name: str = read_only("_vs_name", "The variable scope that it opens, or an empty string.")
    is_training: bool = read_only("_is_training", "Whether it and the networks inside it train.")
    _is_training: bool

    def __init__(self, ns_name: str, vs_name: str = "") -> None:
        for argument, name in (("ns_name", ns_name), ("vs_name", vs_name)):
            if not isinstance(name, str):
                raise Error(f"A tower's {argument} must be text, not {name!r}.")
        if vs_name and not ns_name:
            raise Error(f"A tower with vs_name={vs_name!r} needs a name too.")
        self._name, self._vs_name = ns_name, vs_name
        self._reuses = bool(scopes.get_variable_scope().reuse)
        self._latest: Contents | None = None

    @property
    @abstractmethod
    def is_main_training_tower(self) -> bool:
        """Whether it is the first training tower, the only one whose summaries are kept."""

    @property
    @abstractmethod
    def has_own_variables(self) -> bool:
        """Whether it may create trainable variables."""

    @abstractmethod
    def _keys_to_freeze(self) -> frozenset[str]: ...

    def get_collection_in_tower(self, key: str) -> list[Any]:
        """The items that this tower added. Those that it does not keep last only for its block."""
        return self._contents().collection(key)

    def _contents(self) -> Contents:
        if get_current_tower_context() is self:
            _, contents, _ = _entry.get()
            return contents
        if self._latest is None:
            raise Error(f"{self} has not been entered yet. Use it in a `with` statement.")
        return self._latest

    def __enter__(self) -> Self:
        if (outer := get_current_tower_context()) is not None:
            raise Error(f"Cannot nest TowerContext: {self} is inside {outer}.")
        if not self._name and (surrounding := scopes.get_variable_scope().name_scope):
            raise Error(
                f"Name conflict: a tower without a name cannot be inside the name scope "
                f"{surrounding!r}. Give the tower a name."
            )
        session, key = get_default_session(), (self._name, self._is_training)
        owned = session._collections.owned.setdefault(key, Owned())
        run = TowerRun(self, key, frozenset(self._keys_to_freeze()), set(owned.names))
        session._collections.begin(run)
        self._latest = contents = Contents(session, owned, run.additions)
        blocks = ExitStack()
        if self._vs_name:
            blocks.enter_context(scopes.variable_scope(self._vs_name))
        blocks.enter_context(scopes.absolute_name_scope(self._name))
        blocks.enter_context(modes.holding(modes.tower, run))
        blocks.enter_context(modes.holding(modes.training, self._is_training))
        blocks.enter_context(modes.holding(_entry, (run, contents, blocks)))
        return self

    def __exit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> None:
        run, contents, blocks = _entry.get()
        blocks.close()
        trainables = contents.take_ownership(run)
        if trainables and not self.has_own_variables and exc_type is None:
            raise Error(
                f"New TRAINABLE_VARIABLES must not be created in tower {self._name!r}: "
                f"{listing(trainables)}. Make them in the first tower, or give this one a vs_name."
            )

    def __str__(self) -> str:
        return f"TowerContext(name={self._name}, is_training={self._is_training})"


class TrainTowerContext(BaseTowerContext):
    """Tower `index` of `total`. Only the first keeps its summaries."""

    _is_training = True

    def __init__(self, ns_name: str, vs_name: str = "", index: int = 0, total: int = 1) -> None:
        super().__init__(ns_name, vs_name)
        self.index, self.total = int(index), int(total)
        if self.index < 0 or self.index >= max(self.total, 1):
            raise Error(f"index must be from 0 to total - 1, but (index, total) = {index, total}.")
        if surrounding := scopes.get_variable_scope().name:
            raise Error(
                f"A training tower cannot be inside the variable scope {surrounding!r}. Pass that "
                "as vs_name."
            )
        if vs_name and self._reuses:
            raise Error(
                f"Tower {ns_name!r} cannot have vs_name={vs_name!r} under reuse=True: a vs_name "
                "gives it variables of its own."
            )

    @property
    def is_main_training_tower(self) -> bool:
        return self.index == 0

    @property
    def has_own_variables(self) -> bool:
        return not self._reuses and (self.is_main_training_tower or bool(self._vs_name))

    def _keys_to_freeze(self) -> frozenset[str]:
        return frozenset() if self.is_main_training_tower else _SUMMARY_KEYS


class PredictTowerContext(BaseTowerContext):
    """A tower for inference. It keeps neither summaries nor update ops."""

    _is_training = False

    @property
    def is_main_training_tower(self) -> bool:
        return False

    @property
    def has_own_variables(self) -> bool:
        return not self._reuses

    def _keys_to_freeze(self) -> frozenset[str]:
        return _SUMMARY_KEYS | {GraphKeys.UPDATE_OPS}


def TowerContext(tower_name: str, is_training: bool, vs_name: str = "") -> BaseTowerContext:
    """The main training tower, or a tower for inference."""
    return (TrainTowerContext if is_training else PredictTowerContext)(tower_name, vs_name)


def get_current_tower_context() -> BaseTowerContext | None:
    """The calling thread's tower, if it is in one."""
    return run.context if (run := modes.tower.get()) else None


def _note_parameter(module: nn.Module, name: str, parameter: torch.Tensor | None) -> None:
    """Layers of torch.nn make trainables too, without `get_variable`."""
    run = modes.tower.get()
    if run and parameter is not None and module is not get_default_session()._store:
        path = join_path(scopes.get_variable_scope().name, f"{type(module).__name__}.{name}")
        run.new_parameters.append((path, parameter))


nn.modules.module.register_module_parameter_registration_hook(_note_parameter)
