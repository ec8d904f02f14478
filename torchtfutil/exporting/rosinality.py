"""The checkpoint of rosinality/stylegan2-pytorch, which pSp, e4e and GANSpace read."""

from pathlib import Path
from typing import Any

import torch

from torchtfutil.base.errors import Error
from torchtfutil.base.files import atomic_write
from torchtfutil.exporting import export_check, rosinality_layout, rosinality_model
from torchtfutil.exporting.export_check import ExportReport, Trial
from torchtfutil.exporting.rosinality_model import State
from torchtfutil.network.network import Network
from torchtfutil.storage import stored_file

_PLAIN_CALL = {"randomize_noise": False, "truncation_psi": None}


def _roles(content: Any) -> dict[str, Network]:
    """Training scripts store (G, D, Gs). A lone generator is taken for the moving average."""
    networks = dict(stored_file.find(content, Network))
    critics = [net for net in networks.values() if rosinality_layout.is_critic(net)]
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
        translate = rosinality_layout.discriminator if key == "d" else rosinality_layout.generator
        checkpoint[key], report.constructors[key] = translate(net)
    for key, net in roles.items():
        found, trials = _compare(net, checkpoint[key], key == "d")
        if not found <= tolerance:
            rosinality_layout.refuse(
                net,
                f"its variables fit, but the results differ by {found:.1e}, so it computes "
                "something else, such as another activation, normalisation or clamp",
            )
        report._include(found, trials)
    checkpoint["latent_avg"] = torch.tensor(roles["g_ema"].get_var("dlatent_avg"))
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        torch.save(checkpoint, file)
    return report
