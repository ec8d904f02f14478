"""Record layered.py and layer_cases.py, in tests/networks, under TensorFlow 1.15.

python3.7 scripts/tf1/make_layer_fixtures.py     (set-up: docs/development.md)
"""

import json
import runpy
from unittest import mock

import legacy_library
import numpy as np
import tensorflow
from make_fixtures import TESTS
from real_tensorflow import Overlay, library, tf
from recording import record

SHAPES = [(3, 6, 6, 4)]


def save(name, pickled, arrays):
    (TESTS / "fixtures" / f"layered_{name}.pkl").write_bytes(pickled)
    np.savez_compressed(TESTS / "fixtures" / f"layered_{name}.npz", **arrays)


def record_template(source, func):
    """Keras and tf.Variable make new variables at each call, so only the template can run."""
    random = np.random.RandomState(0)
    x = np.float32(random.standard_normal(SHAPES[0]))
    with tf.Graph().as_default(), tf.Session() as session:
        net = legacy_library.Network("N", legacy_library.execute(source)[func])
        for variable in net.vars.values():
            variable.load(0.5 * random.standard_normal(variable.shape.as_list()))
        y = session.run(net.output_templates[0], {net.input_templates[0]: x})
        return legacy_library.dumps(net, 4), {"x": x, "y": y, "vars": np.array(list(net.vars))}


def record_case(source, seeded_values):
    """Names and shapes; and the outputs, the gradient and the state of one run, end to end."""
    with tf.Graph().as_default(), tf.Session() as session:
        net = legacy_library.Network("N", legacy_library.execute(source)["build"])
        shapes = [(name, variable.shape.as_list()) for name, variable in net.vars.items()]
        x, *values = seeded_values(shapes)
        session.run(tf.local_variables_initializer())
        for variable, value in zip(net.vars.values(), values):
            variable.load(value)
        (inputs,), outputs = net.input_templates, net.output_templates
        loss = tf.add_n([tf.reduce_sum(tf.sin(y)) for y in outputs])
        results = session.run(outputs + tf.gradients(loss, inputs), {inputs: x})
        results += session.run([v for v in net.vars.values() if not v.trainable])
    about = {
        "variables": shapes,
        "trainables": list(net.trainables),
        "output_shapes": [y.shape.as_list() for y in outputs],
    }
    return about, np.concatenate([np.ravel(each) for each in results])


def record_cases():
    cases, abouts, arrays = runpy.run_path(f"{TESTS}/networks/layer_cases.py"), {}, {}
    for name, body in cases["CASES"].items():
        abouts[name], arrays[name] = record_case(cases["source"](body), cases["seeded_values"])
    np.savez_compressed(TESTS / "fixtures" / "layer_cases.npz", about=json.dumps(abouts), **arrays)


def main():
    source = (TESTS / "networks" / "layered.py").read_text()
    calls = [{}, {"kwargs": {"is_training": False}}]
    with mock.patch.object(library, "tf", Overlay(tf, contrib=tensorflow.contrib)):
        for func in ("layers", "slim"):
            save(func, *record(source, func, SHAPES, {"is_training": True}, calls))
        save("keras", *record_template(source, "keras"))
        record_cases()


if __name__ == "__main__":
    main()
