"""Recording the torch calls of one run, of a port or of its original, and changing some of them."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode, get_testing_overrides
from torch.utils.weak import WeakTensorKeyDictionary

from torchtfutil.base.reach import reached
from torchtfutil.base.structures import Walker, leaves
from torchtfutil.compat.ir.blocks import GraphStore
from torchtfutil.porting.sketches import Sketch

_ARGUMENTS = Walker((list, tuple, dict), is_leaf=lambda each: isinstance(each, torch.Size))
# These take their values from the first tensor alone, and a type or a shape from the others.
_LIKE_OTHERS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_ROUNDING = 2 * torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Operand:
    """A tensor among the arguments of a finished call."""

    shape: tuple[int, ...]
    #: The variables that it is computed from, unless it depends on the inputs too.
    variables: tuple[str, ...] = ()
    number: float | None = None  # its value, if it is a single constant


@dataclass(frozen=True)
class Call:
    """A call of a torch function, which can be made again in other ways."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    changes: tuple["Change", ...] = ()  # each wraps those before it

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "").strip("_")

    @property
    def values(self) -> list[Any]:
        return list(_ARGUMENTS.leaves((self.args, self.kwargs)))

    @property
    def named(self) -> dict[str, Any]:
        """The given arguments by name. Torch's stand-ins have the signatures that builtins lack."""
        function = get_testing_overrides().get(self.function, self.function)
        names = inspect.signature(function).parameters
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def __call__(self, **others: Any) -> Any:
        """Makes the call, with these arguments in place of its own."""
        if others:
            return replace(self, args=(), kwargs=self.named | others)()
        if self.changes:
            return self.changes[-1](replace(self, changes=self.changes[:-1]))
        return self.function(*self.args, **self.kwargs)

    def mapped(self, changes: Mapping[int, Callable[[Any], Any]]) -> "Call":
        """With a function applied to some of `values`, by their place."""
        new = iter(changes[i](x) if i in changes else x for i, x in enumerate(self.values))
        args, kwargs = _ARGUMENTS.map(lambda _: next(new), (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)


#: Gives a call's result in place of the call.
Change = Callable[[Call], Any]
Key = tuple[int, Any]


@dataclass(eq=False)
class Step:
    """A tensor that depends on the inputs. The results of one call have the same `number`."""

    number: int
    call: Call  # with an `Operand` for each tensor
    shape: tuple[int, ...]
    sketch: Sketch | None
    parents: Sequence["Step"] = ()
    variables: tuple[str, ...] = ()  # those that first meet the inputs here
    #: The module that made the call, or the name of TensorFlow's operation.
    name: str = ""
    line: str = ""

    @property
    def is_input(self) -> bool:
        return self.number < 0

    @property
    def key(self) -> Key:
        """Finds its call in another run. The number alone would also find a preceding `size`."""
        return self.number, self.call.function


def ancestors(steps: Iterable[Step]) -> set[Step]:
    """The steps, and all that they are computed from."""
    return reached(steps, lambda step: step.parents)


class _Stop(BaseException):
    """Ends a run early. The user's code cannot catch it by accident."""


class Recording(TorchFunctionMode):
    """The steps of one run. Calls are numbered as they give a tensor that depends on the inputs.

    `changes` replace calls. Only the calls in `span` are sketched, and the run ends after them.
    `jitter` shakes the result of each step with variables, as rounding does.
    """

    def __init__(
        self,
        variables: Mapping[str, torch.Tensor],
        changes: Iterable[tuple[Key, Change]] = (),
        span: range = range(sys.maxsize),
        jitter: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.steps: list[Step] = []
        #: For each call of a module that has variables or no children: its name and its result.
        self.layers: list[tuple[str, Step]] = []
        self.outputs: list[Step] = []
        self.output_keys: list[Any] = []  # one for each output, if they came in a dict
        self.failure: Exception | None = None
        self._span, self._jitter, self._changes = span, jitter, dict[Key, tuple[Change, ...]]()
        for key, change in changes:
            self._changes[key] = *self._changes.get(key, ()), change
        # For each tensor its step, or else the names of the variables that it is computed from.
        self._origins = WeakTensorKeyDictionary({x: (name,) for name, x in variables.items()})
        self._modules = [""]  # the names of those that are running
        self._calls, self._named_steps = 0, 0

    def run(self, function: Callable[..., Any], inputs: Sequence[tuple[str, Any]]) -> "Recording":
        """An exception is kept as `failure`, since the steps before it still tell something."""
        for name, value in inputs:
            for x in _tensors(value):
                self._add(x, Step(-1, Call(torch.clone), tuple(x.shape), Sketch(x), name=name))
        self._named_steps = len(self.steps)
        try:
            with suppress(_Stop):
                with self:
                    result = function(*(x for _, x in inputs))
                self._add_outputs(result)
        except Exception as error:
            self.failure = error
        self._origins.clear()
        return self

    def _add_outputs(self, result: Any) -> None:
        if isinstance(result, Mapping):
            self.output_keys = [key for key, value in result.items() for _ in _tensors(value)]
        for y in _tensors(result):
            output = Step(self._calls, Call(torch.clone), tuple(y.shape), Sketch(y, whole=True))
            if isinstance(step := self._origins.get(y), Step):
                output.parents, output.name, output.line = [step], step.name, step.line
            self.outputs.append(output)
            self._calls += 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, number = Call(func, args, kwargs or {}), self._calls
        parents, variables = self._operands_origins(call)
        if not parents:
            result = call()
            self._origins.update((x, variables) for x in _made(call, result) if variables)
            return result
        if number >= self._span.stop:
            raise _Stop
        result = replace(call, changes=self._changes.get((number, func), ()))()
        if self._jitter and variables and _holds_numbers(result):
            noise = torch.randn(result.shape, generator=self._jitter).to(result)
            result = result + result * noise * _ROUNDING
        if made := _made(call, result):
            self._calls += 1
            finished = Call(func, *_ARGUMENTS.map(self._operand, (args, call.kwargs)))
            place = self._modules[-1], _users_line()
            for y in made:
                sketch = Sketch(y) if _holds_numbers(y) and number in self._span else None
                step = Step(number, finished, tuple(y.shape), sketch, parents, variables, *place)
                self._add(y, step)
        return result

    def _operands_origins(self, call: Call) -> tuple[list[Step], tuple[str, ...]]:
        """The steps and the variables whose values the call uses."""
        if call.name.endswith("_like") or call.name.startswith("new_"):
            return [], ()
        tensors = [x for x in call.values if isinstance(x, torch.Tensor)]
        if call.name in _LIKE_OTHERS:
            tensors = tensors[:1]
        origins = [self._origins.get(x, ()) for x in tensors]
        names = (name for each in origins if isinstance(each, tuple) for name in each)
        return [each for each in origins if isinstance(each, Step)], tuple(dict.fromkeys(names))

    def _add(self, tensor: torch.Tensor, step: Step) -> None:
        self.steps.append(step)
        self._origins[tensor] = step

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if isinstance(origin := self._origins.get(value, ()), Step):
            return Operand(tuple(value.shape))
        is_number = value.numel() == 1 and value.is_floating_point() and not origin
        return Operand(tuple(value.shape), origin, float(value) if is_number else None)

    def name_steps(self, path: str, value: Any) -> None:
        """An observer for a traced network, whose operations each make several calls."""
        for step in self.steps[self._named_steps :]:
            step.name = path
        self._named_steps = len(self.steps)

    @contextmanager
    def naming_modules(self, root: nn.Module) -> Iterator[None]:
        """A block in which each step gets the name of the module that makes it."""

        def leave(module: nn.Module, args: Any, result: Any) -> None:
            name, tensors = self._modules.pop(), _tensors(result)
            step = self._origins.get(tensors[0]) if tensors else None
            if isinstance(step, Step) and _is_layer(module):
                self.layers.append((name, step))

        with ExitStack() as hooks:
            for name, module in _torch_modules(root):
                enter = functools.partial(lambda name, *_: self._modules.append(name), name)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield


def _is_layer(module: nn.Module) -> bool:
    has_variables = bool(list(module.parameters(recurse=False))) or is_parametrized(module)
    return has_variables or not list(module.children())


def _made(call: Call, result: Any) -> list[torch.Tensor]:
    return _tensors(call.args[0] if call.name == "setitem" else result)


def _tensors(value: Any) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, leaves(value)))


def _holds_numbers(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.layout == torch.strided


def _torch_modules(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """Without the insides of traced networks, which a port may still use for some of its parts."""
    traced = {x for each in root.modules() if isinstance(each, GraphStore) for x in each.modules()}
    return [(name, each) for name, each in root.named_modules() if each not in traced]


def _users_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not Recording.run.__code__:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "torchtfutil"):
            return f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"
        frame = frame.f_back
    return ""
