"""Finding the checkpoint that a path stands for. Every entry point asks `locate`."""

import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torchtfutil.base.errors import Error, as_named, listing, suggestion, warn
from torchtfutil.compat.formats.archive_choice import how_to_choose, kind_within
from torchtfutil.compat.formats.checkpoints import state_file
from torchtfutil.compat.formats.checkpoints.bundle import is_converted
from torchtfutil.compat.formats.file_kinds import (
    COMPRESSED_ENDINGS,
    MODEL_NOTES,
    Kind,
    identify,
    is_table,
    uncompressed_name,
)

_METAS = [f".meta{ending}" for ending in ("", *COMPRESSED_ENDINGS)]
_META = "|".join(map(re.escape, _METAS))
_MEMBER = re.compile(rf"(?s)(.+)(?:{_META}|\.index|\.collections|\.data-[\d?]{{5}}-of-[\d?]{{5}})")
_V1_SHARD = re.compile(r"(.+)-[\d?]{5}-of-(\d{5})", re.DOTALL)
_STEP = re.compile(r"(.*)-(\d+)(\.ckpt)?", re.DOTALL)
SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
GRAPH_ENDINGS = (".meta", ".pb", ".pbtxt")
_ARRAY_FILES = (".npz", ".npy", ".safetensors")


@dataclass(frozen=True)
class Location:
    """A V2 `bundle`, V1 `shards`, or a single `file` of any format. `PREFIX.meta` is the graph."""

    kind: Literal["bundle", "shards", "file"]
    prefix: str
    shard_count: int = 0

    @property
    def path(self) -> str:
        """The path in the form that TensorFlow's reader takes."""
        if self.kind == "shards":
            return f"{self.prefix}-?????-of-{self.shard_count:05d}"
        return self.prefix

    @property
    def name(self) -> str:
        return os.path.basename(self.prefix)

    @property
    def is_converted(self) -> bool:
        return self.kind == "bundle" and is_converted(self.prefix)

    def shards(self) -> list[Path]:
        count = self.shard_count
        return [Path(f"{self.prefix}-{number:05d}-of-{count:05d}") for number in range(count)]


def step(name: str) -> int | None:
    numbered = _STEP.fullmatch(name)
    return int(numbered[2]) if numbered else None


def series(name: str) -> tuple[str, bool]:
    """The name without its step number, and whether it had one."""
    numbered = _STEP.fullmatch(name)
    return (numbered[1], True) if numbered else (name, False)


def model(name: str) -> str:
    """Wider than `series`: `gan`, `gan.ckpt` and `gan.ckpt-100` are all the model `gan`."""
    return series(name)[0].removesuffix(".ckpt")


def split_name(path: str | Path) -> tuple[str, str]:
    """The stem and the ending of a file's name, whether or not `.gz` follows them."""
    stem, ending = os.path.splitext(uncompressed_name(os.path.basename(path)))
    return stem, ending.lower()


def meta_of(prefix: str) -> Path | None:
    return next((Path(prefix + end) for end in _METAS if os.path.isfile(prefix + end)), None)


def is_saved_model_file(path: str | Path) -> bool:
    """Whether it is one of the files that stand for their folder."""
    return "".join(split_name(path)) in (*SAVED_MODELS, *MODEL_NOTES)


