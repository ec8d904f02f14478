"""An optimizer's groups of variables with their settings, as torch's schedulers know them."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import nn

from torchtfutil.base.errors import Error, counted, listing
from torchtfutil.base.structures import leaves
from torchtfutil.state.session import current_value
from torchtfutil.training.gradient_lists import Tensors, distinct, has_names, named_variables
from torchtfutil.training.update_rules import AdamOptimizer, UpdateRule

Group = dict[str, Any]
_MEMBERS = ("params", "param_names")
# A group that has been through one of torch's schedulers has these.
_OF_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")
_BETAS = ("beta1", "beta2")


@dataclass
class _Origin:
    group: Group
    source: Mapping[str, Any]  # the user's dict
    settings: Group  # what that said when it was last read


class ParameterGroups:
    """Until it is given groups, there is one, which every variable joins."""

    def __init__(self, title: str, kind: Any, rate: Any, settings: dict[str, Any]) -> None:
        self._title, self._kind, self._is_rule = title, kind, issubclass(kind, UpdateRule)
        if self._is_rule:
            self.defaults = {"lr": rate} | self._renamed(kind.checked(settings), {})
        else:  # only an instance knows a class's defaults
            sample = kind([nn.Parameter(torch.zeros(1, 1))], lr=1e-3, **settings)
            self.defaults = sample.defaults | {"lr": rate}
        self.groups: list[Group] = [{"params": [], **self.defaults}]
        self._origins: list[_Origin] = []
        self._is_scheduled = False
        self._early_state: list[Group] | None = None  # loaded before the groups were given
        self._members: list[Tensors] = []
        self._lists: list[Tensors] = []  # the groups' own, of which those are copies
        self._numbers: dict[torch.Tensor, int] = {}

    def take(self, given: Any) -> Any:
        """If `given` is a list of groups, follow it and return their variables. Else, `given`."""
        given = _unpaired(list(given) if isinstance(given, Iterator) else given)
        if not (isinstance(given, list | tuple) and given and isinstance(given[0], Mapping)):
            return given
        if given is self.groups:
            return self.variables()
        known = [] if self._is_blank() else list(self.groups)
        if len(given) < len(known):
            raise Error(f"{self._title} has {len(known)} groups, but was now given {len(given)}.")
        parts = list(map(self._read, given))
        self._require_disjoint([*(named.values() for named, _ in parts)], known)
        for index, (source, (named, settings)) in enumerate(zip(given, parts, strict=True)):
            if index >= len(known):
                self._append(source, named, settings)
            elif source is not known[index]:
                _join(known[index], named)
                self._origin(known[index]).source = source
        self.load(self._early_state)
        return _joined([pair for named, _ in parts for pair in named.items()])

    def add(self, source: Any) -> None:
        named, settings = self._read(source)
        self._require_disjoint([named.values(), *self.members()], [])
        self._append(source, named, settings)
        self.load(self._early_state)

    def start_with(self, given: Any) -> None:
        given = self.take(given)
        self.admit(named_variables(given, self._title), has_names(given))

    def require_place(self, named: Mapping[str, torch.Tensor]) -> None:
        """Once the user has made groups, each trained variable must be in one."""
        if not self._origins:
            return
        self.members()
        if lost := [k for k, v in named.items() if v not in self._numbers and v.requires_grad]:
            raise Error(
                f"{self._title} has no parameter group for {listing(map(str, lost))}. Give them "
                "one with add_param_group, or leave them out of register_gradients."
            )

    def admit(self, named: Mapping[str, torch.Tensor], are_names: bool) -> None:
        """Until then, all join the only group."""
        if not self._origins and not set(map(id, self.groups[0]["params"])).issuperset(
            map(id, named.values())
        ):
            _join(self.groups[0], _keyed(named, are_names))

    def variables(self) -> Any:
        """All groups' variables: a dict if each has a name of its own, and otherwise a list."""
        return _joined([pair for group in self.groups for pair in _named(group).items()])

    def members(self) -> list[Tensors]:
        """Each group's variables. It is the same list for as long as they are the same."""
        live = [each["params"] for each in self.groups]
        has_same_sizes = list(map(len, live)) == list(map(len, self._members))
        if not (has_same_sizes and all(map(operator.is_, live, self._lists))):
            self._lists, self._members = live, list(map(list, live))
            self._numbers = {x: i for i, each in enumerate(self._members) for x in each}
        return self._members

    def numbers(self, variables: Tensors) -> list[int | None]:
        self.members()
        return list(map(self._numbers.get, variables))

    def rate(self) -> Any:
        return next(iter(self._with_default_rate()), self.defaults)["lr"]

    def set_rate(self, rate: Any) -> None:
        if not (groups := self._with_default_rate()):
            raise Error(f"Each group of {self._title} has its own rate. Set param_groups[i]['lr'].")
        for each in (self.defaults, *groups):
            each["lr"] = rate

    def note_scheduler(self) -> None:
        if any(callable(each["lr"]) for each in self.groups):
            raise Error(
                f"The learning rate of {self._title} is a function, so a scheduler cannot set it. "
                "Give it a number, and give the function to a LambdaLR as the factor."
            )
        self._unshare_rates()
        self._is_scheduled = True

    def current(self) -> list[Group]:
        """Each group's settings for a step. Functions and tensors are read here, once."""
        self._require_fit(self._early_state)
        self._early_state = None
        for origin in self._origins:
            self._follow(origin)
        return list(map(self._values, self.groups))

    def state(self) -> list[Group] | None:
        """The settings, if a scheduler or the user has been at work on the groups."""
        if self._early_state is not None:
            return self._early_state
        if not (self._is_scheduled or any(map(self._was_changed, self.groups))):
            return None
        return [{k: v for k, v in _settings(x).items() if _is_data(v)} for x in self.groups]

    def check(self, state: list[Group] | None) -> None:
        if not self._is_blank():
            self._require_fit(state)

    def load(self, state: list[Group] | None) -> None:
        self._early_state = state
        if state is None or len(state) != len(self.groups):
            return
        if len({float(each["lr"]) for each in state if "lr" in each}) > 1:
            self._unshare_rates()
        for group, stored in zip(self.groups, state, strict=True):
            for key, value in stored.items():
                if torch.is_tensor(own := group.get(key)):  # the user may hold it
                    own.detach().copy_(torch.as_tensor(value, dtype=own.dtype))
                elif _is_data(own):
                    group[key] = value
        if not self._is_blank():
            self._early_state = None

    def _unshare_rates(self) -> None:
        """A rate that is a tensor is written in place, so each group needs its own."""
        for index, group in enumerate(self.groups):
            rate = group["lr"]
            if torch.is_tensor(rate) and any(rate is each["lr"] for each in self.groups[:index]):
                group["lr"] = rate.clone()

    def _is_blank(self) -> bool:
        return not self._origins and not any(each["params"] for each in self.groups)

    def _read(self, source: Any) -> tuple[dict[Any, torch.Tensor], Group]:
        """A group's variables, by name or else by number, and its settings."""
        if not (isinstance(source, dict) and "params" in source):
            raise Error(f"Each parameter group of {self._title} must be a dict with 'params'.")
        if isinstance(source["params"], Iterator):  # it may be given again in the next step
            source["params"] = list(source["params"])
        given = source["params"]
        if isinstance(given, set):
            raise Error(f"Give {self._title} a list, not a set, whose order changes between runs.")
        if isinstance(given := _unpaired(given), list | tuple | Mapping) and not given:
            return {}, self._checked(source)
        return _keyed(named_variables(given, self._title), has_names(given)), self._checked(source)

    def _checked(self, source: Mapping[str, Any]) -> Group:
        settings = self._renamed(_settings(source), self.defaults)
        # As in torch, a group may carry notes. But a setting that the rule lacks is a mistake.
        known = (*self.defaults, *_OF_SCHEDULERS)
        unknown = [k for k, v in settings.items() if k not in known and not isinstance(v, str)]
        if self._is_rule and unknown:
            raise Error(
                f"A group of tf.train.{self._kind.__name__} has no setting {unknown[0]!r}. It "
                f"takes {listing(['lr', *self._kind.SETTINGS])}."
            )
        return settings

    def _renamed(self, settings: Group, others: Group) -> Group:
        """Schedulers look for `lr` and `betas`. A beta that is not given comes from `others`."""
        if "learning_rate" in settings:
            settings["lr"] = settings.pop("learning_rate")
        if self._kind is AdamOptimizer and not settings.keys().isdisjoint(_BETAS):
            betas = (others | settings).get("betas", (None, None))
            settings["betas"] = tuple(map(settings.pop, _BETAS, betas))
        return settings

    def _require_disjoint(self, parts: list[Iterable[torch.Tensor]], known: list[Group]) -> None:
        """`known` are the groups that the first of `parts` add to."""
        numbers = {id(x): i for i, group in enumerate(known) for x in group["params"]}
        for index, part in enumerate(parts):
            if any(numbers.setdefault(id(each), index) != index for each in part):
                raise Error(
                    f"{self._title} was given a variable in two parameter groups. Each stays in "
                    "the group that it first had."
                )

    def _append(self, source: Any, named: dict[Any, torch.Tensor], settings: Group) -> None:
        if self._is_blank():
            if self._is_scheduled or (not self._early_state and self._was_changed(self.groups[0])):
                raise Error(
                    f"{self._title} gets its groups only now, after a scheduler or your code has "
                    "set its param_groups. Give them when you make it: Optimizer(params=groups)."
                )
            self.groups.clear()
        group = {"params": [], **self.defaults, **settings}
        _join(group, named)
        self.groups.append(group)
        self._origins.append(_Origin(group, source, settings))

    def _origin(self, group: Group) -> _Origin:
        if not (found := [each for each in self._origins if each.group is group]):
            self._origins += (found := [_Origin(group, {}, {})])
        return found[0]

    def _given(self, group: Group) -> Group:
        return next((each.settings for each in self._origins if each.group is group), {})

    def _follow(self, origin: _Origin) -> None:
        """Only what the user has changed in their dict, or it would undo a scheduler's work."""
        earlier, origin.settings = origin.settings, self._checked(origin.source)
        origin.group |= {k: v for k, v in origin.settings.items() if not _same(v, earlier.get(k))}

    def _with_default_rate(self) -> list[Group]:
        return [each for each in self.groups if "lr" not in self._given(each)]

    def _was_changed(self, group: Group) -> bool:
        start = self.defaults | self._given(group)
        return not all(_same(value, start.get(key)) for key, value in _settings(group).items())

    def _values(self, group: Group) -> Group:
        settings = self.defaults | _settings(self._renamed(group, self.defaults))
        rate = {"lr": current_value(settings["lr"], "learning_rate")}
        if not self._is_rule:
            return settings | rate
        settings |= dict(zip(_BETAS, settings.get("betas", ()), strict=False))
        return rate | {name: current_value(settings[name], name) for name in self._kind.SETTINGS}

    def _require_fit(self, state: list[Group] | None) -> None:
        if state is not None and len(state) != len(self.groups):
            raise Error(
                f"The state for {self._title} has {counted(len(state), 'parameter group')}, not "
                f"{len(self.groups)}. Give it the groups that it had when the state was saved."
            )


