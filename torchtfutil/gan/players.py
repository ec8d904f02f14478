"""The generator, the discriminator and the generator's moving average."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.gan.player_calls import CriticCall, GeneratorCall
from torchtfutil.network import module_state
from torchtfutil.network.network import Network
from torchtfutil.storage import stored_file

ROLES = ("G", "D", "Gs")


@dataclass
class Players:
    G: Network
    D: Network
    Gs: Network
    #: Lines on what was done to the networks, for the start of a run.
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        G, D = self.G, self.D
        self.generator = GeneratorCall(G)
        self._critic = CriticCall(D, self.generator)
        self.image_shape, self.classes = self.generator.image_shape, self._critic.classes
        self.label_shape = self.generator.label_shape
        if self.classes != 0 and not self._critic.uses_label:
            warn(
                f"{D!r} neither takes nor predicts the label, so {G.name} will learn to ignore it."
            )
        if zeroed := self.generator.zeroed_inputs:
            warn(f"{G.name} is trained with zeros for {listing(zeroed)}, as generate draws it.")
        if len(self._critic.image_shapes) > 1:
            self.notes.append("D's smaller inputs are scaled down from G's largest image.")

    @property
    def by_role(self) -> dict[str, Network]:
        return {role: getattr(self, role) for role in ROLES}

    @property
    def grows(self) -> bool:
        """Both must have a `lod`: StyleGAN2's generators have one although they do not grow."""
        return "lod" in self.G.vars and "lod" in self.D.vars

    def fakes(self, labels: torch.Tensor) -> torch.Tensor:
        return self.generator(labels)

    def judge(self, images: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """The scores, and the losses of the labels if D predicts them as in AC-GAN, or else 0."""
        return self._critic(images, labels)


def cast(content: Any, title: str, notes: list[str]) -> tuple[Network, Network | None, Network]:
    """G, D and Gs among what a file holds. Their shapes tell them apart, and then their order."""
    found = dict(stored_file.find(content, Network))
    if isinstance(content, Mapping):  # as in a snapshot, or with stylegan2-ada-pytorch's keys
        found = dict(sorted(found.items(), key=lambda each: each[0] != "G"))
    networks = list(dict.fromkeys(found.values()))
    faults: dict[Network, Error] = {}

    def fitting(make_call: Callable[[Network], Any], nets: list[Network]) -> list[Any]:
        calls = []
        for net in nets:
            try:
                calls.append(make_call(net))
            except Error as error:
                faults[net] = error
        return calls

    if not (generators := fitting(GeneratorCall, networks)):
        why = " ".join(map(str, faults.values())) or "Wrap a torch module in a Network first."
        raise Error(f"{title} holds no generator to train. {why}")
    generators.sort(key=lambda each: each.net.name == "Gs")
    first, others = generators[0].net, [net for net in networks if net in faults]
    critics = fitting(lambda net: CriticCall(net, generators[0]), others)
    D = critics[0].net if critics else None
    for net in others if D is None else ():
        if "D" in (net.name, *(key for key, each in found.items() if each is net)):
            raise Error(
                f"{faults[net]} To replace it, save the generator alone, and fine-tune that."
            )
    twins = [each.net for each in generators[1:] if _layout(each.net) == _layout(first)]
    if spare := [net.name for net in networks if net not in (first, D, *twins[-1:])]:
        notes.append(f"Left out of {title}, as no G, D or Gs of one GAN: {listing(spare)}.")
    G = first.clone("G") if first.name == "Gs" else first
    for net in (G, D) if D is not None else (G,):
        _thaw(net)
    return G, D, twins[-1] if twins else G.clone("Gs")


def _layout(net: Network) -> Any:
    return net.input_shapes, {name: each.shape for name, each in net.vars.items()}


def _thaw(net: Network) -> None:
    """A training loop may have saved a network while it was wholly frozen."""
    if not (trainables := net.trainables.values()):
        raise Error(
            f"{net.name} has no trainable variables. If it is a frozen graph, fine-tune the .meta "
            "file or SavedModel that it was made from."
        )
    if not any(each.requires_grad for each in trainables):
        for each in trainables:
            each.requires_grad_()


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
