"""Record the ops that TensorFlow 1.15 builds for tests/op_type_cases.py, and for the gradients.

python3.7 scripts/tf1/record_op_types.py     (set-up: docs/development.md)
"""

import json
import runpy
from unittest import mock

import tensorflow
from make_fixtures import TESTS
from real_tensorflow import Overlay, library, tf


def ops_of(source, func):
    with tf.Graph().as_default() as graph:
        net = library.Network("N", library.execute(source)[func])
        outputs = [y for y in net.output_templates if y.dtype.is_floating]
        tf.gradients(outputs, [*net.input_templates, *net.trainables.values()])
    return " ".join(sorted({op.type for op in graph.get_operations()}))


def main():
    cases = runpy.run_path(f"{TESTS}/op_type_cases.py")
    with mock.patch.object(library, "tf", Overlay(tf, contrib=tensorflow.contrib)):
        found = {
            name: {"digest": cases["digest"](source), "ops": ops_of(source, func)}
            for name, (source, func) in cases["sources"]().items()
        }
    (TESTS / "fixtures" / "op_types.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
