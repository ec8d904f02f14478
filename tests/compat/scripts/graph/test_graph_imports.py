"""Importing graphs that TensorFlow wrote, and writing and importing our own."""

import ast
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from program_support import (
    assert_program_parity,
    real_tensorflow,
    run_in_tensorflow,
    run_program,
    stand_in,
)
from support import assert_close

import torchtfutil
from torchtfutil.base.errors import Error
from torchtfutil.compat import ops
from torchtfutil.compat.kernels import summary_kernels
from torchtfutil.compat.scripts.graph.kernel_names import kernels_by_name, names_by_kernel
from torchtfutil.compat.scripts.library.script_network import for_script

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(3, 4, 4, 2)).astype("float32")
KERNEL, MATRIX = (RANDOM.normal(size=x).astype("float32") for x in [(1, 1, 2, 3), (3, 2)])
FIXTURE = Path(__file__).parents[3] / "fixtures" / "program_graph_v1.meta"


def model(tf, resource=False):
    x = tf.placeholder(tf.float32, [None, 4, 4, 2], "x")
    training = tf.placeholder_with_default(False, [], "training")
    w = tf.get_variable("w", initializer=KERNEL, use_resource=resource)
    steps = tf.get_variable("steps", initializer=0.0, trainable=False, use_resource=resource)
    hidden = tf.nn.conv2d(x, w, [1, 1, 1, 1], "SAME", name="hidden")
    a, b = tf.split(hidden, 2, 1, name="halves")
    y = tf.cond(training, lambda: a * tf.assign_add(steps, 2.0), lambda: b + tf.reduce_sum(w))
    y = tf.reshape(tf.tanh(y), [tf.shape(x)[0], -1], "y")
    with tf.control_dependencies([tf.assign_add(steps, 1.0)]):
        tf.add(steps, 0.0, "counted")
    tf.identity(tf.matmul(tf.reduce_mean(hidden, [1, 2]), MATRIX), "logits")
    tf.add_to_collection("losses", tf.reduce_mean(tf.square(y), name="loss"))
    for key, value in {"text": "a", "number": 3, "rate": 0.5}.items():
        tf.add_to_collection(key, value)
    return w


def saved(folder, resource=False):
    def program(tf):
        model(tf, resource)
        train = tf.train.AdamOptimizer(0.1).minimize(tf.get_collection("losses")[0], name="train")
        session = tf.Session()
        session.run(tf.global_variables_initializer())
        session.run(train, {"x:0": IMAGES})
        return tf.train.Saver().save(session, str(folder / "model"))

    return program


def restored(path, scope=""):
    def program(tf):
        saver, session = (
            tf.train.import_meta_graph(f"{path}.meta", import_scope=scope),
            tf.Session(),
        )
        saver.restore(session, path)
        at, (loss,), (w,) = (
            f"{scope}/" if scope else "",
            tf.get_collection("losses"),
            tf.trainable_variables(),
        )
        feeds = {f"{at}x:0": IMAGES}
        results = [
            session.run([f"{at}y:0", f"{at}halves:1", loss, *tf.gradients(loss, w)], feeds),
            session.run(f"{at}y:0", {**feeds, f"{at}training:0": True}),
            session.run(f"{at}y:0", {**feeds, f"{at}halves:1": np.ones((3, 2, 4, 3))}),
            session.run(f"{at}counted:0"),
            [tf.get_collection(key) for key in ("text", "number", "rate")],
            sorted(each.name for each in tf.global_variables()),
        ]
        session.run(tf.train.GradientDescentOptimizer(1.0).minimize(loss), feeds)
        results.append(session.run(w))
        session.run(tf.global_variables_initializer())
        return [*results, session.run(tf.global_variables())]

    return program


@pytest.mark.parametrize(("resource", "scope"), [(False, ""), (True, "old")])
def test_tensorflows_meta_graph_is_restored_and_trained(tmp_path, resource, scope):
    assert_program_parity(restored(run_in_tensorflow(saved(tmp_path, resource)), scope))


