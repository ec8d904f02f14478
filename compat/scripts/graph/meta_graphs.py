"""`tf.train.import_meta_graph`, and loading a SavedModel into a session."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.variable_pb2 import VariableDef

from torchtfutil.base.errors import listing
from torchtfutil.compat.graphs import graph_file, graph_variables
from torchtfutil.compat.graphs.graph_file import GraphFile
from torchtfutil.compat.graphs.nodes import Damaged, Ref
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.scripts.graph.graph_exports import VARIABLE_COLLECTIONS
from torchtfutil.compat.scripts.graph.graph_imports import Import, elements_of
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.program_names import PROGRAM_MEMBERS, offer, program

# These hold messages about objects of TensorFlow's that an imported graph does not have here.
_LEFT_OUT = ("cond_context", "while_context", "savers", "queue_runners", "saved_model_assets")
_MAIN_OPS = ("saved_model_main_op", "legacy_init_op")


@program("train.import_meta_graph")
def import_meta_graph(
    meta_graph_or_file: Any,
    clear_devices: bool = False,
    import_scope: str | None = None,
    input_map: Mapping[str, Any] | None = None,
    return_elements: Any = None,
) -> Any:
    """The file's devices are always cleared: its nodes go where `tf.device` says now."""
    if isinstance(meta_graph_or_file, str | bytes | os.PathLike):
        if not (path := Path(os.fsdecode(meta_graph_or_file))).is_file():
            raise OSError(f"File {path} does not exist.")
        if (file := graph_file.parse(path)).kind != "MetaGraphDef":
            raise OSError(f"{path} is a {file.kind}, and import_meta_graph takes a .meta file.")
    else:
        file = GraphFile(Path("The graph"), "MetaGraphDef", meta_graph_or_file)
    found = _imported(file, import_scope, input_map)
    elements_of(found, return_elements or ())  # TensorFlow too only checks them
    return _saver(file, found)


def _imported(file: GraphFile, scope: str | None, input_map: Any) -> Import:
    graph, lists = default_graph(), file.meta.collection_def
    trained = {name for name, _ in graph_variables.collected_variables(file, "trainable_variables")}
    starts = {
        initializer
        for key in ("variables", "local_variables")
        for _, initializer in graph_variables.collected_variables(file, key)
    }
    with graph.name_scope(scope or f"{graph.get_name_scope()}/") as prefix:
        found = Import(file.meta.graph_def, prefix.strip("/"), input_map, trained, starts, lists)
    for key in sorted(set(lists).difference(_LEFT_OUT)):
        kind = lists[key].WhichOneof("kind")
        for item in () if kind in (None, "any_list") else getattr(lists[key], kind).value:
            if kind == "bytes_list" and key in VARIABLE_COLLECTIONS:
                graph.add_to_collection(key, _variable(found, item))
            elif kind == "bytes_list" and prefix.strip("/"):  # TensorFlow takes it for a name
                graph.add_to_collection(key, prefix + item.decode(errors="backslashreplace"))
            elif kind != "node_list":
                graph.add_to_collection(key, item)
            elif Ref.parse(item).node in found.messages:
                graph.add_to_collection(key, found.element(item))
            else:
                raise Damaged(f"its collection {key} lists {item!r:.80}, which is not there")
    return found


def _variable(found: Import, data: bytes) -> Any:
    try:
        described = VariableDef.FromString(data)
    except DecodeError:
        raise Damaged("a collection of its variables cannot be parsed") from None
    if (variable := found.variables.get(Ref.parse(described.variable_name).node)) is None:
        supervisor.unsupported(f"an imported variable like {described.variable_name!r:.80}")
    if described.initializer_name in found.messages:
        variable.start_op = found.operation(described.initializer_name)
    if Ref.parse(described.initial_value_name).node in found.messages:
        variable.start = found.element(described.initial_value_name)
    return variable


def _saver(file: GraphFile, found: Import) -> Any:
    """It uses the names in the checkpoint, whatever scope the variables have now."""
    settings, make = file.meta.saver_def, PROGRAM_MEMBERS["tensorflow.train.Saver"]
    if not file.meta.HasField("saver_def"):
        listed = (name for name, _ in graph_variables.collected_variables(file, "variables"))
        variables = {name: found.variables[name] for name in listed if name in found.variables}
        return make(variables) if variables else None
    places = graph_variables.restored_from(file, found.graph)
    if any(part for _, part in places.values()):
        supervisor.unsupported("partitioned variables")
    return make(
        {
            key: found.variables[name]
            for name, (key, _) in places.items()
            if name in found.variables
        },
        max_to_keep=settings.max_to_keep,
        keep_checkpoint_every_n_hours=settings.keep_checkpoint_every_n_hours or 10000.0,
        allow_empty=True,
    )


@program("saved_model.load", "saved_model.loader.load", "python.saved_model.loader.load")
def load(
    sess: Any, tags: Iterable[str], export_dir: Any, import_scope: str | None = None, **options: Any
) -> Any:
    folder = Path(os.fsdecode(export_dir))
    if (path := _model_file(folder)) is None:
        raise OSError(f"SavedModel file does not exist at {folder}/saved_model.pb or .pbtxt.")
    file = graph_file.parse(path, wanted := set(tags))
    if (given := set(file.meta.meta_info_def.tags)) != wanted:
        raise RuntimeError(
            f"{folder} has no graph with the tags {listing(sorted(wanted))}. One that it has is "
            f"tagged {listing(sorted(given))}."
        )
    options.pop("clear_devices", None)
    with sess.graph.as_default():
        found = _imported(file, import_scope, **{"input_map": None, **options})
        saver = _saver(file, found)
    if saver is not None and found.variables:
        saver.restore(sess, str(folder / "variables" / "variables"))
    sess.run(
        [found.operation(x) for key in _MAIN_OPS for x in graph_variables.collected(file, key)]
    )
    return file.meta


def _model_file(folder: Path) -> Path | None:
    paths = (folder / f"saved_model.{suffix}" for suffix in ("pb", "pbtxt"))
    return next(filter(Path.is_file, paths), None)


@program("saved_model.contains_saved_model", "saved_model.maybe_saved_model_directory")
@program("saved_model.loader.maybe_saved_model_directory")
def contains_saved_model(export_dir: Any) -> bool:
    return _model_file(Path(os.fsdecode(export_dir))) is not None


for _module, _constants in {
    "tag_constants": {"SERVING": "serve", "TRAINING": "train", "GPU": "gpu", "TPU": "tpu"},
    "signature_constants": {
        "DEFAULT_SERVING_SIGNATURE_DEF_KEY": "serving_default",
        "PREDICT_INPUTS": "inputs",
        "PREDICT_OUTPUTS": "outputs",
        "PREDICT_METHOD_NAME": "tensorflow/serving/predict",
    },
}.items():
    _homes = ("saved_model", f"saved_model.{_module}", f"python.saved_model.{_module}")
    for _name, _value in _constants.items():
        offer(" ".join(f"tensorflow.{each}" for each in _homes), _name)(_value)
