"""The ways in which a port may take its original's inputs. Nothing declares which is right."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

_MOST_ORDERS = 24


class Feed(NamedTuple):
    """The arguments for a port. The last of `values` are passed as `keywords`.

    `names` are those of the original's inputs. In a feed that `is_swapped`, two inputs of one shape
    have changed places, so a port that needs it may have mixed them up.
    """

    values: Sequence[Any]
    keywords: Sequence[str] = ()
    names: Sequence[str] = ()
    is_swapped: bool = False

    @property
    def shapes(self) -> list[list[int]]:
        return [list(x.shape) for x in self.values if hasattr(x, "shape")]

    def call(self, module: nn.Module, *values: Any) -> Any:
        """With `values` in place of its own."""
        count = len(values) - len(self.keywords)
        return module(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))


def given_feed(module: nn.Module, module_inputs: Any) -> Feed:
    """A dict holds keywords, if `forward` has parameters of those names."""
    parameters = inspect.signature(module.forward).parameters
    if isinstance(module_inputs, Mapping) and module_inputs.keys() <= parameters.keys():
        return Feed(list(module_inputs.values()), list(module_inputs))
    return Feed(module_inputs if isinstance(module_inputs, tuple | list) else [module_inputs])


def possible_feeds(
    module: nn.Module, names: Sequence[str], inputs: Sequence[torch.Tensor]
) -> Iterator[Feed]:
    """The likeliest first: all inputs, in the expected order, with the channels first."""
    parameters = inspect.signature(module.forward).parameters.values()
    by_place = [x.name for x in parameters if x.kind < x.VAR_POSITIONAL]
    keywords = [x.name for x in parameters if x.kind is x.KEYWORD_ONLY and x.default is x.empty]
    takes_any = any(x.kind is x.VAR_POSITIONAL for x in parameters)
    most = len(inputs) if takes_any else min(len(by_place + keywords), len(inputs))
    counts = range(most, max(len(keywords), 1) - 1, -1)
    names = [name.rpartition("/")[2] for name in names]
    expected = _expected_order(names, by_place + keywords)
    orders = itertools.chain(
        *(itertools.combinations(expected, count) for count in counts),
        *(itertools.permutations(expected, count) for count in counts),
    )
    for order in dict.fromkeys(itertools.islice(orders, _MOST_ORDERS)):
        is_swapped = any(
            inputs[a].shape == inputs[b].shape and expected.index(a) > expected.index(b)
            for a, b in itertools.combinations(order, 2)
        )
        for values in _layouts([inputs[index] for index in order]):
            yield Feed(values, keywords, [names[index] for index in order], is_swapped)
    if not counts:
        yield Feed([])


def _expected_order(names: Sequence[str], parameters: list[str]) -> list[int]:
    """An input goes to the parameter of its name. The others keep their order."""
    named = {each: names.index(each) for each in parameters if each in names}
    others = (index for index in range(len(names)) if index not in named.values())
    placed = [named[each] if each in named else next(others, None) for each in parameters]
    return [index for index in placed if index is not None] + list(others)


def _layouts(inputs: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    rank = max(x.ndim for x in inputs)
    if rank > 2:
        for axis in (1, 2) if rank == 5 else (1,):  # a video may keep its time before its channels
            yield [x.movedim(-1, axis).contiguous() if x.ndim > 2 else x for x in inputs]
    yield inputs
