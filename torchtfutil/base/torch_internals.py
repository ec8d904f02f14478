"""All that we use of torch's private interface, each with the reason why no public name will do.

Look here first when a new torch breaks something. tests/test_layers.py keeps private names out of
all other files.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as _module
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.spectral_norm import SpectralNorm as SpectralNormHook
from torch.utils import _python_dispatch, _pytree

_P = ParamSpec("_P")
_R = TypeVar("_R")

# A user's extra state may hold deques and classes that are registered with torch. Only torch's own
# walker enters those, and gives each container back with its type.
tree_flatten, tree_map_only = _pytree.tree_flatten, _pytree.tree_map_only

# Batch and instance norms, with their lazy forms, have no public class in common.
NormBase = nn.modules.batchnorm._NormBase
# Public functions apply these parametrizations, and only the class tells which one a layer has.
Orthogonal = parametrizations._Orthogonal
SpectralNorm = parametrizations._SpectralNorm
WeightNorm = parametrizations._WeightNorm


class Foreach:
    """Arithmetic on lists of tensors. Public functions would launch one GPU kernel a tensor."""

    add, add_, sub_ = torch._foreach_add, torch._foreach_add_, torch._foreach_sub_
    mul_, div_, lerp_ = torch._foreach_mul_, torch._foreach_div_, torch._foreach_lerp_
    mul, addcmul, addcmul_ = torch._foreach_mul, torch._foreach_addcmul, torch._foreach_addcmul_
    addcdiv_, copy_ = torch._foreach_addcdiv_, torch._foreach_copy_
    sqrt, sqrt_, norm = torch._foreach_sqrt, torch._foreach_sqrt_, torch._foreach_norm
    # Adam's step in one pass over memory. The public function takes seconds to import a compiler.
    adam_: Any = torch._fused_adam_
    # Sets a flag if an element is not finite. `GradScaler` would wait to read that flag.
    test_and_multiply_ = torch._amp_foreach_non_finite_check_and_unscale_


# Modules


def own_tensors(layers: Iterable[nn.Module]) -> list[torch.Tensor]:
    """Every call needs these, and `parameters()` with `buffers()` takes several times as long."""
    held = (each for layer in layers for each in (layer._parameters, layer._buffers))
    return [x for each in held for x in each.values() if x is not None]


def registered_children(module: nn.Module) -> list[nn.Module]:
    """`children()` also gives the layers of a traced network, which hold nothing but hooks."""
    return [child for child in module._modules.values() if child is not None]


def registered_modules(module: nn.Module) -> list[nn.Module]:
    """Likewise for `modules()`. Parents come before their children."""
    found, seen = [module], {id(module)}
    for each in found:
        for child in each._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def first_tensor(module: nn.Module) -> torch.Tensor | None:
    """A parameter, or else a buffer. Without any, `parameters()` would walk each traced layer."""
    layers = [module] if any(x is not None for x in module._parameters.values()) else None
    layers = layers or registered_modules(module)
    tables: list[Any] = [*(x._parameters for x in layers), *(x._buffers for x in layers)]
    return next((x for table in tables for x in table.values() if x is not None), None)


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules. torch does not list hooks."""
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def with_hooks(modules: Mapping[str, nn.Module]) -> list[str]:
    """Those whose call does more than their class's `forward`. torch does not list hooks."""
    if has_global_hooks():
        return list(modules)
    return [
        name
        for name, held in zip(modules, map(vars, modules.values()), strict=True)
        if held["_forward_hooks"]
        or held["_forward_pre_hooks"]
        or held["_backward_hooks"]
        or held["_backward_pre_hooks"]
        or "forward" in held  # some libraries hook by replacing it
    ]


def buffer_places(layer: nn.Module) -> dict[str, torch.Tensor | None]:
    """The layer's live table of buffers. `named_buffers` leaves out those that are still `None`."""
    return layer._buffers


def is_constructed(module: nn.Module) -> bool:
    """False if `nn.Module.__init__` has not run. Every public method then fails."""
    return "_modules" in vars(module)


def set_child(parent: Any, name: str, child: nn.Module) -> None:
    """`add_module` refuses a name that the parent's class has as a property."""
    parent._modules[name] = child


