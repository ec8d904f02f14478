"""A graph in the role of a build function."""

import functools
import itertools
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from torchtfutil.base import modes
from torchtfutil.base.arrays import as_tensor, as_type
from torchtfutil.base.errors import Error
from torchtfutil.base.pickled_names import pickled_by_name
from torchtfutil.compat.graphs import guesses, node_tensors, nodes
from torchtfutil.compat.graphs.conditions import find_conditions
from torchtfutil.compat.graphs.extract import Extract, is_training_flag
from torchtfutil.compat.graphs.frames import Frame
from torchtfutil.compat.graphs.loop_frames import find_loops
from torchtfutil.compat.graphs.nodes import Damaged, Node
from torchtfutil.compat.graphs.op_support import complaint
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ops import tf_variables, types
from torchtfutil.compat.runtime.arguments import Slot
from torchtfutil.compat.trace import Tensor, Variable, convert, tracer

#: Among a call's arguments: also run the graph's updates. No node can have this name.
UPDATES = "<updates>"
#: Likewise: pairs of a node and the rank that a run has found for it.
RANKS = "<ranks>"
_MOST_GUESSES = 40


@contextmanager
def guarded(subject: str, for_program: bool = False) -> Iterator[None]:
    """Under the limits for stored source. No trust lifts them, since a graph has no code."""
    try:
        with (
            supervisor.supervised(subject, trusted=False, for_program=for_program),
            modes.holding(dtypes.in_graph_file, True),
            modes.collector_paused(),
        ):
            yield
    except supervisor.Refusal as refusal:
        raise Error(str(refusal).replace(supervisor.TRUST_HINT, "").rstrip()) from None
    except supervisor.SourceFailure as failure:  # only a check's exception arrives as this
        raise Damaged(f"{failure.__cause__ or 'a node has attributes of the wrong kind'}") from None


