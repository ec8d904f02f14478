"""`pickle.dump` after `install`: what holds a network is written as the original would write it."""

import copyreg
import io
import pickle
from typing import IO, Any

from torchtfutil.base import modes
from torchtfutil.compat.scripts.library import generations, script_network
from torchtfutil.compat.source.source_builder import SourceBuilder
from torchtfutil.exporting import tf_pickle
from torchtfutil.network.network import Network

_PLAIN = {"dump": pickle.dump}  # in a dict, where `install` does not replace it


class _SnapshotPickler(tf_pickle.LegacyPickler):
    def __init__(self, file: IO[bytes]) -> None:
        library, self._version = generations.own()
        super().__init__(file, library)
        table = copyreg.dispatch_table.items()
        self.dispatch_table = {
            k: v for k, v in table if not k.__module__.startswith("torchtfutil.")
        }

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, Network):
            return NotImplemented
        if not isinstance(obj._builder, SourceBuilder):
            return obj.__reduce_ex__(self.proto)  # type: ignore[attr-defined]
        state = tf_pickle.legacy_state(obj, self.library, self._version)
        script_network.for_script(state.get("components"))  # which the program may dump as well
        return copyreg.__newobj__, (obj.__class__,), state  # type: ignore[attr-defined]

    def save_other(self, obj: Any, name: str | None) -> None:
        pickle._Pickler.save_global(self, obj, name)  # type: ignore[attr-defined]


def legacy_bytes(obj: Any) -> bytes:
    with modes.holding(script_network.stops_pickler, False):
        _SnapshotPickler(buffer := io.BytesIO()).dump(obj)
    return buffer.getvalue()


def dumps(obj: Any, *args: Any, **options: Any) -> bytes:
    try:
        with modes.holding(script_network.stops_pickler, True):
            _PLAIN["dump"](obj, buffer := io.BytesIO(), *args, **options)
    except script_network.NetworkMet:
        return legacy_bytes(obj)
    return buffer.getvalue()


def dump(obj: Any, file: IO[bytes], *args: Any, **options: Any) -> None:
    if script_network.held:  # a file cannot take back what was written before a network was met
        file.write(dumps(obj, *args, **options))
    else:
        _PLAIN["dump"](obj, file, *args, **options)
