"""What the user names as a model: a path, a run's folder, a URL or a name on the hub."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from torchtfutil.base.addresses import as_address
from torchtfutil.base.errors import Error, OptionNeeded
from torchtfutil.compat.formats.archive_choice import ANY_MODEL, Wanted
from torchtfutil.compat.formats.archive_paths import file_at
from torchtfutil.storage import hub_files
from torchtfutil.storage.hub_files import HubFiles
from torchtfutil.storage.url_files import UrlFiles

FINAL_NAME = "network-final.safetensors"
_LIKE_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*([@/].+)?")


@contextmanager
def located(source: Any, wanted: Wanted = ANY_MODEL, *, with_config: bool = False) -> Iterator[Any]:
    """The local path that `source` stands for. A file object is left as it is.

    Open the model inside the block: a download is kept only if that succeeds. `with_config` also
    takes a repository of `transformers`, and gives its folder.
    """
    if (address := as_address(source)) is None:
        with _advice_on_hub_names(source):
            yield on_this_machine(source)
        return
    hub_name = hub_files.parse(address)
    files = HubFiles(hub_name, wanted, with_config) if hub_name else UrlFiles(address)
    try:
        yield str(files.path)
    except OptionNeeded:
        files.keep()
        raise
    except Error:
        files.drop_if_bad()
        raise
    files.keep()


def snapshots_in(folder: Path) -> dict[int, Path]:
    """A run's snapshots, by the number of images seen."""
    paths = folder.iterdir() if folder.is_dir() else ()
    matches = ((re.fullmatch(r"snapshot-(\d+)\.safetensors", path.name), path) for path in paths)
    return {int(match[1]): path for match, path in matches if match}


def on_this_machine(source: Any) -> Any:
    """The file that a run's folder or a `file://` URL stands for."""
    if not isinstance(source, str | os.PathLike) or not (text := os.fsdecode(source)):
        return source
    if text.startswith("file://"):
        source = text = url2pathname(urlsplit(text).path)
    elif scheme := re.match(r"[a-z][a-z0-9]+(?=://)", text):
        raise Error(
            f"The model's address is a URL of {scheme[0]}://, and only http, https and hf are "
            "downloaded. Copy the file to this machine, and pass its path."
        )
    with suppress(OSError, ValueError):  # the reader reports a path that cannot be read
        folder = Path(os.path.expanduser(text))
        # A run that was resumed has later snapshots than its final file.
        if found := snapshots_in(folder):
            return str(found[max(found)])
        if (folder / FINAL_NAME).is_file():
            return str(folder / FINAL_NAME)
    return source


@contextmanager
def _advice_on_hub_names(source: Any) -> Iterator[None]:
    """A missing path is never looked up: a slip of the hand would fetch a stranger's model."""
    try:
        yield
    except Error as error:
        text = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
        is_like = _LIKE_HUB_NAME.fullmatch(text) and "hf://" not in str(error)
        if is_like and not (file_at(Path(text)) or glob.glob(f"{glob.escape(text)}*")):
            error.args = (f"{error} For a model on the Hugging Face hub, write hf://{text}.",)
        raise
