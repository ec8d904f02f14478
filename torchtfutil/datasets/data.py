"""The training set: opening it, fitting it to the networks, and streaming each rank's share."""

import functools
import zipfile
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchtfutil.base.errors import Error, counted, listing, warn, whole_number
from torchtfutil.compat.formats.file_kinds import PLACEHOLDERS, Kind, identify
from torchtfutil.datasets import image_arrays
from torchtfutil.datasets.fitting import Fit, Shape, as_fit
from torchtfutil.datasets.image_arrays import NumpyImages, RecordImages
from torchtfutil.datasets.image_files import ImageFiles
from torchtfutil.datasets.image_sets import ImageSet, Source, chosen_rows

Batch = tuple[np.ndarray, np.ndarray]  # bytes [rows, channels, height, width], and labels


def open_images(
    path: Path,
    wanted: Shape | None,
    fit: str = Fit.CROP,
    max_images: int | None = None,
    seed: int = 0,
) -> ImageSet:
    """`wanted` is the (channels, height, width) to fit to. `seed` chooses the `max_images`."""
    wanted = None if wanted is None else tuple(wanted)
    most = None if max_images is None else whole_number(max_images, "--max-images", 1)
    try:
        images = _kind_of(path)(path, wanted)
    except (OSError, zipfile.BadZipFile, ValueError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        where = getattr(error, "filename", None) or path
        raise Error(f"Cannot read the training set {where}: {reason}. Check --data.") from error
    if not len(images):
        raise Error(f"{path} holds no images. Check the path.")
    return ImageSet(images, chosen_rows(images, most, seed), wanted, as_fit(fit))


def _kind_of(path: Path) -> type[Source]:
    if path.is_dir():
        return RecordImages if image_arrays.record_files(path) else ImageFiles
    path.stat()  # raises an OSError that says what is wrong with the path
    found = identify(path)
    if image_arrays.is_record_file(path) and found.kind not in PLACEHOLDERS:
        return RecordImages
    if found.kind in (Kind.NPY, Kind.NPZ):
        return NumpyImages
    if found.kind in (Kind.ZIP, Kind.POSSIBLE_NPZ):
        return NumpyImages if path.suffix.lower() == ".npz" else ImageFiles
    advice = "Pass a folder, or a zip, .npy, .npz or .tfrecords file."
    raise Error(f"{path} {found.complaint('a training set', advice)}")


def read_labels(images: ImageSet, file: Path | None, width: int | None = None) -> np.ndarray:
    """A class number for each image, or a row of values for each, for networks of this `width`."""
    return all_labels(images.source, file, width)[images.rows]


def has_labels(images: Source) -> bool:
    labels = images.labels()
    return labels is not None and labels.size > 0


def all_labels(images: Source, file: Path | None, width: int | None = None) -> np.ndarray:
    """`read_labels`, with those of the images that were not chosen."""
    if file is not None and isinstance(images, ImageFiles):
        images.require_one_order()
    labels = images.labels() if file is None else image_arrays.read_array(file)
    where = file or images.path
    if labels is None or labels.size == 0:
        way = (
            "Put each class in a sub-folder, or pass" if isinstance(images, ImageFiles) else "Pass"
        )
        raise Error(f"The networks take labels, and {where} has none. {way} --labels FILE.npy.")
    if labels.dtype.kind not in "biuf" or labels.ndim not in (1, 2) or len(labels) != len(images):
        raise Error(
            f"The labels of {where} are {labels.dtype} of shape {list(labels.shape)}. There must "
            f"be a number or a row of numbers for each of {counted(len(images), 'image')}."
        )
    if not np.isfinite(labels).all():
        raise Error(f"Some labels of {where} are not finite. Mend or remove them.")
    if labels.shape[1:] == (1,) and labels.dtype.kind in "iu" and width != 1:
        labels = labels[:, 0]  # a column of class numbers, as Keras stores them
    if labels.ndim == 2:
        return labels
    if (labels < 0).any() or (labels % 1).any():
        raise Error(f"The labels of {where} must be class numbers from 0, or rows of values.")
    return labels.astype(np.int64)


def label_width(labels: np.ndarray) -> int:
    return labels.shape[1] if labels.ndim == 2 else int(labels.max()) + 1


def is_one_hot(rows: np.ndarray) -> bool:
    return bool((np.count_nonzero(rows, axis=1) == 1).all() and (rows.sum(1) == 1).all())


@dataclass
class TrainingSet:
    """`width` is the networks' label width, or `None` if they take a class number.

    `limit` is the number of classes, if that is known. `choice_seed` has chosen the images.
    """

    images: ImageSet
    labels: np.ndarray | None
    width: int | None
    seed: int
    limit: int | None = None
    choice_seed: int = 0

    def __post_init__(self) -> None:
        labels = self.labels
        if labels is None:
            return
        if labels.ndim == 2 and self.width is None:
            self.labels = labels = self._classes(labels)
        elif labels.ndim == 2 and labels.shape[1] != self.width and is_one_hot(labels):
            self.labels = labels = labels.argmax(1)
        limit = self.limit if self.width is None else self.width
        if limit is not None and (
            label_width(labels) > limit or labels.shape[1:] not in ((), (limit,))
        ):
            raise Error(
                f"The labels of {self.images.path} have width {label_width(labels)}, but the "
                f"networks take width {limit}. Relabel the images, or use other networks."
            )

    def _classes(self, rows: np.ndarray) -> np.ndarray:
        if rows.shape[1] == 1 and (rows >= 0).all() and not (rows % 1).any():
            return rows[:, 0].astype(np.int64)
        if not is_one_hot(rows):
            raise Error(
                f"The networks take a class number, but the labels of {self.images.path} are rows "
                "that do not each mark one class. Give class numbers, or use other networks."
            )
        return rows.argmax(1)

    def identity(self) -> dict[str, Any]:
        """What a snapshot records of the set, for a resumed run to compare."""
        count = len(self.images.source)
        return {"count": count, "classes": self._class_names(), "choice_seed": self.choice_seed}

    def go_on_from(self, identity: dict[str, Any], has_label_file: bool) -> None:
        """A resumed run keeps the numbers of its classes, unless --labels gives others."""
        source, classes, count = self.images.source, identity["classes"], identity["count"]
        has_own_labels = self.labels is not None and not has_label_file
        if classes and has_own_labels and isinstance(source, ImageFiles):
            self.labels = source.numbered_as(classes, np.asarray(self.labels), self.images.rows)
        if len(source) != count:
            warn(f"The run had {count} images and now has {len(source)}; the order changes.")

    def description(self) -> list[str]:
        """Lines on how many images and classes there are, and on what was done to them."""
        images, labels, names = self.images, self.labels, self._class_names()
        count, kinds = counted(len(images.source), "image"), "no labels are used"
        if len(images) < len(images.source):
            count = f"{len(images)} of {count}"
        if (classes := self.classes()) is not None:
            sizes = zip(*np.unique(classes, return_counts=True), strict=True)
            parts = [f"{n}{f' {names[n]}' if names else ''}: {size}" for n, size in sizes]
            kinds = f"{len(parts)} class{'es' * (len(parts) > 1)} ({listing(parts, 10)})"
        elif labels is not None:
            kinds = f"labels of {counted(labels.shape[1], 'value')}"
        return [f"Data: {count} in {images.path}; {kinds}.", images.description()]

    def classes(self) -> np.ndarray | None:
        """Each image's class number, or `None` if the labels are no classes."""
        labels = self.labels
        if labels is None or labels.ndim == 1:
            return labels
        return labels.argmax(1) if is_one_hot(labels) else None

    def _class_names(self) -> list[str]:
        source = self.images.source
        has_names = self.labels is not None and isinstance(source, ImageFiles)
        return source.class_names if has_names else []  # type: ignore[union-attr]

    def batches(self, start: int, size: int, rank: int, ranks: int) -> Generator[Batch, None, None]:
        """This rank's rows of each batch from position `start`, read one batch ahead.

        The order depends on the seed alone, so a position is all the state that there is.
        """
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self.batch, range(start + rank, start + size, ranks))
            while True:
                batch, start = coming.result(), start + size
                coming = reader.submit(self.batch, range(start + rank, start + size, ranks))
                yield batch

    def batch(self, positions: range) -> Batch:
        count = len(self.images)
        rows = [int(_order(self.seed, each // count, count)[each % count]) for each in positions]
        return self.images.take(rows), self.labels_of(rows)

    def labels_of(self, rows: list[int]) -> np.ndarray:
        if self.labels is None:
            return np.zeros([len(rows), 0], np.float32)
        return self.encoded(self.labels[rows])

    def encoded(self, labels: np.ndarray) -> np.ndarray:
        if labels.ndim == 1 and self.width is not None:
            labels = labels[:, None] == np.arange(self.width)
        return labels.astype(np.float32)


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)
