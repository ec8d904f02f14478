"""The global step: the variable that counts a program's updates."""

from contextlib import suppress
from typing import Any

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ops import initializers, tf_variables
from torchtfutil.compat.scripts.graph.program_graph import Graph, default_graph
from torchtfutil.compat.scripts.program_names import offer
from torchtfutil.compat.trace import Tensor
from torchtfutil.state.collection_store import GraphKeys

_PACKAGES = (
    "tensorflow.train tensorflow.contrib.framework tensorflow.contrib.slim "
    "tensorflow.python.training.training_util"
)


@offer(_PACKAGES)
def assert_global_step(global_step_tensor: Any) -> None:
    x = global_step_tensor
    if not (isinstance(x, Tensor) and x.dtype.is_integer and x.static_shape in ((), None)):
        raise TypeError(f"The global step must be a scalar integer variable, not {x!r}.")


@offer(_PACKAGES)
def get_global_step(graph: Graph | None = None) -> Any:
    graph = graph or default_graph()
    found = graph.get_collection(GraphKeys.GLOBAL_STEP)
    if not found:
        with suppress(KeyError):
            found = [graph.get_tensor_by_name("global_step:0")]
    if len(found) != 1:
        return None
    assert_global_step(found[0])
    return found[0]


@offer(_PACKAGES)
def create_global_step(graph: Graph | None = None) -> Any:
    graph = graph or default_graph()
    if get_global_step(graph) is not None:
        raise ValueError('"global_step" already exists.')
    keys = [GraphKeys.GLOBAL_VARIABLES, GraphKeys.GLOBAL_STEP]
    with graph.as_default():
        return tf_variables.get_variable(
            "global_step", (), dtypes.int64, initializers.zeros, trainable=False, collections=keys
        )


@offer(_PACKAGES)
def get_or_create_global_step(graph: Graph | None = None) -> Any:
    found = get_global_step(graph)
    return create_global_step(graph) if found is None else found


@offer("tensorflow.train tensorflow.python.training.training_util")
def global_step(sess: Any, global_step_tensor: Tensor) -> int:
    return int(sess.run(global_step_tensor))
