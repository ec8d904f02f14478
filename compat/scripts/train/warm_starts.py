"""Starting some of a program's variables from another run's checkpoint."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torchtfutil.base.errors import listing, suggestion, warn
from torchtfutil.compat.ops import branches, tf_scopes, tf_variables
from torchtfutil.compat.scripts.graph.array_values import from_array
from torchtfutil.compat.scripts.graph.host_calls import host_tensors
from torchtfutil.compat.scripts.graph.program_graph import placeholder
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.program_names import offer, program
from torchtfutil.compat.scripts.train.checkpoint_values import Reader, load_checkpoint
from torchtfutil.compat.scripts.train.program_saver import Saver, by_stored_name
from torchtfutil.compat.trace import Operation, Tensor, Variable, tracer

framework = functools.partial(offer, "tensorflow.contrib.framework tensorflow.contrib.slim")


@program("train.init_from_checkpoint", "contrib.framework.init_from_checkpoint")
def init_from_checkpoint(ckpt_dir_or_file: Any, assignment_map: Mapping[str, Any]) -> None:
    """Replaces initializers. A key is a stored name or scope; a value is a variable or a scope."""
    reader, known = load_checkpoint(ckpt_dir_or_file), tf_scopes.ledger().variables
    for stored, target in sorted(assignment_map.items()):
        if isinstance(target, Variable):
            _start_from(reader, stored, target)
        elif not isinstance(target, str):
            raise TypeError(f"{stored} must map to a variable or a name, not {target!r}.")
        elif target in known:
            _start_from(reader, stored, known[target])
        elif not stored.endswith("/"):
            raise ValueError(
                f"tf.get_variable has made no {target}. To map a scope, end both names in a slash."
            )
        else:
            scope = target[: target.rfind("/") + 1].lstrip("/")
            for name, variable in known.items():
                if name.startswith(scope) and not name.endswith(":0"):  # not from `tf.Variable`
                    _start_from(reader, stored.lstrip("/") + name.removeprefix(scope), variable)


def _start_from(reader: Reader, name: str, variable: Variable) -> None:
    _require(reader, name, variable)

    def read(state: SessionState) -> tuple[Any]:
        (value,) = reader.values_for({name: variable}, reshape=False)
        return (from_array(value, variable.dtype, state.device),)

    trace, results = variable.home or tracer.current(), [(variable.dims, variable.dtype)]
    with tracer.tracing(trace), trace.outermost():
        (start,) = host_tensors("RestoreV2", read, results=results, name="checkpoint_initializer")
        variable.start, variable.start_op = start, tf_variables.assign(variable, start).op
    assert variable.start_op.node is not None
    variable.start_op.node.meta["initializes"] = True


def _require(reader: Reader, name: str, x: Variable) -> None:
    if name not in (stored := reader.shapes):
        raise ValueError(f"{reader.path} has no tensor {name}.{suggestion(name, stored)}")
    if tuple(stored[name]) != x.dims:
        raise ValueError(f"{name} in {reader.path} has the shape {stored[name]}, unlike {x!r}.")


def _present(reader: Reader, var_list: Any) -> dict[str, Variable]:
    named = by_stored_name(var_list)
    if missing := [name for name in named if not reader.has_tensor(name)]:
        warn(f"{reader.path} lacks {listing(missing)}, which will not be restored.")
    return {name: x for name, x in named.items() if reader.has_tensor(name)}


@framework()
def assign_from_checkpoint(
    model_path: Any, var_list: Any, ignore_missing_vars: bool = False
) -> tuple[Operation, dict[Tensor, Any]]:
    reader = Reader(model_path)
    named = _present(reader, var_list) if ignore_missing_vars else by_stored_name(var_list)
    assignments, feeds = [], {}
    for name, x in named.items():
        _require(reader, name, x)
        feeds[fed := placeholder(x.dtype, x.dims)] = reader.get_tensor(name)
        assignments.append(tf_variables.assign(x, fed))
    return branches.group(assignments), feeds


@framework()
def assign_from_checkpoint_fn(
    model_path: Any,
    var_list: Any,
    ignore_missing_vars: bool = False,
    reshape_variables: bool = False,
) -> Callable[[Any], None] | None:
    if not var_list:
        raise ValueError("var_list cannot be empty")
    if ignore_missing_vars and not (var_list := _present(Reader(model_path), var_list)):
        return None
    return functools.partial(Saver(var_list, reshape_variables).restore, save_path=model_path)
