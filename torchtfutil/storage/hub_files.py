"""Models on the Hugging Face hub. `huggingface_hub` sees to the token, its cache and its locks."""

import fnmatch
import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from torchtfutil.base.cache_folder import cache_folder
from torchtfutil.base.errors import Error, temporary_names
from torchtfutil.base.files import atomic_write
from torchtfutil.compat.formats import archive_choice, archives
from torchtfutil.compat.formats.archive_choice import Wanted
from torchtfutil.compat.formats.file_kinds import Kind, kind_by_name, uncompressed_name
from torchtfutil.storage import downloader
from torchtfutil.storage.downloader import DownloadError

_REPOSITORY = r"(?:(?P<kind>model|dataset|space)s/)?(?P<name>[\w.-]+/[\w.-]+)"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_NAME = rf"hf://{_REPOSITORY}(?:@{_REVISION})?(?:/(?P<member>.*))?"
_PAGE = rf"/{_REPOSITORY}(?:/(?:blob|resolve|raw|tree)/{_REVISION}(?:/(?P<member>.+))?)?/?"
_SITE = r"https?://(?:www\.)?(?:huggingface\.co|hf\.co)"
# Only names are known before the download.
_KINDS = {
    **dict.fromkeys((".pkl", ".pickle", ".safetensors"), Kind.NETWORKS),
    **dict.fromkeys((".pb", ".meta"), Kind.GRAPH),
    **dict.fromkeys((".zip", ".tar", ".tgz"), Kind.ZIP),
    ".pbtxt": Kind.TEXT_GRAPH,
    ".index": Kind.TABLE,
    ".ckpt": Kind.TABLE,
    ".npz": Kind.NPZ,
    ".npy": Kind.NPY,
}
_ALONE = (Kind.NETWORKS, Kind.ZIP, Kind.NPZ, Kind.NPY)
_TENSORFLOWS = (Kind.GRAPH, Kind.TEXT_GRAPH, Kind.TABLE, Kind.CHECKPOINT_DATA, Kind.STATE_FILE)


class HubName(NamedTuple):
    name: str
    kind: str
    revision: str | None
    member: str

    @property
    def title(self) -> str:
        """That of the repository."""
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"hf://{'' if self.kind == 'model' else f'{self.kind}s/'}{self.name}{revision}"


def parse(address: str) -> HubName | None:
    """From `hf://owner/name@revision/file`, or a link to the hub's site. `None` for other URLs."""
    if address.startswith("hf://"):
        if not (found := re.fullmatch(_NAME, address)):
            raise Error(
                f"{address} is no name on the hub. Write hf://owner/name[@revision][/file]."
            )
    else:
        link, endpoint = unquote(re.split("[?#]", address)[0]), _endpoint()
        found = re.fullmatch(_SITE + _PAGE, link)
        if not found and endpoint and re.search("/(blob|resolve|tree)/", link):
            found = re.fullmatch(re.escape(endpoint) + _PAGE, link)
        if not found:
            return None
    revision, member = found["revision"], archives.inside(found["member"] or "")
    return HubName(found["name"], found["kind"] or "model", revision and unquote(revision), member)


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


