"""`tf.train.Saver`."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.saver_pb2 import SaverDef

from torchtfutil.base import process_group
from torchtfutil.base.errors import warn
from torchtfutil.compat.formats.checkpoints import state_file
from torchtfutil.compat.formats.checkpoints.checkpoint_writer import write_checkpoint
from torchtfutil.compat.formats.checkpoints.reader import TensorInfo
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ops import tf_scopes
from torchtfutil.compat.ops.neural.collections import get_collection
from torchtfutil.compat.scripts.graph import graph_exports
from torchtfutil.compat.scripts.graph.array_values import to_array
from torchtfutil.compat.scripts.graph.host_calls import host_operation, host_tensors
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.system.file_system import local_path
from torchtfutil.compat.scripts.train import checkpoint_states, skipped_saves
from torchtfutil.compat.scripts.train.checkpoint_values import Reader
from torchtfutil.compat.trace import Variable, convert, tracer
from torchtfutil.state import variables
from torchtfutil.state.collection_store import GraphKeys

program("train.SaverDef", "core.protobuf.saver_pb2.SaverDef")(SaverDef)


def by_stored_name(var_list: Any) -> dict[str, Variable]:
    is_named = isinstance(var_list, Mapping)
    if not (is_named or isinstance(var_list, list | tuple | set)):
        raise TypeError(f"var_list must be a list or a dict of variables, not {var_list!r}.")
    named: dict[str, Variable] = {}
    for name, x in var_list.items() if is_named else ((None, each) for each in var_list):
        if not isinstance(x, Variable):
            raise TypeError(f"Only variables can be saved and restored, not {x!r}.")
        name = name if is_named else x.name.removesuffix(":0")
        if not isinstance(name, str):
            raise TypeError(f"The keys of var_list must be names, not {name!r}.")
        if named.setdefault(name, x) is not x:
            raise ValueError(f"At least two variables have the same name: {name}")
    if len(set(named.values())) < len(named):
        raise ValueError("var_list has a variable under two names.")
    return dict(sorted(named.items()))


def _as_path(path: Any) -> str:
    return local_path(to_array(path, dtypes.string).item())


@program("train.Saver", "python.training.saver.Saver")
class Saver:
    """`sharded` and `restore_sequentially` make no difference to one process."""

    def __init__(
        self,
        var_list: Any = None,
        reshape: bool = False,
        sharded: bool = False,
        max_to_keep: int | None = 5,
        keep_checkpoint_every_n_hours: float = 10000.0,
        name: str | None = None,
        restore_sequentially: bool = False,
        saver_def: Any = None,
        builder: Any = None,
        defer_build: bool = False,
        allow_empty: bool = False,
        write_version: int = SaverDef.V2,
        pad_step_number: bool = False,
        save_relative_paths: bool = False,
        filename: Any = None,
    ) -> None:
        if builder is not None or saver_def is not None:
            supervisor.unsupported("a Saver made from a builder or a saver_def")
        if defer_build and var_list:
            raise ValueError("A Saver with defer_build cannot have a var_list.")
        if write_version != SaverDef.V2:
            warn("This Saver writes V2 checkpoints, not V1. TensorFlow reads both.")
        self._var_list, self._reshape, self._allow_empty = var_list, reshape, allow_empty
        self._name, self._filename, self._pads = name, filename, pad_step_number
        self._max_to_keep, self._is_relative = max_to_keep, save_relative_paths
        self._hours, self._sharded = keep_checkpoint_every_n_hours, sharded
        self._next_kept = time.time() + 3600 * self._hours
        self._last_checkpoints: list[tuple[str, float]] = []
        self._lock = threading.Lock()  # a Supervisor saves from a thread of its own
        self.saver_def: Any = None
        self._is_built = False
        if not defer_build:
            self.build()

    def build(self) -> None:
        if self._is_built:
            return
        if self._var_list is None:
            self._var_list = get_collection(GraphKeys.GLOBAL_VARIABLES)
        self._variables = by_stored_name(self._var_list)
        if not (self._variables or self._allow_empty):
            raise ValueError("No variables to save")
        self._is_built = True
        if not self._variables:
            return
        self.saver_def = graph_exports.saver_def_for(
            self._variables,
            self._name or "save",
            max_to_keep=self._max_to_keep,
            sharded=self._sharded,
            keep_checkpoint_every_n_hours=self._hours,
        )
        home = next((x.home for x in self._variables.values() if x.home), tracer.current())
        scope = self.saver_def.restore_op_name.removesuffix("restore_all")
        with tracer.tracing(home), home.outermost(), tf_scopes.name_scope(scope):
            self._add_operations()

    def _add_operations(self) -> None:
        """Programs run these by the names in `saver_def`."""

        def save(state: SessionState, path: Any) -> tuple[Any]:
            self._write(state, _as_path(path), None)
            return (path,)

        def restore(state: SessionState, path: Any) -> None:
            self._read(state, _as_path(path))

        held, results = list(self._variables.values()), [((), dtypes.string)]
        default = convert(os.fsdecode(self._filename or "model"))
        self._path = path = tracer.as_operation_result(default, "Const")
        host_tensors("SaveV2", save, path, results=results, name="control_dependency", reads=held)
        self._restore_op = host_operation(
            "RestoreV2", restore, path, name="restore_all", writes=held, initializes=True
        )

    def save(
        self,
        sess: Any,
        save_path: Any,
        global_step: Any = None,
        latest_filename: str | None = None,
        meta_graph_suffix: str = "meta",
        write_meta_graph: bool = True,
        write_state: bool = True,
        strip_default_attrs: bool = False,
        save_debug_info: bool = False,
    ) -> str | None:
        if not self._is_built:
            raise RuntimeError("Call build() before save(), since the Saver has defer_build.")
        if not isinstance(getattr(sess, "state", None), SessionState):
            raise TypeError(f"'sess' must be a Session, not {sess!r}.")
        if os.path.dirname(latest_filename := latest_filename or state_file.NAME):
            raise ValueError(f"latest_filename must be a name, not the path {latest_filename}.")
        prefix = local_path(save_path)
        if global_step is not None:
            step = (
                global_step if isinstance(global_step, int | np.number) else sess.run(global_step)
            )
            prefix += f"-{int(step):0{8 if self._pads else 1}d}"
        elif os.path.basename(prefix) == latest_filename:
            raise ValueError(f"The checkpoint {prefix} has the name of the state file. Rename it.")
        if self._variables:
            sess.graph.as_graph_element(self._path)
            with self._lock:
                if write_state:
                    self._write_as_latest(sess.state, prefix, latest_filename, meta_graph_suffix)
                else:
                    self._write(sess.state, prefix, None)
        if write_meta_graph and process_group.get_rank() == 0:
            with sess.graph.as_default():
                self.export_meta_graph(
                    f"{prefix}.{meta_graph_suffix}",
                    strip_default_attrs=strip_default_attrs,
                    save_debug_info=save_debug_info,
                )
        return prefix if self._variables else None

    def _write_as_latest(self, state: SessionState, prefix: str, name: str, suffix: str) -> None:
        """Nothing is deleted or forgotten until the new files are in place."""
        kept, limit = self._last_checkpoints, self.saver_def.max_to_keep
        if limit:
            kept = [*(each for each in kept if each[0] != prefix), (prefix, time.time())]
        dropped = kept.pop(0) if limit and len(kept) > limit else None
        folder, paths = os.path.dirname(prefix), [path for path, _ in kept]
        listed = checkpoint_states.generate_checkpoint_state_proto(folder, prefix, paths)
        names = [
            checkpoint_states.relative(x, folder) if self._is_relative and os.path.isabs(x) else x
            for x in listed.all_model_checkpoint_paths
        ]
        self._write(state, prefix, (Path(folder, name), names))
        self._last_checkpoints = kept
        if dropped and dropped[1] > self._next_kept:
            self._next_kept += 3600 * self._hours
        # A recovered path may be another spelling of one that is kept.
        elif dropped and os.path.realpath(dropped[0]) not in map(os.path.realpath, paths):
            with contextlib.suppress(OSError):
                checkpoint_states.remove_checkpoint(dropped[0], meta_graph_suffix=suffix)

    def _write(
        self, state: SessionState, prefix: str, listed: tuple[Path, list[str]] | None
    ) -> None:
        """`listed` is the state file, with the names for it."""
        held = self._variables
        values = {name: state.value_of(x) for name, x in held.items()}

        def fetch(name: str) -> np.ndarray:
            return to_array(values[name], held[name].dtype)

        if process_group.get_rank() == 0:
            infos = {
                k: TensorInfo(tuple(values[k].shape), np.dtype(x.dtype.as_numpy_dtype))
                for k, x in held.items()
            }
            extras = {listed[0]: state_file.state_text(listed[1])} if listed else {}
            write_checkpoint(prefix, infos, fetch, extras)
        else:
            weights = {k: fetch(k) for k, x in held.items() if x.trainable and x.dtype.is_floating}
            skipped_saves.note(prefix, weights, listed and (listed[0], listed[1][-1]))

    def restore(self, sess: Any, save_path: Any) -> None:
        if not self._is_built:
            raise RuntimeError("Call build() before restore(), since the Saver has defer_build.")
        if not self._variables:
            return
        if save_path is None:
            raise ValueError("Can't load save_path when it is None. No checkpoint was found.")
        if not checkpoint_states.checkpoint_exists(save_path):
            raise ValueError(f"The passed save_path is not a valid checkpoint: {save_path}")
        sess.run(self._restore_op, {self._path: os.fsencode(save_path)})

    def _read(self, state: SessionState, path: str) -> None:
        held = self._variables
        pairs = zip(held.values(), Reader(path).values_for(held, self._reshape), strict=True)
        variables.assign((x.name, state.owner(x).variable(x.local_name), y) for x, y in pairs)
        for x in held.values():
            state.memory_of(x)  # marks it as initialized, now that nothing can fail

    def export_meta_graph(
        self, filename: Any = None, collection_list: Any = None, as_text: bool = False, **more: Any
    ) -> Any:
        return graph_exports.export_meta_graph(
            filename=filename,
            saver_def=self.saver_def,
            collection_list=collection_list,
            as_text=as_text,
            **more,
        )

    def as_saver_def(self) -> Any:
        return self.saver_def

    to_proto = as_saver_def

    @property
    def last_checkpoints(self) -> list[str]:
        return [path for path, _ in self._last_checkpoints]

    def set_last_checkpoints(self, last_checkpoints: list[str]) -> None:
        """Their age is not known, so they are never deleted."""
        self._last_checkpoints = [(path, math.inf) for path in last_checkpoints]

    def set_last_checkpoints_with_time(self, last_checkpoints_with_time: Any) -> None:
        self._last_checkpoints = list(last_checkpoints_with_time)

    def recover_last_checkpoints(self, checkpoint_paths: Iterable[str]) -> None:
        times_of = checkpoint_states.get_checkpoint_mtimes
        self._last_checkpoints = [(x, when) for x in checkpoint_paths for when in times_of([x])]
