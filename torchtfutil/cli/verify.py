"""`torchtfutil verify`."""

import importlib.util
import os
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from torchtfutil.base.arrays import STRING, as_strings, dtype_name
from torchtfutil.base.errors import Error, counted, printable
from torchtfutil.base.names import is_within
from torchtfutil.cli import models, options, string_files
from torchtfutil.cli.option_values import parse_settings, split_settings
from torchtfutil.network.body import Template
from torchtfutil.network.network import Network
from torchtfutil.network.sample_inputs import sample_input
from torchtfutil.storage import network_choice

if TYPE_CHECKING:
    from torchtfutil.compat.oracle.comparison import Comparison


def verify(
    file: options.Model,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    checkpoint: options.Checkpoint = None,
    network: options.NetworkChoice = None,
    settings: options.Settings = None,
    size: Annotated[int, typer.Option(help="For the axes that are free.", min=1)] = 64,
    batch: Annotated[int, typer.Option(help="For a batch size that is free.", min=1)] = 2,
    seed: Annotated[int, typer.Option(help="Of the inputs.", min=0, max=2**32 - 1)] = 0,
    tolerance: options.Tolerance = 1e-4,
    trust: options.Trust = False,
    source_path: options.SourcePath = None,
) -> None:
    """Run a graph or a pickle here and in real TensorFlow, and find where they differ."""
    if importlib.util.find_spec("tensorflow") is None:
        raise Error("verify needs TensorFlow. Install torchtfutil with its `tf` extra.")
    model = models.ModelFile(file, inputs, outputs, checkpoint, trust, source_path)
    networks = network_choice.candidates(model.load(), network, file)
    for net in networks.values():
        _require_tensorflow_builder(net, file, trust)
    given, failures = parse_settings(settings), []
    for key, net in networks.items():
        fixed, kwargs = split_settings(net, given)
        random = np.random.RandomState(seed)
        arrays = [
            _as_given(x, fixed[i] if i in fixed else _sample(net, i, batch, size, random))
            for i, x in enumerate(net.input_templates)
        ]
        shapes = ", ".join(str(list(array.shape)) for array in arrays)
        print(printable(f"[{key}] {net.name}, on {shapes or 'no input'}"))
        comparison = _compare(net, arrays, kwargs, seed)
        for name, (largest, mean) in comparison.outputs:
            note = "" if mean is None else f", from rounding; judged by the mean, {mean:.1e}"
            print(printable(f"  {name}: largest difference {largest:.1e}{note}"))
        if all(difference.size <= tolerance for _, difference in comparison.outputs):
            print(f"  Matches TensorFlow within {tolerance:g}.")
        else:
            failures.append(
                f"{net.name} departs from TensorFlow. {_place(net, comparison, tolerance)}"
            )
    if failures:
        raise Error("\n".join(failures))


def _require_tensorflow_builder(net: Network, file: str, trust: bool) -> None:
    state = net._builder.state()
    if "torch_builder" in state:
        raise Error(f"{net.name} in {file} is written in torch, so TensorFlow cannot run it.")
    if "build_module_src" in state and not trust:
        raise Error(
            f"In real TensorFlow the source that {file} stores would run with no guard, and could "
            "do anything. Read it with `torchtfutil inspect --source`, then add --trust."
        )


def _as_given(template: Template, value: Any) -> np.ndarray:
    if template.dtype == STRING:
        return as_strings(value, f"The value for {template.name}")
    return np.asarray(value).astype(dtype_name(template.dtype))


def _sample(net: Network, index: int, batch: int, size: int, random: np.random.RandomState) -> Any:
    if (template := net.input_templates[index]).dtype == STRING:
        return _sample_file(net, index, batch, size, random)
    return sample_input(template, batch, size, random)


def _sample_file(net: Network, index: int, batch: int, size: int, random: Any) -> np.ndarray:
    reader, name = string_files.StringInput.of(net, index), net.input_names[index]
    if reader.kind == "other":
        example = reader.setting(name, b"...")
        raise Error(f"No random file fits {name}. Give its value, as in --set {example}.")
    pixels = random.randint(256, size=[size, size, 3], dtype=np.uint8)
    return reader.filled(reader.file_of(pixels) if reader.kind else b"1", batch)


def _compare(net: Network, arrays: list[np.ndarray], kwargs: Any, seed: int) -> "Comparison":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # compare with TensorFlow's plain kernels
    from torchtfutil.compat.oracle.comparison import compare

    return compare(net, arrays, kwargs, seed, string_files.decoded)


def _place(net: Network, comparison: "Comparison", tolerance: float) -> str:
    steps = comparison.steps
    first = next((path for path, difference in steps.items() if difference > tolerance), None)
    if first is None:
        return (
            f"The {counted(len(steps), 'step')} that could be compared agree when run one by one, "
            "so the cause is a later step, or the passes: try net.use_passes(False)."
        )
    names = (layer.name for layer in net.list_layers() if is_within(first, layer.name))
    layer = max(names, key=len, default=first)
    at = "" if layer == first else f", at {first}"
    return f"The first layer that departs is {layer}{at}, by {steps[first]:.1e}."
