"""A legacy pickle, as the original libraries read it under TensorFlow 1 and NumPy 1."""

import copyreg
import functools
import io
import pickle
import re
from pathlib import Path
from types import FunctionType
from typing import IO, Any

from torchtfutil.base.arrays import to_numpy
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error
from torchtfutil.base.files import atomic_write
from torchtfutil.compat.formats.pickles import allowed_names
from torchtfutil.compat.source.source_builder import SourceBuilder
from torchtfutil.exporting import export_check
from torchtfutil.exporting.export_check import ExportReport
from torchtfutil.network import input_checks, stored_state
from torchtfutil.network.network import Network
from torchtfutil.storage import stored_file
from torchtfutil.storage.loader import Loader

TFUTIL, DNNLIB = "tfutil", "dnnlib.tflib.network"
_PROTOCOL = 4  # Python 3.4 reads it
_TENSORFLOW = {
    "as_dtype": "tensorflow.python.framework.dtypes",
    "Dimension": "tensorflow.python.framework.tensor_shape",
    "TensorShape": "tensorflow.python.framework.tensor_shape",
}


class LegacyPickler(pickle._Pickler):
    """The pure-Python pickler, which can name a class that does not import here."""

    def __init__(self, file: IO[bytes], library: str) -> None:
        super().__init__(file, _PROTOCOL)
        self.library = library
        self.dispatch_table = {}  # or types and shapes would be written as `torchtfutil._unpickle`

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Network):
            entries = legacy_state(obj, self.library)
            return copyreg.__newobj__, (obj.__class__,), entries  # type: ignore[attr-defined]
        return NotImplemented

    def save_global(self, obj: Any, name: str | None = None) -> None:
        if (found := self._old_name(obj)) is None:
            self.save_other(obj, name)
            return
        self.write(pickle.GLOBAL + "{}\n{}\n".format(*found).encode())  # type: ignore[attr-defined]
        self.memoize(obj)  # type: ignore[attr-defined]

    def save_other(self, obj: Any, name: str | None) -> None:
        raise Error(
            f"{getattr(obj, '__module__', '')}.{getattr(obj, '__name__', '')} is among the values "
            "to store, and the original library could not read it. Use plain data, and name "
            "functions by text."
        )

    dispatch = {**pickle._Pickler.dispatch, FunctionType: save_global}  # type: ignore[dict-item]  # noqa: RUF012

    def _old_name(self, obj: Any) -> tuple[str, str] | None:
        module, name = str(getattr(obj, "__module__", "")), getattr(obj, "__name__", "")
        if isinstance(obj, type) and issubclass(obj, Network):
            return self.library, "Network"
        if obj is EasyDict:
            return "config" if self.library == TFUTIL else "dnnlib.util", name
        if module.startswith("torchtfutil.") and name in _TENSORFLOW:
            return _TENSORFLOW[name], name
        if allowed_names.plain_name(module, name) is None:
            return None
        name = "bool_" if (module, name) == ("numpy", "bool") else name
        return module.replace("numpy._core", "numpy.core"), name


def _builder(net: Network) -> SourceBuilder:
    if not isinstance(net._builder, SourceBuilder):
        raise Error(
            f"{net.name} has no TensorFlow 1 build function, which a legacy pickle must hold. "
            "torchtfutil.save_checkpoint_vars writes its variables for TensorFlow."
        )
    return net._builder


def legacy_state(net: Network, library: str, version: int | None = None) -> stored_state.State:
    with net._body.turn(writes=False):
        entries = stored_state.export_state(net)
        entries["variables"] = [(name, to_numpy(value)[()]) for name, value in entries["variables"]]
    if version is not None and (version > 2 or not net.components):
        entries["version"] = version
    if library == TFUTIL:
        if net.components:
            raise Error(f"{net.name} has components, which tfutil lacks. Use the library {DNNLIB}.")
        entries["version"] = 2  # the only one that it takes
    if entries["version"] == 2 and not net.components:
        del entries["components"]
    if entries["version"] == 5:
        described = ("input_shapes", "output_shapes", "input_names", "output_names")
        entries |= {name: getattr(net, name) for name in described}
    return entries


def _usual_library(networks: list[Network]) -> str:
    functions = [_builder(net).function for net in networks]
    is_oldest = all(each.version == 2 and "dnnlib" not in each.words for each in functions)
    return TFUTIL if is_oldest else DNNLIB


def _rerun(net: Network, trial: export_check.Trial) -> Any:
    return export_check.outputs_of(net, trial.inputs, {})


def _examples(networks: list[Network], example: Any) -> list[Any]:
    """For each network the example, or `None` if it does not fit. It must fit at least one."""
    examples, misfits = [], []
    for net in networks:
        try:
            if example is not None:
                input_checks.prepare(net.name, net.input_templates, example, net.device)
            examples.append(example)
        except Error as error:
            examples.append(None)
            misfits.append(error)
    if len(misfits) == len(networks):
        raise misfits[-1]
    return examples


def write(
    content: Any, path: Path, library: str | None, example: Any, tolerance: float
) -> ExportReport:
    content = stored_file.in_legacy_form(content)
    networks = [net for _, net in stored_file.find(content, Network)]
    usual, buffer = _usual_library(networks), io.BytesIO()
    library = library or usual
    if not re.fullmatch(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", library, re.ASCII):
        raise Error(f"library must name a module, such as {TFUTIL} or {DNNLIB}, not {library!r}.")
    try:
        LegacyPickler(buffer, library).dump(content)
    except (pickle.PicklingError, TypeError) as error:
        raise Error(f"A value cannot be stored in a pickle: {error}. Use plain data.") from error

    file = stored_file.read_file(io.BytesIO(buffer.getvalue()), trust=False)
    file.is_pickle = False  # the import handlers have seen these networks already
    trust = all(_builder(net).lifts_guard for net in networks)
    twins = stored_file.find(Loader(file, "cpu", trust, None).load_all(), Network)
    report = ExportReport([path], 0.0, [])
    examples = _examples(networks, example)
    for net, (_, twin), own_example in zip(networks, twins, examples, strict=True):
        trials = export_check.trials(export_check.on_cpu(net), {}, example=own_example)
        found = export_check.difference(trials, functools.partial(_rerun, twin))
        export_check.require_close(f"The pickle of {net.name}", found, tolerance)
        report._include(found, trials)
    report.notes.append(
        f"It names {library}.Network. The check reloaded it here, not in TensorFlow."
    )
    with atomic_write(path) as temporary:
        temporary.write_bytes(buffer.getbuffer())
    return report
