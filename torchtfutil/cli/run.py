"""`torchtfutil run`: an old script, unedited."""

import functools
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

import torchtfutil
from torchtfutil import compat
from torchtfutil.base.errors import Error, counted, is_from_check
from torchtfutil.cli import options

#: Whatever follows the script's name is the script's, `--help` included.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_WITH_VALUE = (["--source-path"], ["--device"])


def run(
    script: Annotated[Path, typer.Argument(help="A Python file.", metavar="SCRIPT")],
    args: Annotated[
        list[str] | None, typer.Argument(help="Passed to the script.", metavar="[ARGS]...")
    ] = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
    device: options.Device = None,
    check: Annotated[
        bool, typer.Option("--check", help="Run nothing; list the names that torchtfutil lacks.")
    ] = False,
) -> None:
    """Run an old script, with tfutil, dnnlib and tensorflow replaced."""
    script = script.expanduser()
    if not script.is_file():
        raise Error(f"There is no script {script}. Give the path of a Python file.")
    home = script.resolve().parent
    if check:
        return _check(
            script, [home, *([source_path.expanduser().resolve()] if source_path else [])]
        )
    compat.install(trust=trust, source_path=source_path or home)
    from torchtfutil.compat.scripts.graph import program_devices, rank_start  # slow to import

    if device is not None:
        program_devices.choose(device)
    rank_start.join()
    sys.argv = [str(script), *(args or [])]
    sys.path.insert(0, str(home))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Error as error:
        frames = _own_frames(error, home)
        if len(frames) > 1:
            lines = ["Traceback (most recent call last):\n", *traceback.format_list(frames)]
            print("".join(lines), end="", file=sys.stderr)
        places = [f"{_shown(Path(x.filename).resolve(), home)}, line {x.lineno}: " for x in frames]
        raise Error(f"{''.join(places[-1:])}{error}") from error
    except BrokenPipeError:
        raise
    except Exception as error:
        _print_traceback(error, script)
        sys.exit(1)


def count_own_arguments(args: list[str]) -> int:
    """How much of a command line is ours, and not a script's."""
    positional = [
        index
        for index, each in enumerate(args)
        if not each.startswith("-") and args[index - 1 : index] not in _WITH_VALUE
    ]
    is_run = len(positional) > 1 and args[positional[0]] == "run"
    return positional[1] if is_run else len(args)


def _check(script: Path, folders: list[Path]) -> None:
    from torchtfutil.compat.scripts import name_check

    others = [Path(each).resolve() for each in sys.path]  # such as PYTHONPATH
    folders = [*folders, *(each for each in others if not _is_installed(each))]
    found = name_check.lacking_names(script.resolve(), folders)
    for path, line, name, note in found:
        print(f"{_shown(path, folders[0])}, line {line}: {name}{f' ({note})' if note else ''}")
    if needed := {each.name for each in found if each.note != name_check.UNUSED}:
        raise Error(f"{script} uses {counted(len(needed), 'name')} that torchtfutil lacks.")
    print(f"torchtfutil has every TensorFlow and dnnlib name that {script} uses.")


@functools.cache
def _is_installed(folder: Path) -> bool:
    """Whether it holds Python's own modules or installed packages, or lies in such a folder."""
    if folder == Path(os.__file__).resolve().parent or any(folder.glob("*.dist-info")):
        return True
    return folder != folder.parent and _is_installed(folder.parent)


def _shown(path: Path, home: Path) -> Path:
    return path.relative_to(home) if path.is_relative_to(home) else path


def _is_ours(frame: traceback.FrameSummary) -> bool:
    folders = (Path(each.__file__ or "").parent for each in (torchtfutil, compat))
    return any(map(Path(frame.filename).is_relative_to, folders))


def _own_frames(error: BaseException, home: Path) -> list[traceback.FrameSummary]:
    """The lines of the program, without those of the libraries that it called."""

    def is_own(frame: traceback.FrameSummary) -> bool:
        path = Path(frame.filename).resolve()
        is_beside = path.is_relative_to(home) and "site-packages" not in path.parts
        return path.is_file() and (is_beside or not _is_installed(path.parent))

    frames = traceback.extract_tb(error.__traceback__)
    return [each for each in frames if is_own(each) and not _is_ours(each)]


def _print_traceback(error: Exception, script: Path) -> None:
    """As Python would. Our lines are left out, unless the fault may be in them."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != str(script):
        frames = frames.tb_next
    report = traceback.TracebackException(type(error), error, frames)
    if is_from_check(error):
        report.stack[:] = [each for each in report.stack if not _is_ours(each)]
    report.print()
