"""What TensorFlow calls the variables of torch's layers, and how it lays them out."""

from dataclasses import dataclass

import torch
from torch import nn

from torchtfutil.base import torch_internals
from torchtfutil.compat.ir.blocks import GraphStore
from torchtfutil.network.module_body import module_variables
from torchtfutil.network.network import Network
from torchtfutil.state.variable_store import VariableStore

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (torch_internals.NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
# Their gates or heads are arranged differently, which no transposition puts right.
_REARRANGED = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)

# In lower case. The empty name stands for a variable that is called like the layer itself.
_KERNEL = (
    *("kernel", "_kernel", "weight", "weights", "w", "matrix", "filter", "filters", ""),
    *("depthwise_kernel", "depthwise_weights", "depthwise_filter"),
    *("pointwise_kernel", "pointwise_weights", "pointwise_filter"),
)
_BIAS = ("bias", "biases", "b")
_NORM_NAMES = {
    "weight": ("gamma", "scale"),
    "bias": ("beta", "offset", "shift"),
    "running_mean": ("moving_mean", "mean", "mean/ema"),
    "running_var": ("moving_variance", "variance", "variance/ema"),
}
_TABLE = ("embeddings", "_embeddings", "embedding", "weights", "w", "")
_SLOPE = ("alpha", "alphas", "")
# Weight normalisation and spectral normalisation keep the kernel under these names.
_KERNEL_ATTRIBUTES = ("weight", "weight_orig", "weight_v", "original", "original1")
# The parametrizations whose original is a kernel like the layer's own.
_RESCALING = (torch_internals.WeightNorm, torch_internals.SpectralNorm, nn.Identity)


@dataclass
class Destination:
    """A variable to fill. `layer` is the module that it belongs to, under the name `scope`."""

    name: str
    variable: torch.Tensor
    layer: nn.Module | None = None
    scope: str = ""
    attribute: str = ""
    parametrizations: tuple[nn.Module, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.shape)

    @property
    def other_names(self) -> tuple[str, ...]:
        """What TensorFlow may call this variable, within the layer's scope."""
        if self.is_kernel:
            return _KERNEL if self.attribute not in ("weight_v", "original1") else ("v",)
        if isinstance(self.layer, (nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED)):
            return _BIAS if self.attribute == "bias" else ()
        if isinstance(self.layer, _NORMS):
            return _NORM_NAMES.get(self.attribute, ())
        if isinstance(self.layer, nn.Embedding | nn.EmbeddingBag):
            return _TABLE if self.is_table else ()
        return _SLOPE if isinstance(self.layer, nn.PReLU) else ()

    @property
    def is_optional(self) -> bool:
        """Whether a file may lack it: TensorFlow's norms have no batch counter."""
        return isinstance(self.layer, _NORMS) and self.attribute == "num_batches_tracked"

    @property
    def is_norm_scale(self) -> bool:
        return isinstance(self.layer, _NORMS) and self.attribute == "weight"

    @property
    def is_kernel(self) -> bool:
        return self._is_weight_of(nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED)

    @property
    def is_table(self) -> bool:
        return self._is_weight_of(nn.Embedding, nn.EmbeddingBag)

    def _is_weight_of(self, *kinds: type) -> bool:
        is_weight = self.attribute in _KERNEL_ATTRIBUTES and len(self.shape) > 1
        return is_weight and isinstance(self.layer, kinds)

    @property
    def is_rearranged(self) -> bool:
        is_coded = any(isinstance(x, torch_internals.Orthogonal) for x in self.parametrizations)
        return is_coded or isinstance(self.layer, _REARRANGED)

    @property
    def has_known_layout(self) -> bool:
        if len(self.shape) < 2 or self.is_rearranged:
            return True
        is_plain = all(isinstance(each, _RESCALING) for each in self.parametrizations)
        return is_plain and (self.is_kernel or self.is_table)

    @property
    def is_scoped(self) -> bool:
        """Whether `get_variable` made it, so that its name is in TensorFlow's style."""
        return isinstance(self.layer, VariableStore)

    @property
    def is_traced(self) -> bool:
        """Whether TensorFlow's operations use it."""
        return isinstance(self.layer, GraphStore)

    def is_called_as_in_torch(self, stored: str) -> bool | None:
        """Whether `stored` is a name from a state_dict. `None` if either side might use it."""
        last, own_last = stored.rpartition("/")[2], self.name.rpartition("/")[2]
        if self.is_scoped:
            is_dotted = "." in last and last.rpartition(".")[2] in _KERNEL_ATTRIBUTES
            return is_dotted and last != own_last
        own = (*(_KERNEL_ATTRIBUTES if self.is_kernel else ()), own_last.rpartition(".")[2])
        if "." in last and last.rpartition(".")[2] in own:
            return True
        # If the network is a single layer, its `weight` is stored as `NETWORK/weight`.
        is_bare = "/" not in stored or "." not in own_last
        return None if is_bare and last in own else False

    def tensorflow_shapes(self) -> list[tuple[int, ...]]:
        """The shapes that TensorFlow may store this kernel in; a depthwise one has two."""
        first, second, *field = self.shape
        shapes = [(*field, second, first)]
        if isinstance(self.layer, _CONVOLUTIONS) and self.layer.groups > 1 and second == 1:
            shapes.insert(0, (*field, self.layer.groups, first // self.layer.groups))
        return shapes


def destinations(target: Network | nn.Module) -> list[Destination]:
    root = target.module if isinstance(target, Network) else target
    variables = target.vars if isinstance(target, Network) else module_variables(target)
    owners: dict[int, tuple[nn.Module, str, str, tuple[nn.Module, ...]]] = {}
    modules = dict(root.named_modules())
    for scope, module in modules.items():
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        steps: tuple[nn.Module, ...] = ()
        if scope.endswith("parametrizations.weight"):
            steps = tuple(module.children())
            scope = scope.removesuffix("parametrizations.weight").removesuffix(".")
        for attribute, tensor in own:
            owners.setdefault(id(tensor), (modules[scope], scope, attribute, steps))
    return [Destination(name, each, *owners.get(id(each), ())) for name, each in variables.items()]
