"""`hasattr`, `getattr`, `dir` and `vars`, which answer as the real libraries would have."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from torchtfutil.compat.guard import attributes, error_handlers, known_names, ownership
from torchtfutil.compat.guard.missing_names import Missing
from torchtfutil.compat.guard.presence import Guesses, Presence
from torchtfutil.compat.guard.stand_ins import Inert, OpaqueClass, StandIn
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import Exposed, names

# What our classes stand for, by their names.
_ORIGINALS = {
    **{
        name: f"tensorflow.{name}"
        for name in names("DType Dimension Operation Tensor TensorArray TensorShape Variable")
    },
    "ScopeHandle": "tensorflow.VariableScope",
    "DefaultGraph": "tensorflow.Graph",
    "Component": "tflib.Network",
}


class Probes:
    """One module's look-ups. Trusted source needs them too, as it holds the same stand-ins."""

    def __init__(self, trusted: bool, guesses: Guesses) -> None:
        self._trusted, self._guesses = trusted, guesses
        self.builtins: dict[str, Callable[..., Any]] = {
            "hasattr": self._hasattr,
            "getattr": self._getattr,
            "dir": self._dir,
            "vars": self._vars,
        }

    def read(self, owner: Any, name: str) -> Any:
        """`owner.name`."""
        if isinstance(owner, StandIn):
            if name == "__dict__" and owner.path:
                return owner.namespace() or _Unlisted(owner, self)
            self.raise_if_absent(owner.presence(name), f"{owner.path}.{name}", AttributeError)
            return owner.member(name)
        if original := _original(owner):
            presence, dotted = _presence(owner, name), f"{original}.{name}"
            self.raise_if_absent(presence, dotted, AttributeError)
            if presence is Presence.PRESENT and not self._supports(owner, name):
                if name not in known_names.members(f"{original}()"):  # its value might be None
                    supervisor.unsupported(known_names.short(dotted))
                return Missing(known_names.short(dotted))
        return getattr(owner, name) if self._trusted else attributes.read(owner, name)

    def raise_if_absent(self, presence: Presence, dotted: str, error: type[Exception]) -> None:
        """Raises only where the source would catch it. Elsewhere the name is refused on use."""
        if presence is Presence.GUESSED_ABSENT and error_handlers.tests_for(error):
            self._guesses.add(dotted)
        elif not (presence is Presence.ABSENT and error_handlers.would_catch(error)):
            return
        raise error(f"there is no {dotted[:200]}")

    def _supports(self, owner: Any, name: str) -> bool:
        if self._trusted or not isinstance(owner, Exposed):
            return attributes.exists(owner, name)
        return name in type(owner).EXPOSED or name.startswith("__")  # the guard forbids those

    def _test(self, owner: Any, name: str) -> Presence:
        """The answer to a test for the name. A guess is recorded, and counts as absent."""
        if (presence := _presence(owner, name)) is not Presence.GUESSED_ABSENT:
            return presence
        self._guesses.add(f"{owner.path}.{name}")
        return Presence.ABSENT

    def _hasattr(self, owner: Any, name: Any, /) -> bool:
        presence = self._test(owner, name := str.__str__(name))
        if presence is not Presence.UNKNOWN:
            return presence is Presence.PRESENT
        if not isinstance(owner, StandIn):
            return hasattr(owner, name) if self._trusted else attributes.exists(owner, name)
        if isinstance(found := owner.member(name), Inert):
            found.use()  # either answer might be wrong
        return True

    def _getattr(self, owner: Any, name: Any, /, *default: Any) -> Any:
        name = str.__str__(name)
        if not default:
            return self.read(owner, name)
        if isinstance(owner, StandIn) or _original(owner):
            is_absent = self._test(owner, name) is Presence.ABSENT
            return default[0] if is_absent else self.read(owner, name)
        if self._trusted:
            return getattr(owner, name, *default)
        return self.read(owner, name) if attributes.exists(owner, name) else default[0]

    def _dir(self, *owners: Any) -> Any:
        if not owners:
            return sorted(local_names())
        (owner,) = owners
        if not isinstance(owner, StandIn):
            return sorted(known_names.members(_original(owner))) or dir(owner)
        listed = owner.namespace() or known_names.members(owner.path)
        return sorted(listed) or _Unlisted(owner, self)

    def _vars(self, *owners: Any) -> Any:
        if owners:
            return self.read(*owners, "__dict__")  # type: ignore[call-arg]
        frame = supervisor.source_frame()
        return frame.f_locals if frame and self._trusted else local_names()


class _Unlisted(Inert):
    """`dir` or `vars` of a module whose names we cannot list. It answers for one name at a time."""

    def __init__(self, module: StandIn, probes: Probes) -> None:
        def refuse(name: str) -> NoReturn:
            if isinstance(module, Inert):
                module.use()
            supervisor.unsupported(name)

        super().__init__(f"all the names of {module.path or 'an object'}", refuse, may_wait=False)
        self._module, self._builtins = module, probes.builtins

    def __contains__(self, name: Any) -> bool:  # type: ignore[override]
        return self._builtins["hasattr"](self._module, name)

    def __getitem__(self, name: Any) -> Any:
        return self._builtins["getattr"](self._module, name)

    def member(self, name: str) -> Any:
        if name == "get":
            return lambda key, default=None: self._builtins["getattr"](self._module, key, default)
        return (lambda: self) if name == "keys" else super().member(name)


def local_names() -> dict[str, Any]:
    frame = supervisor.source_frame()
    return attributes.Namespace(frame.f_locals).copy() if frame else {}


def _original(owner: Any) -> str:
    """The listed class that an object or a class stands for, if any."""
    kind = owner.real if type(owner) is OpaqueClass else type(owner)
    return _original_of(owner if kind is type else kind)


@functools.lru_cache(maxsize=256)
def _original_of(kind: type) -> str:
    if issubclass(kind, Exposed):
        ours = (each for each in kind.__mro__ if each.__name__ in _ORIGINALS)
        return next((_ORIGINALS[x.__name__] for x in ours if not ownership.is_source_class(x)), "")
    name = f"numpy.{kind.__name__}" if issubclass(kind, np.ndarray | np.generic) else ""
    return name if known_names.members(name) else ""


def _presence(owner: Any, name: str) -> Presence:
    if not (original := _original(owner)):
        return owner.presence(name) if isinstance(owner, StandIn) else Presence.UNKNOWN
    return Presence.of(name in known_names.members(original) or _was_added(owner, name))


def _was_added(owner: Any, name: str) -> bool:
    """Trusted source may give a tensor attributes of its own."""
    if not isinstance(owner, Exposed) or name not in getattr(owner, "__dict__", ()):
        return False
    makers = filter(inspect.isfunction, (vars(x).get("__init__") for x in type(owner).__mro__))
    return not (hasattr(type(owner), name) or any(name in x.__code__.co_names for x in makers))
