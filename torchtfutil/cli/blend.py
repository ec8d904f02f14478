"""`torchtfutil blend`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from torchtfutil import blending
from torchtfutil.cli import choosing, options
from torchtfutil.cli.convert import refuse_own_input
from torchtfutil.errors import Error, counted, printable
from torchtfutil.exporting.formats import export
from torchtfutil.storage.loading import load
from torchtfutil.storage.safetensors_file import save

_ANY_SIZE = 10**9


def blend(
    base: Annotated[str, typer.Argument(help="Gives all that is not chosen.", metavar="BASE")],
    other: Annotated[str, typer.Argument(help="Gives the chosen variables.", metavar="OTHER")],
    out: Annotated[Path, typer.Argument(help="Ends in .safetensors or .pkl.", metavar="OUT")],
    amount: Annotated[float, typer.Option(help="0 keeps BASE's values; 1 copies OTHER's.")] = 1.0,
    names: Annotated[
        list[str] | None,
        typer.Option(help="Choose by a pattern, such as '*/ToRGB/*'. May be repeated."),
    ] = None,
    resolutions: Annotated[
        str | None, typer.Option(help="Choose by size: 32, 8-32, or 32- for 32 and above.")
    ] = None,
    network: options.NetworkChoice = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Write BASE again, with some variables of one network moved towards OTHER's."""
    out = out.expanduser()
    if out.suffix.lower() not in (".safetensors", ".pkl"):
        raise Error(f"The output, {out}, must end in .safetensors, or .pkl for a legacy pickle.")
    for each in (base, other):
        refuse_own_input(str(Path(each).expanduser()), out)
    sizes = None if resolutions is None else _sizes(resolutions)
    content, donor = (
        load(x, device="cpu", trust=trust, source_path=source_path) for x in (base, other)
    )
    ours = choosing.choose_network(content, network, base)
    theirs = choosing.choose_network(donor, network, other)
    blended = blending.blend(ours, theirs, amount, names=names or None, resolutions=sizes)
    ours.copy_vars_from(blended)
    if out.suffix.lower() == ".pkl":
        export(content, out, verbose=False)
    else:
        save(content, out)
    assert blended.copy_report is not None
    count = counted(len(blended.copy_report.copied), "variable")
    print(printable(f"Blended {count} of the {len(ours.vars)} in {ours.name}, and wrote {out}."))


def _sizes(text: str) -> range:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(-\s*(\d{1,9})?)?\s*", text)
    if not match:
        raise Error(
            f"--resolutions takes a size or a range, such as 32, 8-32 or 32-, not {text!r}."
        )
    last = (match[3] or _ANY_SIZE) if match[2] else match[1]
    return range(int(match[1]), int(last) + 1)
