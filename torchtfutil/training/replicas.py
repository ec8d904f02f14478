"""Keeping each rank's copy of the variables and of the optimizer equal to the others."""

import atexit
import itertools
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchtfutil.base import process_group
from torchtfutil.base.checksums import checksum, checksums
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, warn
from torchtfutil.base.structures import map_leaves
from torchtfutil.base.torch_internals import Foreach
from torchtfutil.network.moving_average import known_averages
from torchtfutil.training import holders
from torchtfutil.training.gradient_lists import Tensors, distinct
from torchtfutil.training.holders import Holders
from torchtfutil.training.loss_scale import LossScale
from torchtfutil.training.slots import Slots

# The holders of the latest optimizers, because one optimizer's loss may run another's network.
# The references are strong, since each rank's garbage collector would drop them at another time.
_recent: deque[Holders] = deque(maxlen=8)
# By id: the checksum that a tensor had when it was last the same on all ranks, as a place in a
# tensor of checksums. It tells which rank has changed the tensor since.
_agreed: dict[int, tuple[torch.Tensor, int]] = {}
_numbers = itertools.count()
_wrappers: "weakref.WeakKeyDictionary[Replicas, Any]" = weakref.WeakKeyDictionary()


@atexit.register
def _release_groups() -> None:
    """DDP keeps Gloo's threads alive, and one that frees a tensor while Python ends aborts it."""
    groups = [each.process_group for each in _wrappers.values()]
    _wrappers.clear()
    groups.clear()  # last, since only this way of freeing a group lets its threads have the GIL


