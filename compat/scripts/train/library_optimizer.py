"""The `Optimizer` of tfutil and of every dnnlib, and dnnlib's `SimpleAdam`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from torchtfutil.base import dotted_names
from torchtfutil.base.structures import map_leaves
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ops import arithmetic, branches, tf_scopes, tf_variables, types
from torchtfutil.compat.scripts.graph.host_calls import host_tensors
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.graph.program_session import chosen_session
from torchtfutil.compat.scripts.library import fork_files, script_network
from torchtfutil.compat.scripts.program_names import PROGRAM_MEMBERS, offer
from torchtfutil.compat.scripts.train.memory_statistics import report_memory
from torchtfutil.compat.scripts.train.rank_averages import mark_collective
from torchtfutil.compat.scripts.train.rule_optimizers import AdamOptimizer, RuleOptimizer
from torchtfutil.compat.scripts.train.tower_updates import TowerUpdate
from torchtfutil.compat.trace import Operation, Tensor, Variable, convert
from torchtfutil.state.session import current_value
from torchtfutil.training import optimizer as eager
from torchtfutil.training.step_reports import StepReports

_HOMES = ("dnnlib.tflib.optimizer", "tfutil")
_SCALING = {
    "use_loss_scaling": False,
    "loss_scaling_init": 64.0,
    "loss_scaling_inc": 0.0005,
    "loss_scaling_dec": 1.0,
}
# In the order of the later libraries' parameters. The earlier ones have only those for scaling.
_OPTIONS = {"minibatch_multiplier": None, "share": None, **_SCALING, "report_mem_usage": False}


@dataclass
class _Tower:
    optimizer: Any
    scale: Variable | None
    grads: dict[Variable, list[Any]] = field(default_factory=dict)


@offer("tfutil dnnlib.tflib dnnlib.tflib.optimizer")
class Optimizer:
    """Builds a training operation, or if it is given torch tensors, passes them to torchtfutil's.

    A tower is the losses and variables of one `tf.device`. Each steps along the mean of all.
    """

    minibatch_multiplier: Any
    use_loss_scaling: bool
    loss_scaling_init: Any
    loss_scaling_inc: Any
    loss_scaling_dec: Any

    def __init__(
        self,
        name: str = "Train",
        tf_optimizer: Any = "tf.train.AdamOptimizer",
        learning_rate: Any = 0.001,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        names = _SCALING if args and isinstance(args[0], bool) else _OPTIONS
        if len(args) > len(names):
            raise TypeError(f"An Optimizer takes {args[len(names) :]} only as keyword arguments.")
        options = _OPTIONS | dict(zip(names, args, strict=False))
        options |= {key: kwargs.pop(key) for key in _OPTIONS if key in kwargs}
        share, self._reports_memory = options.pop("share"), options.pop("report_mem_usage")
        vars(self).update(options)
        self.name, self.id, self.learning_rate = name, name.replace("/", "."), learning_rate
        self.scope = default_graph().unique_name(self.id)
        self.optimizer_class, self.optimizer_kwargs = _class_of(tf_optimizer), kwargs
        self._towers: dict[str, _Tower] = {}
        self._optimizers: dict[str, Any] = {} if share is None else self._shared_with(share)
        self._is_shared, self._is_finished = share is not None, False
        self._eager: eager.Optimizer | None = None
        kind = self.optimizer_class
        if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer):
            self._in_torch()

    def _shared_with(self, other: Any) -> dict[str, Any]:
        fields = ("optimizer_class", "learning_rate", "optimizer_kwargs")
        if not isinstance(other, Optimizer) or any(vars(self)[x] != vars(other)[x] for x in fields):
            raise ValueError(f"{self.name} can share only an Optimizer with the same settings.")
        other._is_shared = True
        return other._optimizers

    def register_gradients(
        self, loss: Any, trainable_vars: Any = None, *, vars: Any = None, **options: Any
    ) -> None:
        given = vars if trainable_vars is None else trainable_vars
        if torch.is_tensor(loss) or callable(loss) or options:
            given = list(given.values()) if isinstance(given, Mapping) else given
            return self._in_torch().register_gradients(
                loss, map_leaves(_as_torch, given), **options
            )
        self._require_unfinished()
        variables = list(given.values() if isinstance(given, Mapping) else given or ())
        if not (variables and all(isinstance(each, Variable) for each in variables)):
            raise TypeError(f"{self.name} needs a list or dict of variables, as net.trainables is.")
        tower = self._tower(convert(loss).device)
        self._require_clones(tower, variables)
        with tf_scopes.name_scope(f"{self.id}_gradients"), tf_scopes.device(loss.device):
            label = f"{self.id}/mem_usage_gb"
            before = [report_memory(label, loss)] if self._reports_memory else []
            self._reports_memory = False
            with tf_scopes.control_dependencies(before):
                scaled = self.apply_loss_scaling(types.cast(loss, dtypes.float32))
                pairs = tower.optimizer.compute_gradients(scaled, variables, gate_gradients=0)
        for gradient, variable in pairs:
            tower.grads.setdefault(variable, []).append(gradient)

    def apply_updates(self, allow_no_op: bool = False) -> Operation | bool:
        """Also initializes the optimizer's variables in the default session."""
        if self._eager is not None:
            return self._eager.apply_updates()
        self._require_unfinished()
        towers = [each for each in self._towers.values() if each.grads]
        if not (towers or allow_no_op):
            raise ValueError(f"{self.name} has no gradients. Call register_gradients first.")
        self._is_finished = True
        with tf_scopes.name_scope(f"{self.scope}/"):
            step = branches.group(self._steps(towers) if towers else [], name="TrainingOp")
        if towers:
            self.reset_optimizer_state()
            session = chosen_session()
            scales = (each.scale for each in towers if each.scale is not None)
            session.run([x.start_op for x in scales if not session.state.is_initialized(x)])
        return step

    def reset_optimizer_state(self) -> None:
        """The loss scale stays, and so do the gradients that have been accumulated."""
        if self._eager is not None:
            return self._eager.reset_optimizer_state()
        variables = [x for each in self._towers.values() for x in each.optimizer.variables()]
        chosen_session().run([each.initializer for each in variables])

    def get_loss_scaling_var(self, device: str = "") -> Any:
        if self._eager is not None:
            return self._eager.get_loss_scaling_var()
        return self._tower(device).scale if self.use_loss_scaling else None

    def apply_loss_scaling(self, value: Any) -> Any:
        if torch.is_tensor(value):
            return self._in_torch().apply_loss_scaling(value)
        return self._scaled(value, 1.0)

    def undo_loss_scaling(self, value: Any) -> Any:
        if torch.is_tensor(value):
            return self._in_torch().undo_loss_scaling(value)
        return self._scaled(value, -1.0)

    def state_dict(self) -> dict[str, Any]:
        return self._in_torch().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._in_torch().load_state_dict(state)

    def __getattr__(self, name: str) -> Any:
        """A method that the program's own copy of the library has added."""
        files = () if name.startswith("__") else map(fork_files.replaced_file, _HOMES)
        for file in filter(None, files):
            if (method := file.method("Optimizer", name)) is not None:
                return method.__get__(self, type(self))
        raise AttributeError(f"An Optimizer has no {name!r} in torchtfutil.")

    def _scaled(self, value: Any, sign: float) -> Any:
        log2 = self.get_loss_scaling_var(convert(value).device)
        return value if log2 is None else convert(value) * arithmetic.power(2.0, log2 * sign)

    def _tower(self, device: str) -> _Tower:
        if self._eager is not None:
            raise TypeError(f"{self.name} trains torch tensors, so it cannot also build a graph.")
        with tf_scopes.device(device), tf_scopes.name_scope(f"{self.scope}/Devices/"):
            device = default_graph().trace.placement  # in its usual spelling
            if device not in self._optimizers:
                name = f"{self.scope.replace('/', '_')}_opt{len(self._optimizers)}"
                settings = {"learning_rate": self.learning_rate, **self.optimizer_kwargs}
                self._optimizers[device] = self.optimizer_class(name=name, **settings)
            if device not in self._towers:
                self._towers[device] = tower = _Tower(self._optimizers[device], None)
                if self.use_loss_scaling:
                    start = float(self.loss_scaling_init)
                    tower.scale = tf_variables.create_variable(
                        start, False, name="loss_scaling_var"
                    )
        return self._towers[device]

    def _require_unfinished(self) -> None:
        if self._is_finished:
            raise ValueError(f"{self.name} has built its training operation. Run that one again.")

    def _require_clones(self, tower: _Tower, variables: list[Variable]) -> None:
        for device, other in self._towers.items():
            if other is tower or not other.grads:
                continue
            if [x.dims for x in other.grads] != [x.dims for x in variables]:
                raise ValueError(f"{self.name} was given variables of other shapes on {device!r}.")
            if any(each in other.grads for each in variables):
                raise ValueError(
                    f"{self.name} was given the same variables on {device!r}. Each device needs a "
                    "clone of the network."
                )

    def _steps(self, towers: list[_Tower]) -> list[Any]:
        """One node, unless the program's own optimizer class or a constraint must be traced."""
        updates = [_rule_update(each) for each in towers] if all(map(_is_plain, towers)) else []
        counts = [{x: len(own) for x, own in each.grads.items()} for each in towers]
        scales = [each.scale for each in towers if each.scale is not None]
        update = TowerUpdate(StepReports(self.name), counts, updates, scales)
        grads = [[[g for g in own if g is not None] for own in x.grads.values()] for x in towers]
        multiplier = 1 if self.minibatch_multiplier is None else convert(self.minibatch_multiplier)
        shifts = [convert(self.loss_scaling_inc), convert(self.loss_scaling_dec)]
        settings = [*updates[0].settings.values()] if updates else [convert(self.learning_rate)]
        kinds = [((), dtypes.bool_), *((x.dims, dtypes.float32) for x in counts[0] if not updates)]
        args = (grads, multiplier, shifts, settings)
        traits: Any = {"writes": update.writes, "is_continuous": True}
        is_due, *means = host_tensors("ApplyUpdates", update, *args, results=kinds, **traits)
        mark_collective(is_due)
        if updates:
            return [is_due]
        return [branches.cond(is_due, partial(_applied, x, means), branches.no_op) for x in towers]

    def _in_torch(self) -> eager.Optimizer:
        """For a script whose losses have been rewritten in torch."""
        if self._is_shared or self.minibatch_multiplier is not None or self._towers:
            raise TypeError(
                f"{self.name} builds a graph, so it cannot also train torch tensors. Use "
                "torchtfutil.Optimizer for those."
            )
        if self._eager is None:
            settings = {key: vars(self)[key] for key in _SCALING} | self.optimizer_kwargs
            self._eager = eager.Optimizer(self.name, self.optimizer_class, self._rate, **settings)
        return self._eager

    _for_torch = _in_torch

    def _rate(self) -> float:
        rate = self.learning_rate
        rate = chosen_session().run(rate) if isinstance(rate, Tensor) else rate
        return current_value(rate, "learning_rate")


