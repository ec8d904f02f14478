"""The `pickle` module after `compat.install`. Its readers are restricted as `load` is."""

import functools
import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import IO, Any

from torchtfutil.base.errors import Error, InternalError
from torchtfutil.compat.formats import archives
from torchtfutil.compat.formats.file_kinds import Kind, identify, peek
from torchtfutil.compat.formats.pickles import allowed_names
from torchtfutil.compat.formats.pickles.records import Name
from torchtfutil.compat.formats.pickles.unpickler import CutOff, find_name, read_pickle
from torchtfutil.compat.ir.supervisor import TRUST_HINT
from torchtfutil.compat.scripts import pickle_callers
from torchtfutil.compat.scripts.library import live_modules, program_snapshots
from torchtfutil.compat.scripts.library.script_network import Unpickling, for_script
from torchtfutil.compat.scripts.program_objects import ProgramObjects
from torchtfutil.network.network import Network
from torchtfutil.storage import stored_file
from torchtfutil.storage.loader import Loader
from torchtfutil.storage.stored_file import StoredFile

_HINT = (
    "If you trust the file, call torchtfutil.compat.install(trust=True) first, or use `torchtfutil "
    "run --trust`."
)
# This module unpickles only for `torch.load(weights_only=False)`, by which the caller gives trust.
_TORCH_LOAD = "torch.serialization"


class RefusedPickle(Error, pickle.UnpicklingError):
    """Code that expects a bad pickle catches this one too."""


class EndOfPickles(Error, EOFError):
    """A loop over the pickles of one file ends on an `EOFError`."""


class _Guarded(pickle.Unpickler):
    __slots__ = ()  # so that it can become the base of a class that exists already

    def __init__(self, file: IO[bytes], *, encoding: str = "ASCII", **options: Any) -> None:
        super().__init__(file, encoding=encoding, **options)
        encoding = "latin-1" if encoding.lower() == "ascii" else encoding
        vars(self)["_guarded_input"] = file, encoding, bool(options.get("buffers"))

    def load(self) -> Any:
        own, is_torch_load = vars(self), type(self).__module__ == _TORCH_LOAD
        if is_torch_load or pickle_callers.is_self_contained() or "_guarded_input" not in own:
            return super().load()  # the audit hook still judges each class
        file, encoding, has_buffers = own["_guarded_input"]
        if Unpickling.trust and not _is_wrapped(file):
            return super().load()
        if has_buffers:
            raise RefusedPickle(f"A pickle with out-of-band buffers cannot be restricted. {_HINT}")
        own["_is_restricted"] = not Unpickling.trust
        own["_objects"] = objects = ProgramObjects()
        try:
            stored = _read(file, self, encoding)
            loader = Loader(stored, None, Unpickling.trust, Unpickling.source_path)
            with live_modules.in_use():
                if objects.are_present:
                    build = lambda each: for_script(loader.build(each))  # noqa: E731
                    return objects.made(stored.content, build, stored.title)
                return for_script(loader.build(stored.content))
        except InternalError:
            raise
        except Error as error:
            kind = EndOfPickles if isinstance(error, CutOff) else RefusedPickle
            reworded = kind(str(error).replace(TRUST_HINT, _HINT))
            raise reworded.with_traceback(error.__traceback__) from error.__cause__
        finally:
            own["_is_restricted"] = False

    def find_class(self, module: str, name: str) -> Any:
        if not vars(self).get("_is_restricted"):
            return super().find_class(module, name)
        return _restricted_name(self, module, name)


def _restricted_name(unpickler: pickle.Unpickler, module: str, name: str) -> Name | None:
    own = vars(unpickler)
    title = archives.title_of(own["_guarded_input"][0])
    return own["_objects"].name_for(module, name) or find_name(module, name, title, trust=False)


class Unpickler(_Guarded):
    __module__ = pickle.Unpickler.__module__


class _Builtin:
    """Stands for a built-in function: a class that holds it does not make it a method."""

    def __init__(self, plain: Callable[..., Any], function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, plain)
        self._function = function

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._function(*args, **options)

    def __reduce__(self) -> str:
        return vars(self)["__name__"]


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    pickle.load: lambda file, **options: Unpickler(file, **options).load(),
    pickle.loads: lambda data, **options: Unpickler(io.BytesIO(data), **options).load(),
    pickle.dump: program_snapshots.dump,
    pickle.dumps: program_snapshots.dumps,
}
_REPLACEMENTS = [
    *((k, _Builtin(k, v)) for k, v in _FUNCTIONS.items()),
    (pickle.Unpickler, Unpickler),
]


def restrict() -> None:
    """For the rest of the process, also in modules and subclasses that are older than this call."""
    ours = {id(plain): replacement for plain, replacement in _REPLACEMENTS}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            members = object.__getattribute__(module, "__dict__")  # which wakes no lazy module
            members.update({k: ours[id(v)] for k, v in members.copy().items() if id(v) in ours})
    plain: Any = _Guarded.__base__
    for kind in plain.__subclasses__():
        if kind.__dictoffset__:  # its instances have room for our attributes
            with suppress(TypeError):  # a class written in C, which is left to the audit hook
                kind.__bases__ = tuple(_Guarded if x is plain else x for x in kind.__bases__)
    _watch_other_unpicklers()


@functools.cache
def _watch_other_unpicklers() -> None:
    """Python reports each class that any unpickler looks up, even one that we cannot replace."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event != "pickle.find_class" or Unpickling.trust or pickle_callers.is_self_contained():
            return
        if (caller := pickle_callers.caller()) != _TORCH_LOAD:
            raise RefusedPickle(
                f"A pickle refers to {'.'.join(args)!r:.120}, and {caller} reads it with an "
                "unpickler that cannot be restricted, so it was not opened. pickle.load opens "
                f"networks and plain data. {_HINT}"
            )

    sys.addaudithook(audit)


def _read(file: IO[bytes], unpickler: pickle.Unpickler, encoding: str) -> StoredFile:
    title = archives.title_of(file)

    def find(module: str, name: str) -> Name | None:
        """Lets a subclass's `find_class` rename, but hands the pickle only our stand-ins."""
        found = unpickler.find_class(module, name)
        if isinstance(found, Name):
            return found
        if isinstance(found, type) and issubclass(found, Network):
            return allowed_names.NETWORK
        real = getattr(found, "__module__", module), getattr(found, "__name__", name)
        return _restricted_name(unpickler, *real)

    if isinstance(file, io.TextIOBase) or _is_wrapped(file):
        opened = stored_file.read_file(file, Unpickling.trust)
        if not opened.is_pickle:
            opened.content = stored_file.in_legacy_form(opened.content)
        return opened
    kind = _kind_of(file)
    try:
        return StoredFile(title, True, read_pickle(file, title, False, find, encoding))
    except Error as error:
        if kind in (Kind.EMPTY, Kind.PICKLE) or TRUST_HINT in str(error):
            raise
    file.seek(0)
    return stored_file.read_file(file, trust=False)  # which says what it is, such as a web page


def _is_wrapped(file: Any) -> bool:
    """Whether it is a converted or compressed file."""
    return _kind_of(file) in (Kind.SAFETENSORS, *archives.ARCHIVES, *archives.COMPRESSIONS)


def _kind_of(file: Any) -> Kind:
    """A file whose first bytes we cannot look at counts as `EMPTY`."""
    is_at_start = hasattr(file, "seekable") and file.seekable() and file.tell() == 0
    return identify(peek(file) if is_at_start and not isinstance(file, io.TextIOBase) else b"").kind