def path_text(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise Error(f"Expected the path of a checkpoint, not a {type(path).__name__}.")
    text = os.path.expanduser(os.fsdecode(path))
    if re.match(r"[a-z][a-z0-9]+://", text):
        raise Error(f"{text} is a URL. Only paths on this machine are read and written.")
    if not text or "\0" in text:
        raise Error(f"{text!r:.100} is not a path. Wrap a file's bytes in io.BytesIO.")
    return text


def locate(path: Any) -> Location:
    """From a prefix, any file of a checkpoint, a state file, or a folder or SavedModel."""
    text = path_text(path)
    folder, name = os.path.split(text)
    if name and os.path.isfile(f"{text}.index"):
        return Location("bundle", text)
    if os.path.isdir(text):
        return _in_folder(text)
    if os.path.isfile(text):
        if is_saved_model_file(name):
            return _in_folder(folder)
        # TensorFlow's `latest_filename` gives state files other names, and so does Notepad.
        if name == state_file.NAME or identify(Path(text)).kind is Kind.STATE_FILE:
            return _in_folder(folder, text)
    if found := _named(folder, name):
        return found
    if member := _MEMBER.fullmatch(name):
        name = member[1]
    beside = names_in(folder)
    parts = [each for each in beside if (m := _MEMBER.fullmatch(each)) and m[1] == name]
    if parts and all(split_name(each)[1] == ".meta" for each in parts):
        # With only model.meta there, `model` may mean the run model-100, model-200.
        is_run = any(series(each.name) == (name, True) for each in checkpoints_in(folder))
        if split_name(text)[1] == ".meta" or (is_run and not member):
            return for_graph(os.path.join(folder, parts[0]))
    if parts:
        raise Error(
            f"{os.path.join(folder, name)}.index is missing, and {listing(parts)} cannot be read "
            "without it. Copy or download all the files of the checkpoint."
        )
    if os.path.exists(text):  # such as a pipe
        return Location("file", text)
    known = [each.name for each in checkpoints_in(folder)]
    hint = suggestion(name, known) or (f" Its folder has {listing(known)}." if known else "")
    raise Error(f"Cannot read {text}: No such file or checkpoint.{hint or ' Check the path.'}")


def for_graph(path: str) -> Location:
    """The checkpoint of the same name, or else the latest that can belong to the graph."""
    folder, (stem, ending) = os.path.dirname(path), split_name(path)
    present = checkpoints_in(folder)
    if any(each.name == stem for each in present) and (own := _named(folder, stem)):
        return own
    current = current_in(folder)
    if not (present or current):
        raise Error(
            f"{path} has no checkpoint in its folder. Put the checkpoint's files there, or name it "
            "with load_graph's checkpoint= (--checkpoint)."
        )
    related = [each for each in present if model(each.name) == model(stem)]
    others = {model(each.name) for each in present} - {model(stem)}
    if related and others and not (current and _can_follow(current, stem)):
        _warn_if_ignored(os.path.join(folder, state_file.NAME))
        chosen = _newest(_originals(related), folder, "")
    else:
        chosen = _in_folder(folder)
    if ending == ".meta":
        if not _stands_for(stem, chosen):
            raise Error(
                f"{path} is the graph of a checkpoint that is gone. To use {chosen.path}, pass "
                "that, or give it to load_graph as checkpoint= (--checkpoint)."
            )
        warn(f"{path} has no checkpoint of the same name. Using {chosen.path}.")
    return chosen


def _stands_for(graph: str, location: Location) -> bool:
    """Whether a .meta file without a checkpoint of its own may take this one.

    The graph of a deleted step still serves later steps that have no graph of their own.
    """
    if model(graph) != model(location.name):
        return model(graph) == graph or not _has_graph(location)
    ours, theirs = step(graph), step(location.name)
    is_later = ours is None or theirs is None or theirs > ours
    return ours is None or (is_later and not meta_of(location.prefix))


def _can_follow(location: Location, graph: str) -> bool:
    """Whether it is a step of the graph's model, or a save such as `best` without a graph."""
    is_stray = step(location.name) is None and not _has_graph(location)
    return is_stray or model(location.name) == model(graph)


def _has_graph(location: Location) -> bool:
    """Whether any step of its model has a .meta file."""
    stems = map(split_name, names_in(os.path.dirname(location.prefix)))
    return any(end == ".meta" and model(stem) == model(location.name) for stem, end in stems)


def _named(folder: str, name: str) -> Location | None:
    """The checkpoint with this prefix or member."""
    member = _MEMBER.fullmatch(name)
    for stem in [name, member[1]] if member else [name]:
        if os.path.isfile(os.path.join(folder, f"{stem}.index")):
            return Location("bundle", os.path.join(folder, stem))
    stem = member[1] if member else name
    shard = _V1_SHARD.fullmatch(stem)
    if not shard and os.path.isfile(os.path.join(folder, stem)):
        return Location("file", os.path.join(folder, stem))
    stem = shard[1] if shard else stem
    found = [m for each in names_in(folder) if (m := _V1_SHARD.fullmatch(each)) and m[1] == stem]
    counts = {int(m[2]) for m in found if not shard or m[2] == shard[2]} - {0}
    if len(counts) > 1:
        names = listing(m[0] for m in found)
        raise Error(f"{stem} in {folder or '.'} is sharded in several ways. Pass one of {names}.")
    if counts:
        return Location("shards", os.path.join(folder, stem), counts.pop())
    # macOS stores an accent apart from its letter.
    other = {unicodedata.normalize(form, name) for form in ("NFC", "NFD")} - {name}
    composed = unicodedata.normalize("NFC", stem)
    if other:
        for each in checkpoints_in(folder):
            if unicodedata.normalize("NFC", each.name) == composed:
                return each
    return None


def names_in(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder or ".") if not name.startswith("._"))
    except (OSError, ValueError):
        return []


def graphs_in(folder: Path) -> list[Path]:
    """By their endings, but without label maps, and without compressed copies of the others."""
    names = set(names_in(str(folder)))
    copies = {name + ending for name in names for ending in COMPRESSED_ENDINGS}
    others = sorted(names.difference(MODEL_NOTES, copies))
    named = [folder / name for name in others if split_name(name)[1] in GRAPH_ENDINGS]
    return [each for each in named if each.is_file() and not _is_other_text(each)]


def _is_other_text(path: Path) -> bool:
    return split_name(path)[1] == ".pbtxt" and kind_within(path) is Kind.TEXT


def has_only_graphs(folder: str) -> bool:
    has_variables = _array_files(folder) or checkpoints_in(folder)
    return not has_variables and bool(graphs_in(Path(folder))) and not current_in(folder)


def _array_files(folder: str) -> list[str]:
    return [name for name in names_in(folder) if name.lower().endswith(_ARRAY_FILES)]


