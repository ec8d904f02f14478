"""Access to the tensors of a tower after it has run."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torchtfutil.base.dotted_names import read_only
from torchtfutil.base.errors import Error, counted, listing, suggestion
from torchtfutil.towers.contexts import BaseTowerContext
from torchtfutil.towers.named_tensors import network_variables, plain_name


class NotFound(Error, KeyError):
    __str__ = Error.__str__  # KeyError would put the message in quotes


class _NoSuchIndex(Error, IndexError):
    pass


class TowerTensorHandle:
    """The inputs, outputs, named tensors and variables of one call of a tower function."""

    inputs: Sequence[Any] = read_only("_inputs", "The tensors that the tower function was given.")
    outputs: Any = read_only("_outputs", "What the tower function returned.")
    input, output = inputs, outputs  # tensorpack's older names
    vs_name: str = read_only("_ctx.vs_name", "The tower's variable scope.")
    ns_name: str = read_only("_ctx.ns_name", "The tower's name scope, which is its name.")
    is_training: bool = read_only("_ctx.is_training", "Whether it is a training tower.")

    def __init__(
        self,
        ctx: BaseTowerContext,
        inputs: Sequence[Any],
        outputs: Any,
        input_signature: Sequence[Any] | None = None,
    ) -> None:
        if input_signature is not None and len(input_signature) != len(inputs):
            expected = counted(len(input_signature), "tensor")
            raise Error(f"inputs must hold {expected}, as input_signature does, not {len(inputs)}.")
        self._ctx, self._contents = ctx, ctx._contents()
        self._named_inputs = {
            x.name: y for x, y in zip(input_signature or (), inputs, strict=False)
        }
        self._inputs, self._outputs = inputs, outputs

    def get_tensor(self, name: str) -> torch.Tensor:
        """An input, a named tensor, an entry of a returned dict, or else a variable.

        `name` leaves out the tower's prefix. `identity` names a tensor, and a network names its
        outputs `NETWORK/OUTPUT`.
        """
        name, store = plain_name(name), self._contents.session._store
        known = {
            **(self.outputs if isinstance(self.outputs, Mapping) else {}),
            **_within(self.ns_name, store.variables()),
            **_within(self.ns_name, self._contents.additions.tensors),
            **self._named_inputs,
        }
        if name not in known:
            known |= self._variables()
        return self._found(name, known, "tensor or variable", " Name one with identity(x, name).")

    def get_tensors(self, names: Iterable[str]) -> list[torch.Tensor]:
        """`get_tensor` for each name."""
        return [self.get_tensor(name) for name in _several(names)]

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.get_tensor(name)

    def get_variable(self, name: str) -> torch.Tensor:
        """A variable, by its name without the tower's `vs_name` or by a network's global name."""
        return self._found(plain_name(name), self._variables(), "variable")

    def get_variables(self, names: Iterable[str]) -> list[torch.Tensor]:
        """`get_variable` for each name."""
        return [self.get_variable(name) for name in _several(names)]

    def get_collection(
        self, key: str | None = None, name: str | None = None, *, scope: Any = None
    ) -> list[Any]:
        """The items that this run of the tower added. `name` is another name for `key`.

        `scope` picks among them by their full names, as in `towers.get_collection`.
        """
        if key is not None and name is not None:
            raise Error("get_collection takes one key. Pass a scope as scope=.")
        if (key := key if name is None else name) is None:
            raise Error("get_collection needs the key of a collection.")
        return self._contents.collection(key, scope)

    def _variables(self) -> dict[str, torch.Tensor]:
        session = self._contents.session
        return network_variables(session) | _within(self.vs_name, session._store.variables())

    def _found(self, name: str, known: Mapping[str, Any], kind: str, advice: str = "") -> Any:
        if name not in known:
            hint = suggestion(name, map(str, known)) or advice
            raise NotFound(f"Tower {self.ns_name!r} has no {kind} {name!r}.{hint}")
        return known[name]


class TowerTensorHandles:
    """Handles by position, or by the name of their tower."""

    def __init__(self, handles: Iterable[TowerTensorHandle]) -> None:
        self._handles = list(handles)

    def __len__(self) -> int:
        return len(self._handles)

    def __iter__(self) -> Iterator[TowerTensorHandle]:
        return iter(self._handles)

    def __getitem__(self, name_or_index: str | int) -> TowerTensorHandle:
        if isinstance(name_or_index, numbers.Integral):
            if not -len(self) <= int(name_or_index) < len(self):
                count = counted(len(self), "tower")
                raise _NoSuchIndex(f"There is no tower {name_or_index} among {count}.")
            return self._handles[int(name_or_index)]
        by_name: dict[Any, TowerTensorHandle] = {each.ns_name: each for each in self}
        if not isinstance(name_or_index, str) or name_or_index not in by_name:
            known = listing(map(repr, by_name)) or "none"
            raise NotFound(f"There is no tower {name_or_index!r}. Those that have run: {known}.")
        return by_name[name_or_index]

    def training(self) -> "TowerTensorHandles":
        """The handles of the training towers."""
        return TowerTensorHandles(each for each in self if each.is_training)

    def inference(self) -> "TowerTensorHandles":
        """The handles of the towers for inference."""
        return TowerTensorHandles(each for each in self if not each.is_training)


def _within(scope: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    prefix = f"{scope}/" if scope else ""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _several(names: Iterable[str]) -> Iterable[str]:
    if isinstance(names, str):
        raise Error(f"names must be a list of names, not the one name {names!r}.")
    return names
