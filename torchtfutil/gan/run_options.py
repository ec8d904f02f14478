"""The public function for training, which checks its options and starts the run."""

import enum
import numbers
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torchtfutil.base.addresses import as_address
from torchtfutil.base.errors import Error, suggestion, whole_number
from torchtfutil.compat.formats.archive_paths import file_at
from torchtfutil.gan.recipes import Recipe
from torchtfutil.gan.settings import Settings
from torchtfutil.gan.start import Start
from torchtfutil.network.network import Network

_Path = str | os.PathLike[str]
_PATH_SETTINGS = ("data", "labels")
_MODEL_SETTINGS = ("features", "perceptual")  # paths, URLs or names on the hub


def train(
    out: _Path | None = None,
    *,
    fine_tune: Any = None,
    generator: Any = None,
    discriminator: Any = None,
    g_kwargs: Mapping[str, Any] | None = None,
    d_kwargs: Mapping[str, Any] | None = None,
    latent_size: int | None = None,
    conditional: bool | None = None,
    inputs: Any = None,
    outputs: Any = None,
    checkpoint: _Path | None = None,
    dry_run: bool = False,
    resume: _Path | None = None,
    device: torch.device | str | None = None,
    trust: bool = False,
    source_path: _Path | None = None,
    **settings: Any,
) -> tuple[Network, Network, Network]:
    """Train or fine-tune a GAN as `torchtfutil train` does, and return `(G, D, Gs)`.

    Each option of the command is a keyword, with underscores: `data="photos", kimg=200,
    freeze_d=2`. One that is left out or `None` is the snapshot's, or is chosen to suit the run.
    `fine_tune` may also be loaded networks, which are copied. `generator` and `discriminator` may
    be functions or module classes, as well as their dotted names. `conditional=False` is
    `--unconditional`. `inputs`, `outputs` and `checkpoint` are those of `load_graph`.

    Every rank must call this. The global generators of torch, NumPy and Python end as they were.
    A run that is stopped or diverges raises an `Error`, which says how to go on.
    """
    is_new, is_loaded = generator is not None, fine_tune is not None
    if is_new and (is_loaded or discriminator is None):
        raise Error("Give either --fine-tune, or both --generator and --discriminator.")
    if not (is_loaded or is_new or resume):
        raise Error(
            "Say what to train: --fine-tune, --generator with --discriminator, or --resume."
        )
    if latent_size is not None and not is_new:
        raise Error("--latent-size is for use with --generator. A loaded one has its own.")
    if (inputs or outputs or checkpoint) and not isinstance(fine_tune, str | os.PathLike):
        raise Error("--input, --output and --checkpoint are for a graph file in --fine-tune.")
    if conditional is False and settings.get("labels"):
        raise Error("--unconditional networks take no labels. Leave out one of the two options.")
    snapshot = None if resume is None else Path(resume).expanduser()
    if out is None and snapshot is not None and not as_address(snapshot):
        out = snapshot if snapshot.is_dir() else snapshot.parent
    elif out is None:
        if not dry_run:
            raise Error("--out is needed: the folder for snapshots, pictures and summaries.")
        out = os.devnull
    place = None if device is None else str(device)
    if place and ":" in place and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise Error(f"--device {place} would put all ranks on one GPU. Use --device cuda.")

    size = None if latent_size is None else whole_number(latent_size, "--latent-size", 1)
    kwargs = dict(g_kwargs or {}), dict(d_kwargs or {})
    start = Start(
        out=Path(out).expanduser(),
        changes=_plain_settings(settings),
        network=os.fspath(fine_tune) if isinstance(fine_tune, os.PathLike) else fine_tune,
        recipe=Recipe(generator, discriminator, *kwargs, size, conditional),
        resume=snapshot,
        device=place,
        trust=trust,
        source_path=None if source_path is None else Path(source_path),
        graph_options={"inputs": inputs, "outputs": outputs, "checkpoint": checkpoint},
        dry_run=dry_run,
    )
    team = start.train()
    return team.G, team.D, team.Gs


def _plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that are given, in the types that a snapshot stores."""
    hints, plain = typing.get_type_hints(Settings), {}
    for name, value in settings.items():
        if name not in hints:
            hint = suggestion(name, hints) or " `torchtfutil train --help` lists them."
            raise Error(f"train has no option {name!r}.{hint}")
        if value is not None:
            plain[name] = _plain(name, value, (*typing.get_args(hints[name]), hints[name])[0])
    return plain


def _plain(name: str, value: Any, kind: type) -> Any:
    if name in _PATH_SETTINGS:
        if not isinstance(value, str | os.PathLike):
            raise Error(f"{name} must be a path, not {type(value).__name__}. Save it as a file.")
        return str(Path(value).expanduser().absolute())  # so that a run resumes from any folder
    if name in _MODEL_SETTINGS and isinstance(value, str | os.PathLike):
        path = os.path.expanduser(value)
        return os.path.abspath(path) if file_at(Path(path)) or os.path.isdir(path) else path
    if isinstance(value, enum.Enum):
        value = value.value
    elif isinstance(value, torch.dtype):
        value = str(value).removeprefix("torch.")
    elif kind is str and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    wanted: Any = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    if not isinstance(value, wanted):
        raise Error(f"{name} must be of type {kind.__name__}, not {value!r}.")
    return kind(value)
