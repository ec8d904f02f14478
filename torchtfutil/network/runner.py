"""`Network.run`: arrays in, minibatches through the network, arrays out."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from rich import progress
from rich.console import Console

from torchtfutil.base import modes
from torchtfutil.base.arrays import STRING, as_array, as_strings, as_tensor, as_type, fits
from torchtfutil.base.devices import counted_from, gpu_count, home_of
from torchtfutil.base.draws import draws_aside, seed_apart
from torchtfutil.base.errors import Error, whole_number
from torchtfutil.base.host_copies import Guesses, guesses, guessing
from torchtfutil.base.known_values import upload_known
from torchtfutil.base.torch_internals import with_hooks
from torchtfutil.base.transfers import upload
from torchtfutil.network import (
    gpu_copies,
    input_checks,
    network_calls,
    output_trees,
    probes,
    row_keywords,
)
from torchtfutil.network.body import BuiltNetwork, Template
from torchtfutil.network.joined_outputs import JoinedOutputs, has_rows_first
from torchtfutil.network.result_queue import ResultQueue
from torchtfutil.network.row_keywords import RowKeywords
from torchtfutil.network.run_transforms import OutOptions, Transform, transformed
from torchtfutil.state.session import Session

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
    per_row: Collection[str] | None = None,
    **dynamic_kwargs: Any,
) -> Any:
    """Arrays in and arrays out, without autograd, `minibatch_size` rows at a time.

    A minibatch is shared among `num_gpus` towers. Each output passes `output_transform`, is
    multiplied, shifted and shrunk, then rounded and saturated to `out_dtype`. A transform is
    a function of torch tensors, or a dict of `func` and its keywords. `assume_frozen` is
    accepted for NVIDIA's scripts and changes nothing.

    An input may be given by its name, and left out if it is not used. A keyword with one value for
    each row is split with the rows. `per_row` names those keywords, where their shapes cannot tell.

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
        out_options=OutOptions(out_mul, out_add, out_shrink, out_dtype),
        input_transform=input_transform,
        output_transform=output_transform,
        per_row=per_row,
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
    out_options: OutOptions
    input_transform: Transform
    output_transform: Transform
    per_row: Collection[str] | None
    form: Any = None  # the structure of the result, with a name in place of each output
    guesses: Guesses | None = None

    def __post_init__(self) -> None:
        if self.minibatch_size is not None:
            whole_number(self.minibatch_size, "minibatch_size", 1)
        whole_number(self.num_gpus, "num_gpus", 1)

    @torch.no_grad()
    def __call__(self, in_arrays: Sequence[Any]) -> Any:
        self._read(in_arrays)
        # One turn for all minibatches, so that they see the same variables.
        with network_calls.turn_to_call(self.network._body):
            arrays = [y[()] if y.dtype == object else y for y in self._sure_results()]
        if self.return_as_list:
            return arrays
        if len(arrays) == 1 and output_trees.is_flat(self.form):
            return arrays[0]
        return output_trees.refilled(self.form, arrays)

    def _read(self, in_arrays: Sequence[Any]) -> None:
        """Check the inputs, and find out what each minibatch gets of them and of the keywords."""
        network, body = self.network, self.network._body
        inputs, kwargs = input_checks.by_name(network.name, body, in_arrays, self.dynamic_kwargs)
        values = input_checks.in_order(network.name, body, inputs, kwargs)
        given = values if self.input_transform is None else [None] * len(values)
        names = row_keywords.candidates(kwargs, self.per_row)
        try:
            self.signature = body.signature_for(given, kwargs)
        except Error:  # stored source may refuse a keyword that is not cut into rows yet
            if not names:
                raise
            others = {name: value for name, value in kwargs.items() if name not in names}
            self.signature = body.signature_for(given, others)
        self.arrays, self.is_split, self.total = self._checked(values)
        self.keywords = RowKeywords(kwargs, {}, self.total)
        if names:
            if (is_stated := self.per_row is not None) or any(self.is_split):
                args = (network, kwargs, names, is_stated, self.total, self._rehearse)
                self.keywords = row_keywords.choose(*args)
            rows = range(self.total)[: self.minibatch_size]
            first = self.keywords.groups(rows)[0]
            self.signature = body.signature_for(given, self.keywords.of(first, network))

    def _sure_results(self) -> list[np.ndarray]:
        """On a GPU, guess the values that choose branches, such as `lod`, to spare a wait.

        A wrong guess repeats the run, so it is not made where the user's torch code or hooks run.
        """
        net: Any = self.network
        is_python = net._body.torch_code is not None or with_hooks({"": net, "body": net.module})
        is_sure = is_python or net.device.type == "cpu"
        return self._results(None) if is_sure else guessing(self._results, net.device)

    def _results(self, made: Guesses | None) -> list[np.ndarray]:
        towers, total, self.guesses = self._towers(), self.total, made
        step = int(self.minibatch_size or max(total, 1))
        joined: JoinedOutputs | None = None
        pending = ResultQueue(len(towers))

        def begin(tower: BuiltNetwork, rows: range) -> JoinedOutputs:
            result = self._evaluate(tower, rows, self.keywords.of(rows, tower))
            named = output_trees.named(result)
            form = output_trees.refilled(result, (name for name, _ in named))
            if joined and repr(form) != repr(self.form):  # `==` ignores the order of a dict
                raise Error(
                    f"{self.network.name} gave {self.form} for some rows and {form} for others, so "
                    "minibatches cannot be joined. Have it give the same outputs for all."
                )
            self.form = form
            pending.put([y for _, y in named], rows)
            return joined or self._joiner()

        for start in self._with_progress(range(0, max(total, 1), step), total):
            shares = _shares(start, min(start + step, total), len(towers))
            for tower, share in zip(towers, shares, strict=False):
                for rows in self.keywords.groups(share):
                    joined = begin(tower, rows)
                    for result in pending.take():
                        joined.add(*result)
        assert joined is not None
        for result in pending.take(is_last=True):
            joined.add(*result)
        return joined.arrays

    def _joiner(self) -> JoinedOutputs:
        def shapes_for(count: int) -> list[Any] | None:
            rows = [index % self.total for index in range(count)]
            return self._rehearse(rows, self.keywords.of(rows, self.network))

        is_cut = row_keywords.is_cut(self.keywords.forms)  # a trace then has one batch size
        is_legacy = self.network._body.repeats_lone_outputs and output_trees.is_flat(self.form)
        return JoinedOutputs(
            self.network.name,
            self.total,
            self.signature.outputs if self.output_transform is None and not is_cut else (),
            repeats=is_legacy and any(self.is_split),
            has_free_batch=any(map(input_checks.has_free_batch, self.signature.inputs)),
            has_rows_first=self.has_rows_first,
            shapes_for=shapes_for,
        )

    def _rehearse(self, rows: Sequence[int], kwargs: dict[str, Any]) -> list[Any] | None:
        """The shapes of the outputs, or `None` on a failure. It leaves no trace in the module."""
        network, device = self.network, self.network.device
        is_torch = network._body.torch_code is not None
        try:
            network._body.signature(kwargs)  # only its trace shows whether the call writes
            writes = network._body.writes_in_calls()
            with (
                probes.buffers_preserved(network.module) if writes else nullcontext(),
                probes.attributes_preserved(network.module) if is_torch else nullcontext(),
                draws_aside(device),
            ):
                result = self._evaluate(network, rows, kwargs)
        except torch.OutOfMemoryError:  # it says nothing of what the network can take
            raise
        except Exception:  # a user's module may raise anything
            return None
        return [tuple(y.shape) for y in output_trees.as_list(result)]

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
        count = min(gpu_count(home), self.num_gpus)
        others = [counted_from(home, number) for number in range(1, count)]
        copies = [self.network, *(gpu_copies.copies_on(self.network, others) if others else ())]
        for device in others:
            seed_apart(device)
        return [copies[number % count] for number in range(self.num_gpus)]

    def _evaluate(self, tower: BuiltNetwork, rows: Sequence[int], kwargs: dict[str, Any]) -> Any:
        device = tower.device
        if tower is not self.network:
            home = self.network.device
            at_home = [k for k, x in kwargs.items() if torch.is_tensor(x) and x.device == home]
            kwargs = kwargs | {name: kwargs[name].to(device) for name in at_home}
        arrays = [_rows(*each, rows) for each in zip(self.arrays, self.is_split, strict=True)]
        tensors = [_fed(*each, tower) for each in zip(arrays, self.signature.inputs, strict=True)]
        if self.input_transform is not None:
            _refuse_strings("input_transform", tower.name, self.signature.inputs)
            count = next(len(each) for each in tensors if each is not None)
            tensors = [
                input_checks.zeros(tower.name, template, count, device)
                if x is None
                else as_type(x, template.dtype, f"Input {template.name} of {tower.name}")
                for x, template in zip(tensors, self.signature.inputs, strict=True)
            ]
            tensors = transformed("input_transform", self.input_transform, tensors)
        with modes.holding(network_calls.in_run, tower), modes.holding(guesses, self.guesses):
            result = tower(*tensors, **kwargs)
        outputs = output_trees.as_list(result)
        self.has_rows_first = has_rows_first(self.signature.outputs, outputs)
        if len(outputs) == len(self.signature.outputs):
            # float16 layers compute in float32 on a CPU; the result still has the declared type.
            pairs = zip(outputs, self.signature.outputs, strict=True)
            outputs = [y.half() if each.dtype == torch.float16 else y for y, each in pairs]
        if self.out_options.are_given() or self.output_transform is not None:
            _refuse_strings(
                "output_transform or an out_ option", tower.name, self.signature.outputs
            )
        if self.output_transform is not None:
            outputs = transformed("output_transform", self.output_transform, outputs)
            result = tuple(outputs)
        finish = self.out_options.applied
        finished = (finish(y) if torch.is_tensor(y) else y for y in outputs if y is not None)
        return output_trees.refilled(result, finished)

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


