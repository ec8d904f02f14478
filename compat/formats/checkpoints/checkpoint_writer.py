"""Writing tensors in the format that a path's ending asks for."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.base.files import atomic_write, atomic_writes
from torchtfutil.compat.formats.checkpoints import messages, paths, plain_safetensors, state_file
from torchtfutil.compat.formats.checkpoints.bundle import Fetch, shard_path, write_bundle
from torchtfutil.compat.formats.checkpoints.numpy_files import write_npz
from torchtfutil.compat.formats.checkpoints.paths import series, step
from torchtfutil.compat.formats.checkpoints.reader import TensorInfo

_MEMBER_ENDING = re.compile(r"\.(index|data-\d{5}-of-\d{5})$")
_OTHER_FORMATS = (".npy", ".pkl", ".pickle", ".pt", ".pth", ".h5", ".pb", ".meta", ".onnx")


def unwritable(tensors: Mapping[str, TensorInfo], path: str) -> list[str]:
    """The tensors whose types the format of `path` lacks."""
    known = (
        plain_safetensors.DTYPE_CODES if _ending(path) == ".safetensors" else messages.DTYPE_CODES
    )
    return [name for name, info in tensors.items() if info.dtype not in known]


def _prefix_of(path: str) -> str | None:
    """The prefix of the V2 checkpoint to write. `None` for the formats that are one file."""
    return None if _ending(path) in (".npz", ".safetensors") else _MEMBER_ENDING.sub("", path)


def files_of(path: str) -> list[Path]:
    """The files that `write_tensors` puts the tensors in."""
    prefix = _prefix_of(path)
    return [Path(path)] if prefix is None else [Path(f"{prefix}.index"), shard_path(prefix, 0, 1)]


def hidden_by(path: str) -> list[Path]:
    """A file or V1 shards with the same name as the prefix, which readers would no longer find."""
    prefix = _prefix_of(path)
    if prefix is None or os.path.exists(f"{prefix}.index"):
        return []
    folder, name = os.path.split(prefix)
    old = [each for each in paths.checkpoints_in(folder) if each.name == name]
    return [Path(prefix), *(shard for each in old for shard in each.shards())]


def write_tensors(
    path: str,
    tensors: Mapping[str, TensorInfo],
    fetch: Fetch,
    *,
    compress: bool = False,
    write_state: bool = True,
    converted: bool = False,
    extra_files: Mapping[str, bytes] | None = None,
) -> str:
    """Write atomically, fetching one tensor at a time. Returns the file's path or the prefix.

    `compress` is for .npz. `extra_files` maps endings to contents, written with a V2 checkpoint.
    A checkpoint that is `converted` does not take the place of its folder's latest step.
    """
    ending = _ending(path)
    if ending in _OTHER_FORMATS:
        raise Error(
            f"Cannot write {ending} files. End the path in .npz or .safetensors, or give a "
            "checkpoint's prefix, such as model.ckpt."
        )
    if os.path.basename(path) in ("", ".", "..") or os.path.isdir(path):
        example = os.path.join(path, "model.ckpt")
        raise Error(f"{path} is a folder. Add a name for the checkpoint, as in {example}.")
    if wrong := unwritable(tensors, path):
        described = listing(f"{name!r} ({tensors[name].dtype_name})" for name in wrong)
        raise Error(f"The format of {path} cannot hold {described}. Write .npz, or leave that out.")
    if wrong := [name for name in tensors if not re.fullmatch("[^\0\ud800-\udfff]+", name)]:
        raise Error(f"{wrong[0]!r} cannot be the name of a tensor. Rename it.")
    if (prefix := _prefix_of(path)) is not None:
        extras = {Path(prefix + key): content for key, content in (extra_files or {}).items()}
        if write_state and (not converted or _may_lead(prefix)):
            extras |= _state(prefix)
        write_checkpoint(prefix, tensors, fetch, extras, converted)
        return prefix
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        if ending == ".npz":
            write_npz(file, tensors, fetch, compress)
        else:
            plain_safetensors.write_safetensors(file, tensors, fetch)
    return path


def write_checkpoint(
    prefix: str,
    tensors: Mapping[str, TensorInfo],
    fetch: Fetch,
    extras: Mapping[Path, bytes],
    converted: bool = False,
) -> None:
    """A V2 checkpoint with exactly this prefix. It and the `extras` appear together."""
    targets = [shard_path(prefix, 0, 1), Path(f"{prefix}.index"), *extras]
    with atomic_writes(targets) as (data, index, *others):
        with data.open("wb") as data_file, index.open("wb") as index_file:
            write_bundle(data_file, index_file, tensors, fetch, converted)
        for temporary, content in zip(others, extras.values(), strict=True):
            temporary.write_bytes(content)


def _ending(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _may_lead(prefix: str) -> bool:
    """Whether a converted checkpoint may become current: it is its folder's first, or the last step
    of a run that is being converted.
    """
    folder, name = os.path.split(prefix)
    try:
        current = paths.current_in(folder)
    except Error:  # a state file that we cannot read must not stop the conversion
        return False
    if current is None and os.path.exists(os.path.join(folder, state_file.NAME)):
        return False  # someone else's, as far as we can tell
    return all(
        each.is_converted
        and series(each.name) == series(name)
        and (step(each.name) or 0) <= (step(name) or 0)
        for each in filter(None, [current, *paths.checkpoints_in(folder)])
    )


def takes_lost_step(path: str) -> bool:
    """Whether the state file names a lost step of this name, so that it would become current."""
    if (prefix := _prefix_of(path)) is None:
        return False
    folder, name = os.path.split(prefix)
    entries = state_file.read_state(Path(folder, state_file.NAME))
    if not entries or name not in map(paths.last_part, entries[0]):
        return False
    originals = (each for each in paths.checkpoints_in(folder) if not each.is_converted)
    return not os.path.exists(f"{prefix}.index") and any(originals)


def _state(prefix: str) -> dict[Path, bytes]:
    """The state file, which goes on listing the earlier checkpoints that are still beside it."""
    folder, name = os.path.split(prefix)
    path = Path(folder, state_file.NAME)
    entries = state_file.read_state(path)
    if not entries and path.exists() and (path.is_dir() or path.stat().st_size):
        warn(f"{path} is not a state file, so it was left as it is and does not name {name}.")
        return {}
    present = {os.path.basename(each.path) for each in paths.checkpoints_in(folder)} - {name}
    listed = [paths.last_part(text) for entry in entries for text in entry]
    earlier = list(dict.fromkeys(each for each in listed if each in present))
    return {path: state_file.state_text([*reversed(earlier), name])}
