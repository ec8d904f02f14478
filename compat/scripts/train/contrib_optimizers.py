"""The optimizers of `tf.contrib.opt` that are small variations of those in `tf.train`."""

from typing import Any

from torchtfutil.base.errors import warn
from torchtfutil.compat.ops import gathers, tf_scopes, tf_variables
from torchtfutil.compat.ops.registry import member
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.train.rule_optimizers import AdamOptimizer, MomentumOptimizer
from torchtfutil.compat.trace import Operation, Variable


@program("contrib.opt.LazyAdamOptimizer")
class LazyAdamOptimizer(AdamOptimizer):
    _UPDATES_ALL_ROWS = False


@program("contrib.opt.extend_with_decoupled_weight_decay")
def extend_with_decoupled_weight_decay(base_optimizer: Any) -> Any:
    class WithWeightDecay(base_optimizer):
        """A weight loses `weight_decay` of itself before each step, whatever the learning rate."""

        def __init__(self, weight_decay: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._weight_decay, self._decay_var_list = weight_decay, set[Variable]()

        def minimize(self, *args: Any, decay_var_list: Any = None, **kwargs: Any) -> Operation:
            if decay_var_list:
                warn(
                    "As in TensorFlow 1.15, minimize ignores decay_var_list and decays every "
                    "variable. Pass the list to apply_gradients."
                )
            return super().minimize(*args, **kwargs)

        def apply_gradients(
            self,
            grads_and_vars: Any,
            global_step: Any = None,
            name: str | None = None,
            decay_var_list: Any = None,
        ) -> Operation:
            self._decay_var_list = set(decay_var_list or ())
            return super().apply_gradients(grads_and_vars, global_step=global_step, name=name)

        def _after_decay(self, var: Variable, rows: Any = None) -> Any:
            if self._decay_var_list and var not in self._decay_var_list:
                return tf_scopes.control_dependencies([])
            share = self._call_if_callable(self._weight_decay)
            if rows is None:
                return tf_scopes.control_dependencies([tf_variables.assign_sub(var, var * share)])
            decay = member("scatter_sub")(var, rows, gathers.gather(var, rows) * share)
            return tf_scopes.control_dependencies([decay])

        def _apply_dense(self, grad: Any, var: Variable) -> Any:
            with self._after_decay(var):
                return super()._apply_dense(grad, var)

        def _apply_sparse(self, grad: Any, var: Variable) -> Any:
            with self._after_decay(var, grad.indices):
                return super()._apply_sparse(grad, var)

    return WithWeightDecay


@program("contrib.opt.AdamWOptimizer")
class AdamWOptimizer(extend_with_decoupled_weight_decay(AdamOptimizer)):  # type: ignore[misc]
    def __init__(self, weight_decay: Any, *args: Any, **kwargs: Any) -> None:
        named = {} if len(args) > 5 else {"name": "AdamW"}
        super().__init__(weight_decay, *args, **named | kwargs)


@program("contrib.opt.MomentumWOptimizer")
class MomentumWOptimizer(extend_with_decoupled_weight_decay(MomentumOptimizer)):  # type: ignore[misc]
    def __init__(self, weight_decay: Any, *args: Any, **kwargs: Any) -> None:
        named = {} if len(args) > 3 else {"name": "MomentumW"}
        super().__init__(weight_decay, *args, **named | kwargs)
