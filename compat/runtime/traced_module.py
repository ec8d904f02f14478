"""The `nn.Module` that stored source, or any other `BuildFunction`, becomes."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from torchtfutil.base import keywords, modes
from torchtfutil.base.arrays import as_tensor, as_type
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error
from torchtfutil.base.pickled_names import pickled_by_name
from torchtfutil.base.precision import cover_derivatives, true_float32
from torchtfutil.base.torch_internals import (
    first_tensor,
    hidden_from_dynamo,
    outside_func_transforms,
)
from torchtfutil.base.transfers import upload
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ir.blocks import Block, Context, StepFailure, nodes_within
from torchtfutil.compat.ir.shapes import ShapeConflict
from torchtfutil.compat.kernels.autograd_kernels import handed_out
from torchtfutil.compat.kernels.run_limits import OverLimit
from torchtfutil.compat.kernels.shape_kernels import IndivisibleBatch
from torchtfutil.compat.kernels.string_values import Strings, for_caller
from torchtfutil.compat.ops.neural import tf_summaries
from torchtfutil.compat.runtime import (
    arguments,
    build_call,
    float_types,
    fork_variables,
    hooked_blocks,
    source_layers,
)
from torchtfutil.compat.runtime.arguments import Slot
from torchtfutil.compat.runtime.build_call import Program
from torchtfutil.compat.runtime.compiler import Executable
from torchtfutil.compat.runtime.hook_calls import HookFailure
from torchtfutil.compat.runtime.layer_modules import Hooks, LayeredStore, pending
from torchtfutil.compat.trace.tracer import Trace
from torchtfutil.network import input_checks
from torchtfutil.network.body import Outputs

MAX_CACHED_TRACES = 16
Function = TypeVar("Function", bound=build_call.BuildFunction)

#: While set, is given the path and value of each operation that runs.
observer: ContextVar[Callable[[str, torch.Tensor], None] | None] = ContextVar(
    "observer", default=None
)
#: While set, a trace copies no component's nodes in, where its hooks would be lost.
calls_all_components = ContextVar("calls_all_components", default=False)
_converted: weakref.WeakKeyDictionary[Block, Block] = weakref.WeakKeyDictionary()


@pickled_by_name
class TracedModule(LayeredStore, Generic[Function]):
    """Holds the variables, and one trace for each set of keyword arguments.

    A component is a child module with traces of its own, which its parent's graph calls. So a
    new `truncation_psi` retraces the few lines that use it, and not the whole generator.
    """

    #: Set by `components`: makes the object through which source uses a child module.
    make_handle: Callable[["TracedModule"], Any]
    trust_hint = supervisor.TRUST_HINT

    def __init__(self, name: str, function: Function, kwargs: Mapping[str, Any]) -> None:
        super().__init__(name)
        self.function, self.static_kwargs = function, EasyDict(kwargs)
        self.component_names = {}
        self.foreign: Sequence[fork_variables.Foreign] = ()
        self._template: tuple[Hashable, Program] | None = None
        self._programs: OrderedDict[Hashable, Program | None] = OrderedDict()

    @hidden_from_dynamo
    def forward(self, *inputs: Any, **dynamic_kwargs: Any) -> Outputs:
        if (call := pending.get()) and call[0] is self:  # a hooked component, in its parent's call
            return call[1](*inputs, **dynamic_kwargs)
        program, extras = self.plan(dynamic_kwargs)
        if (hooks := self.hooks()) and torch.jit.is_tracing():
            raise Error(f"torch.jit.trace cannot follow the hooks inside {self.network_name}.")
        if hooks and hooks.components and program.trace.has_inlined:
            program = self._with_components_called(program, dynamic_kwargs)
        by = f"this call of {self.network_name}"
        keywords.warn_of_unread(dynamic_kwargs, program.unread, by, self.known_arguments)
        held = first_tensor(self), *inputs
        device = next((x.device for x in held if torch.is_tensor(x)), torch.device("cpu"))
        tensors = input_checks.prepare(self.network_name, program.signature.inputs, inputs, device)
        tensors = [Strings(x) if isinstance(x, np.ndarray) else x for x in tensors]
        what = f"An argument of {self.network_name}"
        tensors += [upload(as_type(as_tensor(x, what), dtype, what), device) for x, dtype in extras]
        linked = program.linked_outputs if torch.is_grad_enabled() else []
        run = self.executable(program, bool(linked), hooks)
        context = Context(self, device, observer.get(), is_converted=self.is_converted())
        try:
            with true_float32():
                outputs = run(context, *tensors)
        except StepFailure as failure:
            raise Error(self._explain(failure, tensors[: len(inputs)])) from failure.cause
        except HookFailure as failure:
            raise failure.args[0] from failure.args[0].__cause__
        # An output may be a view of a variable or a constant, and callers work in place.
        outputs = tuple(y if i in linked else handed_out(y) for i, y in enumerate(outputs))
        cover_derivatives(self, tensors, list(filter(torch.is_tensor, outputs)))
        outputs = tuple(map(for_caller, outputs))
        return outputs if program.returns_tuple else outputs[0]

    def executable(
        self, program: Program, has_links: bool = False, hooks: Hooks | None = None
    ) -> Executable:
        """In the network's float type. A program is traced for one, so that is not in the key."""
        plain = program.run_with_links if has_links else program.run
        if hooks is None and not self.is_converted():
            return plain
        if (found := program.variants.get((has_links, hooks))) is None:
            with supervisor.lock:
                block = self.in_own_type(plain.block)
                block = hooked_blocks.with_hooks(block, program, hooks) if hooks else block
                found = Executable(block, may_repeat=not hooks)  # or they would fire twice
                kept = list(program.variants.items())[1 - MAX_CACHED_TRACES :]
                program.variants = dict([*kept, ((has_links, hooks), found)])
        return found

    def is_converted(self) -> bool:
        for name in self._child_keys:  # each call asks, so no list is made
            if self.child(name).is_converted():
                return True
        return self.float_type is not None

    def in_own_type(self, block: Block) -> Block:
        """Kept, so that a new trace of a parent finds the plans of its components."""
        if self.is_converted() and block not in _converted:
            _converted[block] = float_types.converted(block, self)
        return _converted.get(block, block)

    def _with_components_called(self, program: Program, kwargs: Mapping[str, Any]) -> Program:
        if any("tape" in node.meta for _, node in nodes_within(program.run.block.graph)):
            raise Error(
                f"{self.network_name} uses tf.gradients, and a component with an output that is "
                "computed from another. Hooks on its components would cut that link; remove them."
            )
        with modes.holding(calls_all_components, True):
            return self.plan(kwargs)[0]

    def layer_names(self) -> list[str]:
        return source_layers.names(self.template)

    def places(self, program: Program, hooked: Collection[str]) -> hooked_blocks.Places:
        return source_layers.places(self.template, program, hooked)

    @property
    def template(self) -> Program:
        known = self._template
        return known[1] if known and known[0] == self._fingerprint() else self.build(None)

    @hidden_from_dynamo
    def build(self, device: torch.device | None) -> Program:
        """Trace the template. Given a device, it creates the variables there, without values."""
        with supervisor.supervised(self.network_name, self.function.trusted):
            self._may_list = False
            handles, slots = self.component_handles(), self.template_slots()
            trace, kwargs = Trace(self, is_template=True, device=device), dict(self.static_kwargs)
            template = build_call.record(trace, self.function, slots, kwargs, handles)
            self._keep_components(handles)
            trace.initializers = fork_variables.declare(trace, self.foreign)
        for x in (*template.inputs, *template.outputs):
            if x.static_shape is None:
                raise Error(
                    f"The shape of {build_call.describe(x).name} in {self.network_name} is "
                    "unknown. The build function must call set_shape on it."
                )
        self._template, self._may_list = (self._fingerprint(), template), True
        return template

    def template_slots(self) -> list[Slot]:
        """Source gives its inputs their shapes itself."""
        return [Slot(None, dtypes.float32)] * len(self.function.input_names)

    @hidden_from_dynamo
    def plan(
        self, dynamic_kwargs: Mapping[str, Any], summaries: bool = True
    ) -> tuple[Program, list[Any]]:
        """The program for a call, and the (value, dtype) of each argument that is its input."""
        given = keywords.plain(dynamic_kwargs)
        kwargs, lifted = arguments.lift(given, lifts_arrays=True)
        program = None
        with supervisor.lock, modes.holding(tf_summaries.is_recorded, summaries):
            if any(isinstance(value, np.ndarray) for value in lifted):
                program = self._try_array_inputs(kwargs)
                if program is None:
                    kwargs, lifted = arguments.lift(given, lifts_arrays=False)
            program = program or self._top_level_program(kwargs, has_array_inputs=False)
        slots = (x for x in arguments.KWARGS.leaves(kwargs) if isinstance(x, Slot))
        types = [self.conversion(x.dtype).torch for x in slots]
        return program, list(zip(lifted, types, strict=True))

    def program(
        self, input_slots: Sequence[Slot], kwargs: dict[str, Any], has_array_inputs: bool
    ) -> Program:
        flags = has_array_inputs, tf_summaries.is_recorded.get(), calls_all_components.get()
        key = (tuple(input_slots), arguments.freeze(kwargs), flags, self._fingerprint())
        if (program := self._programs.get(key)) is None:
            # Dynamic arguments go last, in order, so that their slots become inputs in order.
            static = {k: v for k, v in self.static_kwargs.items() if k not in kwargs}
            trace = Trace(self, has_array_inputs=has_array_inputs)
            trusted = self.function.trusted
            with supervisor.supervised(self.network_name, trusted), outside_func_transforms():
                args = (input_slots, static | kwargs, self.component_handles())
                program = build_call.record(trace, self.function, *args)
        self._remember(key, program)
        return program

    def parts(self) -> list["TracedModule"]:
        """Itself and its components, at any depth."""
        return [self, *(part for x in self.children_by_name().values() for part in x.parts())]

    def known_arguments(self) -> set[str]:
        return {name for part in self.parts() for name in part.function.keywords}

    def _try_array_inputs(self, kwargs: dict[str, Any]) -> Program | None:
        """Source may need the values of an array argument at once, say for a NumPy function."""
        failed = ("needs values", arguments.freeze(kwargs), self._fingerprint())
        if failed not in self._programs:
            try:
                return self._top_level_program(kwargs, has_array_inputs=True)
            except Error:
                pass
        self._remember(failed, None)
        return None

    def _top_level_program(self, kwargs: dict[str, Any], has_array_inputs: bool) -> Program:
        slots = [Slot(x.static_shape, x.dtype) for x in self.template.inputs]
        assert self._template is not None  # which has just been checked against the fingerprint
        reshaped = ("sets other shapes", arguments.freeze(kwargs), self._template[0])
        if reshaped not in self._programs:
            try:
                return self.program(slots, kwargs, has_array_inputs)
            except supervisor.SourceFailure as failure:
                if not isinstance(failure.__cause__, ShapeConflict):
                    raise
        # The arguments give the inputs other shapes than the template's.
        self._remember(reshaped, None)
        return self.program([Slot(None, each.dtype) for each in slots], kwargs, has_array_inputs)

    def _remember(self, key: Hashable, program: Program | None) -> None:
        self._programs[key] = program
        self._programs.move_to_end(key)
        while len(self._programs) > MAX_CACHED_TRACES:
            self._programs.popitem(last=False)

    def _fingerprint(self) -> tuple[Any, ...]:
        """Users change `static_kwargs` in place, a component's too."""
        children = tuple(child._fingerprint() for child in self.children_by_name().values())
        kwargs = arguments.freeze(self.static_kwargs, by_identity=True)
        return self.function, kwargs, self.float_type, children

    def settings(self) -> Any:
        hooks = object() if self.is_hooked() else None  # torch does not say which they are
        return self._fingerprint(), self.tuning, self.network_name, hooks

    def component_handles(self) -> EasyDict:
        names = self.component_names.items()
        return EasyDict({key: TracedModule.make_handle(self.child(name)) for key, name in names})

    def _keep_components(self, handles: Mapping[str, Any]) -> None:
        names = {id(child): name for name, child in self.children_by_name().items()}
        kept = {key: names.get(id(getattr(each, "module", None))) for key, each in handles.items()}
        if sorted(map(str, kept.values())) != sorted(names.values()) or None in kept.values():
            raise ValueError("`components` must hold each sub-network once, and nothing else")
        self.component_names = {str(key): str(name) for key, name in kept.items()}

    def _explain(self, failure: StepFailure, tensors: Sequence[torch.Tensor]) -> str:
        cause, place = failure.cause, f"{failure.path} ({failure.line})"
        if isinstance(cause, OverLimit):
            return f"{self.network_name} failed at {place}: {cause} {self.trust_hint}".rstrip()
        if isinstance(cause, IndivisibleBatch) and tensors[0].shape[:1] == (cause.rows,):
            return (
                f"{self.network_name} cannot take a batch size of {cause.rows}: {place} splits "
                f"the batch into groups, and {cause}. Give it a multiple of {cause.multiple} rows "
                "in each minibatch, the last one included."
            )
        problem = f"{self.network_name} failed at {place}: {str(cause).rstrip('.')}."
        if tensors and all(isinstance(x, Strings) for x in tensors):
            return f"{problem} Check what its input holds."
        shapes = [list(x.shape) for x in tensors]
        return f"{problem} Check that it can take this batch size and these shapes: {shapes}."

    def __getstate__(self) -> dict[str, Any]:
        """For `copy.deepcopy` and `torch.save`. The copy traces again when it is first used."""
        return {**super().__getstate__(), "_template": None, "_programs": OrderedDict()}
