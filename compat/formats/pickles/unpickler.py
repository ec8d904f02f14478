"""Reading a pickle as plain data: record its objects, check their size, and only then make them."""

import lzma
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error, own_fault
from torchtfutil.base.pickled_names import _unpickle
from torchtfutil.compat.formats.pickles import allowed_names, plain_objects
from torchtfutil.compat.formats.pickles.extent import Excess, Tables, check_extent
from torchtfutil.compat.formats.pickles.machine import FindName, Machine
from torchtfutil.compat.formats.pickles.records import Call, Name, NotPlain, StoredNetwork
from torchtfutil.compat.ir.supervisor import TRUST_HINT

THEANO_ERA = (
    "is from Progressive GAN's Theano version, whose networks are not TensorFlow source. Load it "
    "with legacy.py of the TensorFlow version, which translates the standard networks, and pickle "
    "it again; `torchtfutil run` can do that."
)
_PYTORCH_ERA = (
    "is a PyTorch-era StyleGAN pickle (StyleGAN2-ADA-PyTorch, StyleGAN3 or a relative), which "
    "needs no porting. Open it with the repository that wrote it."
)

# How Python's unpickler, the constructors that it calls and a compressed stream reject bad input.
_REJECTIONS = (
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, struct.error),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile),
)


class CutOff(Error):
    pass


def read_pickle(
    file: IO[bytes],
    title: str,
    trust: bool,
    find: FindName | None = None,
    encoding: str = "latin-1",
) -> Any:
    """The next pickle's content, with a `StoredNetwork` for each network.

    `find` takes the place of `find_name`. `encoding` is that of Python 2's strings.
    """
    find = find or (lambda module, name: find_name(module, name, title, trust))
    try:
        with _parsing():
            if trust:
                return _TrustingUnpickler(file, find, encoding).load()
            records = Machine(file, find, encoding).load()
            check_extent(records)
        content = _Maker().make(records)
        check_extent(content)  # empty arrays show their size only now
        return content
    except (Error, OSError, MemoryError):
        raise
    except Excess as excess:
        raise Error(f"{title} {excess}") from None
    except NotPlain as error:
        raise Error(f"{title} is not plain data: {error}. {TRUST_HINT}") from None
    except ImportError as error:
        message = f"needs a module that is missing ({error}). Put that on sys.path."
        raise Error(f"{title} {message}") from error
    except (EOFError, pickle.UnpicklingError) as error:
        if isinstance(error, EOFError) or "data was truncated" in str(error):
            message = "is cut off. The download or copy probably stopped early; get it again."
            raise CutOff(f"{title} {message}") from error
        message = f"is not a readable pickle ({str(error)[:200]}). Get a fresh copy."
        raise Error(f"{title} {message}") from error
    except Exception as error:
        if trust:  # then any code that the file names has run
            raise Error(f"Unpickling {title} raised {error!r:.200}.") from error
        raise own_fault(f"reading {title}", error) from error


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except plain_objects.OddObject as error:
        raise NotPlain(str(error)) from None
    except _REJECTIONS as error:
        raise pickle.UnpicklingError(f"{type(error).__name__}: {error}") from error


def find_name(module: str, name: str, title: str, trust: bool) -> Name | None:
    """What stands for a module's member. `None`, only with `trust`, means the real thing."""
    if name == "_reconstruct_persistent_obj":
        raise Error(f"{title} {_PYTORCH_ERA}")
    package = module.partition(".")[0]
    if package in ("theano", "lasagne"):
        raise Error(f"{title} {THEANO_ERA}")
    found = allowed_names.legacy_name(module, name)
    if found or (trust and name not in plain_objects.PATHS):  # one may be of another system
        return found
    if (found := allowed_names.plain_name(module, name)) or trust:
        return found
    dotted = f"{f'{module}.{name}'!r:.120}"
    if package == "torch":
        raise Error(
            f"{title} holds PyTorch objects ({dotted}), which are no legacy network. Open it as "
            f"its makers do. {TRUST_HINT}"
        )
    raise Error(
        f"{title} refers to {dotted}, which is neither a network nor plain data, so it was not "
        f"opened. {TRUST_HINT}"
    )


class _EasyDictWithState(EasyDict):
    """Some copies of that class keep attributes as well as items, and pickle both."""

    __slots__ = ()

    def __setstate__(self, state: Any) -> None:
        self.update(state or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return EasyDict, (), None, None, iter(self.items())


def _ours_with_trust(version: int, name: str, *args: Any) -> Any:
    """As `torchtfutil._unpickle`, but a network stays a record, which `load` builds."""
    if allowed_names.legacy_name("torchtfutil", name) is allowed_names.NETWORK:
        return allowed_names.OURS.make(None, version, name)  # type: ignore[misc]
    return _unpickle(version, name, *args)


class _TrustingUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], find: FindName, encoding: str) -> None:
        super().__init__(file, encoding=encoding)
        self._find = find

    def find_class(self, module: str, name: str) -> Any:
        found = self._find(module, name)
        if not isinstance(found, Name):
            return super().find_class(module, name) if found is None else found
        classes = {
            allowed_names.NETWORK: StoredNetwork,
            allowed_names.EASY_DICT: _EasyDictWithState,
            allowed_names.OURS: _ours_with_trust,
        }
        return classes.get(found, found.make)


class _Maker:
    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}  # holding a record keeps its id unique
        self._tables = Tables()

    def make(self, value: Any) -> Any:
        if isinstance(value, Name):
            if value.value is None:
                raise NotPlain(f"it holds the function or class {value.title}")
            return value.value
        if type(value) is tuple:  # not remembered, since an array's state is one
            return tuple(map(self.make, value))
        if type(value) is not list and not isinstance(value, Call):
            return value
        if id(value) not in self._made:
            made = self._call(value) if isinstance(value, Call) else list(map(self.make, value))
            self._made[id(value)] = value, made
        return self._made[id(value)][1]

    def _call(self, call: Call) -> Any:
        args, state, items = self.make((call.args, call.state, tuple(call.items)))
        call.args, call.state = (), None  # an array's bytes can go once it is made
        with _parsing():
            return self._construct(call, args, state, items)

    def _construct(self, call: Call, args: Any, state: Any, items: Any) -> Any:
        make: Callable[..., Any] = call.name.make  # type: ignore[assignment]
        if call.name.takes_items:
            pairs = zip(items[::2], items[1::2], strict=True)
            return make(state, self._tables.fill({}, [*pairs]), *args)
        if call.name is allowed_names.DEQUE:
            (made := make(*args)).extend(items)
            return made
        if call.name not in allowed_names.TABLES:
            if items:
                raise pickle.UnpicklingError(f"it puts items into {call.name.title}")
            return make(state, *args) if call.name.takes_state else make(*args)
        if not all(isinstance(each, list | tuple | dict) for each in args):
            raise pickle.UnpicklingError(f"it fills a {call.name.title} from a lone value")
        given = [x for each in args for x in (each.items() if isinstance(each, dict) else each)]
        if make in (set, frozenset):
            return make(self._tables.fill(set(), [*given, *items]))
        pairs = zip(items[::2], items[1::2], strict=True)
        attributes = state.items() if state and make is EasyDict else ()
        return self._tables.fill(make(), [*given, *pairs, *attributes])
