"""Finding the keyword arguments that a call never read.

Python compares a keyword with a name when it binds it to a parameter, and when code looks it up in
a dict. A keyword that notices this can be followed through any `**kwargs` and copies of it.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch

from torchtfutil.base import modes
from torchtfutil.base.errors import listing, suggestion, warn
from torchtfutil.base.torch_internals import has_compiled_part

# Scripts pass these to every network, whether or not it has a use for them.
CUSTOMARY_ARGUMENTS = ("is_training", "is_validation")
# Training loops tell every network these facts about the data.
CUSTOMARY_STATIC_ARGUMENTS = (*CUSTOMARY_ARGUMENTS, "num_channels", "resolution", "label_size")
# A build function is handed these by its network, if it has parameters of these names.
OFFERED = ("is_template_graph", "components")
_MOST_LISTED = 8


class Keyword(str):
    """The name of a keyword argument, which notes when Python matches it."""

    is_read = False

    def __hash__(self) -> int:
        if torch.compiler.is_dynamo_compiling():  # compiled code makes no comparisons
            self.is_read = True
        return hash(str(self))

    def __eq__(self, other: object) -> bool:
        is_equal = str.__eq__(self, other)
        if is_equal is True:
            note_read((self, other))
        return is_equal

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def note_read(names: Iterable[Any]) -> None:
    for name in names:
        if type(name) is Keyword:
            name.is_read = True


def followed(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {Keyword(name): value for name, value in kwargs.items()}


def plain(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {str(name): value for name, value in kwargs.items()}


def unread_among(names: Iterable[str]) -> frozenset[str]:
    return frozenset(str(name) for name in names if type(name) is Keyword and not name.is_read)


def pass_back(given: Iterable[str], unread: Container[str]) -> None:
    """Marks as read those of a parent's keywords that its component has read."""
    note_read(name for name in given if str(name) not in unread)


def warn_of_unread(
    given: Collection[str], unread: Container[str], by: str, known: Callable[[], Iterable[str]]
) -> None:
    """`known` gives the names to suggest. A parent warns of the keywords that it handed on."""
    pass_back(given, unread)
    for name in given:
        if type(name) is not Keyword and name in unread and name not in CUSTOMARY_ARGUMENTS:
            others = sorted(set(known()) - {name})
            hint = suggestion(name, others)
            if 0 < len(others) <= _MOST_LISTED:
                hint += f" It takes {listing(others)}."
            warn(f"{name} has no effect: {by} never reads it.{hint}")


class Uses(NamedTuple):
    """What a function's own code does with its parameters."""

    named: frozenset[str]
    #: The named parameters that it never mentions.
    idle: frozenset[str]
    mentions_rest: bool  # its `**kwargs`
    #: Whether it loops over `**kwargs`, and so may read values without comparing their names.
    iterates: bool

    def reads(self, name: str) -> bool | None:
        """`None` if that depends on what becomes of `**kwargs`."""
        if name in self.named:
            return name not in self.idle
        return None if self.mentions_rest else False


def never_read(function: Any, names: Iterable[str]) -> list[str]:
    return [name for name in names if uses_of(function).reads(name) is False]


def optional_parameters(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is not p.empty and p.name not in OFFERED]


def with_static(
    function: Any, static: Mapping[str, Any], dynamic: Mapping[str, Any]
) -> dict[str, Any]:
    """All arguments of a torch function.

    Static ones that go into its `**kwargs` become `Keyword`s, so that a network to which it hands
    them on does not warn of them.
    """
    if not static or torch.compiler.is_compiling() or modes.probing.get():
        return {**static, **dynamic}
    uses, overridden = uses_of(function), plain(dynamic)
    kept = {name: value for name, value in static.items() if name not in overridden}
    return {Keyword(k) if uses.reads(k) is None else k: v for k, v in kept.items()} | dict(dynamic)


def call_watched(
    module: Any, function: Any, inputs: Any, kwargs: Mapping[str, Any], by: str
) -> Any:
    """Call a torch module whose code is `function`, and warn of keywords that it left unread."""
    if not kwargs or torch.compiler.is_compiling() or modes.probing.get():
        return module(*inputs, **kwargs)
    uses, passed = uses_of(function), {}
    for name, value in plain(kwargs).items():
        is_open = uses.reads(name) is None and not uses.iterates and name not in CUSTOMARY_ARGUMENTS
        # Some versions of `torch.compile` cannot take a `Keyword`.
        passed[Keyword(name) if is_open and not has_compiled_part(module) else name] = value
    result = module(*inputs, **passed)
    unread = unread_among(passed).union(never_read(function, plain(kwargs)))
    warn_of_unread(kwargs, unread, by, lambda: optional_parameters(function))
    return result


def uses_of(function: Any) -> Uses:
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType):  # a partial or a callable object may do anything
        return Uses(frozenset(), frozenset(), True, True)
    return _uses_in(code)


@functools.lru_cache(maxsize=256)
def _uses_in(code: CodeType) -> Uses:
    count = code.co_argcount + code.co_kwonlyargcount
    has_rest = bool(code.co_flags & inspect.CO_VARKEYWORDS)
    rest = code.co_varnames[count + bool(code.co_flags & inspect.CO_VARARGS)] if has_rest else ""
    loaded, looped_over = set(code.co_cellvars), set()
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF":
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            loaded.update(names)
            if following.opname == "GET_ITER" or following.argval in ("items", "keys", "values"):
                looped_over.add(names[-1])
    if reads_locals(code):
        loaded.update(code.co_varnames)
    named = frozenset(code.co_varnames[:count])
    return Uses(named, named - loaded, rest in loaded, rest in looped_over)


def reads_locals(code: CodeType) -> bool:
    return not {"locals", "vars", "eval", "currentframe"}.isdisjoint(code.co_names)
