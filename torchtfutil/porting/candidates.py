"""Which stored variables could fill each of a module's, from shapes, names and order alone."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from torch import nn

from torchtfutil.base.names import enclosing_scopes
from torchtfutil.checkpoints import name_pairs
from torchtfutil.checkpoints.axes import Axes, Shape, long_axes, rival_orders
from torchtfutil.checkpoints.torch_layers import ENDINGS, Destination
from torchtfutil.checkpoints.value_sources import Opened
from torchtfutil.checkpoints.variable_table import tensorflow_variables

_ROLE_WORDS = {x for words in ENDINGS.values() for each in words for x in re.split("[_/]", each)}


class Choice(NamedTuple):
    """A stored variable, the shape to give it, and for a layer of the user's its order of axes."""

    name: str
    shape: Shape
    axes: Axes | None = None


Picks = dict[Destination, Choice]


class Candidates:
    """A variable's *siblings* are the others of its layer, and `beside` are their stored names.

    `stored_names` leads from a graph's names for its variables to the stored ones.
    """

    def __init__(self, module: nn.Module, opened: Opened, stored_names: Mapping[str, str]) -> None:
        sources, spare = name_pairs.list_sources(opened.reader, lambda x: x, None, opened.scope)
        sources = [each for each in sources if each.key not in spare]
        if not opened.origin:  # a network lists its variables in the order of their making
            sources.sort(key=lambda each: _natural_order(each.renamed))
        #: The reader's key and the shape for each stored name, in the likeliest order.
        self.keys = {each.renamed: each.key for each in sources}
        self.shapes = {name: opened.reader.tensors[key].shape for name, key in self.keys.items()}
        #: The module's variables. A run puts them in the order of their use.
        self.order = [x for x in tensorflow_variables(module, self.shapes) if not x.is_optional]
        #: The stored variables that the original uses, with their places in its run.
        self.running: dict[str, int] = {}
        self._places = {name: place for place, name in enumerate(self.keys)}
        # Keras 3 only numbers what it stores, so there the graph's name says layer and role.
        numbered = {k: own for own, k in stored_names.items() if k.rpartition("/")[2].isdigit()}
        telling = {name: numbered.get(name, name) for name in self.keys}
        self._scopes = {name: telling[name].rpartition("/")[0] for name in self.keys}
        self._words = {name: _layer_words(telling[name]) for name in self.keys}
        self._layer_sizes = Counter(self._words.values())
        self._layers = defaultdict[tuple[str, str], list[Destination]](list)
        for each in self.order:
            self._layers[each.scope, each.cell].append(each)
        #: All that fit in shape. Only a run can show that one is right in spite of its name.
        self.choices = {each: _choices(each, self.shapes) for each in self.order}
        #: The names of those that fit in role too.
        self.names = {
            each: list(
                dict.fromkeys(x.name for x in choices if each.may_be_called(telling[x.name]))
            )
            for each, choices in self.choices.items()
        }
        # The pairs that `restore` makes by itself.
        named = {k: x.renamed for k, x in name_pairs.pair(self.order, sources, {}).items()}
        self._named = {x: named[x.name] for x in self.order if named.get(x.name) in self.names[x]}
        for each in (x for x in self.order if x.role and not x.is_kernel):
            beside = [name for other in self._siblings(each) for name in self.names[other]]
            self.names[each] = self._fitting(each, self.names[each], beside)

    def guess(self, pinned: Picks) -> Picks:
        """The likeliest choice for each variable that has one left."""
        picks, previous = dict(pinned), ""
        sure = self.settled({x: choice.name for x, choice in pinned.items()})
        taken = set(sure.values())
        for variable in sorted(self.order, key=_may_be_absent):
            if variable not in picks:
                beside = [picks[x].name for x in self._siblings(variable) if x in picks]
                free = [name for name in self.names[variable] if name not in taken]
                if variable in sure:
                    best = sure[variable]
                elif left := self._fitting(variable, free, beside):
                    best = max(left, key=partial(self._merit, variable, beside, previous))
                else:
                    continue
                picks[variable] = next(x for x in self.choices[variable] if x.name == best)
            previous = picks[variable].name
            taken.add(previous)
        return {each: picks[each] for each in self.order if each in picks}

    def _merit(
        self, variable: Destination, beside: list[str], previous: str, name: str
    ) -> tuple[int, ...]:
        """The strongest sign comes first. `previous` is what the variable before this one got."""
        word_pairs = itertools.product(_layer_words(variable.name), self._words[name])
        siblings = sum(self._is_same_layer(name, other) for other in beside)
        shared_scopes = set(enclosing_scopes(name)).intersection(enclosing_scopes(previous))
        shared_words = {ours for ours, theirs in word_pairs if _is_alike(ours, theirs)}
        place = self.running.get(name, self._places[name])
        return siblings, name in self.running, len(shared_scopes), len(shared_words), -place

    def settled(self, known: Mapping[Destination, str]) -> dict[Destination, str]:
        """`known`, and the pairs that follow from it and from the names, with nothing guessed."""
        sure = self._named | dict(known)
        is_overruled = any(sure[variable] != name for variable, name in self._named.items())
        if is_overruled or len(set(sure.values())) < len(sure):
            sure = dict(known)  # one name has misled, so the others may too
        while True:
            taken = set(sure.values())
            left = {x: self._left(x, sure, taken) for x in self.order if x not in sure}
            only = {x: names[0] for x, names in left.items() if len(names) == 1}
            claims, count = Counter(only.values()), len(sure)
            for variable, name in only.items():  # each may rule out the choice of its sibling
                if claims[name] == 1 and self._left(variable, sure, taken) == [name]:
                    sure[variable] = name
            if len(sure) == count:
                return sure

    def _left(
        self, variable: Destination, sure: Mapping[Destination, str], taken: set[str]
    ) -> list[str]:
        """The names that it may still get. Those nearest to its siblings' rule out the others."""
        beside = [sure[each] for each in self._siblings(variable) if each in sure]
        left = self._fitting(variable, [x for x in self.names[variable] if x not in taken], beside)
        if not variable.role:
            return left
        in_layer = [x for x in left if any(self._is_same_layer(x, other) for other in beside)]
        in_scope = [x for x in left if self._scopes[x] in self._scopes_of(beside)]
        return in_layer or in_scope or left

    def _fitting(self, variable: Destination, names: list[str], beside: list[str]) -> list[str]:
        """One of torch's layers takes nothing from a stored layer other than its siblings'."""
        if not (variable.role and beside):
            return names
        layers, scopes = {self._words[x] for x in beside}, self._scopes_of(beside)
        return [
            x
            for x in names
            if self._words[x] in layers
            or self._scopes[x] in scopes
            or self._layer_sizes[self._words[x]] == 1
        ]

    def _scopes_of(self, names: list[str]) -> set[str]:
        return {self._scopes[name] for name in names} - {""}

    def _siblings(self, variable: Destination) -> list[Destination]:
        return [x for x in self._layers[variable.scope, variable.cell] if x is not variable]

    def _is_same_layer(self, a: str, b: str) -> bool:
        return self._words[a] == self._words[b]


