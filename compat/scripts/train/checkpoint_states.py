"""`tf.train`'s functions for the `checkpoint` file, and for the files of a prefix."""

import functools
import glob
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torchtfutil.base import process_group
from torchtfutil.base.files import atomic_write
from torchtfutil.compat.formats.checkpoints import state_file
from torchtfutil.compat.formats.wire import message_classes
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.system.file_system import local_path
from torchtfutil.compat.scripts.train import skipped_saves


@functools.cache
def _state_class() -> Any:
    fields = ["string model_checkpoint_path 1", "repeated string all_model_checkpoint_paths 2"]
    return message_classes("state", {"CheckpointState": fields})["CheckpointState"]


def _state(paths: Sequence[str], current: str) -> Any:
    return _state_class()(model_checkpoint_path=current, all_model_checkpoint_paths=paths)


def _state_path(folder: Any, latest_filename: str | None) -> Path:
    return Path(local_path(folder), latest_filename or state_file.NAME)


@program("train.generate_checkpoint_state_proto")
def generate_checkpoint_state_proto(
    save_dir: Any, model_checkpoint_path: Any, all_model_checkpoint_paths: Any = None
) -> Any:
    """In a folder that is given by a relative path, relative paths start from the folder."""
    paths = list(map(os.fsdecode, all_model_checkpoint_paths or ()))
    if paths[-1:] != [current := os.fsdecode(model_checkpoint_path)]:
        paths.append(current)
    if not os.path.isabs(save_dir):
        paths = [each if os.path.isabs(each) else relative(each, save_dir) for each in paths]
    return _state(paths, paths[-1])


def relative(prefix: str, folder: Any) -> str:
    """A prefix may end in a slash, which `relpath` would drop."""
    return os.path.relpath(f"{prefix}.index", folder or ".").removesuffix(".index")


@program("train.update_checkpoint_state")
def update_checkpoint_state(
    save_dir: Any,
    model_checkpoint_path: Any,
    all_model_checkpoint_paths: Any = None,
    latest_filename: str | None = None,
) -> None:
    path = _state_path(save_dir, latest_filename)
    if path == Path(os.fsdecode(model_checkpoint_path)):
        raise RuntimeError(f"The checkpoint {path} has the name of the state file. Rename it.")
    paths = (model_checkpoint_path, all_model_checkpoint_paths)
    names = generate_checkpoint_state_proto(save_dir, *paths).all_model_checkpoint_paths
    if process_group.get_rank() == 0:
        with atomic_write(path) as temporary:
            temporary.write_bytes(state_file.state_text(names))


@program("train.get_checkpoint_state")
def get_checkpoint_state(checkpoint_dir: Any, latest_filename: str | None = None) -> Any:
    skipped_saves.wait()
    if not (entries := state_file.read_state(_state_path(checkpoint_dir, latest_filename))):
        return None
    current, *others = (os.path.join(local_path(checkpoint_dir), each[0]) for each in entries)
    return _state(others[::-1], current)


def _files(prefix: Any, ending: str = "") -> list[str]:
    """The prefix of a V1 checkpoint's shards has question marks."""
    pattern = glob.escape(local_path(prefix)).replace("[?]", "?")
    return glob.glob(pattern + ending, include_hidden=True)


@program("train.checkpoint_exists")
def checkpoint_exists(checkpoint_prefix: Any) -> bool:
    return bool(get_checkpoint_mtimes([checkpoint_prefix]))


@program("train.get_checkpoint_mtimes")
def get_checkpoint_mtimes(checkpoint_prefixes: Any) -> list[float]:
    skipped_saves.wait()
    found = (_files(each, ".index") or _files(each) for each in checkpoint_prefixes)
    return [os.path.getmtime(files[0]) for files in found if files]


@program("train.latest_checkpoint")
def latest_checkpoint(checkpoint_dir: Any, latest_filename: str | None = None) -> str | None:
    state = get_checkpoint_state(checkpoint_dir, latest_filename)
    path = state and state.model_checkpoint_path
    return path if path and checkpoint_exists(path) else None


@program("train.remove_checkpoint")
def remove_checkpoint(
    checkpoint_prefix: Any, checkpoint_format_version: int = 2, meta_graph_suffix: str = "meta"
) -> None:
    endings = [".index", ".data-?????-of-?????"] if checkpoint_format_version == 2 else [""]
    for ending in [*endings, f".{meta_graph_suffix}"] if process_group.get_rank() == 0 else ():
        for path in _files(checkpoint_prefix, ending):
            os.remove(path)


@program("train.checkpoints_iterator", "contrib.training.checkpoints_iterator")
def checkpoints_iterator(
    checkpoint_dir: Any,
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], bool] | None = None,
) -> Iterator[str]:
    last, since = None, time.monotonic()
    while True:
        if (path := latest_checkpoint(checkpoint_dir)) and path != last:
            last, due = path, time.monotonic() + min_interval_secs
            yield path
            time.sleep(max(due - time.monotonic(), 0))
        elif timeout is None or time.monotonic() + 1 <= since + timeout:
            time.sleep(1)
            continue
        elif timeout_fn is None or timeout_fn():
            return
        since = time.monotonic()
