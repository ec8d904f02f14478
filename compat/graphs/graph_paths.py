"""Finding the graph that a path stands for. A checkpoint's path gives a step, then its graph."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchtfutil.base.errors import Error, OptionNeeded, listing, warn
from torchtfutil.compat.formats.archive_choice import how_to_choose
from torchtfutil.compat.formats.checkpoints import paths, tensor_names
from torchtfutil.compat.formats.checkpoints.paths import Location, graphs_in, meta_of, model, step
from torchtfutil.compat.formats.checkpoints.reader_choice import open_reader
from torchtfutil.compat.formats.file_kinds import MODEL_NOTES, is_table
from torchtfutil.compat.graphs.graph_file import GraphFile, NotAGraph, parse


def find(path: Any, checkpoint: Any = None) -> GraphFile:
    """From the file itself, a SavedModel's folder, or any path of a checkpoint."""
    other = None if checkpoint is None else paths.locate(checkpoint)
    file = _find(paths.path_text(path), other)
    if other and not file.has_variables:
        raise Error(
            f"{file.path} is a frozen graph, whose weights are constants, so it cannot take those "
            f"of {other.path}. Pass the graph that has the variables, or leave out the checkpoint."
        )
    return file


def _find(text: str, other: Location | None) -> GraphFile:
    """`other` is the checkpoint that the user gave as well, if any."""
    path, folder = Path(text), Path(text).parent
    is_prefix = bool(os.path.basename(text)) and os.path.isfile(f"{text}.index")
    if path.name in MODEL_NOTES and path.is_file():
        return parse(_saved_model_in(folder) or path)
    if path.is_dir() and not is_prefix:
        if saved_model := _saved_model_in(path):
            return parse(saved_model)
        folder, graphs = path, graphs_in(path)
        has_steps = paths.checkpoints_in(text) or paths.current_in(text)
        if len(graphs) == 1 and (other or not has_steps):
            return parse(graphs[0])
        if graphs and not has_steps:
            advice = how_to_choose(graphs[0])
            raise OptionNeeded(f"{path} holds several graphs: {_listed(graphs)}. {advice}")
        if other and path.samefile(Path(other.prefix).parent):
            with suppress(Error):  # the folder may hold several models
                return _graph_of(other, path)
    elif meta := meta_of(text):
        if other:
            return parse(meta)
    elif _ending(path) in paths.GRAPH_ENDINGS and not is_prefix:
        return parse(path)
    found = paths.locate(text)
    is_checkpoint = found.kind != "file" or is_table(Path(found.prefix))
    if not is_checkpoint and Path(found.prefix) == path and not meta_of(text):
        return parse(path)  # a graph with another ending
    return replace(_graph_of(found, folder), step=found)


def _saved_model_in(folder: Path) -> Path | None:
    return next(filter(paths.is_saved_model_file, graphs_in(folder)), None)


def _stem(graph: Path) -> str:
    return paths.split_name(graph)[0]


def _ending(graph: Path) -> str:
    return paths.split_name(graph)[1]


def _listed(graphs: list[Path]) -> str:
    return listing(each.name for each in graphs)


def _graph_of(location: Location, folder: Path) -> GraphFile:
    """A checkpoint's own graph, or else one in its folder.

    Graphs that are named like the checkpoint come first, and .meta files before .pb.
    """
    if meta := meta_of(location.prefix):
        return parse(meta)
    home = Path(location.prefix).parent
    graphs = graphs_in(home) or graphs_in(folder)  # a state file can lead out of its folder
    if not graphs:
        raise Error(
            f"{location.prefix}.meta is missing, so there are variables but no graph. "
            "torchtfutil.restore fills a network of your own from a checkpoint."
        )
    with open_reader(location.path) as reader:
        stored = set(reader) - tensor_names.training_only(reader)
    beside = [each.name for each in paths.checkpoints_in(str(home))]
    ranks: dict[tuple[bool, bool], dict[str, Path]] = {}
    for graph in sorted(graphs, key=lambda graph: _distance(_stem(graph), location.name)):
        if not _is_anothers(_stem(graph), location.name, beside):
            rank = model(_stem(graph)) != model(location.name), _ending(graph) != ".meta"
            ranks.setdefault(rank, {}).setdefault(model(_stem(graph)), graph)
    for (is_unrelated, _), nearest in sorted(ranks.items()):
        files = _with_variables(list(nearest.values()))
        # A lone exported graph may be a part of the model. Any other must have all its weights.
        stems = [_stem(file.path) for file in files]
        if len(files) > 1 or any(step(stem) is not None or stem in beside for stem in stems):
            files = [file for file in files if stored <= _names_in(file)]
        if any(file.meta.graph_def != files[0].meta.graph_def for file in files[1:]):
            break
        if files:
            if is_unrelated and _ending(files[0].path) == ".meta":
                warn(f"{location.path} has no graph of the same name. Using {files[0].path}.")
            return files[0]
    raise Error(
        f"{location.prefix}.meta is missing, and nothing shows that another graph is this step's. "
        f"Its folder has {_listed(graphs)}. {how_to_choose(graphs[0])} Unless it is frozen, give "
        f"{location.path} as checkpoint= (--checkpoint)."
    )


def _distance(graph: str, checkpoint: str) -> tuple[bool, float]:
    """Orders graphs from the nearest earlier step on. A later step's may have changed since."""
    ours, theirs = step(checkpoint), step(graph) or 0
    return (False, -theirs) if ours is None else (theirs > ours, abs(theirs - ours))


def _is_anothers(graph: str, checkpoint: str, beside: list[str]) -> bool:
    """Whether the graph belongs to checkpoints of another model than this checkpoint's.

    A run may also save under names of its own making, such as `best` or `epoch_2`.
    """
    owners = [name for name in beside if model(name) == model(graph) != model(checkpoint)]
    is_run = any(step(name) is not None for name in owners)
    is_alike = re.split(r"\d+", graph) == re.split(r"\d+", checkpoint)
    return bool(owners) and not (step(checkpoint) is None and (is_run or is_alike))


def _with_variables(graphs: list[Path]) -> list[GraphFile]:
    """Leaves out frozen graphs, which have the weights of an unknown step."""
    files = []
    for graph in graphs:
        try:
            files.append(parse(graph))
        except NotAGraph:  # such as projector_config.pbtxt
            if _ending(graph) == ".meta":
                raise
    return [file for file in files if file.has_variables]


def _names_in(file: GraphFile) -> set[str]:
    """The names that its variables could be stored under. A Saver keeps its own in constants."""
    names = set()
    for node in file.meta.graph_def.node:
        names.add(node.name)
        for key, value in node.attr.items():
            texts = [value.s] if key == "shared_name" else value.tensor.string_val
            names.update(text.decode(errors="backslashreplace") for text in texts)
    return names
