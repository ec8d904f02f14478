"""The checkpoint of rosinality/stylegan2-pytorch, which pSp, e4e and GANSpace read."""

from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchtfutil.base.errors import Error, listing
from torchtfutil.base.files import atomic_write
from torchtfutil.exporting import export_check, rosinality_model
from torchtfutil.exporting.export_check import ExportReport, Trial
from torchtfutil.exporting.rosinality_model import MAPPING_RATE, State
from torchtfutil.network.network import Network
from torchtfutil.storage import stored_file

_PLAIN_CALL = {"randomize_noise": False, "truncation_psi": None}
_SIZES = [2**power for power in range(2, 11)]
_WIDEST = 512
_TAPS = (1, 3, 3, 1)


def _roles(content: Any) -> dict[str, Network]:
    """Training scripts store (G, D, Gs). A lone generator is taken for the moving average."""
    networks = dict(stored_file.find(content, Network))
    critics = [net for net in networks.values() if _is_critic(net)]
    generators = [(key, net) for key, net in networks.items() if net not in critics]
    generators.sort(key=lambda pair: "Gs" in (pair[0], pair[1].name))
    if not 1 <= len(generators) <= 2 or len(critics) > 1:
        raise Error(
            "The rosinality layout holds a generator, with its training copy and a discriminator "
            f"if there are any, and not {', '.join(map(repr, networks.values()))}."
        )
    roles = zip(("g_ema", "g"), (net for _, net in reversed(generators)), strict=False)
    return dict(roles) | dict(zip("d", critics, strict=False))


def _compare(net: Network, state: State, is_critic: bool) -> tuple[float, list[Trial]]:
    model = rosinality_model.discriminator if is_critic else rosinality_model.generator
    kwargs = {k: v for k, v in _PLAIN_CALL.items() if net._body.takes_argument(k) and not is_critic}
    trials = export_check.trials(export_check.on_cpu(net), kwargs)
    for trial in trials:  # scores of shape [N] are as good as [N, 1]
        trial.outputs = [y[:, None] if y.ndim == 1 else y for y in trial.outputs[:1]]
    # Pixels and scores have a natural scale, and a few scores may all happen to lie near 0.
    return export_check.difference(trials, lambda t: model(state, t.inputs[0]), least=1), trials


def write(content: Any, path: Path, tolerance: float) -> ExportReport:
    roles, report = _roles(content), ExportReport([path], 0.0, [])
    checkpoint: dict[str, Any] = {}
    for key, net in roles.items():
        translate = _discriminator if key == "d" else _generator
        checkpoint[key], report.constructors[key] = translate(net)
    for key, net in roles.items():
        found, trials = _compare(net, checkpoint[key], key == "d")
        if not found <= tolerance:
            _refuse(
                net,
                f"its variables fit, but the results differ by {found:.1e}, so it computes "
                "something else, such as another activation, normalisation or clamp",
            )
        report._include(found, trials)
    checkpoint["latent_avg"] = torch.tensor(roles["g_ema"].get_var("dlatent_avg"))
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        torch.save(checkpoint, file)
    return report


def _is_critic(net: Network) -> bool:
    return len(net.input_shape) == 4


def _refuse(net: Network, reason: str) -> NoReturn:
    remedy = "Choose the python, pt2 or onnx format."
    raise Error(
        f"The rosinality layout cannot express {net.name}: {reason}. It holds unconditional "
        "StyleGAN2 networks, of config e or f. "
        + ("Export the generator alone (--network Gs)." if _is_critic(net) else remedy)
    )


