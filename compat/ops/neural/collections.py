"""Collections and the default graph. Each call of a build function has its own."""

import fnmatch
import re
from contextlib import nullcontext
from functools import partial
from typing import Any

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import Exposed, names
from torchtfutil.compat.ops import tf_scopes, tf_variables
from torchtfutil.compat.ops.registry import named, tf
from torchtfutil.compat.ops.tf_variables import GLOBAL, LOCAL, TRAINABLE
from torchtfutil.compat.trace import Tensor, Variable, tracer
from torchtfutil.state.collection_store import GraphKeys

UPDATE_OPS, MODEL = GraphKeys.UPDATE_OPS, GraphKeys.MODEL_VARIABLES
for _name in filter(str.isupper, vars(GraphKeys)):
    tf(f"GraphKeys.{_name}")(getattr(GraphKeys, _name))


@tf("get_collection_ref")
def get_collection_ref(key: Any) -> list[Any]:
    ledger = tf_scopes.ledger()
    items = ledger.collections.setdefault(key, [])
    while key == GraphKeys.REGULARIZATION_LOSSES and ledger.pending_losses:
        if (loss := ledger.pending_losses.pop(0)()) is not None:
            items.append(loss)
    return items


@tf("get_collection")
def get_collection(key: Any, scope: Any = None) -> list[Any]:
    trace = tracer.current()
    if trace.is_program:
        items = [*trace.variables_of_networks(key), *get_collection_ref(key)]
        pattern = re.compile(getattr(scope, "name", scope) or "")
        has_name = (x for x in items if hasattr(x, "name"))
        return items if scope is None else [x for x in has_name if pattern.match(x.name)]
    if key in (GLOBAL, TRAINABLE) and not trace.is_template:
        # TensorFlow's graph holds the template's weights, also those that this call has yet to use.
        weights = filter(trace.store.is_trainable, trace.store.variables())
        unused = {f"{trace.store.network_name}/{name}": name for name in weights}
        used = tf_scopes.ledger().variables
        rest = [Variable(trace.store, name) for full, name in unused.items() if full not in used]
        items = [*get_collection_ref(key), *rest]
    else:
        items = list(get_collection_ref(key))
    supervisor.spend(supervisor.STEPS, len(items) // 16)
    if scope is None:
        return items
    patterns = _as_wildcards(scope.name if isinstance(scope, tf_scopes.ScopeHandle) else scope)
    tensors = (each for each in items if isinstance(each, Tensor))
    return [x for x in tensors if any(fnmatch.fnmatchcase(x.name, each) for each in patterns)]


def _as_wildcards(scope: str) -> list[str]:
    """A scope is a regular expression. Only simple ones are accepted, so that matching is quick."""
    patterns = []
    for choice in scope.split("|"):
        text = choice.removeprefix("^").removesuffix("$")
        if re.search(r"[\\^$*+?()\[\]{}]", text.replace(".*", "").replace(".+", "")):
            supervisor.unsupported(f"the pattern {scope!r:.80} as a scope")
        text = text.replace(".*", "*").replace(".+", "?*").replace(".", "?")
        patterns.append(text if choice.endswith("$") else f"{text}*")
    return patterns


@tf("add_to_collection")
def add_to_collection(name: Any, value: Any) -> None:
    tracer.current().require_open()
    tf_scopes.ledger().collections.setdefault(name, []).append(value)


@tf("add_to_collections")
def add_to_collections(names: Any, value: Any) -> None:
    for name in dict.fromkeys([names] if isinstance(names, str) else names):
        add_to_collection(name, value)


tf("global_variables", "all_variables")(named("global_variables", partial(get_collection, GLOBAL)))
for _key in (LOCAL, TRAINABLE, MODEL, GraphKeys.MOVING_AVERAGE_VARIABLES):
    tf(_key)(named(_key, partial(get_collection, _key)))


class DefaultGraph(Exposed):
    """Stands for whichever trace is running."""

    EXPOSED = names(
        "get_collection get_collection_ref add_to_collection add_to_collections get_name_scope "
        "name_scope control_dependencies device colocate_with as_default unique_name "
        "get_tensor_by_name"
    )
    get_collection, get_collection_ref = map(staticmethod, (get_collection, get_collection_ref))
    add_to_collection = staticmethod(add_to_collection)
    add_to_collections = staticmethod(add_to_collections)
    get_name_scope = staticmethod(tf_scopes.get_name_scope)
    name_scope = staticmethod(tf_scopes.name_scope)
    control_dependencies = staticmethod(tf_scopes.control_dependencies)
    device, colocate_with = staticmethod(tf_scopes.device), staticmethod(tf_scopes.colocate_with)

    def as_default(self) -> Any:
        return nullcontext(self)

    def unique_name(self, name: str, mark_as_used: bool = True) -> str:
        trace = tracer.current()
        with trace.changed(names=trace.names if mark_as_used else trace.names.copy()):
            return trace.full_name(trace.unique_path(name)).removesuffix(":0")

    def get_tensor_by_name(self, name: str) -> Tensor:
        # Other tensors are not numbered as TensorFlow numbers them, so a name could mislead.
        if name.removesuffix(":0") not in tf_scopes.ledger().variables:
            supervisor.unsupported(f"get_tensor_by_name for {name!r:.80}, which is no variable")
        return tf_variables.declare(name.removesuffix(":0"))


_GRAPH = DefaultGraph()


@tf("get_default_graph")
def get_default_graph() -> Any:
    trace = tracer.active()
    return (trace and trace.ledger.graph) or _GRAPH
