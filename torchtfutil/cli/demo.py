"""`torchtfutil demo`."""

from importlib import resources
from pathlib import Path

import numpy as np
from PIL.Image import Image

from torchtfutil.base import picture_writer
from torchtfutil.base.errors import Error
from torchtfutil.base.files import atomic_write
from torchtfutil.base.pil_images import as_pixels, image_grid
from torchtfutil.checkpoints import load_checkpoint_vars
from torchtfutil.cli import options
from torchtfutil.cli.output_files import Outputs
from torchtfutil.drawing.stills import generate
from torchtfutil.storage.loader import load
from torchtfutil.storage.saved_file import save

DATA = resources.files("torchtfutil.cli") / "demo_data"
TOLERANCE = 1e-4
_ZOOM = 2


def demo(out: options.OutFolder = Path("demo-output"), force: options.Force = False) -> None:
    """Convert and check a digit GAN from TensorFlow 1.15, and write a style-based GAN to try."""
    digits, landscapes = out / "digits.safetensors", out / "landscapes.pkl"
    stored, outputs = (DATA / landscapes.name).read_bytes(), Outputs("demo", [], force)
    if not _holds_the_digits(digits):
        outputs.check([digits])
    if not (landscapes.is_file() and landscapes.read_bytes() == stored):
        outputs.check([landscapes])
    _convert_digits(digits)
    with atomic_write(landscapes) as temporary:
        temporary.write_bytes(stored)
    print(f"Wrote {landscapes}, a style-based GAN to try the other commands on.")
    _, _, Gs = load(landscapes, device="cpu")
    _save_grid(generate(Gs, range(15)), 5, landscapes)


def _convert_digits(converted: Path) -> None:
    # On the CPU, where TensorFlow's output was recorded.
    with (DATA / "digits.pkl").open("rb") as file:
        networks = load(file, device="cpu")
    print(f"Loaded {', '.join(each.name for each in networks)} from a TensorFlow 1.15 pickle.")

    save(networks, converted)
    print(f"Converted them to {converted}.")

    _, _, Gs = load(converted, device="cpu")
    with (DATA / "digits_tensorflow.npz").open("rb") as file, np.load(file) as recorded:
        images = Gs.run(recorded["latents"], recorded["labels"], randomize_noise=False)
        difference = np.abs(images - recorded["images"]).max()
    print(f"Largest difference from TensorFlow's output: {difference:.1e} (pixels span -1 to 1).")
    if not difference <= TOLERANCE:
        raise Error(f"That is more than {TOLERANCE:.0e}. Please report it with your torch version.")

    _save_grid(images, 10, converted)


def _save_grid(images: np.ndarray | list[Image], columns: int, model: Path) -> None:
    grid, path = as_pixels(image_grid(images, columns=columns)), model.with_suffix(".png")
    picture_writer.save_png(grid.repeat(_ZOOM, axis=0).repeat(_ZOOM, axis=1), path)
    print(f"Drew {len(images)} {model.stem} to {path}.")


def _holds_the_digits(path: Path) -> bool:
    """Whether the file has the demo's own weights, and so may be replaced."""
    try:
        found = load_checkpoint_vars(path)
    except Error:
        return False
    with (DATA / "digits.pkl").open("rb") as file:
        own = load_checkpoint_vars(file)
    return found.keys() == own.keys() and all(np.array_equal(found[k], own[k]) for k in own)
