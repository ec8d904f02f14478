"""Whole networks against TensorFlow: pickles recorded with 1.15, and the same sources live."""

import copy
import io
import pickle

import pytest
import torch
from support import (
    FIXTURES,
    assert_matches,
    assert_parity,
    assert_same_variables,
    fixture_arrays,
    fixture_network,
)

import torchtfutil as tfutil

CASES = ["growing", "critic", "styled_v3", "styled", "styled_v5"]


def through_file(net, folder):
    tfutil.save(net, folder / "net.safetensors")
    return tfutil.load(folder / "net.safetensors")


COPIES = {
    "file": through_file,
    "pickle": lambda net, _: pickle.loads(pickle.dumps(net)),
    "pickle and load": lambda net, _: tfutil.load(io.BytesIO(pickle.dumps(net))),
    "deepcopy": lambda net, _: copy.deepcopy(net),
    "clone": lambda net, _: net.clone(),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("trust", [False, True])
def test_matches_tensorflow_1_15(case, trust):
    assert_matches(tfutil.load(FIXTURES / f"{case}.pkl", trust=trust), fixture_arrays(case))


@pytest.mark.parametrize("case", ["growing", "styled"])
@pytest.mark.parametrize("way", COPIES)
def test_copies_lose_nothing_and_share_nothing(case, way, tmp_path):
    net = fixture_network(case)
    twin = COPIES[way](net, tmp_path)
    assert_same_variables(net, twin)
    assert (twin.name, twin.static_kwargs) == (net.name, net.static_kwargs)
    net.reset_vars()
    assert_matches(twin, fixture_arrays(case))


def test_the_module_alone_can_be_copied_and_saved(styled):
    inputs = torch.randn(2, 5), torch.randn(2, 2)
    expected = styled(*inputs, randomize_noise=False)
    file = io.BytesIO()
    torch.save(styled.module, file)
    file.seek(0)
    twins = copy.deepcopy(styled.module), torch.load(file, weights_only=False)
    styled.reset_vars()
    for twin in twins:
        assert torch.equal(twin(*inputs, randomize_noise=False), expected)


@pytest.mark.parametrize(
    ("func", "shapes", "static"),
    [
        ("generator", [(1, 6), (1, 3)], {"label_size": 3, "stages": 2}),
        ("part", [(2, 4, 3, 5)], {"first": 1, "latent_size": [None, 4, 3, 5]}),
        ("discriminator", [(6, 3, 8, 12)], {"group": 3}),
    ],
)
def test_matches_tensorflow_cpu(func, shapes, static):
    source = (FIXTURES.parent / "networks/growing.py").read_text()
    assert_parity(source, func, shapes, static=static, version=2)