def _natural_order(name: str) -> list[str]:
    """`conv2d`, `conv2d_2`, `conv2d_10`: most likely the order in which they were made."""
    return [re.sub("[0-9]+", lambda number: number[0].zfill(12), x) for x in name.split("/")]


def _layer_words(name: str) -> tuple[str, ...]:
    """They are equal for `conv/kernel` and `conv/bias`, and for `w1` and `b1`."""
    return tuple(x for x in re.findall("[a-z]+|[0-9]+", name.lower()) if x not in _ROLE_WORDS)


def _is_alike(a: str, b: str) -> bool:
    """Numbers say nothing, since one side may count from 0 and the other from 1."""
    short, long = sorted((a, b), key=len)
    return a.isalpha() and (a == b or (len(short) > 2 and long.startswith(short)))


def _may_be_absent(variable: Destination) -> bool:
    """A buffer of the user's own, or a weight norm's lengths, get only what the others leave."""
    is_own_buffer = not (variable.role or isinstance(variable.variable, nn.Parameter))
    return is_own_buffer or variable.attribute in ("weight_g", "original0")


def _choices(variable: Destination, stored: Mapping[str, Shape]) -> list[Choice]:
    """One with more or fewer axes of size 1 counts only if nothing suits as it is."""
    counts = set(map(math.prod, variable.shapes))
    alike = {name: shape for name, shape in stored.items() if math.prod(shape) in counts}
    found = [each for name, shape in alike.items() for each in _layouts(variable, name, shape)]
    if not any(variable.may_be_called(each.name) for each in found):
        for name, shape in alike.items():
            if len(shape) != len(variable.shapes[0]):
                found += _reshaped(variable, name, shape)
    return found


def _layouts(variable: Destination, name: str, shape: Shape) -> list[Choice]:
    if not variable.has_known_layout:
        return [Choice(name, shape, axes) for axes in _orders(shape, variable.shape)]
    is_torchs = variable.is_called_as_in_torch(name) and not variable.form
    fits = shape == variable.shape if is_torchs else shape in variable.shapes
    return [Choice(name, shape)] if fits else []


def _reshaped(variable: Destination, name: str, shape: Shape) -> Iterator[Choice]:
    """A kernel of the user's own may have axes of size 1 in front, and be transposed as well."""
    added, wanted = len(variable.shape) - len(shape), variable.shapes[0]
    is_own_kernel = not variable.has_known_layout and len(shape) > 1
    if is_own_kernel and added > 0 and set(variable.shape[:added]) == {1}:
        for axes in _orders(shape, variable.shape[added:]):
            yield Choice(name, (1,) * added + shape, (*range(added), *(added + x for x in axes)))
    elif long_axes(shape) == long_axes(wanted):
        yield Choice(name, wanted, None if variable.has_known_layout else tuple(range(len(wanted))))


def _orders(stored: Shape, wanted: Shape) -> list[Axes]:
    """Each order of axes that gives the wanted shape, and other values than the earlier ones."""
    orders = rival_orders(stored, wanted, harmless_too=stored != wanted)
    if stored == wanted:
        orders.append(tuple(range(len(stored))))
    by_effect: dict[Axes, Axes] = {}
    for axes in orders:
        by_effect.setdefault(tuple(x for x in axes if stored[x] > 1), axes)
    return list(by_effect.values())
