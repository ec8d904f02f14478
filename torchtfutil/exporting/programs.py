"""The formats that hold a computation: `python`, `pt2` and `onnx`."""

import io
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from torchtfutil.base.arrays import STRING, dtype_name
from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.base.files import atomic_write, atomic_writes
from torchtfutil.base.structures import Walker
from torchtfutil.base.torch_internals import input_guards, sizes_may_be_one
from torchtfutil.compat.codegen import identifiers, module_text, standalone
from torchtfutil.compat.ir.kernel import Effect, kernel_of
from torchtfutil.compat.runtime.traced_module import TracedModule
from torchtfutil.exporting import export_check, onnx_file
from torchtfutil.exporting.export_check import ExportReport, Trial
from torchtfutil.network.network import Network
from torchtfutil.network.output_trees import as_list

_FILE_NAME = "<exported module>"
# A file cannot hold the user's classes, such as a named tuple's.
_BUILT_IN = Walker(
    rebuild=lambda old, parts: (
        dict(zip(old, parts, strict=True)) if isinstance(old, Mapping) else tuple(parts)
    )
)


@dataclass
class Job:
    net: Network
    path: Path
    kwargs: Mapping[str, Any]
    exposed: Mapping[str, torch.Tensor]
    example: Sequence[Any] | None
    tolerance: float


class _Prepared:
    """The module to export, and the calls to check it with."""

    def __init__(self, job: Job, folds_weights: bool) -> None:
        self.job, net = job, job.net
        self.signature = net._body.signature({**job.kwargs, **job.exposed})
        self.kept = [i for i, x in enumerate(self.signature.inputs) if 0 not in x.shape]
        if not self.kept:
            raise Error(f"{net.name} has no inputs. Load it with the tensors that are to be fed.")
        if texts := [each.name for side in self.signature for each in side if each.dtype == STRING]:
            raise Error(
                f"{net.name} has strings at {listing(texts)}, which no export can hold. Load it "
                "with inputs after its decoders and outputs before its encoders."
            )
        self.source, self.is_random, makes_groups = None, False, False
        self.quiet_hint = ""
        if isinstance(net.module, TracedModule):
            graph = standalone.make(net.module, job.kwargs, job.exposed, folds_weights)
            self.source = module_text.write(graph, job.kwargs)
            self.is_random = _draws(graph.graph)
            if self.is_random and _has_noise_switch(net.module, job):
                self.quiet_hint = " randomize_noise=False fixes the noise."
            makes_groups = any(node.target is min for node in graph.graph.nodes)
        self.trials = export_check.trials(net, job.kwargs, job.exposed, job.example, makes_groups)
        for name in export_check.idle_arguments(net, job.kwargs, self.trials[0]):
            warn(
                f"Changing {name} did not change what {net.name} gives, so it may have no effect "
                "in the export."
            )

    def inputs(self, trial: Trial) -> tuple[torch.Tensor, ...]:
        return (*(trial.inputs[index] for index in self.kept), *trial.arguments.values())

    def input_names(self) -> list[str]:
        return [*(self.signature.inputs[index].name for index in self.kept), *self.job.exposed]

    def module(self, is_flat: bool = False) -> nn.Module:
        if self.source is None:
            return _TorchNetwork(self.job, self.kept, is_flat).eval()
        module = _executed(self.source.text)[self.source.class_name]()
        module.load_state_dict(self.source.weights, assign=True)
        return module.eval()

    def program(self, module: nn.Module) -> torch.export.ExportedProgram:
        free = torch.export.Dim.DYNAMIC
        shapes = [self.signature.inputs[index].shape for index in self.kept]
        axes: Any = [{i: free for i, size in enumerate(each) if size is None} for each in shapes]
        axes = (*axes, *({} for _ in self.job.exposed))
        axes = axes if self.source else (axes,)  # _TorchNetwork takes its inputs as one *values
        # Otherwise a size that might be 1, such as a number of groups, is taken not to be.
        with sizes_may_be_one():
            return torch.export.export(module, self.inputs(self.trials[-1]), dynamic_shapes=axes)

    def checked(self, paths: list[Path], run: Callable[..., Any]) -> ExportReport:
        found = export_check.difference(self.trials, lambda trial: run(*self.inputs(trial)))
        advice = self.quiet_hint.strip()
        export_check.require_close(
            f"The export of {self.job.net.name}", found, self.job.tolerance, advice
        )
        report = ExportReport(paths, 0.0, [])
        report._include(found, self.trials)
        inputs = zip(self.input_names(), self.inputs(self.trials[0]), strict=True)
        typed = (k + f" ({dtype_name(x.dtype)})" * (x.dtype != torch.float32) for k, x in inputs)
        report.notes.append(f"Inputs: {', '.join(typed)}.")
        if self.is_random:
            note = "Like `run`, it draws new random numbers at each call."
            report.notes.append(note + self.quiet_hint)
        return report


