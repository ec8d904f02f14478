"""The one downloader: the bytes of a URL, once they are known to be whole and no error page."""

import base64
import http.client
import os
import pickletools
import shutil
import string
import sys
import tempfile
import time
import urllib.error
import urllib.request
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

import filelock
import xxhash
from rich import progress
from rich.console import Console

from torchtfutil.base.addresses import file_name, without_secrets
from torchtfutil.base.cache_folder import cache_folder
from torchtfutil.base.errors import Error, printable
from torchtfutil.base.files import atomic_write
from torchtfutil.base.limits import limits
from torchtfutil.compat.formats.archives import BAD_DATA, COMPRESSIONS
from torchtfutil.compat.formats.file_kinds import PLACEHOLDERS, Kind, identify
from torchtfutil.storage import links

_SILENCE_SECONDS = 60
_PAUSE_SECONDS = 0.5
_WORTH_RETRYING = (408, 429)
_PART_BYTES = 2**18
#: Under these names, text is a server's complaint.
_NEVER_TEXT = (".pkl", ".pb", ".meta", ".safetensors", ".npy", ".npz", ".zip", ".tar", "gz", ".pt")
_BY_HAND = "Check the link; or fetch the file in a browser, and pass its path."


class DownloadError(Error, OSError):
    """Scripts catch `IOError`."""


class Refused(DownloadError):
    """The server has answered, and asking again would not give the file either."""


def download(url: str, attempts: int = 3, verbose: bool = True) -> IO[bytes]:
    """A temporary file with the content."""
    request, attempt = _request(url), 1
    if verbose:
        print(printable(f"Downloading {without_secrets(url)} ..."), file=sys.stderr, flush=True)
    while True:
        with ExitStack() as unless_whole:
            file = unless_whole.enter_context(tempfile.TemporaryFile())
            try:
                _transfer(request, file, verbose)
                if found := flaw(file, file_name(url)):
                    raise ValueError(f"the answer is {found}")
                unless_whole.pop_all()
                return file
            except (OSError, ValueError, http.client.HTTPException) as error:
                if (is_final := _is_final(error)) or attempt >= attempts:
                    kind = Refused if is_final else DownloadError
                    raise kind(f"Cannot download {url}: {error}. {_BY_HAND}") from None
        attempt += 1
        time.sleep(_PAUSE_SECONDS)
        request = _request(url)  # urllib counts redirects in it


def download_to(url: str, path: Path, attempts: int = 3, verbose: bool = True) -> None:
    with (
        download(url, attempts, verbose) as file,
        atomic_write(path) as temporary,
        temporary.open("wb") as target,
    ):
        shutil.copyfileobj(file, target)


@contextmanager
def turn_at(key: str) -> Iterator[None]:
    """Ranks, processes and threads with one key take turns, so that only the first downloads."""
    with ExitStack() as stack:
        # Writes are atomic, so where there can be no lock, each may download for itself.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(cache_folder("locks") / digest(key)))
        yield


def digest(key: str) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode(key))


def flaw(file: IO[bytes], name: str) -> str | None:
    """What a file is, if it cannot be what was asked for. The file is left at its start."""
    file.seek(0)
    found = identify(file)
    is_prose = found.kind is Kind.TEXT and not found.detail.isalnum()
    is_message = (is_prose or found.kind is Kind.MARKUP) and name.endswith(_NEVER_TEXT)
    if _is_cut_off(file, found.kind):
        return "damaged or cut off"
    if found.kind is Kind.WEB_PAGE:
        return f"{found.description('the file')}, probably about signing in or a quota"
    if found.kind in {*PLACEHOLDERS, Kind.EMPTY} or is_message:
        return found.description("the file")
    return None


def _is_cut_off(file: IO[bytes], kind: Kind) -> bool:
    """A server that states no length can stop anywhere, and nothing in HTTP shows it."""
    try:
        if kind in (Kind.ZIP, Kind.POSSIBLE_NPZ):
            return not zipfile.is_zipfile(file)
        if kind in COMPRESSIONS:
            COMPRESSIONS[kind](file).seek(limits.decompressed_bytes)
        elif kind is Kind.PICKLE:
            file.seek(-1, os.SEEK_END)
            if file.read() != b".":  # a pickle's last instruction, though data may follow that
                file.seek(0)
                for _ in pickletools.genops(file):
                    pass
        return False
    except (ValueError, OverflowError, MemoryError, *BAD_DATA):
        return True
    finally:
        file.seek(0)


def split_url(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise Refused(f"Cannot download {url}: only http and https are supported.")
        if parts.hostname and parts.port != 0:
            return parts
    # It is not quoted, since nothing shows where a password in it ends.
    raise Refused("The URL has no valid host and port. In a password, write / ? # as %2F %3F %23.")


def _request(url: str) -> urllib.request.Request:
    split_url(url)
    parts = urlsplit(links.direct(url))
    user, _, host = parts.netloc.rpartition("@")
    path, query = (quote(each, safe=string.punctuation) for each in (parts.path, parts.query))
    plain = parts._replace(netloc=host, path=path, query=query, fragment="").geturl()
    request = urllib.request.Request(plain, headers={"User-Agent": "torchtfutil"})
    if user:
        login = base64.b64encode(unquote(user if ":" in user else f"{user}:").encode())
        request.add_unredirected_header("Authorization", f"Basic {login.decode()}")
    return request


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Follows only http and https, and gives a password to no other server."""

    def redirect_request(self, req: urllib.request.Request, *args: Any) -> Any:
        new = super().redirect_request(req, *args)
        if new is None or new.type not in ("http", "https"):
            raise ValueError("the server redirects to something other than http or https")
        is_same_server = urlsplit(new.full_url)[:2] == urlsplit(req.full_url)[:2]
        if is_same_server and (login := req.get_header("Authorization")):
            new.add_unredirected_header("Authorization", login)
        return new


def _transfer(request: urllib.request.Request, file: IO[bytes], verbose: bool) -> None:
    opener = urllib.request.build_opener(_Redirects, urllib.request.HTTPCookieProcessor)
    console = Console(stderr=True)
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    is_shown = verbose and console.is_terminal
    with (
        opener.open(request, timeout=_SILENCE_SECONDS) as response,
        progress.Progress(*columns, console=console, transient=True, disable=not is_shown) as bar,
    ):
        if response.status == http.HTTPStatus.PARTIAL_CONTENT:
            raise OSError("the server sent only a part")
        task = bar.add_task("", total=response.length)
        while part := response.read(_PART_BYTES):
            bar.advance(task, file.write(part))
        if response.length or not file.tell():  # `length` counts the bytes still to come
            raise OSError(f"the transfer stopped after {file.tell():,} bytes")


def _is_final(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code < 500 and error.code not in _WORTH_RETRYING
    return isinstance(error, ValueError)
