"""The value of a tensor array or a tensor list."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

_PAGE = 256  # places


@dataclass(frozen=True)
class Elements:
    """It never changes. A write makes a new one, which shares all pages but one with it.

    So a loop that fills an array does not copy the array at each turn.
    """

    size: int
    #: Whether the limits apply to it.
    guarded: bool = False
    #: That of the zeros in the places that were never written. A size may be unknown.
    shape: Any = None
    nbytes: int = 0
    pages: Mapping[int, Mapping[int, Tensor]] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.size

    def get(self, index: int) -> Tensor | None:
        return self.pages.get(index // _PAGE, {}).get(index)

    def items(self) -> Iterator[tuple[int, Tensor]]:
        """The places that have been written."""
        return (pair for page in self.pages.values() for pair in page.items())

    def written(self, values: Mapping[int, Tensor]) -> "Elements":
        changed: dict[int, dict[int, Tensor]] = {}
        shape, nbytes = self.shape, self.nbytes
        for index, x in values.items():
            if (number := index // _PAGE) not in changed:
                changed[number] = dict(self.pages.get(number, {}))
            old, changed[number][index] = self.get(index), x
            shape, nbytes = x.shape, nbytes + x.nbytes - (0 if old is None else old.nbytes)
        return Elements(self.size, self.guarded, shape, nbytes, {**self.pages, **changed})

    def resized(self, size: int) -> "Elements":
        pages, nbytes = dict(self.pages), self.nbytes
        cut = range(size // _PAGE, (self.size - 1) // _PAGE + 1) if size < self.size else ()
        for number in cut:
            page = pages.pop(number, {})
            nbytes -= sum(x.nbytes for index, x in page.items() if index >= size)
            pages[number] = {index: x for index, x in page.items() if index < size}
        return replace(self, size=size, nbytes=nbytes, pages=pages)