def test_our_meta_graph_behaves_as_tensorflows_does(tmp_path):
    ours, theirs = run_program(saved(tmp_path / "a")), run_in_tensorflow(saved(tmp_path / "b"))
    assert_program_parity(
        lambda tf: restored(ours if "torchtfutil" in type(tf).__module__ else theirs, "old")(tf)
    )


@pytest.mark.parametrize("run", [run_program, run_in_tensorflow])
def test_an_optimizer_of_the_file_fails_only_when_it_runs(tmp_path, run):
    path = run(saved(tmp_path))

    def program(tf):
        session = tf.Session()
        tf.train.import_meta_graph(f"{path}.meta").restore(session, path)
        with pytest.raises(tf.errors.UnimplementedError, match="imported graph that cannot run"):
            session.run("train", {"x:0": IMAGES})
        again = tf.train.Saver().save(session, f"{path}-again")
        with tf.Graph().as_default(), tf.Session() as session:
            tf.train.import_meta_graph(f"{again}.meta").restore(session, again)
            np.testing.assert_array_equal(session.run("w:0"), tf.train.load_variable(path, "w"))

    run_program(program)


def test_tensorflow_runs_its_own_graph_after_we_have_frozen_it(tmp_path):
    path = run_in_tensorflow(saved(tmp_path, resource=True))

    def freeze(tf):
        session = tf.Session()
        tf.train.import_meta_graph(f"{path}.meta").restore(session, path)
        expected = session.run("logits:0", {"x:0": IMAGES})
        frozen = tf.graph_util.convert_variables_to_constants(
            session, session.graph_def, ["logits"]
        )
        return tf.graph_util.remove_training_nodes(frozen, ["logits"]).SerializeToString(), expected

    def use(tf):
        tf.import_graph_def(tf.GraphDef.FromString(data))
        return tf.Session().run("import/logits:0", {"import/x:0": IMAGES})

    data, expected = run_program(freeze)
    assert_close(run_in_tensorflow(use), expected, 1e-5)


def test_a_program_freezes_and_imports_its_graph(tmp_path):
    def program(tf):
        with tf.Graph().as_default(), tf.Session() as session:
            x, w = tf.placeholder(tf.float32, [None, 3], "x"), tf.Variable(MATRIX)
            y = tf.cond(tf.reduce_sum(x) > 0, lambda: tf.matmul(x, w), lambda: x[:, ::-2])
            tf.identity(tf.map_fn(lambda row: row * w[0], y) if is_ours else y * w[0], "y")
            session.run(w.initializer)
            frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["y"])
            path = tf.train.write_graph(frozen, str(tmp_path), "frozen.pb", as_text=False)
        graph_def, z = tf.GraphDef.FromString(Path(path).read_bytes()), tf.constant(KERNEL[0, 0])
        ends = [tf.import_graph_def(graph_def, {"x:0": each}, ["y:0"])[0] for each in (z, -z)]
        inner = tf.map_fn(lambda x: tf.import_graph_def(graph_def, {"x": x}, ["y:0"])[0], z[None])
        return [y.name for y in ends], tf.Session().run([ends, inner, tf.gradients(ends, z)])

    is_ours = False
    expected = assert_program_parity(program)
    is_ours = True  # TensorFlow has no gradient through a loop that it has imported
    assert_close(run_program(program)[1][1], expected[1][1], 1e-6)


