"""The labels of image files: those of `dataset.json`, or else their sub-folders."""

import json
import posixpath
import zipfile
import zlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from torchtfutil.base import picture_reader
from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.datasets.file_trees import Archive, Folder, Tree, composed, folded, tidy

LABEL_FILE = "dataset.json"
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}


def is_label_file(name: str) -> bool:
    return posixpath.basename(name).lower() == LABEL_FILE and not picture_reader.is_hidden(name)


def listed_labels(tree: Tree, images: list[str]) -> np.ndarray | None:
    """The labels from all label files, or None. A file's names are relative to its folder."""
    files = sorted(filter(is_label_file, tree.names))
    if not files:
        return None
    where = listing(str(tree.path / file) for file in files)
    entries = [entry for file in files for entry in _entries(tree, file)]
    if not entries:
        raise Error(
            f"{where} says that the images have no labels. List them there, or delete it to take "
            "each sub-folder as a class."
        )
    known, spellings = set(images), defaultdict(list)
    for image in images:
        spellings[folded(image)].append(image)
    labels: dict[str, Any] = {}
    absent = []
    for name, label in entries:
        meant = [name] if name in known else spellings[folded(name)]
        if len(meant) != 1:
            absent.append(name)
        elif (first := labels.setdefault(meant[0], label)) is not label and first != label:
            raise Error(f"{where} gives {meant[0]} two labels, {first} and {label}. Remove one.")
    if missing := [image for image in images if image not in labels]:
        spare = f" It lists {listing(absent, 3)}, which cannot be found." if absent else ""
        is_garbled = isinstance(tree, Archive) and absent and not "".join(missing).isascii()
        advice = "If the zip garbles names, unpack it." if is_garbled else "Add or remove them."
        raise Error(f"{where} has no label for {listing(missing, 3)}.{spare} {advice}")
    if absent:
        warn(f"{where} lists files that are not among the images: {listing(absent, 100)}.")
    try:
        return np.array([labels[image] for image in images])
    except ValueError as error:
        raise Error(f"The labels in {where} differ in width. Give them all one.") from error


def folder_labels(tree: Tree, images: list[str]) -> tuple[np.ndarray | None, list[str]]:
    """Each image's class number, and the names of the classes. Numbered folders give no names."""
    folders, depth = sub_folders(images)
    _refuse_unread_labels(tree, images, depth)
    loose = [image for image, folder in zip(images, folders, strict=True) if not folder]
    if len(loose) == len(images):
        return None, []
    if loose:
        raise Error(f"In {tree.path}, no class's sub-folder holds {listing(loose, 3)}. Move them.")
    classes = sorted(set(folders))
    if {each.lower() for each in classes} <= _SPLITS:
        raise Error(
            f"The sub-folders of {tree.path} ({listing(classes)}) are no classes. Give --data one "
            "of them."
        )
    if not all(each.isascii() and each.isdigit() for each in classes):
        return np.searchsorted(classes, folders), classes
    if len(set(map(int, classes))) < len(classes):
        raise Error(
            f"Two sub-folders of {tree.path} have one number: {listing(classes)}. Join them."
        )
    return np.array(list(map(int, folders))), []


def sub_folders(images: list[str]) -> tuple[list[str], int]:
    """Each image's first folder below the common parent, or ""; and that parent's depth."""
    parents = [PurePosixPath(composed(image)).parent for image in images]
    depth = len(PurePosixPath(posixpath.commonpath(parents)).parts)
    return [(*each.parts, "")[depth] for each in parents], depth


def _refuse_unread_labels(tree: Tree, images: list[str], depth: int) -> None:
    """Sub-folders must not stand in for a label file that has the wrong name or place."""
    names = [n for n in tree.names if ".json" in n.lower() and n.count("/") <= depth]
    if isinstance(tree, Folder):
        with suppress(OSError):
            names += [f"../{n.name}" for n in (tree.path / "..").iterdir() if is_label_file(n.name)]
    bases = {folded(posixpath.basename(image)) for image in images}
    for name in names:
        try:
            listed = {folded(posixpath.basename(each)) for each, _ in _entries(tree, name)}
        except Error:  # it holds something else
            continue
        if listed & bases:
            raise Error(
                f"{tree.path / name} has labels for these images, but they are read only from "
                f"{Path(tree.path, LABEL_FILE)}. Put them there, or move the file away to take "
                "each sub-folder as a class."
            )


def _entries(tree: Tree, file: str) -> list[tuple[str, Any]]:
    """Each name, from the top of the tree, with its label."""
    try:
        with tree.open(file) as opened:
            text = opened.read()
    except (OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"Cannot read {tree.path / file}: {error}. Replace it.") from error
    try:
        members = json.loads(text, object_pairs_hook=list)  # a dict would drop repeated keys
        tables = [value for key, value in members if key == "labels"]
        if not tables:
            raise ValueError('it has no "labels"')
        folder = posixpath.dirname(file)
        pairs = (pair for table in tables for pair in table or ())
        return [(tidy(posixpath.join(folder, name)), label) for name, label in pairs]
    except (ValueError, TypeError) as error:
        raise Error(
            f'{tree.path / file} must read {{"labels": [["file.png", label], ...]}}, in UTF-8 '
            f"({error})."
        ) from error
