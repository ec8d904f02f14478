"""From the link that a browser shows to the address of the file itself."""

import re
from urllib.parse import parse_qsl, urlencode, urlsplit

from torchtfutil.base.errors import Error

_DRIVE = ("drive.google.com", "docs.google.com")
_DRIVE_FILES = "https://drive.usercontent.google.com/download"
#: A page about a file, and the same file's bytes. GitHub's `raw` also follows Git LFS pointers.
_PAGES = {
    r"(https?://(?:www\.)?github\.com/[^/]+/[^/]+)/blob/": r"\1/raw/",
    r"(https?://(?:huggingface\.co|hf\.co)/(?:[^/]+/){1,3}?)blob/": r"\1resolve/",
    r"(https?://[^?]+/-)/blob/": r"\1/raw/",  # GitLab, on any host
    r"(https?://www\.dropbox\.com/.*[?&])dl=0": r"\1dl=1",
}


def direct(url: str) -> str:
    parts = urlsplit(url)
    if parts.hostname in _DRIVE:
        query, in_path = dict(parse_qsl(parts.query)), re.search(r"/d/([\w-]+)", parts.path)
        if "folder" in parts.path or not (in_path or "id" in query):
            raise Error(f"{url} is no link to one file. Open it, and copy the file's own link.")
        query |= {"id": in_path[1]} if in_path else {}
        kept: dict[str, str] = {key: query[key] for key in ("id", "resourcekey") if key in query}
        # Without `confirm`, a large file gives a page that says it was not scanned for viruses.
        return f"{_DRIVE_FILES}?{urlencode(kept)}&export=download&confirm=t"
    for page, file in _PAGES.items():
        if found := re.match(page, url):
            return found.expand(file) + url[found.end() :]
    return url
