"""Write the list of what TensorFlow 1.15, NumPy 1.18 and Python 3.7 have. Run it with those."""

import collections.abc
import importlib
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import tensorflow as tf

LIST = Path(__file__).parents[2] / "compat" / "guard" / "known_names.txt"
# Private parts of TensorFlow, in which names came and went between versions.
PRIVATE = """python python.framework python.layers python.ops python.training python.util
    python.framework.dtypes python.framework.ops python.framework.smart_cond
    python.framework.tensor_shape python.ops.array_ops python.ops.control_flow_ops
    python.ops.gen_nccl_ops python.ops.image_ops python.ops.init_ops python.ops.math_ops
    python.ops.nccl_ops python.ops.nn python.ops.nn_impl python.ops.nn_ops python.ops.random_ops
    python.ops.rnn python.ops.rnn_cell python.ops.rnn_cell_impl python.ops.state_ops
    python.ops.variable_scope python.ops.variables python.training.moving_averages
    python.util.nest"""
LIBRARIES = """abc argparse collections collections.abc contextlib copy enum fractions functools
    inspect itertools logging math numbers numpy numpy.fft numpy.linalg numpy.random operator os
    os.path pprint random re six six.moves sys time types typing warnings"""
# The packages inside the first are those of `tensorflow`, and we have none of the second's.
SHALLOW = ("tensorflow.compat.v1", "tensorflow.compat.v2")


def members(module):
    """With its files, which have to be imported first."""
    files = {each.name for each in pkgutil.iter_modules(getattr(module, "__path__", []))}
    return {name for name in {*dir(module), *files} if name.isidentifier()}


def public_packages(module, path):
    yield path, members(module)
    for name in dir(module) if path not in SHALLOW else ():
        inner, member = f"{path}.{name}", getattr(module, name, None)
        if isinstance(member, ModuleType) and "api." in member.__name__ and name[0] != "_":
            yield from public_packages(member, inner)
        elif isinstance(member, type) and has_constants(member):
            yield inner, {*dir(member), *getattr(member, "__members__", ())}


def has_constants(kind):
    """Such as `tf.GraphKeys`."""
    public = [name for name in dir(kind) if name[0] != "_"]
    return 2 * sum(map(str.isupper, public)) > len(public)


def samples():
    """An object of each class that source holds."""
    x = tf.placeholder(tf.float32, [1])
    held = {
        "Tensor": x,
        "Operation": x.op,
        "Variable": tf.Variable(0.0),
        "TensorShape": x.shape,
        "Dimension": x.shape[0],
        "DType": x.dtype,
        "TensorArray": tf.TensorArray(tf.float32, 1),
        "VariableScope": tf.get_variable_scope(),
        "Graph": x.graph,
    }
    yield from ((f"tensorflow.{name}", each) for name, each in held.items())
    for each in (np.ones(1), np.float32(), np.float64(), np.int32(), np.int64()):
        yield f"numpy.{type(each).__name__}", each
    yield "numpy.random.RandomState", np.random.RandomState()


def main():
    assert (tf.__version__[:4], np.__version__[:4], sys.version[:3]) == ("1.15", "1.18", "3.7")
    found = dict(public_packages(tf, "tensorflow"))
    found["tensorflow"] |= {"examples"}
    found["tensorflow.contrib"] = members(tf.contrib)
    for name in dir(tf.contrib):
        module = getattr(tf.contrib, name)
        if isinstance(module, ModuleType) and name[0] != "_":
            found[f"tensorflow.contrib.{name}"] = members(module)
    for name in [*(f"tensorflow.{each}" for each in PRIVATE.split()), *LIBRARIES.split()]:
        found[name] = members(importlib.import_module(name))
    found["collections"] |= set(collections.abc.__all__)  # which `dir` leaves out
    for name, sample in samples():
        found[name] = set(dir(sample))
        found[f"{name}()"] = {x for x in dir(sample) if callable(getattr(type(sample), x, None))}
    LIST.write_text("".join(" ".join([k, *sorted(found[k])]) + "\n" for k in sorted(found)))


if __name__ == "__main__":
    main()
