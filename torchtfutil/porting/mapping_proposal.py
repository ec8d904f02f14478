"""`propose_mapping`: which stored variable belongs in which variable of a module."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from torchtfutil.base.arrays import view_as_numpy
from torchtfutil.base.errors import Error, InternalError, warn
from torchtfutil.base.names import enclosing_scopes
from torchtfutil.checkpoints import name_pairs
from torchtfutil.checkpoints.proposal import Proposal
from torchtfutil.checkpoints.value_sources import Opened, ValueSource, open_source
from torchtfutil.checkpoints.variable_match import filled_destinations
from torchtfutil.checkpoints.variable_table import tensorflow_variables
from torchtfutil.network.network import Network
from torchtfutil.porting import originals
from torchtfutil.porting.candidates import Candidates, Picks, natural_order
from torchtfutil.porting.mapping_trials import Trials
from torchtfutil.porting.trial_values import TrialValues, as_proposal
from torchtfutil.porting.twin_runs import TwinRuns, require_plain


def propose_mapping(
    module: nn.Module,
    source: ValueSource,
    *inputs: Any,
    module_inputs: Any = None,
    network: str | int | None = None,
    outputs: str | Sequence[str] | None = None,
    **kwargs: Any,
) -> Proposal:
    """Work out `restore`'s mapping from shapes, names and order. The module keeps its values.

    If `source` is or has a graph or a pickle, both are run to settle what those leave open. What is
    still a guess gets a warning, and `restore` refuses it until you call the result's `accept`.
    `source` and `network` are as in `restore`, and the other arguments as in `compare_port`.
    """
    port = require_plain(module, "propose_mapping")
    opened = open_source(source, module, network)
    with opened.reader:
        work = _Work(module, opened)
        proven: Picks = {}
        try:
            original, is_chosen = work.original(source, network, outputs)
            runs = TwinRuns(port, original, inputs, module_inputs, kwargs)
            proven = work.settle(runs, not is_chosen, made_up=not inputs)
        except Error as error:
            was_asked = inputs or outputs is not None or module_inputs is not None or kwargs
            if was_asked or isinstance(error, InternalError | originals.RivalOutputs):
                raise
            work.notes = [f"The original could not be run. {str(error).splitlines()[0]}"]
        proposal = work.proposal(proven)
    if proposal.doubts:
        warn(proposal._guesses())
    return proposal


class _Work:
    def __init__(self, module: nn.Module, opened: Opened) -> None:
        self._module, self._opened, reader = module, opened, opened.reader
        sources, spare = name_pairs.list_sources(reader, lambda name: name, None, opened.scope)
        sources = [each for each in sources if each.key not in spare]
        if not opened.origin:  # a network lists its variables in the order of their making
            sources.sort(key=lambda each: natural_order(each.renamed))
        self._keys = {each.renamed: each.key for each in sources}
        self._shapes = {name: reader.tensors[key].shape for name, key in self._keys.items()}
        filled_destinations(module)
        variables = [x for x in tensorflow_variables(module, self._shapes) if not x.is_optional]
        named = {k: x.renamed for k, x in name_pairs.pair(variables, sources, {}).items()}
        self._candidates = Candidates(variables, self._shapes, named)
        self._needed: set[str] | None = None  # the stored variables that the port has to take
        self.notes: list[str] = []

    def original(self, source: Any, network: Any, outputs: Any) -> tuple[Network, bool]:
        """The network to run, and whether its outputs were chosen here."""
        from torchtfutil.compat.graphs.endpoints import UnclearOutputs  # slow to import

        if isinstance(source, Mapping | nn.Module) and not isinstance(source, Network):
            raise Error("The source holds values, but no graph.")
        try:
            return originals.open_original(source, network, outputs), False
        except UnclearOutputs as error:
            prefix = f"{self._opened.scope}/" if self._opened.scope else ""
            places: dict[str, list[Any]] = {}
            for variable, names in self._candidates.names.items():
                for name in names:
                    places.setdefault(prefix + name, []).append(variable)
            if not (outputs := originals.fitting_outputs(error.variables, places)):
                raise
        return originals.open_original(source, network, outputs), True

    def settle(self, runs: TwinRuns, are_outputs_given: bool, made_up: bool) -> Picks:
        stored_names = self._stored_names(runs.original)
        values = TrialValues(self._module, self._opened, self._shapes)
        trials = Trials(runs, self._candidates, values.fill, stored_names)
        with values.kept():
            trial = trials.best()
        pairing, theirs = trial.pairing, runs.reference.run
        is_whole = len(pairing.run.outputs) == len(theirs.outputs)
        in_order = are_outputs_given and is_whole and not pairing.run.has_named_outputs
        proven = trials.proven(trial, in_order)
        self._needed = set() if pairing.matches else set(self._candidates.running)
        self.notes = [f"Running both confirms {len(proven)} of {len(trial.picks)} variables."]
        if not trial.agreeing or len(trial.agreeing) < len(trial.picks.keys() & trial.steps):
            side, failure = ("original", theirs.failure) if theirs.failure else ("module", None)
            if failure := failure or pairing.run.failure:
                advice = " Pass real inputs after the source." * made_up
                self.notes.append(f"The {side} fails: {str(failure).splitlines()[0]}{advice}")
            else:
                self.notes.append("The module departs before the rest: compare_port says where.")
        elif runs.changes:
            self.notes.append("The module has faults of its own: compare_port names them.")
        return proven

    def _stored_names(self, original: Network) -> dict[str, str]:
        """A graph's Saver may have stored a variable under another name, so the values decide."""
        prefix, reader, names = f"{self._opened.scope}/", self._opened.reader, {}
        for name, variable in original.vars.items():
            if (local := name.removeprefix(prefix)) in self._keys:
                names[name] = local
                continue
            value = view_as_numpy(variable)
            alike = (k for k, shape in self._shapes.items() if shape == value.shape)
            left = (k for k in alike if k not in names.values() and k not in original.vars)
            if found := next((k for k in left if np.array_equal(reader[self._keys[k]], value)), ""):
                names[name] = found
        return names

    def proposal(self, proven: Picks) -> Proposal:
        candidates = self._candidates
        sure = candidates.settled({x: choice.name for x, choice in proven.items()})
        picks = candidates.guess(proven)
        taken, stated, doubts = set(sure.values()), [], {}
        for variable, picked in picks.items():
            layouts = [c.axes for c in candidates.choices[variable] if c.name == picked.name]
            as_stored = tuple(range(len(picked.shape)))
            others = [x for x in candidates.names[variable] if x not in {*taken, picked.name}]
            if variable not in sure:
                doubts[picked.name] = others or ["nothing, as it may belong elsewhere"]
            # If it may be right as it is stored, `restore` has its own ways to tell.
            if (variable in proven and len(layouts) > 1) or as_stored not in layouts:
                stated.append(variable)
                if variable not in proven and len(layouts) > 1:
                    doubts.setdefault(picked.name, ["another order of its axes"])
        proposal = as_proposal(picks, self._shapes, stated)
        proposal.doubts = doubts
        proposal.missing = [each.name for each in candidates.order if each not in picks]
        used = {scope for name in proposal for scope in ("", *enclosing_scopes(name))}
        for name in [each for each in self._keys if each not in proposal]:
            # Without a graph, only a scope of which nothing is used counts as another network.
            is_ours = name.partition("/")[0] in used or "/" not in name
            if is_ours if self._needed is None else name in self._needed:
                proposal.unused.append(name)
        used.update(scope for name in proposal.unused for scope in enclosing_scopes(name))
        for name in [k for k in self._keys if k not in proposal and k not in proposal.unused]:
            proposal[next((x for x in enclosing_scopes(name) if x not in used), name)] = None
        proposal.notes = self.notes
        return proposal