class _Mailbox(nn.Module):
    """Parameters that only receive gradients, which DDP then averages in buckets.

    DDP around the network itself would break on gradient penalties, on two optimizers for one
    network and on unused variables, and would average half-precision gradients as they are.
    """

    def __init__(self, like: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.boxes = nn.ParameterList(nn.Parameter(each.detach()) for each in like)

    def forward(self) -> Tensors:
        return [box.view_as(box) for box in self.boxes]


class Replicas:
    """Every rank must make this, and call its methods, in the same order."""

    def __init__(
        self, name: str, slots: Slots, scale: LossScale, owner: Any, device: torch.device
    ) -> None:
        self._name, self._slots, self._scale, self._owner = name, slots, scale, owner
        self._device = device
        self._number = next(_numbers)  # differs if the ranks step their optimizers in other orders
        self._holders = Holders()
        self._searched_at: tuple[int, int] | None = None
        self._has_stepped = self._differed = False
        self._mailed: list[int] = []
        self._have_unused: list[int] = []  # for each rank, whether it lacks some gradient
        #: Whether some rank came to the latest `align` ahead of its step, to read the gradients.
        self.was_read = False

    def align(
        self, trained: Tensors, settings: dict[str, Any] | None, count: int, has_unused: bool
    ) -> list[int]:
        """Make the replicas equal before a step. Returns how many gradients count on each rank.

        Usually that takes one small message of checksums, and one with the buffers. Ahead of
        the step, `settings` is `None`.
        """
        if self._searched_at and self._holders not in _recent:
            _recent.append(self._holders)
        chosen = set(map(id, trained))
        plan = self._number, [(x.shape, x.dtype, id(x) in chosen) for x in self._slots.variables]
        watched, buffers = self._tensors()
        sums = checksums(watched, self._device)
        total = int((sums * torch.arange(1, 2 * len(sums), 2, device=self._device)).sum())
        # That wait has also brought the outcomes of queued steps.
        facts = repr([plan, _layout(watched + buffers), self._scale.settled()])
        needs_look = self._slots.were_replaced or self._searched_at != self._search_key()
        flags = [count, has_unused, settings is None, needs_look]
        own = [*flags, checksum(repr(settings)), checksum(facts), total]
        rows = process_group.gather_numbers(own, self._device)
        columns = map(list, zip(*rows, strict=True))
        counts, self._have_unused, are_early, looks_needed, *digests = columns
        self.was_read = any(are_early)
        if settings is None or self.was_read:  # they are compared when all have come to the step
            settings, digests = {}, digests[1:]
        if not any(looks_needed) and all(len(set(each)) == 1 for each in digests):
            _remember(watched, sums)
            _copy_from(0, buffers, self._device)
            self._differed = False
            return counts

        self._require_same(plan, settings)
        self._find_holders()
        holders.note_unshared(_recent)
        behind = self._align_variables(chosen)
        self._align_optimizers()
        # Gradients taken at outdated weights are left out. But if the weights differ at every step,
        # the forward pass changes them, as an Embedding's max_norm does, and all gradients count.
        kept = [0 if rank in behind else each for rank, each in enumerate(counts)]
        differed_before, self._differed = self._differed, bool(behind)
        return kept if any(kept) and not differed_before else counts

    def unused_everywhere(
        self, trained: Tensors, unused: set[torch.Tensor], counts: list[int]
    ) -> set[torch.Tensor]:
        """Takes a message only if each rank that counts lacks some gradient."""
        counting = [rank for rank, count in enumerate(counts) if count]
        if not all(self._have_unused[rank] for rank in counting):
            return set()
        rows = process_group.gather_numbers([each in unused for each in trained], self._device)
        return {x for i, x in enumerate(trained) if all(rows[rank][i] for rank in counting)}

    def average(self, trained: Tensors, sums: Tensors, counts: list[int]) -> Tensors:
        """The mean over all gradients of all ranks. `sums` are the totals of this rank."""
        if self._mailed != list(map(id, trained)):
            self._mailbox = _Mailbox(list(map(self._slots.master, trained)))
            _wrappers[self] = DistributedDataParallel(self._mailbox, init_sync=False)
            self._mailed = list(map(id, trained))
        with torch.enable_grad(), process_group.in_contact():
            torch.autograd.backward(_wrappers[self](), sums)
        means: Any = [box.grad for box in self._mailbox.boxes]
        self._mailbox.zero_grad()
        if sum(counts) != len(counts):
            Foreach.div_(means, sum(counts) / len(counts))
        return means

    def note_step(self, trained: Tensors) -> None:
        """Remember the checksums after a step, which changed all ranks alike."""
        _remember(trained, checksums(trained, self._device))
        self._has_stepped = True

    def _tensors(self) -> tuple[Tensors, Tensors]:
        """The tensors to compare, and the buffers to copy, which most forward passes change."""
        own = self._holders
        compared, buffers = list(self._slots.variables), []
        for each in dict.fromkeys([own, *_recent]):
            for variable in each.variables():
                if not isinstance(variable, nn.Parameter):
                    buffers.append(variable)
                elif each is own or variable in each.frozen:  # a forward pass may write to those
                    compared.append(variable)
        compared += holders.variables_of(each.module for each in own.averages)
        return distinct(compared), distinct(buffers)

    def _search_key(self) -> tuple[int, int]:
        return len(self._slots.variables), known_averages.count

    def _find_holders(self) -> None:
        if any(process_group.gather(self._searched_at != self._search_key())):
            if self._holders in _recent:
                _recent.remove(self._holders)
            self._holders = Holders()  # first, or the search would find modules that only we hold
            self._holders = holders.common_holders(list(self._slots.variables), self._owner)
            self._searched_at = self._search_key()
            _recent.append(self._holders)

    def _require_same(self, plan: Any, settings: dict[str, Any]) -> None:
        (first_plan, first), *others = process_group.gather((plan, settings))
        for rank, (plan, settings) in enumerate(others, 1):
            if plan != first_plan:
                raise self._other_variables(rank)
            for key in first | settings:
                if first.get(key) != settings.get(key):
                    raise Error(
                        f"Optimizer {self._name} has {key}={first.get(key)} on rank 0, but "
                        f"{settings.get(key)} on rank {rank}, so the replicas would drift apart. "
                        "Give every rank the same, in every step."
                    )

    def _other_variables(self, rank: int) -> Error:
        return Error(
            f"Optimizer {self._name} has other variables on rank {rank} than on rank 0. Build the "
            "same networks on every rank, freeze the same layers, and step their optimizers in "
            "the same order. Make a buffer that is meant to differ non-persistent."
        )

    def _align_variables(self, trained: set[int]) -> set[int]:
        """Copy each differing variable from the rank that changed it. Returns the ranks behind."""
        watched, buffers = self._tensors()
        own = checksums(watched, self._device).tolist()
        layouts, sums, earlier = zip(
            *process_group.gather((_layout(watched + buffers), own, _recalled(watched))),
            strict=True,
        )
        if odd := [rank for rank, layout in enumerate(layouts) if layout != layouts[0]]:
            raise self._other_variables(odd[0])
        ranks = range(len(sums))
        # For each tensor that differs, the ranks that changed it since it was last the same.
        changers = {
            i: [rank for rank in ranks if sums[rank][i] != earlier[rank][i]] or list(ranks)
            for i in range(len(watched))
            if any(each[i] != own[i] for each in sums)
        }
        stepped = [i for i in changers if id(watched[i]) in trained]
        # A rank that alone has loaded weights has also loaded the buffers and averages for them.
        leader = min((changers[i][0] for i in stepped if len(changers[i]) == 1), default=0)
        source = {i: leader if leader in found else found[0] for i, found in changers.items()}
        behind = {rank for i in stepped for rank in ranks if sums[rank][i] != sums[source[i]][i]}
        is_start = stepped and not self._has_stepped
        clones = holders.untouched_clones(list(self._slots.variables)) if is_start else []

        for rank in sorted(set(source.values())):
            _copy_from(rank, [watched[i] for i in source if source[i] == rank], self._device)
        _copy_from(leader, buffers, self._device)
        for clone, module in clones:  # or they would keep this rank's own initial weights
            _write(holders.variables_of([clone]), holders.variables_of([module]))
        contested = {id(watched[i]) for i, found in changers.items() if len(found) > 1}
        for average in self._holders.averages:
            variables = holders.variables_of([average.module])
            torch.autograd.graph.increment_version(variables)
            if not contested.isdisjoint(map(id, variables)):  # its float32 copies differ too
                average._exact_averages.clear()
        _remember(watched, checksums(watched, self._device))
        if any(sums[rank][i] != sums[source[i]][i] for i in stepped for rank in changers[i]):
            warn(
                f"The ranks gave {self._name} different weights, and now all have rank {leader}'s. "
                "Copies that you made yourself, other than by Network.clone, still differ."
            )
        return behind

    def _align_optimizers(self) -> None:
        """The slots and the loss scale come from the first rank that has replaced them."""
        log2 = self._scale.log2
        own = self._slots.were_replaced, log2.item(), log2.item() != self._scale.scheduled
        replaced, scales, rescaled = zip(*process_group.gather(own), strict=True)
        log2.fill_(scales[rescaled.index(True) if any(rescaled) else 0])
        if any(replaced):
            state, source = self._slots.state(), replaced.index(True)
            outline = _with_tensors(state, lambda x: checksums([x], x.device).item())
            if any(each != outline for each in process_group.gather(outline)):
                is_source = process_group.get_rank() == source
                sent: Any = _with_tensors(state, torch.Tensor.cpu) if is_source else None
                received = process_group.value_of(source, sent)
                if not is_source:
                    self._slots.load(received)
        self._slots.were_replaced = False


def _with_tensors(state: Any, function: Any) -> Any:
    return map_leaves(lambda each: function(each) if torch.is_tensor(each) else each, state)


def _layout(tensors: Tensors) -> list[Any]:
    return [(each.shape, each.dtype) for each in tensors]


def _remember(tensors: Tensors, sums: torch.Tensor) -> None:
    _agreed.update({id(each): (sums, index) for index, each in enumerate(tensors)})


def _recalled(tensors: Tensors) -> list[int | None]:
    places = [_agreed.get(id(each)) for each in tensors]
    lists = {id(sums): sums.tolist() for sums in distinct(each[0] for each in places if each)}
    return [lists[id(each[0])][each[1]] if each else None for each in places]


def _copy_from(rank: int, tensors: Tensors, device: torch.device) -> None:
    values = process_group.values_of(rank, tensors, device)
    if rank != process_group.get_rank():
        _write(tensors, values)


def _write(variables: Tensors, values: Tensors) -> None:
    with claim(writes=variables):
        for variable, value in zip(variables, values, strict=True):
            variable.data.copy_(value)  # through `data`, so a pending backward pass does not fail
        holders.refresh_frozen(variables)
