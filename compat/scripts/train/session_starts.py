"""Getting a session ready to train: restored from the latest checkpoint, or else initialized."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

from torchtfutil.base import process_group
from torchtfutil.base.errors import listing
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ops import branches
from torchtfutil.compat.ops.neural.collections import add_to_collection, get_collection
from torchtfutil.compat.scripts.graph import tensor_methods
from torchtfutil.compat.scripts.graph.array_values import from_array
from torchtfutil.compat.scripts.graph.host_calls import host_operation, host_tensors
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.graph.program_session import Session
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.train import summary_ops
from torchtfutil.compat.scripts.train.checkpoint_states import get_checkpoint_state
from torchtfutil.compat.scripts.train.program_saver import Saver
from torchtfutil.compat.trace import Operation, Tensor, Variable
from torchtfutil.state.collection_store import GraphKeys


def _given_or_all(var_list: Any) -> list[Variable]:
    keys = (GraphKeys.GLOBAL_VARIABLES, GraphKeys.LOCAL_VARIABLES)
    return [x for key in keys for x in get_collection(key)] if var_list is None else list(var_list)


@program("report_uninitialized_variables")
def report_uninitialized_variables(
    var_list: Any = None, name: str = "report_uninitialized_variables"
) -> Tensor:
    def look(state: SessionState) -> tuple[Any]:
        names = [x.name.removesuffix(":0") for x in watched if not state.is_initialized(x)]
        return (from_array(names, dtypes.string, state.device),)

    watched, results = _given_or_all(var_list), [((None,), dtypes.string)]
    return host_tensors("IsVariableInitialized", look, results=results, name=name, reads=watched)[0]


@program("assert_variables_initialized")
def assert_variables_initialized(var_list: Any = None) -> Operation | None:
    def look(state: SessionState) -> None:
        for each in watched:
            state.value_of(each)

    watched = _given_or_all(var_list)
    return host_operation("Assert", look, reads=watched) if watched else None


def refuse_cluster() -> NoReturn:
    supervisor.unsupported("a worker of a TensorFlow cluster (for several processes, use torchrun)")


@program("tables_initializer", "initialize_all_tables", "initializers.tables_initializer")
def tables_initializer(name: str = "init_all_tables") -> Operation:
    return branches.group(*get_collection(GraphKeys.TABLE_INITIALIZERS), name=name)


def _local_init_op() -> Operation:
    return branches.group(tensor_methods.local_variables_initializer(), tables_initializer())


#: What a scaffold or a supervisor uses unless told otherwise: its collection, and how to make it.
DEFAULTS: dict[str, tuple[str, Callable[[], Any]]] = {
    "init_op": (GraphKeys.INIT_OP, tensor_methods.global_variables_initializer),
    "ready_op": (GraphKeys.READY_OP, report_uninitialized_variables),
    "ready_for_local_init_op": (GraphKeys.READY_FOR_LOCAL_INIT_OP, lambda: None),
    "local_init_op": (GraphKeys.LOCAL_INIT_OP, _local_init_op),
    "summary_op": (GraphKeys.SUMMARY_OP, summary_ops.merge_all),
    "saver": (GraphKeys.SAVERS, lambda: Saver(allow_empty=True)),
}


def collected(key: str, make: Callable[[], Any]) -> list[Any]:
    """A collection's items. An empty one first gets what `make` gives, unless that is `None`."""
    if not get_collection(key) and (made := make()) is not None:
        add_to_collection(key, made)
    return get_collection(key)


@program("train.Scaffold")
class Scaffold:
    def __init__(
        self,
        init_op: Any = None,
        init_feed_dict: Any = None,
        init_fn: Any = None,
        ready_op: Any = None,
        ready_for_local_init_op: Any = None,
        local_init_op: Any = None,
        summary_op: Any = None,
        saver: Any = None,
        copy_from_scaffold: "Scaffold | None" = None,
    ) -> None:
        self.init_op, self.init_feed_dict, self._prepare = init_op, init_feed_dict, init_fn
        self.ready_op, self.ready_for_local_init_op = ready_op, ready_for_local_init_op
        self.local_init_op, self.summary_op, self.saver = local_init_op, summary_op, saver
        if copy_from_scaffold is not None:
            own = {name: value for name, value in vars(self).items() if value is not None}
            vars(self).update(vars(copy_from_scaffold) | own)

    @property
    def init_fn(self) -> Any:
        return self._prepare and (lambda session: self._prepare(self, session))

    def finalize(self) -> Self:
        for name, (key, make) in DEFAULTS.items():
            if getattr(self, name) is None:
                setattr(self, name, self.get_or_default(name, key, make))
        self.saver.build()
        default_graph().finalize()
        return self

    @staticmethod
    def get_or_default(arg_name: str, collection_key: str, default_constructor: Any) -> Any:
        if len(found := collected(collection_key, default_constructor)) > 1:
            raise RuntimeError(
                f"The collection {collection_key} has several items. Pass {arg_name}."
            )
        return found[0] if found else None

    default_local_init_op = staticmethod(_local_init_op)


