"""`Network.run`: arrays in, minibatches through the network, arrays out."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from rich import progress
from rich.console import Console

from torchtfutil.base.arrays import (
    STRING,
    as_array,
    as_strings,
    as_tensor,
    as_torch_dtype,
    as_type,
    fits,
)
from torchtfutil.base.dotted_names import import_obj
from torchtfutil.base.errors import Error, whole_number
from torchtfutil.base.maths import saturate_cast
from torchtfutil.base.pixel_ranges import shrink_images
from torchtfutil.network import input_checks, network_calls, probes, transfers
from torchtfutil.network.body import BuiltNetwork, Template
from torchtfutil.state.session import Session

Transform = Mapping[str, Any] | Callable[..., Any] | None
Arrays = list[np.ndarray | None]


def run(
    self: BuiltNetwork,
    *in_arrays: Any,
    return_as_list: bool = False,
    print_progress: bool = False,
    minibatch_size: int | None = None,
    num_gpus: int = 1,
    out_mul: float = 1.0,
    out_add: float = 0.0,
    out_shrink: int = 1,
    out_dtype: Any = None,
    input_transform: Transform = None,
    output_transform: Transform = None,
    assume_frozen: bool = False,
    **dynamic_kwargs: Any,
) -> Any:
    """Arrays in and arrays out, without autograd, `minibatch_size` rows at a time.

    A minibatch is shared among `num_gpus` towers. Each output passes `output_transform`, is
    multiplied, shifted and shrunk, then rounded and saturated to `out_dtype`. A transform is
    a function of torch tensors, or a dict of `func` and its keywords. `assume_frozen` is
    accepted for NVIDIA's scripts and changes nothing.

    A graph's strings are object arrays of `bytes`, and a scalar is plain `bytes`. An input may
    also be a list, and text is encoded as UTF-8.
    """
    job = _Run(
        self,
        dynamic_kwargs,
        return_as_list=return_as_list,
        print_progress=print_progress,
        minibatch_size=minibatch_size,
        num_gpus=num_gpus,
        out_mul=out_mul,
        out_add=out_add,
        out_shrink=out_shrink,
        out_dtype=out_dtype,
        input_transform=input_transform,
        output_transform=output_transform,
    )
    return job(in_arrays)


def run_with_session(
    self: BuiltNetwork,
    session: Session,
    *in_arrays: Any,
    return_as_list: bool = False,
    print_progress: bool = False,
    minibatch_size: int | None = None,
    num_gpus: int = 1,
    out_mul: float = 1.0,
    out_add: float = 0.0,
    out_shrink: int = 1,
    out_dtype: Any = None,
    **dynamic_kwargs: Any,
) -> Any:
    """`run`, with any of its arguments, while `session` is the default."""
    if not isinstance(session, Session):
        raise Error("run_with_session takes a session first, as create_session() returns.")
    with session.as_default():
        return self.run(
            *in_arrays,
            return_as_list=return_as_list,
            print_progress=print_progress,
            minibatch_size=minibatch_size,
            num_gpus=num_gpus,
            out_mul=out_mul,
            out_add=out_add,
            out_shrink=out_shrink,
            out_dtype=out_dtype,
            **dynamic_kwargs,
        )


@dataclass
class _Run:
    network: BuiltNetwork
    dynamic_kwargs: dict[str, Any]
    _: KW_ONLY
    return_as_list: bool
    print_progress: bool
    minibatch_size: int | None
    num_gpus: int
    out_mul: Any
    out_add: Any
    out_shrink: int
    out_dtype: Any
    input_transform: Transform
    output_transform: Transform

    def __post_init__(self) -> None:
        if self.minibatch_size is not None:
            whole_number(self.minibatch_size, "minibatch_size", 1)
        whole_number(self.num_gpus, "num_gpus", 1)
        whole_number(self.out_shrink, "out_shrink", 1)
        if self.out_dtype is not None:
            self.out_dtype = as_torch_dtype(self.out_dtype)

    @torch.no_grad()
    def __call__(self, in_arrays: Sequence[Any]) -> Any:
        given = in_arrays if self.input_transform is None else [None] * len(in_arrays)
        self.signature = self.network._body.signature_for(given, self.dynamic_kwargs)
        # One turn for all minibatches, so that they see the same variables.
        with network_calls.turn_to_call(self.network._body):
            arrays = [y[()] if y.dtype == object else y for y in self._results(in_arrays)]
        if self.return_as_list:
            return arrays
        return arrays[0] if len(arrays) == 1 else tuple(arrays)

    def _results(self, in_arrays: Sequence[Any]) -> list[np.ndarray]:
        arrays, is_split, total = self._checked(in_arrays)
        towers = self._towers()
        step = int(self.minibatch_size or max(total, 1))
        results: list[np.ndarray] = []
        pending: deque[tuple[list[transfers.Download], range]] = deque()

        def collect(leaving: int) -> None:
            while len(pending) > leaving:
                self._collect(results, *pending.popleft(), total, any(is_split))

        for start in self._with_progress(range(0, max(total, 1), step), total):
            shares = _shares(start, min(start + step, total), len(towers))
            for tower, rows in zip(towers, shares, strict=False):
                parts = [_rows(*each, rows) for each in zip(arrays, is_split, strict=True)]
                pending.append((list(map(transfers.Download, self._evaluate(tower, parts))), rows))
            collect(leaving=len(shares) if transfers.runs_ahead(self.network.device) else 0)
        collect(leaving=0)
        return results

    def _checked(self, in_arrays: Sequence[Any]) -> tuple[Arrays, list[bool], int]:
        """The arrays, which of them are cut into minibatches, and the number of rows."""
        name, templates = self.network.name, self.signature.inputs
        input_checks.check_count(name, templates, in_arrays)
        arrays: Arrays = []
        is_split = []
        rows: dict[str, int] = {}
        empty_rows: dict[str, int] = {}
        for template, value in zip(templates, in_arrays, strict=True):
            read = as_strings if template.dtype == STRING else as_array
            array = None if value is None else read(value, f"Input {template.name} of {name}")
            split = array is not None and _is_batch(template, array)
            if array is not None and self.input_transform is None:
                if value is not array and array.shape == (0,) and template.shape:  # the list []
                    array = array.reshape([0, *(size or 0 for size in template.shape[1:])])
                shape = [None, *template.shape[1:]] if split and template.shape else template.shape
                if not fits(shape, array.shape):
                    input_checks.check_shape(name, template, array.shape)
            if array is not None and split:
                (empty_rows if 0 in template.shape else rows)[template.name] = len(array)
            arrays.append(array)
            is_split.append(split)
        total = input_checks.common_rows(name, rows or empty_rows)
        return arrays, is_split, 1 if total is None else total

    def _towers(self) -> list[BuiltNetwork]:
        """A network for each tower. With too few devices, towers share them, as in TensorFlow."""
        home = self.network.device
        if home.type != "cuda":
            return [self.network] * self.num_gpus
        count = min(torch.cuda.device_count(), self.num_gpus)
        others = [(home.index + i) % torch.cuda.device_count() for i in range(1, count)]
        replicas = [self.network, *(copy.deepcopy(self.network).to(f"cuda:{i}") for i in others)]
        return [replicas[i % count] for i in range(self.num_gpus)]

    def _evaluate(self, tower: BuiltNetwork, arrays: Arrays) -> list[torch.Tensor]:
        device = tower.device
        tensors = [None if each is None else transfers.upload(each, device) for each in arrays]
        if self.input_transform is not None:
            _refuse_strings("input_transform", tower.name, self.signature.inputs)
            rows = next(len(each) for each in tensors if each is not None)
            tensors = [
                input_checks.zeros(tower.name, template, rows, device)
                if x is None
                else as_type(x, template.dtype, f"Input {template.name} of {tower.name}")
                for x, template in zip(tensors, self.signature.inputs, strict=True)
            ]
            tensors = _transformed("input_transform", self.input_transform, tensors)
        result = network_calls.call(tower, tensors, self.dynamic_kwargs, inference=True)
        outputs = network_calls.as_list(result)
        if len(outputs) == len(self.signature.outputs):
            # float16 layers compute in float32 on a CPU; the result still has the declared type.
            pairs = zip(outputs, self.signature.outputs, strict=True)
            outputs = [y.half() if each.dtype == torch.float16 else y for y, each in pairs]
        is_scaled = np.any(self.out_mul != 1) or np.any(self.out_add != 0) or self.out_shrink > 1
        if is_scaled or self.out_dtype or self.output_transform is not None:
            _refuse_strings(
                "output_transform or an out_ option", tower.name, self.signature.outputs
            )
        if self.output_transform is not None:
            outputs = _transformed("output_transform", self.output_transform, outputs)
        return [self._finished(y) if torch.is_tensor(y) else y for y in outputs]

    def _finished(self, y: torch.Tensor) -> torch.Tensor:
        if np.any(self.out_mul != 1):
            y = y * _operand(self.out_mul, "out_mul", y)
        if np.any(self.out_add != 0):
            y = y + _operand(self.out_add, "out_add", y)
        y = shrink_images(y, int(self.out_shrink))
        if self.out_dtype is None:
            return y
        if y.is_floating_point() and not self.out_dtype.is_floating_point:
            y = y if self.out_dtype == torch.bool else y.round()
        return saturate_cast(y, self.out_dtype)

    def _collect(
        self,
        results: list[np.ndarray],
        outputs: list[transfers.Download],
        rows: range,
        total: int,
        is_batched: bool,
    ) -> None:
        for index, output in enumerate(outputs):
            part = output.wait()
            has_rows = is_batched and self._fills_rows(index, part, len(rows))
            if not has_rows and len(rows) == total:
                results.append(part.copy())
                continue
            if index == len(results):
                results.append(np.empty([total, *part.shape[1:]], part.dtype))
            if not has_rows or part.shape[1:] != results[index].shape[1:]:
                raise Error(
                    f"Output {index} of {self.network.name} has shape {list(part.shape)} for "
                    f"{len(rows)} rows, so minibatches cannot be joined. Leave out minibatch_size "
                    "and num_gpus."
                )
            results[index][rows.start : rows.stop] = part

    def _fills_rows(self, index: int, part: np.ndarray, rows: int) -> bool:
        """Whether an output has a row for each input row, or one value to repeat for them all."""
        templates, known = self.signature.outputs, self.output_transform is None
        shape = templates[index].shape if known and index < len(templates) else [None]
        if part.ndim == 0 or (shape[:1] == [1] and None not in shape):
            return self.network._body.repeats_lone_outputs or (part.ndim > 0 and rows == 1)
        is_fixed = bool(shape) and shape[0] is not None
        return len(part) == rows and not (
            is_fixed and any(map(input_checks.has_free_batch, self.signature.inputs))
        )

    def _with_progress(self, starts: range, total: int) -> Iterable[int]:
        if not self.print_progress:
            yield from starts
            return
        columns = (progress.BarColumn(), progress.MofNCompleteColumn())
        remaining = progress.TimeRemainingColumn(elapsed_when_finished=True)
        with progress.Progress(*columns, remaining, console=Console()) as bar:
            task = bar.add_task("", total=total)
            for start in starts:
                yield start
                bar.update(task, completed=min(start + starts.step, total))


def _is_batch(template: Template, array: np.ndarray) -> bool:
    """An input with a fixed first axis goes whole to each minibatch, if it has that size."""
    return array.ndim > 0 and bool(template.shape) and template.shape[0] != len(array)


def _refuse_strings(option: str, network: str, templates: Sequence[Template]) -> None:
    if name := next((each.name for each in templates if each.dtype == STRING), None):
        raise Error(
            f"{name} of {network} holds strings, so {option} cannot apply. Leave that out, or load "
            "the graph with a numeric tensor in its place."
        )


def _shares(start: int, stop: int, towers: int) -> list[range]:
    size = max(1, -(-(stop - start) // towers))
    return [range(i, min(i + size, stop)) for i in range(start, stop, size)] or [range(0)]


def _rows(array: np.ndarray | None, is_split: bool, rows: range) -> np.ndarray | None:
    return array[rows.start : rows.stop] if is_split and array is not None else array


def _operand(value: Any, name: str, like: torch.Tensor) -> torch.Tensor:
    dtype = like.dtype if like.is_floating_point() else torch.float32
    operand = as_tensor(value, name).to(like.device, dtype)
    if any(a not in (1, b) for a, b in zip(operand.shape[::-1], like.shape[::-1], strict=False)):
        raise Error(f"{name} has shape {list(operand.shape)}, and the output {list(like.shape)}.")
    return operand


def _transformed(name: str, transform: Any, tensors: Sequence[Any]) -> list[Any]:
    kwargs = dict(transform) if isinstance(transform, Mapping) else {"func": transform}
    function = kwargs.pop("func", None)
    function = import_obj(function) if isinstance(function, str) else function
    if not callable(function):
        raise Error(f"{name} must be a function, or a dict with one under 'func'.")
    if inspect.isfunction(function):
        probes.check_arguments(name, inspect.signature(function).bind, *tensors, **kwargs)
    result = function(*tensors, **kwargs)
    results = list(result) if isinstance(result, tuple | list) else [result]
    return [None if each is None else as_tensor(each, f"The result of {name}") for each in results]
