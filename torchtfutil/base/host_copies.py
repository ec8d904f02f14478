"""The host's copies of the small variables, such as `lod`, that choose what a GPU is to compute.

Reading one back waits for the GPU. A copy saves that, but only a version counter says that it is
still right, and the counter misses a write through `.data`. So a copy is used only if someone has
promised not to write that way, or as a guess that is checked before any result is handed out.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

import torch

from torchtfutil.base import torch_internals
from torchtfutil.base.draws import repeatable_draws
from torchtfutil.base.errors import Error
from torchtfutil.base.transfers import Download, upload

Result = TypeVar("Result")
MAX_ELEMENTS = 16


@dataclass
class _Copy:
    stamp: Hashable
    value: torch.Tensor
    is_doubted: bool = False


# By storage, since torch cannot swap a tensor that has a weak reference.
_copies: weakref.WeakKeyDictionary[torch.UntypedStorage, _Copy] = weakref.WeakKeyDictionary()


class Guesses:
    """The copies that a computation has used, and what it takes to undo that computation."""

    def __init__(self) -> None:
        self._checks: dict[int, tuple[torch.Tensor, torch.Tensor, Download]] = {}
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def add(self, variable: torch.Tensor, copy: torch.Tensor) -> None:
        if id(copy) not in self._checks:
            self._checks[id(copy)] = variable, copy, Download([variable])

    def keep(self, written: Iterable[torch.Tensor]) -> None:
        for x in written:
            if id(x) not in self._originals:
                self._originals[id(x)] = x, x.detach().clone()

    def were_right(self) -> bool:
        """This does not wait, once any later result has come from the same GPUs."""
        checks = self._checks.values()
        return all(torch.equal(copy, actual.wait()[0]) for _, copy, actual in checks)

    def undo(self) -> None:
        doubt(variable for variable, _, _ in self._checks.values())
        for variable, value in self._originals.values():
            variable.detach().copy_(value)


#: Set by code that owns the networks, and makes no unrecorded changes to their small variables.
are_trusted = ContextVar("are_trusted", default=False)
#: Set around a call that `guessing` can make again.
guesses: ContextVar[Guesses | None] = ContextVar("guesses", default=None)


def guessing(compute: Callable[[Guesses | None], Result], device: torch.device) -> Result:
    """What `compute` gives. If it has guessed wrong, it is undone and called without guesses."""
    made = Guesses()
    with repeatable_draws(device) as rewind:
        try:
            result = compute(made)
            if made.were_right():
                return result
            del result
        except Error:  # the wrong branch may not fit the inputs
            if made.were_right():
                raise
        made.undo()
        rewind()
        return compute(None)


def values_of(variables: Sequence[torch.Tensor], is_frozen: bool) -> list[torch.Tensor]:
    """On the host, after one wait at the most.

    Pass the variables themselves: an alias from `.data` has a version counter of its own.
    """
    made = guesses.get()
    may_use_copies = made is not None or is_frozen or are_trusted.get()
    copies = [x for x in map(_copy_of, variables) if x is not None] if may_use_copies else []
    if len(copies) == len(variables) and (made or not any(x.is_doubted for x in copies)):
        if made is not None:
            for variable, copy in zip(variables, copies, strict=True):
                made.add(variable, copy.value)
        return [x.value for x in copies]
    stamps = [can_be_copied(x) and _stamp(x) for x in variables]
    values = Download(variables).wait()
    for variable, stamp, value in zip(variables, stamps, values, strict=True):
        if stamp:  # from before the wait, during which another thread may have written
            _copies[variable.untyped_storage()] = _Copy(stamp, value)
    return values


def write(variable: torch.Tensor, value: torch.Tensor) -> None:
    """`variable.copy_(value)`. For a small variable, neither this nor its next use waits."""
    if variable.is_cpu or not value.is_cpu or variable.numel() > MAX_ELEMENTS:
        variable.copy_(value)
        return
    value = value.detach().to(variable.dtype, copy=True)
    variable.copy_(upload(value, variable.device))
    _note(variable, value)


def doubt(variables: Iterable[torch.Tensor]) -> None:
    """They may have been written through `.data`, so from now on their copies are only guesses."""
    for copy in filter(None, map(_copy_of, variables)):
        copy.is_doubted = True


def undoubted(variable: torch.Tensor) -> torch.Tensor | None:
    """Its copy, if it has one. Only for a caller that rules out writes through `.data`."""
    found = _copy_of(variable)
    return None if found is None or found.is_doubted else found.value


def can_be_copied(x: torch.Tensor) -> bool:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return is_plain and not (x.is_cpu or x.is_inference())  # those count no versions


def _stamp(x: torch.Tensor) -> Hashable:
    return id(x), x.storage_offset(), x.shape, x.dtype, torch_internals.version(x)


def _note(variable: torch.Tensor, value: torch.Tensor) -> None:
    if can_be_copied(variable):
        _copies[variable.untyped_storage()] = _Copy(_stamp(variable), value)


def _copy_of(variable: torch.Tensor) -> _Copy | None:
    found = _copies.get(variable.untyped_storage()) if can_be_copied(variable) else None
    return found if found and found.stamp == _stamp(variable) else None
