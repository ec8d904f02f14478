"""The table of all that `tensorflow` and `dnnlib` offer to stored source."""

from collections.abc import Callable
from typing import Any, TypeVar

Member = TypeVar("Member")

#: Full dotted name to function, class or value.
MEMBERS: dict[str, Any] = {}


def provide(package: str, *names: str) -> Callable[[Member], Member]:
    def register(member: Member) -> Member:
        for name in names:
            if f"{package}.{name}" in MEMBERS:
                raise ValueError(f"{package}.{name} is defined twice")
            MEMBERS[f"{package}.{name}"] = member
        return member

    return register


def tf(*names: str) -> Callable[[Member], Member]:
    return provide("tensorflow", *names)


def tf_math(*names: str) -> Callable[[Member], Member]:
    """For names that are in both `tf` and `tf.math`."""
    return tf(*names, *(f"math.{name}" for name in names))


def either(new: Any, old: Any) -> Any:
    """For a parameter that TensorFlow renamed, such as `keep_dims` to `keepdims`."""
    if new is not None and old is not None:
        raise ValueError("an argument was given under both its old and its new name")
    return old if new is None else new
