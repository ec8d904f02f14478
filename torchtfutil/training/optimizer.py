"""The `Optimizer` class."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from torchtfutil import distributed
from torchtfutil.arrays import as_tensor
from torchtfutil.errors import Error, listing, warn
from torchtfutil.network.probing import check_arguments
from torchtfutil.session import current_value, get_default_session
from torchtfutil.summaries import autosummary
from torchtfutil.training import gradients
from torchtfutil.training.carried_slots import CarriedSlots
from torchtfutil.training.gradients import Tensors
from torchtfutil.training.loss_scale import LossScale, at_least_float32
from torchtfutil.training.replicas import Replicas, poisoned_state
from torchtfutil.training.update_rules import UpdateRule, find_optimizer_class

STATE_VERSION = 1
_SKIPS_BEFORE_WARNING = 100  # without loss scaling; with it, the scale's collapse is the sign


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
        self._variables: Tensors = []
        self._masters: Tensors = []  # each variable itself, or a float32 copy of a narrower one
        self._owner: Any = None
        self._inner: torch.optim.Optimizer | None = None
        self._replicas: Replicas | None = None
        self._pending_state: dict[str, Any] | None = None
        self._carried: CarriedSlots | None = None
        self._sums: Tensors = []
        self._count = 0
        self._skips_in_a_row = 0

    def register_gradients(
        self, loss: torch.Tensor, vars: Any, *, retain_graph: bool = False
    ) -> None:
        """Run the backward pass now, and keep the gradients for `apply_updates`.

        `vars` is a list or dict of variables, a `Network` or an `nn.Module`, and the same in
        every call. Their `.grad` is left alone. Ranks do not communicate here, so several calls
        accumulate at no cost. Pass `retain_graph=True` if another loss shares the forward pass.
        """
        if not isinstance(loss, torch.Tensor):
            raise Error(f"The loss for {self.name} must be a tensor, not {type(loss).__name__}.")
        self._accept(vars)
        if not self._count:
            # The last step's memory is freed only now, so that this backward pass reuses it.
            self._sums = []
        found: Iterable[torch.Tensor | None] = [None] * len(self._variables)
        if loss.requires_grad:
            with torch.enable_grad(), torch.autocast(loss.device.type, enabled=False):
                total = self.apply_loss_scaling(at_least_float32(loss).sum() if loss.ndim else loss)
                found = torch.autograd.grad(
                    total, self._variables, retain_graph=retain_graph, allow_unused=True
                )
            if self._inner is None and any(each is None for each in found):
                gradients.refuse_reentrant_checkpoints(loss)
        else:
            warn(f"The loss for {self.name} has no gradient: it is detached, or made in no_grad.")
        dense = [gradients.dense(*pair) for pair in zip(found, self._masters, strict=True)]
        if self._count:
            torch._foreach_add_(self._sums, dense)
        else:
            self._sums = gradients.unshared(dense)
        self._count += 1

    def apply_updates(self) -> bool:
        """Step now, along the average of all ranks' gradients. Every rank must call this.

        Returns False, on every rank, if a gradient was not finite and the step was skipped.
        """
        if not self._count and not (self._variables and distributed.get_world_size() > 1):
            raise Error(f"{self.name} has no gradients. Call register_gradients before each step.")
        distributed.require_group()
        rate = current_value(self.learning_rate, "learning_rate")
        averages = self._averaged_gradients()
        theirs = [each.grad for each in self._masters]
        try:
            for master, gradient in zip(self._masters, averages, strict=True):
                master.grad = gradient
            stepped = self._scale.step_if_finite(self._masters, lambda: self._step(rate))
        finally:
            for master, previous in zip(self._masters, theirs, strict=True):
                master.grad = previous
        if self._replicas is not None:
            self._replicas.share_state()
        self._report(stepped, rate)
        return stepped

    def reset_optimizer_state(self) -> None:
        """Forget the slots, such as Adam's moments. The loss scale stays."""
        self._inner = self._pending_state = self._carried = None

    def get_loss_scaling_var(self, device: Any = None) -> torch.Tensor | None:
        """The live log2 of the loss scale, or `None` without scaling. One serves every device."""
        return self._scale.log2 if self.use_loss_scaling else None

    def apply_loss_scaling(self, value: torch.Tensor) -> torch.Tensor:
        """For the inner gradient of a penalty. `register_gradients` scales the loss itself."""
        return self._scale.scale(as_tensor(value, "value")) if self.use_loss_scaling else value

    def undo_loss_scaling(self, value: torch.Tensor) -> torch.Tensor:
        return self._scale.unscale(as_tensor(value, "value")) if self.use_loss_scaling else value

    def state_dict(self) -> dict[str, Any]:
        """A copy of the slots and the loss scale, which `save` and `torch.save` can store."""
        state = self._pending_state or {
            "version": STATE_VERSION,
            "rule": self.optimizer_class.__name__,
            "shapes": [list(each.shape) for each in self._variables],
            "slots": {} if self._inner is None else self._inner.state_dict()["state"],
            "masters": {i: master for i, (_, master) in self._narrow().items()},
        }
        if self._carried is not None:
            state = {**state, **self._carried.state(self._variables)}
        log2 = self._scale.log2.item() if self.use_loss_scaling else None
        return {**copy.deepcopy(state), "loss_scaling_log2": log2}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also before the first `register_gradients`. The settings stay this optimizer's own."""
        if not isinstance(state, Mapping) or state.get("version") != STATE_VERSION:
            raise Error(
                f"That is no Optimizer state of version {STATE_VERSION}. Pass what state_dict() "
                "returned; upgrade torchtfutil if a newer one wrote it."
            )
        if state["rule"] != self.optimizer_class.__name__:
            own = self.optimizer_class.__name__
            raise Error(f"{self.name} uses {own}, but the state comes from {state['rule']}.")
        self._check_shapes(state, self._variables)
        self.reset_optimizer_state()
        self._pending_state = copy.deepcopy(dict(state))
        if self.use_loss_scaling and state["loss_scaling_log2"] is not None:
            self._scale.log2.fill_(state["loss_scaling_log2"])

    def _take_slots(
        self, slots: list[tuple[torch.Tensor, dict[str, torch.Tensor]]], shared: dict[str, float]
    ) -> None:
        """From a checkpoint. They join those of other networks that were restored just before."""
        carried = CarriedSlots(self.name, slots, shared, self._carried)
        if self._variables:
            carried.require_some(self._variables)
        self.reset_optimizer_state()
        self._carried = carried

    def _accept(self, given: Any) -> None:
        named = gradients.named_variables(given, self.name)
        if frozen := [name for name, variable in named.items() if not variable.requires_grad]:
            raise Error(
                f"{self.name} cannot train variables that do not require gradients: "
                f"{listing(frozen)}. Pass net.trainables, and undo any requires_grad_(False)."
            )
        variables = gradients.distinct(named.values())
        if self._variables:
            if set(map(id, variables)) != set(map(id, self._variables)):
                raise Error(
                    f"{self.name} was first given other variables. An Optimizer trains one set: "
                    "make another for these. For several GPUs, start a process each with torchrun."
                )
            return
        if any(each.is_complex() or not each.is_leaf for each in variables):
            raise Error(f"{self.name} trains real leaf tensors, not complex or computed ones.")
        self._check_shapes(self._pending_state, variables)
        if self._carried is not None:
            self._carried.require_some(variables)
        self._variables, self._owner = variables, given if isinstance(given, nn.Module) else None
        self._masters = [
            each if each.itemsize >= 4 else each.detach().float() for each in variables
        ]

    def _check_shapes(self, state: Mapping[str, Any] | None, variables: Tensors) -> None:
        shapes = [list(each.shape) for each in variables]
        if state and state["shapes"] and shapes and state["shapes"] != shapes:
            raise Error(
                f"The state for {self.name} belongs to other variables: it has shapes "
                f"{listing(map(str, state['shapes']))}, not {listing(map(str, shapes))}."
            )

    def _averaged_gradients(self) -> Tensors:
        sums, count, self._count = self._sums, self._count, 0
        if distributed.get_world_size() == 1:
            if count > 1:
                torch._foreach_div_(sums, count)
            return sums
        if self._replicas is None:
            self._replicas = Replicas(self.name, self._variables, self._masters, self._owner)
            count = 0 if self._replicas.were_replaced else count
        return self._replicas.average(
            sums if count else list(map(torch.zeros_like, self._masters)), count
        )

    @torch.no_grad()
    def _step(self, rate: float) -> None:
        if self._inner is None:
            self._inner = self._new_inner(rate)
        narrow = self._narrow().values()
        for variable, master in narrow:  # the user may have set the variable since the last step
            master.copy_(torch.where(master.to(variable.dtype) == variable, master, variable))
        for group in self._inner.param_groups:
            group["lr"] = rate
        self._inner.step()
        torch.autograd.graph.increment_version(self._masters)  # a fused step does not count itself
        for variable, master in narrow:
            variable.copy_(master)
        torch.clear_autocast_cache()  # or an autocast block around the loop would keep old weights

    def _new_inner(self, rate: float) -> torch.optim.Optimizer:
        # Some torch classes refuse a rate of 0, which a warm-up starts with; each step sets it.
        inner = self.optimizer_class(self._masters, lr=rate or 1e-3, **self.optimizer_kwargs)  # type: ignore[call-arg]
        if self._carried is not None:
            self._carried.warn_of_missing(self._variables)
            self._pending_state, self._carried = self.state_dict(), None
        if state := self._pending_state:
            if state["slots"]:
                inner.load_state_dict({**inner.state_dict(), "state": state["slots"]})
            for index, (_, master) in self._narrow().items():
                master.copy_(state["masters"].get(index, master))
        self._pending_state = None
        return inner

    def _narrow(self) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        pairs = enumerate(zip(self._variables, self._masters, strict=True))
        return {index: pair for index, pair in pairs if pair[0] is not pair[1]}

    def _report(self, stepped: bool, rate: float) -> None:
        autosummary(f"{self.id}/learning_rate", rate)
        autosummary(f"{self.id}/overflow_frequency", float(not stepped))
        self._skips_in_a_row = 0 if stepped else self._skips_in_a_row + 1
        if self._skips_in_a_row == 1 and (names := poisoned_state(self._variables, self._owner)):
            warn(
                f"{self.name} skipped a step, but its forward pass has left NaN in "
                f"{listing(names)}. Reset those, or go back to a snapshot."
            )
        if not self.use_loss_scaling:
            if self._skips_in_a_row == _SKIPS_BEFORE_WARNING:
                warn(f"{self.name} has skipped {self._skips_in_a_row} steps in a row. {_ADVICE}")
            return
        before = self._scale.log2.item()
        self._scale.shift(self.loss_scaling_inc if stepped else -self.loss_scaling_dec)
        after = autosummary(f"{self.id}/loss_scaling_log2", self._scale.log2.item())
        if after < 0 <= before:
            warn(f"The loss scale of {self.name} has collapsed below 1. {_ADVICE}")


_ADVICE = "Its gradients are not finite: look for NaNs in the loss and the weights."
