"""`torchtfutil convert`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from torchtfutil.cli import options
from torchtfutil.errors import Error
from torchtfutil.network.layers import printable
from torchtfutil.network.network import Network
from torchtfutil.storage import reading
from torchtfutil.storage.loading import load
from torchtfutil.storage.safetensors_file import save


def convert(
    file: options.File,
    out: Annotated[Path, typer.Argument(help="The file to write.", metavar="OUT.safetensors")],
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Convert a pickle to a safetensors file, which holds all that the pickle does."""
    if out.suffix.lower() != ".safetensors":  # swapped arguments would overwrite the pickle
        raise Error(f"The output, {out}, must end in .safetensors. The input comes first.")
    if out.exists() and Path(file).exists() and out.samefile(file):
        raise Error(f"{out} is the input itself. Choose another name for the output.")
    content = load(file, device="cpu", trust=trust, source_path=source_path)
    save(content, out)
    names = ", ".join(network.name for _, network in reading.find(content, Network))
    print(printable(f"Wrote {names} to {out} ({decimal(out.expanduser().stat().st_size)})."))
