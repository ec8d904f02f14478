"""Running a port and its original on the same inputs, and leaving both as they were."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from torchtfutil.base import modes, torch_internals
from torchtfutil.base.arrays import STRING, as_tensor, dtype_name, fits
from torchtfutil.base.errors import Error
from torchtfutil.base.precision import true_float32
from torchtfutil.base.structures import map_leaves
from torchtfutil.compat.runtime.traced_module import observer
from torchtfutil.network import input_checks, probes
from torchtfutil.network.body import Template
from torchtfutil.network.module_body import module_variables
from torchtfutil.network.module_modes import in_mode
from torchtfutil.network.network import Network
from torchtfutil.network.sample_inputs import sample_input
from torchtfutil.porting.pairings import Pairing, Reference
from torchtfutil.porting.recordings import Change, Key, Recording

_BATCH, _FREE_SIZE = 2, 64
_MOST_FEEDS = 24

Feed = Sequence[Any]


class TwinRuns:
    """`inputs` are the original's, and are made up if there are none. `kwargs` go to it too."""

    def __init__(
        self,
        module: nn.Module,
        original: Network,
        inputs: Sequence[Any],
        module_inputs: Any,
        kwargs: Mapping[str, Any],
        tolerance: float | None = None,
    ) -> None:
        self.module, self.original = module, original
        given, self._kwargs = input_checks.by_name(original.name, original._body, inputs, kwargs)
        #: The remedies that have worked, with which the port runs from then on.
        self.changes: list[tuple[Key, Change]] = []
        self._inputs = _original_inputs(original, given, self._kwargs)
        shaken = self.run_original(jitter=torch.Generator().manual_seed(0))
        self.reference = Reference(self.run_original(), shaken, tolerance)
        if module_inputs is None:
            self._feeds = list(itertools.islice(_feeds(module, self._inputs), _MOST_FEEDS))
        else:
            is_several = isinstance(module_inputs, tuple | list)
            self._feeds = [module_inputs if is_several else [module_inputs]]

    def run_original(self, seed: int = 0, **options: Any) -> Recording:
        net, run = self.original, Recording(self.original.vars, **options)
        call = functools.partial(net.get_output_for, return_as_list=True, **self._kwargs)
        with (
            self._untouched(net if net.training else net.module, seed),
            modes.holding(observer, run.name_steps),
            run.naming_modules(net.module),
        ):
            return run.run(call, list(zip(net.input_names, _copies(self._inputs), strict=True)))

    def run_port(self, seed: int = 0, **options: Any) -> Recording:
        """On the first of the possible feeds, which `pairing` narrows to the best."""
        return self._run_port(self._feeds[0], seed, options)

    def pairing(self) -> Pairing:
        """Nothing declares which inputs the port takes, or their layout, so each way is tried."""
        runs = [(Pairing(self._run_port(x, 0, {}), self.reference), x) for x in self._feeds]

        def merit(pairing: Pairing) -> tuple[Any, ...]:
            weighted = [step for step in pairing.run.steps if step.variables]
            found = len(pairing.sound.intersection(weighted))
            return pairing.matches, found, pairing.run.failure is None, len(weighted)

        best = max(merit(pairing) for pairing, _ in runs)
        runs = [(pairing, feed) for pairing, feed in runs if merit(pairing) == best]
        self._feeds = [feed for _, feed in runs]
        return runs[0][0]

    @property
    def feed_shapes(self) -> list[list[int]]:
        return [list(x.shape) for x in self._feeds[0] if isinstance(x, torch.Tensor)]

    def _run_port(self, feed: Feed, seed: int, options: dict[str, Any]) -> Recording:
        variables = module_variables(self.module)
        like = next((x for x in variables.values() if x.is_floating_point()), torch.zeros(0))

        def placed(x: Any) -> Any:
            x = as_tensor(x, "An input of the module") if isinstance(x, np.ndarray) else x
            if not isinstance(x, torch.Tensor):
                return x
            return x.to(like.device, like.dtype if x.is_floating_point() else None, copy=True)

        run = Recording(variables, **{"changes": self.changes, **options})
        with self._untouched(self.module, seed), run.naming_modules(self.module):
            return run.run(self.module, [("", map_leaves(placed, x)) for x in feed])

    @contextmanager
    def _untouched(self, module: nn.Module, seed: int) -> Iterator[None]:
        devices = {each.device for each in module.parameters() if each.is_cuda}
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices))
            stack.enter_context(in_mode(module, bool(self._kwargs.get("is_training"))))
            stack.enter_context(probes.buffers_preserved(module))
            torch.default_generator.manual_seed(seed)
            for device in devices:
                torch.cuda.default_generators[device.index].manual_seed(seed)
            with torch.no_grad(), true_float32():
                yield


def require_plain(module: Any, function: str) -> nn.Module:
    """The module of a port, whose calls must be visible one by one."""
    module = module.module if isinstance(module, Network) else module
    if not isinstance(module, nn.Module):
        raise Error(f"{function} takes your nn.Module first, not a {type(module).__name__}.")
    is_scripted = any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())
    if is_scripted or torch_internals.has_compiled_part(module):
        raise Error(
            f"{function} cannot look into a compiled module. Pass it before you compile it."
        )
    return module


def _copies(inputs: Feed) -> list[Any]:
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]


def _original_inputs(net: Network, given: Mapping[int, Any], kwargs: Mapping[str, Any]) -> Feed:
    """Single values that are left out are made up, and so are the others if all of them are."""
    templates, random = net._body.signature(kwargs).inputs, np.random.RandomState(0)
    inputs, has_data = dict(given), any(map(np.shape, given.values()))
    for index, each in enumerate(templates):
        if index in given:
            inputs[index] = _in_its_layout(each, given[index])
        elif not (has_data and each.shape):
            if each.dtype == STRING:
                raise Error(f"No value can be made up for {each.name} of {net.name}. Pass one.")
            value = sample_input(each, _BATCH, _FREE_SIZE, random)
            inputs[index] = np.asarray(value).astype(dtype_name(each.dtype))
    listed = input_checks.in_order(net.name, net._body, inputs, kwargs)
    templates = net._body.signature_for(listed, kwargs).inputs
    return input_checks.prepare(net.name, templates, listed, net.device)


def _in_its_layout(template: Template, x: Any) -> Any:
    """The input may have been made for the port."""
    if (
        isinstance(x, torch.Tensor | np.ndarray)
        and x.ndim > 2
        and not fits(template.shape, x.shape)
    ):
        moved = as_tensor(x, f"Input {template.name}").movedim(1, -1)
        return moved if fits(template.shape, moved.shape) else x
    return x


def _feeds(module: nn.Module, inputs: Feed) -> Iterator[Feed]:
    """The inputs in their order, but perhaps without some, and perhaps with the channels first."""
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = inspect.signature(module.forward).parameters.values()
    takes_any = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    most = len(inputs) if takes_any else sum(each.kind in kinds for each in parameters)
    for count in range(min(most, len(inputs)), 0, -1):
        for chosen in itertools.combinations(inputs, count):
            rank = max(x.ndim for x in chosen)
            for place in [1] * (rank > 2) + [2] * (rank == 5):  # a video may keep its time first
                yield [x.movedim(-1, place).contiguous() if x.ndim > 2 else x for x in chosen]
            yield chosen
    if not (most and inputs):
        yield []
