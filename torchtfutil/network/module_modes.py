"""Training and evaluation mode of torch modules, set for one call."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

from torchtfutil.base import modes
from torchtfutil.base.claims import claim
from torchtfutil.base.torch_internals import registered_children, registered_modules
from torchtfutil.network.network_module import NetworkModule, learns_nothing

# The layers that the calls around this one found frozen. A component may be one of them.
_frozen: ContextVar[frozenset[nn.Module]] = ContextVar("frozen", default=frozenset())


@contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """A layer in `eval()` inside a module that trains was frozen by its owner, and stays so."""
    layers = registered_modules(module)
    with claim(writes=layers):
        before = [each.training for each in layers]
        chosen = [(n, n._mode) for x in layers if isinstance(x, NetworkModule) for n in x._family()]
        children = (child for x in layers if x.training for child in registered_children(x))
        frozen = _frozen.get().union(child for child in children if _was_put_in_eval(child))
        try:
            module.train(training)
            for each in frozen.intersection(layers):
                each.eval()
            with modes.holding(_frozen, frozen):
                yield
        finally:
            if module.training != before[0]:
                module.train(before[0])  # its own `train` may do more than set the flags
            for each, was_training in zip(layers, before, strict=True):
                each.training = was_training
            for network, mode in chosen:
                network._mode = mode


def _was_put_in_eval(layer: nn.Module) -> bool:
    """Stored source starts with `training` false, which is nobody's choice. Its module does not."""
    return not (layer.module if isinstance(layer, NetworkModule) else layer).training


def is_frozen(module: nn.Module) -> bool:
    """Whether its owner has frozen it as a whole, with `eval()` and `requires_grad_(False)`."""
    return not module.training and learns_nothing(module)


def copy_modes(target: nn.Module, source: nn.Module) -> None:
    """Give each layer the mode of the source's layer of that name, or else that of its parent."""
    known = {name: layer.training for name, layer in source.named_modules()}
    set_modes((layer, known.get(name)) for name, layer in target.named_modules())


def set_modes(wanted: Iterable[tuple[nn.Module, bool | None]]) -> None:
    """Parents must come first. With `None`, a layer keeps the mode that its parent gave it."""
    for layer, training in wanted:
        if training is not None and layer.training != training:
            layer.train(training)
