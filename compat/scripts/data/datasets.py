"""`tf.data.Dataset`: its sources and transformations, as the graph sees them."""

import builtins
import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torchtfutil.base.errors import Error, warn
from torchtfutil.base.process_group import get_world_size
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ops import creation, types
from torchtfutil.compat.scripts.data import elements, iterators, streams
from torchtfutil.compat.scripts.data.dataset_functions import TracedFunction
from torchtfutil.compat.scripts.data.dataset_nodes import (
    DatasetNode,
    seed_of,
    setting,
    stage_node,
    tensors,
)
from torchtfutil.compat.scripts.data.elements import CPU, STRUCTURE, Element, Spec, flat, packed
from torchtfutil.compat.scripts.data.python_calls import as_op_error
from torchtfutil.compat.scripts.data.sparse_tensors import refuse_sparse
from torchtfutil.compat.scripts.data.stages import Handover, Mark, Reading, Stage, Stream
from torchtfutil.compat.scripts.graph import tf_errors
from torchtfutil.compat.scripts.graph.array_values import from_array, to_array
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.system.file_system import matching_files
from torchtfutil.compat.trace import Tensor, convert, tracer

AUTOTUNE = -1


def _in_its_graph(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: "Dataset", *args: Any, **kwargs: Any) -> Any:
        with tracer.tracing(self._handle.home):
            return method(self, *args, **kwargs)

    return call


def derived(
    op: str, specs: Any, function: Callable[..., Stream], *args: Any, **traits: Any
) -> "Dataset":
    """The dataset of `function(reading, *values of args)`. `traits` are those of `Stage`."""
    return Dataset(specs, stage_node(op, lambda *values: Stage(function, values, **traits), *args))


