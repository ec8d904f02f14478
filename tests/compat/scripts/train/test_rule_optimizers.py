import importlib

import numpy as np
import pytest
import torch
from program_support import assert_program_parity, run_program, stand_in
from support import randn

RULES = [
    ("GradientDescent", {}),
    ("Momentum", {"momentum": 0.8}),
    ("Momentum", {"momentum": 0.8, "use_nesterov": True}),
    ("Adam", {"beta1": 0.5, "epsilon": 0.1}),
    ("RMSProp", {"momentum": 0.5}),
    ("RMSProp", {"centered": True, "decay": 0.7}),
    ("Adagrad", {"initial_accumulator_value": 2.0}),
    ("Adadelta", {"epsilon": 0.5}),
    ("Ftrl", {"l2_shrinkage_regularization_strength": 0.1, "linear_name": "Linear"}),
]
AVERAGES = "tensorflow.python.training.moving_averages"
IDS = [[0, 2, 2], [1, 2, 0], [4, 4, 4]]


def trained(tf, step, feeds=({},) * 3, fetches=()):
    """What the steps fetched, and then every variable by its name."""
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        seen = [session.run([step, fetches], feed)[1] for feed in feeds]
        return seen, session.run({each.name: each for each in tf.global_variables()})


def table_model(tf):
    """A dense variable, a table that is only looked up in, and one that is used both ways."""
    ids = tf.placeholder(tf.int32, [None])
    with tf.variable_scope("net"):
        w, table, both = (
            tf.get_variable(name, initializer=randn(5, 2, seed=seed))
            for seed, name in enumerate(["w", "table", "both"])
        )
        tf.get_variable("unused", initializer=[1.0])
    rows = tf.nn.embedding_lookup(table, ids) * tf.gather(both, ids)
    rows += tf.gather(tf.identity(table), 3)
    loss = tf.reduce_sum(tf.sin(tf.matmul(rows, w, transpose_b=True))) + tf.nn.l2_loss(both)
    return loss, [{ids: each} for each in IDS]


def test_rules_agree_on_variables_slots_and_names_with_dense_and_sparse_gradients():
    def program(tf):
        steps, names, feeds = [], [], [{}, {}, {}]
        for index, (kind, settings) in enumerate(RULES):
            with tf.variable_scope(f"model{index}") as scope:
                loss, own = table_model(tf)
            rate = tf.placeholder(tf.float32)
            feeds = [a | b | {rate: 0.1} for a, b in zip(feeds, own, strict=True)]
            optimizer = getattr(tf.train, f"{kind}Optimizer")(rate, **settings)
            variables = tf.trainable_variables(scope.name)
            steps.append(optimizer.minimize(loss, var_list=variables))
            slots = [optimizer.get_slot(variables[0], x) for x in optimizer.get_slot_names()]
            names.append([x.name for x in (steps[-1], *slots, *optimizer.variables())])
        return names, trained(tf, steps, feeds)

    assert_program_parity(program)


def test_clipping_keeps_slices_and_sees_repeated_rows_apart():
    def program(tf):
        loss, feeds = table_model(tf)
        optimizer = tf.train.MomentumOptimizer(0.1, 0.9)
        grads, variables = zip(*optimizer.compute_gradients(loss), strict=True)
        clipped, norm = tf.clip_by_global_norm(grads, 0.5)
        clipped[1] = tf.clip_by_norm(tf.clip_by_value(clipped[1], -0.05, 0.05), 0.1)
        assert tf.cast(loss, tf.float64).name == "Cast:0"
        kinds = [isinstance(x, tf.IndexedSlices) for x in clipped]
        steps = [optimizer.apply_gradients(zip(clipped, variables, strict=True))]
        return kinds, trained(tf, steps, feeds, [norm, tf.convert_to_tensor(grads[1])])

    assert assert_program_parity(program)[0] == [False, True, False, False]


def test_a_table_that_a_loop_looks_up_in_keeps_its_other_rows():
    def program(tf):
        table, ids = tf.Variable(randn(5, 2), name="table"), tf.placeholder(tf.int32, [3])
        rows = tf.map_fn(lambda each: tf.sin(tf.gather(table, each)), ids, tf.float32)
        step = tf.train.RMSPropOptimizer(0.1, momentum=0.5).minimize(tf.reduce_sum(rows))
        return trained(tf, step, [{ids: each} for each in IDS])

    assert_program_parity(program)


def test_global_step_schedule_constraint_and_two_optimizers_on_one_variable():
    def program(tf):
        w = tf.Variable(randn(4), name="w", constraint=lambda x: tf.clip_by_value(x, -0.5, 0.5))
        step = tf.train.get_or_create_global_step()
        assert tf.train.get_global_step() is step
        rate = tf.train.exponential_decay(0.1, step, 1, 0.5)
        loss = tf.reduce_sum(tf.cos(w))
        with tf.control_dependencies([loss]):
            first = tf.train.AdamOptimizer(rate).minimize(loss, step)
        with tf.name_scope("other"):
            second = tf.train.AdamOptimizer(0.0).minimize(loss)
        names = [x.name for x in tf.get_collection(tf.GraphKeys.TRAIN_OP)]
        assert names == [first.name, second.name]
        return names, trained(tf, first, fetches=loss)

    assert_program_parity(program)


