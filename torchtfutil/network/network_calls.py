"""`Network`'s calls on tensors: their inputs, mode and turn, and an empty batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from torchtfutil.base import modes
from torchtfutil.base.arrays import STRING
from torchtfutil.base.errors import Error, suggestion
from torchtfutil.base.names import join_path
from torchtfutil.network import input_checks, output_trees, probes
from torchtfutil.network.body import Body, BuiltNetwork, Outputs, Signature, Template
from torchtfutil.network.input_checks import has_free_batch
from torchtfutil.network.module_modes import is_frozen
from torchtfutil.network.output_trees import as_list
from torchtfutil.state.scopes import get_variable_scope
from torchtfutil.state.session import current_mode, get_default_session

_Call = Callable[[Sequence[torch.Tensor]], Outputs]
#: The network that `run` is calling. Hooks and subclasses would see a keyword, and might drop it.
in_run: ContextVar[BuiltNetwork | None] = ContextVar("in_run", default=None)


def get_output_for(
    self: BuiltNetwork, *in_expr: Any, return_as_list: bool = False, **dynamic_kwargs: Any
) -> Any:
    """Tensors in and tensors out, differentiable twice. `None` stands for zeros.

    An input may be given by its name, and left out if it is not used.
    A graph's strings go in and come out as they do in `run`, since torch has no type for them.
    `is_training` defaults to that of the current tower, of `backend.set_training`, or of `train()`.
    """
    result = nn.Module.__call__(self, *in_expr, **dynamic_kwargs)
    return as_list(result) if return_as_list else result


def forward(self: BuiltNetwork, *in_expr: Any, **dynamic_kwargs: Any) -> Any:
    """What every call of the network computes, between its hooks."""
    if in_run.get() is self:
        return call(self, in_expr, dynamic_kwargs, inference=True)
    result = call(self, *_arguments(self, in_expr, dynamic_kwargs), inference=False)
    if modes.tower.get() and (scope := get_variable_scope())._store is None:
        # The outputs get names, by which a tower's handle finds them.
        store, templates = get_default_session()._collections, self._body.signature().outputs
        for template, output in zip(templates, as_list(result), strict=False):
            store.name_tensor(join_path(scope.name_scope, self.name, template.name), output)
    return result


def get_activations(
    self: BuiltNetwork, *in_expr: Any, layers: str | Iterable[str], **dynamic_kwargs: Any
) -> dict[str, torch.Tensor]:
    """The outputs of the named layers (see `list_layers`) in one differentiable call."""
    is_single = isinstance(layers, str) or not isinstance(layers, Iterable)
    names = [str(layers)] if is_single else list(map(str, layers))
    found: dict[str, torch.Tensor] = {}
    body, (inputs, kwargs) = self._body, _arguments(self, in_expr, dynamic_kwargs)
    with body.turn(writes=True), body.recording(names, kwargs, found):
        outputs = self.get_output_for(*inputs, return_as_list=True, **kwargs)
    templates = body.signature_for(inputs, kwargs).inputs
    ends = [*input_checks.prepare(self.name, templates, inputs, self.device), *outputs]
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
                    network, signature, tensors, lambda x: _compute(body, x, kwargs, inference)
                )
        return _compute(body, tensors, kwargs, inference)


def _arguments(
    network: BuiltNetwork, given: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """A call's inputs in order, and its keywords."""
    inputs, kwargs = input_checks.by_name(network.name, network._body, given, kwargs)
    kwargs = _with_mode(network, kwargs)
    return input_checks.in_order(network.name, network._body, inputs, kwargs), kwargs


def _with_mode(network: BuiltNetwork, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Add the surrounding mode or the network's, unless the arguments choose one."""
    body, mode = network._body, current_mode()
    if mode is None and network._mode is not None and body.torch_code is None:
        mode = network.training  # torch code has it in its module already
        network._mode |= mode  # it may have been unfrozen since `train()`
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
    network: BuiltNetwork, signature: Signature, tensors: Sequence[torch.Tensor], call: _Call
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
    dtypes = [y.dtype for y in signature.outputs]
    form: Any = tuple(dtypes) if len(dtypes) > 1 else dtypes[0]
    is_plain = all(has_free_batch(y) and None not in y.shape[1:] for y in signature.outputs)
    if network._body.torch_code is not None or not is_plain:
        # Each size is taken to grow evenly with the number of rows.
        form, larger = (_on_zeros(rows, signature, tensors, call) for rows in (2, 4))
        pairs = zip(as_list(form), as_list(larger), strict=True)
        shapes = [[2 * a - b for a, b in zip(x.shape, y.shape, strict=True)] for x, y in pairs]
        dtypes = [y.dtype for y in as_list(form)]
    if not all(min(shape, default=1) == 0 for shape in shapes):
        problem = f"{network.name} cannot compute on no rows ({failure})"
        raise Error(f"{problem}. Pass one or more.") from failure
    empty = (tensors[0].new_zeros(s, dtype=dtype) for s, dtype in zip(shapes, dtypes, strict=True))
    return output_trees.refilled(form, empty)


def _is_empty(template: Template, tensor: torch.Tensor) -> bool:
    return has_free_batch(template) and tensor.shape[0] == 0


def _on_zeros(
    rows: int, signature: Signature, tensors: Sequence[torch.Tensor], call: _Call
) -> Outputs:
    zeros = [
        x.new_zeros(rows, *x.shape[1:]) if _is_empty(template, x) else x
        for template, x in zip(signature.inputs, tensors, strict=True)
    ]
    with torch.no_grad(), modes.holding(modes.probing, True):
        return call(zeros)
