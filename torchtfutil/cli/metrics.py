"""`torchtfutil metrics`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from torchtfutil.base import process_group
from torchtfutil.base.addresses import without_secrets
from torchtfutil.base.errors import printable
from torchtfutil.base.pixel_ranges import parse_range
from torchtfutil.cli import options
from torchtfutil.cli.models import ModelFile
from torchtfutil.datasets.fitting import Fit
from torchtfutil.judging import judged_files
from torchtfutil.judging.judge import Judge
from torchtfutil.state.session import create_session
from torchtfutil.storage.network_choice import choose_generator

Features = Annotated[
    str | None,
    typer.Option(
        help="The feature network: a pickle or graph by path or URL, or a Hugging Face model. The "
        "default is that of each metric's paper, which is downloaded.",
        metavar="MODEL",
    ),
]
Perceptual = Annotated[
    str | None, typer.Option(help="Another network for path length.", metavar="MODEL")
]
Layer = Annotated[
    str | None, typer.Option(help="The layer or tensor that holds the features.", metavar="NAME")
]
FeatureRange = Annotated[
    str | None,
    typer.Option(help="Black and white for the feature network, as in 0,1.", metavar="LOW,HIGH"),
]


def metrics(
    files: Annotated[
        list[str],
        typer.Argument(
            help="Generators, snapshots, a run's folder, or sets of images.", metavar="FILE..."
        ),
    ],
    data: Annotated[
        Path | None,
        typer.Option(help="The real images, as for train. A snapshot's default is its run's."),
    ] = None,
    names: Annotated[
        str,
        typer.Option("--metrics", help="Of fid, kid, pr, ppl, or NVIDIA's names.", metavar="LIST"),
    ] = "fid",
    features: Features = None,
    perceptual: Perceptual = None,
    layer: Layer = None,
    feature_range: FeatureRange = None,
    num_images: Annotated[
        int | None, typer.Option(help="Images to judge.  [default: 50000, or all of a set]")
    ] = None,
    max_images: Annotated[int | None, typer.Option(help="Use only so many real images.")] = None,
    labels: Annotated[
        Path | None, typer.Option(help="An .npy with a label for each real image.")
    ] = None,
    fit: Annotated[
        Fit | None, typer.Option(help="For images of another shape.  [default: crop]")
    ] = None,
    resolution: Annotated[
        int | None, typer.Option(help="The size at which two sets of images are compared.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Of latents, noise, labels and subsets.  [default: 0]")
    ] = None,
    batch: Annotated[int, typer.Option(help="Images in a call of the feature network.")] = 32,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each figure.")
    ] = False,
    network: options.NetworkChoice = None,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    checkpoint: options.Checkpoint = None,
    device: options.Device = None,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Compute FID, KID, precision and recall, or path length, in one process or under torchrun."""
    place = create_session({} if device is None else {"device": device}).device
    given = {"data": data, "labels": labels, "fit": fit, "max_images": max_images, "seed": seed}
    chosen = {} if data else judged_files.data_of_runs(files)
    chosen |= {name: value for name, value in given.items() if value is not None}

    def opened(file: str) -> Any:
        if judged_files.is_image_set(file):
            return file
        model = ModelFile(file, inputs, outputs, checkpoint, trust, source_path, str(place))
        return choose_generator(model.load(), network, file)

    judge = None
    for file in files:
        judged = opened(file)  # a wrong name should cost no download
        judge = judge or Judge(
            metrics=names,
            features=features,
            perceptual=perceptual,
            layer=layer,
            feature_range=parse_range(feature_range),
            num_images=num_images,
            resolution=resolution,
            batch=batch,
            device=place,
            trust=trust,
            **chosen,
        )
        name, real = without_secrets(file), chosen.get("data")
        for score in judge.scores(judged).values():
            line = score.json(file=name, data=real and str(real)) if as_json else f"{name}: {score}"
            if process_group.get_rank() == 0:
                print(printable(line), flush=True)
    process_group.leave()
