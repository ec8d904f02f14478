"""The optimizers of `tf.train`, whose rules differ from torch's in epsilon and starting values."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch

from torchtfutil.base.dotted_names import import_obj
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error, listing, suggestion
from torchtfutil.base.torch_internals import Foreach
from torchtfutil.training.gradient_lists import Tensors
from torchtfutil.training.queued_steps import QueuedStep

#: By a slot's name, its value for each variable.
Lists = dict[str, list[Any]]
_PLAIN_ADAM: dict[str, Any] = {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
_LATE_STEP = 1e30  # finite, since a GPU's fast arithmetic need not know infinity


class UpdateRule(torch.optim.Optimizer):
    """Settings have TensorFlow's names. `Optimizer` puts their values in the groups at each step.

    A program's graph keeps the slots itself, and calls only `slot_starts` and `update`.
    """

    SETTINGS: ClassVar[dict[str, Any]] = {}  # with their defaults; None marks a required one
    #: The settings whose powers are kept, as `NAME_power`. The exponent is the step's number.
    POWERS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: Iterable[torch.Tensor], lr: float, **settings: Any) -> None:
        super().__init__(params, {"lr": lr, **self.checked(settings)})

    @classmethod
    def checked(cls, given: dict[str, Any]) -> dict[str, Any]:
        settings = cls.SETTINGS | {k: v for k, v in given.items() if k != "use_locking"}
        for name, value in settings.items():
            if name not in cls.SETTINGS:
                takes = listing(["learning_rate", *cls.SETTINGS])
                raise Error(f"tf.train.{cls.__name__} has no setting {name!r}. It takes {takes}.")
            if value is None:
                raise Error(f"tf.train.{cls.__name__} needs {name}=.")
        return settings

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for params, settings, states in self._due():
            for key, factor in [(f"{name}_power", settings[name]) for name in self.POWERS]:
                for state in states:
                    state[key] *= factor
            slots = {name: [each[name] for each in states] for name in self._starts(settings)}
            self.update(params, [each.grad for each in params], settings.lr, settings, slots)

    def _due(self) -> Iterator[tuple[list[Any], Any, list[dict[str, Any]]]]:
        """For each group: the variables that have a gradient, the settings, and their slots."""
        for group in self.param_groups:
            if params := [each for each in group["params"] if each.grad is not None]:
                settings, states = EasyDict(group), [self.state[each] for each in params]
                starts = self._starts(settings)
                for each, state in zip(params, states, strict=True):
                    if not starts.keys() <= state.keys():
                        for name, value in starts.items():
                            is_number = name.endswith("_power")
                            state.setdefault(
                                name, value if is_number else torch.full_like(each, value)
                            )
                yield params, settings, states

    def _starts(self, settings: Any) -> dict[str, float]:
        """Each variable has its own powers: one that was frozen for a while has fewer steps."""
        return self.slot_starts(settings) | {f"{name}_power": 1.0 for name in self.POWERS}

    @staticmethod
    def slot_starts(settings: Any) -> dict[str, float]:
        """What fills each slot at first, in the order in which TensorFlow makes them."""
        return {}

    @staticmethod
    def update(params: Tensors, grads: Tensors, rate: float, settings: Any, slots: Lists) -> None:
        """Changes `params` and the slots. The gradients are only read."""
        raise NotImplementedError


def _average_in_squares(averages: Tensors, values: Tensors, decay: float) -> None:
    Foreach.mul_(averages, decay)
    Foreach.addcmul_(averages, values, values, 1 - decay)


def _root_of_sum(values: Any, epsilon: float) -> Any:
    sums = Foreach.add(values, epsilon)
    Foreach.sqrt_(sums)
    return sums


class GradientDescentOptimizer(UpdateRule):
    @staticmethod
    def update(params: Tensors, grads: Tensors, rate: float, settings: Any, slots: Lists) -> None:
        Foreach.add_(params, grads, alpha=-rate)


class MomentumOptimizer(UpdateRule):
    SETTINGS: ClassVar = {"momentum": None, "use_nesterov": False}

    @staticmethod
    def slot_starts(settings: Any) -> dict[str, float]:
        return {"momentum": 0.0}

    @staticmethod
    def update(params: Tensors, grads: Tensors, rate: float, settings: Any, slots: Lists) -> None:
        velocity, momentum = slots["momentum"], settings.momentum
        Foreach.mul_(velocity, momentum)
        Foreach.add_(velocity, grads)
        steps = Foreach.add(grads, velocity, alpha=momentum) if settings.use_nesterov else velocity
        Foreach.add_(params, steps, alpha=-rate)


class AdamOptimizer(UpdateRule):
    SETTINGS: ClassVar = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
    POWERS = ("beta1", "beta2")

    @staticmethod
    def slot_starts(settings: Any) -> dict[str, float]:
        return {"m": 0.0, "v": 0.0}

    @staticmethod
    def update(params: Tensors, grads: Tensors, rate: float, settings: Any, slots: Lists) -> None:
        _checked_betas(settings)
        powers = zip(slots["beta1_power"], slots["beta2_power"], strict=True)
        sizes = [_corrected(rate, *each) for each in powers]
        _fused_adam(zip(params, grads, slots["m"], slots["v"], sizes, strict=True), settings)

    def step(self, closure: Any = None, queued: QueuedStep | None = None) -> Any:
        """The GPU skips a `queued` step by itself. The powers are left for when that is known."""
        if queued is None:
            return super().step()
        with torch.no_grad():
            return self._queue(queued, queued.earlier())

    def _queue(self, step: QueuedStep, earlier: QueuedStep | None) -> None:
        for params, settings, states in self._due():
            (beta1, beta2), rows = _checked_betas(settings), []
            for x, state in zip(params, states, strict=True):
                step.betas[x] = beta1, beta2
                first, second = state["beta1_power"], state["beta2_power"]
                size: Any = _corrected(settings.lr, first * beta1, second * beta2)
                if earlier is not None and (between := earlier.betas.get(x)):
                    first, second = first * between[0] * beta1, second * between[1] * beta2
                    size = earlier.choose(_corrected(settings.lr, first, second), size)
                rows.append((x, x.grad, state["m"], state["v"], size))
            _fused_adam(rows, settings, found_inf=step.overflow)


def _checked_betas(settings: Any) -> tuple[float, float]:
    beta1, beta2 = settings.beta1, settings.beta2
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise Error(f"Adam's beta1 and beta2 must be from 0 to below 1, not {beta1}, {beta2}.")
    return beta1, beta2


def _corrected(rate: float, beta1_power: float, beta2_power: float) -> float:
    return rate * math.sqrt(1 - beta2_power) / (1 - beta1_power)


def _fused_adam(entries: Iterable[Any], settings: Any, **options: Any) -> None:
    """An entry is a variable, its gradient, its two moments and its corrected rate."""
    groups, params, copies = defaultdict(list), [], list[tuple[torch.Tensor, torch.Tensor]]()
    for x, g, mean, square, size in entries:
        row = x, g, mean, square
        if not x.stride() == g.stride() == mean.stride() == square.stride():
            # The kernel takes no notice of strides.
            row = x.contiguous(), g.contiguous(), mean.contiguous(), square.contiguous()
            copies += zip((x, mean, square), (row[0], *row[2:]), strict=True)
        groups[size, x.device, x.dtype].append(row)
        params.append(x)
    options |= {"beta1": settings.beta1, "beta2": settings.beta2, "eps": settings.epsilon}
    for (size, device, _), rows in groups.items():
        # Epsilon is added to the root before the bias correction; torch adds it afterwards.
        # So `size` has the correction, and torch is told of a step so late that it makes none.
        steps = [torch.full((), _LATE_STEP, dtype=torch.float32, device=device)] * len(rows)
        Foreach.adam_(*zip(*rows, strict=True), [], steps, lr=size, **options, **_PLAIN_ADAM)
    for original, copy in copies:
        original.copy_(copy)
    torch.autograd.graph.increment_version(params)  # which the kernel does not


class RMSPropOptimizer(UpdateRule):
    SETTINGS: ClassVar = {"decay": 0.9, "momentum": 0.0, "epsilon": 1e-10, "centered": False}

    @staticmethod
    def slot_starts(settings: Any) -> dict[str, float]:
        return {"rms": 1.0, **({"mg": 0.0} if settings.centered else {}), "momentum": 0.0}

    @staticmethod
    def update(params: Tensors, grads: Tensors, rate: float, settings: Any, slots: Lists) -> None:
        square, velocity = slots["rms"], slots["momentum"]
        _average_in_squares(square, grads, settings.decay)
        spread: Any = square
        if settings.centered:
            mean = slots["mg"]
            Foreach.lerp_(mean, grads, 1 - settings.decay)
            spread = Foreach.addcmul(square, mean, mean, -1)
        Foreach.mul_(velocity, settings.momentum)
        Foreach.addcdiv_(velocity, grads, _root_of_sum(spread, settings.epsilon), rate)
        Foreach.sub_(params, velocity)


class AdagradOptimizer(UpdateRule):
    SETTINGS: ClassVar = {"initial_accumulator_value": 0.1}

    @staticmethod
    def slot_starts(settings: Any) -> dict[str, float]:
        if settings.initial_accumulator_value <= 0:  # a zero gradient would be divided by zero
            raise Error("tf.train.AdagradOptimizer needs a positive initial_accumulator_value.")
        return {"accumulator": settings.initial_accumulator_value}

    @staticmethod
    def update(params: Tensors, grads: Tensors, rate: float, settings: Any, slots: Lists) -> None:
        total = slots["accumulator"]
        Foreach.addcmul_(total, grads, grads)
        Foreach.addcdiv_(params, grads, Foreach.sqrt(total), -rate)


class AdadeltaOptimizer(UpdateRule):
    SETTINGS: ClassVar = {"rho": 0.95, "epsilon": 1e-8}

    @staticmethod
    def slot_starts(settings: Any) -> dict[str, float]:
        return {"accum": 0.0, "accum_update": 0.0}

    @staticmethod
    def update(params: Tensors, grads: Tensors, rate: float, settings: Any, slots: Lists) -> None:
        square, step_square = slots["accum"], slots["accum_update"]
        _average_in_squares(square, grads, settings.rho)
        steps = _root_of_sum(step_square, settings.epsilon)
        Foreach.div_(steps, _root_of_sum(square, settings.epsilon))
        Foreach.mul_(steps, grads)
        _average_in_squares(step_square, steps, settings.rho)
        Foreach.add_(params, steps, alpha=-rate)


class FtrlOptimizer(UpdateRule):
    SETTINGS: ClassVar = {
        "learning_rate_power": -0.5,
        "initial_accumulator_value": 0.1,
        "l1_regularization_strength": 0.0,
        "l2_regularization_strength": 0.0,
        "l2_shrinkage_regularization_strength": 0.0,
    }

    @staticmethod
    def slot_starts(settings: Any) -> dict[str, float]:
        return {"accum": settings.initial_accumulator_value, "linear": 0.0}

    @staticmethod
    def update(params: Tensors, grads: Tensors, rate: float, settings: Any, slots: Lists) -> None:
        l1, l2 = settings.l1_regularization_strength, settings.l2_regularization_strength
        shrinkage, power = (
            settings.l2_shrinkage_regularization_strength,
            settings.learning_rate_power,
        )
        for x, g, total, linear in zip(params, grads, slots["accum"], slots["linear"], strict=True):
            before, after = total**-power, total.addcmul_(g, g) ** -power
            linear += g + (2 * shrinkage - (after - before) / rate) * x
            best = (l1 * linear.sign() - linear) / (after / rate + 2 * l2)
            x.copy_(torch.where(linear.abs() > l1, best, 0.0))


_RULES = {rule.__name__: rule for rule in UpdateRule.__subclasses__()}


def find_optimizer_class(wanted: Any) -> type[torch.optim.Optimizer]:
    """From a name in `tf.train`, or a `torch.optim.Optimizer` class or its dotted name."""
    if isinstance(wanted, type) and wanted.__module__.startswith("tensorflow."):
        wanted = f"tf.train.{wanted.__name__}"
    # A program's stand-in for a class of `tf.train` names its rule. A subclass of that does not.
    found = vars(wanted).get("_RULE", wanted) if isinstance(wanted, type) else wanted
    if isinstance(wanted, str):
        package, _, name = wanted.rpartition(".")
        if package.partition(".")[0] in ("", "tf", "tensorflow"):
            found = _RULES.get(name)
        else:
            found = import_obj(wanted)
    if found in (torch.optim.LBFGS, torch.optim.SparseAdam):
        raise Error(
            f"{found.__name__} cannot step from dense, averaged gradients. Use another class."
        )
    if isinstance(found, type) and issubclass(found, torch.optim.Optimizer):
        return found
    known = [f"tf.train.{name}" for name in _RULES]
    raise Error(
        f"{wanted!r} is not an optimizer class. Use one of {listing(known)}, or a torch class such "
        f"as 'torch.optim.AdamW'.{suggestion(str(wanted), known)}"
    )
