import textwrap

import pytest
import torch
from support import OUTPUT_TOLERANCE, assert_close, assert_gradients_close, finish, launch, randn
from tensorboard.compat.proto.node_def_pb2 import NodeDef

import torchtfutil as tfutil
from torchtfutil import backend, towers, video


def tower_losses(w, b, batches, square):
    """Only the second tower uses `b`."""
    return [square(batches[0] * w), square(batches[1] * w + b)]


@pytest.mark.parametrize("kind", ["ours", "scaled", "torch"])
def test_averaged_gradients_and_their_step_equal_tensorflows(kind):
    from real_tensorflow import v1 as tf

    starts, batches = randn(3, 3), randn(2, 4, 3, seed=1)
    with tf.Graph().as_default(), tf.Session() as session:
        theirs, optimizer = list(map(tf.Variable, starts)), tf.train.GradientDescentOptimizer(0.1)
        losses = tower_losses(*theirs[:2], batches, tf.square)
        first, second = (optimizer.compute_gradients(each) for each in losses)
        pairs = [((first[0][0] + second[0][0]) / 2, theirs[0]), second[1]]
        session.run(tf.global_variables_initializer())
        expected = session.run([gradient for gradient, _ in pairs])
        session.run(optimizer.apply_gradients(pairs))
        ends = session.run(theirs)
    ours = [tfutil.get_variable(name, initializer=x) for name, x in zip("wbu", starts, strict=True)]
    opt = torch.optim.SGD(ours, 0.1)
    if kind != "torch":
        opt = tfutil.Optimizer("T", "tf.train.GradientDescentOptimizer", 0.1, kind == "scaled", 20)
    losses = tower_losses(*ours[:2], torch.tensor(batches), torch.square)
    got = video.compute_averaged_gradients(opt, losses, colocate_gradients_with_ops=True)
    assert [id(variable) for _, variable in got] == list(map(id, ours[:2]))
    assert_gradients_close([gradient for gradient, _ in got], expected, OUTPUT_TOLERANCE)
    assert len(video.compute_averaged_gradients(opt, losses, var_list=ours[1:])) == 1
    assert video.apply_gradients(opt, got)
    for variable, end in zip(ours, ends, strict=True):
        assert_close(variable, end)
    assert all(each.grad is None for each in ours)


def test_an_optimizer_can_train_variables_that_join_later_but_never_inputs():
    w, late = (tfutil.get_variable(name, initializer=0.0) for name in ("w", "late"))
    opt, x = tfutil.Optimizer("T", torch.optim.SGD, 1), torch.ones((), requires_grad=True)
    assert [id(v) for _, v in video.compute_averaged_gradients(opt, [w * x])] == [id(w)]
    for loss in (w + 0, w + late):
        video.apply_gradients(opt, video.compute_averaged_gradients(opt, [loss]), [w, late])
    assert (w.item(), late.item()) == (-2, -1)
    with pytest.raises(tfutil.Error, match="1 variable that opt does not train"):
        video.apply_gradients(opt, [(x, x)])


def test_without_var_list_a_variable_is_trained_once_it_is_unfrozen():
    w, late = torch.nn.Parameter(torch.zeros(())), torch.nn.Parameter(torch.zeros(()))
    opt = tfutil.Optimizer("T", torch.optim.SGD, 1)
    for is_trained in (False, True, False):
        late.requires_grad_(is_trained)
        video.apply_gradients(opt, video.compute_averaged_gradients(opt, [w + late]))
    assert (w.item(), late.item()) == (-3, -1)


def test_allreduce_gives_each_tower_its_own_copy():
    grad_list = [[(torch.full([2], k), f"a{k}"), (torch.tensor(-k), f"b{k}")] for k in (1.0, 2.0)]
    grads, variables = video.split_grad_list(grad_list)
    assert variables == [["a1.0", "b1.0"], ["a2.0", "b2.0"]]
    for average, value in ((True, 1.5), (False, 3)):
        first, second = video.merge_grad_list(video.allreduce_grads(grads, average), variables)
        assert first[0][0].tolist() == [value, value]
        first[1][0].zero_()
        assert second[1] == (-value, "b2.0")
    assert grads[0][0].tolist() == [1, 1]
    assert video.allreduce_grads(grads[:1], True)[0] is grads[0]


def test_allreduce_spans_ranks_with_unequal_towers(tmp_path):
    script = """
    import sys, torch, torchtfutil as tfutil
    from torchtfutil import backend, video

    tfutil.init_tf({"device": "cpu"})
    values = [[1.0], [2.0, 6.0]][tfutil.get_rank()]
    grads = [[torch.full([2], v), torch.tensor(-v).double()] for v in values]
    for average, expected in ((True, 3), (False, 9)):
        found = [[g.tolist() for g in tower] for tower in video.allreduce_grads(grads, average)]
        assert found == [[[expected] * 2, -expected]] * len(values), found
    assert grads[0][0][0] == values[0]
    video.add_summaries({"clip": torch.rand(1, 2, 2, 2, 3)})
    video.add_plot_summaries({"curve": [0.5]})
    tfutil.save_summaries(tfutil.create_summary_writer(sys.argv[1]))
    backend.save_graph(sys.argv[1], tfutil.Network("N", torch.nn.ReLU, input_shapes=[[1]]))
    assert "tensorflow" not in sys.modules
    try:
        video.allreduce_grads([[torch.ones(len(values))]], True)
    except tfutil.Error as error:
        print(error)
    """
    (tmp_path / "ranks.py").write_text(textwrap.dedent(script))
    assert (
        finish(launch(2, tmp_path / "ranks.py", tmp_path)).count("must hold alike gradients") == 2
    )


