"""What `Network` needs from each kind of build function, and what others may know of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from torchtfutil.base.claims import claim
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.torch_internals import own_tensors, registered_modules
from torchtfutil.network.variable_copies import CopyReport
from torchtfutil.state.variable_store import VariableStore

#: A tensor or a tuple of them. Torch code may nest them further, as `output_trees` says.
Outputs = Any
Shape = list[int | None]
Variables = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Template:
    """An input, output or layer of a network, without values. `None` is a free dimension."""

    name: str
    shape: Shape
    dtype: torch.dtype

    def copy(self) -> "Template":
        """With a shape of its own, because scripts change the lists that they are given."""
        return Template(self.name, list(self.shape), self.dtype)


class Signature(NamedTuple):
    inputs: Sequence[Template]
    outputs: Sequence[Template]


class Layer(NamedTuple):
    name: str
    output: Template
    trainables: list[torch.Tensor]


class BuiltNetwork(Protocol):
    """What the files below `Network` use of it. They cannot import the class."""

    name: str
    scope: str
    copy_report: CopyReport | None
    _builder: "Builder"
    _body: "Body"
    _device: torch.device
    _exact_averages: Variables
    _mode: bool | None
    training: bool

    @property
    def module(self) -> nn.Module: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def vars(self) -> Variables: ...
    @property
    def trainables(self) -> Variables: ...
    @property
    def var_global_to_local(self) -> dict[str, str]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def get_output_for(self, *args: Any, **kwargs: Any) -> Any: ...
    def run(self, *args: Any, **kwargs: Any) -> Any: ...
    def list_layers(self) -> list[Layer]: ...
    def reset_vars(self) -> None: ...
    def to(self, device: Any) -> "BuiltNetwork": ...
    def clone_and_update(self, name: Any, kwargs: Any, func: Any) -> Any: ...
    def _wrap(self, name: str, builder: "Builder", body: "Body", device: torch.device) -> Any: ...


class Body(ABC):
    """A built network: the module, and how to call, describe and initialise it."""

    module: nn.Module
    static_kwargs: EasyDict
    components: Mapping[str, BuiltNetwork]
    # False if the variables are bare memory: a network that is being loaded needs no random start.
    initialized: bool
    # In the legacy libraries, `run` repeats a scalar or a single row for each row of the batch.
    repeats_lone_outputs = True
    # Whether a new build has frozen layers. A file must then also record that none is frozen.
    starts_frozen = False
    # The class, factory, instance or function, if the network is written in torch.
    torch_code: Any = None

    def turn(self, writes: bool) -> AbstractContextManager[None]:
        """A block in which no other thread may write the network. With `writes`, none may read."""
        layers = registered_modules(self.module)
        parts = [*layers, *own_tensors(layers)]
        return claim(writes=parts) if writes else claim(reads=parts)

    @abstractmethod
    def signature(self, dynamic_kwargs: Mapping[str, Any] | None = None) -> Signature:
        """The template's inputs and outputs, or those of a call with these arguments."""

    def signature_for(self, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Signature:
        """The signature of a call with these inputs, which are not checked yet."""
        return self.signature(kwargs)

    @abstractmethod
    def takes_argument(self, name: str) -> bool:
        """Whether a dynamic argument of this name can have an effect."""

    def unread_arguments(self, kwargs: Mapping[str, Any]) -> list[str]:
        """Which of these dynamic arguments a call with them is known not to read."""
        return [name for name in kwargs if not self.takes_argument(name)]

    def unused_inputs(self, kwargs: Mapping[str, Any]) -> Collection[str]:
        """The inputs that cannot change the outputs of a call with these arguments."""
        return [each.name for each in self.signature().inputs if 0 in each.shape]

    def unread_static_arguments(self, names: Collection[str]) -> list[str]:
        """Which of these names neither the build nor a call is going to read."""
        return []

    def known_arguments(self) -> Collection[str]:
        """The names to suggest for a misspelt argument."""
        return ()

    def has_modes(self) -> bool:
        """Whether `is_training` can change what a call does."""
        return True  # a torch module has `training`, if nothing else

    def writes_in_calls(self) -> bool:
        """Whether a call may change the module, so that threads must take turns to call it."""
        return True

    @abstractmethod
    def own_vars(self) -> Variables:
        """The live variables, without those of components."""

    @abstractmethod
    def is_trainable(self, name: str) -> bool:
        """Switching `requires_grad` off for a while, as GAN loops do, does not change this."""

    @abstractmethod
    def reset(self, names: Collection[str]) -> None:
        """Run the initializers of these own variables."""

    @abstractmethod
    def layers(self, network: BuiltNetwork) -> list[Layer]: ...

    @abstractmethod
    def recording(
        self, layers: Sequence[str], kwargs: Mapping[str, Any], found: dict[str, torch.Tensor]
    ) -> AbstractContextManager[Any]:
        """A block in which calls put the outputs of these layers into `found`."""

    @abstractmethod
    def rename(self, name: str) -> None:
        """Change the name that the body's messages use."""

    @abstractmethod
    def adopt(self, fresh: Any) -> None:
        """Take over the structure of a body from the same builder, keeping our own tensors."""

    def float_type(self) -> torch.dtype | None:
        """What it was converted to since it was built, if anything."""
        return self.module.float_type if isinstance(self.module, VariableStore) else None

    def set_float_type(self, dtype: torch.dtype) -> None:
        """Convert its own variables, and not those of components."""
        module = self.module
        (module.set_float_type if isinstance(module, VariableStore) else module.to)(dtype)

    def held_vars(self) -> Variables:
        """`own_vars`, and those that are no longer in use since an `adopt`."""
        return self.own_vars()

    @abstractmethod
    def call(
        self, inputs: Sequence[torch.Tensor], kwargs: Mapping[str, Any], inference: bool
    ) -> Outputs:
        """`inference` is true for `run`, where a torch module is in `eval()` by default."""


class Builder(ABC):
    """A build function in a form that can be built again, and stored."""

    func_name: str
    lifts_guard = False
    # True if TensorFlow knew the variables by their local names, as it did those of a graph file.
    has_global_names = False

    @abstractmethod
    def build(
        self,
        name: str,
        static_kwargs: Mapping[str, Any],
        device: torch.device,
        components: Mapping[str, BuiltNetwork],
    ) -> Body:
        """`components` are the stored sub-networks of a network that is being loaded."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The builder's entries in a network's pickled state."""

    def doubts(self) -> str:
        """Sentences on what it had to guess, which may be why a stored network does not build."""
        return ""

    def variant(self, kwargs: dict[str, Any]) -> "Builder":
        """The builder of an independent copy. Removes from `kwargs` what is meant for itself."""
        return self

    def updated(self, variant: Any) -> "Builder":
        """The builder of a network that has adopted a body built by `variant`."""
        return variant


class Resolver:
    """Set by `storage.resolver`. This is the one way in which a lower floor calls a higher one."""

    from_func: Callable[[Any, dict[str, Any], Builder | None], Builder]
    from_state: Callable[[Mapping[str, Any], bool], Builder]
