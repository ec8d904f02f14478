"""The chosen images of a folder, zip, array or TFRecord set, fitted to one shape."""

import gc
import math
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import xxhash
from torch.utils.data import DataLoader

from torchtfutil.base import picture_reader
from torchtfutil.base.errors import Error, counted, listing
from torchtfutil.base.progress import with_progress
from torchtfutil.datasets import fitting, image_cache
from torchtfutil.datasets.fitting import Change, Fit, Shape
from torchtfutil.datasets.image_arrays import NumpyImages, RecordImages
from torchtfutil.datasets.image_files import ImageFiles

Source = ImageFiles | NumpyImages | RecordImages

_FITTING_VERSION = 1  # raise it when a picture would be read or fitted to other pixels
#: Of a larger set of files, the images that have the right size are read where they are.
MOST_BYTES_COPIED = 2**30
LEAST_BYTES_FOR_WORKERS = 2**21  # of files; starting the workers takes longer than decoding less
_MOST_WORKERS = 16
_MODES = {1: "grey", 3: "RGB", 4: "RGBA"}
_FRAMINGS = {Fit.CROP: "cropped at the centre", Fit.PAD: "padded", Fit.STRETCH: "stretched"}
_CHANGES = {
    Change.SHRUNK: "scaled down",
    Change.ENLARGED: "scaled up",
    Change.TURNED: "turned upright",
    Change.MADE_GREY: "made grey",
    Change.MADE_COLOUR: "taken from grey",
    Change.MADE_OPAQUE: "put over white",
}