class HubFiles:
    """The local copy of one model in a repository. No other file is downloaded.

    With `with_config`, a model of `transformers` counts too, and `path` is then its folder.
    """

    def __init__(self, hub_name: HubName, wanted: Wanted, with_config: bool = False) -> None:
        self._hub_name, self._files, self._new = hub_name, list[Path](), list[Path]()
        try:
            with self._explained():
                member, names = self._choose(wanted, with_config)
                for name in names:
                    top = self._download(name)
        except Error:
            self.drop_if_bad()
            raise
        temporary_names[str(top)] = hub_name.title
        self.path = top / member

    def keep(self) -> None:
        """They are in the hub's cache already."""

    def drop_if_bad(self) -> None:
        """After a failure. Other programs share the cache, so what they can use is left alone."""
        for path in self._files:
            with suppress(OSError):
                if path in self._new or _flaw(path):
                    blob = path.parent / path.readlink() if path.is_symlink() else path
                    blob.unlink()
                    path.unlink(missing_ok=True)

    def _choose(self, wanted: Wanted, with_config: bool) -> tuple[str, list[str]]:
        """The path of the model in the repository, and the files that it needs."""
        member = self._hub_name.member
        if _kind(member) in _ALONE:
            return member, [member]
        names = self._listing()
        if with_config and (parts := _transformers_files(self._hub_name, names)):
            return member, parts
        top = self._listing_path()
        temporary_names[str(top)] = self._hub_name.title
        kinds = {top / name: _kind(name) for name in names}
        member = "/".join(archive_choice.find(top, member, kinds, wanted).relative_to(top).parts)
        if not (needed := _needed_for(member, names)):
            raise Error(f"{self._hub_name.title} has no file {member!r}. Check the name.")
        return member, needed

    def _listing_path(self) -> Path:
        return cache_folder("hub") / downloader.digest(f"{_endpoint()} {self._hub_name.title}")

    def _listing(self) -> list[str]:
        """The repository's files. They are noted, so that a name means the same when offline."""
        import huggingface_hub as hub

        name, options = self._hub_name.name, self._options()
        try:
            info: Any = hub.HfApi(endpoint=_endpoint()).repo_info(name, **options, timeout=30)
        except hub.errors.RevisionNotFoundError:
            raise
        except Exception as error:  # the types are those of whichever HTTP library it uses
            with suppress(OSError, ValueError):
                return json.loads(self._listing_path().read_text())
            with suppress(OSError, ValueError):  # another program may have fetched the repository
                top = Path(hub.snapshot_download(name, **options, local_files_only=True))
                if held := [each for each in top.rglob("*") if each.is_file()]:
                    return [each.relative_to(top).as_posix() for each in held]
            raise error
        names = [archives.inside(each.rfilename) for each in info.siblings or ()]
        with suppress(Error), atomic_write(self._listing_path()) as temporary:
            temporary.write_text(json.dumps(names))
        return names

    def _download(self, file: str) -> Path:
        """Returns the folder that stands for the repository."""
        import huggingface_hub as hub

        name, options = self._hub_name.name, self._options()
        cached = hub.try_to_load_from_cache(name, file, **options)
        path = Path(hub.hf_hub_download(name, file, **options, endpoint=_endpoint()))
        self._files.append(path)
        if str(path) != cached:
            self._new.append(path)
            if found := _flaw(path):
                title = f"{self._hub_name.title}/{file}"
                raise DownloadError(f"{title} is {found}. Check that file on the hub.")
        return path.parents[file.count("/")]

    def _options(self) -> dict[str, Any]:
        return {"repo_type": self._hub_name.kind, "revision": self._hub_name.revision}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors, is_offline_mode

        title, member = self._hub_name.title, self._hub_name.member
        try:
            yield
        except Error:
            raise
        except errors.RepositoryNotFoundError:
            raise DownloadError(
                f"{title} does not exist, or is private or gated. Check the name; or get access, "
                "and set HF_TOKEN or run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise DownloadError(f"{title}: there is no such branch, tag or commit.") from None
        except errors.RemoteEntryNotFoundError:
            raise DownloadError(
                f"{title} has no file {member!r}. Leave the file out to see which models it has."
            ) from None
        except Exception as error:
            if is_offline_mode():
                problem = "it is not in the cache, and HF_HUB_OFFLINE is set. Unset that once"
            else:
                reason = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
                problem = f"{reason}. Check the connection, and HF_ENDPOINT and HF_TOKEN if set"
                if token := os.environ.get("HF_TOKEN", "").strip():
                    problem = problem.replace(token, "***")
            raise DownloadError(f"Cannot download {title}: {problem}.") from None


def _flaw(path: Path) -> str | None:
    with path.open("rb") as file:
        return downloader.flaw(file, path.name)


def _kind(name: str) -> Kind:
    name = posixpath.basename(name)
    if name == "checkpoint":
        return Kind.STATE_FILE
    ending = posixpath.splitext(uncompressed_name(name))[1].lower()
    return kind_by_name(name) or _KINDS.get(ending, Kind.UNKNOWN)


def _transformers_files(hub_name: HubName, names: list[str]) -> list[str]:
    folder = hub_name.member

    def matching(pattern: str) -> list[str]:
        found = fnmatch.filter(names, posixpath.join(folder, pattern))
        return [name for name in found if posixpath.dirname(name) == folder]

    if not matching("config.json"):
        return []
    if weights := matching("model*.safetensors"):
        return [*matching("*config.json"), *matching("model*.index.json"), *weights]
    if pickled := matching("pytorch_model*.bin"):
        raise Error(
            f"{hub_name.title} has only pickled weights ({pickled[0]}), and a Hugging Face model "
            "needs weights in safetensors. Choose a model or a revision that has model.safetensors."
        )
    return []


def _needed_for(member: str, names: list[str]) -> list[str]:
    """TensorFlow's files come with those that they may refer to."""
    if archive := [name for name in names if member.startswith(f"{name}/")]:
        return archive
    if member in names and _kind(member) not in _TENSORFLOWS:
        return [member]
    related = [name for name in names if _kind(name) in _TENSORFLOWS]
    prefix = re.sub(r"\.(meta|index|data-\d+-of-\d+|pb|pbtxt)$", "", member)
    own = [name for name in related if name == prefix or name.startswith(f"{prefix}.")]
    is_frozen = member.endswith(".pb") and not member.endswith("saved_model.pb")
    if is_frozen or {f"{prefix}.index", f"{prefix}.meta"} <= set(own):
        return own
    folder = posixpath.dirname(member) if own else member
    return [name for name in related if Path(name).is_relative_to(folder)]
