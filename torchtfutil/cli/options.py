"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def repeatable(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, help=f"{text} Repeat for more.", metavar=metavar)


File = Annotated[str, typer.Argument(help="A legacy pickle or a converted file.", metavar="FILE")]
FileOrCheckpoint = Annotated[
    str,
    typer.Argument(
        help="A pickle, a converted file, a graph, or a checkpoint by prefix, file or folder.",
        metavar="FILE",
    ),
]
OutFolder = Annotated[Path, typer.Option("--out", help="The folder to write to.", metavar="DIR")]
Force = Annotated[
    bool, typer.Option("--force", help="Replace files that this command did not write.")
]
Trust = Annotated[
    bool, typer.Option("--trust", help="Lift the guard: let the file's code do anything.")
]
SourcePath = Annotated[
    Path | None,
    typer.Option(help="A folder of the modules that the stored source imports.", metavar="DIR"),
]
Device = Annotated[
    str | None,
    typer.Option(
        "--device",
        help="Such as cpu or cuda:1. The default is CUDA if there is any.",
        metavar="DEVICE",
    ),
]
NetworkChoice = Annotated[
    str | None, typer.Option(help="One of a file's networks, by index, key or name.", metavar="KEY")
]
Model = Annotated[
    str,
    typer.Argument(
        help="A .meta, .pb or .pbtxt file, a SavedModel, a pickle or a converted file. It may be "
        "compressed, or in a tar or zip: ARCHIVE/NAME picks a member.",
        metavar="MODEL",
    ),
]
Inputs = Annotated[
    list[str] | None,
    repeatable(
        "--input", "TENSOR", "A tensor of a graph, with a shape if you like: x:0=?,256,256,3."
    ),
]
Outputs = Annotated[list[str] | None, repeatable("--output", "TENSOR", "A tensor of a graph.")]
Checkpoint = Annotated[
    str | None, typer.Option(help="A graph's variables, if not beside it.", metavar="PATH")
]
Settings = Annotated[
    list[str] | None,
    repeatable("--set", "NAME=VALUE", "Fix an input or a keyword argument, such as keep_prob=1."),
]
_TOLERANCE = "The difference allowed, as a fraction of an output's largest magnitude."
Tolerance = Annotated[float, typer.Option(help=_TOLERANCE, min=0)]
ExportTolerance = Annotated[
    float | None,
    typer.Option(help=f"{_TOLERANCE} By default 1e-4, and more for a 16-bit network.", min=0),
]
