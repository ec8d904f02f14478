"""Runs a test card through a network, so that `value_ranges` can tell its black and white."""

from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import STRING
from torchtfutil.base.errors import Error
from torchtfutil.cli import (
    image_io,
    string_files,
    value_ranges,
)
from torchtfutil.cli.file_feed import FileFeed
from torchtfutil.cli.input_groups import Group
from torchtfutil.cli.result_files import last_ops_of
from torchtfutil.cli.value_ranges import Range, Sample


def find_ranges(feed: FileFeed, group: Group, stated: Range | None) -> tuple[Range, Range | None]:
    """Runs a test card to find the input and output ranges. The second is None if it is implied."""
    kinds = {each.dtype for each in feed.net.output_templates}
    if not feed.has_floats and (stated or kinds <= {torch.uint8, STRING}):
        return value_ranges.BYTES, stated
    contents, last_ops, sizes = feed.read(group), last_ops_of(feed.net), []
    for place in feed.pictures_in(group):
        reader = feed.strings.get(feed.slots[place])
        pixels = _values(contents[place].flat[0]) if reader else contents[place]
        if pixels is None:
            raise Error(f"{group[place]} is no PNG, JPEG, GIF or BMP file, or it is damaged.")
        sizes.append(pixels.shape[-3:-1])
        pixels = value_ranges.card(*pixels.shape[-3:])
        contents[place] = reader.filled(reader.file_of(pixels)) if reader else pixels
    choices = value_ranges.choices(last_ops[0]) if feed.has_floats else [value_ranges.BYTES]
    tried = {span: list(map(_sample, feed.run(group, contents, span))) for span in choices}
    shown = [(i, each) for i, each in enumerate(tried[choices[0]]) if each is not None]
    if not feed.has_floats and all(each.values.dtype == np.uint8 for _, each in shown):
        return value_ranges.BYTES, stated
    if shown:
        index, first = shown[0]
        outputs: Any = {span: each[index] for span, each in tried.items()}
        if found := value_ranges.find(outputs, sizes[0], stated, last_ops[index]):
            taken, made = found
            usual = value_ranges.reachable(taken, last_ops[index], first.values.dtype)
            return taken, None if made == usual else made
    if feed.takes_only_strings:
        raise Error(
            f"No file records which values {feed.net.name} gives for black and white, and its "
            "output for a test picture leaves them in doubt. Add --out-range 0,1, --out-range "
            "-1,1, --out-range 0,255 or another."
        )
    raise Error(
        f"No file records which values {feed.net.name} takes for black and white, and its output "
        "for a test picture leaves them in doubt. Look up how it was trained, and add --range 0,1, "
        "--range -1,1, --range 0,255 or another."
    )


def _values(file: bytes) -> np.ndarray | None:
    return (string_files.decoded(file) or [None])[0]


def _sample(result: np.ndarray) -> Sample | None:
    """Of an output that is a picture, or the file of one."""
    values = _values(result.item()) if result.dtype == object and result.size == 1 else result
    picture = None if values is None else image_io.as_picture(values)
    return None if picture is None else Sample.of(picture)
