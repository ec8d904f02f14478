"""torchrun's process group. Everything here also works in a lone process."""

import atexit
import importlib
import os
import secrets
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

from torchtfutil.base.devices import gpu_count, module_of
from torchtfutil.base.draws import seeded
from torchtfutil.base.errors import Error
from torchtfutil.base.transfers import upload

Value = TypeVar("Value")


class _Shared:
    """What all ranks know without asking each other."""

    seed: int | None = None
    launch = ""
    host_group: Any = None  # for small messages; `None` is torch's default group
    store: Any = None  # for messages that some rank may never send
    rank = 0
    meetings: ClassVar[Counter[str]] = Counter()
    initializations: ClassVar[Counter[str]] = Counter()


def get_rank() -> int:
    """This process's number under torchrun, or else 0."""
    return dist.get_rank() if _has_group() else 0


def get_world_size() -> int:
    """The number of processes under torchrun, or else 1."""
    return dist.get_world_size() if _has_group() else 1


def launch_name() -> str:
    """The same on all ranks, and new at each launch. It is empty if the caller made the group."""
    return _Shared.launch


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_gpu(kind: str = "cuda") -> str:
    """This rank's GPU, or outside torchrun the current one."""
    if "LOCAL_RANK" not in os.environ:
        return kind
    index, count = int(os.environ["LOCAL_RANK"]), gpu_count(torch.device(kind))
    if index >= count:
        raise Error(
            f"Local rank {index} has no GPU: this machine has {count}. Lower --nproc-per-node, or "
            "choose the device 'cpu'."
        )
    return f"{kind}:{index}"


def own_device(device: Value) -> Value | str:
    """A kind of GPU, such as "cuda", stands for this rank's. Anything else stays as it is."""
    kind = str(device)
    is_gpu = kind != "cpu" and hasattr(getattr(torch, kind, None), "device_count")
    return own_gpu(kind) if is_gpu and getattr(torch, kind).is_available() else device


def join(device: torch.device) -> None:
    """Join the group that torchrun describes in the environment, if there is one."""
    is_launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    if is_launched and device.index is not None and hasattr(module_of(device), "set_device"):
        module_of(device).set_device(device)
    if is_launched and not _has_group():
        backend = backend_for(device)
        # torch imports this later, and its default arguments would then keep the group for good.
        importlib.import_module("torch.distributed.nn")
        store, rank, size = next(dist.rendezvous("env://"))
        _Shared.launch = _name_of_attempt(store, rank, size)
        store = dist.PrefixStore(_Shared.launch, store)
        _Shared.store, _Shared.rank = store, rank
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        if backend == "gloo":  # after a failure, NCCL would wait here for the other ranks
            atexit.register(leave)
        elif os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
            # Gloo reports a dead rank at once, where NCCL would wait until this one is killed too.
            # Between machines it may need settings that the user has made only for NCCL.
            _Shared.host_group = dist.new_group(backend="gloo")
            atexit.register(_leave_host_group)


def backend_for(device: torch.device) -> str:
    """torch's choice, or Gloo where that is missing, as NCCL is on Windows."""
    name = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    name = name if dist.is_backend_available(name) else "gloo"
    if device.type not in dist.Backend.backend_capability[name] and is_one_of_several():
        raise Error(
            f"Ranks cannot exchange tensors that are on {device.type}. Start one process, or "
            "choose the device 'cpu'."
        )
    return name