@program("train.SessionManager")
class SessionManager:
    def __init__(
        self,
        local_init_op: Any = None,
        ready_op: Any = None,
        ready_for_local_init_op: Any = None,
        graph: Any = None,
        recovery_wait_secs: float = 30,
        local_init_run_options: Any = None,
    ) -> None:
        self._local_init_op, self._options = local_init_op, local_init_run_options
        self._ready_op, self._ready_for_local_init_op = ready_op, ready_for_local_init_op
        self._graph = graph or default_graph()

    def prepare_session(
        self,
        master: str,
        init_op: Any = None,
        saver: Any = None,
        checkpoint_dir: Any = None,
        checkpoint_filename_with_path: Any = None,
        wait_for_checkpoint: bool = False,
        max_wait_secs: float = 7200,
        config: Any = None,
        init_feed_dict: Any = None,
        init_fn: Any = None,
    ) -> Session:
        if wait_for_checkpoint:
            refuse_cluster()
        session = Session(master, self._graph, config)
        if not _restore(session, saver, checkpoint_dir, checkpoint_filename_with_path):
            if init_op is not None:
                session.run(init_op, init_feed_dict)
            if init_fn:
                init_fn(session)
        if lacking := self._initialize_locals(session):
            raise RuntimeError(f"The model is not ready. Variables not initialized: {lacking}")
        return session

    def wait_for_session(self, *args: Any, **options: Any) -> NoReturn:
        refuse_cluster()

    def _initialize_locals(self, session: Session) -> str:
        """Returns the names of all variables that still have no value."""
        if self._local_init_op is not None:
            if lacking := _uninitialized(session, self._ready_for_local_init_op):
                return lacking
            session.run(self._local_init_op, options=self._options)
        return _uninitialized(session, self._ready_op)


def _restore(session: Session, saver: Any, folder: Any, path: Any) -> bool:
    """Returns whether there was a checkpoint."""
    if folder and path:
        raise ValueError("Pass checkpoint_dir or checkpoint_filename_with_path, not both.")
    if not saver or not (folder or path):
        return False
    if path:
        saver.restore(session, path)
        return True
    # Rank 0 decides: it may have made its first checkpoint before another rank looks.
    if not (paths := process_group.from_rank_0(lambda: _listed_checkpoints(folder))):
        return False
    saver.restore(session, paths[0])
    saver.recover_last_checkpoints(paths[1:])
    return True


def _listed_checkpoints(folder: Any) -> list[str]:
    """The current one, then all of them."""
    state = get_checkpoint_state(folder)
    return [state.model_checkpoint_path, *state.all_model_checkpoint_paths] if state else []


def _uninitialized(session: Session, report: Any) -> str:
    names = None if report is None else session.run(report)
    return "" if names is None else listing(each.decode() for each in names)


@program("train.SessionCreator")
class SessionCreator:
    def create_session(self) -> Session:
        raise NotImplementedError


@program("train.ChiefSessionCreator")
class ChiefSessionCreator(SessionCreator):
    def __init__(
        self,
        scaffold: Scaffold | None = None,
        master: str = "",
        config: Any = None,
        checkpoint_dir: Any = None,
        checkpoint_filename_with_path: Any = None,
    ) -> None:
        self._scaffold, self._master, self._config = scaffold or Scaffold(), master, config
        self._sources = (checkpoint_dir, checkpoint_filename_with_path)

    def create_session(self) -> Session:
        parts = self._scaffold.finalize()
        manager = SessionManager(parts.local_init_op, parts.ready_op, parts.ready_for_local_init_op)
        return manager.prepare_session(
            self._master,
            parts.init_op,
            parts.saver,
            *self._sources,
            config=self._config,
            init_feed_dict=parts.init_feed_dict,
            init_fn=parts.init_fn,
        )
