"""`tf.train.ExponentialMovingAverage`."""

from collections.abc import Iterable
from typing import Any

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ops import arithmetic, branches, tf_scopes, types
from torchtfutil.compat.ops.neural.collections import add_to_collection, get_collection
from torchtfutil.compat.ops.neural.updates import assign_moving_average
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.train.slot_variables import create_slot, create_zeros_slot
from torchtfutil.compat.trace import Operation, Tensor, Variable, convert
from torchtfutil.state.collection_store import GraphKeys


@program(
    "train.ExponentialMovingAverage", "python.training.moving_averages.ExponentialMovingAverage"
)
class ExponentialMovingAverage:
    def __init__(
        self,
        decay: Any,
        num_updates: Any = None,
        zero_debias: bool = False,
        name: str = "ExponentialMovingAverage",
    ) -> None:
        self._decay, self._num_updates, self._zero_debias = decay, num_updates, zero_debias
        self.name = self._name = name
        self._averages: dict[Tensor, Variable] = {}

    @entry_point
    def apply(self, var_list: Iterable[Tensor] | None = None) -> Operation:
        """A variable's average starts at its value, and any other tensor's at zero."""
        given = get_collection(GraphKeys.TRAINABLE_VARIABLES) if var_list is None else [*var_list]
        new = [each for each in dict.fromkeys(given) if each not in self._averages]
        self._averages |= {each: self._new_average(each) for each in new}
        # As in TensorFlow, only the operation that made an average corrects its bias.
        debiased = {x for x in new if self._zero_debias and not isinstance(x, Variable)}
        with tf_scopes.name_scope(self.name) as scope:
            decay = convert(self._decay)
            if self._num_updates is not None:
                count = types.cast(self._num_updates, dtypes.float32)
                decay = arithmetic.minimum(decay, (count + 1.0) / (count + 10.0))
            steps = [
                assign_moving_average(self._averages[x], x, decay, x in debiased) for x in given
            ]
            return branches.group(*steps, name=scope)

    def _new_average(self, x: Any) -> Variable:
        if not (isinstance(x, Tensor) and x.dtype.is_floating):
            raise TypeError(f"Only floating-point tensors have moving averages, not {x!r}.")
        if not isinstance(x, Variable):
            return create_zeros_slot(x, self.name)
        add_to_collection(GraphKeys.MOVING_AVERAGE_VARIABLES, x)
        with tf_scopes.init_scope():
            return create_slot(x, x.initialized_value(), self.name)  # type: ignore[attr-defined]

    def average(self, var: Tensor) -> Variable | None:
        return self._averages.get(var)

    def average_name(self, var: Tensor) -> str:
        if var in self._averages:
            return self._averages[var].op.name
        return default_graph().unique_name(f"{var.op.name}/{self.name}", mark_as_used=False)

    def variables_to_restore(self, moving_avg_variables: Any = None) -> dict[str, Variable]:
        """For a `Saver` that loads the averages in place of the variables' own values."""
        if moving_avg_variables is None:
            keys = GraphKeys.TRAINABLE_VARIABLES, GraphKeys.MOVING_AVERAGE_VARIABLES
            moving_avg_variables = [each for key in keys for each in get_collection(key)]
        averaged = {each: self.average_name(each) for each in moving_avg_variables}
        others = (x for x in get_collection(GraphKeys.GLOBAL_VARIABLES) if x not in averaged)
        return {x.op.name: x for x in others} | {name: x for x, name in averaged.items()}
