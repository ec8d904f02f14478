"""What a pickle is read into: records of the objects that it asks for, none of them made yet."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pickle import UnpicklingError
from typing import Any


class NotPlain(UnpicklingError):
    """The pickle may be sound, but only trust opens it."""


@dataclass(eq=False)
class StoredNetwork:
    """A network's state, before any of its source has run."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


@dataclass(eq=False, frozen=True)
class Name:
    """A class or function that a pickle may name.

    `make` stands for calling it, and gets the pickled state first if it `takes_state`, and then
    a dict if it `takes_items`. `value` stands for the thing itself, as when `np.float32` is an
    argument.
    """

    title: str
    make: Callable[..., Any] | None = None
    takes_state: bool = False
    value: Any = None
    takes_items: bool = False
    max_arguments: int = 8

    def __call__(self, *args: Any) -> "Call":
        if self.make is None or len(args) > self.max_arguments:
            raise NotPlain(f"it calls {self.title} in a way that plain data does not")
        return Call(self, args)

    def __setstate__(self, state: Any) -> None:
        raise UnpicklingError(f"it gives a state to {self.title} itself")


class Call:
    """An object to be made. `items` are its members, or a dict's keys and values in turn."""

    __slots__ = ("args", "items", "name", "state")

    def __init__(self, name: Name, args: tuple[Any, ...] = (), items: Iterable[Any] = ()) -> None:
        self.name, self.args, self.items = name, args, list(items)
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        if not self.name.takes_state:
            raise UnpicklingError(f"{self.name.title} has no pickled state")
        self.state = None if state is self else state  # a dict that is its own `__dict__`

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items += key, value

    def add(self, member: Any) -> None:
        self.items.append(member)

    append = add
