"""Running a pickle's opcodes so that they only record what they would make.

The C unpickler hashes keys and allocates what a file asks, and neither can be bounded. The one
in Python has a table of opcodes, in which those are replaced: dicts, sets and instances become
`Call` records. Time and memory are then in proportion to the file.
"""

import pickle
from collections.abc import Callable
from typing import IO, Any

from torchtfutil.base.limits import limits
from torchtfutil.compat.formats.pickles import allowed_names
from torchtfutil.compat.formats.pickles.extent import too_many_objects
from torchtfutil.compat.formats.pickles.records import Call, Name, NotPlain

_LARGEST_READ = 2**28
_LONGEST_NAME = 1000

FindName = Callable[[str, str], Any]


class _WholeReads:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        parts = []
        while size > 0:
            if not (part := self._file.read(min(size, _LARGEST_READ))):
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def readline(self) -> bytes:
        if not (line := self._file.readline()).endswith(b"\n"):
            raise EOFError
        return line


class _Memo(dict[str, Any]):
    """Keyed by text, whose hashes a file cannot make collide."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(str(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(str(index), value)


class _Opcodes:
    def __init__(self) -> None:
        self._left = limits.unpickled_objects
        self._table = {**pickle._Unpickler.dispatch, **_REPLACED}

    def __getitem__(self, code: int) -> Callable[[Any], None]:
        self._left -= 1
        if self._left < 0:
            raise too_many_objects()
        if code not in self._table:
            raise pickle.UnpicklingError(f"the byte {code:#04x} is no instruction")
        return self._table[code]


class Machine(pickle._Unpickler):
    """`load` reads one pickle and no further. `find` gives the `Name` of a module's member."""

    def __init__(self, file: IO[bytes], find: FindName, encoding: str) -> None:
        super().__init__(_WholeReads(file), encoding=encoding)
        vars(self).update(memo=_Memo(), dispatch=_Opcodes())
        self._find = find

    def find_class(self, module: str, name: str) -> Any:
        if len(module) + len(name) > _LONGEST_NAME:
            raise pickle.UnpicklingError("a class has an absurdly long name")
        return self._find(module, name)


def _call(machine: Any) -> None:
    args, name = machine.stack.pop(), machine.stack.pop()
    if not isinstance(name, Name) or not isinstance(args, tuple):
        raise pickle.UnpicklingError("it calls something that is no function")
    if name is allowed_names.RECONSTRUCTOR:
        name, _, content = args
        args = () if content is None else (content,)
    machine.stack.append(name(*args))


def _call_with_keywords(machine: Any) -> None:
    if machine.stack.pop().items:
        raise NotPlain("it passes keywords to a class")
    _call(machine)


def _from_mark(name: Name) -> Callable[[Any], None]:
    def load(machine: Any) -> None:
        items = machine.pop_mark()  # this changes machine.stack
        machine.stack.append(Call(name, items=items))

    return load


def _bytearray(machine: Any) -> None:
    machine.stack.append(bytearray(machine.read(int.from_bytes(machine.read(8), "little"))))


def _unsupported(machine: Any) -> None:
    raise NotPlain("it refers to something outside the file")


_OUTSIDE = (pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.PERSID, pickle.BINPERSID)
_REPLACED: dict[int, Callable[[Any], None]] = {
    pickle.EMPTY_DICT[0]: lambda machine: machine.stack.append(Call(allowed_names.DICT)),
    pickle.EMPTY_SET[0]: lambda machine: machine.stack.append(Call(allowed_names.SET)),
    pickle.DICT[0]: _from_mark(allowed_names.DICT),
    pickle.FROZENSET[0]: _from_mark(allowed_names.FROZENSET),
    pickle.REDUCE[0]: _call,
    pickle.NEWOBJ[0]: _call,
    pickle.NEWOBJ_EX[0]: _call_with_keywords,
    pickle.BYTEARRAY8[0]: _bytearray,
    **{code[0]: _unsupported for code in (*_OUTSIDE, pickle.READONLY_BUFFER)},
}
