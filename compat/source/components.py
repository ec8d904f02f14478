"""A network inside a trace: a component of another network, or a part of a program's graph."""

import weakref
from typing import Any

from torchtfutil.base import keywords
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error
from torchtfutil.base.names import join_path
from torchtfutil.compat.guard import ownership
from torchtfutil.compat.guard.stand_ins import Inert
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import Exposed, names
from torchtfutil.compat.kernels import control_kernels
from torchtfutil.compat.ops import arrangement, creation
from torchtfutil.compat.ops.registry import provide
from torchtfutil.compat.runtime import arguments
from torchtfutil.compat.runtime.arguments import Slot
from torchtfutil.compat.runtime.build_call import Program
from torchtfutil.compat.runtime.compiler import compile
from torchtfutil.compat.runtime.hook_calls import ComponentCall
from torchtfutil.compat.runtime.traced_module import TracedModule, calls_all_components
from torchtfutil.compat.source.source_function import SourceFunction
from torchtfutil.compat.trace import CONTEXT, Tensor, Variable, convert, tracer
from torchtfutil.compat.trace.block_copies import inline


class Component(Exposed):
    EXPOSED = names(
        "name scope static_kwargs components num_inputs num_outputs input_names output_names "
        "input_shapes output_shapes input_shape output_shape own_vars vars trainables find_var "
        "get_output_for"
    )

    def __init__(self, module: TracedModule) -> None:
        self.module, self.name, self.scope = module, module.network_name, module.network_name
        inputs, outputs = module.template.signature
        self.num_inputs, self.num_outputs = len(inputs), len(outputs)
        self.input_names, self.output_names = [x.name for x in inputs], [y.name for y in outputs]
        self.input_shapes = [list(x.shape) for x in inputs]
        self.output_shapes = [list(y.shape) for y in outputs]
        self.input_shape, self.output_shape = self.input_shapes[0], self.output_shapes[0]

    @property
    def static_kwargs(self) -> EasyDict:
        return EasyDict(self.module.static_kwargs)

    @property
    def components(self) -> EasyDict:
        return self.module.component_handles()

    @property
    def own_vars(self) -> dict[str, Variable]:
        declared = self.module.template.trace.initializers
        return {name: Variable(self.module, name) for name in declared}

    @property
    def vars(self) -> dict[str, Variable]:
        parts = self.components.values()
        return self.own_vars | {f"{p.name}/{k}": v for p in parts for k, v in p.vars.items()}

    @property
    def trainables(self) -> dict[str, Variable]:
        return {name: variable for name, variable in self.vars.items() if variable.trainable}

    def find_var(self, var_or_local_name: Any) -> Any:
        is_name = isinstance(var_or_local_name, str)
        return self.vars[var_or_local_name] if is_name else var_or_local_name

    def get_output_for(self, *in_expr: Any, return_as_list: bool = False, **kwargs: Any) -> Any:
        if len(in_expr) != self.num_inputs or all(each is None for each in in_expr):
            raise ValueError(f"{self.name} takes the inputs {self.input_names}")
        trace, inputs = tracer.current(), self._filled(in_expr)
        for reserved in ("components", "is_template_graph"):
            kwargs.pop(reserved, None)
        slotted, lifted = arguments.lift(keywords.plain(kwargs), lifts_arrays=False)
        slots = [Slot(x.static_shape, x.dtype) for x in inputs]
        program = self.module.program(slots, slotted, trace.has_array_inputs)
        keywords.pass_back(kwargs, program.unread)
        for outer, inner in zip(inputs, program.inputs, strict=True):
            outer.set_shape(inner.static_shape)

        inputs += map(convert, lifted)
        if trace.is_program:
            if self.module.is_hooked():
                raise Error(f"{self.name} has hooks, which cannot run in a program's graph.")
            outputs = self._inlined_in_program(program, inputs)
        else:
            path = trace.path_to(self.module)
            label = trace.names.take("/".join(path))
            trace.log += [(join_path(label, name), x, role) for name, x, role in program.trace.log]
            trace.components[label] = program
            # Copied in, so that gradients see how they are linked.
            is_inlined = bool(program.linked_outputs) and not calls_all_components.get()
            trace.has_inlined |= is_inlined or program.trace.has_inlined
            if is_inlined:
                outputs = inline(program.run.block, self.module, label, inputs, program.outputs)
            else:
                args = (CONTEXT, path, label, program.run.block, *inputs)
                node = trace.call(control_kernels.call_component, *args)
                shapes = [y.static_shape for y in program.outputs]
                facts = self.num_inputs, slotted, program.unread, shapes, program.returns_tuple
                node.meta.update(component=path, call=ComponentCall(path, *facts))
                # A plan copies the node, and must not keep the component's variables alive.
                node.meta["program"] = weakref.ref(program)
                kinds = [(y.static_shape, y.dtype) for y in program.outputs]
                outputs = tracer.emit_results("output", node, kinds)
            for outer, inner in zip(outputs, program.outputs, strict=True):
                outer.name = inner.name
        if return_as_list:
            return outputs
        return tuple(outputs) if program.returns_tuple else outputs[0]

    def _inlined_in_program(self, program: Program, inputs: list[Tensor]) -> list[Tensor]:
        """What the source has put into collections, such as updates, goes into the program's."""
        trace, own = tracer.current(), program.trace
        collected = [
            (key, x)
            for key, items in own.ledger.collections.items()
            if type(key) is str  # the program must not come to hold an object of the source's
            for x in items
            if isinstance(x, Tensor) and x.node is not None and x.node.graph is own.block.graph
        ]
        wanted, count = [*program.outputs, *(x for _, x in collected)], len(program.outputs)
        run = compile(own, wanted, program.inputs + program.arguments) if collected else program.run
        results = inline(run.block, self.module, trace.unique_path(self.name), inputs, wanted)
        for (key, _), x in zip(collected, results[count:], strict=True):
            trace.ledger.collections.setdefault(key, []).append(x)
        return results[:count]

    def _filled(self, values: tuple[Any, ...]) -> list[Tensor]:
        """`None` stands for zeros."""
        given = [None if each is None else convert(each) for each in values]
        index, first = next((i, x) for i, x in enumerate(given) if x is not None)
        if first.static_shape is None and any(each is None for each in given):
            first.set_shape([None] * len(self.input_shapes[index]))
        return [
            creation.zeros([arrangement.shape_of(first)[0], *shape[1:]]) if x is None else x
            for x, shape in zip(given, self.input_shapes, strict=True)
        ]


