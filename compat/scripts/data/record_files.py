"""`tf.python_io` and `tf.train.Example`: a program's own reading and writing of TFRecords."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchtfutil.compat.formats import example_messages, tfrecords
from torchtfutil.compat.kernels.string_values import as_bytes
from torchtfutil.compat.scripts.graph import tf_errors
from torchtfutil.compat.scripts.program_names import offer
from torchtfutil.compat.scripts.system.file_system import as_tf_errors, local_path

_record_io = "tensorflow.python_io tensorflow.io tensorflow.python.lib.io.tf_record"
_BY_NUMBER: dict[Any, str] = {1: "ZLIB", 2: "GZIP"}

for _name, _kind in example_messages.CLASSES.items():
    _file = "example_pb2" if _name.endswith("Example") else "feature_pb2"
    offer(f"tensorflow.train tensorflow.core.example.{_file}", _name)(_kind)


@offer(_record_io)
class TFRecordCompressionType:
    NONE, ZLIB, GZIP = range(3)


@offer(_record_io)
@dataclass
class TFRecordOptions:
    """The flush mode and the sizes of buffers change nothing that a reader sees."""

    compression_type: Any = None
    flush_mode: Any = None
    input_buffer_size: Any = None
    output_buffer_size: Any = None
    window_bits: Any = None
    compression_level: Any = None
    compression_method: Any = None
    mem_level: Any = None
    compression_strategy: Any = None

    def __post_init__(self) -> None:
        self.get_compression_type_string(self)

    @classmethod
    def get_compression_type_string(cls, options: Any) -> str:
        kind = options.compression_type if isinstance(options, cls) else options
        kind = kind.decode() if isinstance(kind, bytes) else kind or ""
        if (kind := _BY_NUMBER.get(kind, kind)) not in tfrecords.WINDOW_BITS:
            raise ValueError(f"{kind!r} is no compression type. Use '', 'ZLIB' or 'GZIP'.")
        return kind


@offer(_record_io, "tf_record_iterator")
def records(path: Any, options: Any = None) -> Iterator[bytes]:
    compression = TFRecordOptions.get_compression_type_string(options)
    with as_tf_errors():
        yield from tfrecords.read_records(local_path(path), compression)


@offer(_record_io)
class TFRecordWriter:
    """It writes in place, since programs read a file that they have only flushed."""

    _file: Any = None
    _packer: Any = None

    def __init__(self, path: Any, options: Any = None) -> None:
        given = options if isinstance(options, TFRecordOptions) else TFRecordOptions(options)
        if compression := given.get_compression_type_string(given):
            self._packer = zlib.compressobj(
                -1 if given.compression_level is None else given.compression_level,
                given.compression_method or zlib.DEFLATED,
                given.window_bits or tfrecords.WINDOW_BITS[compression],
                given.mem_level or 9,
                given.compression_strategy or 0,
            )
        self._path = path
        with as_tf_errors():
            self._file = open(local_path(path), "wb")  # noqa: SIM115

    def write(self, record: Any) -> None:
        data = tfrecords.framed(as_bytes(record))
        with self._writing():
            self._file.write(self._packer.compress(data) if self._packer else data)

    def flush(self) -> None:
        with self._writing():
            self._file.write(self._packer.flush(zlib.Z_SYNC_FLUSH) if self._packer else b"")
            self._file.flush()

    def close(self, *exception: object) -> None:
        if self._file and not self._file.closed:
            with self._writing(), self._file:
                self._file.write(self._packer.flush() if self._packer else b"")

    def _writing(self) -> Any:
        if self._file.closed:
            raise tf_errors.FailedPreconditionError.of(f"The writer of {self._path} is closed.")
        return as_tf_errors()

    def __enter__(self) -> "TFRecordWriter":
        return self

    __exit__ = __del__ = close
