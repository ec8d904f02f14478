"""`export`: choosing the format, and checking what is asked of it."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torchtfutil.base.arrays import as_tensor, dtype_name
from torchtfutil.base.errors import Error, listing, suggestion
from torchtfutil.base.keywords import CUSTOMARY_ARGUMENTS
from torchtfutil.compat.runtime.layer_modules import LayeredStore
from torchtfutil.exporting import export_check, programs, rosinality, tf_pickle
from torchtfutil.exporting.export_check import ExportReport
from torchtfutil.network.network import Network
from torchtfutil.storage import stored_file

TOLERANCE = 1e-4
SUFFIXES = {
    "pt2": ".pt2",
    "onnx": ".onnx",
    "python": ".py",
    "rosinality": ".pt",
    "tf-pickle": ".pkl",
}
#: The formats that hold one network's computation. The others hold the variables of several.
PROGRAMS = {"pt2": programs.write_pt2, "onnx": programs.write_onnx, "python": programs.write_python}
_OPTIONS = {"rosinality": (), "tf-pickle": ("library", "example")}


def export(
    networks: Any,
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    expose: Mapping[str, Any] | None = None,
    example: Sequence[Any] | None = None,
    library: str | None = None,
    tolerance: float | None = None,
    verbose: bool = True,
) -> ExportReport:
    """Write a network for other tools, once the result has been compared with `run`.

    `format` is pt2, onnx, python, rosinality or tf-pickle; the default goes by the suffix. The
    last two also take a tuple such as (G, D, Gs). `kwargs` are fixed in the export, and `expose`
    holds keyword arguments, each with a typical value, that become its inputs. `example` holds
    arrays to check with, in place of random ones. `library` is the module of a pickle's `Network`.
    `tolerance` defaults to 1e-4, or to eight times the precision of a network's 16-bit type.
    """
    path = Path(path).expanduser()
    format = choose_format(path, format)
    if not any(stored_file.find(networks, Network)):
        raise Error(f"export takes a Network first, not a {type(networks).__name__}.")
    for _, net in stored_file.find(networks, Network):
        if isinstance(net.module, LayeredStore) and net.module.is_hooked():
            raise Error(f"{net.name} has hooks, which no export can hold. Remove them first.")
        dtype = net._body.float_type() or torch.float32
        if dtype != torch.float32 and format not in PROGRAMS:
            raise Error(
                f"{net.name} computes in {dtype_name(dtype)}, and the {format} format in float32. "
                "Export net.clone().float()."
            )
    if tolerance is None:
        tolerance = max(TOLERANCE, 8 * torch.finfo(dtype).eps)
    given = {
        "kwargs": kwargs or None,
        "expose": expose or None,
        "example": example,
        "library": library,
    }
    for name, value in given.items():
        if value is not None and name not in _OPTIONS.get(format, ("kwargs", "expose", "example")):
            flag = "set" if name == "kwargs" else name
            raise Error(f"The {format} format has no use for {name}= (--{flag}). Leave that out.")
    if not (isinstance(tolerance, numbers.Real) and 0 <= tolerance < math.inf):
        raise Error(f"The tolerance must be a finite number, such as 1e-3, not {tolerance!r}.")
    if not isinstance(example, list | tuple | None):
        raise Error("example must be a list with an array, or None, for each input.")
    if format == "rosinality":
        report = rosinality.write(networks, path, tolerance)
    elif format == "tf-pickle":
        report = tf_pickle.write(networks, path, library, example, tolerance)
    elif not isinstance(networks, Network):
        raise Error(f"The {format} format holds one network. Pass one, such as the last: Gs.")
    else:
        fixed, exposed = _arguments(networks, kwargs or {}, expose or {})
        job = programs.Job(export_check.on_cpu(networks), path, fixed, exposed, example, tolerance)
        report = PROGRAMS[format](job)
    if verbose:
        print(report)
    return report


def choose_format(path: Path, format: str | None) -> str:
    known = ", ".join(f"{name} ({suffix})" for name, suffix in SUFFIXES.items())
    named = next((k for k, suffix in SUFFIXES.items() if path.suffix.lower() == suffix), None)
    if (format := format or named) is None:
        raise Error(
            f"The name {path} does not say which format is meant. Choose from {known}. "
            "`torchtfutil convert` and torchtfutil.save write .safetensors."
        )
    if format not in SUFFIXES:
        raise Error(
            f"There is no format {format!r}.{suggestion(str(format), SUFFIXES)} There are {known}."
        )
    if named not in (None, format):
        raise Error(f"{path} is named like the {named} format. End it in {SUFFIXES[format]}.")
    if not path.name or path.is_dir():
        raise Error(f"{path} is a folder. Give the name of the file to write.")
    return format


def _arguments(
    net: Network, kwargs: Any, expose: Any
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    if not (isinstance(kwargs, Mapping) and isinstance(expose, Mapping)):
        raise Error("kwargs and expose must be dicts, such as {'truncation_psi': 0.7}.")
    for name in [*kwargs, *expose]:
        if name in kwargs and name in expose:
            raise Error(f"{name} cannot be both fixed and an input. Give it once.")
        if name in net.input_names:
            raise Error(
                f"{name} is an input of {net.name}, and stays one in the export. To check the "
                "export with a certain value of it, give that in example= (--example)."
            )
    exposed = {}
    for name, value in expose.items():
        tensor = as_tensor(value, f"The typical value of {name}").detach()
        dtype = (net._body.float_type() or torch.float32) if tensor.is_floating_point() else None
        exposed[name] = tensor.to("cpu", dtype, copy=True)
    for name in net._body.unread_arguments({**kwargs, **exposed}):
        if name not in CUSTOMARY_ARGUMENTS:
            raise Error(
                f"{net.name} has no argument {name} that this call would read. Check the "
                "spelling, or leave it out."
            )
    _require_exposable(net, kwargs, exposed)
    return dict(kwargs), exposed


def _require_exposable(net: Network, kwargs: Any, exposed: dict[str, torch.Tensor]) -> None:
    try:
        net._body.signature({**kwargs, **exposed})
    except Error as error:
        if not exposed:
            raise
        net._body.signature(kwargs)  # raises if the fixed arguments are at fault
        is_whole = any(x.dtype == torch.int64 for x in exposed.values())
        hint = " A whole number makes an integer input; write a real one as in 1.0." * is_whole
        raise Error(
            f"{net.name} cannot take {listing(exposed)} as inputs.{hint} Fix what it must know in "
            f"advance with kwargs= (--set). {error}"
        ) from error
