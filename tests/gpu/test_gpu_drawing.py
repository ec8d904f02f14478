"""Drawing on a GPU gives what a CPU gives."""

import numpy as np
import pytest
import torch
from drawn_networks import Styled, assert_same_picture, plain_module, styled_module
from support import FIXTURES, assert_close, fixture_network

import torchtfutil as tfutil

NETWORKS = {
    "source": (lambda: fixture_network("styled"), [0, 1]),
    "no mapping": (lambda: fixture_network("growing"), None),
    "module": (lambda: styled_module(tinted=True), [0, 2]),
    "class numbers": (plain_module, 1),
}


@pytest.mark.parametrize(
    ("kind", "device_kind"),
    [*((each, "gpu") for each in NETWORKS), ("module", "mps"), ("class numbers", "mps")],
)
def test_pictures_films_and_directions(request, kind, device_kind):
    gpu = request.getfixturevalue(device_kind)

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


class Unsteady(Styled):
    """No seed fixes its rounding, as none fixes the order of a GPU's float16 sums."""

    random = np.random.RandomState(0)

    def __init__(self, tinted=False, drops=False, spread=0.004):
        super().__init__(tinted)
        self.drops, self.spread = drops, spread

    def forward(self, z, labels, randomize_noise=True):
        x = super().forward(z, labels, 1, 0, randomize_noise)
        rounding = torch.tensor(self.random.normal(0, self.spread, x.shape), dtype=x.dtype)
        return torch.dropout(x, 0.5, self.drops) + rounding.to(x.device)


def test_rounding_that_differs_between_calls_is_taken_for_no_noise_and_no_label(gpu):
    def build(**options):
        return tfutil.Network("U", Unsteady, input_shapes=[[None, 5], [None, 3]], **options).to(gpu)

    for tinted in (False, True):
        painter = tfutil.Painter(build(tinted=tinted))
        assert (painter.has_w, painter.labels_pass_w) == (True, tinted)
    tfutil.generate(build(), 0, classes=0, noise="none")
    for net in (build(drops=True), build(spread=0.2)):
        with pytest.raises(tfutil.Error, match="as dropout does"):
            tfutil.generate(net, 0, classes=0, noise="none")
    assert tfutil.Painter(build(tinted=True, spread=0.2)).labels_pass_w
