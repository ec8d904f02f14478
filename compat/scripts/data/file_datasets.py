"""The datasets that read files: TFRecords, lines of text, and records of one length."""

from collections.abc import Callable, Iterator
from typing import Any

from torchtfutil.compat.formats import tfrecords
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.kernels.string_values import strings
from torchtfutil.compat.ops.arrangement import reshape
from torchtfutil.compat.scripts.data import streams
from torchtfutil.compat.scripts.data.dataset_nodes import setting
from torchtfutil.compat.scripts.data.datasets import Dataset, derived
from torchtfutil.compat.scripts.data.elements import Spec
from torchtfutil.compat.scripts.data.record_files import TFRecordOptions, records
from torchtfutil.compat.scripts.data.stages import Reading, Stream
from torchtfutil.compat.scripts.graph.tf_errors import InvalidArgumentError
from torchtfutil.compat.scripts.program_names import offer
from torchtfutil.compat.scripts.system.file_system import as_tf_errors, local_path
from torchtfutil.compat.trace import convert

_TEXT = Spec((), dtypes.string)


def lines(path: bytes, compression: Any = None) -> Iterator[bytes]:
    kind = TFRecordOptions.get_compression_type_string(compression)
    with as_tf_errors(), tfrecords.opened(local_path(path), kind) as file:
        for line in file:
            yield line.replace(b"\r", b"").removesuffix(b"\n")  # TensorFlow drops every \r


def fixed_records(
    path: bytes, size: int, header: int, footer: int, compression: Any, hop: int | None = None
) -> Iterator[bytes]:
    """With `hop`, as for a reader, bytes that are left over are no error."""
    if size < 1 or min(header, footer, hop or 0) < 0:
        raise InvalidArgumentError.of("record_bytes must be positive, and no other size negative.")
    kind, step = TFRecordOptions.get_compression_type_string(compression), hop or size
    with as_tf_errors(), tfrecords.opened(local_path(path), kind) as file:
        file.read(header)
        window = file.read(size + footer)  # the footer is known only when the file ends
        while len(window) == size + footer:
            yield window[:size]
            window = (window + file.read(step))[step:]
    if hop is None and len(window) != footer:
        raise InvalidArgumentError.of(
            f"Without its header and footer, {path.decode()} is no multiple of {size} bytes long."
        )


class _FileDataset(Dataset):
    def __init__(self, read: Callable[..., Any], filenames: Any, lanes: Any, *args: Any) -> None:
        """`read(path, *args)` gives a file's records. `lanes` files are read in turns."""

        def texts(reading: Reading, *values: Any) -> Stream:
            return streams.guarded(reading, ((strings(each),) for each in read(*values)))

        def one_file(path: Any) -> Dataset:
            return derived("Records", _TEXT, texts, *map(setting, (path, *args)))

        if not isinstance(filenames, Dataset):
            filenames = Dataset.from_tensor_slices(reshape(convert(filenames, dtypes.string), [-1]))
        if filenames.output_types is not dtypes.string:
            raise TypeError("`filenames` must be a dataset of strings.")
        super().__init__(_TEXT, filenames.interleave(one_file, _given(lanes, 1))._handle)


class _DelimitedDataset(_FileDataset):
    """Its files say themselves where a record ends."""

    _read: Callable[..., Iterator[bytes]]

    def __init__(
        self,
        filenames: Any,
        compression_type: Any = None,
        buffer_size: Any = None,
        num_parallel_reads: Any = None,
    ) -> None:
        super().__init__(self._read, filenames, num_parallel_reads, _given(compression_type, ""))


@offer("tensorflow.data")
class TFRecordDataset(_DelimitedDataset):
    _read = staticmethod(records)


@offer("tensorflow.data")
class TextLineDataset(_DelimitedDataset):
    _read = staticmethod(lines)


@offer("tensorflow.data")
class FixedLengthRecordDataset(_FileDataset):
    def __init__(
        self,
        filenames: Any,
        record_bytes: Any,
        header_bytes: Any = None,
        footer_bytes: Any = None,
        buffer_size: Any = None,
        compression_type: Any = None,
        num_parallel_reads: Any = None,
    ) -> None:
        sizes = (record_bytes, _given(header_bytes, 0), _given(footer_bytes, 0))
        args = (*sizes, _given(compression_type, ""))
        super().__init__(fixed_records, filenames, num_parallel_reads, *args)


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value
