"""Running a port and its original on the same inputs, and leaving both as they were."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from torchtfutil.base import modes, torch_internals
from torchtfutil.base.arrays import STRING, as_tensor, dtype_name, fits
from torchtfutil.base.draws import seeded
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
from torchtfutil.porting.feeds import Feed, given_feed, possible_feeds
from torchtfutil.porting.pairings import Pairing, Reference
from torchtfutil.porting.recordings import Change, Key, Recording

_BATCH, _FREE_SIZE = 2, 64


class TwinRuns:
    """`inputs` are the original's, and are made up if there are none. `kwargs` go to it too.

    `tolerance` and `is_ordered` are for the `Reference`.
    """

    def __init__(
        self,
        module: nn.Module,
        original: Network,
        inputs: Sequence[Any],
        module_inputs: Any,
        kwargs: Mapping[str, Any],
        tolerance: float | None = None,
        is_ordered: bool = True,
    ) -> None:
        self.module, self.original = module, original
        floats = (x for x in module_variables(module).values() if x.is_floating_point())
        self._like = next(floats, torch.zeros(0))  # has the device and type for the port's inputs
        if self._like.itemsize < 4 and tolerance is None:
            raise Error(
                f"In {dtype_name(self._like.dtype)}, rounding hides a port's faults. Call float() "
                "on the module first."
            )
        given, self._kwargs = input_checks.by_name(original.name, original._body, inputs, kwargs)
        self.is_made_up = not any(map(np.shape, given.values()))
        if self.is_made_up and module_inputs is not None:
            raise Error(
                f"With module_inputs, pass the same data for {original.name} too, after it."
            )
        self._reference_options = tolerance, is_ordered
        self.inputs = _original_inputs(original, given, self.is_made_up, self._kwargs)
        self.reference = self._record_reference()
        if self.is_made_up and self.reference.run.failure:
            self._try_other_sizes(given)
        #: The remedies that have worked, with which the port runs from then on.
        self.changes: list[tuple[Key, Change]] = []
        #: The ways to call the port that are still possible. `pairing` narrows them.
        self.feeds = [given_feed(module, module_inputs)]
        if module_inputs is None:
            self.feeds = list(possible_feeds(module, original.input_names, self.inputs))

    def restarted(self, feeds: list[Feed], original: Network | None = None) -> Self:
        """A copy without the remedies so far. Another `original` must take the same inputs."""
        runs = copy.copy(self)
        runs.feeds, runs.changes = feeds, []
        if original is not None:
            runs.original = original
            runs.reference = runs._record_reference()
        return runs

    def _try_other_sizes(self, given: Mapping[int, Any]) -> None:
        """Super-resolution may take a second image, which is larger than the first."""
        first = self.inputs
        for scale in 2, 3, 4:
            self.inputs = _original_inputs(self.original, given, True, self._kwargs, scale)
            if not self.run_original().failure:
                self.reference = self._record_reference()
                return
        self.inputs = first

    def _record_reference(self) -> Reference:
        shaken = functools.partial(self.run_original, jitter=torch.Generator().manual_seed(0))
        return Reference(self.run_original(), shaken, *self._reference_options)

    def run_original(self, seed: int = 0, **options: Any) -> Recording:
        net, run = self.original, Recording(self.original.vars, **options)
        call = functools.partial(net.get_output_for, return_as_list=True, **self._kwargs)
        inputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in self.inputs]
        with (
            self._untouched(net if net.training else net.module, seed),
            modes.holding(observer, run.name_steps),
            run.naming_modules(net.module),
        ):
            return run.run(call, list(zip(net.input_names, inputs, strict=True)))

    def run_port(self, feed: Feed | None = None, seed: int = 0, **options: Any) -> Recording:
        """By default on the likeliest feed, with the remedies so far."""
        feed = feed or self.feeds[0]
        inputs = [("", map_leaves(self._for_port, x)) for x in feed.values]
        run = Recording(module_variables(self.module), **{"changes": self.changes, **options})
        with self._untouched(self.module, seed), run.naming_modules(self.module):
            return run.run(functools.partial(feed.call, self.module), inputs)

    def pairing(self) -> Pairing:
        """Runs the port on each possible feed, and keeps those with which it does best."""
        tried = []
        for feed in self.feeds:
            tried.append((feed, pairing := Pairing(self.run_port(feed), self.reference)))
            if pairing.matches:
                break
        best = max((pairing for _, pairing in tried), key=_merit)
        self.feeds = [feed for feed, pairing in tried if _merit(pairing) == _merit(best)]
        return best

    def _for_port(self, x: Any) -> Any:
        """A copy, since the port may work in place."""
        x = as_tensor(x, "An input of the module") if isinstance(x, np.ndarray) else x
        if not isinstance(x, torch.Tensor):
            return x
        dtype = self._like.dtype if x.is_floating_point() else None
        return x.to(self._like.device, dtype, copy=True)

    @contextmanager
    def _untouched(self, module: nn.Module, seed: int) -> Iterator[None]:
        devices = {each.device for each in module.parameters()}
        with (
            seeded(seed, *devices),
            in_mode(module, bool(self._kwargs.get("is_training"))),
            probes.buffers_preserved(module),
            torch.no_grad(),
            true_float32(),
        ):
            yield


def _merit(pairing: Pairing) -> tuple[int, ...]:
    weighted = [step for step in pairing.run.steps if step.variables]
    agreeing = pairing.sound.intersection(weighted)
    return pairing.matches, len(agreeing), pairing.run.failure is None, len(weighted)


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


def _original_inputs(
    net: Network,
    given: Mapping[int, Any],
    is_made_up: bool,
    kwargs: Mapping[str, Any],
    scale: int = 1,
) -> Sequence[Any]:
    """Scalars that are left out are always made up, and the others with `is_made_up`.

    The free sizes of the first input are `scale` times smaller than those of the others.
    """
    inputs, random = dict(given), np.random.RandomState(0)
    for index, each in enumerate(net._body.signature(kwargs).inputs):
        if index in given:
            inputs[index] = _in_its_layout(each, given[index])
        elif is_made_up or not each.shape:
            if each.dtype == STRING:
                raise Error(f"No value can be made up for {each.name} of {net.name}. Pass one.")
            size = _FREE_SIZE // scale * (scale if index else 1)
            inputs[index] = _made_up(each, size, random).astype(dtype_name(each.dtype))
    listed = input_checks.in_order(net.name, net._body, inputs, kwargs)
    templates = net._body.signature_for(listed, kwargs).inputs
    return input_checks.prepare(net.name, templates, listed, net.device)


def _made_up(template: Template, size: int, random: np.random.RandomState) -> np.ndarray:
    """Integers are 0 or 1, which any table has. A list of them may hold lengths, so it is all 1."""
    value = np.asarray(sample_input(template, _BATCH, size, random))
    if value.ndim == 0 or value.any():
        return value
    return random.randint(2, size=value.shape) if value.ndim > 1 else value + 1


def _in_its_layout(template: Template, x: Any) -> Any:
    """The input may have been made for the port, with the channels first."""
    if np.ndim(x) < 3 or fits(template.shape, np.shape(x)):
        return x
    moved = as_tensor(x, f"Input {template.name}").movedim(1, -1)
    return moved if fits(template.shape, moved.shape) else x
