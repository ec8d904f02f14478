"""What `restore` takes from a file besides variables."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.checkpoints.name_map import Rename
from torchtfutil.checkpoints.name_pairs import Source
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.network import module_state, variable_copies
from torchtfutil.network.carried_state import are_equal
from torchtfutil.network.module_state import FLAGS, KINDS, ModuleState, Parts, loads_its_own_way
from torchtfutil.storage import stored_file
from torchtfutil.storage.saved_file import NamedObject


class OtherState:
    """A file's extra state, buffers and flags, under the target's names.

    `report` matches the extra state to the target's, and `sources` has its stored names.
    """

    def __init__(
        self,
        parts: Parts,
        stored: ModuleState,
        rename: Rename,
        variables: Iterable[Source],
        reader: CheckpointReader,
    ) -> None:
        self._state: ModuleState = {kind: {} for kind in KINDS}
        names = {}
        # A plain state_dict, or a file of version 1, keeps extra state among its variables.
        for each in variables:
            if module_state.is_extra_state(each.renamed):
                self._state["entries"][each.renamed] = as_tensor(reader[each.key], each.key)
                names[each.renamed] = each.key
        for kind, values in stored.items():
            for name, value in values.items():
                with suppress(LookupError):  # a mapping need only know the variables
                    if (renamed := rename(name)) is not None:
                        self._state[kind][renamed], names[renamed] = value, name
        is_needed = any(self._state.values()) or any(map(loads_its_own_way, parts.values()))
        self._now = module_state.capture(parts if is_needed else {})
        found = variable_copies.match(self._now["entries"], self._state["entries"])
        self.report = replace(found, unused=[names[name] for name in found.unused])
        self.sources = {name: names[name] for name in found.copied}
        self._state["entries"] = {name: self._state["entries"][name] for name in found.copied}
        if named := [x.name for _, x in stored_file.find(self._state["entries"], NamedObject)]:
            raise Error(
                f"The stored extra state needs {listing(named)}, and restore imports nothing. Use "
                "torchtfutil.load with trust=True, or map that entry to None."
            )

    def unmatched_buffers(self) -> list[str]:
        """The target's buffers that stay unfilled although the file has unused ones."""
        found = variable_copies.match(self._now["tensors"], self._state["tensors"])
        held = [name for name in found.missing if self._now["tensors"][name] is not None]
        return held if found.unused else []

    def keep_own_buffers(self, target: str) -> None:
        """For a target with other static arguments, whose buffers may be computed from those."""
        stored = self._state["tensors"]
        own = {k: v for k, v in self._now["tensors"].items() if k in stored and v is not None}
        if kept := [k for k, v in own.items() if v.numel() and not are_equal(v, stored[k])]:
            self._state["tensors"] = {k: v for k, v in stored.items() if k not in kept}
            warn(
                f"{target} has other static arguments than the stored network, so it keeps its own "
                f"non-persistent buffers {listing(kept)}. To get the stored ones, build it with "
                "the same arguments."
            )

    def chosen(self, is_complete: bool, exact: bool) -> ModuleState:
        """The state to set. Unless `exact`, nothing is unfrozen that the target's owner froze.

        Nothing is frozen either, unless the file has all the target's variables (`is_complete`).
        """
        if exact:
            return self._state
        state = {kind: values for kind, values in self._state.items() if kind not in FLAGS}
        for kind in FLAGS if is_complete else ():
            now = self._now[kind]
            state[kind] = {k: v and now[k] for k, v in self._state[kind].items() if k in now}
        # A wholly frozen network was probably saved in the middle of a GAN step, so ignore that.
        if not any(self._state["requires_grad"].get(k, True) for k in self._now["requires_grad"]):
            state["requires_grad"] = {}
        return state
