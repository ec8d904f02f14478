"""The files that stand for a graph's strings, in `apply` and `verify`."""

import base64
import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import JpegImagePlugin

from torchtfutil.base import picture_writer
from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.kernels import codec_kernels, picture_codecs
from torchtfutil.compat.kernels.string_values import strings
from torchtfutil.network.network import Network

# The kind of file that each op reads. Raw bytes and Examples have no kind that we could make.
_KINDS = {
    **dict.fromkeys(("DecodeImage", "DecodePng"), "PNG"),
    **dict.fromkeys(("DecodeJpeg", "DecodeAndCropJpeg", "ExtractJpegShape"), "JPEG"),
    "DecodeBmp": "BMP",
    "DecodeGif": "GIF",
    "DecodeWav": "WAV",
    **dict.fromkeys(("DecodeRaw", "DecodeCSV", "DecodeCompressed"), "other"),
    **dict.fromkeys(("ParseExample", "ParseExampleV2", "ParseSingleExample"), "other"),
}
_SUFFIXES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpg", b"GIF8": "gif", b"RIFF": "wav"}
_CPU = Context(None, torch.device("cpu"))
SUFFIXES = (*_SUFFIXES.values(), "txt", "bin")


@dataclass(frozen=True)
class StringInput:
    """How a graph reads one of its inputs. `kind` is empty if no decoder does."""

    shape: list[int | None]
    kind: str
    is_base64: bool

    @classmethod
    def of(cls, net: Network, index: int) -> "StringInput":
        extract: Any = net.module.function.extract  # type: ignore[union-attr]
        graph, start = extract.graph, list(extract.inputs.values())[index]
        users = graph.consumers()

        def onward(node: Any) -> list[str]:
            is_end = node.op in (*_KINDS, "Shape", "Size")
            return [] if is_end else [each.name for each in users[node.name]]

        ops = {node.op for node in graph.ordered([start.node], onward)}
        kind = next((kind for op, kind in _KINDS.items() if op in ops), "")
        return cls(net.input_shapes[index], kind, "DecodeBase64" in ops)

    @property
    def takes_pictures(self) -> bool:
        return self.kind in picture_codecs.MARKS

    def filled(self, data: bytes, rows: int = 1) -> np.ndarray:
        """The input's value, with this file in each place."""
        array = np.empty([size or rows for size in self.shape], object)
        array.fill(base64.urlsafe_b64encode(data) if self.is_base64 else data)
        return array

    def setting(self, name: str, text: str | bytes) -> str:
        """An example of a value for --set, quoted for a shell."""
        return f'"{name}={np.full([size or 1 for size in self.shape], text).tolist()!r}"'

    def file_of(self, pixels: np.ndarray) -> bytes:
        """A file that the graph can decode. For sound, the first channel gives the samples."""
        if self.kind == "WAV":
            sound = torch.from_numpy(pixels[..., 0].reshape(-1, 1) / 128 - 1)
            return codec_kernels.encode_wav(sound, torch.tensor(16_000)).item()
        has_alpha = pixels.shape[2] % 2 == 0  # TensorFlow's decoder of JPEGs also takes a PNG
        kind = "PNG" if has_alpha and self.kind == "JPEG" else self.kind
        picture_writer.as_image(pixels).save(file := io.BytesIO(), kind)
        return file.getvalue()


def unwrapped(data: bytes) -> tuple[bytes, str]:
    """The file that a string is, or holds as base64, and the ending of its name."""
    candidates = [data]
    with suppress(ValueError):
        candidates.append(codec_kernels.decode_base64(strings(data)).item())
    for each in candidates:
        if suffix := next((end for mark, end in _SUFFIXES.items() if each.startswith(mark)), None):
            return each, suffix
    is_text = "".join(data.decode(errors="surrogateescape").split()).isprintable()
    return data, "txt" if is_text else "bin"


def files_in(result: np.ndarray, stem: str) -> Iterator[tuple[str, bytes]]:
    """A name and its content for each string. Texts, such as labels, are the lines of one file."""
    files = list(map(unwrapped, result.flat))
    if len(files) != 1 and all(suffix == "txt" and b"\n" not in data for data, suffix in files):
        files = [(b"".join(data + b"\n" for data, _ in files), "txt")]
    for index, (data, suffix) in enumerate(files):
        yield f"{stem}.{index}.{suffix}" if len(files) > 1 else f"{stem}.{suffix}", data


def decoded(data: bytes) -> tuple[np.ndarray, float] | None:
    """The pixels or samples of a file or its base64, and the most that rounding can move one."""
    data, suffix = unwrapped(data)
    with suppress(ValueError):
        if suffix == "wav":
            return codec_kernels.decode_wav(_CPU, strings(data), -1, -1)[0].numpy() * 2**15, 1
        kinds = " ".join(picture_codecs.MARKS)
        pixels = picture_codecs.decode(_CPU, strings(data), kinds, 0, keeps_frames=True).numpy()
        return pixels, _jpeg_rounding(data) if suffix == "jpg" else 1
    return None


def _jpeg_rounding(data: bytes) -> int:
    """A coefficient that tips over moves its block by a part of its step, and colours add a few."""
    tables = JpegImagePlugin.JpegImageFile(io.BytesIO(data)).quantization
    return max(map(max, tables.values())) // 3 + 6