def test_gradients_strings_and_seeds_survive_and_python_does_not():
    def program(tf):
        with tf.Graph().as_default() as graph:
            x, w = tf.placeholder(tf.float32, [2], "x"), tf.Variable([1.0, 2.0], name="w")
            tf.identity(tf.gradients(tf.gradients(w * x**3, x), [x, w]), "second")
            tf.identity(tf.encode_base64(tf.constant(["ab"]) + "c"), "text")
            tf.subtract(tf.random_uniform([3], seed=1), tf.random_uniform([3], seed=1), "zero")
            tf.add(tf.py_func(lambda a: a, [x], tf.float32, name="python"), 1.0, "after")
            tf.Variable(w.initialized_value() + 1, name="copy")
            tf.reduce_sum(tf.transpose(tf.placeholder(tf.float32, name="free")), -1, name="any")
            tf.global_variables_initializer()
        tf.import_graph_def(graph.as_graph_def(), name="")
        session = tf.Session()
        session.run("init")
        results = session.run(["second:0", "text:0", "zero:0", "copy:0"], {"x:0": [1.0, -2.0]})
        results += [session.run("any:0", {"free:0": each}) for each in (MATRIX, KERNEL)]
        return session, [*results, session.run("after:0", {"python:0": [1.0, 2.0]})]

    assert_program_parity(lambda tf: program(tf)[1])
    with pytest.raises(Error, match="calls Python"):
        run_program(program)[0].run("after:0", {"x:0": [1.0, 2.0]})


def test_a_network_is_saved_with_its_components_and_gradients(styled, tmp_path):
    def program(tf):
        net, z = for_script(styled), tf.placeholder(tf.float32, styled.input_shape, "z")
        y = net.get_output_for(z, *[None] * (styled.num_inputs - 1), randomize_noise=False)
        tf.add_to_collection("ends", y), tf.add_to_collection("ends", tf.gradients(y * y, z)[0])
        tf.cond(z[0, 0] > 0, lambda: tf.add_to_collection("inner", -z) or z, lambda: z)
        path = tf.train.Saver(list(net.vars.values())).save(tf.Session(), str(tmp_path / "net"))
        with tf.Graph().as_default(), tf.Session() as session:
            tf.train.import_meta_graph(f"{path}.meta").restore(session, path)
            with pytest.raises(Error, match="cannot be fetched"):
                session.run(tf.get_collection("inner"))
            return session.run(tf.get_collection("ends"), {"z:0": latents.detach().numpy()})

    latents = torch.tensor(RANDOM.normal(size=(2, *styled.input_shape[1:]))).float()
    got, labels = run_program(program), [None] * (styled.num_inputs - 1)
    expected = styled(latents.requires_grad_(), *labels, randomize_noise=False)
    assert_close(got[0], expected, 1e-5)
    assert_close(got[1], torch.autograd.grad(expected.square().sum(), latents)[0], 1e-4)


def written_by_tensorflow(build):
    def program(tf):
        build(tf)
        return tf.get_default_graph().as_graph_def().SerializeToString()

    return run_in_tensorflow(program)


def classifier(tf):
    """It takes one picture, from an op that we do not have."""
    picture = tf.image.decode_gif(tf.constant(b"", name="contents"))[0]
    x = tf.image.resize_bilinear(tf.expand_dims(tf.cast(picture, tf.float32), 0), [4, 4])
    y = tf.nn.conv2d(x, tf.identity(np.ones((1, 1, 3, 3), "f")), [1, 1, 1, 1], "SAME")
    y = tf.nn.avg_pool(y, [1, 4, 4, 1], [1, 1, 1, 1], "VALID", name="pool")
    tf.matmul(tf.reshape(y, [1, 3]), MATRIX, name="logits")


