"""What TensorFlow calls the variables of torch's layers, and how it lays them out."""

import re
from dataclasses import dataclass

import torch
from torch import nn

from torchtfutil.base import torch_internals
from torchtfutil.checkpoints.axes import Conversion, Shape, to_torch
from torchtfutil.compat.ir.blocks import GraphStore
from torchtfutil.network.module_body import module_variables
from torchtfutil.network.network import Network
from torchtfutil.state.variable_store import VariableStore

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (torch_internals.NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
# Their gates or heads are arranged differently, which no transposition puts right.
_REARRANGED = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)

Values = dict[str, torch.Tensor]

# For each role, in lower case. The empty name stands for a variable called like the layer itself.
ENDINGS = {
    "kernel": (
        *("kernel", "_kernel", "weight", "weights", "w", "matrix", "filter", "filters", ""),
        *("depthwise_kernel", "depthwise_weights", "depthwise_filter"),
        *("pointwise_kernel", "pointwise_weights", "pointwise_filter"),
    ),
    "bias": ("bias", "biases", "b"),
    "scale": ("gamma", "scale"),
    "offset": ("beta", "offset", "shift"),
    "mean": ("moving_mean", "mean", "mean/ema"),
    "variance": ("moving_variance", "variance", "variance/ema"),
    "table": ("embeddings", "_embeddings", "embedding", "weights", "w", ""),
    "slope": ("alpha", "alphas", "prelu", "slope", ""),
    "u": ("u", "u0", "u_var", "kernel/u", "kernel/u_var", "spectral_norm/u"),
}
_ROLE_WORDS = {word for words in ENDINGS.values() for word in words}
_NORM_ROLES = {
    "weight": "scale",
    "bias": "offset",
    "running_mean": "mean",
    "running_var": "variance",
}
# Weight normalisation and spectral normalisation keep the kernel under these names.
_KERNEL_ATTRIBUTES = ("weight", "weight_orig", "weight_v", "original", "original1")
# The parametrizations whose original is a kernel like the layer's own.
_RESCALING = (torch_internals.WeightNorm, torch_internals.SpectralNorm, nn.Identity)


@dataclass(eq=False)
class Destination:
    """A variable as TensorFlow would store it, and its place in the target.

    A mapping leads to `name`. `layer` is the module that it belongs to, under the name `scope`.
    This class stands for one torch tensor, `variable`. Its subclasses stand for parts of several,
    and their `form` says which of TensorFlow's ways to store such a layer they belong to.
    """

    name: str
    variable: torch.Tensor
    layer: nn.Module | None = None
    scope: str = ""
    attribute: str = ""
    parametrizations: tuple[nn.Module, ...] = ()
    form: str = ""
    cell: str = ""  # in a stack of recurrent cells, torch's suffix for this one: `l0_reverse`
    chosen: Conversion | None = None  # what a file and the options call for, in place of the usual

    @property
    def shape(self) -> Shape:
        return tuple(self.variable.shape)

    @property
    def tensors(self) -> Values:
        """What it fills, by the target's names."""
        return {self.name: self.variable}

    @property
    def shapes(self) -> list[Shape]:
        """The stored shapes that fit, the usual one first."""
        return self.conversion.shapes

    @property
    def conversion(self) -> Conversion:
        return self.chosen or (self.transposition if self.is_kernel else Conversion([self.shape]))

    def to_torch(self, value: torch.Tensor, earlier: Values | None = None) -> Values:
        """The values of `tensors` for a stored value. `earlier` has those of the layer so far."""
        return {self.name: self.conversion(value)}

    def from_torch(self, like: torch.Tensor | None = None) -> torch.Tensor:
        """The value to store. `like` is the one that it replaces."""
        shape = self.shapes[0] if like is None else tuple(like.shape)
        return self.conversion.undo(self.variable.detach(), shape)

    @property
    def role(self) -> str:
        """A key of `ENDINGS`, or nothing if the layer is not known."""
        if self.is_kernel or self.is_table:
            return "kernel" if self.is_kernel else "table"
        if isinstance(self.layer, (nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED)):
            return "bias" if self.attribute == "bias" else ""
        if isinstance(self.layer, _NORMS):
            return _NORM_ROLES.get(self.attribute, "")
        return "slope" if isinstance(self.layer, nn.PReLU) else ""

    @property
    def endings(self) -> tuple[str, ...]:
        """What TensorFlow may call it within the layer's scope, the usual name first."""
        if self.is_kernel and self.attribute in ("weight_v", "original1"):
            return ("v",)
        return ENDINGS.get(self.role, ())

    def may_be_called(self, stored: str, torchs_too: bool = True) -> bool:
        """False if the last word that says a role in a stored name says another one.

        With `torchs_too`, torch's word for it is right as well: a norm's `weight` or `bias`.
        """
        words = re.findall("[a-z]+", re.split("[/.]", stored.removesuffix("/EMA"))[-1].lower())
        said = [word for word in words if word in _ROLE_WORDS]
        own = {*ENDINGS.get(self.role, ()), *self.attribute.split("_") * torchs_too}
        return not (self.role and said) or said[-1] in own

    @property
    def is_optional(self) -> bool:
        """Whether a file may lack it: TensorFlow's norms have no batch counter."""
        return isinstance(self.layer, _NORMS) and self.attribute == "num_batches_tracked"

    @property
    def is_kernel(self) -> bool:
        return self._is_weight_of(nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED)

    @property
    def is_table(self) -> bool:
        return self._is_weight_of(nn.Embedding, nn.EmbeddingBag)

    def _is_weight_of(self, *kinds: type) -> bool:
        is_weight = self.attribute in _KERNEL_ATTRIBUTES and self.variable.ndim > 1
        return is_weight and isinstance(self.layer, kinds)

    @property
    def is_rearranged(self) -> bool:
        is_coded = any(isinstance(x, torch_internals.Orthogonal) for x in self.parametrizations)
        return is_coded or isinstance(self.layer, _REARRANGED)

    @property
    def has_known_layout(self) -> bool:
        if len(self.shape) < 2 or self.is_rearranged or self.form:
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

    @property
    def transposition(self) -> Conversion:
        """From TensorFlow's layout of this kernel. A depthwise one may have either of two."""
        first, second, *field = self.shape
        shapes = [(*field, second, first)]
        if isinstance(self.layer, _CONVOLUTIONS) and self.layer.groups > 1 and second == 1:
            shapes.insert(0, (*field, self.layer.groups, first // self.layer.groups))
        return Conversion(shapes, to_torch(len(self.shape)))


def destinations(target: Network | nn.Module) -> list[Destination]:
    """One for each of the target's tensors."""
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