def checkpoints_in(folder: str) -> list[Location]:
    """TensorFlow's checkpoints directly in a folder."""
    found: dict[Location, None] = {}
    for name in names_in(folder):
        path = os.path.join(folder, name)
        if not os.path.isfile(path):
            continue
        if name.endswith(".index"):
            found[Location("bundle", path.removesuffix(".index"))] = None
        elif _MEMBER.fullmatch(name) or not is_table(Path(path)):
            continue
        elif shard := _V1_SHARD.fullmatch(name):
            found[Location("shards", os.path.join(folder, shard[1]), int(shard[2]))] = None
        else:
            found[Location("file", path)] = None
    return list(found)


def current_in(folder: str, state: str | None = None) -> Location | None:
    """What the folder's state file names, if that is there. A name in a code page is an error."""
    state = state or os.path.join(folder, state_file.NAME)
    if not (entries := state_file.read_state(Path(state))):
        return None
    found, text = _listed(folder, entries[0]), entries[0][0]
    if not found and ("\ufffd" in text or re.search("[\udc80-\udcff]", last_part(text))):
        raise Error(
            f"{state} names {text!r} in another encoding than UTF-8, probably a code page of "
            "Windows. Correct that name and save the file as UTF-8, or pass the checkpoint's own "
            "path."
        )
    return found


def _warn_if_ignored(state: str) -> None:
    if os.path.isfile(state) and not state_file.read_state(Path(state)):
        warn(f"{state} cannot be read or names no checkpoint, so it was ignored.")


def _originals(found: list[Location]) -> list[Location]:
    """Leaves out converted copies, unless there is nothing else: they are no steps of the run."""
    return [each for each in found if not each.is_converted] or found


def _in_folder(folder: str, state: str | None = None) -> Location:
    variables = os.path.join(folder, "variables", "variables")
    if state is None and os.path.isfile(f"{variables}.index"):
        return Location("bundle", variables)
    state = state or os.path.join(folder, state_file.NAME)
    if found := current_in(folder, state):
        return found
    if os.path.isfile(state) and is_table(Path(state)):  # a V1 checkpoint called `checkpoint`
        return Location("file", state)
    _warn_if_ignored(state)
    candidates = _originals(checkpoints_in(folder))
    if entries := state_file.read_state(Path(state)):
        gone = last_part(entries[0][0])
        shard = _V1_SHARD.fullmatch(gone)
        run = series(shard[1] if shard else gone)
        related = [each for each in candidates if series(each.name) == run]
        older = (each for entry in entries[1:] if (each := _listed(folder, entry)))
        chosen = None if related else next(older, None)
        chosen = chosen or _newest(
            related or candidates, folder, f"{state} names {gone!r}, which is gone. "
        )
        warn(f"{state} names {gone!r}, which is gone. Using {chosen.name!r}, the newest there is.")
        return chosen
    is_saved_model = any(name in SAVED_MODELS for name in names_in(folder))
    if not candidates and not is_saved_model:
        candidates = [Location("file", os.path.join(folder, name)) for name in _array_files(folder)]
    chosen = _newest(candidates, folder, "")
    if len(candidates) > 1:
        warn(f"No state file says which checkpoint is current. Using the newest, {chosen.prefix}.")
    return chosen


def _listed(folder: str, spellings: Iterable[str]) -> Location | None:
    """The checkpoint that an entry of a state file names.

    An absolute path is tried last: in a copied folder, it leads back to the original.
    """
    for text in spellings:
        path = text.replace("\\", "/")
        inner, name = os.path.split(path)
        is_absolute = path.startswith("/") or path[1:2] == ":"
        if "\ufffd" in inner and not is_absolute:
            continue  # a checkpoint of that name beside the state file may be another one
        places = [folder, inner] if is_absolute else [os.path.join(folder, inner), folder]
        for place in places if name and "\0" not in path else []:
            if not _leaves_archive(folder, place) and (found := _named(place, name)):
                return found
    return None


def _leaves_archive(folder: str, place: str) -> bool:
    """What lies outside an unpacked archive is not what its author meant."""
    place = os.path.normpath(place)
    return as_named(folder) != folder and as_named(place) == place


def last_part(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _newest(candidates: list[Location], folder: str, context: str) -> Location:
    title = folder or "."
    if not candidates:
        raise Error(f"{context}{title} holds no checkpoint. {_advice(folder)}")
    by_step = sorted(candidates, key=lambda each: step(each.name) or 0)
    newest = {series(each.name): each for each in by_step}
    if len(newest) > 1:
        names = listing((each.name for each in newest.values()), 20)
        advice = how_to_choose(by_step[-1].path)
        raise Error(f"{context}{title} holds unrelated checkpoints: {names}. {advice}")
    return by_step[-1]


def _advice(folder: str) -> str:
    names = names_in(folder)
    if any(name in SAVED_MODELS for name in names):
        return "It is a SavedModel without variables/variables.index; it may have only constants."
    if parts := [name for name in names if _MEMBER.fullmatch(name)]:
        return f"The .index file that belongs with {listing(parts)} is missing."
    inner = [name for name in names if os.path.isdir(os.path.join(folder, name))]
    return f"Try one of its folders: {listing(inner)}." if inner else "Check the path."
