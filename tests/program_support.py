"""Running one TensorFlow 1 program, given as a function of `tf`, here and in real TensorFlow."""

import numpy as np
from support import OUTPUT_TOLERANCE, assert_close

from torchtfutil.base.structures import leaves, map_leaves
from torchtfutil.compat.scripts import facade
from torchtfutil.compat.scripts.alias_modules import Finder


def stand_in(name="tensorflow"):
    """What `import NAME` gives after `install`, without changing the process."""
    return Finder(facade.members()).module(name)


def real_tensorflow():
    import tensorflow

    return tensorflow.compat.v1


def outcome(function, *args):
    """What it returns, or the name of what it raises."""
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__


def run_program(program, tf=None):
    tf = tf or stand_in()
    with tf.Graph().as_default():
        return program(tf)


def run_in_tensorflow(program):
    """With TensorFlow 1's variables and branches."""
    tf = real_tensorflow()
    had_resources, had_new_branches = tf.resource_variables_enabled(), tf.control_flow_v2_enabled()
    tf.disable_resource_variables(), tf.disable_control_flow_v2()
    try:
        return run_program(program, tf)
    finally:
        if had_resources:
            tf.enable_resource_variables()
        if had_new_branches:
            tf.enable_control_flow_v2()


def assert_program_parity(program, tolerance=OUTPUT_TOLERANCE):
    """`program(tf)` runs in a new graph, and returns nested arrays, numbers and text."""
    expected, got = run_in_tensorflow(program), run_program(program)
    assert map_leaves(lambda _: 0, got) == map_leaves(lambda _: 0, expected)
    for index, (ours, theirs) in enumerate(zip(leaves(got), leaves(expected), strict=True)):
        if isinstance(theirs, np.ndarray | np.generic):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"result {index}"
        if np.asarray(theirs).dtype.kind in "fc":
            assert_close(ours, theirs, tolerance, f"result {index}")
        else:
            np.testing.assert_array_equal(ours, theirs, f"result {index}")
    return got