@dataclass(eq=False)
class ImageSet:
    """`rows` are the images' places in `source`. Without `wanted`, they keep their own shape.

    All are checked and fitted once, at the first `read` or `description`.
    """

    source: Source
    rows: np.ndarray
    wanted: Shape | None
    fit: Fit

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def path(self) -> Path:
        return self.source.path

    @cached_property
    def own_shapes(self) -> dict[Shape, str]:
        """Each shape that the images have before fitting, with the name of one that has it."""
        return self.source.shapes(self.rows)

    @cached_property
    def shape(self) -> Shape:
        if self.wanted is None and len(self.own_shapes) > 1:
            sizes = (f"{name} is {w}x{h}" for (_, h, w), name in self.own_shapes.items())
            raise Error(
                f"The images in {self.path} differ in size: {listing(sizes, 3)}. Say which size "
                "they are fitted to, with --resolution."
            )
        shape = self.wanted or next(iter(self.own_shapes))
        channels = 3 if isinstance(self.source, ImageFiles) else self.source.shape[0]
        fitting.require_convertible(channels, shape[0], f"The images in {self.path}")
        return shape

    def fitted_to(self, shape: Shape) -> "ImageSet":
        return replace(self, source=self.source.nearest_to(shape), wanted=tuple(shape))

    def fingerprint(self) -> str:
        """Changes with any chosen image, and with the shape and the fit. It decodes nothing.

        Labels are no part of it. A copy of the files, as on another machine, has another.
        """
        facts = _FITTING_VERSION, PIL.__version__, self.shape, self.fit.value, self.rows.tolist()
        return xxhash.xxh3_128_hexdigest(ascii((facts, self.source.stamp(self.rows))).encode())

    def description(self) -> str:
        """A sentence on the images' shape, and on what was done to them."""
        channels, height, width = self.shape
        form = f"{width}x{height} {_MODES.get(channels, f'with {channels} channels')}"
        entry = self._entry
        changes = entry.notes["change"] if entry else np.full(len(self), int(self._fitted(0)[1]))
        parts = []
        for change, words in {Change.REFRAMED: _FRAMINGS[self.fit], **_CHANGES}.items():
            if len(rows := self.rows[(changes & int(change)) > 0]):
                parts.append(f"{len(rows)} {words}")
                if change == Change.ENLARGED and isinstance(self.source, ImageFiles):
                    parts[-1] += f" ({listing(list(map(self.source.name, rows)), 3)})"
        return f"Fitted to {form}: {', '.join(parts)}." if parts else f"All are {form} already."

    def read(self, index: int) -> np.ndarray:
        """Bytes of `shape`."""
        kept = self._entry.read(index, math.prod(self.shape)) if self._entry else None
        return self._fitted(index)[0] if kept is None else kept.reshape(self.shape)

    def take(self, indices: Sequence[int]) -> np.ndarray:
        """Bytes of [rows, channels, height, width]. Threads decode what is not cached."""
        if not self._entry or (self._entry.notes["start"][indices] >= 0).all():
            return np.stack(list(map(self.read, indices)))
        with ThreadPoolExecutor(_cores()) as threads:
            return np.stack(list(threads.map(self.read, indices)))

    def _fitted(self, index: int) -> tuple[np.ndarray, Change]:
        picture = self.source.picture(int(self.rows[index]), keeps_alpha=self.shape[0] == 4)
        return fitting.fitted(picture, self.shape, self.fit)

    @cached_property
    def _entry(self) -> image_cache.Entry | None:
        source = self.source
        if isinstance(source, NumpyImages) and source.shape == self.shape:
            return None  # there is nothing to decode, and nothing can be damaged
        entry = image_cache.entry(self.fingerprint(), len(self), self._results)
        counts = zip(self.rows, entry.notes["frames"], strict=True)
        picture_reader.name_lost_frames(
            {self.path / source.name(row): int(count) for row, count in counts if count > 1}
        )
        return entry

    def _results(self) -> image_cache.Results:
        """Goes on after a damaged image, so that all are named at once."""
        faults = []
        for result in with_progress(self._outcomes(), len(self), "Fitting the images"):
            if isinstance(result, str):
                faults.append(result)
            elif not faults:
                yield result
        if faults := list(dict.fromkeys(faults)):
            more = f"\nThere are {counted(len(faults), 'such image')}." if len(faults) > 1 else ""
            raise Error("\n".join(faults[:20]) + more)

    def _outcomes(self) -> Iterator[Any]:
        """A forked worker imports nothing, so the caller's script needs no main guard."""
        if self.source.stored_bytes(self.rows) < LEAST_BYTES_FOR_WORKERS:
            return map(self._outcome, range(len(self)))
        workers = min(_cores(), len(self))
        if sys.platform != "linux" or multiprocessing.current_process().daemon:
            return self._outcomes_of_threads(workers)
        loader = DataLoader(
            range(len(self)),  # type: ignore[arg-type, var-annotated]
            batch_size=min(max(len(self) // (8 * workers), 1), 16),
            collate_fn=lambda indices: list(map(self._outcome, indices)),
            num_workers=workers,
            multiprocessing_context="fork",
            worker_init_fn=lambda _: gc.freeze(),  # a fork must not free CUDA tensors
            generator=torch.Generator(),  # so that the caller's random numbers stay the same
        )
        return (outcome for batch in iter(loader) for outcome in batch)

    def _outcomes_of_threads(self, count: int) -> Iterator[Any]:
        """Where forking is not safe. Pillow lets other threads run while it decodes."""
        indices = range(len(self))
        with ThreadPoolExecutor(count) as threads:
            for start in indices[:: 4 * count]:
                yield from threads.map(self._outcome, indices[start : start + 4 * count])

    def _outcome(self, index: int) -> tuple[bytes | None, int, int] | str:
        """One of `image_cache.Results`, or what is wrong with the image."""
        source, frames, is_kept = self.source, 1, False
        try:
            pixels, change = self._fitted(index)
            if isinstance(source, ImageFiles):
                header = source.header(int(self.rows[index]))
                frames, is_kept = header.frames, len(self) * pixels.size <= MOST_BYTES_COPIED
                change |= Change.TURNED * header.is_turned
                change |= Change.MADE_COLOUR * (header.is_grey and len(pixels) > 1)
                change |= Change.MADE_OPAQUE * (header.has_alpha and len(pixels) < 4)
        except Error as error:
            return str(error)
        is_kept = is_kept or bool(change & fitting.RESIZED)
        return pixels.tobytes() if is_kept else None, int(change), frames


def chosen_rows(source: Source, most: int | None, seed: int) -> np.ndarray:
    """Each image draws its lot from its name, so a new or lost file changes little of a choice."""
    if most is None or most >= len(source):
        return np.arange(len(source))
    names = (ascii((seed, source.name(row))).encode() for row in range(len(source)))
    lots = np.array(list(map(xxhash.xxh3_64_intdigest, names)), np.uint64)
    return np.sort(np.argsort(lots, kind="stable")[:most])


def _cores() -> int:
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(count, _MOST_WORKERS)
