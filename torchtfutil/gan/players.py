"""The generator, the discriminator and the generator's moving average."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchtfutil.base.dotted_names import import_obj
from torchtfutil.base.errors import Error, warn
from torchtfutil.compat.source.function_lookup import find_tf1_function
from torchtfutil.network import module_state
from torchtfutil.network.network import Network
from torchtfutil.storage import stored_file

ROLES = ("G", "D", "Gs")


@dataclass
class Players:
    G: Network
    D: Network
    Gs: Network

    def __post_init__(self) -> None:
        G, D = self.G, self.D
        if len(G.output_shape) != 4 or None in G.output_shape[1:] or None in G.input_shape[1:]:
            raise Error(f"{G!r} must make [batch, channels, height, width] from latents.")
        if G.output_shape[1:] != D.input_shape[1:]:
            raise Error(f"The images of {G!r} do not fit {D!r}. The order is G, D, Gs.")
        if D.output_shape[1:] not in ([], [1]):
            raise Error(f"The first output of {D!r} must be one score for each image.")
        if self.Gs.vars.keys() != G.vars.keys():
            raise Error(f"{self.Gs!r} is no copy of {G!r}. The order is G, D, Gs.")
        theirs = D.input_shapes[1][1:] if D.num_inputs > 1 else [0]
        if theirs not in ([0], self.label_shape) or max(G.num_inputs, D.num_inputs) > 2:
            raise Error(f"{G!r} and {D!r} must take no further input but one label, the same.")
        predicted = [shape[1:] for shape in D.output_shapes[1:2]]
        if self.label_shape not in ([0], theirs, *predicted):
            warn(
                f"{D!r} neither takes nor predicts the label, so {G.name} will learn to ignore it."
            )

    @property
    def by_role(self) -> dict[str, Network]:
        return {role: getattr(self, role) for role in ROLES}

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.G.output_shape[1:])  # type: ignore[arg-type]

    @property
    def label_shape(self) -> list[Any]:
        """Without the batch axis: `[0]` for no label, and `[]` for a class number."""
        return self.G.input_shapes[1][1:] if self.G.num_inputs > 1 else [0]

    @property
    def grows(self) -> bool:
        """Both must have a `lod`: StyleGAN2's generators have one although they do not grow."""
        return "lod" in self.G.vars and "lod" in self.D.vars

    def fakes(self, labels: torch.Tensor) -> torch.Tensor:
        latents = torch.randn([len(labels), *self.G.input_shape[1:]], device=labels.device)  # type: ignore[list-item]
        return _outputs(self.G, latents, labels)[0]

    def judge(self, images: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """The scores, and the logits if the discriminator predicts the label as in AC-GAN."""
        scores, *others = _outputs(self.D, images, labels)
        predicts = others and self.D.num_inputs == 1 and others[0].shape == labels.shape
        logits = others[0].float() if predicts and labels.numel() else None
        return scores.float().reshape(-1), logits


def _outputs(network: Network, x: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
    rest = [None if 0 in shape else labels for shape in network.input_shapes[1:]]
    return network.get_output_for(x, *rest, return_as_list=True, is_training=True)


def from_content(content: Any, title: str) -> Players:
    """From a loaded (G, D, Gs) or (G, D), or a dict with those keys."""
    if isinstance(content, Mapping):
        networks = [content[role] for role in ROLES if isinstance(content.get(role), Network)]
    else:
        networks = [network for _, network in stored_file.find(content, Network)]
    if len(networks) not in (2, 3):
        held = [network.name for _, network in stored_file.find(content, Network)]
        raise Error(f"Training needs (G, D, Gs) or (G, D), but {title} holds {held}.")
    G, D, *average = networks
    for network in (G, D):  # a training loop may have saved one while it was wholly frozen
        trainables = network.trainables.values()
        if not any(each.requires_grad for each in trainables):
            for each in trainables:
                each.requires_grad_()
    return Players(G, D, average[0] if average and average[0] is not G else G.clone("Gs"))


@dataclass
class Recipe:
    """Builders or their dotted names, and static arguments, for new networks."""

    generator: Any
    discriminator: Any
    g_kwargs: dict[str, Any]
    d_kwargs: dict[str, Any]
    latent_size: int
    conditional: bool

    def build(self, shape: tuple[int, ...], label_size: int) -> Players:
        facts = {"num_channels": shape[0], "resolution": max(shape[1:]), "label_size": label_size}
        latent = {"latent_size": self.latent_size}
        G = _build("G", self.generator, facts, latent, self.g_kwargs, [None, self.latent_size])
        D = _build("D", self.discriminator, facts, {}, self.d_kwargs, [None, *shape])
        return Players(G, D, G.clone("Gs"))


def _build(
    name: str,
    func: Any,
    facts: dict[str, int],
    torch_facts: dict[str, int],
    kwargs: dict[str, Any],
    first_input: list[Any],
) -> Network:
    """Passes the function those facts about the data that its parameters name."""
    if isinstance(func, str) and (function := find_tf1_function(func)) is not None:
        return Network(
            name, func, **{k: v for k, v in facts.items() if k in function.words} | kwargs
        )
    target: Callable[..., Any] = import_obj(func) if isinstance(func, str) else func
    named = inspect.signature(target).parameters
    kwargs = {k: v for k, v in (facts | torch_facts).items() if k in named} | kwargs
    forward = list(inspect.signature(getattr(target, "forward", target)).parameters.values())
    forward = forward[isinstance(target, type) :]  # without self
    inputs = [p for p in forward if p.kind == p.POSITIONAL_OR_KEYWORD and p.name not in kwargs]
    required = sum(p.default is p.empty and p.name != "components" for p in inputs)
    takes_labels = required > 1 or (facts["label_size"] > 0 and (len(inputs) > 1 or not required))
    shapes = [first_input, [None, facts["label_size"]]][: 1 + takes_labels]
    return Network(name, target, **{"input_shapes": shapes} | kwargs)


@torch.no_grad()
def back_up(networks: Iterable[Network]) -> Callable[[], None]:
    """Copies all that a snapshot holds of the networks. Returns a function that puts it back."""
    copies = []
    for network in networks:
        parts = module_state.parts_of(network)
        state = module_state.capture(parts)
        state["entries"] = module_state.independent_copy(state["entries"])
        state["tensors"] = {k: v.clone() for k, v in state["tensors"].items() if v is not None}
        copies.append((network, parts, {k: v.clone() for k, v in network.vars.items()}, state))

    def put_back() -> None:
        for network, parts, values, state in copies:
            variables = [(name, each, values[name]) for name, each in network.vars.items()]
            module_state.fill(parts, variables, state, exact=True)

    return put_back