def test_subclasses_as_programs_write_them():
    def program(tf):
        class Averaged(tf.train.Optimizer):
            def _create_slots(self, var_list):
                self.count = self._create_non_slot_variable(1.0, "count", var_list[0])
                for each in var_list:
                    self._zeros_slot(each, "sum", self._name)

            def _apply_dense(self, grad, var):
                return tf.assign_sub(var, tf.assign_add(self.get_slot(var, "sum"), grad) * 0.1)

            def _apply_sparse(self, grad, var):
                return tf.scatter_sub(var, grad.indices, tf.tanh(grad.values))

            def _finish(self, update_ops, name_scope):
                return tf.group(*update_ops, tf.assign_add(self.count, 1.0), name=name_scope)

        class Decayed(tf.train.AdamOptimizer):
            def _apply_dense(self, grad, var):
                with tf.control_dependencies([grad]):
                    decay = tf.assign(var, var * (1 - self._lr_t))
                with tf.control_dependencies([decay]):
                    return super()._apply_dense(grad, var)

        steps, feeds = [], [{}, {}, {}]
        for optimizer in (Averaged(False, "Averaged"), Decayed(0.1, epsilon=0.1)):
            with tf.variable_scope(type(optimizer).__name__.lower() + "_model"):
                loss, own = table_model(tf)
            feeds = [a | b for a, b in zip(feeds, own, strict=True)]
            steps.append(optimizer.minimize(loss, gate_gradients=optimizer.GATE_GRAPH))
        return trained(tf, steps, feeds)

    assert_program_parity(program)


def test_schedules():
    def program(tf):
        step, train = tf.placeholder(tf.int64, []), tf.train
        rates = [train.piecewise_constant(step, [2, 7], [1.0, 0.5, 0.1])]
        for stairs in (False, True):
            decays = train.exponential_decay, train.natural_exp_decay, train.inverse_time_decay
            rates += [decay(0.3, step, 4, 0.6, stairs) for decay in decays]
            rates.append(train.polynomial_decay(0.3, step, 5, 0.01, 2.0, cycle=stairs))
            rates.append(train.cosine_decay_restarts(0.3, step, 4, 1.0 + 1.5 * stairs, 0.7, 0.1))
        rates.append(train.cosine_decay(0.3, step, 9, alpha=0.1))
        rates.append(train.linear_cosine_decay(0.3, step, 9, 0.7, 0.1, name="rate"))
        with tf.Session() as session:
            return [session.run(rates, {step: each}) for each in range(13)]

    assert_program_parity(program)


def test_moving_averages_of_variables_and_tensors():
    def program(tf):
        w, x = tf.Variable(randn(3), name="w"), tf.placeholder(tf.float32, [], "x")
        count = tf.Variable(3, trainable=False, name="count")
        step = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(tf.sin(w)))
        plain = tf.train.ExponentialMovingAverage(0.9, count)
        debiased = tf.train.ExponentialMovingAverage(0.8, zero_debias=True, name="Debiased")
        before = plain.average_name(w)
        with tf.control_dependencies([step]):
            steps = [plain.apply([w, x]), debiased.apply([x])]
        restored = sorted((key, x.name) for key, x in plain.variables_to_restore().items())
        names = [before, plain.average(w).name, steps[0].name, restored]
        return names, trained(tf, steps, [{x: 1.0}, {x: -3.0}])

    assert_program_parity(program)


def test_each_debiased_average_of_one_variable_has_its_own_sums():
    def program(tf):
        average, x = tf.Variable(0.0, name="average"), tf.constant(3.0)
        is_real = "compat" in tf.__name__
        module = (importlib.import_module if is_real else stand_in)(AVERAGES)
        steps = [module.assign_moving_average(average, x, 0.5) for _ in range(3)]
        return trained(tf, [steps[1]])

    assert_program_parity(program)


def test_an_update_changes_neither_a_fed_gradient_nor_a_fetched_one():
    def program(tf):
        w, given = tf.Variable([1.0, 2.0]), tf.placeholder(tf.float32, [2])
        step, fed = tf.train.AdamOptimizer().apply_gradients([(given, w)]), np.float32([3, 4])
        return trained(tf, step, [{given: fed}], given)[0][0], fed

    np.testing.assert_array_equal(run_program(program), [[3, 4], [3, 4]])


def test_mistakes_are_named():
    def program(tf):
        w, optimizer = tf.Variable([1.0, 2.0], name="w"), tf.train.AdamOptimizer()
        with pytest.raises(ValueError, match="No gradients provided for any variable: w:0"):
            optimizer.minimize(tf.constant(1.0))
        with pytest.raises(TypeError, match=r"torchtfutil\.Optimizer"):
            optimizer.minimize(torch.ones(()))
        with pytest.raises(TypeError, match="updates floating-point variables"):
            optimizer.apply_gradients([(w, w + 1)])
        given = tf.placeholder(tf.float32, [None])
        step = optimizer.apply_gradients([(given, w)])
        with tf.Session() as session:
            session.run(w.initializer)
            with pytest.raises(tf.errors.FailedPreconditionError, match="beta1_power"):
                session.run(step, {given: [1, 1]})
            session.run(tf.variables_initializer(optimizer.variables()))
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"has shape \[1\]"):
                session.run(step, {given: [1]})

    run_program(program)
