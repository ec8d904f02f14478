"""Which of the files that `apply` is given go into the network together."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchtfutil.base import picture_reader
from torchtfutil.base.errors import Error, counted, listing, printable
from torchtfutil.cli.image_io import is_array
from torchtfutil.datasets.file_trees import folded

Group = tuple[Path, ...]  # a file for each input
Words = tuple[tuple[int, str], ...]


def grouped(
    paths: list[Path], inputs: list[str], out: Path, endings: Sequence[str] = ()
) -> list[tuple[Path, Group]]:
    """The groups of input files, each with the file that its outputs are named after.

    `endings` are those of the files to take from a folder, besides pictures and arrays.
    """
    count, folders = len(inputs), [path for path in paths if path.is_dir()]
    if count == 1:
        files = (
            file
            for path in paths
            for file in (_inside(path, out, endings) if path in folders else [path])
        )
        return [(file, (file,)) for file in files]
    takes = f"The network takes {count} files at a time, for {listing(inputs)}"
    if not folders:
        return [(group[0], group) for group in _in_turn(paths, count, takes)]
    if len(paths) != count:
        raise Error(f"{takes}. Give it {count} folders, one for each; a file can stand for one.")
    columns = _aligned({folder: _inside(folder, out, endings) for folder in folders})
    return [
        (file, tuple(columns[path][row] if path in columns else path for path in paths))
        for row, file in enumerate(columns[folders[0]])
    ]


def _inside(folder: Path, out: Path, endings: Sequence[str]) -> list[Path]:
    """The pictures and arrays directly in a folder."""
    found, others = [], []
    for path in folder.iterdir():
        is_input = picture_reader.is_picture(path.name) or is_array(path)
        is_input = is_input or path.name.lower().endswith(tuple(endings))
        if path.is_dir():
            others += [] if path.resolve() == out.resolve() else [f"{path.name}/"]
        elif is_input and not picture_reader.is_hidden(path.name):
            found.append(path)
        else:
            others.append(path.name)
    picture_reader.name_left_out(folder, others)
    if not found:
        wanted = "files that the network takes" if endings else "images or .npy arrays"
        raise Error(f"{folder} holds no {wanted}. Check the path.")
    return sorted(found, key=lambda path: (_words(path), path.name))


def _aligned(columns: dict[Path, list[Path]]) -> dict[Path, list[Path]]:
    """Sorts each folder's files so that partners share a position: by name, as near1 goes with
    far1, or in order if the names have nothing in common.
    """
    marks = {folder: _marks(files) for folder, files in columns.items()}
    ordered = [sorted(each.values()) for each in marks.values()]
    if all(each == ordered[0] for each in ordered):
        return {folder: sorted(each, key=each.__getitem__) for folder, each in marks.items()}
    stems = {folder: {file: _words(file) for file in files} for folder, files in columns.items()}
    lone = _without_partner(list(stems.values())) or _without_partner(list(marks.values()))
    if lone or len({*map(len, ordered)}) > 1:
        held = listing(
            f"{folder} holds {counted(len(each), 'file')}" for folder, each in marks.items()
        )
        which = f", and nothing goes with {listing(map(str, lone))}" if lone else ""
        raise Error(f"{held}{which}. Give each folder the same names or numbers.")
    for group in zip(*columns.values(), strict=True):
        print(printable(f"Going by order: {' with '.join(map(str, group))}"))
    return columns


def _without_partner(columns: list[dict[Path, Words]]) -> list[Path]:
    """The files whose name is missing from some folder. Empty if no folders share a name."""
    names = [set(each.values()) for each in columns]
    if not any(a & b for a, b in itertools.combinations(names, 2)):
        return []
    shared = set.intersection(*names)
    return [file for each in columns for file, name in each.items() if name not in shared]


def _marks(files: list[Path]) -> dict[Path, Words]:
    """The words of each name, without the prefix and suffix that all the names share."""
    names = [_words(file) for file in files]
    for _ in ("start", "end"):
        places = zip(*names, strict=False)
        shared = len(list(itertools.takewhile(lambda words: len({*words}) == 1, places)))
        names = [name[shared:][::-1] for name in names]
    return dict(zip(files, names, strict=True))


def _words(file: Path) -> Words:
    """The numbers and words of a name, in a form that sorts 2 before 10."""
    found = re.findall(r"(\d+)|([^\W\d_]+)", folded(file.stem))
    return tuple((int(number), "") if number else (-1, word) for number, word in found)


def _in_turn(files: list[Path], count: int, takes: str) -> list[Group]:
    """Splits files into consecutive groups. Refuses a list that may be sorted by input instead."""
    if len(files) % count:
        raise Error(f"{takes}, but there are {len(files)}.")
    groups = [tuple(files[start : start + count]) for start in range(0, len(files), count)]
    if len(groups) > 1 and _has_runs(files, count) and not _are_related(groups):
        raise Error(
            f"{takes}, and it is unclear whether {listing(map(str, groups[0]))} belong together. "
            f"Give one folder for each input, or only {count} files."
        )
    return groups


def _has_runs(files: list[Path], count: int) -> bool:
    """Whether the files may come from `count` shell patterns, such as near/* or *_far.png."""
    names = [_words(file) for file in files]
    traits: list[list[Any]] = [
        [file.parent for file in files],
        [file.suffix for file in files],
        [name[:1] for name in names],
        [name[-1:] for name in names],
        [[word for _, word in name] for name in names],
    ]
    return any(len(list(itertools.groupby(each))) == count for each in traits)


def _are_related(groups: list[Group]) -> bool:
    """Whether each input has a folder of its own, or each group a number of its own."""
    folders = [{file.parent for file in column} for column in zip(*groups, strict=True)]
    numbers = [{tuple(n for n, word in _words(file) if not word) for file in g} for g in groups]
    return any(
        all(len(each) == 1 for each in marks) and len(set().union(*marks)) == len(marks)
        for marks in (folders, numbers)
    )
