"""The video helpers on a GPU give what a CPU gives."""

import copy

import pytest
import torch
from support import assert_close

from torchtfutil import towers, video


@pytest.mark.parametrize("kind", ["gpu", "mps"])
def test_tensors_and_summaries(request, kind):
    frames, cell = torch.rand(2, 3, 4, 5, 3), torch.nn.GRUCell(3, 2)

    def results(device):
        x = frames.to(device)
        video.add_summaries({"frames": x, "loss": x[0, 0, 0, 0, 0]})
        video.add_plot_summaries({"curve": x[0, 0, 0, 0]})
        summaries = [each() for each in towers.get_collection(towers.GraphKeys.SUMMARIES)]
        return summaries, [
            video.tensor_to_clip(x),
            video.flow_to_rgb(x[..., :2]),
            video.pixel_distribution(3 * x[:, 0, 0, 0, :2], 4, 4),
            *video.static_rnn(copy.deepcopy(cell).to(device), x[0, 0]),
            video.reduce_tensors([x[0, 0, 0, 0, 0], x[1, 0, 0, 0, 0]]),
            video.reduce_tensors([(9 * x[i, 0, 0, 0, 0]).long() for i in range(2)]),
        ]

    (summaries, got), (wanted, expected) = results(request.getfixturevalue(kind)), results("cpu")
    assert summaries == wanted != []
    for pair in zip(got, expected, strict=True):
        assert_close(pair[0].cpu(), pair[1])
