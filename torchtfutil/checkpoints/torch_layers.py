"""What TensorFlow calls the variables of torch's layers, and how it lays them out."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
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


@dataclass
class Destination:
    """A variable to fill. `layer` is the module that it belongs to, under the name `scope`."""

    name: str
    variable: torch.Tensor
    layer: nn.Module | None = None
    scope: str = ""
    attribute: str = ""

    @property
    def other_names(self) -> tuple[str, ...]:
        """Within the layer's scope."""
        if self.is_kernel:
            return _KERNEL if self.attribute not in ("weight_v", "original1") else ("v",)
        if isinstance(self.layer, (nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED)):
            return _BIAS if self.attribute == "bias" else ()
        if isinstance(self.layer, _NORMS):
            return _NORM_NAMES.get(self.attribute, ())
        if isinstance(self.layer, nn.Embedding | nn.EmbeddingBag):
            return _TABLE
        return _SLOPE if isinstance(self.layer, nn.PReLU) else ()

    @property
    def is_optional(self) -> bool:
        """TensorFlow's norms count no batches."""
        return isinstance(self.layer, _NORMS) and self.attribute == "num_batches_tracked"

    @property
    def is_norm_scale(self) -> bool:
        return isinstance(self.layer, _NORMS) and self.attribute == "weight"

    @property
    def is_kernel(self) -> bool:
        is_linear = isinstance(self.layer, (nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED))
        return is_linear and self.attribute in _KERNEL_ATTRIBUTES

    @property
    def is_rearranged(self) -> bool:
        return isinstance(self.layer, _REARRANGED)

    def is_called_as_in_torch(self, stored: str) -> bool | None:
        """Whether `stored` is a name from a state_dict. `None` if either side might use it."""
        own = _KERNEL_ATTRIBUTES if self.is_kernel else (self.attribute,)
        if "." in stored and stored.rpartition(".")[2] in own:
            return True
        is_bare = "/" not in stored or not self.scope  # a lone layer's follows its network's name
        return None if is_bare and stored.rpartition("/")[2] in own else False

    def tensorflow_shapes(self) -> list[tuple[int, ...]]:
        shape = tuple(self.variable.shape)
        if not self.is_kernel:
            return [shape]
        first, second, *field = shape
        shapes = [(*field, second, first)]
        if isinstance(self.layer, _CONVOLUTIONS) and self.layer.groups > 1 and second == 1:
            shapes.insert(0, (*field, self.layer.groups, first // self.layer.groups))
        return shapes

    def from_tensorflow(self, value: torch.Tensor) -> torch.Tensor:
        """`value` has one of `tensorflow_shapes`.

        A kernel's last two axes come first, swapped: [..., in, out] becomes [out, in, ...], and a
        transposed convolution's [..., out, in] becomes [in, out, ...]. A depthwise kernel's
        [..., in, multiplier] numbers its outputs in the order of [..., 1, out].
        """
        if not self.is_kernel:
            return value
        return value.reshape(self.tensorflow_shapes()[-1]).permute(-1, -2, *range(value.ndim - 2))


def destinations(variables: Mapping[str, torch.Tensor], root: nn.Module) -> list[Destination]:
    owners: dict[int, tuple[nn.Module, str, str]] = {}
    modules = dict(root.named_modules())
    for scope, module in modules.items():
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        if scope.endswith("parametrizations.weight"):
            scope = scope.removesuffix("parametrizations.weight").removesuffix(".")
        for attribute, tensor in own:
            owners.setdefault(id(tensor), (modules[scope], scope, attribute))
    return [Destination(name, each, *owners.get(id(each), ())) for name, each in variables.items()]
