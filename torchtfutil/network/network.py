"""The `Network` class. It holds a body, and leaves longer jobs to the files beside it."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import nn

from torchtfutil.base.arrays import to_numpy
from torchtfutil.base.claims import claim
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error, printable, suggestion
from torchtfutil.base.pickled_names import pickled_by_name
from torchtfutil.base.process_group import same_draws_on_every_rank
from torchtfutil.network import builds, layer_table, network_calls, runner, stored_state
from torchtfutil.network.body import Body, Builder, Layer, Resolver, Shape, Template, Variables
from torchtfutil.network.carried_state import copy_from
from torchtfutil.network.module_copies import deep_copy
from torchtfutil.network.module_state import refuse_computed
from torchtfutil.network.moving_average import moving_average
from torchtfutil.network.network_module import NetworkModule
from torchtfutil.network.speed_settings import Tunable, tune
from torchtfutil.network.variable_copies import CopyReport
from torchtfutil.state import summaries, variables
from torchtfutil.state.session import checked_device


@pickled_by_name
class Network(NetworkModule):
    """A build function with its variables. It is an `nn.Module`, so it can be a part of yours.

    `func` (or `func_name`) is an object, or the dotted name, of:

    1. an `nn.Module` class, factory or instance;
    2. a torch function that makes its variables with `get_variable`;
    3. a TensorFlow 1 build function, which is read as text and needs no TensorFlow.

    The first two need `input_shapes=`, and take `input_dtypes=`. All other keywords are the
    static arguments of `func`.
    """

    scope: str  #: The name, made unique within the session. It prefixes global variable names.
    copy_report: CopyReport | None  #: The outcome of the latest copy into it, or of its cloning.
    _builder: Builder
    _exact_averages: Variables  # a moving average's float32 copies of its 16-bit variables

    def __init__(self, name: str | None = None, func: Any = None, **static_kwargs: Any) -> None:
        builds.build(self, name, func, static_kwargs)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        network = super().__new__(cls)
        nn.Module.__init__(network)
        builds.register(network)
        return network

    # So that `help` shows the signature of `__init__` for the class.
    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]

    @staticmethod
    def _wrap(name: str, builder: Builder, body: Body, device: torch.device) -> "Network":
        """A network around a body that is built already."""
        network = Network.__new__(Network)
        builds.attach(network, name, builder, body, device)
        return network

    # Fields, which are read from the live module so that none goes stale

    @property
    def static_kwargs(self) -> EasyDict:
        """The arguments that the network was built with."""
        return self._body.static_kwargs

    @property
    def components(self) -> EasyDict:
        """The networks inside this one, such as `mapping` and `synthesis`."""
        return EasyDict(self._body.components)

    @property
    def input_templates(self) -> list[Template]:
        """The name, shape and type of each input."""
        return [each.copy() for each in self._body.signature().inputs]

    @property
    def output_templates(self) -> list[Template]:
        """The name, shape and type of each output."""
        return [each.copy() for each in self._body.signature().outputs]

    @property
    def num_inputs(self) -> int:
        """The number of inputs."""
        return len(self.input_templates)

    @property
    def num_outputs(self) -> int:
        """The number of outputs."""
        return len(self.output_templates)

    @property
    def input_names(self) -> list[str]:
        """The name of each input."""
        return [each.name for each in self.input_templates]

    @property
    def output_names(self) -> list[str]:
        """The name of each output."""
        return [each.name for each in self.output_templates]

    @property
    def input_shapes(self) -> list[Shape]:
        """The shape of each input, with `None` for a free axis."""
        return [each.shape for each in self.input_templates]

    @property
    def output_shapes(self) -> list[Shape]:
        """The shape of each output, with `None` for a free axis."""
        return [each.shape for each in self.output_templates]

    @property
    def input_shape(self) -> Shape:
        """The shape of the first input."""
        return self.input_shapes[0]

    @property
    def output_shape(self) -> Shape:
        """The shape of the first output."""
        return self.output_shapes[0]

    @property
    def own_vars(self) -> Variables:
        """`vars`, without those of components."""
        return self._body.own_vars()

    @property
    def vars(self) -> Variables:
        """Local name to live tensor, in order of creation, then those of each component."""
        return self._with_components(self.own_vars, lambda part: part.vars)

    @property
    def trainables(self) -> Variables:
        """The trainable ones among `vars`."""
        own = {k: v for k, v in self.own_vars.items() if self._body.is_trainable(k)}
        return self._with_components(own, lambda part: part.trainables)

    def _with_components(self, own: Variables, select: Callable[[Any], Variables]) -> Variables:
        for part in self._body.components.values():
            own.update({f"{part.name}/{name}": value for name, value in select(part).items()})
        return own

    @property
    def var_global_to_local(self) -> dict[str, str]:
        """Each variable's global name, which starts with a `scope`, to its key in `vars`."""
        names = {f"{self.scope}/{name}": name for name in self.own_vars}
        for part in self.components.values():
            names.update({k: f"{part.name}/{v}" for k, v in part.var_global_to_local.items()})
        return names

    # Calls and layers. The four ways to call are written beside the code that they steer.

    forward = network_calls.forward
    __call__ = get_output_for = network_calls.get_output_for
    get_activations = network_calls.get_activations
    run = runner.run
    run_with_session = runner.run_with_session

    def list_layers(self) -> list[Layer]:
        """(name, output template, trainable variables) of each layer, in order."""
        return self._body.layers(self)

    def print_layers(
        self, title: str | None = None, hide_layers_with_no_params: bool = False
    ) -> None:
        """Print a table of the layers, with their shapes and numbers of parameters."""
        title = self.name if title is None else title
        layer_table.print_table(title, self.list_layers(), self.vars, hide_layers_with_no_params)

    def _repr_html_(self) -> str:
        """For notebooks: the table of `print_layers`."""
        return layer_table.html_table(self.name, self.list_layers(), self.vars)

    # Variables

    def find_var(self, var_or_localname: torch.Tensor | str) -> torch.Tensor | None:
        """The variable of this local or global name, or `None`."""
        if not isinstance(var_or_localname, str):
            return var_or_localname
        known = self.vars
        if var_or_localname in known:
            return known[var_or_localname]
        return known.get(self.var_global_to_local.get(var_or_localname.removesuffix(":0"), ""))

    def _existing_var(self, wanted: torch.Tensor | str) -> torch.Tensor:
        variable = self.find_var(wanted)
        if not isinstance(variable, torch.Tensor):
            hint = suggestion(str(wanted), self.vars) or " net.vars lists them."
            raise Error(f"{self.name} has no variable {wanted!r}.{hint}")
        return variable

    def get_var_localname(self, var_or_globalname: torch.Tensor | str) -> str:
        """The key in `vars` of a variable, which is given as a tensor or by its global name."""
        if isinstance(var_or_globalname, str) and var_or_globalname.startswith(f"{self.scope}/"):
            return var_or_globalname.removesuffix(":0").removeprefix(f"{self.scope}/")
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
        """Write a new value into the variable, in place."""
        name = var_or_localname if isinstance(var_or_localname, str) else "the variable"
        refuse_computed(self, [name], "set_var")
        variables.assign([(name, self._existing_var(var_or_localname), new_value)])

    def reset_own_vars(self) -> None:
        """Run the initializers again, leaving components alone."""
        self._reset(list(self.own_vars))

    def reset_vars(self) -> None:
        """Run the initializers of all variables again."""
        with self._body.turn(writes=True):
            for component in self.components.values():
                component.reset_vars()
            self.reset_own_vars()

    def reset_trainables(self) -> None:
        """Run the initializers of the trainable variables again."""
        with self._body.turn(writes=True):
            for component in self.components.values():
                component.reset_trainables()
            self._reset(list(filter(self._body.is_trainable, self.own_vars)))

    def _reset(self, names: list[str]) -> None:
        with self._body.turn(writes=True), same_draws_on_every_rank(self.name, self.device):
            self._body.reset(names)

    def setup_weight_histograms(self, title: str | None = None) -> None:
        """Have each `save_summaries` write a histogram of every trainable."""
        summaries.watch_weights(self, self.name if title is None else title)

    # Speed

    def freeze(self) -> "Network":
        """Promise not to write variables through `.data`, NumPy or a fused optimizer.

        Calls without autograd then reuse the prepared weights without reading the variables.
        """
        tune(self.module, frozen=True)
        return self

    def unfreeze(self) -> "Network":
        """Take back the promise of `freeze`."""
        tune(self.module, frozen=False)
        return self

    def compile(self, enabled: bool = True, **options: Any) -> "Network":  # type: ignore[override]
        """Have calls without autograd go through `torch.compile(**options)`."""
        if not isinstance(self.module, Tunable):
            raise Error(f"{self.name} is written in torch. Call net.module.compile() on it.")
        tune(self.module, compile_options=tuple(options.items()) if enabled else None)
        return self

    def use_passes(self, enabled: bool = True) -> "Network":
        """Without the passes, each operation of the source runs as it was written."""
        tune(self.module, passes=bool(enabled))
        return self

    # Copies and rebuilds

    def copy_vars_from(self, src_net: "Network", *, strict: bool = False) -> CopyReport:
        """Copy the variables whose names match. Any others are a warning, or a `strict` error."""
        return copy_from(self, _network(src_net), "vars", strict)

    def copy_own_vars_from(self, src_net: "Network", *, strict: bool = False) -> CopyReport:
        """`copy_vars_from`, leaving components alone."""
        return copy_from(self, _network(src_net), "own_vars", strict)

    def copy_trainables_from(self, src_net: "Network", *, strict: bool = False) -> CopyReport:
        """`copy_vars_from`, for the trainable variables only."""
        return copy_from(self, _network(src_net), "trainables", strict)

    def setup_as_moving_average_of(
        self, src_net: "Network", beta: Any = 0.99, beta_nontrainable: Any = 0.0
    ) -> Callable[..., None]:
        """A function that moves our variables towards `src_net`'s, keeping `beta` of our own.

        Each beta is a number, a tensor or a callable, and is read at every call.
        """
        return moving_average(self, _network(src_net), beta, beta_nontrainable)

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
        return builds.clone(self, name, kwargs, func, strict)

    def convert(self, name: str | None = None, func: Any = None, **static_kwargs: Any) -> "Network":
        """A new network from `func` and `static_kwargs` alone, filled with our variables.

        dnnlib's form, `convert(new_func_name, new_name=None, **changes)`, keeps our name and
        static arguments.
        """
        return builds.convert(self, name, func, static_kwargs)

    def update(self, kwargs: Mapping[str, Any] | None = None) -> None:
        """Replace the static arguments in place. The variables stay the same tensors."""
        builds.update(self, kwargs)

    def update_latent_size(self, height: int, width: int) -> None:
        """For TileGAN's generators: take a field of latents of this size."""
        if "latent_depth" not in self.static_kwargs:
            raise Error(
                f"{self.name} has no static argument latent_depth, so it takes no field of "
                "latents. Make a network that does with clone_and_update."
            )
        size = [None, self.static_kwargs.latent_depth, height, width]
        self.update({**self.static_kwargs, "latent_size": size})

    def __repr__(self) -> str:
        return f"<Network {printable(self.name)}: {self.input_shapes} -> {self.output_shapes}>"

    # Pickling

    def __getstate__(self) -> stored_state.State:
        with self._body.turn(writes=False):
            state = stored_state.export_state(self)
            # NumPy has no bfloat16 of its own. float32 holds each value, and a load converts back.
            is_widened = state.get(stored_state.FLOAT_TYPE) == "bfloat16"
            state["variables"] = [
                (k, to_numpy(v.float() if is_widened and v.is_floating_point() else v))
                for k, v in state["variables"]
            ]
            return state | stored_state.traced_flags(self)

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
        with self._body.turn(writes=False):
            vars(twin).update(deep_copy(vars(self), memo))
        return twin


def trusted_network() -> Network:
    """Pickles name this, so that the user's own source comes back without the guard.

    That gives a stranger nothing: plain `pickle.load` runs any code, and `load` ignores it.
    """
    network = Network.__new__(Network)
    vars(network)["_trusted"] = True
    return network


def _network(value: Any) -> Network:
    if not isinstance(value, Network):
        raise Error(f"src_net must be a Network, not a {type(value).__name__}.")
    return value
