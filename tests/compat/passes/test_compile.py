"""`Network.compile`. Dynamo captures the graph; the backend here needs no compiler."""

import pytest
import torch
from support import assert_close, fixture_network, randn
from torch_networks import Classifier

import torchtfutil as tfutil


@pytest.mark.parametrize(
    ("name", "variable", "kwargs"),
    [
        ("styled", "contrast", {"randomize_noise": False}),
        ("growing", "lod", {}),
        ("critic", None, {}),
    ],
)
def test_a_network_is_one_graph_and_sees_changes(name, variable, kwargs):
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    net = fixture_network(name).compile(backend=backend)
    inputs = [randn(4, *shape[1:]) for shape in net.input_shapes]
    for turn in range(2):
        plain = net.clone().use_passes(False)
        pairs = (each.run(*inputs, return_as_list=True, **kwargs) for each in (net, plain))
        for got, expected in zip(*pairs, strict=True):
            assert_close(got, expected)
        assert turn or len(graphs) == 1
        if variable:
            net.set_var(variable, 1.5)
    assert net(*inputs, return_as_list=True)[0].requires_grad


def test_torch_compile_of_the_module_stays_right(growing):
    inputs = [torch.tensor(randn(2, *shape[1:])) for shape in growing.input_shapes]
    graphs = []
    compiled = torch.compile(growing.module, backend=lambda graph, _: graphs.append(graph) or graph)
    for lod in (0, 1.5):
        growing.set_var("lod", lod)
        assert_close(compiled(*inputs).numpy(force=True), growing.run(*inputs))
    assert not graphs  # such as pieces of the tracer or of the kernels


def test_a_torch_network_is_pointed_to_torch():
    with pytest.raises(tfutil.Error, match=r"module\.compile"):
        tfutil.Network("N", Classifier, input_shapes=[[None, 3]]).compile()
