"""A GraphDef as plain records, and the walks over them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorboard.compat.proto.attr_value_pb2 import AttrValue

from torchtfutil.base.errors import Error
from torchtfutil.base.limits import limits
from torchtfutil.compat.ir.shapes import Shape

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_SCATTERS = [
    *(f"Scatter{kind}" for kind in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max")),
    *(f"ScatterNd{kind}" for kind in ("Update", "Add", "Sub", "Min", "Max")),
    "StridedSliceAssign",
]
RESOURCE_ASSIGNMENTS = (
    *("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"),
    *(f"Resource{op}" for op in _SCATTERS),
)
ASSIGNMENTS = ("Assign", "AssignAdd", "AssignSub", *_SCATTERS, *RESOURCE_ASSIGNMENTS)
SWITCHES = ("Switch", "RefSwitch")
MERGES = ("Merge", "RefMerge")
ENTERS = ("Enter", "RefEnter")
NEXT_TURNS = ("NextIteration", "RefNextIteration")
EXITS = ("Exit", "RefExit")
WITHOUT_RESULTS = ("NoOp", "Assert", "PrintV2", "SaveV2", "MakeIterator", *RESOURCE_ASSIGNMENTS)
SIZES = ("Shape", "ShapeN", "Rank", "Size")
#: StyleGAN2's, which TensorFlow itself does not know.
CUDA_OPS = ("UpFirDn2D", "FusedBiasAct")
RANDOM = ("RandomStandardNormal", "RandomUniform", "TruncatedNormal")
#: Numbers of TensorFlow's DataType enumeration. References are numbered from 101.
FLOAT, INT32, UINT8, STRING, INT64, BOOL, VARIANT = 1, 3, 4, 7, 9, 10, 21
FLOATS = (FLOAT, 2, 14, 19)
CONTROL = -1
#: What a node counts for in `limits.unpickled_objects`.
OBJECTS_IN_NODE = 4
GRADIENT_OVERRIDE = "_gradient_op_type"
#: Begins the op of each node that a program has written here, in place of TensorFlow's.
OWN_OP = "Torchtfutil"


class Damaged(Error):
    def __init__(self, problem: str) -> None:
        super().__init__(f"The graph is damaged: {problem}. Copy or export it again.")


class Ref(NamedTuple):
    """An output of a node, or with the index `CONTROL`, the fact that it has run."""

    node: str
    output: int = 0

    @classmethod
    def parse(cls, text: str) -> "Ref":
        if text.startswith("^"):
            return cls(text[1:], CONTROL)
        name, colon, index = text.rpartition(":")
        is_number = index.isascii() and index.isdigit() and len(index) < 10
        return cls(name, int(index)) if colon and is_number else cls(text)

    def __str__(self) -> str:
        if self.output == CONTROL:
            return f"^{self.node}"
        return f"{self.node}:{self.output}" if self.output else self.node


@dataclass
class Node:
    name: str
    op: str
    inputs: list[Ref] = field(default_factory=list)
    controls: list[str] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)  # AttrValue messages

    @classmethod
    def of(cls, message: Any, parse: Callable[[str], Ref] = Ref.parse) -> "Node":
        refs = [parse(text) for text in message.input]
        inputs = [ref for ref in refs if ref.output != CONTROL]
        controls = [ref.node for ref in refs if ref.output == CONTROL]
        return cls(message.name, message.op, inputs, controls, dict(message.attr))

    @property
    def needs(self) -> list[str]:
        return [*self.controls, *(ref.node for ref in self.inputs)]

    def input(self, index: int) -> Ref:
        if index >= len(self.inputs):
            raise Damaged(f"{self.name} ({self.op}) has only {len(self.inputs)} inputs")
        return self.inputs[index]

    def attr(self, name: str, default: Any = None) -> Any:
        """Text as `str`, a type as its number, and a shape or a tensor as its message."""
        value = self.attrs.get(name)
        if value is None or (kind := value.WhichOneof("value")) is None:
            return default
        if kind != "list":
            return _plain(getattr(value, kind))
        return [_plain(each) for _, values in value.list.ListFields() for each in values]

    def write(self, graph_def: Any) -> None:
        """Adds the node without its private attributes, which name devices or pruned nodes."""
        inputs = [*map(str, self.inputs), *(f"^{name}" for name in self.controls)]
        kept = [name for name in self.attrs if name[:1] != "_" or name == GRADIENT_OVERRIDE]
        attrs = {name: self.attrs[name] for name in kept}
        graph_def.node.add(name=self.name, op=self.op, input=inputs, attr=attrs)


def _plain(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class Graph(dict[str, Node]):
    """Nodes by name. `aliases` map the results of calls to the tensors that replaced them."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        super().__init__()
        self.aliases: dict[Ref, Ref] = {}
        self._numbers: dict[str, int] = {}
        for node in nodes:
            if node.name in self:
                raise Damaged(f"two nodes are called {node.name!r}")
            self.add(node)

    def __missing__(self, name: str) -> Node:
        raise Damaged(f"a node needs {name!r}, which is not there")

    def add(self, node: Node) -> Ref:
        if len(self) >= limits.unpickled_objects // OBJECTS_IN_NODE:
            raise Error(
                f"The graph has more than {len(self):,} nodes, with those of its functions. That "
                "is a quarter of torchtfutil.limits.unpickled_objects, which you can raise."
            )
        self[node.name] = node
        return Ref(node.name)

    def free_name(self, name: str) -> str:
        """The name, numbered if it is taken. The result is reserved, even before it has a node."""
        found = name
        while found in self or found in self._numbers:
            self._numbers[name] = self._numbers.get(name, 0) + 1
            found = f"{name}_{self._numbers[name]}"
        self._numbers.setdefault(found, 0)
        return found

    def source(self, ref: Ref, through: Iterable[str] = ("Identity",)) -> Ref:
        """Where a tensor comes from, behind nodes that only hand on their first input."""
        for _ in range(64):
            node = self[ref.node]
            if node.op not in through or not node.inputs:
                break
            ref = node.inputs[0]
        return ref

    def turns_of(self, node: Node) -> tuple[Ref, Ref] | None:
        """For the Merge of a loop's variable, its value at the first turn and at the next."""
        if node.op in MERGES and len(node.inputs) == 2:
            for first, following in (node.inputs, node.inputs[::-1]):
                if self[following.node].op in NEXT_TURNS:
                    return first, following
        return None

    def forward_needs(self, node: Node) -> list[str]:
        """Its needs, but for the edge that leads back to the start of a loop."""
        turns = self.turns_of(node)
        return node.needs if turns is None else [*node.controls, turns[0].node]

    def is_unchanged(self, merge: Node) -> bool:
        """Whether it is a loop's variable that each turn only hands on, such as a weight."""
        turns, through = self.turns_of(merge), ("Identity", *NEXT_TURNS, *SWITCHES)
        return turns is not None and self.source(turns[1], through) == Ref(merge.name)

    def origin(self, ref: Ref) -> Ref:
        """Where a tensor comes from, before it was handed into branches and loops."""
        for _ in range(64):
            node = self[(ref := self.source(ref, ("Identity", *SWITCHES, *ENTERS))).node]
            if not ((turns := self.turns_of(node)) and self.is_unchanged(node)):
                break
            ref = turns[0]
        return ref

    def assigned(self, among: Iterable[Node]) -> set[str]:
        """The variables that these nodes write to."""
        targets = (node.input(0) for node in among if node.op in ASSIGNMENTS)
        return {self.origin(ref).node for ref in targets}

    def ordered(
        self, roots: Iterable[str], needs: Callable[[Node], Iterable[str]] = lambda n: n.needs
    ) -> Iterator[Node]:
        """The roots and all that they need, each after its needs unless they form a loop."""
        seen: set[str] = set()
        stack: list[tuple[Node | None, Iterator[str]]] = [(None, iter(roots))]
        while stack:
            node, pending = stack[-1]
            name = next((each for each in pending if each not in seen), None)
            if name is not None:
                seen.add(name)
                stack.append((self[name], iter(needs(self[name]))))
            elif stack.pop() and node is not None:
                yield node

    def consumers(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {name: [] for name in self}
        for node in self.values():
            for name in dict.fromkeys(ref.node for ref in node.inputs):
                found.setdefault(name, []).append(node)
        return found


def shape_from(message: Any) -> Shape:
    if not hasattr(message, "unknown_rank") or message.unknown_rank:
        return None
    if len(message.dim) > 32:
        raise Damaged(f"a shape has {len(message.dim)} axes")
    return tuple(each.size if each.size >= 0 else None for each in message.dim)


def shape_attr(shape: Shape) -> Any:
    if shape is None:
        return AttrValue(shape={"unknown_rank": True})
    return AttrValue(shape={"dim": [{"size": -1 if size is None else size} for size in shape]})


def type_attr(code: int) -> Any:
    return AttrValue(type=code)
