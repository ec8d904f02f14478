"""Declaring what is supported, with its parameters: functions for source, and ops for graphs."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

Member = TypeVar("Member")

#: As an attribute's default: it has none.
REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Converter:
    """`function` takes a node's inputs in order, and by keyword the attributes in `defaults`."""

    function: Callable[..., Any]
    defaults: dict[str, Any]
    #: Attributes that follow from the inputs, or matter only in cases that are refused.
    ignored: list[str]


#: Full dotted name to function, class or value. This is all that stored source can reach.
MEMBERS: dict[str, Any] = {}
#: By the op of a node in a graph file.
CONVERTERS: dict[str, Converter] = {}


def _register(table: dict[str, Any], names: Iterable[str], value: Any) -> None:
    for name in names:
        if name in table:
            raise ValueError(f"{name} is defined twice")
        table[name] = value


def provide(
    packages: str, *names: str, table: dict[str, Any] = MEMBERS
) -> Callable[[Member], Member]:
    """Offers a member in each of the packages. Without `names`, it has the function's own name."""

    def register(member: Any) -> Any:
        for name in names or [member.__name__]:
            _register(table, (f"{package}.{name}" for package in packages.split()), member)
        return member

    return register


tf = partial(provide, "tensorflow")
tf_math = partial(provide, "tensorflow tensorflow.math")
contrib_layers = partial(provide, "tensorflow.contrib.layers tensorflow.contrib.slim")


def member(name: str) -> Any:
    """What stored source would get as `tf.NAME`."""
    return MEMBERS[f"tensorflow.{name}"]


def same(names: str, function: str | Callable[..., Any], ignores: str = "", **attrs: Any) -> None:
    """For a graph's op that is a function as it stands, or `tf.FUNCTION`. `attrs` give defaults."""
    function = member(function) if isinstance(function, str) else function
    if "name" in inspect.signature(function).parameters:
        function = partial(function, name=None)  # or a surplus input would pass for it
    _register(CONVERTERS, names.split(), Converter(function, attrs, ignores.split()))


def graph_op(names: str, ignores: str = "") -> Callable[[Any], Any]:
    """Like `same`, where the function's keyword-only parameters are the attributes.

    A function of `tf` has a `name`. Its attributes are the other parameters that have defaults.
    """

    def register(function: Any) -> Any:
        given = dict(inspect.signature(function).parameters)
        if given.pop("name", None):
            attrs = {k: p.default for k, p in given.items() if p.default is not p.empty}
        else:
            attrs = {k: p.default for k, p in given.items() if p.kind == p.KEYWORD_ONLY}
        same(names, function, ignores, **attrs)
        return function

    return register


def ending_in(shared: Callable[..., Any]) -> Callable[[Any], Any]:
    """Replaces a function's last parameter by the parameters of `shared`.

    The function then gets the result of `shared` there. It may declare some of those parameters
    itself, to give them an earlier place.
    """
    common = inspect.signature(shared).parameters

    def decorate(function: Any) -> Any:
        own = dict(inspect.signature(function).parameters)
        last, _ = own.popitem()
        signature = inspect.Signature(list({**own, **common}.values()))

        def apply(*args: Any, **kwargs: Any) -> Any:
            try:
                call = signature.bind(*args, **kwargs)
            except TypeError as error:  # raised again here, so that the caller gets the blame
                raise TypeError(f"{function.__name__}() {error}") from None
            call.apply_defaults()
            options = shared(**{name: call.arguments[name] for name in common})
            return function(**{name: call.arguments[name] for name in own}, **{last: options})

        apply.__name__, apply.__signature__ = function.__name__, signature  # type: ignore[attr-defined]
        apply.__module__ = function.__module__
        return apply

    return decorate


def either(new: Any, old: Any) -> Any:
    """For a parameter that TensorFlow renamed, such as `keep_dims` to `keepdims`."""
    if new is not None and old is not None:
        raise ValueError("an argument was given under both its old and its new name")
    return old if new is None else new


def named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function with this `__name__`, which source can read. A partial has none."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        return relay(function, *args, **kwargs)

    apply.__name__, apply.__signature__ = name, inspect.signature(function)  # type: ignore[attr-defined]
    return apply


def relay(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a call whose function or arguments the source chose. A misfit is then its fault."""
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # the function has started
            raise
        raise TypeError(*error.args) from None  # only a `raise` of ours blames the source