@program("data.Dataset")
class Dataset(DatasetNode):
    @staticmethod
    def from_tensors(tensors: Any) -> "Dataset":
        return _from_tensors("Tensor", streams.single, tensors, Spec.of)

    @staticmethod
    def from_tensor_slices(tensors: Any) -> "Dataset":
        given = STRUCTURE.map(convert, tensors)
        refuse_sparse(given, "from_tensor_slices")
        counts = {x.static_shape[0] for x in flat(given) if x.static_shape} - {None}
        if len(counts) > 1:
            raise ValueError(f"The tensors to slice have {sorted(counts)} rows, which must agree.")
        return _from_tensors("TensorSlice", streams.slices, given, lambda x: Spec.of(x).sliced())

    @staticmethod
    def from_generator(
        generator: Any, output_types: Any, output_shapes: Any = None, args: Any = None
    ) -> "Dataset":
        if not callable(generator):
            raise TypeError("`generator` must be callable.")
        specs, given = elements.specs_from(output_types, output_shapes), [*map(convert, args or ())]

        def generated(reading: Reading, values: Element) -> Stream:
            arrays = [to_array(y, x.dtype)[()] for x, y in zip(given, values, strict=True)]
            return streams.guarded(reading, _generated(lambda: generator(*arrays), specs))

        return derived("Generator", specs, generated, tensors(given), own_marks=Mark.RANDOM)

    @staticmethod
    def range(*args: Any) -> "Dataset":
        if not 1 <= len(args) <= 3:
            raise ValueError(f"Dataset.range takes one to three numbers, not {len(args)}.")
        bounds = [setting(x, "A bound") for x in ((0, *args, 1) if len(args) == 1 else (*args, 1))]
        return derived("Range", Spec((), dtypes.int64), streams.numbers, *bounds[:3])

    @staticmethod
    def zip(datasets: Any) -> "Dataset":
        if not all(isinstance(each, Dataset) for each in flat(datasets)):
            raise TypeError("Dataset.zip takes a tuple or a dict of datasets; a list will not do.")
        specs = STRUCTURE.map(lambda each: each.element_spec, datasets)
        return derived("Zip", specs, streams.zipped, *flat(datasets), handover=Handover.ALWAYS)

    @staticmethod
    def list_files(file_pattern: Any, shuffle: Any = None, seed: Any = None) -> "Dataset":
        def listed(patterns: Any) -> Stage:
            if not (paths := matching_files(patterns)):
                raise tf_errors.InvalidArgumentError.of(f"No files matched pattern: {patterns}")
            return Stage(streams.slices, ((from_array(paths, dtypes.string, CPU),),))

        handle = stage_node("MatchingFiles", listed, setting(convert(file_pattern, dtypes.string)))
        files = Dataset(Spec((), dtypes.string), handle)
        return files.shuffle(2**62, seed) if shuffle is None or shuffle else files

    @_in_its_graph
    def map(self, map_func: Any, num_parallel_calls: Any = None) -> "Dataset":
        function = TracedFunction.of(map_func, self.element_spec, _as_tensors)
        calls = setting(1 if num_parallel_calls is None else num_parallel_calls, "A count")
        args = (STRUCTURE.map(Spec.of, function.results), streams.mapped, self, function, calls)
        return derived(
            "Map", *args, handover=Handover.ALWAYS, own_marks=Mark.COSTLY | function.marks
        )

    @_in_its_graph
    def filter(self, predicate: Any) -> "Dataset":
        def verdict(result: Any) -> Tensor:
            x = convert(result)
            if x.dtype is not dtypes.bool_ or x.static_shape not in ((), None):
                raise ValueError(f"`predicate` must return a scalar boolean tensor, not {x!r}.")
            return x

        function = TracedFunction.of(predicate, self.element_spec, verdict)
        return self._with_stream("Filter", streams.filtered, function, own_marks=function.marks)

    map_with_legacy_function, filter_with_legacy_function = map, filter

    def flat_map(self, map_func: Any) -> "Dataset":
        return self.interleave(map_func, 1, 2**62)

    @_in_its_graph
    def interleave(
        self,
        map_func: Any,
        cycle_length: Any = AUTOTUNE,
        block_length: Any = 1,
        num_parallel_calls: Any = None,
    ) -> "Dataset":
        inner: list[Dataset] = []

        def handle(result: Any) -> Tensor:
            if not isinstance(result, Dataset):
                raise TypeError(f"`map_func` must return a Dataset, not {result!r:.80}.")
            inner.append(result)
            return result._handle

        function = TracedFunction.of(map_func, self.element_spec, handle)
        is_tuned = isinstance(cycle_length, int) and cycle_length == AUTOTUNE
        cycle = setting(os.cpu_count() or 1 if is_tuned else cycle_length, "cycle_length", 1)
        args = (self, function, cycle, setting(block_length, "block_length", 1))
        specs = inner[0].element_spec
        return derived("Interleave", specs, streams.interleaved, *args, own_marks=function.marks)

    @_in_its_graph
    def shuffle(
        self, buffer_size: Any, seed: Any = None, reshuffle_each_iteration: Any = None
    ) -> "Dataset":
        each_pass = reshuffle_each_iteration is None or bool(reshuffle_each_iteration)
        seeds = seed_of(seed, "ShuffleDataset")
        args = (setting(buffer_size, "buffer_size", 1), seeds, each_pass)
        traits = {"handover": Handover.IF_COSTLY, "own_marks": Mark.SHARED}
        return self._with_stream("Shuffle", streams.shuffled, *args, **traits)

    def repeat(self, count: Any = None) -> "Dataset":
        def make(source: Stage, count: int) -> Stage:
            repeated = functools.partial(Stage, streams.repeated, (source, count))
            if count < 0:
                return repeated(Handover.UNALIGNED, Mark.SHARED | Mark.ENDLESS)
            return repeated(Handover.IF_COSTLY, Mark.SHARED if count > 1 else Mark.NONE)

        return self._with_stage("Repeat", make, -1 if count is None else count)

    def take(self, count: Any) -> "Dataset":
        return self._with_stage("Take", lambda x, n: _sliced(x, 0, None if n < 0 else n, 1), count)

    def skip(self, count: Any) -> "Dataset":
        return self._with_stage("Skip", lambda x, n: _sliced(x, n, 0 if n < 0 else None, 1), count)

    def shard(self, num_shards: Any, index: Any) -> "Dataset":
        def make(source: Stage, count: int, index: int) -> Stage:
            if not 0 <= index < count:
                raise tf_errors.InvalidArgumentError.of(f"There is no shard {index} of {count}.")
            is_by_rank = count == get_world_size()  # so the program has done the dealing
            marks = Mark.WHOLE if is_by_rank else Mark.NONE
            return replace(_sliced(source, index, None, count), own_marks=marks)

        return self._with_stage("Shard", make, num_shards, index)

    @_in_its_graph
    def batch(self, batch_size: Any, drop_remainder: Any = False) -> "Dataset":
        count = _static_count(batch_size, drop_remainder)
        specs = STRUCTURE.map(lambda spec: spec.batched(count), self.element_spec)
        args = (self, setting(batch_size, "batch_size", 1), setting(drop_remainder))
        return derived("Batch", specs, streams.batched, *args, handover=Handover.UNALIGNED)

    @_in_its_graph
    def padded_batch(
        self,
        batch_size: Any,
        padded_shapes: Any,
        padding_values: Any = None,
        drop_remainder: Any = False,
    ) -> "Dataset":
        structure, count = self.element_spec, _static_count(batch_size, drop_remainder)
        if padding_values is None:
            padding_values = STRUCTURE.map(lambda x: creation.zeros([], x.dtype), structure)
        given = (STRUCTURE.matching(structure, x) for x in (padded_shapes, padding_values))
        rows = [_padding(*each) for each in builtins.zip(flat(structure), *given, strict=True)]
        specs, sizes, fills = builtins.zip(*rows, strict=True)

        def padded(reading: Reading, source: Stage, size: int, drops: bool, *rest: Any) -> Stream:
            stack = functools.partial(elements.padded, sizes=rest[1:], fills=rest[0])
            return streams.batched(reading, source, size, drops, stack)

        args = (self, setting(batch_size, "batch_size", 1), setting(drop_remainder), tensors(fills))
        specs = packed(structure, [each.batched(count) for each in specs])
        return derived("PaddedBatch", specs, padded, *args, *sizes, handover=Handover.UNALIGNED)

    @_in_its_graph
    def unbatch(self) -> "Dataset":
        refuse_sparse(self.element_spec, "unbatch")
        specs = STRUCTURE.map(Spec.sliced, self.element_spec)
        return derived("Unbatch", specs, streams.unbatched, self)

    def enumerate(self, start: Any = 0) -> "Dataset":
        with tracer.tracing(self._handle.home):
            return Dataset.zip((Dataset.range(start, 2**63 - 1), self))

    def cache(self, filename: Any = "") -> "Dataset":
        if isinstance(filename, Tensor) or filename:
            warn("Dataset.cache keeps its elements in memory here, and writes no file.")
        return self._with_stage("Cache", lambda x: Stage(streams.cached, (x, {}), Handover.ALWAYS))

    @_in_its_graph
    def concatenate(self, dataset: "Dataset") -> "Dataset":
        elements.require_alike(self.element_spec, dataset.element_spec, check_shapes=False)
        pairs = builtins.zip(flat(self.element_spec), flat(dataset.element_spec), strict=True)
        specs = [Spec(shapes.common(a.sizes, b.sizes), a.dtype) for a, b in pairs]
        args = (packed(self.element_spec, specs), streams.concatenated, self, dataset)
        return derived("Concatenate", *args, handover=Handover.IF_COSTLY)

    @_in_its_graph
    def prefetch(self, buffer_size: Any) -> "Dataset":
        size = setting(AUTOTUNE if buffer_size is None else buffer_size, "buffer_size", AUTOTUNE)
        return self._with_stream("Prefetch", streams.prefetched, size, handover=Handover.ALWAYS)

    def apply(self, transformation_func: Callable[["Dataset"], Any]) -> "Dataset":
        if not isinstance(dataset := transformation_func(self), Dataset):
            raise TypeError(f"`transformation_func` must return a Dataset, not {dataset!r:.80}.")
        return dataset

    @_in_its_graph
    def with_options(self, options: "Options") -> "Dataset":
        choice = options.experimental_distribute.auto_shard
        marks = Mark.NONE if choice is None else Mark.SHARED if choice else Mark.WHOLE
        traits = {"handover": Handover.ALWAYS, "own_marks": marks}
        return self._with_stream("Options", streams.unchanged, **traits)

    make_one_shot_iterator = iterators.make_one_shot_iterator
    make_initializable_iterator = iterators.make_initializable_iterator

    def __iter__(self) -> Any:
        raise RuntimeError("A Dataset is part of a graph. Read it with make_one_shot_iterator().")

    def __getattr__(self, name: str) -> Any:
        if name in ("window", "reduce", "options", "from_sparse_tensor_slices"):
            supervisor.unsupported(f"tf.data.Dataset.{name}")
        raise AttributeError(f"a Dataset has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"<Dataset shapes: {self.output_shapes}, types: {self.output_types}>"

    def _with_stream(self, op: str, function: Any, *args: Any, **traits: Any) -> "Dataset":
        """As `derived`, for a transformation that keeps the elements' types and shapes."""
        return derived(op, self.element_spec, function, self, *args, **traits)

    @_in_its_graph
    def _with_stage(self, op: str, make: Callable[..., Stage], *counts: Any) -> "Dataset":
        """For a stage whose traits depend on the values of `counts`."""
        settings = [setting(each, "A count") for each in counts]
        return Dataset(self.element_spec, stage_node(op, make, self, *settings))


@program("data.Options")
class Options:
    """All but `experimental_distribute.auto_shard` only tune TensorFlow's speed."""

    def __init__(self) -> None:
        self.experimental_deterministic = self.experimental_slack = None
        self.experimental_distribute = SimpleNamespace(auto_shard=None)
        self.experimental_optimization = SimpleNamespace(map_vectorization=SimpleNamespace())
        self.experimental_stats, self.experimental_threading = SimpleNamespace(), SimpleNamespace()


def _from_tensors(op: str, function: Any, given: Any, spec: Callable[[Tensor], Spec]) -> Dataset:
    given = STRUCTURE.map(convert, given)
    return derived(op, STRUCTURE.map(spec, given), function, tensors(flat(given)))


def _as_tensors(result: Any) -> Any:
    result = tuple(result) if isinstance(result, list) else result
    if any(isinstance(each, Dataset) for each in flat(result)):
        supervisor.unsupported("a dataset of datasets (flat_map or interleave can join them)")
    return STRUCTURE.map(convert, result)


def _sliced(source: Stage, start: int, stop: int | None, step: int) -> Stage:
    return Stage(streams.sliced, (source, start, stop, step))


def _static_count(batch_size: Any, drop_remainder: Any) -> int | None:
    count = types.get_static_value(batch_size) if types.get_static_value(drop_remainder) else None
    return None if count is None else int(count)


def _padding(spec: Spec, shape: Any, fill: Any) -> tuple[Spec, Any, Tensor]:
    """The padded tensor's spec, the argument for its sizes, and what it is padded with."""
    if any(isinstance(x, Tensor) for x in (shape if isinstance(shape, list | tuple) else [shape])):
        is_list = not isinstance(shape, Tensor)
        sizes = convert([-1 if x is None else x for x in shape] if is_list else shape)
        dims: Any = (None,) * (sizes.dims[0] or 0)
    else:
        is_plain = isinstance(shape, list | tuple)
        given = [None if x == -1 else x for x in shape] if is_plain else shape
        dims = shapes.known_rank(shapes.as_shape(given))
        sizes = convert([-1 if x is None else x for x in dims], dtypes.int64)
    if spec.sizes is not None and len(spec.sizes) != len(dims):
        raise ValueError(f"Elements of shape {spec.shape} cannot be padded to {list(dims)}.")
    return Spec(dims, spec.dtype), setting(sizes), convert(fill, spec.dtype)


def _generated(start: Callable[[], Iterable[Any]], specs: Any) -> Stream:
    try:
        for values in start():
            yield streams.attempt(_generated_element, specs, values)
    except Error:
        raise
    except Exception as error:
        raise as_op_error(error) from error


def _generated_element(specs: Any, values: Any) -> Element:
    try:
        pairs = list(zip(flat(specs), STRUCTURE.matching(specs, values), strict=True))
        element = elements.owned(from_array(value, spec.dtype, CPU) for spec, value in pairs)
        for (spec, _), x in zip(pairs, element, strict=True):
            shapes.merge(spec.sizes, tuple(x.shape))
    except (TypeError, ValueError, LookupError) as error:
        raise tf_errors.InvalidArgumentError.of(
            f"The generator yielded {values!r:.200}, which does not fit its output_types and "
            f"output_shapes: {error}"
        ) from None
    return element
