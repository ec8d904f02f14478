"""The optimizers of `tf.train`, whose rules differ from torch's in epsilon and starting values."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import torch

from torchtfutil.base.dotted_names import import_obj
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error, listing, suggestion
from torchtfutil.base.torch_internals import Foreach
from torchtfutil.training.gradient_lists import Tensors


class UpdateRule(torch.optim.Optimizer):
    """Settings have TensorFlow's names. `Optimizer` puts their values into the group at each step.

    A step may overwrite the gradients, which belong to `Optimizer`.
    """

    SETTINGS: ClassVar[dict[str, Any]] = {}  # with their defaults; None marks a required one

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
        (group,) = self.param_groups
        params = self._trained()
        grads: Any = [each.grad for each in params]
        self.update(params, grads, group["lr"], EasyDict(group))

    def _trained(self) -> Tensors:
        return [each for each in self.param_groups[0]["params"] if each.grad is not None]

    def update(self, params: Tensors, grads: Tensors, rate: float, settings: EasyDict) -> None:
        raise NotImplementedError

    def slot(self, name: str, start: float = 0.0) -> Tensors:
        """A tensor for each trained variable, made when first asked for."""
        params = self._trained()
        states = [self.state[each] for each in params]
        for each, state in zip(params, states, strict=True):
            if name not in state:
                state[name] = torch.full_like(each, start)
        return [state[name] for state in states]


def _average_in_squares(averages: Tensors, values: Tensors, decay: float) -> None:
    Foreach.mul_(averages, decay)
    Foreach.addcmul_(averages, values, values, 1 - decay)


def _root_of_sum(values: Any, epsilon: float) -> Any:
    sums = Foreach.add(values, epsilon)
    Foreach.sqrt_(sums)
    return sums


class GradientDescentOptimizer(UpdateRule):
    def update(self, params: Tensors, grads: Tensors, rate: float, settings: EasyDict) -> None:
        Foreach.add_(params, grads, alpha=-rate)


class MomentumOptimizer(UpdateRule):
    SETTINGS: ClassVar = {"momentum": None, "use_nesterov": False}

    def update(self, params: Tensors, grads: Tensors, rate: float, settings: EasyDict) -> None:
        velocity, momentum = self.slot("momentum"), settings.momentum
        Foreach.mul_(velocity, momentum)
        Foreach.add_(velocity, grads)
        steps = Foreach.add(grads, velocity, alpha=momentum) if settings.use_nesterov else velocity
        Foreach.add_(params, steps, alpha=-rate)


class AdamOptimizer(UpdateRule):
    SETTINGS: ClassVar = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}

    def update(self, params: Tensors, grads: Tensors, rate: float, settings: EasyDict) -> None:
        beta1, beta2 = settings.beta1, settings.beta2
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise Error(f"Adam's beta1 and beta2 must be from 0 to below 1, not {beta1}, {beta2}.")
        mean, square, sizes = self.slot("m"), self.slot("v"), []
        for each in params:  # one that was frozen for a while has taken fewer steps
            state = self.state[each]
            state["beta1_power"] = state.get("beta1_power", 1.0) * beta1
            state["beta2_power"] = state.get("beta2_power", 1.0) * beta2
            sizes.append(-rate * math.sqrt(1 - state["beta2_power"]) / (1 - state["beta1_power"]))
        Foreach.lerp_(mean, grads, 1 - beta1)
        _average_in_squares(square, grads, beta2)
        # Epsilon is added to the root before the bias correction; torch adds it afterwards.
        roots = grads  # no longer needed, and new memory would cost more than the arithmetic
        Foreach.copy_(roots, square)
        Foreach.sqrt_(roots)
        Foreach.add_(roots, settings.epsilon)
        Foreach.addcdiv_(params, mean, roots, sizes)


class RMSPropOptimizer(UpdateRule):
    SETTINGS: ClassVar = {"decay": 0.9, "momentum": 0.0, "epsilon": 1e-10, "centered": False}

    def update(self, params: Tensors, grads: Tensors, rate: float, settings: EasyDict) -> None:
        square, velocity = self.slot("rms", 1.0), self.slot("momentum")
        _average_in_squares(square, grads, settings.decay)
        spread: Any = square
        if settings.centered:
            mean = self.slot("mg")
            Foreach.lerp_(mean, grads, 1 - settings.decay)
            spread = Foreach.addcmul(square, mean, mean, -1)
        Foreach.mul_(velocity, settings.momentum)
        Foreach.addcdiv_(velocity, grads, _root_of_sum(spread, settings.epsilon), rate)
        Foreach.sub_(params, velocity)


class AdagradOptimizer(UpdateRule):
    SETTINGS: ClassVar = {"initial_accumulator_value": 0.1}

    def update(self, params: Tensors, grads: Tensors, rate: float, settings: EasyDict) -> None:
        if settings.initial_accumulator_value <= 0:  # a zero gradient would be divided by zero
            raise Error("tf.train.AdagradOptimizer needs a positive initial_accumulator_value.")
        total = self.slot("accumulator", settings.initial_accumulator_value)
        Foreach.addcmul_(total, grads, grads)
        Foreach.addcdiv_(params, grads, Foreach.sqrt(total), -rate)


class AdadeltaOptimizer(UpdateRule):
    SETTINGS: ClassVar = {"rho": 0.95, "epsilon": 1e-8}

    def update(self, params: Tensors, grads: Tensors, rate: float, settings: EasyDict) -> None:
        square, step_square = self.slot("accum"), self.slot("accum_update")
        _average_in_squares(square, grads, settings.rho)
        steps = _root_of_sum(step_square, settings.epsilon)
        Foreach.div_(steps, _root_of_sum(square, settings.epsilon))
        Foreach.mul_(steps, grads)
        _average_in_squares(step_square, steps, settings.rho)
        Foreach.add_(params, steps, alpha=-rate)


_RULES = {rule.__name__: rule for rule in UpdateRule.__subclasses__()}


def find_optimizer_class(wanted: Any) -> type[torch.optim.Optimizer]:
    """From a name in `tf.train`, or a `torch.optim.Optimizer` class or its dotted name."""
    if isinstance(wanted, type) and wanted.__module__.startswith("tensorflow."):
        wanted = f"tf.train.{wanted.__name__}"
    found = wanted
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