class _Translation:
    """Hands out each variable once, and refuses one whose shape the layout does not allow."""

    def __init__(self, net: Network, picture_shape: list[int | None]) -> None:
        self.net, self.state = net, dict[str, Tensor]()
        self.variables = {k: v.detach().to("cpu", torch.float32) for k, v in net.vars.items()}
        if any(0 not in shape for shape in net.input_shapes[1:]):
            _refuse(net, "it takes labels or further inputs")
        if picture_shape[1:] not in ([3, size, size] for size in _SIZES):
            _refuse(net, f"its pictures are {picture_shape[1:]}, and not square RGB of 4 to 1024")
        self.size = int(picture_shape[-1] or 0)
        self.sizes = [size for size in _SIZES if size <= self.size]
        self.multiplier = 2

    def find_multiplier(self, name_at_64: str) -> None:
        if name_at_64 in self.variables:
            self.multiplier = max(self.variables[name_at_64].numel() // 256, 1)

    def channels(self, size: int) -> int:
        return _WIDEST if size <= 32 else 16384 // size * self.multiplier

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self.variables:
            _refuse(self.net, f"it has no variable {name}")
        if (value := self.variables.pop(name)).shape != shape:
            _refuse(
                self.net, f"{name} is {list(value.shape)}, where the layout fixes {list(shape)}"
            )
        return value

    def filter(self, name: str, size: int, inputs: int, outputs: int) -> Tensor:
        return self.take(f"{name}/weight", size, size, inputs, outputs).permute(3, 2, 0, 1)

    def dense(self, name: str, key: str, inputs: int, outputs: int, scale: float = 1) -> None:
        self.state[f"{key}.weight"] = self.take(f"{name}/weight", inputs, outputs).T * scale
        self.state[f"{key}.bias"] = self.take(f"{name}/bias", outputs) * scale

    def blur(self, owner: Network, gain: float) -> Tensor:
        kernel = owner.static_kwargs.get("resample_kernel", _TAPS)
        taps = torch.tensor(kernel or (), dtype=torch.float32)
        taps = torch.outer(taps, taps) if taps.ndim == 1 else taps
        if taps.shape != (4, 4):
            _refuse(self.net, "its resample_kernel does not have four taps")
        return taps / taps.sum() * gain

    def finish(self) -> dict[str, Tensor]:
        trained = [name for name in self.variables if name in self.net.trainables]
        if trained:
            _refuse(self.net, f"the layout has no place for {listing(trained, 3)}")
        return {k: v.clone(memory_format=torch.contiguous_format) for k, v in self.state.items()}


def _generator(net: Network) -> tuple[dict[str, Tensor], str]:
    """The state dict, and the call that makes its module."""
    if not net.components.keys() >= {"mapping", "synthesis"} or "dlatent_avg" not in net.vars:
        _refuse(net, "it lacks the components mapping and synthesis, or dlatent_avg")
    t = _Translation(net, net.output_shape)
    mapping, synthesis = net.components["mapping"], net.components["synthesis"]
    width, root = int(net.input_shape[-1] or 0), synthesis.name
    depth = sum(name.startswith("Dense") and name.endswith("/weight") for name in mapping.vars)
    rate = mapping.static_kwargs.get("mapping_lrmul", MAPPING_RATE) / MAPPING_RATE
    for index in range(depth):
        t.dense(f"{mapping.name}/Dense{index}", f"style.{index + 1}", width, width, rate)
    t.find_multiplier(f"{root}/64x64/Conv1/bias")

    def modulated(name: str, key: str, size: int, inputs: int, outputs: int) -> Tensor:
        t.state[f"{key}.conv.weight"] = t.filter(name, size, inputs, outputs)[None]
        t.state[f"{key}.conv.modulation.weight"] = t.take(f"{name}/mod_weight", width, inputs).T
        t.state[f"{key}.conv.modulation.bias"] = t.take(f"{name}/mod_bias", inputs) + 1
        return t.take(f"{name}/bias", outputs)

    t.state["input.input"] = t.take(f"{root}/4x4/Const/const", 1, _WIDEST, 4, 4)
    index, inputs = 0, _WIDEST
    for level, size in enumerate(t.sizes):
        block, outputs = f"{root}/{size}x{size}", t.channels(size)
        for layer in ("Conv0_up", "Conv1") if level else ("Conv",):
            name, key = f"{block}/{layer}", f"convs.{index - 1}" if index else "conv1"
            t.state[f"{key}.activate.bias"] = modulated(name, key, 3, inputs, outputs)
            t.state[f"{key}.noise.weight"] = t.take(f"{name}/noise_strength")[None]
            t.state[f"noises.noise_{index}"] = t.take(f"{root}/noise{index}", 1, 1, size, size)
            if layer == "Conv0_up":  # TensorFlow's source mirrors the filter at each call
                t.state[f"{key}.conv.weight"] = t.state[f"{key}.conv.weight"].flip(3, 4)
                t.state[f"{key}.conv.blur.kernel"] = t.blur(synthesis, 4)
            index, inputs = index + 1, outputs
        key = f"to_rgbs.{level - 1}" if level else "to_rgb1"
        t.state[f"{key}.bias"] = modulated(f"{block}/ToRGB", key, 1, outputs, 3).reshape(1, 3, 1, 1)
        if level:
            t.state[f"{key}.upsample.kernel"] = t.blur(synthesis, 4)
    arguments = f"size={t.size}, style_dim={width}, n_mlp={depth}"
    return t.finish(), f"Generator({arguments}, channel_multiplier={t.multiplier})"


def _discriminator(net: Network) -> tuple[dict[str, Tensor], str]:
    t = _Translation(net, net.input_shape)
    t.find_multiplier("64x64/Conv0/bias")

    def layer(name: str, key: str, place: int, size: int, inputs: int, outputs: int) -> None:
        t.state[f"{key}.{place}.weight"] = t.filter(name, size, inputs, outputs)
        t.state[f"{key}.{place + 1}.bias"] = t.take(f"{name}/bias", outputs)

    layer(f"{t.size}x{t.size}/FromRGB", "convs.0", 0, 1, 3, t.channels(t.size))
    for index, size in enumerate(t.sizes[:0:-1], 1):
        block, key = f"{size}x{size}", f"convs.{index}"
        inputs, outputs = t.channels(size), t.channels(size // 2)
        layer(f"{block}/Conv0", f"{key}.conv1", 0, 3, inputs, inputs)
        layer(f"{block}/Conv1_down", f"{key}.conv2", 1, 3, inputs, outputs)
        t.state[f"{key}.skip.1.weight"] = t.filter(f"{block}/Skip", 1, inputs, outputs)
        t.state[f"{key}.conv2.0.kernel"] = t.state[f"{key}.skip.0.kernel"] = t.blur(net, 1)
    layer("4x4/Conv", "final_conv", 0, 3, _WIDEST + 1, _WIDEST)
    t.dense("4x4/Dense0", "final_linear.0", _WIDEST * 16, _WIDEST)
    t.dense("Output", "final_linear.1", _WIDEST, 1)
    return t.finish(), f"Discriminator(size={t.size}, channel_multiplier={t.multiplier})"
