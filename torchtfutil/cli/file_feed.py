"""How `apply` puts files into a network."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import STRING
from torchtfutil.base.errors import Error, listing
from torchtfutil.cli import (
    image_io,
    value_ranges,
)
from torchtfutil.cli.input_groups import Group
from torchtfutil.cli.string_files import StringInput
from torchtfutil.cli.value_ranges import Range
from torchtfutil.network.network import Network

#: By the kind of file that a string input takes, the further files of a folder that it gets.
_ENDINGS = {"WAV": ".wav", "other": "", "": ""}


class FileFeed:
    """A network, with its fixed inputs and arguments. Only the files change between calls."""

    def __init__(
        self, net: Network, fixed: dict[int, Any], kwargs: dict[str, Any], resize: bool
    ) -> None:
        self.net, self.fixed, self.kwargs, self.resize = net, fixed, kwargs, resize
        self.slots = _file_inputs(net, fixed)
        self.strings = {i: StringInput.of(net, i) for i in self.slots if _is_string(net, i)}
        self.has_floats = any(net.input_templates[i].dtype.is_floating_point for i in self.slots)
        self.takes_only_strings = self.slots == list(self.strings)
        self.endings = [_ENDINGS[x.kind] for x in self.strings.values() if x.kind in _ENDINGS]
        if resize and self.takes_only_strings:
            raise Error(
                f"{net.name} decodes the files itself, so --resize cannot scale them. Leave it "
                "out, or name a tensor after the decoder with --input."
            )

    def pictures_in(self, group: Group) -> list[int]:
        """The places of the files that go in as pictures, decoded or not."""
        return [
            place
            for place, (index, path) in enumerate(zip(self.slots, group, strict=True))
            if not image_io.is_array(path)
            if index not in self.strings or self.strings[index].takes_pictures
        ]

    def decoded_in(self, group: Group) -> list[Path]:
        """The pictures that are decoded here, and not by the graph."""
        return [group[i] for i in self.pictures_in(group) if self.slots[i] not in self.strings]

    def read(self, group: Group) -> list[np.ndarray]:
        return [self._content(*each) for each in zip(self.slots, group, strict=True)]

    def _content(self, index: int, path: Path) -> np.ndarray:
        template = self.net.input_templates[index]
        if image_io.is_array(path):
            return image_io.read_array(path, template)
        if index in self.strings:
            return self.strings[index].filled(image_io.read_bytes(path))
        return image_io.read_picture(path, template, self.resize)

    def run(self, group: Group, contents: list[np.ndarray], span: Range | None) -> list[np.ndarray]:
        """A network with a fixed batch size gets copies of one image; we keep the first result."""
        net, values, copies = self.net, dict(self.fixed), 1
        for index, path, array in zip(self.slots, group, contents, strict=True):
            template = net.input_templates[index]
            rows = next(iter(template.shape), None) or 1
            if array.dtype == object:
                copies = max(copies, rows)
            elif span and not image_io.is_array(path):
                is_lone_integer = self.has_floats and not template.dtype.is_floating_point
                array = image_io.as_input(
                    array, template, value_ranges.BYTES if is_lone_integer else span
                )
            if array.shape[:1] == (1,) and rows > 1 and array.ndim > 3:
                array, copies = np.repeat(array, rows, 0), rows
            values[index] = array
        torch.manual_seed(0)
        try:
            given = map(values.get, range(net.num_inputs))
            results = net.run(*given, return_as_list=True, **self.kwargs)
        except Error as error:
            raise Error(f"{listing(map(str, group))}: {error}") from error
        results = [np.array(y, object) if isinstance(y, bytes) else y for y in results]
        return [y[:1] if copies > 1 and y.shape[:1] == (copies,) else y for y in results]


def _is_string(net: Network, index: int) -> bool:
    return net.input_templates[index].dtype == STRING


def _file_inputs(net: Network, fixed: dict[int, Any]) -> list[int]:
    """The positions of the inputs that files fill. Labels of no width need nothing."""
    shapes = {i: s for i, s in enumerate(net.input_shapes) if i not in fixed and 0 not in s}
    slots = [
        i
        for i, shape in shapes.items()
        if (StringInput.of(net, i).kind if _is_string(net, i) else len(shape) > 2)
    ] or list(shapes)[:1]
    if others := [i for i in shapes if i not in slots]:
        names = [net.input_names[i] for i in others]
        example = f"{names[0]}=1"
        if _is_string(net, others[0]):
            example = StringInput.of(net, others[0]).setting(names[0], "a")
        raise Error(f"{net.name} also needs {listing(names)}. Give values, as in --set {example}.")
    if not slots:
        raise Error(f"{net.name} has no input left for the files. Name one with --input.")
    return slots
