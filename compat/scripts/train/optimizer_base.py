"""`tf.train.Optimizer`, with the private methods that programs override and call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torchtfutil.base.structures import Walker, leaves
from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ops import branches, initializers, tf_scopes, tf_variables
from torchtfutil.compat.ops.neural.collections import add_to_collection, get_collection
from torchtfutil.compat.ops.registry import member
from torchtfutil.compat.scripts.graph.host_calls import host_tensors
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.train import slot_variables
from torchtfutil.compat.scripts.train.rank_averages import has_replicas, mark_collective
from torchtfutil.compat.scripts.train.rule_updates import merged
from torchtfutil.compat.scripts.train.sparse_gradients import IndexedSlices, gradients
from torchtfutil.compat.trace import Operation, Tensor, Variable, convert, tracer
from torchtfutil.state.collection_store import GraphKeys

#: Gradients with their variables.
Pairs = list[tuple[Tensor, Variable]]
_NEST = Walker((*Walker.kinds, set), sorts_keys=True)  # what a `var_list` may be made of


@program("train.Optimizer", "python.training.optimizer.Optimizer")
class Optimizer:
    """Gating has no meaning here, since every gradient is taken before the first update."""

    GATE_NONE, GATE_OP, GATE_GRAPH = range(3)
    #: Set by a caller that has averaged the gradients over the ranks already.
    _gets_averages = False

    def __init__(self, use_locking: bool, name: str) -> None:
        if not name:
            raise ValueError("An optimizer needs a name.")
        self._use_locking, self._name = use_locking, name
        self._slots: dict[str, dict[Variable, Variable]] = {}
        self._non_slot_dict: dict[tuple[str, Any], Variable] = {}

    def get_name(self) -> str:
        return self._name

    def minimize(
        self,
        loss: Any,
        global_step: Any = None,
        var_list: Any = None,
        gate_gradients: int = GATE_OP,
        aggregation_method: Any = None,
        colocate_gradients_with_ops: bool = False,
        name: str | None = None,
        grad_loss: Any = None,
    ) -> Operation:
        pairs = self.compute_gradients(
            loss,
            var_list=var_list,
            gate_gradients=gate_gradients,
            aggregation_method=aggregation_method,
            colocate_gradients_with_ops=colocate_gradients_with_ops,
            grad_loss=grad_loss,
        )
        return self.apply_gradients(pairs, global_step=global_step, name=name)

    def compute_gradients(
        self,
        loss: Any,
        var_list: Any = None,
        gate_gradients: int = GATE_OP,
        aggregation_method: Any = None,
        colocate_gradients_with_ops: bool = False,
        grad_loss: Any = None,
    ) -> list[tuple[Any, Variable]]:
        if gate_gradients not in (Optimizer.GATE_NONE, Optimizer.GATE_OP, Optimizer.GATE_GRAPH):
            raise ValueError(f"gate_gradients is no Optimizer.GATE_ constant: {gate_gradients!r}")
        loss = loss() if callable(loss) else loss
        _refuse_torch([loss])
        self._assert_valid_dtypes([loss])
        with tracer.tracing(loss.home or tracer.current()):
            given = get_collection(GraphKeys.TRAINABLE_VARIABLES) if var_list is None else var_list
            if not (variables := list(_NEST.leaves(given))):
                raise ValueError("No variables to optimize.")
            return list(zip(gradients(loss, variables, grad_loss), variables, strict=True))

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> Operation:
        if not (given := [(g, x) for g, x in grads_and_vars]):
            raise ValueError("No variables provided.")
        _refuse_torch(given)
        if not (pairs := [(g, x) for g, x in given if g is not None]):
            names = ", ".join(x.name for _, x in given)
            raise ValueError(f"No gradients provided for any variable: {names}.")
        homes = (x.home for x in leaves(pairs) if isinstance(x, Tensor) and x.home)
        with tracer.tracing(next(homes, tracer.current())):
            pairs = [(_checked(g, x), x) for g, x in pairs]
            with tf_scopes.init_scope():
                self._create_slots([x for _, x in pairs])
            with tf_scopes.name_scope(name, self._name) as scope:
                self._prepare()
                step = self._step(pairs, scope if global_step is None else "update")
                if global_step is not None:
                    with tf_scopes.control_dependencies([step]):
                        step = tf_variables.assign_add(global_step, 1, name=scope)
            add_to_collection(GraphKeys.TRAIN_OP, step.op)
        return step.op

    def _step(self, pairs: Pairs, name: str) -> Tensor:
        """An operation for each variable, from the methods that a subclass has."""
        if has_replicas() and not self._gets_averages:
            pairs = _over_ranks(pairs)
        updates = []
        for gradient, variable in pairs:
            is_sparse = isinstance(gradient, IndexedSlices)
            apply = self._apply_sparse_duplicate_indices if is_sparse else self._apply_dense
            with tf_scopes.name_scope(f"update_{variable.op.name}"):
                update = apply(gradient, variable)
                updates.append(branches.group(update, constrained([variable], update)))
        return self._finish(updates, name)

    def get_slot(self, var: Variable, name: str) -> Any:
        return self._slots.get(name, {}).get(var)

    def get_slot_names(self) -> list[str]:
        return sorted(self._slots)

    def variables(self) -> list[Variable]:
        slots = (each for slot in self._slots.values() for each in slot.values())
        own = (x for x in (*self._non_slot_variables(), *slots) if x.home is default_graph().trace)
        return sorted(own, key=lambda each: each.name)

    def _create_slots(self, var_list: list[Variable]) -> None:
        """A subclass makes its variables here."""

    def _prepare(self) -> None:
        """A subclass makes tensors of its settings here."""

    def _apply_dense(self, grad: Any, var: Variable) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _apply_dense.")

    def _apply_sparse(self, grad: Any, var: Variable) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _apply_sparse.")

    def _apply_sparse_duplicate_indices(self, grad: Any, var: Variable) -> Any:
        indices, places = member("unique")(grad.indices)
        values = member("unsorted_segment_sum")(grad.values, places, member("size")(indices))
        return self._apply_sparse(IndexedSlices(values, indices, grad.dense_shape), var)

    def _finish(self, update_ops: list[Any], name_scope: str) -> Tensor:
        return branches.group(*update_ops, name=name_scope)

    def _slot_dict(self, slot_name: str) -> dict[Variable, Variable]:
        return self._slots.setdefault(slot_name, {})

    def _get_or_make_slot_with_initializer(
        self, var: Variable, initializer: Any, shape: Any, dtype: Any, slot_name: str, op_name: str
    ) -> Variable:
        if var not in (slots := self._slot_dict(slot_name)):
            make = slot_variables.create_slot_with_initializer
            slots[var] = make(var, initializer, shape, dtype, op_name)
        return slots[var]

    def _get_or_make_slot(self, var: Variable, val: Any, slot_name: str, op_name: str) -> Variable:
        return self._get_or_make_slot_with_initializer(var, val, None, None, slot_name, op_name)

    def _zeros_slot(self, var: Variable, slot_name: str, op_name: str) -> Variable:
        start = (initializers.zeros, var.shape, var.dtype)
        return self._get_or_make_slot_with_initializer(var, *start, slot_name, op_name)

    def _create_non_slot_variable(self, initial_value: Any, name: str, colocate_with: Any) -> Any:
        if (key := (name, default_graph())) not in self._non_slot_dict:
            with tf_scopes.device(colocate_with.device or None):
                made = tf_variables.create_variable(initial_value, trainable=False, name=name)
            self._non_slot_dict[key] = made
        return self._non_slot_dict[key]

    def _get_non_slot_variable(self, name: str, graph: Any = None) -> Any:
        return self._non_slot_dict.get((name, graph or default_graph()))

    def _non_slot_variables(self) -> Iterable[Variable]:
        return self._non_slot_dict.values()

    def _assert_valid_dtypes(self, tensors: Iterable[Any]) -> None:
        for x in tensors:
            if not (isinstance(x, Tensor) and x.dtype.is_floating):
                raise ValueError(f"An optimizer needs a floating-point tensor, not {x!r}.")

    def _call_if_callable(self, param: Callable[[], Any] | Any) -> Any:
        return param() if callable(param) else param


def constrained(variables: Iterable[Variable], update: Any) -> list[Tensor]:
    """The assignments that put these variables back within their constraints after `update`."""
    with tf_scopes.control_dependencies([branches.group(update)]):
        return [tf_variables.assign(x, x.constraint(x)) for x in variables if x.constraint]


def split(grads: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor | None]]:
    """The values of each gradient, and the rows that they are for."""
    values = [g.values if isinstance(g, IndexedSlices) else g for g in grads]
    return values, [g.indices if isinstance(g, IndexedSlices) else None for g in grads]


def _refuse_torch(values: Any) -> None:
    if any(map(torch.is_tensor, leaves(values))):
        raise TypeError(
            "A tf.train optimizer adds to a graph. To train torch tensors, use "
            "torchtfutil.Optimizer, which has the same update rules."
        )


def _checked(gradient: Any, variable: Any) -> Tensor:
    if not (isinstance(variable, Variable) and variable.dtype.is_floating):
        raise TypeError(f"An optimizer updates floating-point variables, not {variable!r}.")
    gradient = convert(gradient, variable.dtype)
    if not isinstance(gradient, IndexedSlices):
        shapes.merge(variable.dims, gradient.static_shape)
    elif variable.constraint:
        raise RuntimeError(f"{variable!r} has a sparse gradient, so it cannot have a constraint.")
    return gradient


def _over_ranks(pairs: Pairs) -> Pairs:
    variables, (values, rows) = [x for _, x in pairs], split([g for g, _ in pairs])

    def exchange(state: Any, values: Any, rows: Any) -> tuple[torch.Tensor, ...]:
        means, used, _ = merged(variables, values, rows, (), over_ranks=True)
        return *means, *(each for each in used if each is not None)

    kinds = [
        (x.dims if at is None else (None, *x.dims[1:]), x.dtype)
        for x, at in zip(variables, rows, strict=True)
    ]
    kinds += [((None,), dtypes.int64) for at in rows if at is not None]
    # It counts as writing the variables, so that the session keeps them equal across the ranks.
    traits: Any = {"writes": variables, "is_continuous": True}
    results = host_tensors("AllReduce", exchange, values, rows, results=kinds, **traits)
    mark_collective(results[0])
    used = iter(results[len(pairs) :])
    return [
        (g if at is None else IndexedSlices(g, next(used), convert(list(x.dims))), x)
        for g, x, at in zip(results, variables, rows, strict=False)
    ]
