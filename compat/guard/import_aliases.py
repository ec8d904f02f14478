"""The other names under which source imports TensorFlow and dnnlib."""

import re
from collections.abc import Container

LEGACY_PACKAGES = ("tensorflow", "dnnlib", "tfutil")

# TensorFlow's private modules, and the public package that holds the same functions.
_PRIVATE = {
    **dict.fromkeys(("ops.nn", "ops.nn_ops", "ops.nn_impl", "ops.rnn"), "tensorflow.nn"),
    **dict.fromkeys(("ops.rnn_cell", "ops.rnn_cell_impl"), "tensorflow.nn.rnn_cell"),
    **dict.fromkeys(("ops.losses.losses", "ops.losses.losses_impl"), "tensorflow.losses"),
    **dict.fromkeys(("ops.metrics", "ops.metrics_impl"), "tensorflow.metrics"),
    **dict.fromkeys(("framework.errors", "framework.errors_impl"), "tensorflow.errors"),
    **dict.fromkeys(("client.session", "eager.context"), "tensorflow"),
    **{
        f"training.{name}": "tensorflow.train"
        for name in (
            *("basic_session_run_hooks", "coordinator", "input", "learning_rate_decay"),
            *("monitored_session", "queue_runner", "session_run_hook", "training"),
        )
    },
    "data.ops.dataset_ops": "tensorflow.data",
    "summary.summary": "tensorflow.summary",
    **dict.fromkeys(("ops.image_ops", "ops.image_ops_impl"), "tensorflow.image"),
    **{
        f"ops.{name}": "tensorflow"
        for name in (
            *("array_ops", "check_ops", "clip_ops", "control_flow_ops", "functional_ops"),
            *("gradients_impl", "init_ops", "linalg_ops", "math_ops", "random_ops"),
            *("special_math_ops", "state_ops", "variable_scope", "variables", "standard_ops"),
            *("custom_gradient", "data_flow_ops", "gradients", "io_ops", "logging_ops"),
            *("parsing_ops", "script_ops", "string_ops", "template", "tensor_array_ops"),
        )
    },
    **{
        f"framework.{name}": "tensorflow"
        for name in ("constant_op", "dtypes", "ops", "random_seed", "tensor_shape")
    },
    **{
        f"layers.{name}": "tensorflow.layers"
        for name in ("base", "convolutional", "core", "layers", "normalization", "pooling")
    },
}
# Some of its functions are public only there.
_SECOND_CHOICE = {"ops.math_ops": "tensorflow.math", "ops.rnn_cell_impl": "tensorflow.contrib.rnn"}
# The inner modules of a package of tf.contrib, whose members the package has too.
_INSIDE_CONTRIB = re.compile(
    r"^(tensorflow\.contrib\.\w+)(?:\.(?:python|layers|ops|slim))*"
    r"(?:\.(?:arg_scope|core_rnn_cell|image_ops|initializers|normalization|regularizers|rnn_cell"
    r"|variables))?(?=\.)"
)


def canonical(name: str, known: Container[str]) -> str:
    """A dotted name as the table has it. `known` are the table's own names."""
    if name in known:
        return name
    parts = name.split(".")
    if parts[0] in ("tensorflow", "tensorflow_core"):
        return _in_tensorflow(".".join(["tensorflow", *parts[1:]]), known)
    # Projects keep these packages inside their own.
    start = next((i for i, part in enumerate(parts) if part in ("dnnlib", "tfutil")), 0)
    return ".".join(parts[start:])


def private_package(name: str) -> str | None:
    """The public package behind one of TensorFlow's private modules."""
    inner = _INSIDE_CONTRIB.match(f"{name}.")
    if inner and inner[1] != inner[0] == name:
        return inner[1]
    return _PRIVATE.get(name.removeprefix("tensorflow.python."))


def _in_tensorflow(name: str, known: Container[str]) -> str:
    name = re.sub(r"^tensorflow(\.compat\.v1\b)+", "tensorflow", name)
    module, _, last = name.removeprefix("tensorflow.python.").rpartition(".")
    packages = (_PRIVATE.get(module), _SECOND_CHOICE.get(module))
    candidates = [
        *(f"{package}.{last}" for package in packages if package),
        _INSIDE_CONTRIB.sub(r"\1", name),
    ]
    return name if name in known else next((each for each in candidates if each in known), name)
