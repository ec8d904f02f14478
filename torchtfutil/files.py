"""Writing files so that a failure leaves the old content in place."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchtfutil.errors import Error


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` if the block succeeds."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    temporary = target.parent / f".{secrets.token_hex(8)}.tmp"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch(exist_ok=False)
        mode = temporary.stat().st_mode
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)  # some writers recreate the file as private
        if target.is_file():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise Error(
            f"Cannot write {os.fspath(path)}: {error.strerror or error}. Check the path, its "
            "permissions and the free space."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()
