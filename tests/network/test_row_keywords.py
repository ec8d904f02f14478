"""Keywords of `run` with one value for each row."""

import numpy as np
import pytest
import torch
from graph_support import constant, dims, node, placeholder, text_graph
from support import assert_close, legacy_pickle, randn

import torchtfutil as tfutil

SOURCE = """
def build(x, gain=1.0):
    x.set_shape([None, 3])
    return x * gain
"""


def wrapped(function):
    return tfutil.Network("N", function, input_shapes=[[None, 3]])


def graph(folder, *shape):
    sizes = f"shape {{ {dims(*shape)} }}" if shape != (...,) else "shape { unknown_rank: true }"
    default = constant("one", [1], *[1] * (0 if shape == (...,) else len(shape)))
    gain = node("gain", "PlaceholderWithDefault", "one", dtype="type: DT_FLOAT", shape=sizes)
    nodes = placeholder("x", None, 3), default, gain, node("y", "Mul", "x", "gain")
    return tfutil.load_graph(text_graph(folder, *nodes), inputs=["x"], outputs=["y"])


@pytest.fixture(params=["source", "graph", "module"])
def scaled(request, tmp_path):
    """`x * gain`, where `gain` may have any shape."""
    if request.param == "module":
        return wrapped(lambda x, gain=1.0: x * torch.as_tensor(gain, dtype=x.dtype))
    return graph(tmp_path, ...) if request.param == "graph" else tfutil.load(legacy_pickle(SOURCE))


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("minibatch_size", [None, 3])  # as many as there are features
def test_each_row_gets_its_value(scaled, rows, minibatch_size):
    x, gains = randn(rows, 3), randn(rows, seed=1)
    for gain in (gains, gains.tolist(), torch.tensor(gains), gains[:, None]):
        assert_close(scaled.run(x, gain=gain, minibatch_size=minibatch_size), x * gains[:, None])
    assert_close(scaled.run(x, gain=x, minibatch_size=minibatch_size), x * x)


def test_a_length_that_is_the_batchs_by_chance(scaled):
    x, gain = randn(3, 3), randn(3, seed=1)
    with pytest.raises(tfutil.Error, match=r"per_row=\['gain'\] for the first, or per_row=\[\]"):
        scaled.run(x, gain=gain)
    assert_close(scaled.run(x, gain=gain, per_row=["gain"], minibatch_size=2), x * gain[:, None])
    assert_close(scaled.run(x, gain=gain, per_row=[], minibatch_size=2), x * gain)
    assert_close(scaled.run(x[:2], gain=gain), x[:2] * gain)


def test_a_placeholders_shape_settles_it(tmp_path):
    x, gain = randn(3, 3), randn(3, seed=1)
    assert_close(graph(tmp_path).run(x, gain=gain), x * gain[:, None])
    assert_close(graph(tmp_path, None).run(x, gain=gain, minibatch_size=2), x * gain)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w=None: x if w is None else x @ w,
        lambda x, w=None: x if w is None else x * w.sum(),
        lambda x, w=None: x if w is None else x * w[0] + w[1],
        lambda x, w=None: x if w is None else x[:, w.argsort()],
        lambda x, w=None: x if w is None else x * w[:, None],
        lambda x, w=None: x if w is None else torch.stack(list(map(torch.mul, x, w))),
        lambda x, w=None: x if w is None else torch.stack([y * w[i] for i, y in enumerate(x)]),
    ],
)
@pytest.mark.parametrize("minibatch_size", [1, 2])
def test_minibatches_give_what_one_call_gives(function, minibatch_size):
    x, w = torch.tensor(randn(3, 3)), torch.tensor(randn(3, seed=1))
    assert_close(wrapped(function).run(x, w=w, minibatch_size=minibatch_size), function(x, w))


def test_several_keywords_each_in_its_own_form():
    def function(x, power=1, shifts=None, weights=None):
        y = x ** int(power)
        return y if shifts is None else (y + shifts[0].view(-1, 1)) * weights.sum()

    x, powers, shift, weights = randn(4, 3), np.array([1, 2, 2, 3]), randn(4), np.arange(4.0)
    got = wrapped(function).run(x, power=powers, shifts=[shift], weights=weights, minibatch_size=3)
    assert_close(got, (x ** powers[:, None] + shift[:, None]) * 6)


