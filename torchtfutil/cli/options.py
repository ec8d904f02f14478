"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

File = Annotated[str, typer.Argument(help="A legacy pickle or a converted file.", metavar="FILE")]
FileOrCheckpoint = Annotated[
    str,
    typer.Argument(
        help="A pickle, a converted file, a graph, or a checkpoint by prefix, file or folder.",
        metavar="FILE",
    ),
]
OutFolder = Annotated[Path, typer.Option("--out", help="The folder to write to.", metavar="DIR")]
Trust = Annotated[
    bool, typer.Option("--trust", help="Lift the guard: let the file's code do anything.")
]
SourcePath = Annotated[
    Path | None,
    typer.Option(help="A folder of the modules that the stored source imports.", metavar="DIR"),
]
Device = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1. The default is CUDA if there is any.")
]
NetworkChoice = Annotated[
    str | None,
    typer.Option("--network", help="Index, key or name. The default is Gs or the last generator."),
]
