"""The operations of a torch network, seen by calling it on zeros."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchtfutil.backend.operations import Operation, Recorder
from torchtfutil.base.draws import draws_undone
from torchtfutil.base.names import join_path
from torchtfutil.base.structures import leaves
from torchtfutil.base.torch_internals import version
from torchtfutil.compat.ir.op_types import type_for
from torchtfutil.compat.runtime.layer_modules import LayerModule
from torchtfutil.network import output_trees, probes
from torchtfutil.network.network import Network
from torchtfutil.state import scopes
from torchtfutil.state.variable_store import VariableStore


def capture(network: Network) -> list[Operation]:
    """Calls it at two sizes to find the free axes. Its buffers and the random state are kept."""

    def call(zeros: list[torch.Tensor]) -> list[Operation]:
        watcher = _Watcher(network, zeros)
        with watcher.following_modules(), watcher:
            outputs = network._body.call(zeros, {}, inference=True)
        return watcher.finish(output_trees.as_list(outputs))

    device = network.device
    with (
        torch.inference_mode(False),
        probes.buffers_preserved(network.module),
        draws_undone(device),
        scopes.entered(scopes.VariableScope()),
    ):
        small, large = probes.probe(network.name, network.input_templates, device, call)
    shapes = {each.name: each.shape for each in large}
    for each in small:
        if each.shape and (other := shapes.get(each.name)):
            each.shape = [a if a == b else None for a, b in zip(each.shape, other, strict=False)]
    return small


class _Watcher(TorchFunctionMode):
    def __init__(self, network: Network, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._network, self._recorder = network, Recorder(network, network.scope)
        self._variables = {v: k.replace(".", "/") for k, v in network.vars.items()}
        self._modules = [""]
        self._makers: dict[torch.Tensor, Operation] = {}
        for name, tensor in zip(network.input_names, inputs, strict=True):
            self._makers[tensor] = self._add(name, "Placeholder", [], tensor)

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        def enter(path: str, *_: Any) -> None:
            self._modules.append(path.replace(".", "/"))

        def leave(*_: Any) -> None:
            self._modules.pop()

        with ExitStack() as hooks:
            for name, module in self._network.module.named_modules():
                # A network made from a function has name scopes instead.
                if not isinstance(module, VariableStore | LayerModule | torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [each for each in leaves([args, kwargs]) if isinstance(each, torch.Tensor)]
        versions = {each: version(each) for each in given if not each.is_inference()}
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "call")
        name = func.__self__.__name__ if name == "__get__" else name  # a property, such as `T`
        made = [args[0]] if name == "__setitem__" else list(filter(torch.is_tensor, leaves(result)))
        if all(each in versions and version(each) == versions[each] for each in made):
            return result  # no tensor, or one that was handed back unchanged
        scope = scopes.get_variable_scope().name_scope or self._modules[-1]
        kind = type_for(_REFLECTED.get(name, name).lower())
        sources = [self._maker(each, scope) for each in given]
        operation = self._add(join_path(scope, kind), kind, sources, made[0])
        self._makers.update(dict.fromkeys(made, operation))
        return result

    def finish(self, outputs: Any) -> list[Operation]:
        for name, tensor in zip(self._network.output_names, leaves(outputs), strict=False):
            self._add(name, "Identity", [self._maker(tensor, "")], tensor)
        for variable, name in self._variables.items():  # those that the call did not read
            self._recorder.variable(name, variable)
        return self._recorder.operations

    def _maker(self, tensor: torch.Tensor, scope: str) -> Operation:
        if tensor not in self._makers:
            if tensor in self._variables:
                return self._recorder.variable(self._variables[tensor], tensor)
            self._makers[tensor] = self._add(join_path(scope, "Const"), "Const", [], tensor)
        return self._makers[tensor]

    def _add(self, path: str, kind: str, inputs: list[Operation], y: torch.Tensor) -> Operation:
        return self._recorder.add(path, kind, inputs, y.shape, y.dtype)


_REFLECTED = {
    f"__{side}{name}__": name
    for side in "ri"
    for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")
}
