"""Drawing on a GPU gives what a CPU gives."""

import pytest
import torch
from drawn_networks import assert_same_picture, plain_module, styled_module
from support import FIXTURES, assert_close, fixture_network

import torchtfutil as tfutil

NETWORKS = {
    "source": (lambda: fixture_network("styled"), [0, 1]),
    "no mapping": (lambda: fixture_network("growing"), None),
    "module": (lambda: styled_module(tinted=True), [0, 2]),
    "class numbers": (plain_module, 1),
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_pictures_films_and_directions(gpu, kind):
    def results(net):
        found = tfutil.find_directions(net, 2, samples=200, classes=classes)
        moved = tfutil.walk(net, 3, found, 0, 1.5, classes=classes)
        film = tfutil.interpolate(net, [1, 2], 2, classes=classes)
        return found, [
            *tfutil.generate(net, 4, classes=classes),
            *tfutil.generate(net, moved),
            *film,
        ]

    build, classes = NETWORKS[kind]
    net = build()
    (found, pictures), (on_gpu, drawn) = results(net), results(net.to(gpu))
    assert_close(on_gpu.components, found.components, 1e-3)
    for got, expected in zip(drawn, pictures, strict=True):
        assert_same_picture(got, expected)


def test_noise(gpu):
    net, path = styled_module(tinted=True), FIXTURES / "latents_v1.npz"

    def pictures():
        return [*tfutil.interpolate(net, path, 2), *tfutil.generate(net, path, noise="none")]

    on_cpu = pictures()
    net.to(gpu)
    for got, expected in zip(pictures(), on_cpu, strict=True):
        assert_same_picture(got, expected)
    noisy, state = (
        plain_module(chance="normal").to(gpu),
        torch.get_device_module(gpu).get_rng_state(),
    )
    assert_same_picture(*tfutil.generate(noisy, [3, 3], classes=0))
    tfutil.generate(noisy, 3, classes=0, noise="none")
    assert torch.equal(state, torch.get_device_module(gpu).get_rng_state())