@offer("dnnlib.tflib.optimizer")
class SimpleAdam(AdamOptimizer):
    """Adam, except that each `apply_gradients` has moments of its own."""

    def __init__(
        self,
        name: str = "Adam",
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, name=name)
        self.name, self.learning_rate = name, learning_rate
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
        self.all_state_vars: list[Variable] = []

    def variables(self) -> list[Variable]:
        return self.all_state_vars

    def _create_slots(self, var_list: list[Variable]) -> None:
        self._slots, self._non_slot_dict = {}, {}
        super()._create_slots(var_list)
        self.all_state_vars += super().variables()


def _class_of(wanted: Any) -> Any:
    if not isinstance(wanted, str):
        return wanted
    package, _, name = wanted.rpartition(".")
    if package in ("", "tf.train", "tensorflow.train"):
        wanted = f"tensorflow.train.{name}"
    return PROGRAM_MEMBERS.get(wanted) or dotted_names.import_obj(wanted)


def _is_plain(tower: _Tower) -> bool:
    is_rule = isinstance(tower.optimizer, RuleOptimizer)
    is_free = not any(each.constraint for each in tower.grads)
    return is_rule and is_free and tower.optimizer._is_plain("apply_gradients")


def _rule_update(tower: _Tower) -> Any:
    with tf_scopes.init_scope():
        tower.optimizer._create_slots([*tower.grads])
    tower.optimizer._prepare()
    return tower.optimizer._rule_update([*tower.grads])


def _applied(tower: _Tower, means: list[Tensor]) -> Operation:
    tower.optimizer._gets_averages = True
    pairs = [(types.cast(g, x.dtype), x) for g, x in zip(means, tower.grads, strict=True)]
    return branches.group(tower.optimizer.apply_gradients(pairs))


def _as_torch(value: Any) -> Any:
    if isinstance(value, Variable):
        return chosen_session().state.value_of(value)
    return script_network._plain(value)
