"""The optimizers of `tf.train`: fronts to the update rules, with their slots as variables."""

from collections.abc import Callable
from typing import Any, ClassVar

from torchtfutil.base.easydict import EasyDict
from torchtfutil.compat.ir import shapes
from torchtfutil.compat.ops import branches, creation, tf_scopes, tf_variables
from torchtfutil.compat.scripts.graph.host_calls import host_operation
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.train.optimizer_base import Optimizer, Pairs, constrained, split
from torchtfutil.compat.scripts.train.rank_averages import mark_collective
from torchtfutil.compat.scripts.train.rule_updates import RuleUpdate, merged
from torchtfutil.compat.scripts.train.sparse_gradients import IndexedSlices
from torchtfutil.compat.trace import Operation, Tensor, Variable, convert
from torchtfutil.training import update_rules

_HOOKS = ("_apply_dense", "_apply_sparse", "_apply_sparse_duplicate_indices", "_finish")


class RuleOptimizer(Optimizer):
    """Subclasses in programs read the settings under TensorFlow's private names, so those stay."""

    _RULE: ClassVar[type[update_rules.UpdateRule]]
    #: The attribute for the learning rate, and the ending of those for the settings' tensors.
    _RATE, _ENDING = "_learning_rate", "_tensor"
    #: Whether rows that a sparse gradient lacks are updated too, as with a gradient of zero.
    _UPDATES_ALL_ROWS = False

    def __init__(self, use_locking: bool, name: str, learning_rate: Any, **settings: Any) -> None:
        super().__init__(use_locking, name)
        for key, value in {"learning_rate": learning_rate, **settings}.items():
            setattr(self, self._attributes()[key], value)

    def _attributes(self) -> dict[str, str]:
        return {"learning_rate": self._RATE} | {key: f"_{key}" for key in self._RULE.SETTINGS}

    def _slot_starts(self) -> dict[str, float]:
        given = {key: getattr(self, name) for key, name in self._attributes().items()}
        return self._RULE.slot_starts(EasyDict(given))

    def _create_slots(self, var_list: list[Variable]) -> None:
        for key in self._RULE.POWERS:
            self._create_non_slot_variable(getattr(self, f"_{key}"), f"{key}_power", var_list[0])
        starts = {key: _filling(value) for key, value in self._slot_starts().items()}
        labels = {key: getattr(self, f"_{key}_name", None) or self._name for key in starts}
        for x in var_list:
            for key, start in starts.items():
                self._get_or_make_slot_with_initializer(
                    x, start, x.shape, x.dtype, key, labels[key]
                )

    def _prepare(self) -> None:
        for name in self._attributes().values():
            value = convert(self._call_if_callable(getattr(self, name)))
            shapes.merge(value.static_shape, ())
            setattr(self, name + self._ENDING, value)

    def _rule_update(self, variables: list[Variable], is_whole_step: bool = True) -> RuleUpdate:
        """`_create_slots` and `_prepare` must have been called."""
        slots = {key: [self.get_slot(x, key) for x in variables] for key in self._slot_starts()}
        powers = {key: self._get_non_slot_variable(f"{key}_power") for key in self._RULE.POWERS}
        given = {k: convert(getattr(self, v + self._ENDING)) for k, v in self._attributes().items()}
        # A number need not go to the device and back.
        settings = {key: x if x.constant is None else x.constant.item() for key, x in given.items()}
        return RuleUpdate(self._RULE, variables, slots, powers, settings, is_whole_step)

    def _is_plain(self, *further_hooks: str) -> bool:
        """Whether the class leaves the update to the rule, so that one node can do it all."""
        hooks = (*_HOOKS, *further_hooks)
        return all(getattr(type(self), name) is getattr(RuleOptimizer, name) for name in hooks)

    def _step(self, pairs: Pairs, name: str) -> Tensor:
        if not self._is_plain():
            return super()._step(pairs, name)
        step = self._node(pairs, is_whole_step=True)
        return branches.group(step, constrained([x for _, x in pairs], step), name=name)

    def _node(self, pairs: Pairs, is_whole_step: bool) -> Operation:
        update = self._rule_update([x for _, x in pairs], is_whole_step)
        grads = [g for g, _ in pairs]
        values, rows = (grads, [None] * len(grads)) if self._UPDATES_ALL_ROWS else split(grads)
        exchanges = is_whole_step and not self._gets_averages

        def run(state: SessionState, values: Any, rows: Any, settings: Any) -> None:
            update.step(state, *merged(update.variables, values, rows, settings, exchanges))

        traits: Any = {"writes": update.writes, "reads": update.reads, "is_continuous": True}
        op = f"Apply{self._RULE.__name__.removesuffix('Optimizer')}"
        step = host_operation(op, run, values, rows, [*update.settings.values()], **traits)
        if exchanges:
            mark_collective(step)
        return step

    def _apply_dense(self, grad: Any, var: Variable) -> Any:
        return self._node([(convert(grad), var)], is_whole_step=False)

    def _apply_sparse(self, grad: IndexedSlices, var: Variable) -> Any:
        return self._node([(grad, var)], is_whole_step=False)

    def _finish(self, update_ops: list[Any], name_scope: str) -> Tensor:
        steps = list(update_ops)
        with tf_scopes.control_dependencies(update_ops):
            for key in self._RULE.POWERS:
                power = self._get_non_slot_variable(f"{key}_power")
                factor = getattr(self, f"_{key}{self._ENDING}")
                steps.append(tf_variables.assign(power, tf_variables.updated(power) * factor))
        return branches.group(*steps, name=name_scope)


