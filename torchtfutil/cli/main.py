"""The commands, and how their errors reach the user."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import torch
import typer

import torchtfutil
from torchtfutil.base.errors import InternalError, own_fault, printable
from torchtfutil.cli.apply import apply
from torchtfutil.cli.blend import blend
from torchtfutil.cli.convert import convert
from torchtfutil.cli.demo import demo
from torchtfutil.cli.directions import directions
from torchtfutil.cli.export import export
from torchtfutil.cli.generate import generate
from torchtfutil.cli.inspect import inspect
from torchtfutil.cli.metrics import metrics
from torchtfutil.cli.project import project
from torchtfutil.cli.run import CONTEXT_SETTINGS, count_own_arguments, run
from torchtfutil.cli.train import train
from torchtfutil.cli.verify import verify

_TRACEBACK = "--traceback"

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    inspect,
    convert,
    export,
    generate,
    directions,
    project,
    blend,
    apply,
    verify,
    train,
    metrics,
    demo,
):
    app.command()(_command)
app.command(context_settings=CONTEXT_SETTINGS)(run)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"torchtfutil {torchtfutil.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
    traceback: Annotated[
        bool, typer.Option(_TRACEBACK, help="Show the Python traceback of an error.")
    ] = False,
) -> None:
    """Run, convert, export and train TensorFlow 1 pickles and graphs, without TensorFlow."""


def main(args: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if args is None else args)
    count = count_own_arguments(args)
    own, for_script = args[:count], args[count:]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            # Taken out here, so that it works after the command as well as before.
            app([each for each in own if each != _TRACEBACK] + for_script, prog_name="torchtfutil")
    except BrokenPipeError:  # as in `inspect --source FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if _TRACEBACK in own:
            raise
        sys.exit(f"error: {printable(_message(error))}")


def _message(error: Exception) -> str:
    if isinstance(error, OSError | MemoryError | torch.OutOfMemoryError):  # not our bugs
        return f"{type(error).__name__}: {error}. Add {_TRACEBACK} to see where."
    if not isinstance(error, torchtfutil.Error):
        error = own_fault("running the command", error)
    return f"{error} {_TRACEBACK} shows it." if isinstance(error, InternalError) else str(error)


def _show_warning(message: Any, *args: Any, **kwargs: Any) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)
