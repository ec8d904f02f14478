"""`save_checkpoint`: a module's weights in TensorFlow's names and layouts."""

import os
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from torchtfutil.base.arrays import as_tensor, as_torch_dtype
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.base.maths import survives_cast
from torchtfutil.checkpoints import dictionaries
from torchtfutil.checkpoints.axes import long_axes
from torchtfutil.checkpoints.cell_differences import ForgetBias
from torchtfutil.checkpoints.layouts import Transpose
from torchtfutil.checkpoints.name_map import NameMapping
from torchtfutil.checkpoints.name_pairs import RestoreReport
from torchtfutil.checkpoints.torch_layers import Destination
from torchtfutil.checkpoints.transforms import ChangedReader, Transform, ValueChanges
from torchtfutil.checkpoints.usual_names import usual_template
from torchtfutil.checkpoints.value_sources import ValueSource, open_source
from torchtfutil.checkpoints.variable_match import Match, Options
from torchtfutil.compat.formats.checkpoints.paths import meta_of
from torchtfutil.network.network import Network


def save_checkpoint(
    module: Network | nn.Module,
    path: str | os.PathLike[str],
    *,
    like: ValueSource | RestoreReport | None = None,
    mapping: NameMapping = None,
    strict: bool = True,
    network: str | int | None = None,
    ema: bool | str = False,
    layout: Literal["tensorflow", "torch"] | None = None,
    transpose: Transpose = None,
    transform: Transform = None,
    inverse: Transform = None,
    forget_bias: ForgetBias = None,
) -> str:
    """The reverse of `restore`: write the weights for TensorFlow. Returns the prefix or the file.

    - `like` is the original, or the report of restoring from it. It gives the names, shapes and
      types, every variable that the module lacks, and the `.meta` file. Without it, variables get
      TensorFlow's usual names, within the scopes that a dict `mapping` gives.
    - `inverse` undoes `transform`, and has the same forms.
    - The other options are those that `restore` took, with the same direction. A report has them.
    """
    if not isinstance(module, nn.Module):
        raise Error(
            f"save_checkpoint takes a Network or an nn.Module and then a path, not a "
            f"{type(module).__name__}. For a dict of arrays, use save_checkpoint_vars."
        )
    options = Options(mapping, strict, network, ema, layout, transpose, transform, forget_bias)
    if isinstance(like, RestoreReport):
        like, options = _remembered(like, options)
    if inverse is not None and options.transform is None:
        raise Error("inverse undoes a transform. Pass the transform= that restore took, too.")
    if is_new := like is None:
        like, options = usual_template(module, options)
    opened = open_source(like, module, options.network)
    with opened.reader as reader:
        match = Match(module, opened, options)
        report = match.report()
        if problems := match.problems(report, {}, both_ways=False):
            raise _refusal(match, "; ".join(problems))
        match.refuse_guesses({}, own_too=True)
        undo = ValueChanges(inverse, match.stored_names, "inverse", match.path)
        with claim(reads=[x for each in match.paired for x in each.tensors.values()]):
            new = {match.pairs[x.name].key: _stored(x, match, undo, is_new) for x in match.paired}
        values = dictionaries.readable_values(ChangedReader(reader, new))
    meta = meta_of(reader.path) if isinstance(like, str | os.PathLike) else None
    extra = {str(meta)[str(meta).rindex(".meta") :]: meta.read_bytes()} if meta else {}
    written = dictionaries.write_values(values, path, extra_files=extra)
    if report.missing:
        warn(f"{match.path} has no place for {listing(report.missing)}, so {written} lacks them.")
    return written


def _remembered(report: RestoreReport, given: Options) -> tuple[Any, Options]:
    if report._recipe is None:
        raise Error(
            "Only the report that restore returned knows its source, and a copy of it does not. "
            "Pass the original as like=, with the options that restore took."
        )
    usual = vars(Options())
    changes = {name: value for name, value in vars(given).items() if value is not usual[name]}
    return report._recipe.source, replace(report._recipe.options, **changes)


def _refusal(match: Match, problem: str) -> Error:
    return Error(
        f"{match.name} cannot be stored like {match.path}: {problem}. Nothing was written."
    )


def _stored(variable: Destination, match: Match, undo: ValueChanges, is_new: bool) -> np.ndarray:
    """A copy of the variable's value, as the file is to have it."""
    source = match.pairs[variable.name]
    name, info = match.local_name(source), match.reader.original.tensors[source.key]
    before = match.value(source.key)
    value = variable.from_torch(None if is_new else before).cpu()
    if match.transform.covers(name) or undo.covers(name):
        given = dictionaries.as_stored_array(value, name)
        undone = undo(name, given)
        # A transform that only adds or drops axes of size 1 needs no inverse.
        is_reshaped = undone.shape != info.shape and long_axes(undone.shape) == long_axes(
            info.shape
        )
        undone = undone.reshape(info.shape) if is_reshaped else undone
        is_answered = undo.covers(name) or is_reshaped or source.key not in match.reader.changed
        fits = is_answered and undone.shape == info.shape
        if not (fits and _is_close(as_tensor(match.transform(name, undone), name), value)):
            raise _refusal(match, _lack_of_inverse(name, info.shape, undo))
        # An inverse rounds, so what was not trained goes back as it came.
        is_unchanged = torch.equal(value, before.to(value.dtype))
        value = as_tensor(match.reader.original[source.key] if is_unchanged else undone, name)
    dtype = as_torch_dtype(info.dtype)
    if not (torch.can_cast(value.dtype, dtype) and survives_cast(value, dtype)):
        raise _refusal(match, f"{variable.name} has values that {info.dtype_name} cannot hold")
    return dictionaries.as_stored_array(value.to(dtype, copy=True), name)


def _is_close(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    if got.shape != wanted.shape or not (wanted.is_floating_point() and wanted.numel()):
        return torch.equal(got, wanted)
    limit = torch.finfo(wanted.dtype).eps ** 0.5 * float(wanted.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got.double(), wanted.double(), 0, limit, equal_nan=True)


def _lack_of_inverse(name: str, shape: tuple[int, ...], undo: ValueChanges) -> str:
    if not undo.covers(name):
        return f"the transform changes {name}, so pass an inverse= that undoes it"
    return (
        f"inverse does not undo the transform of {name}. It must give a value of shape "
        f"{list(shape)}, from which the transform gives the module's"
    )
