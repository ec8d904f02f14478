"""A child module for each layer of a traced network, so that hooks have somewhere to go."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from torch import nn

from torchtfutil.base import torch_internals
from torchtfutil.base.errors import Error, suggestion
from torchtfutil.base.names import join_path
from torchtfutil.base.pickled_names import pickled_by_name
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.blocks import GraphStore
from torchtfutil.state.variable_store import free_key

#: The hooked child that a running graph is calling, and what its `forward` must then compute.
pending: ContextVar[tuple[nn.Module, Callable[..., Any]] | None] = ContextVar(
    "pending", default=None
)


class Hooks(NamedTuple):
    """Which children of a network have hooks."""

    layers: tuple[str, ...]
    #: The name, whether it has hooks itself, and those inside it.
    components: tuple[tuple[str, bool, "Hooks | None"], ...]


class NoSuchChild(Error, AttributeError):
    """torch's `get_submodule` raises an AttributeError."""


@pickled_by_name
class LayerModule(nn.Module):
    """Stands for one row of `list_layers`. Its variables stay with the network's module."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if (call := pending.get()) is None or call[0] is not self:
            raise Error(
                f"The layer {self.name} runs only as a part of its network. Register a hook on it "
                "and call the network, or use get_activations."
            )
        if kwargs:
            raise Error(f"The layer {self.name} takes no keywords, but got {list(kwargs)}.")
        return call[1](*inputs)


class LayeredStore(GraphStore):
    """Its layers are made when they are first asked for, and are not in torch's table of children.

    So `state_dict` and the walks of each call do not meet them.
    """

    component_names: dict[str, str]  # key in `components` to network name
    # These have defaults, because the pickle of a module may lack them.
    _layers: dict[str, LayerModule] = {}  # noqa: RUF012  (by layer name; replaced, never changed)
    _listed: tuple[Any, dict[str, LayerModule]] = None, {}  # a template, and its layers by key
    _may_list = True  # not while a template is traced

    def __init__(self, network_name: str) -> None:
        self._may_list = False
        super().__init__(network_name)

    @property
    def template(self) -> Any:
        raise NotImplementedError

    def layer_names(self) -> list[str]:
        """Its own rows of `list_layers`, without those that are only a variable."""
        raise NotImplementedError

    def layer(self, name: str) -> LayerModule:
        return self._layers[name]

    def hooks(self) -> Hooks | None:
        if torch_internals.has_global_hooks():
            layers = [each.name for each in self._layers_by_key().values()]
        else:
            layers = torch_internals.with_hooks(self._layers)
        components = []
        if children := self.children_by_name():
            hooked = torch_internals.with_hooks(children)
            for name, child in children.items():
                if (inner := child.hooks()) or name in hooked:
                    components.append((name, name in hooked, inner))
        return Hooks(tuple(layers), tuple(components)) if layers or components else None

    def is_hooked(self) -> bool:
        """Itself, or anything inside it."""
        return bool(self.hooks() or torch_internals.with_hooks({"": self}))

    def _layers_by_key(self) -> dict[str, LayerModule]:
        if self._may_list:
            with suppress(Error):  # a call reports that; listing parameters must not fail
                if self._listed[0] is not self.template:
                    self._list_layers()
        return self._listed[1]

    def _list_layers(self) -> None:
        """A layer keeps its module, and so its hooks, when the template is traced again."""
        with supervisor.lock:
            template, names, by_key = self.template, self.layer_names(), dict[str, LayerModule]()
            new = [LayerModule(x).train(self.training) for x in names if x not in self._layers]
            self._layers = self._layers | {layer.name: layer for layer in new}
            taken = {*dir(self), *self._variable_keys.values(), *self._child_keys.values()}
            for name in names:
                taken.add(key := free_key(name, taken.__contains__))
                by_key[key] = self._layers[name]
            self._listed = template, by_key

    # torch's ways to find a child

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        yield from super().named_children()
        yield from self._layers_by_key().items()

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        memo = set() if memo is None else memo
        if self not in memo:
            yield from super().named_modules(memo, prefix, remove_duplicate)
            for key, layer in self._layers_by_key().items():
                yield from layer.named_modules(memo, f"{prefix}.{key}" if prefix else key)

    def get_submodule(self, target: str) -> nn.Module:
        """Also by a name of `list_layers`, or by a key of `components`."""
        with suppress(AttributeError):
            return super().get_submodule(target)
        if target in (known := dict(self._named_as_layers(""))):
            return known[target]
        if target in self.component_names:
            return self.child(self.component_names[target])
        hint = suggestion(target, known) or " named_modules() lists them."
        raise NoSuchChild(
            f"{self.network_name} has no child module {target!r}. Each component has one, and each "
            f"layer that is more than a variable.{hint}"
        )

    def _named_as_layers(self, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in self.children_by_name().items():
            yield join_path(prefix, name), child
            yield from child._named_as_layers(join_path(prefix, name))
        yield from ((join_path(prefix, x.name), x) for x in self._layers_by_key().values())

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if "_child_keys" not in vars(self) or name not in self._layers_named(name):
                raise
        return self._listed[1][name]

    def _layers_named(self, key: str) -> dict[str, LayerModule]:
        """Python and torch probe for private names, which must not start a trace."""
        return self._listed[1] if key.startswith("_") else self._layers_by_key()

    def __setattr__(self, name: str, value: Any) -> None:
        if not (isinstance(value, nn.Module) and self._has_as_layer(name, value)):
            super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if not self._has_as_layer(name, module):
            super().add_module(name, module)

    def _has_as_layer(self, key: str, module: nn.Module | None) -> bool:
        """Tools such as `convert_sync_batchnorm` put each child back. Another would never run."""
        if (layer := self._layers_named(key).get(key)) not in (None, module):
            raise Error(
                f"The layer {key} of {self.network_name} cannot be replaced. Register a forward "
                "hook on it that returns what your module computes."
            )
        return layer is not None

    def train(self, mode: bool = True) -> Self:
        """As torch's, but it makes no layers, and spends next to nothing on them."""
        self.training = mode
        for child in torch_internals.registered_children(self):
            child.train(mode)
        for layer in self._layers.values():
            vars(layer)["training"] = mode
        return self

    def extra_repr(self) -> str:
        return "\n".join(f"({key}): {layer}" for key, layer in self._layers_by_key().items())

    def __getstate__(self) -> dict[str, Any]:
        """The copy keeps its layers and their hooks, and lists them when it has a template."""
        return {**super().__getstate__(), "_listed": (None, {}), "_may_list": True}
