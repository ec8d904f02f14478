"""The `pickle` module's readers, restricted as `load` is. For scripts that call them."""

import _pickle
import io
import pickle
from collections.abc import Callable
from typing import IO, Any

from torchtfutil.compat.pickles import allowed
from torchtfutil.compat.pickles.records import Name
from torchtfutil.compat.pickles.unpickler import CutOff, find_name, read_pickle
from torchtfutil.errors import Error
from torchtfutil.network.network import Network
from torchtfutil.storage import identifying, reading
from torchtfutil.storage.reading import StoredFile

_SCALAR_OPCODES = tuple(bytes([code]) for code in b"FGIJKLMNSUVX")


class _Ended(Error, EOFError):
    """A loop over the pickles of one file ends on an `EOFError`."""


def restrict(build: Callable[[StoredFile], Any]) -> None:
    """For the rest of the process. `build` turns a file's records into what is returned."""

    class Unpickler:
        def __init__(self, file: IO[bytes], *, encoding: str = "ASCII", **options: Any) -> None:
            self._file, self._title = file, reading.title_of(file)
            self._encoding = "latin-1" if encoding.lower() == "ascii" else encoding

        def find_class(self, module: str, name: str) -> Any:
            return find_name(module, name, self._title, trust=False)

        def load(self) -> Any:
            if _is_something_else(self._file):
                return build(reading.read_file(self._file, trust=False))
            try:
                content = read_pickle(self._file, self._title, False, self._find, self._encoding)
            except CutOff as error:
                raise _Ended(str(error)) from None
            return build(StoredFile(self._title, True, content))

        def _find(self, module: str, name: str) -> Name | None:
            """A subclass may send old names to `Network`. No real class reaches the pickle."""
            found = self.find_class(module, name)
            if isinstance(found, Name):
                return found
            if isinstance(found, type) and issubclass(found, Network):
                return allowed.NETWORK
            real = getattr(found, "__module__", module), getattr(found, "__name__", name)
            return find_name(*real, self._title, trust=False)

    def load(file: IO[bytes], **options: Any) -> Any:
        return Unpickler(file, **options).load()

    def loads(data: bytes, /, **options: Any) -> Any:
        return load(io.BytesIO(data), **options)

    for module in (pickle, _pickle):
        vars(module).update(Unpickler=Unpickler, load=load, loads=loads)


def _is_something_else(file: Any) -> bool:
    """Such as a converted or compressed file, which then opens, or a web page, which is named."""
    if not (hasattr(file, "seekable") and file.seekable() and file.tell() == 0):
        return False
    head = identifying.peek(file)
    is_tiny = head.startswith((*_SCALAR_OPCODES, b"(", b")", b"]", b"}")) and head.endswith(b".")
    is_pickle = identifying.is_pickle(head) or is_tiny or not head
    return identifying.is_safetensors(head) or not is_pickle
