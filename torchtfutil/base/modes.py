"""What surrounds a computation in this thread: its tower, its mode, and whether it is a probe."""

import gc
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

Value = TypeVar("Value")


@dataclass
class Additions:
    """What one run of a tower has added to the session, or the code outside all towers."""

    # Key to token to an item and its name scope. It replaces an earlier one with the same token.
    collections: dict[str, dict[Hashable, tuple[Any, str]]] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # by full name


@dataclass
class TowerRun:
    """One pass through a tower's `with` block. Runs with one `key` are steps of one tower."""

    context: Any
    key: Hashable
    frozen_keys: frozenset[str]
    #: Session variables that earlier runs made. This run may ask for each once without `reuse`.
    unclaimed: set[str]
    additions: Additions = field(default_factory=Additions)
    #: The additions to frozen collections, which no other code sees.
    private: Additions = field(default_factory=Additions)
    new_variables: list[str] = field(default_factory=list)
    new_networks: list[Any] = field(default_factory=list)
    new_parameters: list[tuple[str, torch.Tensor]] = field(default_factory=list)


tower: ContextVar[TowerRun | None] = ContextVar("tower", default=None)
#: Set by a tower or a `Function`; it overrides the session's flag.
training: ContextVar[bool | None] = ContextVar("training", default=None)
#: True while a network runs on zeros, only to find its shapes and layers.
probing = ContextVar("probing", default=False)
#: While a network is built, its device. A network that its code makes belongs there too.
building_on: ContextVar[torch.device | None] = ContextVar("building_on", default=None)


@contextmanager
def holding(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def collector_paused() -> Iterator[None]:
    """While a graph is built. Python would search it again and again for garbage that is not there.

    Only a thread that found the collector on turns it on again, so it is never left off.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
