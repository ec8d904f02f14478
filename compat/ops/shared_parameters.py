"""Declaring once the parameters that a family of TensorFlow's functions has in common."""

import inspect
from collections.abc import Callable
from typing import Any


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
        return apply

    return decorate
