"""How `apply` writes a network's results: as pictures, arrays, or the files that strings are."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchtfutil.base import picture_writer
from torchtfutil.base.errors import Error, warn
from torchtfutil.cli import (
    image_io,
    string_files,
    value_ranges,
)
from torchtfutil.cli.output_files import Outputs
from torchtfutil.cli.value_ranges import Range
from torchtfutil.network.network import Network

_KEEPING_VALUES = ("Identity", "Transpose", "Reshape", "Squeeze", "ExpandDims", "DepthToSpace")


@dataclass
class ResultWriter:
    net: Network
    folder: Path
    outputs: Outputs
    stated: Range | None  # by --out-range
    count: int = 0

    def write(self, results: list[np.ndarray], name: str, span: Range | None, is_lit: bool) -> None:
        """Without a `span`, no result is a picture. `is_lit` says that no input is black."""
        net = self.net
        for stem, result, op in zip(stems_of(net, name), results, last_ops_of(net), strict=True):
            if result.dtype == object:
                for file, data in string_files.files_in(result, stem):
                    self._save(image_io.write_bytes, data, file)
            elif span is None or (picture := image_io.as_picture(result)) is None:
                self._save(image_io.write_array, result, f"{stem}.npy")
            else:
                own = value_ranges.reachable(span, op, picture.dtype)
                own = self.stated if self.stated and picture.dtype != np.uint8 else own
                _check_picture(picture, own, stem, self.stated is not None, is_lit)
                self._save(
                    picture_writer.save_png, value_ranges.as_pixels(picture, own), f"{stem}.png"
                )

    def _save(self, write: Callable[[Any, Path], None], content: Any, name: str) -> None:
        """A PNG replaces any other. Other files replace only what this command wrote."""
        path = self.folder / name
        guarded = [] if path.suffix == ".png" else [path]
        self.outputs.check(guarded)
        write(content, path)
        self.outputs.record(guarded)
        self.count += 1


def _check_picture(
    picture: np.ndarray, span: Range, name: str, is_stated: bool, is_lit: bool
) -> None:
    """Refuses an output that would be clipped or blank, unless --out-range asked for that."""
    low, high = float(picture.min()), float(picture.max())
    if not np.isfinite([low, high]).all():
        raise Error(f"The output for {name} is not finite. Check --range and --set.")
    found = f"The output for {name} runs from {low:.3g} to {high:.3g}"
    advice = "Check --range, or give the outputs' black and white with --out-range."
    if value_ranges.outside(picture, span, 64) > 0.1:
        if not is_stated:
            raise Error(f"{found}, far outside {span[0]:g} to {span[1]:g}. {advice}")
        warn(f"{found}, far outside {span[0]:g} to {span[1]:g}, and was clipped.")
    # A network that takes 0 to 255 and gives 0 to 1 would yield a black picture.
    is_tiny = picture.dtype.kind == "f" and 0 < max(-low, high) < (span[1] - span[0]) / 128
    if is_tiny and not is_stated and span[1] > 2 and is_lit:
        raise Error(f"{found}, which is blank between {span[0]:g} and {span[1]:g}. {advice}")


def last_ops_of(net: Network) -> list[str | None]:
    """The op that makes each output's values, or None if the network is no graph."""
    extract = getattr(getattr(net.module, "function", None), "extract", None)
    if extract is None:
        return [None] * net.num_outputs
    graph = extract.graph
    return [graph[graph.source(ref, _KEEPING_VALUES).node].op for _, ref in extract.outputs]


def stems_of(net: Network, stem: str) -> list[str]:
    """The names of the files for each output, without their endings."""
    if net.num_outputs == 1:
        return [stem]
    names = [re.sub(r"\W+", "_", name)[-60:] for name in net.output_names]
    is_distinct = len({name.casefold() for name in names}) == len(names)
    return [f"{stem}.{name if is_distinct else index}" for index, name in enumerate(names)]
