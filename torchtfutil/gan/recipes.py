"""What the user has asked of the networks, and building new ones from that."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torchtfutil.base.dotted_names import import_obj
from torchtfutil.base.errors import Error, suggestion
from torchtfutil.base.keywords import CUSTOMARY_STATIC_ARGUMENTS
from torchtfutil.compat.source.function_lookup import find_tf1_function
from torchtfutil.gan.player_calls import GeneratorCall
from torchtfutil.network.network import Network


@dataclass
class Recipe:
    """Builders of new networks or their dotted names, and static arguments for new or loaded ones.

    `conditional` is None to leave it to the networks and the data.
    """

    generator: Any = None
    discriminator: Any = None
    g_kwargs: dict[str, Any] = field(default_factory=dict)
    d_kwargs: dict[str, Any] = field(default_factory=dict)
    latent_size: int | None = None
    conditional: bool | None = None

    def names(self, fact: str) -> bool:
        """Whether the new generator is going to be told this fact about the data."""
        return fact in _names_in(self.generator) and fact not in self.g_kwargs

    def new_generator(self, channels: int, resolution: int | None, classes: int) -> Network:
        facts = {"num_channels": channels, "resolution": resolution, "label_size": classes}
        size = self.latent_size or 128
        if find_tf1_function(self.generator) is None:
            facts["latent_size"] = size
        return _built("G", self.generator, facts, self.g_kwargs, [None, size])

    def new_discriminator(self, generator: GeneratorCall, classes: int) -> Network:
        shape = generator.image_shape
        facts = {"num_channels": shape[0], "resolution": max(shape[1:]), "label_size": classes}
        return _built("D", self.discriminator, facts, self.d_kwargs, [None, *shape])


def _names_in(func: Any) -> Iterable[str]:
    function = find_tf1_function(func)
    return function.words if function else parameters(_imported(func))


def parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(target).parameters


def _imported(func: Any) -> Any:
    if not callable(target := import_obj(func) if isinstance(func, str) else func):
        raise Error(f"{func!r} is no build function or module class, nor the dotted name of one.")
    return target


def _built(
    name: str, func: Any, facts: dict[str, Any], given: dict[str, Any], first_input: list[Any]
) -> Network:
    """Passes the function those facts about the data that it names."""
    named, classes = _names_in(func), facts["label_size"]
    kwargs = {k: v for k, v in facts.items() if k in named and v is not None} | given
    if find_tf1_function(func) is None:
        func = _imported(func)
        shapes = [first_input, [None, classes]][: 1 + takes_labels(func, kwargs, classes)]
        kwargs = {"input_shapes": shapes} | kwargs
    with unread_unremarked():
        return Network(name, func, **kwargs)


def takes_labels(target: Callable[..., Any], kwargs: Mapping[str, Any], classes: int) -> bool:
    """Whether torch code needs a second input, or can take one for these classes."""
    forward = list(parameters(getattr(target, "forward", target)).values())
    forward = forward[isinstance(target, type) :]  # without self
    inputs = [p for p in forward if p.kind == p.POSITIONAL_OR_KEYWORD and p.name not in kwargs]
    required = sum(p.default is p.empty and p.name != "components" for p in inputs)
    return required > 1 or (classes > 0 and (len(inputs) > 1 or not required))


@contextmanager
def unread_unremarked() -> Iterator[None]:
    """`require_read` judges the user's arguments, and ours are only offers."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\S+ has no effect")
        yield


def require_read(net: Network, given: Iterable[str], option: str) -> None:
    names = [k for k in given if k in net.static_kwargs and k not in CUSTOMARY_STATIC_ARGUMENTS]
    for name in net._body.unread_static_arguments(names):
        known = sorted({*net._body.known_arguments(), *net.static_kwargs} - {name})
        raise Error(
            f"{option} has {name!r}, which {net.name} never reads.{suggestion(name, known)} "
            "Mend it, or leave it out."
        )
