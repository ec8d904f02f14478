"""The `Network` class."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from torchtfutil.base import keywords
from torchtfutil.base.arrays import to_numpy
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, listing, printable, suggestion
from torchtfutil.base.keywords import CUSTOMARY_STATIC_ARGUMENTS
from torchtfutil.base.process_group import same_draws_on_every_rank
from torchtfutil.network import (
    carried_state,
    module_state,
    probes,
    rebuilds,
    speed_settings,
    stored_state,
    variable_copies,
)
from torchtfutil.network.body import Body, Builder, Resolver
from torchtfutil.network.module_modes import copy_modes
from torchtfutil.network.moving_average import moving_average
from torchtfutil.network.network_calls import NetworkCalls
from torchtfutil.network.variable_copies import CopyReport
from torchtfutil.state import summaries, variables
from torchtfutil.state.session import checked_device, get_default_session


class Network(NetworkCalls):
    """A build function with its variables.

    `func` (or `func_name`) is an object, or the dotted name, of:

    1. an `nn.Module` class, factory or instance;
    2. a torch function that makes its variables with `get_variable`;
    3. a TensorFlow 1 build function, which is read as text and needs no TensorFlow.

    The first two need `input_shapes=`, and take `input_dtypes=`. All other keywords are the
    static arguments of `func`.
    """

    def __init__(self, name: str | None = None, func: Any = None, **static_kwargs: Any) -> None:
        func = _one_function(func, static_kwargs)
        builder = Resolver.from_func(func, static_kwargs, None)
        name = builder.func_name if name is None else name
        device = get_default_session().device
        with same_draws_on_every_rank(str(name), device):
            self._attach(name, builder, builder.build(name, static_kwargs, device, {}), device)
            if not self._body.initialized:
                self.reset_vars()
        carried_state.take_restored(self)
        self._warn_of_unread([k for k in static_kwargs if k not in CUSTOMARY_STATIC_ARGUMENTS])

    def _warn_of_unread(self, names: list[str]) -> None:
        if not probes.is_probing():  # a component is handed its parent's arguments
            unread = self._body.unread_static_arguments(names)
            keywords.warn_of_unread(names, unread, self.name, self._body.known_arguments)

    def _changed(self, kwargs: Mapping[str, Any]) -> list[str]:
        """What the user has just given. Stored arguments are not theirs to mend."""
        old = self.static_kwargs
        return [name for name, value in kwargs.items() if name not in old or old[name] is not value]

    # Variables

    def find_var(self, var_or_localname: torch.Tensor | str) -> torch.Tensor | None:
        """The variable of this local or global name, or `None`."""
        if not isinstance(var_or_localname, str):
            return var_or_localname
        known = self.vars
        if var_or_localname in known:
            return known[var_or_localname]
        return known.get(self.var_global_to_local.get(var_or_localname.removesuffix(":0"), ""))

    def get_var_localname(self, var_or_globalname: torch.Tensor | str) -> str:
        if isinstance(var_or_globalname, str):
            name = var_or_globalname.removesuffix(":0")
            if name.startswith(f"{self.scope}/"):
                return name.removeprefix(f"{self.scope}/")
        variable = self._existing_var(var_or_globalname)
        for name, candidate in self.vars.items():
            if candidate is variable:
                return name
        raise Error(f"That tensor is not a variable of {self.name}.")

    get_var_local_name = get_var_localname

    def get_var(self, var_or_localname: torch.Tensor | str) -> Any:
        """A NumPy copy of the variable's value."""
        variable = self._existing_var(var_or_localname)
        with claim(reads=[variable]):
            return to_numpy(variable)[()]

    def set_var(self, var_or_localname: torch.Tensor | str, new_value: Any) -> None:
        name = var_or_localname if isinstance(var_or_localname, str) else "the variable"
        module_state.refuse_computed(self, [name], "set_var")
        variables.assign([(name, self._existing_var(var_or_localname), new_value)])

    def _existing_var(self, var_or_name: torch.Tensor | str) -> torch.Tensor:
        variable = self.find_var(var_or_name)
        if not isinstance(variable, torch.Tensor):
            hint = suggestion(str(var_or_name), self.vars) or " net.vars lists them."
            raise Error(f"{self.name} has no variable {var_or_name!r}.{hint}")
        return variable

    def reset_own_vars(self) -> None:
        """Run the initializers again, leaving components alone."""
        self._reset(list(self.own_vars))

    def reset_vars(self) -> None:
        with self._turn(writes=True):
            for component in self.components.values():
                component.reset_vars()
            self.reset_own_vars()

    def reset_trainables(self) -> None:
        with self._turn(writes=True):
            for component in self.components.values():
                component.reset_trainables()
            self._reset([name for name in self.own_vars if self._body.is_trainable(name)])

    def _reset(self, names: list[str]) -> None:
        with self._turn(writes=True), same_draws_on_every_rank(self.name, self.device):
            self._body.reset(names)

    def to(self, device: torch.device | str | int) -> "Network":
        """Move in place. The tensors in `vars` stay the same objects."""
        self._device = checked_device(device)
        with self._turn(writes=True):
            for component in self.components.values():
                component.to(self._device)
            for buffer in self.module.buffers():
                buffer.data = buffer.data.to(self._device)  # Module.to would replace it
            self.module.to(self._device)
        return self

    # Speed

    def freeze(self) -> "Network":
        """Promise not to write variables through `.data`, NumPy or a fused optimizer.

        Calls without autograd then reuse the prepared weights without reading the variables.
        """
        speed_settings.tune(self.module, frozen=True)
        return self

    def unfreeze(self) -> "Network":
        speed_settings.tune(self.module, frozen=False)
        return self

    def compile(self, enabled: bool = True, **options: Any) -> "Network":
        """Have calls without autograd go through `torch.compile(**options)`."""
        if not isinstance(self.module, speed_settings.Tunable):
            raise Error(f"{self.name} is written in torch. Call net.module.compile() on it.")
        speed_settings.tune(
            self.module, compile_options=tuple(options.items()) if enabled else None
        )
        return self

    def use_passes(self, enabled: bool = True) -> "Network":
        """Without the passes, each operation of the source runs as it was written."""
        speed_settings.tune(self.module, passes=bool(enabled))
        return self

    # Copying

    def copy_vars_from(self, src_net: "Network", *, strict: bool = False) -> CopyReport:
        """Copy the variables whose names match. Any others are a warning, or a `strict` error."""
        other = carried_state.between(self, _network(src_net))
        return self._copy(self.vars, src_net.vars, other, src_net, strict)

    def copy_own_vars_from(self, src_net: "Network", *, strict: bool = False) -> CopyReport:
        other = carried_state.between(self, _network(src_net), components=False)
        return self._copy(self.own_vars, src_net.own_vars, other, src_net, strict)

    def copy_trainables_from(self, src_net: "Network", *, strict: bool = False) -> CopyReport:
        ours, theirs = self.trainables, _network(src_net).trainables
        source = {k: v for k, v in src_net.vars.items() if k in ours or k in theirs}
        return self._copy(ours, source, {}, src_net, strict)

    def _copy(
        self,
        target: Mapping[str, Any],
        source: Mapping[str, Any],
        other_state: module_state.ModuleState,
        owner: "Network",
        strict: bool,
    ) -> CopyReport:
        other = owner.name if owner.name != self.name else f"the other {owner.name}"
        self.copy_report = variable_copies.copy_by_name(
            target, source, self.name, other, strict, module_state.parts_of(self), other_state
        )
        return self.copy_report

    def setup_as_moving_average_of(
        self, src_net: "Network", beta: Any = 0.99, beta_nontrainable: Any = 0.0
    ) -> Callable[..., None]:
        """A function that moves our variables towards `src_net`'s, keeping `beta` of our own.

        Each beta is a number, a tensor or a callable, and is read at every call.
        """
        return moving_average(self, _network(src_net), beta, beta_nontrainable)

    # Rebuilding

    def clone(self, name: str | None = None, **new_static_kwargs: Any) -> "Network":
        """A copy with variables of its own, and these static arguments changed."""
        kwargs = {**self.static_kwargs, **new_static_kwargs} if new_static_kwargs else None
        return self.clone_and_update(name, kwargs)

    def clone_and_update(
        self,
        name: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
        func: Any = None,
        *,
        strict: bool = False,
    ) -> "Network":
        """A copy whose static arguments are replaced by `kwargs`, and its function by `func`.

        Its `copy_report` says which variables found no partner.
        """
        name, static = self.name if name is None else name, self._new_kwargs(kwargs)
        if func is not None:
            builder = Resolver.from_func(func, static, self._builder)
            return self._rebuilt(name, builder, static, strict)
        if kwargs is None:  # an exact copy, with whatever was changed since the network was built
            with suppress(RuntimeError, TypeError):  # some modules cannot be deep-copied
                return rebuilds.renamed(copy.deepcopy(self), name)
        with self._turn(writes=False):
            return self._rebuilt(name, self._builder.variant(static), static, strict)

    def _new_kwargs(self, kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
        if not isinstance(kwargs, Mapping | None):
            raise Error(f"kwargs must be a dict of static arguments, not {kwargs!r}.")
        return dict(self.static_kwargs if kwargs is None else kwargs)

    def convert(self, name: str | None = None, func: Any = None, **static_kwargs: Any) -> "Network":
        """A new network from `func` and `static_kwargs` alone, filled with our variables.

        dnnlib's form, `convert(new_func_name, new_name=None, **changes)`, keeps our name and
        static arguments.
        """
        func = _one_function(func, static_kwargs)
        if func is None and (func := static_kwargs.pop("new_func_name", name)) is not None:
            name = static_kwargs.pop("new_name", None)
            return self.clone_and_update(name, {**self.static_kwargs, **static_kwargs}, func)
        builder = Resolver.from_func(func, static_kwargs, self._builder)
        return self._rebuilt(builder.func_name if name is None else name, builder, static_kwargs)

    def _rebuilt(
        self, name: str, builder: Builder, kwargs: dict[str, Any], strict: bool = False
    ) -> "Network":
        with same_draws_on_every_rank(name, self.device):
            net = wrap(name, builder, builder.build(name, kwargs, self.device, {}), self.device)
        if not net._body.initialized and not net.vars.keys() <= self.vars.keys():
            net.reset_vars()
        net._warn_of_unread(self._changed(kwargs))
        net.copy_vars_from(self, strict=strict)
        with self._turn(writes=False):
            copy_modes(net.module, self.module)
        return net

    def update(self, kwargs: Mapping[str, Any] | None = None) -> None:
        """Replace the static arguments in place. The variables stay the same tensors."""
        static = self._new_kwargs(kwargs)
        builder = self._builder.variant(static)
        body = builder.build(
            self.name, static, self.device, self.components if kwargs is None else {}
        )
        needed = wrap(self.name, builder, body, self.device, scope=self.scope)
        if problems := rebuilds.obstacles(self, needed):
            raise Error(
                f"These arguments need other variables than {self.name} has "
                f"({listing(problems, 4)}), so it was left as it is. Use "
                "clone_and_update to build a network with new variables."
            )
        needed._warn_of_unread(self._changed(static))
        with self._turn(writes=True):
            before, other = self.vars, carried_state.between(needed, self)
            rebuilds.adopt(self, needed)
            # What a `state_dict` hook computes is no tensor that could be kept.
            computed = [
                (k, v, before[k]) for k, v in self.vars.items() if before.get(k, v) is not v
            ]
            module_state.fill(module_state.parts_of(self), computed, other)

    def update_latent_size(self, height: int, width: int) -> None:
        """For TileGAN's generators: take a field of latents of this size."""
        if "latent_depth" not in self.static_kwargs:
            raise Error(
                f"{self.name} has no static argument latent_depth, so it takes no field of "
                "latents. Make a network that does with clone_and_update."
            )
        size = [None, self.static_kwargs.latent_depth, height, width]
        self.update({**self.static_kwargs, "latent_size": size})

    # Describing

    def setup_weight_histograms(self, title: str | None = None) -> None:
        """Have each `save_summaries` write a histogram of every trainable."""
        summaries.watch_weights(self, self.name if title is None else title)

    def __repr__(self) -> str:
        return f"<Network {printable(self.name)}: {self.input_shapes} -> {self.output_shapes}>"

    # Pickling

    def __getstate__(self) -> stored_state.State:
        with self._turn(writes=False):
            exported = stored_state.export_state(self)
            return {**exported, "variables": [(k, to_numpy(v)) for k, v in exported["variables"]]}

    def __setstate__(self, stored: stored_state.State) -> None:
        stored = stored_state.apply_import_handlers(stored)
        builder = Resolver.from_state(stored, vars(self).pop("_trusted", False))
        stored_state.import_state(self, stored, builder, checked_device(None))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._builder.lifts_guard:
            return trusted_network, (), self.__getstate__()
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Network":
        # Unlike pickling, this keeps the device and runs no import handlers.
        memo[id(self)] = twin = self.__new__(type(self))
        with self._turn(writes=False):
            vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def wrap(name: str, builder: Builder, body: Body, device: torch.device, scope: str = "") -> Network:
    """A network around a body that is built already."""
    network = Network.__new__(Network)
    network._attach(name, builder, body, device, scope)
    return network


def trusted_network() -> Network:
    """Pickles name this, so that the user's own source comes back without the guard.

    That gives a stranger nothing: plain `pickle.load` runs any code, and `load` ignores it.
    """
    network = Network.__new__(Network)
    vars(network)["_trusted"] = True
    return network


def _one_function(func: Any, static_kwargs: dict[str, Any]) -> Any:
    """In `func_name=..., **net.static_kwargs`, a file's `func` must not choose what is imported."""
    if func is not None and "func_name" in static_kwargs:
        raise Error(f"Give func or func_name, not both: got func={func!r:.80}.")
    return static_kwargs.pop("func_name", func)


def _network(value: Any) -> Network:
    if not isinstance(value, Network):
        raise Error(f"src_net must be a Network, not a {type(value).__name__}.")
    return value
