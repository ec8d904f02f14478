"""An optimizer's groups of variables with their settings, as torch's schedulers know them."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch import nn

from torchtfutil.base.errors import Error, counted, listing
from torchtfutil.base.structures import leaves
from torchtfutil.state.session import current_value
from torchtfutil.training.gradient_lists import Named, Tensors, as_named
from torchtfutil.training.update_rules import AdamOptimizer, UpdateRule

Group = dict[str, Any]
_MEMBERS = ("params", "param_names")
# A group that has been through one of torch's schedulers has these.
_OF_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")
_BETAS = ("beta1", "beta2")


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
        self._added: list[tuple[Group, Group]] = []  # each with the settings that it came with
        self._is_scheduled = False

    def start_with(self, given: Any) -> None:
        given = list(given) if isinstance(given, Iterator) else given
        if isinstance(given, list | tuple) and any(isinstance(x, Mapping) for x in given):
            for group in given:
                self.add(group)
        else:
            self.admit(*as_named(given, self._title))

    def add(self, group: Any) -> None:
        """As in torch, the dict itself becomes the group."""
        if not (isinstance(group, dict) and "params" in group):
            raise Error(f"Each parameter group of {self._title} must be a dict with 'params'.")
        if isinstance(group["params"], set):
            raise Error(f"Give {self._title} a list, not a set, whose order changes between runs.")
        settings = self._checked(group)
        named, has_names = as_named(group["params"], self._title, may_be_empty=True)
        if len(self._outside(named)) < len(named):
            raise Error(f"{self._title} was given a variable in two parameter groups.")
        if not (self._added or self._places()):
            if self._are_set():
                raise Error(
                    f"{self._title} gets its groups only after a scheduler, a state or your code "
                    "has set its param_groups. Give them first: Optimizer(params=groups)."
                )
            self.groups.clear()
        self._renamed(group, self.defaults).update(self.defaults | settings, params=[])
        if has_names:
            group["param_names"] = []
        _extend(group, named, has_names)
        self.groups.append(group)
        self._added.append((group, settings))

    def admit(self, named: Named, has_names: bool) -> None:
        """Until the user has made groups, variables join the only one."""
        if not self._added:
            _extend(self.groups[0], self._outside(named), has_names)

    def require_place(self, named: Named) -> None:
        """After that, each trained variable must be in one."""
        outside = self._outside(named) if self._added else {}
        if lost := [name for name, each in outside.items() if each.requires_grad]:
            raise Error(
                f"{self._title} has no parameter group for {listing(map(str, lost))}. Give them "
                "one with add_param_group, or leave them out of register_gradients."
            )

    def variables(self) -> Any:
        """All groups' variables: a dict if each has a name of its own, and otherwise a list."""
        variables = [each for group in self.groups for each in group["params"]]
        names = [each for group in self.groups for each in group.get("param_names", ())]
        are_named = len(set(names)) == len(names) == len(variables)
        return dict(zip(names, variables, strict=True)) if are_named else variables

    def numbers(self, variables: Tensors) -> list[int | None]:
        """Which group each is in."""
        return list(map(self._places().get, map(id, variables)))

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
        return list(map(self._values, self.groups))

    def state(self) -> list[Group] | None:
        """The settings, if a scheduler or the user has been at work on the groups."""
        if not self._are_set():
            return None
        return [{k: v for k, v in _settings(x).items() if _is_data(v)} for x in self.groups]

    def check(self, state: list[Group] | None) -> None:
        if state is not None and len(state) != len(self.groups):
            raise Error(
                f"The state for {self._title} has {counted(len(state), 'parameter group')}, not "
                f"{len(self.groups)}. First give it the groups that it had when that was saved."
            )

    def load(self, state: list[Group] | None) -> None:
        if state is None:
            return
        if len({float(each["lr"]) for each in state if "lr" in each}) > 1:
            self._unshare_rates()
        for group, stored in zip(self.groups, state, strict=True):
            for key, value in stored.items():
                if torch.is_tensor(own := group.get(key)):  # the user may hold it
                    own.detach().copy_(torch.as_tensor(value, dtype=own.dtype))
                elif _is_data(own):
                    group[key] = value

    def _places(self) -> dict[int, int]:
        """By a variable's id, the number of its group."""
        return {id(each): i for i, group in enumerate(self.groups) for each in group["params"]}

    def _outside(self, named: Named) -> Named:
        places = self._places()
        return {name: each for name, each in named.items() if id(each) not in places}

    def _unshare_rates(self) -> None:
        """A rate that is a tensor is written in place, so each group needs its own."""
        for index, group in enumerate(self.groups):
            rate = group["lr"]
            if torch.is_tensor(rate) and any(rate is each["lr"] for each in self.groups[:index]):
                group["lr"] = rate.clone()

    def _checked(self, group: Group) -> Group:
        settings = self._renamed(_settings(group), self.defaults)
        # As in torch, a group may carry notes. But a setting that the rule lacks is a mistake.
        known = (*self.defaults, *_OF_SCHEDULERS)
        unknown = [k for k, v in settings.items() if k not in known and not isinstance(v, str)]
        if self._is_rule and unknown:
            raise Error(
                f"A group of tf.train.{self._kind.__name__} has no setting {unknown[0]!r}. It "
                f"takes {listing(['lr', *self._kind.SETTINGS])}."
            )
        return settings

    def _renamed(self, group: Group, others: Group) -> Group:
        """Changes TensorFlow's names in place to `lr` and `betas`, which schedulers look for."""
        if "learning_rate" in group:
            group["lr"] = group.pop("learning_rate")
        if self._kind is AdamOptimizer and not group.keys().isdisjoint(_BETAS):
            betas = (others | group).get("betas", (None, None))  # for one that is not given
            group["betas"] = tuple(map(group.pop, _BETAS, betas))
        return group

    def _given(self, group: Group) -> Group:
        return next((settings for each, settings in self._added if each is group), {})

    def _with_default_rate(self) -> list[Group]:
        return [each for each in self.groups if "lr" not in self._given(each)]

    def _are_set(self) -> bool:
        """Whether there is a scheduler, or a setting is no longer what its group began with."""
        return self._is_scheduled or not all(
            _same(value, (self.defaults | self._given(group)).get(key))
            for group in self.groups
            for key, value in _settings(group).items()
        )

    def _values(self, group: Group) -> Group:
        settings = self.defaults | _settings(self._renamed(group, self.defaults))
        rate = {"lr": current_value(settings["lr"], "learning_rate")}
        if not self._is_rule:
            return settings | rate
        settings |= dict(zip(_BETAS, settings.get("betas", ()), strict=False))
        return rate | {name: current_value(settings[name], name) for name in self._kind.SETTINGS}


def _settings(group: Mapping[str, Any]) -> Group:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (isinstance(a, Real | str) and not torch.is_tensor(b) and a == b)


def _is_data(value: Any) -> bool:
    return not any(map(callable, leaves(value)))


def _extend(group: Group, named: Named, has_names: bool) -> None:
    """As in torch, a group has names for all its variables or for none."""
    new = {each: str(name) for name, each in named.items()}
    names = [*group.pop("param_names", ()), *(new.values() if has_names else ())]
    group["params"] += new
    if len(names) == len(group["params"]):
        group["param_names"] = names
