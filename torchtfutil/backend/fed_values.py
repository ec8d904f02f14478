"""What `eval` and `Function` share: fed values, and updates."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from torchtfutil.backend.session_values import Assignment, is_training
from torchtfutil.base import modes
from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.autograd_history import variables_behind
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, listing
from torchtfutil.base.structures import leaves, map_leaves
from torchtfutil.network.module_modes import in_mode, is_frozen
from torchtfutil.network.network import Network
from torchtfutil.state.session import get_default_session
from torchtfutil.state.variables import assign
from torchtfutil.towers import specs
from torchtfutil.towers.specs import TensorSpec


class Feed(NamedTuple):
    """Where a value is fed: to the parameters of this name, and to `variable` if there is one."""

    name: str
    spec: TensorSpec | None = None
    variable: torch.Tensor | None = None

    def convert(self, value: Any) -> Any:
        what = f"Input {self.name}"
        if self.spec is not None:
            return specs.fed(self.spec, value, what)
        if not isinstance(value, np.ndarray):
            return value
        tensor = as_tensor(value, what)
        dtype = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
        return tensor.to(get_default_session().device, dtype, copy=True)


def slot_for(key: Any, what: str, unnamed: str) -> Feed:
    if isinstance(key, str):
        return Feed(key.removesuffix(":0"))
    if isinstance(key, torch.Tensor):
        if not key.is_leaf:
            raise Error(f"{what} is a computed tensor, which cannot be fed. Use a TensorSpec.")
        own = get_default_session()._store.variables().items()
        name = next((name for name, variable in own if variable is key), unnamed)
        return Feed(name, TensorSpec(key.shape, key.dtype), key)
    spec = specs.as_spec(key, what)
    return Feed(spec.name or unnamed, spec)


class Updates:
    """Pairs of a variable and its new value, and ops: callables that run for their effect."""

    def __init__(self, given: Any, what: str) -> None:
        if isinstance(given, Mapping):
            given = list(given.items())
        elif given is None or callable(given):
            given = [] if given is None else [given]
        if not isinstance(given, list | tuple):
            raise Error(f"{what} must be a list or a dict, not {type(given).__name__}.")
        entries = [(x.variable, x.value) if isinstance(x, Assignment) else x for x in given]
        self.what, self.ops = what, [each for each in entries if callable(each)]
        self.pairs = [each for each in entries if not callable(each)]
        for pair in self.pairs:
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2
            if not (is_pair and isinstance(pair[0], torch.Tensor) and pair[0].is_leaf):
                raise Error(f"{what} must hold callables, or pairs of a variable and its value.")

    def variables(self) -> list[torch.Tensor]:
        return [variable for variable, _ in self.pairs]

    def callables(self) -> list[Any]:
        return [*self.ops, *(value for _, value in self.pairs if callable(value))]

    def refuse_fed(self, fed: list[torch.Tensor]) -> None:
        if set(fed).intersection(self.variables()):
            raise Error(f"{self.what} sets a variable that is also fed, which would undo that.")

    def apply(self, step: "Step") -> None:
        """All new values are computed before any variable is set."""
        values = [step.value(value) for _, value in self.pairs]
        step.value(self.ops)
        entries = enumerate(zip(self.variables(), values, strict=True))
        assign((f"entry {i} of {self.what}", variable, value) for i, (variable, value) in entries)


class Step:
    """One `Session.run` of the original: each callable runs at most once, on the same feeds."""

    def __init__(self, feeds: Mapping[str, Any], positional: Collection[str] = ()) -> None:
        self._feeds, self._positional = feeds, positional
        self._results: dict[int, Any] = {}

    def value(self, fetches: Any) -> Any:
        return map_leaves(lambda each: self._result(each) if callable(each) else each, fetches)

    def _result(self, function: Any) -> Any:
        if id(function) not in self._results:
            args, kwargs = bind(function, self._feeds, self._positional)
            named = {name: self._feeds[name] for name in kwargs}
            mode = is_training()
            is_plain = isinstance(function, torch.nn.Module) and not isinstance(function, Network)
            follows = is_plain and not is_frozen(function)
            own_mode = in_mode(function, mode) if follows else nullcontext()
            with modes.holding(modes.training, mode), own_mode:
                self._results[id(function)] = function(*(self._feeds[x] for x in args), **named)
        return self._results[id(function)]


def bind(
    function: Callable[..., Any], names: Collection[str], positional: Collection[str]
) -> tuple[list[str], list[str]]:
    """The feeds to pass by position and by keyword.

    A function gets those that it names. One that names none of `positional` gets them in order.
    """
    if isinstance(function, Network):
        inputs = function.input_names
        given = inputs if set(inputs) <= set(names) else list(positional) or inputs
        if not set(given) <= set(names):
            raise Error(f"{function.name} needs {listing(inputs)}. Feed those.")
        return given, [x for x in names if x not in given and function._body.takes_argument(x)]
    target = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except ValueError:  # some built-in functions have no signature
        return list(positional), []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    keywords = [name for name in named if name in names]
    variadic = [p for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in parameters if p.default is p.empty and p not in variadic]
    missing = [name for name in required if name not in keywords]
    takes_any = any(p.kind == p.VAR_POSITIONAL for p in variadic)
    fits = len(missing) == len(positional) or (takes_any and len(missing) < len(positional))
    if fits and not set(keywords) & set(positional) and missing == required[: len(missing)]:
        return list(positional), keywords
    if missing:
        title = getattr(function, "__name__", type(function).__name__)
        raise Error(f"{title} needs {listing(missing)}, but is fed {listing(names) or 'nothing'}.")
    return [], keywords


@contextmanager
def feeding(values: Mapping[Feed, Any]) -> Iterator[dict[str, Any]]:
    """Yields the feeds by name. A fed variable has its fed value during the block."""
    feeds = {slot.name: slot.convert(value) for slot, value in values.items()}
    held = [(slot.name, slot.variable) for slot in values if slot.variable is not None]
    with claim(writes=[variable for _, variable in held]):
        before = [(name, variable, variable.detach().clone()) for name, variable in held]
        assign((name, variable, feeds[name]) for name, variable in held)
        try:
            yield feeds
        finally:
            assign(before)


def refuse_computed(fetches: Any, changing: list[torch.Tensor], what: str) -> None:
    """Refuse a tensor computed from a changing variable: only TensorFlow would recompute it."""
    for each in leaves(fetches) if changing else ():
        if torch.is_tensor(each) and set(changing).intersection(variables_behind(each)):
            raise Error(
                f"{what} has a tensor that was already computed from a variable which this call "
                "changes, so it would be stale. Pass a callable that computes it."
            )