def _filling(value: float) -> Callable[..., Tensor]:
    return lambda shape, dtype: creation.fill(shape, convert(value, dtype))


def _offered(module: str) -> Callable[[Any], Any]:
    def offer(kind: Any) -> Any:
        name = kind.__name__
        return program(f"train.{name}", f"python.training.{module}.{name}")(kind)

    return offer


@_offered("gradient_descent")
class GradientDescentOptimizer(RuleOptimizer):
    _RULE = update_rules.GradientDescentOptimizer

    def __init__(
        self, learning_rate: Any, use_locking: bool = False, name: str = "GradientDescent"
    ) -> None:
        super().__init__(use_locking, name, learning_rate)


@_offered("momentum")
class MomentumOptimizer(RuleOptimizer):
    _RULE = update_rules.MomentumOptimizer

    def __init__(
        self,
        learning_rate: Any,
        momentum: Any,
        use_locking: bool = False,
        name: str = "Momentum",
        use_nesterov: bool = False,
    ) -> None:
        settings = {"momentum": momentum, "use_nesterov": use_nesterov}
        super().__init__(use_locking, name, learning_rate, **settings)


@_offered("adam")
class AdamOptimizer(RuleOptimizer):
    _RULE, _RATE, _ENDING, _UPDATES_ALL_ROWS = update_rules.AdamOptimizer, "_lr", "_t", True

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "Adam",
    ) -> None:
        settings = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
        super().__init__(use_locking, name, learning_rate, **settings)

    def _get_beta_accumulators(self) -> tuple[Variable, ...]:
        return tuple(self._get_non_slot_variable(f"{key}_power") for key in self._RULE.POWERS)


@_offered("rmsprop")
class RMSPropOptimizer(RuleOptimizer):
    _RULE = update_rules.RMSPropOptimizer

    def __init__(
        self,
        learning_rate: Any,
        decay: Any = 0.9,
        momentum: Any = 0.0,
        epsilon: Any = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        name: str = "RMSProp",
    ) -> None:
        settings = {"decay": decay, "momentum": momentum, "epsilon": epsilon, "centered": centered}
        super().__init__(use_locking, name, learning_rate, **settings)


@_offered("adagrad")
class AdagradOptimizer(RuleOptimizer):
    _RULE = update_rules.AdagradOptimizer

    def __init__(
        self,
        learning_rate: Any,
        initial_accumulator_value: float = 0.1,
        use_locking: bool = False,
        name: str = "Adagrad",
    ) -> None:
        if initial_accumulator_value <= 0:
            raise ValueError("initial_accumulator_value must be positive.")
        settings = {"initial_accumulator_value": initial_accumulator_value}
        super().__init__(use_locking, name, learning_rate, **settings)


@_offered("adadelta")
class AdadeltaOptimizer(RuleOptimizer):
    _RULE, _RATE, _ENDING = update_rules.AdadeltaOptimizer, "_lr", "_t"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: Any = 0.95,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "Adadelta",
    ) -> None:
        super().__init__(use_locking, name, learning_rate, rho=rho, epsilon=epsilon)


@_offered("ftrl")
class FtrlOptimizer(RuleOptimizer):
    _RULE = update_rules.FtrlOptimizer

    def __init__(
        self,
        learning_rate: Any,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        use_locking: bool = False,
        name: str = "Ftrl",
        accum_name: str | None = None,
        linear_name: str | None = None,
        l2_shrinkage_regularization_strength: float = 0.0,
    ) -> None:
        strengths = (
            l1_regularization_strength,
            l2_regularization_strength,
            l2_shrinkage_regularization_strength,
        )
        if min(-learning_rate_power, initial_accumulator_value, *strengths) < 0:
            raise ValueError("Ftrl's power must not be positive, nor its other settings negative.")
        values = (learning_rate_power, initial_accumulator_value, *strengths)
        settings = dict(zip(self._RULE.SETTINGS, values, strict=True))
        super().__init__(use_locking, name, learning_rate, **settings)
        self._accum_name, self._linear_name = accum_name, linear_name
