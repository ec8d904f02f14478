"""The ways to call a `Network`, and to look at its layers."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Self, cast

import torch

from torchtfutil.base import modes
from torchtfutil.base.errors import Error, suggestion
from torchtfutil.base.names import join_path
from torchtfutil.network import empty_batch, input_checks, layer_table, probes
from torchtfutil.network.body import Layer, Outputs
from torchtfutil.network.fields import NetworkFields
from torchtfutil.network.module_modes import is_frozen
from torchtfutil.network.runner import Run, Transform
from torchtfutil.state.scopes import get_variable_scope
from torchtfutil.state.session import Session, current_mode, get_default_session

if TYPE_CHECKING:
    from torchtfutil.network.network import Network


class NetworkCalls(NetworkFields):
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        network = super().__new__(cls)
        get_default_session()._collections.add_network(network)
        return network

    def get_output_for(
        self, *in_expr: Any, return_as_list: bool = False, **dynamic_kwargs: Any
    ) -> Any:
        """Tensors in and tensors out, differentiable twice. `None` stands for zeros.

        `is_training` defaults to that of the current tower, or of `backend.set_training`.
        """
        result = self._call(in_expr, self._with_mode(dynamic_kwargs), inference=False)
        if modes.tower.get():
            self._name_outputs(result)
        if return_as_list:
            return list(result) if isinstance(result, tuple) else [result]
        return result

    __call__ = get_output_for

    def run(
        self,
        *in_arrays: Any,
        return_as_list: bool = False,
        print_progress: bool = False,
        minibatch_size: int | None = None,
        num_gpus: int = 1,
        out_mul: float = 1.0,
        out_add: float = 0.0,
        out_shrink: int = 1,
        out_dtype: Any = None,
        input_transform: Transform = None,
        output_transform: Transform = None,
        assume_frozen: bool = False,
        **dynamic_kwargs: Any,
    ) -> Any:
        """Arrays in and arrays out, without autograd, `minibatch_size` rows at a time.

        A minibatch is shared among `num_gpus` towers. Each output passes `output_transform`, is
        multiplied, shifted and shrunk, then rounded and saturated to `out_dtype`. A transform is
        a function of torch tensors, or a dict of `func` and its keywords. `assume_frozen` is
        accepted for old scripts and changes nothing.
        """
        arrays = Run(
            network=cast("Network", self),
            dynamic_kwargs=dynamic_kwargs,
            print_progress=print_progress,
            minibatch_size=minibatch_size,
            num_gpus=num_gpus,
            out_mul=out_mul,
            out_add=out_add,
            out_shrink=out_shrink,
            out_dtype=out_dtype,
            input_transform=input_transform,
            output_transform=output_transform,
        )(in_arrays)
        if return_as_list:
            return arrays
        return arrays[0] if len(arrays) == 1 else tuple(arrays)

    def run_with_session(
        self,
        session: Session,
        *in_arrays: Any,
        return_as_list: bool = False,
        print_progress: bool = False,
        minibatch_size: int | None = None,
        num_gpus: int = 1,
        out_mul: float = 1.0,
        out_add: float = 0.0,
        out_shrink: int = 1,
        out_dtype: Any = None,
        **dynamic_kwargs: Any,
    ) -> Any:
        """`run`, with any of its arguments, while `session` is the default."""
        if not isinstance(session, Session):
            raise Error("run_with_session takes a session first, as create_session() returns.")
        with session.as_default():
            return self.run(
                *in_arrays,
                return_as_list=return_as_list,
                print_progress=print_progress,
                minibatch_size=minibatch_size,
                num_gpus=num_gpus,
                out_mul=out_mul,
                out_add=out_add,
                out_shrink=out_shrink,
                out_dtype=out_dtype,
                **dynamic_kwargs,
            )

    def get_activations(
        self, *in_expr: Any, layers: str | Iterable[str], **dynamic_kwargs: Any
    ) -> dict[str, torch.Tensor]:
        """The outputs of the named layers (see `list_layers`) in one differentiable call."""
        names = list(layers) if isinstance(layers, Iterable) else [layers]
        names = [layers] if isinstance(layers, str) else list(map(str, names))
        found: dict[str, torch.Tensor] = {}
        dynamic_kwargs = self._with_mode(dynamic_kwargs)
        with self._turn(writes=True), self._body.recording(names, dynamic_kwargs, found):
            outputs = self.get_output_for(*in_expr, return_as_list=True, **dynamic_kwargs)
        templates = self._body.signature_for(in_expr, dynamic_kwargs).inputs
        ends = [*input_checks.prepare(self.name, templates, in_expr, self.device), *outputs]
        found = dict(zip(self.input_names + self.output_names, ends, strict=False)) | found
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

    def _with_mode(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Add the surrounding mode, unless the call or the static arguments choose one."""
        mode = current_mode()
        if mode is None or probes.is_probing() or not self._body.has_modes():
            return kwargs
        chosen = {**self.static_kwargs, **kwargs}
        if "is_training" in chosen or chosen.get("is_validation"):
            return kwargs
        moded = {**kwargs, "is_training": mode and not is_frozen(self.module)}
        try:
            self._body.signature(moded)
        except Error as error:
            if "unexpected keyword argument 'is_training'" in str(error):
                return kwargs  # its source has the word, but only in other functions
            raise
        return moded

    def _name_outputs(self, result: Outputs) -> None:
        """So that a tower's handle finds them."""
        scope, store = get_variable_scope(), get_default_session()._collections
        if scope._store is None:
            outputs = result if isinstance(result, tuple) else [result]
            for name, output in zip(self.output_names, outputs, strict=False):
                store.name_tensor(join_path(scope.name_scope, self.name, name), output)

    def _calling(self) -> AbstractContextManager[None]:
        """Only after `signature_for`, whose trace shows whether the call writes."""
        return self._turn(writes=self._body.writes_in_calls() or probes.is_probing())

    def _call(self, values: Sequence[Any], kwargs: Mapping[str, Any], inference: bool) -> Outputs:
        signature, device = self._body.signature_for(values, kwargs), self.device
        tensors = input_checks.prepare(self.name, signature.inputs, values, device)
        with nullcontext() if inference else self._calling():  # `run` has its turn already
            if empty_batch.is_given(signature, tensors):
                with probes.buffers_preserved(self.module):  # the statistics of no rows are NaN
                    return empty_batch.outputs(
                        self.name, signature, tensors, lambda x: self._compute(x, kwargs, inference)
                    )
            return self._compute(tensors, kwargs, inference)

    def _compute(
        self, tensors: Sequence[torch.Tensor], kwargs: Mapping[str, Any], inference: bool
    ) -> Outputs:
        if probes.is_probing():  # as a component of a network that is being looked at
            with probes.buffers_preserved(self.module):
                return self._body.call(tensors, kwargs, inference=True)
        if (mode := current_mode()) is None:
            return self._body.call(tensors, kwargs, inference)
        # Components, and `is_training()` in the network's own code, follow this call.
        chosen = {**self.static_kwargs, **kwargs}
        own = chosen.get("is_training", mode and not (inference or chosen.get("is_validation")))
        with modes.holding(modes.training, bool(own)):
            return self._body.call(tensors, kwargs, inference)

    def list_layers(self) -> list[Layer]:
        """(name, output template, trainable variables) of each layer, in order."""
        return self._body.layers(cast("Network", self))

    def print_layers(
        self, title: str | None = None, hide_layers_with_no_params: bool = False
    ) -> None:
        rows = layer_table.layer_rows(self.list_layers(), self.vars)
        layer_table.print_table(
            self.name if title is None else title, rows, hide_layers_with_no_params
        )
