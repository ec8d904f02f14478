"""One output of a network is differentiated by another, as in a path-length penalty."""

import pytest
import torch
from support import assert_close, assert_gradients_close, load_source, randn

import torchtfutil as tfutil

SOURCE = """
import tensorflow as tf, dnnlib.tflib as tflib

def layer(x, **kwargs):
    x.set_shape([None, 3])
    return tf.sin(x @ tf.get_variable('w', [3, 3], initializer=tf.initializers.random_normal()))

def generator(z, components=None, **kwargs):
    z.set_shape([None, 3])
    if 'mapping' not in components:
        components.mapping = tflib.Network('mapping', layer)
        components.synthesis = tflib.Network('synthesis', layer)
    latents = tf.transpose(tf.transpose(components.mapping.get_output_for(z)) * 2)
    return components.synthesis.get_output_for(latents * 3), latents

def penalty(z, components=None, **kwargs):
    z.set_shape([None, 3])
    if 'G' not in components:
        components.G = tflib.Network('G', generator)
    images, latents = components.G.get_output_for(z)
    w = components.G.components.mapping.trainables['w']
    by_latents, by_weight = tf.gradients(images, [latents, w])
    return by_latents, z @ by_weight
"""


@pytest.fixture
def network(tmp_path, monkeypatch):
    (tmp_path / "linked_source.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name: tfutil.Network("N", f"linked_source.{name}").to("cpu")


def by_hand(z, weights):
    latents = torch.sin(z @ weights[0]) * 2
    return torch.sin(latents * 3 @ weights[1]), latents


def slopes(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("way", ["get_output_for", "module"])
def test_on_torch_tensors(network, way):
    net, z = network("generator"), torch.tensor(randn(4, 3))
    weights = list(net.trainables.values())
    got, expected = slopes(*getattr(net, way)(z)), slopes(*by_hand(z, weights))
    assert_close(got, expected)
    assert_gradients_close(
        *(torch.autograd.grad(g.square().sum(), weights) for g in (got, expected))
    )


def test_in_stored_source_across_components(network):
    net, z = network("penalty"), torch.tensor(randn(4, 3))
    weights = list(net.trainables.values())
    images, latents = by_hand(z, weights)
    expected = slopes(images, latents), z @ slopes(images, weights[0])
    for y, ours, theirs in zip(net(z), net.run(z.numpy()), expected, strict=True):
        assert_close(y, theirs)
        assert_close(ours, theirs)
        second = (torch.autograd.grad(g.square().sum(), weights, None, True) for g in (y, theirs))
        assert_gradients_close(*second)


def test_linked_outputs_share_no_memory():
    body = "h = tf.identity(tf.get_variable('w', [1, 3]))\nreturn h, h, tf.identity(h), x, x * h"
    net = load_source(body, variables=[("w", randn(1, 3))])
    x = torch.ones(1, 3)
    assert len({y.data_ptr() for y in (*net.module(x), x, net.vars["w"])}) == 7
