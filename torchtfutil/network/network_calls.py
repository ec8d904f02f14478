"""`Network`'s calls on tensors: their inputs, mode and turn, and an empty batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from torchtfutil.base import modes
from torchtfutil.base.arrays import STRING
from torchtfutil.base.errors import Error, suggestion
from torchtfutil.base.names import join_path
from torchtfutil.base.structures import leaves
from torchtfutil.network import input_checks, probes
from torchtfutil.network.body import Body, BuiltNetwork, Outputs, Signature, Template
from torchtfutil.network.input_checks import has_free_batch
from torchtfutil.network.module_modes import is_frozen
from torchtfutil.state.scopes import get_variable_scope
from torchtfutil.state.session import current_mode, get_default_session

_Call = Callable[[Sequence[torch.Tensor]], Outputs]


def as_list(outputs: Outputs) -> list[torch.Tensor]:
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def get_output_for(
    self: BuiltNetwork, *in_expr: Any, return_as_list: bool = False, **dynamic_kwargs: Any
) -> Any:
    """Tensors in and tensors out, differentiable twice. `None` stands for zeros.

    A graph's strings go in and come out as they do in `run`, since torch has no type for them.
    `is_training` defaults to that of the current tower, of `backend.set_training`, or of `train()`.
    """
    return self(*in_expr, **dynamic_kwargs, **{"return_as_list": True} if return_as_list else {})


def forward(
    self: BuiltNetwork, *in_expr: Any, return_as_list: bool = False, **dynamic_kwargs: Any
) -> Any:
    """What `net(...)` and `get_output_for` compute, between the network's hooks."""
    result = call(self, in_expr, _with_mode(self, dynamic_kwargs), inference=False)
    if modes.tower.get() and (scope := get_variable_scope())._store is None:
        # The outputs get names, by which a tower's handle finds them.
        store, templates = get_default_session()._collections, self._body.signature().outputs
        for template, output in zip(templates, as_list(result), strict=False):
            store.name_tensor(join_path(scope.name_scope, self.name, template.name), output)
    return as_list(result) if return_as_list else result


def get_activations(
    self: BuiltNetwork, *in_expr: Any, layers: str | Iterable[str], **dynamic_kwargs: Any
) -> dict[str, torch.Tensor]:
    """The outputs of the named layers (see `list_layers`) in one differentiable call."""
    is_single = isinstance(layers, str) or not isinstance(layers, Iterable)
    names = [str(layers)] if is_single else list(map(str, layers))
    found: dict[str, torch.Tensor] = {}
    body, kwargs = self._body, _with_mode(self, dynamic_kwargs)
    with body.turn(writes=True), body.recording(names, kwargs, found):
        outputs = self.get_output_for(*in_expr, return_as_list=True, **kwargs)
    templates = body.signature_for(in_expr, kwargs).inputs
    ends = [*input_checks.prepare(self.name, templates, in_expr, self.device), *outputs]
    end_names = [each.name for side in body.signature() for each in side]
    found = dict(zip(end_names, ends, strict=False)) | found
    for name in names:
        if name not in found:
            known = [layer.name for layer in self.list_layers()]
            if name in known:
                raise Error(
                    f"Layer {name} of {self.name} is not computed in this call: it is a "
                    "variable, or in a branch that these arguments and variables do not take."
                )
            hint = suggestion(name, known) or " print_layers() lists them."
            raise Error(f"{self.name} has no layer {name!r}.{hint}")
    return {name: found[name] for name in names}


def turn_to_call(body: Body) -> AbstractContextManager[None]:
    """Call `signature_for` first: only its trace shows whether the call writes variables."""
    return body.turn(writes=body.writes_in_calls() or modes.probing.get())


