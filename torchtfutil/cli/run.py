"""`torchtfutil run`: an old script, unedited."""

import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from torchtfutil import compat
from torchtfutil.base.errors import Error
from torchtfutil.cli import options

#: Whatever follows the script's name is the script's, `--help` included.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def run(
    script: Annotated[Path, typer.Argument(help="A Python file.", metavar="SCRIPT")],
    args: Annotated[
        list[str] | None, typer.Argument(help="Passed to the script.", metavar="[ARGS]...")
    ] = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Run an old script, with tfutil, dnnlib and tensorflow replaced."""
    script = script.expanduser()
    if not script.is_file():
        raise Error(f"There is no script {script}. Give the path of a Python file.")
    home = script.resolve().parent
    compat.install(trust=trust, source_path=source_path or home)
    from torchtfutil.compat.scripts.graph import rank_start  # slow to import for other commands

    rank_start.join()
    sys.argv = [str(script), *(args or [])]
    sys.path.insert(0, str(home))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Error as error:
        raise Error(f"{_place(error, home)}{error}") from error
    except BrokenPipeError:
        raise
    except Exception as error:  # the script's own, so shown as Python would show it
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)


def count_own_arguments(args: list[str]) -> int:
    """How much of a command line is ours, and not a script's."""
    positional = [
        index
        for index, each in enumerate(args)
        if not each.startswith("-") and args[index - 1 : index] != ["--source-path"]
    ]
    is_run = len(positional) > 1 and args[positional[0]] == "run"
    return positional[1] if is_run else len(args)


def _place(error: Error, home: Path) -> str:
    """The last line of the script, or of a module beside it, that led to the error."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        path = Path(os.path.realpath(frame.f_code.co_filename))
        is_library = frame.f_globals.get("__name__", "").startswith("torchtfutil.")
        is_beside = path.is_relative_to(home) and "site-packages" not in path.parts
        if is_beside and path.is_file() and not is_library:
            return f"{path.relative_to(home)}, line {line}: "
    return ""
