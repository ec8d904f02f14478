"""What real TensorFlow computes for a network: the expected side of every parity test."""

import json

import legacy_library
import numpy as np
from real_tensorflow import tf


def record(source, func, shapes, static=None, calls=({},), version=4, gradients=True):
    """Build `func` with seeded variables, and run it on seeded inputs of the given shapes.

    Each call is a dict of `kwargs` and of variables to `set` first. Returns the network's pickle
    and a dict of arrays, whose `about` entry is JSON. `gradients` is "first" where TensorFlow has
    no second derivative.
    """
    random = np.random.RandomState(0)
    inputs = [np.float32(random.standard_normal(shape)) for shape in shapes]
    arrays = {f"in{index}": value for index, value in enumerate(inputs)}
    with tf.Graph().as_default() as graph, tf.Session() as session:
        net = legacy_library.Network("N", legacy_library.execute(source)[func], **(static or {}))
        start = {}
        for name, var in net.vars.items():
            is_switch = not var.trainable and var.shape.rank == 0
            noise = 0.5 * random.standard_normal(var.shape.as_list())
            start[name] = session.run(var.initial_value) if is_switch else noise
        _load(session, net, start)
        pickled = legacy_library.dumps(net, version)
        for number, call in enumerate(calls):
            feeds = [tf.placeholder(tf.float32, value.shape) for value in inputs]
            outputs = net.get_output_for(*feeds, **call.get("kwargs", {}))
            outputs = outputs if isinstance(outputs, (tuple, list)) else [outputs]
            fetches = {f"out{index}": y for index, y in enumerate(outputs)}
            if gradients:
                trainables = list(net.trainables.values())
                fetches.update(_derivatives(outputs, feeds, trainables, gradients != "first"))
            _load(session, net, {**start, **call.get("set", {})})
            results = session.run(fetches, dict(zip(feeds, inputs)))
            results.update(
                {f"var/{k}": session.run(v) for k, v in net.vars.items() if not v.trainable}
            )
            arrays.update({f"{number}/{key}": value for key, value in results.items()})
    about = {
        "calls": list(calls),
        "loss_per_output": True,
        "ops": sorted({op.type for op in graph.get_operations()}),
        "vars": list(net.vars),
        "trainables": list(net.trainables),
        "input_shapes": net.input_shapes,
        "output_shapes": [each.shape.as_list() for each in net.output_templates],
    }
    return pickled, {**arrays, "about": np.array(json.dumps(about))}


def _load(session, net, values):
    for name, value in values.items():
        net.vars[name].load(value, session)


def _derivatives(outputs, inputs, trainables, twice):
    """Of s = sum(sin(y)), and of |ds/d(inputs)|^2, by the inputs and the trainables.

    Each output y has its own s, or a large gradient would hide a small one in their sum. The
    results are stored end to end, and are cut apart again before they are compared.
    """
    leaves = inputs + trainables

    def gradients(loss):
        found = tf.gradients(loss, leaves)
        return [tf.zeros_like(x) if g is None else g for g, x in zip(found, leaves)]

    def joined(tensors):
        return tf.concat([tf.reshape(each, [-1]) for each in tensors], 0)

    found = {}
    for y in outputs:
        if y.dtype.is_floating:
            first = gradients(tf.sin(tf.cast(y, "float32")))
            found.setdefault("grad1", []).extend(first)
            if twice:
                second = gradients([tf.square(g) for g in first[: len(inputs)]])
                found.setdefault("grad2", []).extend(second)
    return {key: joined(tensors) for key, tensors in found.items()}
