"""Noticing that a file of training data has changed since it was opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchtfutil.base.errors import Error


class WatchedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._first = self._stamp()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raises after the block if the file has changed, whether or not the block failed."""
        try:
            yield
        except OSError as error:
            raise Error(f"Cannot read {self.path}: {error.strerror or error}.") from error
        finally:
            if (now := self._stamp()) != self._first:
                raise Error(
                    f"{self.path} {'has changed' if now else 'is gone'} since training began. Put "
                    "it back, or finish writing it."
                )

    def _stamp(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns
