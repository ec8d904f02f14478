"""Writing files so that a failure leaves the old content in place."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from torchtfutil.base.errors import Error


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` if the block succeeds."""
    with atomic_writes([path]) as (temporary,):
        yield temporary


@contextmanager
def atomic_writes(paths: Sequence[str | os.PathLike[str]]) -> Iterator[list[Path]]:
    """For files that belong together: none is replaced until all are on the disk."""
    targets = [Path(os.path.realpath(os.path.expanduser(path))) for path in paths]
    temporaries = list(map(_unused_name_beside, targets))
    try:
        for temporary in temporaries:
            temporary.parent.mkdir(parents=True, exist_ok=True)
            temporary.touch(exist_ok=False)
        modes = [temporary.stat().st_mode for temporary in temporaries]
        yield temporaries
        for temporary, target, mode in zip(temporaries, targets, modes, strict=True):
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.chmod(mode)  # some writers recreate the file as private
            if target.is_file():
                shutil.copymode(target, temporary)
        _replace_all(temporaries, targets)
    except OSError as error:
        raise Error(
            f"Cannot write {', '.join(map(str, paths))}: {error.strerror or error}. Check "
            "the path, its permissions and the free space."
        ) from error
    finally:
        _remove(temporaries)


def _replace_all(temporaries: list[Path], targets: list[Path]) -> None:
    """If one rename fails, those before it are undone."""
    old = {target: _unused_name_beside(target) for target in targets[:-1] if target.is_file()}
    replaced = []
    try:
        for target, link in old.items():
            with suppress(OSError):  # not every file system has hard links
                link.hardlink_to(target)
        for temporary, target in zip(temporaries, targets, strict=True):
            temporary.replace(target)
            replaced.append(target)
    except BaseException:
        for target in replaced if len(replaced) < len(targets) else []:
            with suppress(OSError):
                old[target].replace(target) if target in old else target.unlink()
        raise
    finally:
        _remove(list(old.values()))


def _unused_name_beside(path: Path) -> Path:
    return path.parent / f".{secrets.token_hex(8)}.tmp"


def _remove(paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
