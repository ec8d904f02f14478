"""Sessions: the device, the variables made outside networks, and `run`."""

import inspect
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np
import torch

from torchtfutil.base import modes, process_group
from torchtfutil.base.arrays import to_numpy
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, listing, suggestion
from torchtfutil.base.names import UniqueNames
from torchtfutil.base.structures import leaves, map_leaves
from torchtfutil.state.collection_store import CollectionStore
from torchtfutil.state.variable_store import VariableStore

_KEYS = (
    "device",
    "device_count",
    "gpu_options.visible_device_list",
    "intra_op_parallelism_threads",
    "rnd.np_random_seed",
    "rnd.tf_random_seed",
    # Accepted so that old configurations load; they have no counterpart in torch.
    "allow_soft_placement",
    "inter_op_parallelism_threads",
    "log_device_placement",
)
_KEY_GROUPS = ("env.", "gpu_options.", "graph_options.")


class Session:
    """Use `init_tf` or `create_session` to make one. A `with` block closes it at its end."""

    def __init__(self, device: torch.device | str | None = None) -> None:
        if device is not None:
            self.device = checked_device(device)
        self._store = VariableStore()
        self._collections = CollectionStore()
        self._training: bool | None = None  # until `set_training`
        self._network_scopes = UniqueNames()
        self._closed = False
        self._blocks: list[AbstractContextManager[Session]] = []

    @cached_property
    def device(self) -> torch.device:
        """Chosen when it is first needed, so that work on the CPU never touches a GPU."""
        return checked_device(process_group.own_gpu() if torch.cuda.is_available() else "cpu")

    @contextmanager
    def as_default(self) -> Iterator["Session"]:
        """Make this the calling thread's session for a block."""
        if self._closed:
            raise Error("This session is closed. Make a new one with create_session().")
        with modes.holding(_entered, self):
            yield self

    def run(self, fetches: Any, feed_dict: Mapping[str, Any] | None = None) -> Any:
        """Walk nested lists, tuples and dicts: call callables, and return tensors as arrays.

        Each callable receives the entries of `feed_dict` that its parameters name.
        """
        for leaf in leaves(fetches):
            if hasattr(type(leaf), "session_for"):  # it is a part of a script's graph
                return leaf.session_for(self).run(fetches, feed_dict)
        feeds = dict(feed_dict or {})
        calls: dict[int, tuple[Any, dict[str, Any]]] = {}
        for leaf in leaves(fetches):
            if isinstance(leaf, bool):
                raise Error(
                    f"{leaf} cannot be fetched. If apply_updates() returned it: that has stepped "
                    "already, so call register_gradients and apply_updates in every step."
                )
            if callable(leaf):
                calls[id(leaf)] = (leaf, _feeds_for(leaf, feeds))
        if unused := set(feeds).difference(*(named for _, named in calls.values())):
            raise Error(
                f"No fetch has a parameter named {listing(sorted(map(repr, unused)))}. The keys "
                "of feed_dict are parameter names of the callables in fetches."
            )
        results: dict[int, Any] = {}

        def fetch(leaf: Any) -> Any:
            if not callable(leaf):
                return _fetched(leaf)
            if id(leaf) not in results:  # an op runs once, however often it is listed
                results[id(leaf)] = _fetched(leaf(**calls[id(leaf)][1]))
            return results[id(leaf)]

        with self.as_default():
            return map_leaves(fetch, fetches) if calls else _fetched(fetches)

    def close(self) -> None:
        """Let go of the session's own variables. Networks keep theirs."""
        self._store, self._collections, self._closed = VariableStore(), CollectionStore(), True

    def __enter__(self) -> "Session":
        block = self.as_default()
        block.__enter__()
        self._blocks.append(block)
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.pop().__exit__(None, None, None)
        self.close()


class _Process:
    session: Session | None = None
    configured = False


_entered: ContextVar[Session | None] = ContextVar("session", default=None)


def get_default_session() -> Session:
    """The session in force. One with default settings is made when first needed."""
    if entered := _entered.get():
        return entered
    if _Process.session is None or _Process.session._closed:
        _Process.session, _Process.configured = Session(), False
    return _Process.session


