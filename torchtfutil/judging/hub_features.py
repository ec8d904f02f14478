"""A vision model of the Hugging Face hub in the role of a feature network."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from torchtfutil.base.errors import Error, OptionNeeded, listing
from torchtfutil.base.precision import cover_derivatives
from torchtfutil.judging.network_features import MOST_MAPS, by_position, trial_pictures
from torchtfutil.judging.smooth_resize import smoothly_resized


def is_transformers_folder(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return "model_type" in (path / "config.json").read_text("utf-8")
    return False


class HubFeatures:
    """Pictures are RGB from 0 to 255, with channels first."""

    compares_pairs, takes_floats = False, True

    def __init__(self, name: str, folder: Path, layer: str | None, device: torch.device) -> None:
        self._model, self._processor, missing = _load(name, folder)
        # A classifier's file has no weights for the pooler, which would then be random.
        self._has_pooler = not missing
        if untrained := [each for each in missing if "pooler" not in each]:
            raise Error(f"{name} has no weights for {listing(untrained)}. Choose another model.")
        self._model.to(device).eval().requires_grad_(False)
        self.card = trial_pictures(device)
        try:
            count = len(self._call(self._processed(self.card), True).hidden_states)
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            raise Error(
                f"{name} gives no features of a picture alone ({error}). Choose an image encoder."
            ) from error
        if layer is not None and layer not in map(str, range(-count, count)):
            raise OptionNeeded(
                f"--layer of {name} is a hidden state from 0 to {count - 1}, not {layer}."
            )
        self._layer = None if layer is None else int(layer) % count
        self.details = [] if layer is None else [f"layer {self._layer}"]

    def features(self, pictures: torch.Tensor) -> torch.Tensor:
        output = self._call(self._processed(pictures), self._layer is not None)
        if self._layer is not None:
            return by_position(output.hidden_states[self._layer]).mean(1)
        pooled = output.get("pooler_output") if self._has_pooler else None
        return (
            by_position(output.last_hidden_state).mean(1) if pooled is None else pooled.flatten(1)
        )

    def maps(self, pictures: torch.Tensor) -> list[torch.Tensor]:
        """With a gradient, and of the whole picture, where the model's processor would crop it."""
        size, black, gains = self._scaling
        x = smoothly_resized(pictures, size, "bicubic")
        x = (x.unsqueeze(2) * gains).sum(1) + black
        states = self._call(x, True).hidden_states
        cover_derivatives(self._model, [x], list(states))
        places = torch.linspace(0, len(states) - 1, MOST_MAPS).round().int().unique().tolist()
        chosen = places if self._layer is None else [self._layer]
        return [by_position(states[place], size[0] / size[1]) for place in chosen]

    def identity(self) -> Iterator[Any]:
        yield from (self.details, type(self._processor), self._processor.to_json_string())
        yield self._model.config.to_json_string()
        weights = self._model.state_dict().items()
        yield from (x for name, x in weights if self._has_pooler or "pooler" not in name)

    def _processed(self, pictures: torch.Tensor) -> torch.Tensor:
        arrays = list(pictures.round().clamp(0, 255).byte().movedim(1, -1).cpu().numpy())
        result = self._processor(arrays, input_data_format="channels_last", return_tensors="pt")
        return result["pixel_values"].to(pictures.device, torch.float32)

    @functools.cached_property
    def _scaling(self) -> tuple[torch.Size, torch.Tensor, torch.Tensor]:
        """The processor's size, and what it makes of black and of a level of each colour."""
        colours = torch.cat([torch.zeros(1, 3), 255 * torch.eye(3)]).to(self.card.device)
        x = self._processed(colours[:, :, None, None].expand(-1, -1, 64, 64))
        values = x[:, :, x.shape[2] // 2, x.shape[3] // 2, None, None]
        return x.shape[2:], values[0], (values[1:] - values[0]) / 255

    def _call(self, x: torch.Tensor, all_layers: bool) -> Any:
        encode = getattr(self._model, "get_image_features", self._model)  # if it reads text too
        return encode(pixel_values=x, output_hidden_states=all_layers)


def _load(name: str, folder: Path) -> tuple[Any, Any, list[str]]:
    """The model, its processor, and the weights that its file lacks. None of its code is run."""
    try:
        import transformers
    except ImportError as error:
        raise OptionNeeded(
            f"{name} is a Hugging Face model, which needs a package: pip install 'transformers>=5'."
        ) from error
    try:
        with _quiet(transformers.logging):
            model, report = transformers.AutoModel.from_pretrained(
                folder,
                trust_remote_code=False,
                use_safetensors=True,
                dtype=torch.float32,
                output_loading_info=True,
            )
            processor = transformers.AutoImageProcessor.from_pretrained(
                folder, trust_remote_code=False
            )
    except Exception as error:  # the hub, the formats and the models each have their own kinds
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise Error(
            f"Cannot open {name} as a Hugging Face model: {reason}. "
            "The model needs weights in safetensors, an image processor, and no code of its own."
        ) from error
    return model, processor, sorted(report["missing_keys"])


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Its report on a classifier's unused head would look like a fault."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
