from program_support import run_program


def test_the_operations_between_variables_and_a_loss():
    def program(tf):
        a, b, unused = (tf.Variable(1.0, name=name) for name in ("a", "b", "unused"))
        inside, aside = tf.sin(a, name="inside"), tf.cos(b, name="aside")
        with tf.control_dependencies([tf.exp(unused)]):
            loss = tf.add(inside, aside, name="loss")
        tf.tanh(loss, name="later")
        walk = tf.contrib.graph_editor.get_walks_intersection_ops
        return [[op.name for op in walk(seeds, loss)] for seeds in ([a.op, unused.op], [unused.op])]

    assert run_program(program) == [["a", "inside", "loss"], []]
