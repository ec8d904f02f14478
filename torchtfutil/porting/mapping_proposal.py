"""`propose_mapping`: which stored variable belongs in which variable of a module."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from torchtfutil.base.errors import Error, InternalError, warn
from torchtfutil.base.names import enclosing_scopes
from torchtfutil.checkpoints.proposal import Proposal
from torchtfutil.checkpoints.transforms import ChangedReader
from torchtfutil.checkpoints.value_sources import Opened, ValueSource, open_source
from torchtfutil.checkpoints.variable_match import filled_destinations
from torchtfutil.compat.formats.checkpoints.tensor_names import plain
from torchtfutil.network.network import Network
from torchtfutil.porting import originals
from torchtfutil.porting.candidates import Candidates, Picks
from torchtfutil.porting.mapping_trials import Outcome, Trials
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
    filled_destinations(module)  # refuses a module without memory
    opened = open_source(source, module, network)
    with opened.reader:
        try:
            original = originals.open_original(module, source, network, outputs)
            is_ordered = outputs is not None  # the module need not share a graph's own order
            runs = TwinRuns(port, original, inputs, module_inputs, kwargs, is_ordered=is_ordered)
            stored_names = _stored_names(original, source, opened)
            candidates = Candidates(module, opened, stored_names)
            outcome = _best_outcome(module, opened, candidates, runs, stored_names)
        except Error as error:
            was_asked = inputs or outputs is not None or module_inputs is not None or kwargs
            if was_asked or isinstance(error, InternalError | originals.RivalOutputs):
                raise
            proposal = _proposal(Candidates(module, opened, {}), {}, None)
            proposal.notes = [f"The original could not be run. {str(error).splitlines()[0]}"]
        else:
            needed = () if outcome.matches else candidates.running
            proposal = _proposal(candidates, outcome.proven, needed)
            proposal.notes = outcome.notes
    if proposal.doubts:
        warn(proposal._guesses())
    return proposal


def _best_outcome(
    module: nn.Module,
    opened: Opened,
    candidates: Candidates,
    runs: TwinRuns,
    stored_names: Mapping[str, str],
) -> Outcome:
    def search(runs: TwinRuns, opened: Opened) -> Outcome:
        values = TrialValues(module, opened, candidates.shapes)
        with values.kept():
            return Trials(runs, candidates, values.fill, stored_names).outcome()

    # Swapped inputs come last. With two branches of one kind, they would match swapped weights.
    swapped = [each for each in runs.feeds if each.is_swapped]
    outcome = search(runs.restarted([each for each in runs.feeds if not each.is_swapped]), opened)
    if swapped and not outcome.matches:
        other = search(runs.restarted(swapped), opened)
        outcome = other if other.matches else outcome
    # Untrained variables cannot be told apart, and a gate of zeros hides the branch before it.
    if outcome.matches and (untrained := _untrained(runs.original, stored_names, candidates)):
        twin, changed, random = runs.original.clone(), {}, np.random.RandomState(0)
        for name, key in untrained.items():
            value = opened.reader[key]
            changed[key] = (value + random.uniform(0.1, 0.5, value.shape)).astype(value.dtype)
            twin.set_var(name, changed[key])
        source = opened._replace(reader=ChangedReader(opened.reader, changed))
        other = search(runs.restarted(outcome.feeds, twin), source)
        outcome = other if other.matches else outcome
    return outcome


def _untrained(
    original: Network, stored_names: Mapping[str, str], candidates: Candidates
) -> dict[str, str]:
    """The keys of the trainable variables that have one value throughout, by their names."""
    found = {}
    for name, x in original.trainables.items():
        if candidates.shapes.get(stored_names[name]) == x.shape and x.numel():
            is_constant = x.min() == x.max() and (x.numel() > 1 or x.item() in (0, 1))
            if is_constant:
                found[name] = candidates.keys[stored_names[name]]
    return found


def _stored_names(original: Network, source: Any, opened: Opened) -> dict[str, str]:
    """For the original's variables. A graph's Saver may have stored them under other names."""
    keys = {name: name for name in original.vars}
    if not (opened.origin or all(name in opened.reader for name in keys)):
        keys |= originals.saved_keys(source)
    return {name: plain(keys[name]).removeprefix(f"{opened.scope}/") for name in original.vars}


def _proposal(candidates: Candidates, proven: Picks, needed: Collection[str] | None) -> Proposal:
    """`needed` are the stored variables that the module has to take, if a run has shown that."""
    sure = candidates.settled({x: choice.name for x, choice in proven.items()})
    picks = candidates.guess(proven)
    taken, stated, doubts = set(sure.values()), [], {}
    for variable, picked in picks.items():
        if variable not in sure:
            others = [x for x in candidates.names[variable] if x not in taken and x != picked.name]
            doubts[picked.name] = others or ["nothing, as it may belong elsewhere"]
        layouts = [x.axes for x in candidates.choices[variable] if x.name == picked.name]
        # If it may be right as it is stored, `restore` has its own ways to tell.
        fits_as_stored = tuple(range(len(picked.shape))) in layouts
        if not fits_as_stored or (variable in proven and len(layouts) > 1):
            stated.append(variable)
            if variable not in proven and len(layouts) > 1:
                doubts.setdefault(picked.name, ["another order of its axes"])
    proposal = as_proposal(picks, candidates.shapes, stated)
    proposal.doubts = doubts
    proposal.missing = [each.name for each in candidates.order if each not in picks]
    _add_leftovers(proposal, [name for name in candidates.keys if name not in proposal], needed)
    return proposal


def _add_leftovers(proposal: Proposal, left: list[str], needed: Collection[str] | None) -> None:
    """Each is `unused`, or belongs to another network, whose outermost scope leads to `None`."""
    scopes = {scope for name in proposal for scope in enclosing_scopes(name)}
    if needed is None:  # only a scope of which nothing is used counts as another network
        needed = [name for name in left if "/" not in name or name.partition("/")[0] in scopes]
    proposal.unused = [name for name in left if name in needed]
    scopes.update(scope for name in proposal.unused for scope in enclosing_scopes(name))
    for name in left:
        if name not in needed:
            proposal[next((x for x in enclosing_scopes(name) if x not in scopes), name)] = None
