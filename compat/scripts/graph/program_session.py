"""`tf.Session`: running parts of a program's graph."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

import torch

from torchtfutil.base import host_copies, modes
from torchtfutil.base.arrays import fits
from torchtfutil.base.precision import true_float32
from torchtfutil.base.process_group import get_world_size
from torchtfutil.base.structures import leaves, map_leaves
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.blocks import Context, Reads, StepFailure
from torchtfutil.compat.ir.fx_nodes import Unfed
from torchtfutil.compat.runtime.compiler import Run, compile_run
from torchtfutil.compat.scripts.graph import late_fetches, program_devices, rank_start, tf_errors
from torchtfutil.compat.scripts.graph.allocator import keep_freed_memory
from torchtfutil.compat.scripts.graph.array_values import from_array, to_fetched
from torchtfutil.compat.scripts.graph.equal_variables import kept_equal
from torchtfutil.compat.scripts.graph.program_graph import Graph, default_graph, set_default_graph
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.program_names import PROGRAM_MEMBERS, program
from torchtfutil.compat.trace import Operation, Tensor, Variable
from torchtfutil.state import session as sessions
from torchtfutil.towers.placement import seed_gpus_apart

Feeds = dict[Tensor, torch.Tensor]
_NOTHING = nullcontext()


@program("Session")
class Session(sessions.Session):
    """It also is a session of torchtfutil's, and runs what that one runs."""

    graph: Graph
    state: SessionState

    def __init__(self, target: str = "", graph: Graph | None = None, config: Any = None) -> None:
        vars(self).update(vars(sessions.create_session(_settings(config))))
        self._open(graph or default_graph())

    def _open(self, graph: Graph) -> None:
        rank_start.join()
        self._has_replicas = get_world_size() > 1
        self.graph, self.state = graph, SessionState(graph.trace.store, self.device)
        self._exits: list[ExitStack] = []

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        if self._closed:
            raise RuntimeError("Attempted to use a closed Session.")
        wanted = leaves(fetches)
        if any(each is None for each in wanted):
            raise TypeError("A fetch is None. Perhaps it is a gradient that does not exist.")
        elements = [self.graph.as_graph_element(x) for x in wanted if isinstance(x, Tensor | str)]
        if wanted and not elements:
            return super().run(fetches, feed_dict)
        results, plain = iter(self._computed(elements, dict(self._feeds(feed_dict)))), super().run
        return map_leaves(
            lambda x: next(results) if isinstance(x, Tensor | str) else plain(x), fetches
        )

    def _feeds(self, given: Mapping[Any, Any] | None) -> Iterator[tuple[Tensor, torch.Tensor]]:
        for key, value in (given or {}).items():
            if isinstance(key, tuple):
                yield from self._feeds(dict(zip(key, value, strict=True)))
                continue
            try:
                x = self.graph.as_graph_element(key)
            except (KeyError, TypeError, ValueError) as error:
                raise TypeError(f"A key of feed_dict is no tensor: {error}") from None
            if isinstance(value, Tensor) or value is None or isinstance(x, Operation):
                raise TypeError(f"{x!r} cannot be fed with {value!r}. Feed arrays to tensors.")
            fed = from_array(value, x.dtype, self.device)
            if x.is_imported and x.static_shape is None:
                x.meets(fed.ndim)  # type: ignore[attr-defined]
            if x.static_shape is not None and not fits(x.static_shape, fed.shape):
                raise ValueError(
                    f"Cannot feed value of shape {tuple(fed.shape)} for Tensor {x.name!r}, which "
                    f"has shape '{x.shape}'"
                )
            yield x, fed

    def _computed(self, fetches: list[Tensor], feeds: Feeds) -> list[Any]:
        """TensorFlow hands out a variable's own memory, which has the run's updates in it."""
        rest: Any = [x for x in fetches if not isinstance(x, Variable) or x in feeds]
        values = dict(zip(rest, self._values(rest, feeds) if rest else (), strict=True))
        wanted: Any = [x for x in fetches if not isinstance(x, Operation)]
        found = [values[x] if x in values else self.state.fetched(x) for x in wanted]
        results = iter(found if self.device.type == "cpu" else late_fetches.on_host(found))
        return [
            None if isinstance(x, Operation) else to_fetched(next(results), x.dtype)
            for x in fetches
        ]

    def _values(self, fetches: list[Tensor], feeds: Feeds) -> tuple[Any, ...]:
        state, variables = self.state, [each for each in feeds if isinstance(each, Variable)]
        stand_ins = {(state.owner(x), x.local_name): feeds.pop(x) for x in variables}
        run = self._compiled(fetches, list(feeds))
        copied = {(state.descendant(path), name) for path, name in run.copied}
        reads = Reads(stand_ins, copied, not (run.writes or stand_ins), are_detached=True)
        try:
            with (
                state.turn if run.writes else _NOTHING,
                kept_equal(self.graph.trace, state, run.block) if self._has_replicas else _NOTHING,
                torch.no_grad(),
                modes.holding(sessions._entered, self),  # which is where summaries go
                _NOTHING if self.device.type == "cpu" else self._on_gpu(run),
            ):
                return run(Context(state, self.device, reads=reads), *feeds.values())
        except StepFailure as failure:
            raise tf_errors.for_failure(failure) from failure.cause
        except torch.OutOfMemoryError as error:
            raise tf_errors.ResourceExhaustedError.of(str(error)) from error

    @contextmanager
    def _on_gpu(self, run: Run) -> Iterator[None]:
        if run.has_effects:  # such as random draws
            seed_gpus_apart(self.device)
        # The host's copies of a session's variables hold, since only runs write those. But torch
        # code may have written a network's through `.data`, which leaves no trace.
        names = run.small_network_variables
        host_copies.doubt(self.state.descendant(path).variable(x) for path, x in names)
        with true_float32(), modes.holding(host_copies.are_trusted, True):
            yield

    def _compiled(self, fetches: list[Tensor], feeds: list[Tensor]) -> Run:
        is_on_cpu = self.device.type == "cpu"
        graph, key = self.graph, (tuple(fetches), tuple(feeds), is_on_cpu)
        if key not in graph.runs:
            try:
                with graph.lock, graph.as_default():
                    run = compile_run(graph.trace, fetches, feeds)
            except Unfed as error:
                path, dtype = error.node.meta["path"], error.node.meta["dtype"]
                raise tf_errors.InvalidArgumentError.of(
                    f"You must feed a value for placeholder tensor {path!r} ({dtype.name})."
                ) from None
            if is_on_cpu and run.block.watched is not None:
                keep_freed_memory()  # the program trains
            if run.writes and not is_on_cpu:
                are_wanted = [not isinstance(x, Operation) for x in fetches]
                late_fetches.start_early(run.block.graph, are_wanted)
            graph.runs[key] = run
        return graph.runs[key]

    @property
    def graph_def(self) -> Any:
        return self.graph.as_graph_def()

    def make_callable(
        self, fetches: Any, feed_list: Any = None, accept_options: bool = False
    ) -> Callable[..., Any]:
        def call(*values: Any, **options: Any) -> Any:
            return self.run(fetches, dict(zip(feed_list or (), values, strict=True)), **options)

        return call

    def list_devices(self) -> list[Any]:
        return PROGRAM_MEMBERS["tensorflow.python.client.device_lib.list_local_devices"]()

    def partial_run(self, *args: Any, **kwargs: Any) -> NoReturn:
        supervisor.unsupported("Session.partial_run")

    partial_run_setup = partial_run

    def close(self) -> None:
        super().close()
        self.state.close()
        program_devices.keep_choice()

    def __del__(self) -> None:
        """A notebook drops sessions unclosed, and their input threads would keep the variables."""
        if "state" in vars(self) and not sys.is_finalizing():
            self.state.close()

    def __enter__(self) -> "Session":
        self._exits.append(stack := ExitStack())
        stack.callback(self.close)
        stack.enter_context(self.graph.as_default())
        stack.enter_context(self.as_default())
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.pop().close()


