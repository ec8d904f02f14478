"""What `propose_mapping` gives, and `restore` takes as its mapping."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any, Self

import numpy as np

from torchtfutil.base.errors import Error, counted, listing, printable


class Proposal(dict[str, str | None]):
    """A dict from stored names to a module's, for `mapping=`. It prints as Python, to be kept.

    `doubts` has, for each stored name whose place is a guess, the others that would fit there.
    `missing` are the module's variables that nothing fits, and `unused` the stored ones that seem
    to belong to the network and fit nothing. `transpose` and `reshape` are for layers of your own,
    and `restore` takes them with the mapping.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.doubts: dict[str, list[str]] = {}
        self.missing: list[str] = []
        self.unused: list[str] = []
        self.transpose: dict[str, Any] = {}
        self.reshape: dict[str, tuple[int, ...]] = {}
        self.notes: list[str] = []

    def accept(self) -> Self:
        """Say that you have read the guesses, and that they are right. Gives the proposal."""
        self.doubts = {}
        return self

    def _require_settled(self) -> None:
        if self.doubts:
            raise Error(f"{self._guesses()} Nothing was copied.")

    def _guesses(self) -> str:
        places = (
            f"{self.get(k)} ({k} or {listing(others, 2)})" for k, others in self.doubts.items()
        )
        return (
            f"The proposed mapping guesses at {counted(len(self.doubts), 'variable')}: "
            f"{listing(places, 3)}. {' '.join(self.notes)} Read it with print(mapping), correct it "
            "as you would any dict, and call mapping.accept()."
        )

    def _reshapes(self) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
        return {name: methodcaller("reshape", shape) for name, shape in self.reshape.items()}

    def __repr__(self) -> str:
        lines = [*(f"# {note}" for note in self.notes), "mapping = {"]
        for stored, name in self.items():
            others = self.doubts.get(stored)
            guess = f"  # a guess: or {listing(others, 3)}" if others else ""
            lines.append(f"    {stored!r}: {name!r},{guess}")
        lines.append("}")
        entries = {
            "transpose": [f"{name!r}: {order}" for name, order in self.transpose.items()],
            "transform": [f"{k!r}: lambda x: x.reshape({to})" for k, to in self.reshape.items()],
        }
        for title, own in entries.items():
            lines += [f"{title} = {{", *(f"    {each}," for each in own), "}"] if own else []
        lines += [f"# Nothing stored fits {name}." for name in self.missing]
        lines += [f"# Nothing in the module takes {name}." for name in self.unused]
        return "\n".join(map(printable, lines))
