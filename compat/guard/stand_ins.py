"""What stored source holds in place of real modules and classes."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from torchtfutil.compat.guard import known_names
from torchtfutil.compat.guard.presence import Presence
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.trace import tracer
from torchtfutil.compat.trace.tensor import Tensor


class StandIn:
    """The guard sends every attribute look-up on one of these to `member`."""

    #: True if calling `member` can never run stored source.
    is_library = False
    #: Its dotted name, if it is a module or a module's member.
    path = ""

    def member(self, name: str) -> Any:
        raise NotImplementedError

    def public_names(self) -> Iterable[str]:
        return ()

    def presence(self, name: str) -> Presence:
        """Whether the real thing had this member."""
        return Presence.of(known_names.exists(f"{self.path}.{name}"))

    def namespace(self) -> Mapping[str, Any] | None:
        """Its `__dict__`, if we hold all of that."""
        return None


class Members(StandIn):
    """An object with these attributes and no others. Given a `function`, it can be called."""

    def __init__(self, title: str, members: Mapping[str, Any], function: Any = None) -> None:
        self._title, self._members, self._function = title, members, function
        self.path = known_names.spelled_out(title)

    def member(self, name: str) -> Any:
        if name not in self._members:
            supervisor.unsupported(f"the attribute {name} of {self._title}")
        return self._members[name]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._function is None:
            raise TypeError(f"{self._title} cannot be called")
        return self._function(*args, **kwargs)


class Inert(StandIn):
    """Something missing. It can be imported, named and passed around; any use is refused.

    With `may_wait`, a call at import time gives another inert value, since modules make objects
    there that the network never touches.
    """

    def __init__(self, name: str, refuse: Callable[[str], NoReturn], may_wait: bool) -> None:
        self.name, self._refuse, self._may_wait = name, refuse, may_wait
        self.path = known_names.spelled_out(name)

    def member(self, name: str) -> "Inert":
        return Inert(f"{self.name}.{name}"[:200], self._refuse, self._may_wait)

    def use(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse(self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> "Inert":
        if not (self._may_wait and supervisor.current().importing):
            self.use()
        return self

    __getitem__ = __call__
    __hash__ = object.__hash__
    __bool__ = __iter__ = __len__ = __setitem__ = __contains__ = use
    __int__ = __float__ = __index__ = __neg__ = __array__ = __enter__ = __exit__ = use
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __str__ = __instancecheck__ = use

    def __repr__(self) -> str:
        return f"<{self.name}, which is not available>"


class OpaqueClass(StandIn):
    """Serves `isinstance` and `type(x) == ...`, and makes objects only through `make`."""

    def __init__(self, real: type, make: Callable[..., Any] | None = None) -> None:
        self.real, self._make = real, make

    def member(self, name: str) -> Any:
        if name != "__name__":
            supervisor.forbid(f"read {self.real.__name__}.{name}")
        return self.real.__name__

    def __instancecheck__(self, value: Any) -> bool:
        if self.real is np.ndarray and isinstance(value, Tensor) and tracer.has_array_inputs():
            raise TypeError("this tensor may stand for an array argument")
        return isinstance(value, self.real)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._make is None:
            supervisor.forbid(f"call the constructor of {self.real.__name__}")
        return self._make(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<class {self.real.__name__!r}>"


@functools.lru_cache(maxsize=256)
def opaque(real: type) -> OpaqueClass:
    return OpaqueClass(real)
