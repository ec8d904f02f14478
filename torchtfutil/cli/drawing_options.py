"""Arguments that `generate` and `directions` share."""

from typing import Annotated

import typer

TruncationPsi = Annotated[
    float | None,
    typer.Option(
        "--truncation-psi",
        "--trunc",
        help="0 gives the average picture, and 1 no truncation. The default is the network's own "
        "for a seed, and none for a W.",
    ),
]
TruncationCutoff = Annotated[
    int | None, typer.Option(help="Truncate only this many layers.", min=0)
]
Amounts = Annotated[
    str | None,
    typer.Option(
        "--amounts",
        "--amount",
        help="How far to walk, in standard deviations.  [default: -3,-2,-1,0,1,2,3]",
        metavar="LIST",
    ),
]
