"""`dnnlib.util.open_url`. Its cache has dnnlib's layout, so earlier downloads are found."""

import hashlib
import os
import re
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from torchtfutil.base.addresses import file_name
from torchtfutil.base.errors import Error
from torchtfutil.storage import downloader
from torchtfutil.storage.downloader import DownloadError
from torchtfutil.storage.model_sources import located


class _Cache:
    folder: str | None = None


def set_cache_dir(path: str) -> None:
    _Cache.folder = path


def make_cache_dir_path(*paths: str) -> str:
    root = _Cache.folder or os.environ.get("DNNLIB_CACHE_DIR")
    return os.path.join(root or os.path.expanduser("~/.cache/dnnlib"), *paths)


def is_url(obj: Any, allow_file_urls: bool = False) -> bool:
    if not isinstance(obj, str):
        return False
    return allow_file_urls if obj.startswith("file://") else bool(re.match(r"\w+://[^/]", obj))


def open_url(
    url: str | os.PathLike[str],
    cache_dir: str | None = None,
    num_attempts: int = 10,
    verbose: bool = True,
    return_filename: bool = False,
    cache: bool = True,
    *,
    return_path: bool = False,
) -> Any:
    """A binary file of a path, of an http, https or file URL, or of a name on the hub."""
    url, return_filename = os.fspath(url), return_filename or return_path
    if not is_url(url):
        path = _local_path(url)
    elif url.startswith("hf://"):
        with located(url) as path:
            pass
    elif cache:
        path = _cached(url, cache_dir or make_cache_dir_path("downloads"), num_attempts, verbose)
    elif return_filename:
        raise Error("open_url can return a file's name only with cache=True.")
    else:
        return downloader.download(url, num_attempts, verbose)
    try:
        return path if return_filename else open(path, "rb")
    except OSError as error:
        raise DownloadError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _local_path(url: str) -> str:
    if not url.startswith("file://"):
        return url
    path = urllib.request.url2pathname(urllib.parse.urlparse(url).path)
    relative = url.removeprefix("file:///")  # as StyleGAN2 reads it
    return relative if os.path.exists(relative) and not os.path.exists(path) else path


def _cached(url: str, folder: str, attempts: int, verbose: bool) -> str:
    digest = hashlib.md5(url.encode(), usedforsecurity=False).hexdigest()
    with downloader.turn_at(digest):
        if found := sorted(Path(folder).glob(f"{digest}_*")):
            return str(found[0])
        path = os.path.join(folder, f"{digest}_{file_name(url)}")
        downloader.download_to(url, Path(path), attempts, verbose)
    return path
