import numpy as np
import pytest
import torch
from support import assert_close, load_source, randn

import torchtfutil as tfutil


def test_list_layers(critic):
    summary = [(name, y.shape, [v.shape for v in held]) for name, y, held in critic.list_layers()]
    assert summary == [
        ("images_in", [None, 3, 8, 12], []),
        ("Look", [None, 4, 4, 6], [(3, 3, 3, 4), (4,)]),
        ("Spread", [None], []),
        ("Score", [None, 2], [(24, 2)]),
        ("scores_out", [None, 1], []),
        ("rest", [None, 1], []),
    ]


def test_print_layers(styled, capsys):
    styled.print_layers("[bold]\x1b", hide_layers_with_no_params=True)
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.strip(" ─")]
    assert [row[:2] for row in rows] == [
        ["[bold]\\x1b", "Params"],
        ["Mapper/Dense", "28"],
        ["Painter/start", "24"],
        ["Painter/Block0", "148"],
        ["Painter/Block1", "111"],
        ["Total", "311"],
    ]


def test_activations_inside_a_component_are_differentiable(styled):
    z, labels = torch.randn(2, 5, requires_grad=True), torch.randn(2, 2)
    found = styled.get_activations(z, labels, layers=["Mapper/Dense", "images_out", "latents_in"])
    expected = torch.tanh(torch.cat([z, labels], 1) @ styled.vars["Mapper/Dense/weight"])
    assert_close(found["Mapper/Dense"], expected)
    assert found["images_out"].shape == (2, 3, 8, 12)
    assert torch.autograd.grad(found["Mapper/Dense"].sum(), z)[0].abs().min() > 0


def test_activations_inside_a_branch(growing):
    z = randn(2, 6)
    with pytest.warns(tfutil.NetworkWarning, match="no place"):
        half = growing.clone_and_update(kwargs={"last": 1}, func="growing.part")
    found = growing.get_activations(z, None, layers=["Stage1", "Stage1/Mix"])
    for value in found.values():
        assert_close(value.detach().numpy(), half.run(z)[0])
    growing.set_var("lod", np.float32(2))
    with pytest.raises(tfutil.Error, match="Stage1/Mix of N is not computed"):
        growing.get_activations(z, None, layers="Stage1/Mix")
    with pytest.raises(tfutil.Error, match=r"no layer 'Stage1/mix'.*'Stage1/Mix'"):
        growing.get_activations(z, None, layers="Stage1/mix")


def test_a_repeated_scope_is_refused_where_its_number_would_mislead():
    body = """
        for _ in range(2 if kwargs.get('is_template_graph') else kwargs.get('times', 2)):
            with tf.name_scope('Up'):
                x = 2 * x
        return x
    """
    net = load_source(body)
    assert net.get_activations(np.ones([1, 3]), layers="Up_1")["Up_1"][0, 0] == 4
    with pytest.raises(tfutil.Error, match="numbers them differently"):
        net.get_activations(np.ones([1, 3]), layers="Up", times=1)