class FollowsConversions(nn.Module):
    """A parent's `to`, `cuda` and `half` do not call those of a child, but only its `_apply`."""

    def _converted(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Called with what is about to be done to each parameter and buffer."""

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._converted(fn)
        return super()._apply(fn, recurse)


def reset_method(layer: nn.Module) -> Callable[[], Any] | None:
    """Attention and transformer layers have `reset_parameters` only under a private name."""
    return getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)


def has_own_loader(layer: nn.Module) -> bool:
    """Whether a hook or method of its own sees the stored values. torch does not list hooks."""
    return bool(layer._load_state_dict_pre_hooks) or _overrides(layer, "_load_from_state_dict")


def has_own_state_dict(module: nn.Module) -> bool:
    """Whether a layer has its own hooks or methods to save or load. torch does not list hooks."""
    methods = ("state_dict", "_save_to_state_dict", "load_state_dict", "_load_from_state_dict")
    layers = list(module.modules())
    kinds = {type(layer): layer for layer in layers}.values()
    return any(_overrides(x, name) for x in kinds for name in (*methods, "set_extra_state")) or any(
        x._state_dict_hooks or x._load_state_dict_pre_hooks or x._load_state_dict_post_hooks
        for x in layers
    )


def _overrides(layer: nn.Module, method: str) -> bool:
    return not str(getattr(type(layer), method).__module__).startswith("torch.nn.modules.")


def with_layer_versions(values: Mapping[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
    """A state_dict has the layers' versions in a private field. Without, it counts as old."""
    ordered: Any = OrderedDict(values)
    ordered._metadata = getattr(like, "_metadata", None)
    return ordered


def spectral_norms(module: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """The weight as a matrix, `u` and `v` of each. They are private in both of torch's forms."""
    for layer in module.modules():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNormHook):
                weight, u, v = (getattr(layer, f"{hook.name}_{x}") for x in ("orig", "u", "v"))
                yield hook.reshape_weight_to_matrix(weight), u, v
        if isinstance(layer, parametrize.ParametrizationList):
            for index, step in enumerate(layer):
                if isinstance(step, SpectralNorm) and hasattr(step, "_u"):
                    given: Any = tuple(layer.parameters(recurse=False))
                    for earlier in list(layer)[:index]:
                        given = (earlier(*given),)
                    yield step._reshape_weight_to_matrix(*given), step._u, step._v


def spectral_norm_of(layer: nn.Module) -> tuple[Any, torch.Tensor, torch.Tensor] | None:
    """The hook or the lone parametrization that normalises `weight`, with its private u and v."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, SpectralNormHook) and hook.name == "weight":
            return hook, layer.get_buffer("weight_u"), layer.get_buffer("weight_v")
    first, *others = dict(getattr(layer, "parametrizations", {})).get("weight", [None])
    is_alone = isinstance(first, SpectralNorm) and hasattr(first, "_u") and not others
    return (first, first._u, first._v) if is_alone else None


# Autograd


def version(tensor: torch.Tensor) -> int:
    """The count of writes in place. The public interface can raise it, but cannot read it."""
    return tensor._version


def viewed_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of. Nothing public tells."""
    return tensor._base


def next_node_number() -> int:
    """Autograd numbers a thread's nodes as it makes them. Nothing public tells a node's age."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    """What `next_node_number` gave just before this node was made."""
    return node._sequence_nr()


def saved_values(node: Any) -> list[Any]:
    """What a node keeps for the backward pass. torch's own nodes have only private names for it."""
    return [getattr(node, x) for x in dir(node) if x.startswith("_saved_") or x == "saved_tensors"]


def after_backward_pass(callback: Callable[[], Any]) -> None:
    """Call it when the running pass ends. Public hooks belong to a tensor or node, not a pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward_pass() -> bool:
    """Whether autograd's engine has called us. There is no public test."""
    return torch._C._current_graph_task_id() != -1


def in_forward_ad() -> bool:
    """Whether a `dual_level` is open. `unpack_dual` would have to be asked for every tensor."""
    return torch.autograd.forward_ad._current_level >= 0


def in_func_transform() -> bool:
    """Whether `vmap`, `grad` or another of `torch.func` is running. There is no public test."""
    return torch._C._are_functorch_transforms_active()


def outside_func_transforms() -> AbstractContextManager[Any]:
    """A block whose new tensors `torch.func` does not wrap. Nothing public pauses a transform."""
    return torch._C._DisableFuncTorch()


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it is under `vmap`, or the older one that autograd uses. There is no public test."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


# Optimizers


def without_step_hooks(step: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a `step` that calls another optimizer's. torch would run the global hooks twice."""
    step.hooked = True  # type: ignore[attr-defined]
    return step


def share_step_hooks(source: Any, target: Any) -> None:
    """`target` runs those of `source`, also later ones. torch does not list hooks."""
    target._optimizer_step_pre_hooks = source._optimizer_step_pre_hooks
    target._optimizer_step_post_hooks = source._optimizer_step_post_hooks


def has_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


# Tensor subclasses


def tensor_without_values(kind: Any, like: torch.Tensor) -> Any:
    """An instance with a shape, type and device, but no memory. Only a private method makes one."""
    return kind._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=like.device
    )


def subclasses_ignored() -> AbstractContextManager[Any]:
    """A block without `__torch_function__`. The public way would make each result an instance."""
    return torch._C.DisableTorchFunctionSubclass()


# torch.compile and torch.export ask these of every parameter's gradient, beside public ones.
PRIVATE_DESCRIPTIONS = ("_is_view", "_base")


# Summaries


def write_summary(writer: Any, summary: Any, step: int | None) -> None:
    """`SummaryWriter` has a public method for each kind of value, but none for a whole summary."""
    is_torchs = not hasattr(writer, "add_summary")  # and not a program's `tf.summary.FileWriter`
    (writer._get_file_writer() if is_torchs else writer).add_summary(summary, step)


# torch.compile and torch.export


def has_compiled_part(module: nn.Module) -> bool:
    """Whether `Module.compile` or `torch.compile` was used on a layer. There is no public test."""
    return any(x._compiled_call_impl or hasattr(x, "_orig_mod") for x in module.modules())


def sizes_may_be_one() -> AbstractContextManager[Any]:
    """A block in which `torch.export` lets a free size be 1. It has no public option for that."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


@contextmanager
def hidden_from_export() -> Iterator[None]:
    """A block whose tensors have values, and are not recorded. Nothing public pauses an export."""
    if not torch.compiler.is_exporting():
        yield
        return
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def input_guards(program: Any) -> list[str]:
    """The live list of an exported program's checks of its inputs. Nothing public removes one."""
    return getattr(program, "_guards_code", [])


def hidden_from_dynamo(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, put off until it is needed, because it imports `torch._dynamo`."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        is_watched = torch.compiler.is_dynamo_compiling()
        return (torch.compiler.disable(function) if is_watched else function)(*args, **kwargs)

    return call
