"""`torchtfutil blend`."""

from pathlib import Path
from typing import Annotated

import typer

from torchtfutil.base.errors import Error, counted, printable
from torchtfutil.cli import options
from torchtfutil.cli.option_values import parse_numbers
from torchtfutil.cli.options import repeatable
from torchtfutil.cli.output_files import Outputs
from torchtfutil.exporting.format_choice import export
from torchtfutil.gan import blends
from torchtfutil.storage import network_choice
from torchtfutil.storage.loader import load
from torchtfutil.storage.saved_file import save

_LARGEST_SIZE = 2**16


def blend(
    base: Annotated[str, typer.Argument(help="Gives all that is not chosen.", metavar="BASE")],
    other: Annotated[str, typer.Argument(help="Gives the chosen variables.", metavar="OTHER")],
    out: Annotated[Path, typer.Argument(help="Ends in .safetensors or .pkl.", metavar="OUT")],
    amount: Annotated[float, typer.Option(help="0 keeps BASE's values; 1 copies OTHER's.")] = 1.0,
    names: Annotated[
        list[str] | None,
        repeatable("--name", "PATTERN", "Choose by a scope, or a pattern such as '*/ToRGB/*'."),
    ] = None,
    resolutions: Annotated[
        str | None,
        typer.Option(help="Choose by size: 8,32 or 8-32, or 32- for 32 and above.", metavar="LIST"),
    ] = None,
    network: options.NetworkChoice = None,
    force: options.Force = False,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Write BASE again, with some variables of one network moved towards OTHER's."""
    out = out.expanduser()
    if out.suffix.lower() not in (".safetensors", ".pkl"):
        raise Error(f"The output, {out}, must end in .safetensors, or .pkl for a legacy pickle.")
    files = Outputs("blend", [base, other], force)
    files.check([out])
    sizes = None
    if resolutions is not None:
        sizes = set(parse_numbers(resolutions, "--resolutions", _LARGEST_SIZE))
    content, donor = (
        load(x, device="cpu", trust=trust, source_path=source_path) for x in (base, other)
    )
    ours = network_choice.choose_network(content, network, base)
    theirs = network_choice.choose_network(donor, network, other)
    blended = blends.blend(ours, theirs, amount, names=names or None, resolutions=sizes)
    ours.copy_vars_from(blended)
    if out.suffix.lower() == ".pkl":
        export(content, out, verbose=False)
    else:
        save(content, out)
    files.record([out])
    assert blended.copy_report is not None
    count = counted(len(blended.copy_report.copied), "variable")
    print(printable(f"Blended {count} of the {len(ours.vars)} in {ours.name}, and wrote {out}."))
