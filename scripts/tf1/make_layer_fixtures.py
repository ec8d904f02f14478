"""Record tests/networks/layered.py under TensorFlow 1.15: tf.layers, tf.contrib and Keras.

python3.7 scripts/tf1/make_layer_fixtures.py     (set-up: docs/development.md)
"""

from unittest import mock

import legacy_library
import numpy as np
import tensorflow
from make_fixtures import TESTS
from real_tensorflow import Overlay, tf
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


def main():
    source = (TESTS / "networks" / "layered.py").read_text()
    calls = [{}, {"kwargs": {"is_training": False}}]
    with mock.patch.object(legacy_library, "tf", Overlay(tf, contrib=tensorflow.contrib)):
        for func in ("layers", "slim"):
            save(func, *record(source, func, SHAPES, {"is_training": True}, calls))
        save("keras", *record_template(source, "keras"))


if __name__ == "__main__":
    main()