@pytest.mark.parametrize("rows", [2, 4, 5])  # it has 2 layers of 4 styles
def test_truncation(styled, rows):
    z, psi = randn(rows, 5), np.linspace(-1, 1, rows)
    kwargs = {"randomize_noise": False, "per_row": ["truncation_psi"] if rows == 4 else None}
    got = styled.run(z, None, truncation_psi=psi, minibatch_size=3, **kwargs)
    for i in range(rows):
        alone = styled(z[i : i + 1], None, truncation_psi=psi[i], randomize_noise=False)
        assert_close(got[i : i + 1], alone)


def test_trying_changes_neither_variables_nor_random_numbers(styled):
    results = []
    for net, extra in ((styled.clone(), {}), (styled, {"truncation_psi": np.ones(3)})):
        torch.manual_seed(0)
        images = net.run(randn(3, 5), None, is_training=True, **extra)
        results.append((images, net.vars["centre"]))
    for pair in zip(*results, strict=True):
        assert_close(*pair, 0)


def test_a_form_that_tracing_settles_costs_no_call(styled):
    seen = []
    styled.register_forward_hook(lambda _net, _inputs, images: seen.append(len(images)))
    styled.run(randn(3, 5), None, truncation_psi=[0.5, 0.5, 1.0])
    assert seen == [2, 1]


def test_trying_leaves_a_modules_attributes_and_buffers():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.rows = 0, torch.nn.Buffer(torch.tensor(0))

        def forward(self, x, gain=None):
            if gain is not None:
                self.calls, self.rows = self.calls + 1, self.rows + len(x)
            return x if gain is None else x * gain[:, None]

    net = wrapped(Counter)
    net.run(randn(5, 3), gain=torch.ones(5), minibatch_size=3)
    assert (net.module.calls, net.module.rows) == (2, 5)


@pytest.mark.parametrize("per_row", [None, ["items"]])
@pytest.mark.parametrize("items", [["a", "bb", "ccc"], [[1], [], [2, 3]], list(np.eye(3)[:, :2])])
def test_a_list_of_anything(items, per_row):
    def function(x, items=("a",) * 4):
        return torch.stack([y * len(repr(each)) for y, each in zip(x, items, strict=False)])

    x = torch.tensor(randn(3, 3))
    got = wrapped(function).run(x, items=items, per_row=per_row, minibatch_size=2)
    assert_close(got, function(x, items))


@pytest.mark.parametrize("rows", [2, 3, 4, 5])
def test_two_lists_in_one_loop_and_a_pair_beside_them(rows):
    def function(x, a=(1,) * 4, b=(0,) * 4, pair=(0, 0)):
        return torch.stack([y * i + j for y, i, j in zip(x, a, b, strict=False)]) + pair[1]

    x, kwargs = torch.tensor(randn(rows, 3)), {"a": [*range(rows)], "b": [*range(rows)]}
    got = wrapped(function).run(x, **kwargs, pair=[3, 4], minibatch_size=1)
    assert_close(got, function(x, **kwargs, pair=[3, 4]))


@pytest.mark.parametrize("join", [tuple, torch.stack])
def test_a_list_that_chooses_outputs_goes_whole(join):
    def function(x, powers=(1, 2)):
        return {"all": join([x**power for power in powers])}

    x = torch.tensor(randn(2, 3))
    got = wrapped(function).run(x, powers=[2, 3], minibatch_size=1)
    assert_close(np.stack(got["all"]), torch.stack([x**2, x**3]))


def test_a_tuple_is_a_setting_if_it_can_be(scaled):
    x, gain = randn(3, 3), (1.0, 2.0, 3.0)
    assert_close(scaled.run(x, gain=gain), x * gain)
    assert_close(scaled.run(x[:2], gain=gain[:2]), x[:2] * [[1], [2]])


def test_a_single_rows_array_becomes_a_tensor_too():
    net, x = wrapped(lambda x, mask=None: x if mask is None else x.where(mask, 0)), randn(1, 3)
    assert_close(net.run(x, mask=x > 0), x.clip(0))


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"gain": [1, 2], "per_row": ["gain"]}, "one value for each of 4 rows"),
        ({"gain": [1, 2], "per_row": ["gian"]}, "'gian' is none"),
        ({"gain": np.ones(5)}, "5"),
    ],
)
def test_bad_keywords(kwargs, message):
    with pytest.raises(tfutil.Error, match=message):
        tfutil.load(legacy_pickle(SOURCE)).run(randn(4, 3), **kwargs)
