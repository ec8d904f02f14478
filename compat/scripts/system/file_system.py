"""`tf.gfile` and `tf.io.gfile`, for local files. They raise `tf.errors`, as programs expect."""

import errno
import glob
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import IO, Any, TypeVar

from torchtfutil.compat.formats.tfrecords import DamagedRecord
from torchtfutil.compat.scripts.graph import tf_errors
from torchtfutil.compat.scripts.program_names import program

Function = TypeVar("Function", bound=Callable[..., Any])

_ERRORS = {
    errno.ENOENT: tf_errors.NotFoundError,
    errno.EEXIST: tf_errors.AlreadyExistsError,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), tf_errors.PermissionDeniedError),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EMFILE), tf_errors.ResourceExhaustedError),
    **dict.fromkeys(
        (errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY), tf_errors.FailedPreconditionError
    ),
}
# The first version of these functions had other names for the same parameters.
_OLD_KEYWORDS = {
    **dict.fromkeys(("filename", "dirname", "pattern"), "path"),
    **dict.fromkeys(("oldpath", "oldname"), "src"),
    **dict.fromkeys(("newpath", "newname"), "dst"),
    "in_order": "topdown",
}


@contextmanager
def as_tf_errors() -> Iterator[None]:
    """Raises what goes wrong with a file as one of `tf.errors`."""
    try:
        yield
    except DamagedRecord as error:
        raise tf_errors.DataLossError.of(str(error)) from None
    except OSError as error:
        kind = _ERRORS.get(error.errno or 0, tf_errors.UnknownError)
        message = f"{error.filename}; {error.strerror}" if error.filename else str(error)
        raise kind.of(message) from None


def local_path(path: Any) -> str:
    text = os.fsdecode(path).removeprefix("file://")
    if re.match(r"\w+://", text):
        raise tf_errors.UnimplementedError.of(f"{text} is not a local file. Copy it to a disk.")
    return text


def _declared(old: str, new: str, private: str) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        @program(f"gfile.{old}", f"io.gfile.{new}", f"python.lib.io.file_io.{private}")
        @as_tf_errors()
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **{_OLD_KEYWORDS.get(k, k): v for k, v in kwargs.items()})

        return function

    return declare


@_declared("Exists", "exists", "file_exists")
def exists(path: Any) -> bool:
    return os.path.exists(local_path(path))


@_declared("IsDirectory", "isdir", "is_directory")
def is_folder(path: Any) -> bool:
    return os.path.isdir(local_path(path))


@_declared("Glob", "glob", "get_matching_files")
def matching_files(path: Any) -> list[str]:
    """For one pattern or several. Unlike Python's, `*` also matches a leading dot."""
    patterns = [path] if isinstance(path, str | bytes | os.PathLike) else path
    found = (glob.glob(local_path(each), include_hidden=True) for each in patterns)
    return [name for names in found for name in sorted(names)]


@_declared("ListDirectory", "listdir", "list_directory")
def list_folder(path: Any) -> list[str]:
    if not is_folder(path):
        raise tf_errors.NotFoundError.of(f"Could not find directory {local_path(path)}")
    return os.listdir(local_path(path))


@_declared("Walk", "walk", "walk")
def walk(top: Any, topdown: bool = True, onerror: Any = None) -> Iterator[Any]:
    return os.walk(local_path(top), topdown, onerror, followlinks=True)


@_declared("Stat", "stat", "stat")
def stat(path: Any) -> SimpleNamespace:
    found = os.stat(local_path(path))
    return SimpleNamespace(
        length=found.st_size, mtime_nsec=found.st_mtime_ns, is_directory=is_folder(path)
    )


@_declared("MkDir", "mkdir", "create_dir")
def make_folder(path: Any) -> None:
    if not exists(path):
        os.mkdir(local_path(path))


@_declared("MakeDirs", "makedirs", "recursive_create_dir")
def make_folders(path: Any) -> None:
    os.makedirs(local_path(path) or ".", exist_ok=True)


@_declared("Remove", "remove", "delete_file")
def remove(path: Any) -> None:
    os.remove(local_path(path))


@_declared("DeleteRecursively", "rmtree", "delete_recursively")
def remove_tree(path: Any) -> None:
    is_tree = is_folder(path) and not os.path.islink(local_path(path))
    (shutil.rmtree if is_tree else os.remove)(local_path(path))


@_declared("Copy", "copy", "copy")
def copy(src: Any, dst: Any, overwrite: bool = False) -> None:
    shutil.copyfile(local_path(src), _target(dst, overwrite))


@_declared("Rename", "rename", "rename")
def rename(src: Any, dst: Any, overwrite: bool = False) -> None:
    os.replace(local_path(src), _target(dst, overwrite))


def _target(path: Any, overwrite: bool) -> str:
    if exists(path) and not overwrite:
        raise tf_errors.AlreadyExistsError.of(f"{local_path(path)} already exists")
    return local_path(path)


@program("gfile.GFile", "gfile.FastGFile", "gfile.Open", "io.gfile.GFile")
@program("python.lib.io.file_io.FileIO")
class GFile:
    """It opens at its first use, takes text and bytes in any mode, and counts in bytes."""

    def __init__(self, name: Any, mode: str = "r") -> None:
        if mode.replace("b", "") not in ("r", "w", "a", "r+", "w+", "a+"):
            raise tf_errors.InvalidArgumentError.of(f"{mode!r} is no mode of a file.")
        self.name, self.mode = name, mode
        self._stream: IO[bytes] | None = None

    def _opened(self, to_write: bool | None = None) -> IO[bytes]:
        if "+" not in self.mode and to_write == ("r" in self.mode):
            use = "writing" if to_write else "reading"
            raise tf_errors.PermissionDeniedError.of(f"{self.name} is not open for {use}.")
        if self._stream is None:
            with as_tf_errors():
                self._stream = open(local_path(self.name), self.mode.replace("b", "") + "b")  # noqa: SIM115
        return self._stream

    def _decoded(self, data: bytes) -> Any:
        return data if "b" in self.mode else data.decode()

    def read(self, n: int = -1) -> Any:
        return self._decoded(self._opened(False).read(n))

    def readline(self) -> Any:
        """Like TensorFlow's, it drops every carriage return."""
        return self._decoded(self._opened(False).readline().replace(b"\r", b""))

    def readlines(self) -> list[Any]:
        return list(self)

    def write(self, file_content: Any) -> int:
        data = file_content.encode() if isinstance(file_content, str) else file_content
        with as_tf_errors():
            return self._opened(True).write(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._opened().seek(offset, whence)

    def tell(self) -> int:
        return self._opened().tell()

    def seekable(self) -> bool:
        return True

    def size(self) -> int:
        self.flush()
        with as_tf_errors():
            return stat(self.name).length

    def flush(self) -> None:
        if self._stream:
            with as_tf_errors():
                self._stream.flush()

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            with as_tf_errors():
                stream.close()

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        raise StopIteration

    def __enter__(self) -> "GFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    __iter__, next = __enter__, __next__