def _fed(array: np.ndarray | None, template: Template, tower: BuiltNetwork) -> Any:
    """Always a copy, because a module may change its input in place. Strings stay as they are."""
    if array is None or array.dtype == object:
        return array
    x, dtype = as_tensor(array, "An input"), template.dtype
    device = home_of(dtype, tower.device)
    # Cast on the host: a GPU may lack float64, and checking a cast to integers there would wait.
    if device.type != "cpu" and (x.itemsize > dtype.itemsize or not dtype.is_floating_point):
        x = as_type(x, dtype, f"Input {template.name} of {tower.name}")
    if not x.is_floating_point():  # a flag or a shape, which a graph may need on the host
        return upload_known(x, device, copy=True)
    return upload(x, home_of(x.dtype, device), copy=True)


def _refuse_strings(option: str, network: str, templates: Sequence[Template]) -> None:
    if name := next((each.name for each in templates if each.dtype == STRING), None):
        raise Error(
            f"{name} of {network} holds strings, so {option} cannot apply. Leave that out, or load "
            "the graph with a numeric tensor in its place."
        )


def _shares(start: int, stop: int, towers: int) -> list[range]:
    size = max(1, -(-(stop - start) // towers))
    return [range(i, min(i + size, stop)) for i in range(start, stop, size)] or [range(0)]


def _rows(array: np.ndarray | None, is_split: bool, rows: Sequence[int]) -> np.ndarray | None:
    if not is_split or array is None:
        return array
    if isinstance(rows, range):
        return array[rows.start : rows.stop]
    return array.take(rows, 0, mode="wrap") if len(array) else array  # labels of width 0
