"""What `restore` takes from a file besides variables."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torchtfutil.checkpoints.mapping import Rename
from torchtfutil.errors import Error, listing
from torchtfutil.network import copying, module_state
from torchtfutil.network.module_state import FLAGS, KINDS, ModuleState, Parts
from torchtfutil.storage import reading
from torchtfutil.storage.safetensors_file import NamedObject


class OtherState:
    """`stored` is under the file's names, and `entries` under the target's.

    `report` compares the entries, which unlike the rest must have a partner.
    """

    def __init__(
        self, parts: Parts, stored: ModuleState, rename: Rename, entries: Mapping[str, Any]
    ) -> None:
        self._now = module_state.capture(parts)
        self._state: ModuleState = {kind: {} for kind in KINDS}
        self._state["entries"].update(entries)
        self.sources: dict[str, str] = {}
        for kind, values in stored.items():
            for name, value in values.items():
                with suppress(LookupError):  # a mapping need only know the variables
                    if (renamed := rename(name)) is not None:
                        self._state[kind][renamed], self.sources[renamed] = value, name
        self.report = copying.match(self._now["entries"], self._state["entries"])
        self._state["entries"] = {k: self._state["entries"][k] for k in self.report.copied}
        if named := [each.name for _, each in reading.find(self._state["entries"], NamedObject)]:
            raise Error(
                f"The stored extra state needs {listing(named)}, and restore imports nothing. Use "
                "torchtfutil.load with trust=True, or map that entry to None."
            )

    def chosen(self, is_complete: bool, exact: bool) -> ModuleState:
        """Unless `exact`, nothing is unfrozen: the target's owner has frozen it on purpose.

        A part of a model goes on to other uses, so only one that `is_complete` freezes anything.
        """
        if exact:
            return self._state
        state = {kind: values for kind, values in self._state.items() if kind not in FLAGS}
        for kind in FLAGS if is_complete else ():
            now = self._now[kind]
            state[kind] = {k: v and now[k] for k, v in self._state[kind].items() if k in now}
        # GAN loops freeze a whole network for a step, and that says nothing of its next use.
        if not any(self._state["requires_grad"].get(k, True) for k in self._now["requires_grad"]):
            state["requires_grad"] = {}
        return state