def _name_of_attempt(store: Any, rank: int, size: int) -> str:
    """A new name that all ranks agree on.

    torchrun keeps its store over a restart, so without one a rank may read a dead rank's address
    and hang. Its count of restarts would not do, since each machine has its own.
    """
    own = secrets.token_hex(8)
    if rank:
        store.set(f"torchtfutil/caller/{rank}", own)
        name = store.get(f"torchtfutil/answer/{own}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    for other in range(1, size):
        while not store.check([f"{own}/heard/{other}"]):  # the caller may still be the dead one
            caller = store.get(f"torchtfutil/caller/{other}").decode()
            store.set(f"torchtfutil/answer/{caller}", own)
            time.sleep(0.002)
    return own


def is_one_of_several() -> bool:
    """Whether torchrun has started other ranks, joined or not."""
    return os.environ.get("WORLD_SIZE", "1") != "1"


def require_group() -> None:
    """Without the group, each rank would train alone and take itself for rank 0."""
    if is_one_of_several() and not _has_group():
        raise Error(
            "This process is one of several, but has not joined them. Call init_tf() first."
        )


def leave() -> None:
    if _has_group():
        dist.destroy_process_group()
        _Shared.host_group = None


def _leave_host_group() -> None:
    """Gloo's threads must end before Python does."""
    group, _Shared.host_group = _Shared.host_group, None
    if group is not None and _has_group():
        dist.destroy_process_group(group)


@contextmanager
def in_contact() -> Iterator[None]:
    """Around an exchange with the other ranks."""
    try:
        yield
    except RuntimeError as error:
        # Gloo has no error class of its own, but names its source file.
        if not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
            raise
        raise Error(
            f"Rank {get_rank()} has lost contact with another, which has died or stopped."
        ) from error


def can_meet() -> bool:
    """Not where the user has made the group."""
    return _Shared.store is not None


def announce(key: str, text: str = "") -> None:
    _Shared.store.set(f"{key}/{_Shared.rank}", text)


def heard(key: str, ranks: Iterable[int], seconds: float) -> list[str]:
    """What these ranks have announced, or nothing if one of them has not in time."""
    keys, deadline = [f"{key}/{rank}" for rank in ranks], time.monotonic() + seconds
    while not _Shared.store.check(keys):
        if time.monotonic() > deadline:
            return []
        time.sleep(0.005)
    return [_Shared.store.get(each).decode() for each in keys]


def meet(place: str, text: str, seconds: float) -> tuple[str, list[str]]:
    """A `gather` that gives up if a rank stays away. It also returns a name for the meeting."""
    key = f"{place} {_Shared.meetings[place]}"
    announce(key, text)
    if texts := heard(key, range(get_world_size()), seconds):
        _Shared.meetings[place] += 1
    else:
        _Shared.store.delete_key(f"{key}/{_Shared.rank}")
    return key, texts


def text_of_rank_0(place: str, text: str, seconds: float = 60) -> str:
    """What rank 0 had at this place, or else `text`. Any thread may ask, and rank 0 never waits."""
    if not can_meet():
        return text
    _Shared.meetings[place] += 1
    key = f"{place} {_Shared.meetings[place]}"
    if _Shared.rank == 0:
        announce(key, text)
    return next(iter(heard(key, [0], seconds)), text)


def gather(value: Value) -> list[Value]:
    """Every rank's value, in order of rank. Every rank must call this."""
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    with in_contact():
        dist.all_gather_object(values, value, _Shared.host_group)
    return values


def gather_numbers(numbers: Sequence[int], device: torch.device) -> list[Any]:
    """`gather` for a row of one length on every rank, in a single message.

    It goes through `device`, and so waits for that, only if the ranks have no other way.
    """
    row = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    if "cpu:" not in dist.get_backend_config(_Shared.host_group):
        row = upload(row, device)
    rows = row.new_empty(get_world_size(), len(row))
    with in_contact():
        dist.all_gather(list(rows), row, _Shared.host_group)
    return rows.tolist()


def value_of(rank: int, value: Value) -> Value:
    """The `value` of that rank. Every rank must call this."""
    box = [value]
    if get_world_size() > 1:
        with in_contact():
            dist.broadcast_object_list(box, rank, _Shared.host_group)
    return box[0]


def from_rank_0(function: Callable[[], Value]) -> Value:
    """Rank 0 alone calls it. Every rank must call this, and gets its result or its `Error`."""
    outcome: Any = None
    try:
        outcome = function() if get_rank() == 0 else None
    except Error as error:
        outcome = error
    if isinstance(outcome := value_of(0, outcome), Error):
        raise outcome
    return outcome


def on_any_rank(flag: bool, device: torch.device) -> bool:
    """Whether any rank's `flag` is set. Every rank must call this."""
    if get_world_size() == 1:
        return flag
    return [1] in gather_numbers([flag], device)


def values_of(
    rank: int, tensors: Sequence[torch.Tensor], device: torch.device
) -> list[torch.Tensor]:
    """That rank's copy of each tensor, in one message for each type. Every rank must call this."""
    # As bytes, because backends lack some types.
    moved = [upload(each, device) for each in tensors]
    return _in_messages(moved, lambda flat: dist.broadcast(flat.view(torch.uint8), src=rank))


def summed(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Each tensor's sum over the ranks, in one message for each type. Every rank must call this."""
    if get_world_size() == 1:
        return list(tensors)
    return _in_messages([upload(each, device) for each in tensors], dist.all_reduce)


def _in_messages(
    tensors: Sequence[torch.Tensor], exchange: Callable[[torch.Tensor], Any]
) -> list[torch.Tensor]:
    values: dict[int, torch.Tensor] = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        chosen = {i: each.detach() for i, each in enumerate(tensors) if each.dtype == dtype}
        flat = torch.cat([each.reshape(-1) for each in chosen.values()])
        if flat.numel():
            with in_contact():
                exchange(flat)
        parts = flat.split([each.numel() for each in chosen.values()])
        values |= {i: part.view(chosen[i].shape) for i, part in zip(chosen, parts, strict=True)}
    return [values[index] for index in range(len(tensors))]


def share_seed() -> None:
    """Every rank must call this, once torch is seeded."""
    if get_world_size() > 1:
        _Shared.seed = gather(torch.initial_seed())[0]


@contextmanager
def same_draws_on_every_rank(name: str, device: torch.device) -> Iterator[None]:
    """Seeds initial weights alike. It sends no message, so one rank may build a network alone."""
    seed = _Shared.seed
    if seed is None:
        yield
        return
    _Shared.initializations[name] += 1
    with seeded(zlib.crc32(f"{seed}/{name}/{_Shared.initializations[name]}".encode()), device):
        _Shared.seed = None  # components go on with their parent's draws
        try:
            yield
        finally:
            _Shared.seed = seed
