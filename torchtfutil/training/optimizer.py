"""The `Optimizer` class."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from torchtfutil.base import process_group
from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.base.structures import leaves, map_leaves
from torchtfutil.base.torch_internals import Foreach
from torchtfutil.network.network import Network
from torchtfutil.network.probes import check_arguments
from torchtfutil.state.session import current_value, get_default_session
from torchtfutil.training import gradient_lists
from torchtfutil.training.gradient_lists import Tensors
from torchtfutil.training.holders import poisoned_state
from torchtfutil.training.loss_scale import LossScale, at_least_float32
from torchtfutil.training.replicas import Replicas
from torchtfutil.training.slots import Slots
from torchtfutil.training.step_reports import StepReports
from torchtfutil.training.update_rules import UpdateRule, find_optimizer_class

STATE_VERSION = 2


class Optimizer:
    """Averages gradients over calls and ranks, scales the loss, and skips non-finite steps.

    `tf_optimizer` is a name in `tf.train`, or a `torch.optim` class or its dotted name; `kwargs`
    are its settings. `learning_rate` is a number, a tensor or a callable, read at each step. The
    loss scale is 2 to the power of a value that starts at `loss_scaling_init`, rises by
    `loss_scaling_inc` at a good step, and falls by `loss_scaling_dec` at a skipped one.
    """

    def __init__(
        self,
        name: str = "Train",
        tf_optimizer: Any = "tf.train.AdamOptimizer",
        learning_rate: Any = 0.001,
        use_loss_scaling: bool = False,
        loss_scaling_init: float = 64.0,
        loss_scaling_inc: float = 0.0005,
        loss_scaling_dec: float = 1.0,
        **kwargs: Any,
    ) -> None:
        if not isinstance(name, str):
            raise Error("An Optimizer takes a name first. Variables go to register_gradients.")
        if "lr" in kwargs:
            raise Error(f"Give {name} its rate as learning_rate=, not lr=.")
        self.name, self.id = name, name.replace("/", ".")
        self.scope = get_default_session()._network_scopes.take(self.id)
        self.learning_rate = learning_rate
        self.optimizer_class, self.optimizer_kwargs = find_optimizer_class(tf_optimizer), kwargs
        self.use_loss_scaling, self.loss_scaling_init = use_loss_scaling, loss_scaling_init
        self.loss_scaling_inc, self.loss_scaling_dec = loss_scaling_inc, loss_scaling_dec
        if issubclass(self.optimizer_class, UpdateRule):
            self.optimizer_class.checked(kwargs)
        else:
            bind = inspect.signature(self.optimizer_class).bind_partial
            check_arguments(self.optimizer_class.__name__, bind, **kwargs)

        self._scale = LossScale(loss_scaling_init if use_loss_scaling else 0.0)
        self._slots = Slots(name)
        self._owner: nn.Module | None = None
        self._replicas: Replicas | None = None
        self._trained: Tensors = []  # in the latest step
        self._sums: dict[torch.Tensor, torch.Tensor] = {}  # by variable
        self._sums_scale = 1.0
        self._count = 0
        self._reports = StepReports(name)

    def register_gradients(
        self, loss: torch.Tensor | Callable[[], Any], vars: Any, *, retain_graph: bool = False
    ) -> None:
        """Run the backward pass now, and keep the gradients for `apply_updates`.

        `vars` is a list or dict of variables, a `Network` or an `nn.Module`. It may grow from call
        to call, and parameters that are frozen now are not trained. `.grad` is left alone. Ranks
        do not communicate here, so several calls accumulate at no cost. Pass `retain_graph=True`
        if another loss shares the forward pass.

        To train variables that are not trainable, such as a network's noise, pass a function that
        computes the loss: autograd must follow them from the start of the forward pass.
        """
        if callable(loss):
            named = gradient_lists.named_variables(vars, self.name)
            given = vars if isinstance(vars, Network | nn.Module | Mapping) else [*named.values()]
            with torch.enable_grad(), gradient_lists.followed(named.values()):
                return self.register_gradients(loss(), given, retain_graph=retain_graph)
        if not isinstance(loss, torch.Tensor):
            raise Error(f"The loss for {self.name} must be a tensor, not {type(loss).__name__}.")
        variables = self._accept(vars)
        if not self._count:
            # The last step's memory is freed only now, so that this backward pass reuses it.
            self._sums = {}
        self._follow_scale()
        found: Iterable[torch.Tensor | None] = [None] * len(variables)
        if loss.requires_grad:
            with torch.enable_grad(), torch.autocast(loss.device.type, enabled=False):
                total = self.apply_loss_scaling(at_least_float32(loss).sum() if loss.ndim else loss)
                found = torch.autograd.grad(
                    total, variables, retain_graph=retain_graph, allow_unused=True
                )
            if len(variables) != len(self._trained) and any(each is None for each in found):
                gradient_lists.refuse_reentrant_checkpoints(loss)
        else:
            warn(f"The loss for {self.name} has no gradient: it is detached, or made in no_grad.")
        masters = map(self._slots.master, variables)
        dense = [gradient_lists.dense(*pair) for pair in zip(found, masters, strict=True)]
        new = dict(zip(variables, gradient_lists.unshared(dense), strict=True))
        if known := [each for each in variables if each in self._sums]:
            Foreach.add_([self._sums[each] for each in known], [new[each] for each in known])
        self._sums = new | self._sums
        self._count += 1

    def apply_updates(self) -> bool:
        """Step now, along the average of all ranks' gradients. Every rank must call this.

        Returns False, on every rank, if a gradient was not finite and the step was skipped.
        """
        if not self._count and not (self._trained and process_group.get_world_size() > 1):
            raise Error(f"{self.name} has no gradients. Call register_gradients before each step.")
        process_group.require_group()
        settings = self._settings()
        if self._count:
            self._trained = [each for each in self._slots.variables if each in self._sums]
        masters = list(map(self._slots.master, self._trained))
        averages = self._averaged_gradients(masters, settings)
        with gradient_lists.lent_gradients(masters, averages):
            stepped = self._scale.step_if_finite(masters, lambda: self._step(settings))
        if self._replicas is not None:
            self._replicas.note_step(self._trained)
        self._report(stepped, settings["learning_rate"])
        return stepped

    def reset_optimizer_state(self) -> None:
        """Forget the slots, such as Adam's moments. The loss scale stays."""
        self._slots.forget()

    def get_loss_scaling_var(self, device: Any = None) -> torch.Tensor | None:
        """The live log2 of the loss scale, or `None` without scaling. One serves every device."""
        return self._scale.log2 if self.use_loss_scaling else None

    def apply_loss_scaling(self, value: torch.Tensor) -> torch.Tensor:
        """For the inner gradient of a penalty. `register_gradients` scales the loss itself."""
        return self._scale.scale(as_tensor(value, "value")) if self.use_loss_scaling else value

    def undo_loss_scaling(self, value: torch.Tensor) -> torch.Tensor:
        """The inverse of `apply_loss_scaling`."""
        return self._scale.unscale(as_tensor(value, "value")) if self.use_loss_scaling else value

    def state_dict(self) -> dict[str, Any]:
        """A copy of the slots and the loss scale, which `save` and `torch.save` can store."""
        return {
            "version": STATE_VERSION,
            "rule": self.optimizer_class.__name__,
            **_copied(self._slots.state()),
            "loss_scaling_log2": self._scale.log2.item() if self.use_loss_scaling else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also before the first `register_gradients`. The settings stay this optimizer's own."""
        if not isinstance(state, Mapping) or state.get("version") not in (1, STATE_VERSION):
            raise Error(
                f"That is no Optimizer state up to version {STATE_VERSION}. Pass what "
                "state_dict() returned; upgrade torchtfutil if a newer one wrote it."
            )
        if state["rule"] != self.optimizer_class.__name__:
            own = self.optimizer_class.__name__
            raise Error(f"{self.name} uses {own}, but the state comes from {state['rule']}.")
        state = _copied(dict(state))
        if state["version"] == 1:  # it has no names, and Adam's powers only at index 0
            first = state["slots"].get(0, {})
            powers = {key: first[key] for key in ("beta1_power", "beta2_power") if key in first}
            state |= {"names": None, "slots": {k: v | powers for k, v in state["slots"].items()}}
        self._slots.load(state)
        if self.use_loss_scaling and state["loss_scaling_log2"] is not None:
            self._scale.log2.fill_(state["loss_scaling_log2"])

    def _take_slots(
        self, slots: list[tuple[torch.Tensor, dict[str, torch.Tensor]]], shared: dict[str, float]
    ) -> None:
        """Take a checkpoint's slots. `shared` has its values for all variables: Adam's powers."""
        self._slots.carry(
            {each: {k: v.contiguous() for k, v in own.items()} for each, own in slots}, shared
        )

    def _accept(self, given: Any) -> Tensors:
        """Check and remember the given variables. Returns those that are not frozen."""
        named = gradient_lists.named_variables(given, self.name)
        frozen = [name for name, variable in named.items() if not variable.requires_grad]
        # If some variables train, it is fine to freeze a parameter, or a variable given before.
        if len(frozen) < len(named):
            frozen = [name for name in frozen if not isinstance(named[name], nn.Parameter)]
            frozen = [name for name in frozen if named[name] not in self._slots.variables]
        if frozen:
            raise Error(
                f"{self.name} cannot train variables that do not require gradients: "
                f"{listing(map(str, frozen))}. Pass net.trainables, and undo any "
                "requires_grad_(False). For others, such as noise, pass the loss as a function."
            )
        has_names = isinstance(given, Network | nn.Module | Mapping)
        variables = {each: str(name) if has_names else None for name, each in named.items()}
        is_first = not self._slots.variables
        self._slots.accept(variables)
        if is_first and isinstance(given, nn.Module) and not isinstance(given, Network):
            self._owner = given
        return [each for each in variables if each.requires_grad]

    def _settings(self) -> dict[str, Any]:
        """The learning rate, and the settings of a `tf.train` rule, each read once for a step."""
        settings = {"learning_rate": self.learning_rate}
        if issubclass(self.optimizer_class, UpdateRule):
            settings |= self.optimizer_class.checked(self.optimizer_kwargs)
        return {name: current_value(value, name) for name, value in settings.items()}

    def _follow_scale(self) -> None:
        """Rescale the registered gradients if the loss scale was set or loaded since."""
        earlier, self._sums_scale = self._sums_scale, self._scale.factor()
        if self._sums and earlier != self._sums_scale:
            Foreach.mul_(list(self._sums.values()), self._sums_scale / earlier)

    def _averaged_gradients(self, masters: Tensors, settings: dict[str, Any]) -> Tensors:
        count, self._count = self._count, 0
        sums = [self._sums[each] for each in self._trained] if count else []
        if process_group.get_world_size() == 1:
            self._follow_scale()
            if count > 1:
                Foreach.div_(sums, count)
            return sums
        if self._replicas is None:
            device = masters[0].device
            self._replicas = Replicas(self.name, self._slots, self._scale, self._owner, device)
        counts = self._replicas.align(self._trained, self._fixed_settings() | settings, count)
        self._follow_scale()
        if not counts[process_group.get_rank()]:
            sums = list(map(torch.zeros_like, masters))
        return self._replicas.average(self._trained, sums, counts)

    def _fixed_settings(self) -> dict[str, Any]:
        """The other settings that all ranks must share, as far as they can be compared."""
        schedule = ("use_loss_scaling", "loss_scaling_inc", "loss_scaling_dec")
        settings = {name: float(getattr(self, name)) for name in schedule}
        plain = {
            name: value
            for name, value in self.optimizer_kwargs.items()
            if all(isinstance(each, int | float | str) for each in leaves(value))
        }
        return {"tf_optimizer": self.optimizer_class.__name__, **settings, **plain}

    def _step(self, settings: dict[str, Any]) -> None:
        settings = dict(settings)
        rate = settings.pop("learning_rate")

        def new_optimizer(masters: Tensors) -> torch.optim.Optimizer:
            # Some torch classes refuse a rate of 0, which a warm-up starts with; each step sets it.
            return self.optimizer_class(masters, lr=rate or 1e-3, **self.optimizer_kwargs)  # type: ignore[call-arg]

        self._slots.step(self._trained, {"lr": rate, **settings}, new_optimizer)

    def _report(self, stepped: bool, rate: float) -> None:
        scales = None
        if self.use_loss_scaling:
            used = self._scale.log2.item()
            self._scale.shift(self.loss_scaling_inc if stepped else -self.loss_scaling_dec)
            scales = used, self._scale.log2.item()
        self._reports.add(rate, stepped, scales)
        is_first_skip = self._reports.skips_in_a_row == 1
        if is_first_skip and (names := poisoned_state(self._trained, self._owner)):
            warn(
                f"{self.name} skipped a step, but its forward pass has left NaN in "
                f"{listing(names)}. Reset those, or go back to a snapshot."
            )


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return map_leaves(
        lambda x: x.detach().clone() if torch.is_tensor(x) else copy.deepcopy(x), state
    )
