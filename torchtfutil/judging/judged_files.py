"""What a path stands for when it is to be judged."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchtfutil.base.errors import Error
from torchtfutil.storage import stored_file
from torchtfutil.storage.model_sources import located

_ARRAYS = (".npy", ".npz", ".tfrecord", ".tfrecords")
_MODELS = (".pkl", ".safetensors", ".pb", ".pbtxt", ".meta")


def is_image_set(name: str) -> bool:
    """A folder or zip is one unless it holds a model, which may well have pictures beside it."""
    path = Path(name).expanduser()
    if path.is_dir():
        return not any(each.name.endswith(_MODELS) for each in path.iterdir())
    if zipfile.is_zipfile(path):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return not any(each.endswith(_MODELS) for each in archive.namelist())
    return path.suffix.lower() in _ARRAYS


def data_of_runs(names: list[str]) -> dict[str, Any]:
    """`Judge`'s options for the images that the snapshots on this machine were trained on."""
    runs = [(name, found) for name in names if (found := _data_of_run(name))]
    for name, found in runs[1:]:
        if found["data"] != runs[0][1]["data"]:
            raise Error(
                f"{runs[0][0]} was trained on {runs[0][1]['data']}, and {name} on {found['data']}. "
                "Give --data, or judge them one at a time."
            )
    return runs[0][1] if runs else {}


def _data_of_run(name: str) -> dict[str, Any]:
    if Path(name).expanduser().exists() and not is_image_set(name):
        with suppress(Error, LookupError, TypeError), located(name) as path:
            settings = stored_file.read_file(path, False).content["training"]["settings"]
            keys = "data", "labels", "fit", "max_images", "seed"
            return {key: settings[key] for key in keys if key in settings}
    return {}