def _draws(graph: torch.fx.Graph) -> bool:
    return any(kernel_of(node).effect is Effect.RANDOM for node in graph.nodes)


def _has_noise_switch(module: TracedModule, job: Job) -> bool:
    """Whether `randomize_noise=False` would leave no random draw. It may be set already."""
    if job.net._body.takes_argument("randomize_noise"):
        with suppress(Error), warnings.catch_warnings(action="ignore"):
            quiet = {**job.kwargs, "randomize_noise": False}
            return not _draws(standalone.make(module, quiet, job.exposed, False).graph)
    return False


class _TorchNetwork(nn.Module):
    """A network that is written in torch, with the job's arguments."""

    def __init__(self, job: Job, kept: list[int], is_flat: bool) -> None:
        super().__init__()
        self._is_flat = is_flat
        self.network, self._job, self._kept = job.net.module, job, kept

    def train(self, mode: bool = True) -> "_TorchNetwork":
        self.training = mode  # the user's module keeps its own mode
        return self

    def forward(self, *values: torch.Tensor) -> Any:
        job, given = self._job, dict(zip(self._kept, values, strict=False))
        inputs = [
            given[i] if i in given else values[0].new_zeros(values[0].shape[0], *x.shape[1:])  # type: ignore[arg-type]
            for i, x in enumerate(job.net.input_templates)
        ]
        arguments = dict(zip(job.exposed, values[len(given) :], strict=True))
        result = job.net._body.call(inputs, {**job.kwargs, **arguments}, inference=True)
        return tuple(as_list(result)) if self._is_flat else _BUILT_IN.map(lambda y: y, result)


def weights_path(path: Path) -> Path:
    return path.with_suffix(module_text.WEIGHTS_SUFFIX)


def write_python(job: Job) -> ExportReport:
    if not isinstance(job.net.module, TracedModule):
        raise Error(f"{job.net.name} is written in torch already. Export it as pt2 or onnx.")
    prepared, paths = _Prepared(job, False), [job.path, weights_path(job.path)]
    assert prepared.source is not None
    with atomic_writes(paths) as (text, weights):
        text.write_text(prepared.source.text, "utf-8")
        weights.write_bytes(safetensors.torch.save(prepared.source.weights))
        with _explained(job, "python"):
            return prepared.checked(paths, _executed(text.read_text("utf-8"))["load"](weights))


def write_pt2(job: Job) -> ExportReport:
    prepared, buffer = _Prepared(job, False), io.BytesIO()
    with _explained(job, "pt2"):
        program = prepared.program(prepared.module())
        if prepared.trials[0].rows == 1:
            _admit_single_rows(program)
        torch.export.save(program, buffer)
        reloaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()
        report = prepared.checked([job.path], reloaded)
    with atomic_write(job.path) as temporary:
        temporary.write_bytes(buffer.getbuffer())
    return report


def _admit_single_rows(program: torch.export.ExportedProgram) -> None:
    """Tracing may rule out a batch of 1 over a choice of strides. The check runs that size."""
    guards = input_guards(program)
    guards[:] = [each for each in guards if not re.fullmatch(r"L\S+\.size\(\)\[0\] (!=|>) 1", each)]


def write_onnx(job: Job) -> ExportReport:
    onnx_file.require_packages()
    prepared = _Prepared(job, True)  # runtimes expect a convolution's filter as a constant
    inputs, outputs = prepared.input_names(), [y.name for y in prepared.signature.outputs]
    names: list[str] = []
    for name in [*inputs, *outputs]:
        names.append(name if name not in names else identifiers.Namespace(names).take(name))
    with _explained(job, "onnx"):
        module = prepared.module(is_flat=True)
        program = prepared.program(module)
        model = onnx_file.convert(program, names[: len(inputs)], names[len(inputs) :])
        report = prepared.checked([job.path], onnx_file.runner(model, module))
    with atomic_write(job.path) as temporary:
        temporary.write_bytes(model)
    return report


def _executed(text: str) -> dict[str, Any]:
    namespace: dict[str, Any] = {"__name__": "exported"}
    exec(compile(text, _FILE_NAME, "exec"), namespace)
    return namespace


@contextmanager
def _explained(job: Job, title: str) -> Iterator[None]:
    """Turns the exporters' pages of logs and errors into one message."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except (Error, OSError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        frames = traceback.walk_tb(cause.__traceback__)
        owners = [f.f_locals.get("self") for f, _ in frames if f.f_code.co_filename == _FILE_NAME]
        place = "".join([f" in {each.__doc__}" for each in owners if each is not None][-1:])
        reason = " ".join(str(cause).split())[:300].rstrip(".")
        has_other = title != "python" and isinstance(job.net.module, TracedModule)
        remedy = "The python format, which needs no tracing, may take it." * has_other
        raise Error(
            f"{job.net.name} cannot be exported as {title}{place}: {reason}. Nothing was written. "
            f"{remedy}".strip()
        ) from error
    finally:
        logging.disable(level)
