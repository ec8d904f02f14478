"""The `Optimizer` class."""

import copy
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.errors import Error, warn
from torchtfutil.base.structures import leaves, map_leaves
from torchtfutil.base.torch_internals import has_step_hooks, share_step_hooks, without_step_hooks
from torchtfutil.network.network import Network
from torchtfutil.network.probes import check_arguments
from torchtfutil.state.session import get_default_session
from torchtfutil.training import gradient_lists
from torchtfutil.training.clipping import clip, current_limits
from torchtfutil.training.gradient_lists import Named, Tensors
from torchtfutil.training.holders import nan_flags
from torchtfutil.training.loss_scale import LossScale, at_least_float32
from torchtfutil.training.parameter_groups import Group, ParameterGroups
from torchtfutil.training.queued_steps import Overflow, QueuedStep, QueuedSteps, StepOutcome
from torchtfutil.training.slots import Slots
from torchtfutil.training.step_gradients import ByVariable, StepGradients
from torchtfutil.training.step_reports import StepReports
from torchtfutil.training.update_rules import AdamOptimizer, UpdateRule, find_optimizer_class

STATE_VERSION = 3
_NO_GROUP: Group = {}  # torch's constructor insists on a group, but ours may come later


class Optimizer(torch.optim.Optimizer):
    """Averages gradients over calls and ranks, scales the loss, clips, and skips non-finite steps.

    `tf_optimizer` is a name in `tf.train`, or a `torch.optim` class or its dotted name; `kwargs`
    are its settings. `learning_rate` is a number, a tensor or a callable, read at each step. The
    loss scale is 2 to the power of a value that starts at `loss_scaling_init`, rises by
    `loss_scaling_inc` at a good step, and falls by `loss_scaling_dec` at a skipped one.

    `params` are the variables, or torch's parameter groups. `clip_value` bounds each element of
    the averaged gradients, and then `clip_norm` their global norm. torch's schedulers take it.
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
        *,
        params: Any = None,
        clip_norm: Any = None,
        clip_value: Any = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(name, str):
            raise Error("An Optimizer takes a name first. Give it its variables as params=.")
        if "lr" in kwargs:
            raise Error(f"Give {name} its rate as learning_rate=, not lr=.")
        self.name, self.id = name, name.replace("/", ".")
        self.scope = get_default_session()._network_scopes.take(self.id)
        self.clip_norm, self.clip_value = clip_norm, clip_value
        self.optimizer_class, self.optimizer_kwargs = find_optimizer_class(tf_optimizer), kwargs
        self.use_loss_scaling, self.loss_scaling_init = use_loss_scaling, loss_scaling_init
        self.loss_scaling_inc, self.loss_scaling_dec = loss_scaling_inc, loss_scaling_dec
        is_torchs = not issubclass(self.optimizer_class, UpdateRule)
        if is_torchs:
            bind = inspect.signature(self.optimizer_class).bind_partial
            check_arguments(self.optimizer_class.__name__, bind, **kwargs)

        self._queue = QueuedSteps()
        self._scale = LossScale(loss_scaling_init if use_loss_scaling else 0.0, self._queue)
        self._slots = Slots(name)
        self._gradients = StepGradients(name, self._slots, self._scale, skips_unused=is_torchs)
        self._reports = StepReports(name)
        self._norm: torch.Tensor | None = None
        self._groups = ParameterGroups(name, self.optimizer_class, learning_rate, kwargs)
        super().__init__([_NO_GROUP], self._groups.defaults)
        if params is not None:
            self._groups.start_with(params)
            self._note_owner(params)

    @property
    def param_groups(self) -> list[Group]:
        """The live groups in torch's form: dicts of `params`, `lr` and the other settings."""
        # A scheduler announces itself in no other way, and would fail late on a callable rate.
        if sys._getframe(1).f_globals.get("__name__") == torch.optim.lr_scheduler.__name__:
            self._groups.note_scheduler()
        return self._groups.groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        if groups:  # torch's constructor assigns an empty list
            self._groups.groups = groups

    @property
    def learning_rate(self) -> Any:
        """The rate of the groups that were given none of their own. It can be set."""
        return self._groups.rate()

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        self._groups.set_rate(rate)

    @property
    def state(self) -> Any:
        """Each variable's live slots."""
        self._queue.settle()
        return MappingProxyType(defaultdict(dict, self._slots.by_variable()))

    @state.setter
    def state(self, slots: Any) -> None:
        if slots:
            raise Error(f"Give {self.name} its slots with load_state_dict.")
        if self._slots.variables:
            self.reset_optimizer_state()

    @property
    def gradient_norm(self) -> torch.Tensor | None:
        """The norm that `clip_norm` found in the last step. `None` if that was skipped."""
        self._queue.settle()
        return None if self._reports.skips_in_a_row else self._norm

    def add_param_group(self, param_group: Group) -> None:
        """Add a dict of `params` and settings. Those that it leaves out are the optimizer's."""
        if param_group is not _NO_GROUP:
            self._groups.add(param_group)

    def register_gradients(
        self,
        loss: torch.Tensor | Callable[[], Any],
        vars: Any = None,
        *,
        retain_graph: bool = False,
    ) -> None:
        """Run the backward pass now, and keep the gradients for `apply_updates`.

        `vars` is a list or dict of variables, a `Network` or an `nn.Module`; the default is all
        of `param_groups`. It may grow from call to call, and parameters that are frozen now are not
        trained. Ranks do not communicate here, so several calls accumulate at no cost. Pass
        `retain_graph=True` if another loss shares the forward pass. Until the step, using a
        variable's `.grad` is using `averaged_gradients`.

        To train variables that are not trainable, such as a network's noise, pass a function that
        computes the loss: autograd must follow them from the start of the forward pass.
        """
        given = self._groups.variables() if vars is None else vars
        named, has_names = gradient_lists.as_named(given, self.name)
        with ExitStack() as stack:
            if callable(loss):
                stack.enter_context(torch.enable_grad())
                stack.enter_context(gradient_lists.followed(named.values()))
                loss = loss()
            if not isinstance(loss, torch.Tensor):
                kind = type(loss).__name__
                raise Error(f"The loss for {self.name} must be a tensor, not {kind}.")
            is_first, variables = not self._slots.variables, self._accept(named, has_names)
            if is_first:
                self._note_owner(given)
            self._register(loss, variables, retain_graph)

    def averaged_gradients(self) -> ByVariable:
        """From each variable to its unscaled gradient, averaged over all calls and ranks.

        Call it after a step's last `register_gradients`. The step uses these tensors, so they can
        be changed in place, alike on every rank. After a step it gives that step's, as clipped.
        """
        return dict(self._gradients.read())

    def apply_updates(self) -> bool:
        """Step now, along the average of all ranks' gradients. Every rank must call this.

        Returns False, on every rank, if a gradient was not finite and the step was skipped.
        """
        return self.step()  # which is what torch's schedulers watch

    def queue_updates(self) -> StepOutcome:
        """`apply_updates` without waiting for the GPU, which skips the step by itself if need be.

        The result is true or false as that of `apply_updates`, and waits when it is asked.
        """
        return self.step(wait=False)

    @without_step_hooks
    def step(self, closure: Callable[[], Any] | None = None, *, wait: bool = True) -> Any:
        """torch's name for `apply_updates`. A `closure` is called first, to register gradients."""
        if closure is not None:
            with torch.enable_grad():
                closure()
        gradients = self._gradients
        gradients.require_some()
        settings = self._groups.current()
        limits = current_limits(self.name, clip_value=self.clip_value, clip_norm=self.clip_norm)
        averages, overflow = gradients.take(partial(self._shared_settings, settings, limits))
        shifts = (self.loss_scaling_inc, -self.loss_scaling_dec) if self.use_loss_scaling else None
        queued = None if wait else self._queued(averages, overflow, shifts)
        if queued is None:
            overflow = bool(overflow)
            self._queue.settle()
        self._norm = None
        if averages and overflow is not True:
            self._update(averages, settings, limits, queued)
        if gradients.replicas is not None:
            gradients.replicas.note_step(gradients.trained)
        log2 = self._scale.current(float) if shifts else None
        self._reports.summarize([each["lr"] for each in settings], overflow, log2, self._norm)
        if queued is not None:
            self._queue.add(queued, partial(self._finish, shifts, queued.betas))
            return queued
        self._finish(shifts, {}, not overflow)
        self._queue.settle(is_last=True)
        return not overflow if wait else StepOutcome(not overflow)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the registered gradients, and clear `.grad`. A step needs no call of this."""
        self._gradients.discard()
        super().zero_grad(set_to_none)

    def reset_optimizer_state(self) -> None:
        """Forget the slots, such as Adam's moments. The loss scale stays."""
        self._queue.settle()
        self._slots.forget()

    def get_loss_scaling_var(self, device: Any = None) -> torch.Tensor | None:
        """The live log2 of the loss scale, or `None` without scaling. One serves every device."""
        self._queue.settle()
        self._scale.is_lent = self.use_loss_scaling
        return self._scale.log2 if self.use_loss_scaling else None

    def apply_loss_scaling(self, value: torch.Tensor) -> torch.Tensor:
        """For the inner gradient of a penalty. `register_gradients` scales the loss itself."""
        return self._scale.scale(as_tensor(value, "value")) if self.use_loss_scaling else value

    def undo_loss_scaling(self, value: torch.Tensor) -> torch.Tensor:
        """The inverse of `apply_loss_scaling`."""
        return self._scale.unscale(as_tensor(value, "value")) if self.use_loss_scaling else value

    def state_dict(self) -> dict[str, Any]:
        """A copy of the slots, the loss scale, and the groups' settings if those are scheduled.

        `save` and `torch.save` can store it.
        """
        self._queue.settle()
        groups = self._groups.state()
        return {
            "version": 2 if groups is None else STATE_VERSION,  # the lowest that holds it
            "rule": self.optimizer_class.__name__,
            **_copied(self._slots.state() | ({} if groups is None else {"groups": groups})),
            "loss_scaling_log2": self._scale.log2.item() if self.use_loss_scaling else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also before the first `register_gradients`. Settings stay, unless it holds them."""
        if not isinstance(state, Mapping) or state.get("version") not in (1, 2, STATE_VERSION):
            raise Error(
                f"That is no Optimizer state up to version {STATE_VERSION}. Pass what "
                "our state_dict() returned; upgrade torchtfutil if a newer one wrote it."
            )
        if state["rule"] != self.optimizer_class.__name__:
            own = self.optimizer_class.__name__
            raise Error(f"{self.name} uses {own}, but the state comes from {state['rule']}.")
        state = _copied(dict(state))
        if state["version"] == 1:  # it has no names, and Adam's powers only at index 0
            first = state["slots"].get(0, {})
            powers = {key: first[key] for key in ("beta1_power", "beta2_power") if key in first}
            state |= {"names": None, "slots": {k: v | powers for k, v in state["slots"].items()}}
        self._queue.settle()
        self._groups.check(state.get("groups"))
        self._slots.load(state)
        self._groups.load(state.get("groups"))
        if self.use_loss_scaling and state["loss_scaling_log2"] is not None:
            self._scale.log2.fill_(state["loss_scaling_log2"])

    def _refuse_hook(self, hook: Any, prepend: bool = False) -> Any:
        """Not supported, since the state has another form than torch's."""
        raise Error(f"{self.name} has no hooks on its state. Change the dict itself.")

    register_state_dict_pre_hook = register_state_dict_post_hook = _refuse_hook
    register_load_state_dict_pre_hook = register_load_state_dict_post_hook = _refuse_hook

    def __getstate__(self) -> dict[str, Any]:
        self._queue.settle(is_last=True)
        # A scheduler leaves a `step` here that is tied to this very object.
        return {key: value for key, value in vars(self).items() if key != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)  # torch's would add a setting of its own
        if "_queue" not in state:  # it was pickled before steps could be queued
            self._queue = self._scale._queue = QueuedSteps()
            self._scale.is_lent, self._gradients._overflow = False, None

    def _take_slots(
        self, slots: list[tuple[torch.Tensor, dict[str, torch.Tensor]]], shared: dict[str, float]
    ) -> None:
        """Take a checkpoint's slots. `shared` has its values for all variables: Adam's powers."""
        self._queue.settle()
        self._slots.carry(
            {each: {k: v.contiguous() for k, v in own.items()} for each, own in slots}, shared
        )

    def _register(self, loss: torch.Tensor, variables: Tensors, retain: bool) -> None:
        self._gradients.make_room()
        found: Sequence[torch.Tensor | None] = [None] * len(variables)
        if loss.requires_grad:
            with torch.enable_grad(), torch.autocast(loss.device.type, enabled=False):
                total = self.apply_loss_scaling(at_least_float32(loss).sum() if loss.ndim else loss)
                found = torch.autograd.grad(
                    total, variables, retain_graph=retain, allow_unused=True
                )
            is_new = len(variables) != len(self._gradients.trained)
            if is_new and any(each is None for each in found):
                gradient_lists.refuse_reentrant_checkpoints(loss)
        else:
            warn(f"The loss for {self.name} has no gradient: it is detached, or made in no_grad.")
        self._gradients.add(variables, found)

    def _accept(self, named: Named, has_names: bool) -> Tensors:
        """Check and remember the given variables. Returns those that are not frozen."""
        gradient_lists.refuse_frozen(named, self._slots.variables, self.name)
        variables = {each: str(name) if has_names else None for name, each in named.items()}
        self._groups.require_place(named)
        self._slots.accept(variables)
        self._groups.admit(named, has_names)
        return [each for each in variables if each.requires_grad]

    def _note_owner(self, given: Any) -> None:
        if isinstance(given, nn.Module) and not isinstance(given, Network):
            self._gradients.owner = given

    def _shared_settings(self, groups: list[Group], limits: dict[str, float]) -> dict[str, Any]:
        """What all ranks must agree on, as far as it can be compared."""
        schedule = ("use_loss_scaling", "loss_scaling_inc", "loss_scaling_dec")
        shared = {name: float(getattr(self, name)) for name in schedule} | limits
        named = dict(self.optimizer_kwargs)
        for index, group in enumerate(groups):
            prefix = f"group {index}'s " if len(groups) > 1 else ""
            named |= {prefix + ("learning_rate" if k == "lr" else k): v for k, v in group.items()}
        if len(groups) > 1:
            named["the variables' groups"] = self._groups.numbers(self._gradients.trained)
        plain = {
            name: value
            for name, value in named.items()
            if all(isinstance(each, int | float | str) for each in leaves(value))
        }
        return {"tf_optimizer": self.optimizer_class.__name__, **shared, **plain}

    def _torch_optimizer(self, settings: list[Group], masters: list[Tensors]) -> Any:
        groups = [own | {"params": each} for own, each in zip(settings, masters, strict=True)]
        # Some torch classes refuse a rate of 0, which a warm-up starts with; each step sets it.
        options = {"lr": settings[0]["lr"] or 1e-3, **self.optimizer_kwargs}
        made = self.optimizer_class(groups if len(groups) > 1 else masters[0], **options)
        share_step_hooks(self, made)
        return made

    def _queued(self, averages: ByVariable, overflow: Overflow, shifts: Any) -> QueuedStep | None:
        """`None` if the host must know first. Only Adam's kernel can skip, in float32."""
        is_watched = self._scale.is_lent or has_step_hooks(self)
        if isinstance(overflow, bool) or is_watched or self.optimizer_class is not AdamOptimizer:
            return None
        if any((x.device, x.dtype) != (overflow.device, torch.float32) for x in averages.values()):
            return None
        step = QueuedStep(self._queue, overflow, shifts or (0, 0))
        return None if step.download.has_arrived else step  # as on MPS, whose kernel cannot skip

    def _update(
        self, averages: ByVariable, settings: list[Group], limits: Any, queued: QueuedStep | None
    ) -> None:
        if limits:
            self._norm = clip([*map(self._slots.master, averages)], [*averages.values()], limits)
        make = partial(self._torch_optimizer, settings)
        options = {} if queued is None else {"queued": queued}
        self._slots.step(
            averages, [x["params"] for x in self.param_groups], settings, make, **options
        )

    def _finish(self, shifts: tuple[float, float] | None, betas: Any, stepped: bool) -> None:
        """The host's part of a step, which needs its outcome."""
        if stepped and betas:
            self._slots.advance_powers(betas)
        used = self._scale.log2.item()
        if shifts:
            self._scale.shift(shifts[not stepped])
        self._reports.note(stepped, shifts and (used, self._scale.scheduled))
        if self._reports.skips_in_a_row == 1:
            flags = nan_flags(self._gradients.trained, self._gradients.owner)
            self._queue.when_there([*flags.values()], partial(self._reports.note_nan, [*flags]))


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return map_leaves(
        lambda x: x.detach().clone() if torch.is_tensor(x) else copy.deepcopy(x), state
    )
