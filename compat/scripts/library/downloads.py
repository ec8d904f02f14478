"""`dnnlib.util.open_url`. Its cache has dnnlib's layout, so earlier downloads are found."""

import hashlib
import http.client
import os
import re
import shutil
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import IO, Any

from torchtfutil.base.errors import Error
from torchtfutil.base.files import atomic_write
from torchtfutil.compat.formats.file_kinds import Kind, identify

_SILENCE_SECONDS = 60
_PAUSE_SECONDS = 0.5
_WORTH_RETRYING = (408, 429)


class _Cache:
    folder: str | None = None


class DownloadError(Error, OSError):
    """Scripts catch `IOError`."""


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
    """A binary file of a path, or of an http, https or file URL."""
    url, return_filename = os.fspath(url), return_filename or return_path
    if not is_url(url):
        path = _local_path(url)
    elif cache:
        path = _cached(url, cache_dir or make_cache_dir_path("downloads"), num_attempts, verbose)
    elif return_filename:
        raise Error("open_url can return a file's name only with cache=True.")
    else:
        return _download(url, num_attempts, verbose)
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
    if found := sorted(Path(folder).glob(f"{digest}_*")):
        return str(found[0])
    name = re.sub(r"[^\w.-]", "_", url.rpartition("/")[2], flags=re.ASCII)[:100]
    path = os.path.join(folder, f"{digest}_{name}")
    with (
        _download(url, attempts, verbose) as file,
        atomic_write(path) as temporary,
        temporary.open("wb") as target,
    ):
        shutil.copyfileobj(file, target)
    return path


def _download(url: str, attempts: int, verbose: bool) -> IO[bytes]:
    if not url.startswith(("http://", "https://")):
        raise DownloadError(f"Cannot download {url}: only http and https are supported.")
    if verbose:
        print(f"Downloading {url} ...", flush=True)
    attempt = 1
    while True:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            _fetch(url, file)
            return file
        except (OSError, ValueError, http.client.HTTPException) as error:
            file.close()
            if attempt >= attempts or _is_final(error):
                raise DownloadError(
                    f"Cannot download {url}: {error}. Fetch the file in a browser, and give the "
                    "script its path."
                ) from error
        attempt += 1
        time.sleep(_PAUSE_SECONDS)


def _fetch(url: str, file: IO[bytes]) -> None:
    with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response:
        shutil.copyfileobj(response, file)
        if response.length or not file.tell():  # `length` counts the bytes still to come
            raise OSError(f"the transfer stopped after {file.tell():,} bytes")
    file.seek(0)
    if (found := identify(file)).kind is Kind.WEB_PAGE:
        page = found.description("the file")
        raise ValueError(f"the answer is {page}, probably about signing in or a quota")


def _is_final(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code < 500 and error.code not in _WORTH_RETRYING
    return isinstance(error, ValueError)
