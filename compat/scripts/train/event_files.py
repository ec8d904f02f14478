"""`tf.summary.FileWriter`, and reading what it wrote."""

import itertools
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

from tensorboard.compat.proto import event_pb2, summary_pb2

from torchtfutil.base import process_group
from torchtfutil.base.arrays import as_array
from torchtfutil.base.errors import Error, warn
from torchtfutil.compat.formats.tfrecords import framed
from torchtfutil.compat.scripts.data.record_files import records
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.system.file_system import local_path
from torchtfutil.compat.scripts.train import summary_messages

Event: Any = event_pb2.Event

for _name in ("Summary", "SummaryMetadata", "HistogramProto"):
    program(_name, f"core.framework.summary_pb2.{_name}")(getattr(summary_pb2, _name))
for _name in ("Event", "SessionLog"):
    program(_name, f"summary.{_name}", f"core.util.event_pb2.{_name}")(getattr(event_pb2, _name))
program("summary.Summary")(summary_pb2.Summary)
program("summary.SummaryDescription")(summary_pb2.SummaryDescription)
program("summary.TaggedRunMetadata")(event_pb2.TaggedRunMetadata)


@program("summary.FileWriter")
class FileWriter:
    """Each event is in the file when its call returns. On other ranks than 0 it does nothing."""

    def __init__(
        self,
        logdir: Any,
        graph: Any = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        graph_def: Any = None,
        filename_suffix: str | None = None,
        session: Any = None,
    ) -> None:
        self._logdir, self._suffix = local_path(logdir), filename_suffix or ""
        self._path: Path | None = None
        self._lock, self._is_closed, self._run_tags = threading.Lock(), True, set[str]()
        self.reopen()
        if graph is not None or graph_def is not None:
            self.add_graph(graph, graph_def=graph_def)

    def reopen(self) -> None:
        was_closed, self._is_closed = self._is_closed, False
        if was_closed and process_group.get_rank() == 0:
            self._path = _new_file(Path(self._logdir).absolute(), self._suffix)
            self._add(None, file_version="brain.Event:2")

    def add_event(self, event: Any) -> None:
        if self._is_closed:
            warn(f"The FileWriter for {self._logdir} is closed, and writes nothing until reopen().")
        elif self._path is not None:
            try:
                with self._lock, self._path.open("ab") as file:
                    file.write(framed(event.SerializeToString()))
            except OSError as error:  # a lost log is no reason to end a long run
                warn(f"Cannot write summaries to {self._path}: {error.strerror}.")

    def _add(self, step: Any, **content: Any) -> None:
        self.add_event(Event(wall_time=time.time(), step=int(step or 0), **content))

    def add_summary(self, summary: Any, global_step: Any = None) -> None:
        if not (isinstance(summary, bytes) or hasattr(summary, "SerializeToString")):
            raise TypeError(
                f"add_summary takes a tf.Summary or the result of running one, not {summary!r:.80}."
            )
        data = summary if isinstance(summary, bytes) else summary.SerializeToString()
        self._add(global_step, summary=summary_messages.Summary.FromString(data))

    def add_session_log(self, session_log: Any, global_step: Any = None) -> None:
        self._add(global_step, session_log=session_log)

    def add_graph(self, graph: Any, global_step: Any = None, graph_def: Any = None) -> None:
        if graph is not None and graph_def is not None:
            raise ValueError("Pass graph or graph_def, not both.")
        graph = graph_def if graph is None else graph
        if not (hasattr(graph, "as_graph_def") or hasattr(graph, "node")):
            raise TypeError(f"add_graph takes a tf.Graph or a GraphDef, not {graph!r:.80}.")
        if self._path is not None:
            message = graph if hasattr(graph, "node") else graph.as_graph_def(add_shapes=True)
            self._add(global_step, graph_def=message.SerializeToString())

    def add_meta_graph(self, meta_graph_def: Any, global_step: Any = None) -> None:
        self._add(global_step, meta_graph_def=meta_graph_def.SerializeToString())

    def add_run_metadata(self, run_metadata: Any, tag: str, global_step: Any = None) -> None:
        if tag in self._run_tags:
            raise ValueError(f"The tag {tag} has been used for other run metadata.")
        self._run_tags.add(tag)
        tagged = {"tag": tag, "run_metadata": run_metadata.SerializeToString()}
        self._add(global_step, tagged_run_metadata=tagged)

    # With these two, `save_summaries` takes it for one of torch's writers.

    def add_scalar(self, tag: str, value: float, global_step: Any = None) -> None:
        self.add_summary(summary_messages.of_scalar(tag, value), global_step)

    def add_histogram(self, tag: str, values: Any, global_step: Any = None) -> None:
        self.add_summary(summary_messages.of_histogram(tag, as_array(values, tag)), global_step)

    def get_logdir(self) -> str:
        return self._logdir

    def flush(self) -> None:
        """Nothing is held back."""

    def close(self) -> None:
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _new_file(folder: Path, suffix: str) -> Path:
    """TensorBoard reads files in the order of their names, so a taken name moves on by a second."""
    seconds = itertools.count(int(time.time()))
    while True:
        path = folder / f"events.out.tfevents.{next(seconds):010d}.{socket.gethostname()}{suffix}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
            return path
        except OSError as error:
            if not path.exists():
                raise Error(f"Cannot write summaries to {folder}: {error.strerror}.") from error


@program("summary.FileWriterCache")
class FileWriterCache:
    _writers: ClassVar[dict[str, FileWriter]] = {}
    _lock = threading.Lock()

    @classmethod
    def get(cls, logdir: Any) -> FileWriter:
        with cls._lock:
            if (key := os.path.abspath(logdir)) not in cls._writers:
                cls._writers[key] = FileWriter(logdir, default_graph())
            return cls._writers[key]

    @classmethod
    def clear(cls) -> None:
        with cls._lock:
            while cls._writers:
                cls._writers.popitem()[1].close()


@program("train.summary_iterator", "python.summary.summary_iterator.summary_iterator")
def summary_iterator(path: Any) -> Iterator[Any]:
    return map(Event.FromString, records(path, ""))
