"""`tf.WholeFileReader` and its kin, which read the files that a queue names."""

import itertools
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torchtfutil.base.process_group import get_world_size
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.kernels.string_values import strings
from torchtfutil.compat.scripts.data.file_datasets import fixed_records, lines
from torchtfutil.compat.scripts.data.queues import Dealer, QueueBase
from torchtfutil.compat.scripts.data.record_files import records
from torchtfutil.compat.scripts.graph.host_calls import host_tensors
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.system.file_system import as_tf_errors, local_path
from torchtfutil.compat.trace import Tensor, convert, tracer

Record = tuple[bytes, bytes]  # its key, and its value


class _Position:
    """A reader in one session."""

    def __init__(self) -> None:
        self._lock, self.dealer = threading.Lock(), Dealer()
        self._records: Iterator[Record] | None = None

    def take(self, next_file: Callable[[], Iterator[Record]], count: int, least: int) -> Any:
        """It opens a further file only while it has fewer than `least` records."""
        taken: list[Record] = []
        with self._lock:
            while len(taken) < count and (self._records or len(taken) < least):
                self._records = self._records or next_file()
                taken += itertools.islice(self._records, count - len(taken))
                if len(taken) < count:
                    self._records = None
        return taken


@program("ReaderBase")
class ReaderBase:
    #: A file has many records, so the ranks are dealt those and not the files.
    _deals_records = True

    def __init__(self, name: str | None = None) -> None:
        self._name = tracer.current().unique_path(name or f"{type(self).__name__}V2")

    def _records(self, path: bytes) -> Iterator[Record]:
        raise NotImplementedError

    def read(self, queue: QueueBase, name: str | None = None) -> tuple[Tensor, ...]:
        def read_one(state: SessionState) -> Any:
            return tuple(map(strings, self._take(state, queue, 1)[0]))

        results = [((), dtypes.string)] * 2
        return tuple(host_tensors("ReaderReadV2", read_one, results=results, name=name))

    def read_up_to(
        self, queue: QueueBase, num_records: Any, name: str | None = None
    ) -> tuple[Tensor, ...]:
        def read_some(state: SessionState, count: Any) -> Any:
            return tuple(map(strings, zip(*self._take(state, queue, int(count)), strict=True)))

        options: Any = {"results": [((None,), dtypes.string)] * 2, "name": name}
        return tuple(host_tensors("ReaderReadUpToV2", read_some, convert(num_records), **options))

    def __getattr__(self, name: str) -> Any:
        if name in ("num_records_produced", "num_work_units_completed", "reset"):
            supervisor.unsupported(f"a reader's {name}")
        raise AttributeError(f"a reader has no attribute {name!r}")

    def _take(self, state: SessionState, queue: QueueBase, count: int) -> list[Record]:
        deals = self._deals_records and queue._is_dealt and get_world_size() > 1

        def next_file() -> Iterator[Record]:
            return self._records(queue._take(state, 1, 1, deals=not deals)[0][0].item())

        if not deals:
            return state.resource(("reader", self._name), _Position).take(next_file, count, 1)
        # The queue's readers share one position, so that all ranks get one order.
        position = state.resource(("reader", queue._key), _Position)
        return position.dealer.take(partial(position.take, next_file), count, 1)


@program("WholeFileReader")
class WholeFileReader(ReaderBase):
    _deals_records = False

    def _records(self, path: bytes) -> Iterator[Record]:
        with as_tf_errors(), open(local_path(path), "rb") as file:
            return iter([(path, file.read())])


@program("TFRecordReader")
class TFRecordReader(ReaderBase):
    def __init__(self, name: str | None = None, options: Any = None) -> None:
        super().__init__(name)
        self._options = options

    def _records(self, path: bytes) -> Iterator[Record]:
        offset = 0
        for record in records(path, self._options):
            yield b"%s:%d" % (path, offset), record
            offset += len(record) + 16  # its length, and two checksums


@program("TextLineReader")
class TextLineReader(ReaderBase):
    def __init__(self, skip_header_lines: int | None = None, name: str | None = None) -> None:
        super().__init__(name)
        self._skipped = skip_header_lines or 0

    def _records(self, path: bytes) -> Iterator[Record]:
        return itertools.islice(_numbered(path, lines(path), 1), self._skipped, None)


@program("FixedLengthRecordReader")
class FixedLengthRecordReader(ReaderBase):
    def __init__(
        self,
        record_bytes: int,
        header_bytes: int | None = None,
        footer_bytes: int | None = None,
        hop_bytes: int | None = None,
        name: str | None = None,
        encoding: Any = None,
    ) -> None:
        super().__init__(name)
        sizes = (record_bytes, header_bytes or 0, footer_bytes or 0)
        self._layout = (*sizes, encoding, hop_bytes or 0)

    def _records(self, path: bytes) -> Iterator[Record]:
        return _numbered(path, fixed_records(path, *self._layout), 0)


def _numbered(path: bytes, values: Iterator[bytes], first: int) -> Iterator[Record]:
    return ((b"%s:%d" % (path, number), value) for number, value in enumerate(values, first))