@pytest.mark.parametrize("in_dictionary", [False, True])
def test_a_program_frees_the_batch_size_of_an_imported_graph(in_dictionary):
    data = written_by_tensorflow(classifier)

    def program(tf):
        tf.import_graph_def(tf.GraphDef.FromString(data), name="")
        graph = tf.get_default_graph()
        pool = graph.get_tensor_by_name("pool:0")
        for _ in range(2):
            for y in (y for op in graph.get_operations() for y in op.outputs):
                if y.get_shape()._dims and y.get_shape().as_list()[0] == 1:
                    shape = tf.TensorShape([None, *y.get_shape().as_list()[1:]])
                    vars(y).update(_shape_val=shape) if in_dictionary else setattr(
                        y, "_shape_val", shape
                    )
        weights = graph.get_operation_by_name("logits").inputs[1]
        logits = tf.matmul(tf.squeeze(pool, [1, 2]), weights)
        return tf.Session().run(logits, {"ExpandDims:0": np.tile(IMAGES[..., :1], 3)})

    expected = np.tile(3 * IMAGES[..., :1].mean((1, 2)), 3) @ MATRIX
    assert_close(run_program(program), expected, 1e-5)


def test_what_cannot_be_converted_fails_when_needed_and_can_be_fed():
    def build(tf):
        x = tf.placeholder(tf.float32, name="x")  # of any rank
        foreign = tf.py_func(lambda: np.float32(1), [], tf.float32)
        tf.add(tf.identity(foreign, "foreign"), tf.reduce_sum(tf.transpose(x), -1), "total")
        tf.cond(x[0, 0] > 0, lambda: tf.exp(x, "inside"), lambda: x, name="cond")

    data = written_by_tensorflow(build)

    def program(tf):
        tf.import_graph_def(tf.GraphDef.FromString(data), name="")
        session = tf.Session()
        return session, session.run(["total:0", "cond/Merge:0"], {"x:0": MATRIX, "foreign:0": 2.0})

    assert_program_parity(lambda tf: program(tf)[1])
    session = run_program(program)[0]
    for name, problem in {"total:0": "PyFunc", "cond/inside:0": "inside a branch"}.items():
        with pytest.raises(Error, match=problem):
            session.run(name, {"x:0": MATRIX})


def test_a_saved_model_is_loaded(tmp_path):
    def save(tf):
        model(tf)
        session, graph = tf.Session(), tf.get_default_graph()
        session.run(tf.global_variables_initializer())
        ends = [{"it": graph.get_tensor_by_name(name)} for name in ("x:0", "y:0")]
        tf.saved_model.simple_save(session, str(tmp_path / "model"), *ends)

    def program(tf):
        session = tf.Session()
        with pytest.raises(RuntimeError, match="tags"):
            tf.saved_model.loader.load(session, ["train"], str(tmp_path / "model"))
        tags = [tf.saved_model.tag_constants.SERVING]
        meta = tf.saved_model.loader.load(session, tags, str(tmp_path / "model"))
        ends = meta.signature_def["serving_default"]
        return session.run(ends.outputs["it"].name, {ends.inputs["it"].name: IMAGES})

    run_in_tensorflow(save)
    assert_program_parity(program)


def fetched(tf):
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    feeds = [{"x:0": IMAGES, "training:0": mode} for mode in (False, True)]
    return [session.run(["y:0", "logits:0", tf.get_collection("losses")], each) for each in feeds]


def test_the_first_format_stays_readable():
    """The file is `export_meta_graph` of `model`."""

    def program(tf):
        tf.train.import_meta_graph(FIXTURE) if "torchtfutil" in type(tf).__module__ else model(tf)
        return fetched(tf)

    assert_program_parity(program)


def test_the_kernels_of_the_first_format_keep_their_names():
    stand_in()
    frozen = FIXTURE.with_name("program_kernels_v1.txt").read_text("utf-8").split()
    lost = [name for name in frozen if name not in kernels_by_name()]
    assert len(frozen) > 200 and not lost, (
        f"Users' graph files name {lost}. If you have renamed or moved a kernel, give it its old "
        "name too in kernels_by_name. If you have removed one, or changed its parameters, keep a "
        "function under the old name that takes the old arguments. Never take a name off the list. "
        "Add a new kernel to it once that is released."
    )


def test_load_graph_says_what_our_file_is():
    with pytest.raises(Error, match="written by a program that ran on torchtfutil"):
        torchtfutil.load_graph(FIXTURE)