def init_tf(config_dict: Mapping[str, Any] | None = {}) -> None:
    """Configure the default session, join torchrun's process group, and seed torch.

    Unless `rnd.tf_random_seed` is given, the seed is drawn from NumPy's global generator. Each
    rank adds its number to the seeds. Later calls do nothing.
    """
    earlier = _Process.session
    is_open = earlier is not None and not earlier._closed
    if (is_open and _Process.configured) or _entered.get():
        return
    session = create_session({"rnd.tf_random_seed": "auto", **(config_dict or {})}, True)
    if earlier is not None and is_open:  # it may hold variables already
        earlier.device, _Process.session = session.device, earlier


def create_session(
    config_dict: Mapping[str, Any] | None = {}, force_as_default: bool = False
) -> Session:
    """A new session. Seeds, threads and `env.*` entries apply to the whole process.

    With `force_as_default`, it joins torchrun's process group as `init_tf` does.
    """
    config = dict(config_dict or {})
    for key in config:
        if key not in _KEYS and not str(key).startswith(_KEY_GROUPS):
            hint = suggestion(str(key), _KEYS) or f" Known settings: {listing(_KEYS)}."
            raise Error(f"{key!r} is not a session setting.{hint}")
    os.environ.update({k[4:]: str(v) for k, v in config.items() if k.startswith("env.")})
    if threads := config.get("intra_op_parallelism_threads"):
        torch.set_num_threads(threads)
    session = Session(_configured_device(config))
    if force_as_default:
        process_group.join(session.device)
    _seed(config)
    if force_as_default:
        process_group.share_seed()
        _Process.session, _Process.configured = session, True
    return session


def _seed(config: dict[str, Any]) -> None:
    rank = process_group.get_rank()
    if (seed := config.get("rnd.np_random_seed")) is not None:
        np.random.seed((seed + rank) % 2**32)
    if (seed := config.get("rnd.tf_random_seed")) is not None:
        torch.manual_seed((np.random.randint(2**31) if seed == "auto" else seed) + rank)


def run(*args: Any, **kwargs: Any) -> Any:
    """`Session.run` in the default session."""
    return get_default_session().run(*args, **kwargs)


def run_in_session(session: Session, *args: Any, **kwargs: Any) -> Any:
    """`Session.run` in the given session."""
    return session.run(*args, **kwargs)


def current_mode() -> bool | None:
    """Whether the tower, the `Function` or else the session is training; `None` if none says."""
    mode = modes.training.get()
    return get_default_session()._training if mode is None else mode


def current_value(setting: Any, name: str) -> float:
    """The present value of a setting that may change at each step, such as a learning rate."""
    value = setting
    try:
        value = setting() if callable(setting) else setting
        number = float(value.detach() if isinstance(value, torch.Tensor) else value)
        if not math.isfinite(number):
            raise ValueError(number)
    except (TypeError, ValueError) as error:
        raise Error(
            f"{name} must be a finite number, a tensor of one, or a callable without arguments "
            f"that gives one; got {value!r}."
        ) from error
    return number


def checked_device(device: torch.device | str | int | None) -> torch.device:
    """The device, after checking that it works. `None` stands for that of new networks."""
    if device is None:
        return modes.building_on.get() or get_default_session().device
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise Error(f"Device {device!r} cannot be used ({reason}). Try 'cpu'.") from error


def _configured_device(config: dict[str, Any]) -> Any:
    if "device" in config:
        return process_group.own_device(config["device"])
    if config.get("device_count", {}).get("GPU") == 0:
        return "cpu"
    visible = str(config.get("gpu_options.visible_device_list", ""))
    if not (visible and torch.cuda.is_available()):
        return None
    listed = visible.split(",")
    return f"cuda:{listed[int(os.environ.get('LOCAL_RANK', 0)) % len(listed)].strip()}"


def _feeds_for(function: Any, feeds: dict[str, Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-in functions have no signature
        return {}
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if missing := [p.name for p in named if p.default is p.empty and p.name not in feeds]:
        title = getattr(function, "__name__", repr(function))
        raise Error(f"The fetch {title} needs {listing(missing)}. Add that to feed_dict.")
    return {p.name: feeds[p.name] for p in named if p.name in feeds}


def _fetched(tree: Any) -> Any:
    """The tree with a NumPy copy of each tensor. Rank 0 gives a scalar, as in TensorFlow."""
    with claim(reads=leaves(tree)):
        return map_leaves(lambda x: to_numpy(x)[()] if torch.is_tensor(x) else x, tree)
