"""`torchtfutil demo`."""

from importlib import resources
from pathlib import Path

import numpy as np

from torchtfutil.base import picture_writer
from torchtfutil.base.errors import Error
from torchtfutil.base.pil_images import as_pixels, image_grid
from torchtfutil.checkpoints import load_checkpoint_vars
from torchtfutil.cli import options
from torchtfutil.cli.output_files import Outputs
from torchtfutil.storage.loader import load
from torchtfutil.storage.saved_file import save

DATA = resources.files("torchtfutil.cli") / "demo_data"
TOLERANCE = 1e-4
_ZOOM = 2


def demo(out: options.OutFolder = Path("demo-output"), force: options.Force = False) -> None:
    """Convert a small digit GAN from TensorFlow 1.15, check it, and draw with it."""
    converted = out / "digits.safetensors"
    Outputs("demo", [], force or _holds_the_digits(converted)).check([converted])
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

    grid = as_pixels(image_grid(images, columns=10))
    picture_writer.save_png(grid.repeat(_ZOOM, axis=0).repeat(_ZOOM, axis=1), out / "digits.png")
    print(f"Drew {len(images)} digits to {out / 'digits.png'}.")


def _holds_the_digits(path: Path) -> bool:
    """Whether the file has the demo's own weights, and so may be replaced."""
    try:
        found = load_checkpoint_vars(path)
    except Error:
        return False
    with (DATA / "digits.pkl").open("rb") as file:
        own = load_checkpoint_vars(file)
    return found.keys() == own.keys() and all(np.array_equal(found[k], own[k]) for k in own)