@pickled_by_name
class GraphFunction:
    """Placeholders that are not inputs are its keyword arguments."""

    name, trusted = "a TensorFlow graph", False

    def __init__(self, data: bytes) -> None:
        self.data = data
        with guarded("The graph"):
            self.extract = extract = Extract.from_bytes(data)
            self.graph = graph = extract.graph
            if problem := complaint(graph.values(), "The stored graph"):
                raise Error(f"{problem} If a later torchtfutil has saved it, upgrade to that.")
            self.loops = find_loops(graph)
            self.conditions = find_conditions(self.loops)
            self.declared = [slot_of(graph[ref.node]) for ref in extract.inputs.values()]
        self.input_names = list(extract.inputs)
        fed = {ref.node for ref in extract.inputs.values()}
        placeholders = (node for node in graph.values() if node.op.startswith("Placeholder"))
        options = [node for node in placeholders if node.name not in fed]
        self.flags = [node.name for node in options if is_training_flag(graph, node)]
        short = Counter(node.name.rpartition("/")[2] for node in options)
        self.keywords = {
            word: node.name
            for node in options
            for word in (node.name.rpartition("/")[2], node.name)
            if word == node.name or short[word] == 1
        }
        has_modes = bool(self.flags or extract.updates)
        self.words = frozenset([*self.keywords, *["is_training"] * has_modes])
        self.assumed = guesses.Guesses()
        self._trainables = set(extract.trainables)
        self._constants: dict[str, Tensor] = {}

    def guesses(self) -> Iterator[list[Slot]]:
        """The inputs, with ranks to try where the graph gives none: scalars and images first."""
        vague = [index for index, slot in enumerate(self.declared) if slot.shape is None]
        names, users = [ref.node for ref in self.extract.inputs.values()], self.graph.consumers()
        depths = {i: node_tensors.channels_of(self.graph, names[i], users) for i in vague}
        tries = (itertools.product(each, repeat=len(vague)) for each in ((0, 4), (0, 2, 3, 1, 5)))
        tries_in_order = itertools.chain(*(itertools.islice(t, _MOST_GUESSES) for t in tries))
        for ranks in dict.fromkeys([*tries_in_order, (4,) * len(vague)]):
            slots = list(self.declared)
            for index, rank in zip(vague[::-1], ranks, strict=True):
                rank = min(rank, 1) if slots[index].dtype is dtypes.string else rank
                shape = (None, None, None, depths[index]) if rank == 4 else (None,) * rank
                slots[index] = Slot(shape, slots[index].dtype)
            yield slots

    def __call__(
        self, inputs: Sequence[Tensor], kwargs: dict[str, Any], components: Any, is_template: bool
    ) -> Any:
        extract = self.extract
        # A CPU holds every other float16 tensor as float32, and torch's kernels do not mix them.
        inputs = [types.retyped(x, x.dtype) if x.dtype is dtypes.float16 else x for x in inputs]
        values = {ref.node: [x] for ref, x in zip(extract.inputs.values(), inputs, strict=True)}
        values |= {node.name: [self._variable(node)] for node in extract.variables}
        values |= self._keyword_values(kwargs)
        updates = extract.updates if kwargs.get(UPDATES) else []
        self.assumed.found = dict(kwargs.get(RANKS, ()))
        outputs = self._traced(values, [ref for _, ref in extract.outputs], updates)
        for (name, _), y in zip(extract.outputs, outputs, strict=True):
            if not isinstance(y, Tensor):
                raise Error(f"{name} is a tensor array. Name the node that stacks it in outputs.")
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def updates_in(self, kwargs: Mapping[str, Any], inputs: Sequence[Any]) -> bool:
        """Whether there are updates, and a keyword or an input turns the training mode on."""
        if not self.extract.updates:
            return False
        pairs = zip(self.extract.inputs.values(), inputs, strict=False)
        fed = [x for ref, x in pairs if is_training_flag(self.graph, self.graph[ref.node])]
        keywords = map(self.keyword_feeds(kwargs).get, self.flags)
        return any(map(_is_true, [kwargs.get("is_training"), *keywords, *fed]))

    def _traced(self, values: dict[str, list[Tensor]], *wanted: Any) -> list[Tensor]:
        with modes.holding(guesses.current, self.assumed):
            frame = Frame(self.graph, self.conditions, self.loops, self._constant, ChainMap(values))
            return frame.results(*wanted)

    def _variable(self, node: Node) -> Variable:
        trace, name = tracer.current(), node.name
        if trace.is_template:
            trace.initializers[name] = functools.partial(self._initial_value, name)
            if trace.device is not None and not trace.store.has_variable(name):
                slot = slot_of(node)
                tf_variables.allocate(name, slot.shape, slot.dtype, name in self._trainables)
        return Variable(trace.store, name)

    def _initial_value(self, name: str) -> Tensor:
        return self._traced({}, [self.extract.initial_values[name]])[0]

    def _constant(self, node: Node) -> Tensor:
        if node.name not in self._constants:
            self._constants[node.name] = convert(node_tensors.constant_value(node))
        return self._constants[node.name]

    def keyword_feeds(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """By placeholder. A training flag with no default of its own is false."""
        given = {name: False for name in self.flags if self.graph[name].op == "Placeholder"}
        if kwargs.get("is_training") is not None:
            given |= dict.fromkeys(self.flags, kwargs["is_training"])
        chosen = {k: v for k, v in kwargs.items() if k in self.keywords and v is not None}
        return given | {self.keywords[word]: value for word, value in chosen.items()}

    def require_whole(self, kwargs: Mapping[str, Any]) -> None:
        """Refuses a value that an integer or boolean placeholder would cut."""
        for word, value in kwargs.items():
            if word in self.keywords and value is not None:
                dtype = slot_of(self.graph[self.keywords[word]]).dtype
                if dtype.is_integer or dtype.is_bool:
                    what = f"The value for {word}"
                    as_type(as_tensor(value, what), dtype.torch, what)

    def _keyword_values(self, kwargs: Mapping[str, Any]) -> dict[str, list[Tensor]]:
        values = {}
        for name, value in self.keyword_feeds(kwargs).items():
            slot = slot_of(self.graph[name])
            try:
                is_tensor = isinstance(value, Tensor)
                x = types.cast(value, slot.dtype) if is_tensor else convert(value, slot.dtype)
                shapes.merge(slot.shape, x.static_shape)
                values[name] = [x]
            except (TypeError, ValueError) as error:
                wanted = f"{slot.dtype.name} {shapes.TensorShape(slot.shape)}"
                raise Error(f"The value for {name} must be {wanted}: {error}.") from error
        return values

    def __deepcopy__(self, memo: Any) -> "GraphFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphFunction, (self.data,)


def _is_true(value: Any) -> bool:
    is_array = isinstance(value, np.generic | np.ndarray | torch.Tensor)
    return bool(value.all() if is_array else isinstance(value, int | float) and value)


def slot_of(node: Node) -> Slot:
    name = node_tensors.type_name(node.attr("dtype"))
    if name not in (*dtypes.BY_NAME, "string"):
        raise Error(f"{node.name} has the type {name}, which is not supported.")
    return Slot(nodes.shape_from(node.attr("shape")), dtypes.BY_NAME.get(name, dtypes.string))