def test_reduce_tensors():
    def results(k):
        x = torch.full([k, 2], float(k))
        return {"x": x, "mean": x.mean(), "array": x.numpy(), "n": k, "no": None, "l": (x.sum(), 3)}

    for shallow in (False, True):
        got = video.reduce_tensors([results(1), results(2)], shallow)
        assert got["x"][:, 0].tolist() == got["array"][:, 0].tolist() == [1, 2, 2]
        assert (got["mean"], got["n"], got["no"], got["l"]) == (1.5, 1.5, None, (5, 3))
    alone = results(1)
    assert video.reduce_tensors([alone]) is alone


def test_the_device_setter_takes_turns_for_variables():
    choose = video.local_device_setter(2, "gpu", "/gpu:3")
    variable, weight = NodeDef(op="VariableV2"), torch.ones(1, requires_grad=True)
    ops = [variable, NodeDef(op="MatMul"), weight, weight * 2, variable]
    ops.append(NodeDef(op="MatMul", device="/device:CPU:0"))
    expected = ["cuda:0", "cuda:3", "cuda:1", "cuda:3", "cuda:0", "cpu:0"]
    assert [str(choose(op)) for op in ops] == expected
    asked = []
    with towers.device(
        video.local_device_setter(ps_strategy=lambda op: asked.append(op.name) or 0)
    ):
        tfutil.get_variable("w", [1])
    assert asked == ["w"]


def test_print_loss_info_stops_at_the_nearest_names(capsys):
    w = torch.ones(4, requires_grad=True)
    left, right = (2 * w).chunk(2)
    deep = left
    for _ in range(2000):  # too deep for recursion, with too many paths to walk each
        deep = deep + deep * 0
    losses = {"a": (deep.sum(), 1.0), "b": (right.sum() + left.sum() + w[0], 0.5)}
    with tfutil.name_scope("tower0"):
        video.print_loss_info(losses, {"w": w, "data": torch.ones(1)}, {"R": right, "L": left})
    expected = ["tower0", "  a (1.0)", "    L", "  b (0.5)", "    L", "    R", "    w"]
    assert capsys.readouterr().out.splitlines() == expected


def step_with(optimizer):
    def step(w):
        video.apply_gradients(optimizer(w), [(torch.tensor(-1.0), w)])

    return step


@pytest.mark.parametrize(
    ("loss_of", "change"),
    [
        (lambda w: w * w, lambda w: w.detach().add_(1)),
        (lambda w: w + 2, lambda w: backend.set_value(w, 2)),
        (lambda w: w + 2, step_with(lambda w: torch.optim.SGD([w], 1, fused=True))),
        (lambda w: w + 2, step_with(lambda w: tfutil.Optimizer("T", torch.optim.SGD, 1))),
    ],
)
def test_replace_read_ops_sees_current_values_or_says_so(loss_of, change):
    w, other = (tfutil.get_variable(name, initializer=1.0) for name in "wo")
    loss, unrelated = loss_of(w), other * other
    assert video.replace_read_ops(loss, [w]) is loss
    change(w)
    with pytest.raises(tfutil.Error, match=r"stale.*Pass a callable"):
        video.replace_read_ops([unrelated, loss], [w])
    fresh, same = video.replace_read_ops([lambda: loss_of(w), unrelated], [w])
    assert (fresh.item(), same is unrelated) == (4, True)
    assert video.replace_read_ops(fresh, {"w": w}) is fresh


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: video.compute_averaged_gradients(None, [x]), "opt must be an Optimizer"),
        (lambda x: video.compute_averaged_gradients(None, x), "tower_loss must be a list"),
        (lambda x: video.split_grad_list([[x]]), r"grad_list\[0\] must be a list of \(gradient"),
        (lambda x: video.merge_grad_list([[x]], [[x, x]]), r"all_vars .* \[1\], not \[2\]"),
        (lambda x: video.allreduce_grads([[x], [None]], True), "all_grads must hold tensors"),
        (lambda x: video.allreduce_grads([[x], [x[0]]], True), "all_grads must hold alike"),
        (lambda x: video.reduce_tensors([{"a": x}, {"b": x}]), "same structure.*'a'.*'b'"),
        (lambda x: video.reduce_tensors([[x], [None]]), r"\[0\] must be a tensor.*NoneType"),
        (lambda x: video.reduce_tensors([x, x[0]]), r"can be joined, but has \[2\], \[\]"),
        (lambda x: video.reduce_tensors([[(x, 1)], [(x, 2)]], True), "same weight"),
        (lambda x: video.local_device_setter(ps_strategy=1), "ps_strategy must be callable"),
        (lambda x: video.print_loss_info({"a": x}), r"losses\['a'\] must be a pair"),
    ],
)
def test_mistakes_name_the_argument(call, message):
    with pytest.raises(tfutil.Error, match=message):
        call(torch.ones(2))