@pytest.mark.parametrize("value", [MATRIX, 3, [True, False], [b"a", b""], np.float16(0.5)])
def test_tensor_messages_are_those_of_tensorflow(value):
    def converted(writer, reader):
        data = writer.make_tensor_proto(value).SerializeToString()
        return reader.make_ndarray(type(reader.make_tensor_proto(0)).FromString(data))

    ours, theirs = stand_in(), real_tensorflow()
    expected = converted(theirs, theirs)
    for got in (converted(ours, theirs), converted(theirs, ours)):
        np.testing.assert_array_equal(got, expected, strict=True)


FILL, SHAPE = "value_kernels.fill", [{"context": 0}, [2**20, 2**20], 0.0, {"dtype": "float32"}]


@pytest.mark.parametrize(
    ("version", "step", "problem"),
    [
        (2, {}, "Upgrade torchtfutil"),
        (1, [], "damaged"),
        (1, {"kernel": "torch.load", "arguments": ["a"]}, "unknown kernel"),
        (1, {"kernel": "torch.linalg_ldl_solve", "arguments": []}, "unknown kernel"),
        (1, {"kernel": "host_calls.call_host", "arguments": []}, "unknown kernel"),
        (1, {"kernel": "torch.neg", "arguments": [{"input": 5}]}, "damaged"),
        (1, {"kernel": "torch.neg", "arguments": [{"dtype": "load"}]}, "damaged"),
        (1, {"kernel": "operator.mul", "arguments": [[0], 2**40]}, "damaged"),
        (1, {"kernel": FILL, "arguments": SHAPE}, "tensor_bytes"),
    ],
)
def test_a_wrong_step_is_refused(version, step, problem):
    def program(tf):
        tf.zeros([2], name="y")
        (node,) = (graph_def := tf.get_default_graph().as_graph_def()).node
        node.attr["format"].i, node.attr["step"].s = version, json.dumps(step).encode()
        tf.Session().run(tf.import_graph_def(graph_def, return_elements=["y:0"]))

    with pytest.raises(Error, match=problem):
        run_program(program)


def test_a_files_summary_has_an_escaped_name(monkeypatch):
    tags = []
    monkeypatch.setattr(summary_kernels, "_record", lambda kind, tag, *rest: tags.append(tag))

    def program(tf):
        tf.zeros([2], name="y")
        (node,) = (graph_def := tf.get_default_graph().as_graph_def()).node
        step = {"kernel": "summary_kernels.record", "arguments": ["average", "a\x1b", 0]}
        node.attr["step"].s = json.dumps(step).encode()
        tf.Session().run(tf.import_graph_def(graph_def, return_elements=["y"]))

    run_program(program)
    assert tags == [r"a\x1b"]


def test_an_imported_loop_is_under_the_limits(monkeypatch):
    def program(tf):
        tf.identity(tf.while_loop(lambda i: i < 100, lambda i: i + 1, [0]), "y")
        tf.import_graph_def(tf.get_default_graph().as_graph_def())
        monkeypatch.setattr(torchtfutil.limits, "loop_iterations", 10)
        assert tf.Session().run("y:0") == 100
        tf.Session().run("import/y:0")

    with pytest.raises(Error, match="loop_iterations"):
        run_program(program)


def test_each_of_torchs_functions_that_an_op_hands_on_can_be_written():
    lacking = set()
    for path in Path(ops.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        called = {node.func for node in nodes if isinstance(node, ast.Call)}
        for node in (x for x in nodes if isinstance(x, ast.Attribute) and x not in called):
            first, *rest = ast.unparse(node).split(".")
            found = {"torch": torch, "F": torch.nn.functional}.get(first)
            for name in rest if found else ():
                found = getattr(found, name, None)
            if callable(found) and not isinstance(found, type) and found not in names_by_kernel():
                lacking.add(ast.unparse(node))
    assert lacking == set()