@program("InteractiveSession")
class InteractiveSession(Session):
    def __init__(self, target: str = "", graph: Graph | None = None, config: Any = None) -> None:
        vars(self).update(vars(sessions.create_session(_settings(config), force_as_default=True)))
        self._open(graph or default_graph())
        sessions._Process.session = self
        if graph is not None:
            set_default_graph(graph)


def _settings(config: Any) -> dict[str, Any]:
    visible = getattr(getattr(config, "gpu_options", None), "visible_device_list", "")
    settings = {
        "device_count": getattr(config, "device_count", {}),
        "gpu_options.visible_device_list": visible,
        "intra_op_parallelism_threads": getattr(config, "intra_op_parallelism_threads", 0),
    }
    return program_devices.with_device(settings)


def for_program(session: sessions.Session) -> Session:
    """The same session, which from now on also runs the default graph."""
    if not isinstance(session, Session):
        session.__class__ = Session
        assert isinstance(session, Session)
        session._open(default_graph())
    return session


@program("get_default_session")
def get_default_session() -> Session | None:
    """`None` until a session is set up, which tells a script to call `init_tf`."""
    session = sessions.get_default_session()
    return for_program(session) if sessions._Process.configured or sessions._entered.get() else None


def chosen_session(session: Any = None) -> Any:
    """For `eval`, `run` and `load`. As in torchtfutil, there always is a default session."""
    return for_program(sessions.get_default_session()) if session is None else session
