"""`torchtfutil convert`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich import progress
from rich.console import Console
from rich.filesize import decimal

from torchtfutil.base.errors import Error, counted, listing, printable, warn
from torchtfutil.checkpoints import file_variables
from torchtfutil.cli import models, options
from torchtfutil.cli.output_files import Outputs
from torchtfutil.compat.formats.checkpoints import checkpoint_writer, tensor_names
from torchtfutil.compat.formats.checkpoints.numpy_files import MemoryReader
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.network.network import Network
from torchtfutil.storage import stored_file
from torchtfutil.storage.loader import Check
from torchtfutil.storage.saved_file import save

_OUTPUT_ENDING = re.compile(r"\.((?i:safetensors|npz)|index|ckpt(-\d+)?)$")


def convert(
    file: options.FileOrCheckpoint,
    out: Annotated[
        Path, typer.Argument(help="Ends in .safetensors, .npz or .ckpt.", metavar="OUT")
    ],
    drop_training: Annotated[
        bool,
        typer.Option("--drop-training", help="Leave out optimizers' slots and step counters."),
    ] = False,
    variables_only: Annotated[
        bool,
        typer.Option("--variables-only", help="Write the variables, and not the networks."),
    ] = False,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    checkpoint: options.Checkpoint = None,
    force: options.Force = False,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Convert a pickle or a graph to a safetensors file, or variables to another format."""
    out = out.expanduser()
    if not _OUTPUT_ENDING.search(out.name):  # swapped arguments would overwrite the pickle
        raise Error(
            f"The output, {out}, must end in .safetensors, .npz, or .ckpt for a TensorFlow "
            "checkpoint. The input comes first."
        )
    keeps_networks = out.suffix.lower() == ".safetensors" and not variables_only
    model = models.ModelFile(file, inputs, outputs, checkpoint, trust, source_path)
    files = Outputs("convert", [file, checkpoint], force)
    to_write = checkpoint_writer.files_of(str(out))

    def check(read: Sequence[str]) -> None:
        files.check([*to_write, *checkpoint_writer.hidden_by(str(out))], read)
        if not force and checkpoint_writer.takes_lost_step(str(out)):
            raise Error(
                f"{out} would become its folder's latest step, as the state file has that name. "
                "Choose another name, or add --force."
            )

    with model.unpacked() as unpacked:
        summary = _convert(unpacked, out, keeps_networks, drop_training, check)
    files.record(to_write)
    print(printable(summary))


def _convert(
    model: models.ModelFile, out: Path, keeps_networks: bool, drop_training: bool, check: Check
) -> str:
    needs_graph = keeps_networks or model.has_graph_options or not model.is_graph_with_checkpoint
    if model.is_graph and needs_graph:
        return _convert_graph(model.load_graph(check), out, keeps_networks)
    opened = file_variables.open_any(model.path, model.trust)
    check([opened.path if isinstance(opened, CheckpointReader) else opened.title])
    if keeps_networks and file_variables.holds_networks(opened):
        if drop_training:
            raise Error("A network needs all its variables. Add --variables-only to drop some.")
        return _write_networks(model.loader(opened).load_all(), out)
    with file_variables.as_reader(opened) as reader:
        return _write_variables(reader, str(out), drop_training)


def _convert_graph(network: Network, out: Path, keeps_network: bool) -> str:
    if keeps_network:
        return _write_networks(network, out)
    arrays = [(name, network.get_var(name)[...]) for name in network.vars]
    reader = MemoryReader(network.name, "network", arrays)
    return _write_variables(reader, str(out), drop_training=False)


def _write_networks(content: Any, out: Path) -> str:
    save(content, out)
    names = ", ".join(network.name for _, network in stored_file.find(content, Network))
    return f"Wrote {names} to {out} ({decimal(out.stat().st_size)})."


def _write_variables(reader: CheckpointReader, out: str, drop_training: bool) -> str:
    dropped = tensor_names.training_only(reader) if drop_training else set()
    kept = {name: info for name, info in reader.tensors.items() if name not in dropped}
    if left_out := checkpoint_writer.unwritable(kept, out):
        described = [f"{name} ({kept.pop(name).dtype_name})" for name in left_out]
        warn(f"The format of {out} cannot hold these, so they are left out: {listing(described)}.")
    total = sum(info.nbytes for info in kept.values())
    console = Console(stderr=True)
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    with progress.Progress(
        "Converting", *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)

        def fetch(name: str) -> np.ndarray:
            values = reader[name]
            bar.advance(task, kept[name].nbytes)
            return values

        written = checkpoint_writer.write_tensors(out, kept, fetch, converted=True)
    note = f" Dropped {len(dropped)} that only training needs." if drop_training else ""
    return f"Wrote {counted(len(kept), 'tensor')} ({decimal(total)}) to {written}.{note}"