def _settings(group: Mapping[str, Any]) -> Group:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (isinstance(a, Real | str) and not torch.is_tensor(b) and a == b)


def _is_data(value: Any) -> bool:
    return not any(map(callable, leaves(value)))


def _unpaired(given: Any) -> Any:
    """torch also takes pairs of a name and a variable, as `named_parameters` gives them."""
    if not (isinstance(given, list | tuple) and given):
        return given
    if not all(isinstance(each, tuple) and len(each) == 2 for each in given):
        return given
    return dict(given) if len(dict(given)) == len(given) else [each for _, each in given]


def _keyed(named: Mapping[str, torch.Tensor], are_names: bool) -> dict[Any, torch.Tensor]:
    return {str(k) if are_names else i: v for i, (k, v) in enumerate(named.items())}


def _named(group: Group) -> dict[Any, torch.Tensor]:
    names = group.get("param_names", ())
    is_named = len(set(names)) == len(group["params"])
    return dict(
        zip(names, group["params"], strict=True) if is_named else enumerate(group["params"])
    )


def _join(group: Group, named: dict[Any, torch.Tensor]) -> None:
    """Add the variables that the group lacks. As in torch, it has names for all or for none."""
    held = set(map(id, group["params"]))
    if new := {v: k for k, v in named.items() if id(v) not in held}:
        names = [*group.pop("param_names", ()), *filter(_is_name, new.values())]
        group["params"] += new
        if len(names) == len(group["params"]):
            group["param_names"] = names


def _is_name(key: Any) -> bool:
    return isinstance(key, str)


def _joined(pairs: list[tuple[Any, torch.Tensor]]) -> Any:
    named = {key: each for key, each in pairs if _is_name(key)}
    return named if len(named) == len(pairs) else distinct(each for _, each in pairs)
