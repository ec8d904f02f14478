"""The functions of `tfutil` and `dnnlib.tflib` that use a session."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from torchtfutil.base import process_group
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ops import creation, dnnlib, tf_scopes, tf_variables
from torchtfutil.compat.ops.neural.collections import add_to_collections, get_collection
from torchtfutil.compat.scripts.graph import program_devices, program_session, tensor_methods
from torchtfutil.compat.scripts.graph.array_values import from_array
from torchtfutil.compat.scripts.graph.host_calls import host_tensors
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.graph.program_session import Session, chosen_session, for_program
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.program_names import offer
from torchtfutil.compat.scripts.train import summary_ops
from torchtfutil.compat.scripts.train.event_files import FileWriter
from torchtfutil.compat.scripts.train.summary_messages import Summary
from torchtfutil.compat.trace import Tensor, Variable
from torchtfutil.state import scopes, summaries, variables
from torchtfutil.state import session as sessions
from torchtfutil.state.collection_store import GraphKeys

helper = functools.partial(offer, "tfutil dnnlib.tflib")
summary_helper = functools.partial(offer, "tfutil dnnlib.tflib.autosummary")

helper("assert_tf_initialized")(sessions.get_default_session)  # which makes one if there is none
offer("tfutil")(sessions.run_in_session)
offer("dnnlib.tflib.autosummary", "enable_custom_scalars")(False)


@helper()
def init_tf(config_dict: Any = None) -> None:
    if program_session.get_default_session() is not None:
        return
    sessions.init_tf(program_devices.with_device(config_dict))
    if (config_dict or {}).get("rnd.tf_random_seed", "auto") is not None:
        default_graph().seed = process_group.value_of(0, torch.initial_seed())
    chosen_session()


@helper()
def create_session(config_dict: Any = None, force_as_default: bool = False) -> Session:
    """Only `init_tf` seeds. A metric makes a session with the same settings in mid-training."""
    config = {k: v for k, v in (config_dict or {}).items() if not k.startswith("rnd.")}
    return for_program(
        sessions.create_session(program_devices.with_device(config), force_as_default)
    )


@helper()
def run(*args: Any, **kwargs: Any) -> Any:
    return chosen_session().run(*args, **kwargs)


@helper()
@contextmanager
def absolute_name_scope(scope: str) -> Iterator[str]:
    with scopes.absolute_name_scope(scope), dnnlib.absolute_name_scope(scope) as entered:
        yield entered


@helper()
@contextmanager
def absolute_variable_scope(scope: str, reuse: Any = None, **kwargs: Any) -> Iterator[Any]:
    """Like `absolute_name_scope`, it also holds for the script's code in torch."""
    in_graph = dnnlib.absolute_variable_scope(scope, reuse=reuse, **kwargs)
    with scopes.absolute_variable_scope(scope, reuse=reuse), in_graph as entered:
        yield entered


@helper()
def set_vars(var_to_value_dict: Any) -> None:
    """All of them, or none if a value does not fit."""
    session, given = chosen_session(), dict(var_to_value_dict)
    if tensors := {k: v for k, v in given.items() if isinstance(v, Tensor)}:
        given |= session.run(tensors)
    state, own = session.state, [each for each in given if isinstance(each, Variable)]
    entries = [(x.name, state.owner(x).variable(x.local_name), given.pop(x)) for x in own]
    variables.fill([*entries, *(("a tensor", k, v) for k, v in given.items() if k is not None)])
    for each in own:
        state.memory_of(each)


@helper("init_uninitialized_vars", "init_uninited_vars")
def init_uninitialized_vars(target_vars: Any = None, vars: Any = None) -> None:
    session, chosen = chosen_session(), vars if target_vars is None else target_vars
    with session.graph.as_default():
        chosen = get_collection(GraphKeys.GLOBAL_VARIABLES) if chosen is None else chosen
        chosen = list(chosen.values() if isinstance(chosen, Mapping) else chosen)
        variables.init_uninited_vars([each for each in chosen if not isinstance(each, Variable)])
        own = [each for each in chosen if isinstance(each, Variable)]
        if missing := [each for each in own if not session.state.is_initialized(each)]:
            session.run(list(map(tensor_methods.initializer_of, missing)))


@helper()
def create_var_with_large_initial_value(initial_value: Any, *args: Any, **kwargs: Any) -> Variable:
    """It has its value at once. Its initializer gives zeros."""
    value = np.asarray(initial_value)
    with tf_scopes.init_scope():
        zeros = creation.zeros(value.shape, dtypes.as_dtype(value.dtype))
    variable = tf_variables.create_variable(zeros, *args, **kwargs)
    set_vars({variable: value})
    return variable


class _Collector(FileWriter):
    def __init__(self) -> None:
        self.summary = Summary()

    def add_event(self, event: Any) -> None:
        self.summary.MergeFrom(event.summary)


def _gathered(state: SessionState) -> tuple[Any]:
    summaries.save_summaries(collector := _Collector())
    data = np.array(collector.summary.SerializeToString(), object)
    return (from_array(data, dtypes.string, state.device),)


@summary_helper()
def finalize_autosummaries() -> None:
    """Makes the averages a part of `tf.summary.merge_all`. Every rank must then run that."""
    graph = default_graph()
    if "Autosummary" not in graph.trace.tensors:
        with graph.trace.outermost(), tf_scopes.name_scope(None):
            results = [((), dtypes.string)]
            (summary,) = host_tensors("Autosummary", _gathered, results=results)
        add_to_collections([GraphKeys.SUMMARIES], summary)


@summary_helper()
def save_summaries(file_writer: Any, global_step: Any = None) -> None:
    """With the graph's own summaries, as they were at the first call."""
    if not hasattr(file_writer, "add_summary"):  # it is torch's
        summaries.save_summaries(file_writer, global_step)
        return
    session = chosen_session()

    def merged() -> Tensor | None:
        trace = session.graph.trace
        with session.graph.as_default(), trace.outermost(), trace.changed(may_grow=True):
            finalize_autosummaries()
            return summary_ops.merge_all()

    file_writer.add_summary(
        session.run(session.state.resource("all summaries", merged)), global_step
    )