def call(
    network: BuiltNetwork, values: Sequence[Any], kwargs: Mapping[str, Any], inference: bool
) -> Outputs:
    body = network._body
    signature = body.signature_for(values, kwargs)
    tensors = input_checks.prepare(network.name, signature.inputs, values, network.device)
    with nullcontext() if inference else turn_to_call(body):  # `run` has its turn already
        if any(map(_is_empty, signature.inputs, tensors)):
            with probes.buffers_preserved(body.module):  # the statistics of no rows are NaN
                return _call_on_no_rows(
                    network.name, signature, tensors, lambda x: _compute(body, x, kwargs, inference)
                )
        return _compute(body, tensors, kwargs, inference)


def _with_mode(network: BuiltNetwork, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Add the surrounding mode or the network's, unless the arguments choose one."""
    body, mode = network._body, current_mode()
    if mode is None and network._mode is not None and body.torch_code is None:
        mode = network.training  # torch code has it in its module already
    if mode is None or modes.probing.get() or not body.has_modes():
        return kwargs
    chosen = {**body.static_kwargs, **kwargs}
    if "is_training" in chosen or chosen.get("is_validation"):
        return kwargs
    moded = {**kwargs, "is_training": mode and not is_frozen(body.module)}
    try:
        body.signature(moded)
    except Error as error:
        if "unexpected keyword argument 'is_training'" in str(error):
            return kwargs  # the source mentions is_training, but only in other functions
        raise
    return moded


def _compute(
    body: Body, tensors: Sequence[torch.Tensor], kwargs: Mapping[str, Any], inference: bool
) -> Outputs:
    if modes.probing.get():  # this is a component of a network that is being probed
        with probes.buffers_preserved(body.module):
            return body.call(tensors, kwargs, inference=True)
    if (mode := current_mode()) is None:
        return body.call(tensors, kwargs, inference)
    # Components, and `is_training()` in the network's own code, get the mode of this call.
    chosen = {**body.static_kwargs, **kwargs}
    own = chosen.get("is_training", mode and not (inference or chosen.get("is_validation")))
    with modes.holding(modes.training, bool(own)):
        return body.call(tensors, kwargs, inference)


def _call_on_no_rows(
    name: str, signature: Signature, tensors: Sequence[torch.Tensor], call: _Call
) -> Outputs:
    """The call's outputs or, if it fails, empty tensors of the right shapes.

    Some of torch's layers, such as grouped convolutions, cannot take an empty batch.
    """
    try:
        return call(tensors)
    except Exception as error:  # a user's module may raise anything
        failure = error
    if any(each.dtype == STRING for side in signature for each in side):
        raise failure  # an empty string is no file, so no other call can show the shapes
    shapes = [[0, *(size or 0 for size in y.shape[1:])] for y in signature.outputs]
    if not all(has_free_batch(y) and None not in y.shape[1:] for y in signature.outputs):
        # Each size is taken to grow evenly with the number of rows.
        pairs = zip(*(_shapes(rows, signature, tensors, call) for rows in (2, 4)), strict=True)
        shapes = [[2 * a - b for a, b in zip(*pair, strict=True)] for pair in pairs]
    if not all(min(shape, default=1) == 0 for shape in shapes):
        raise Error(f"{name} cannot compute on no rows ({failure}). Pass one or more.") from failure
    empty = tuple(
        tensors[0].new_zeros(shape, dtype=y.dtype)
        for shape, y in zip(shapes, signature.outputs, strict=True)
    )
    return empty[0] if len(empty) == 1 else empty


def _is_empty(template: Template, tensor: torch.Tensor) -> bool:
    return has_free_batch(template) and len(tensor) == 0


def _shapes(
    rows: int, signature: Signature, tensors: Sequence[torch.Tensor], call: _Call
) -> list[torch.Size]:
    zeros = [
        x.new_zeros(rows, *x.shape[1:]) if _is_empty(template, x) else x
        for template, x in zip(signature.inputs, tensors, strict=True)
    ]
    with torch.no_grad(), modes.holding(modes.probing, True):
        return [y.shape for y in leaves(call(zeros))]