@provide("dnnlib.tflib", "Network", "network.Network")
def create_component(name: Any = None, func_name: Any = None, **static_kwargs: Any) -> Component:
    trace = tracer.current()
    parent = trace.store
    assert isinstance(parent, TracedModule)
    if trace.device is None:
        raise ValueError(f"these arguments need a component {name}, which the network lacks")
    function = _source_function(func_name, parent.function)
    function.take_input_count(static_kwargs)
    function.require_inputs()
    name = function.name if name is None else f"{name}"
    if name in parent.children_by_name():
        raise ValueError(f"two components are named {name}")
    for reserved in ("components", "is_template_graph"):
        static_kwargs.pop(reserved, None)
    kwargs = arguments.KWARGS.map(lambda x: x, keywords.plain(static_kwargs))
    if arguments.lift(kwargs, lifts_arrays=False)[1]:
        raise TypeError(f"a static argument of the component {name} is a tensor")
    module = TracedModule(name, function, kwargs)
    keywords.pass_back(static_kwargs, module.build(trace.device).unread)
    parent.add_child(name, module)
    return Component(module)


def _source_function(func: Any, parent: SourceFunction) -> SourceFunction:
    if isinstance(func, str):
        func = parent.module.importer.by_name(func)
    if isinstance(func, Inert):
        func.use()
    if not ownership.is_source_function(func):
        raise TypeError("a component's function must be defined in the source")
    module = func.__globals__[supervisor.GUARD_KEY]
    name = next((key for key, value in module.globals.items() if value is func), None)
    if name is None:
        raise TypeError(f"the component function {func.__name__} is not at the top of its module")
    return SourceFunction(module, name, max(parent.version, 3))


TracedModule.make_handle = Component
