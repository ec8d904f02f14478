import math

import numpy as np
import pytest
import torch
from support import read_events
from torch_networks import Classifier

import torchtfutil as tfutil


def test_tensorboard_reads_the_averages_of_each_period(tmp_path):
    writer = tfutil.create_summary_writer(tmp_path)
    for value in (torch.tensor([[1, 2, 3]]), 4, np.array([5.0, 6.0]), [7], torch.zeros(0)):
        assert tfutil.autosummary("Loss/é", value) is value
    for value in (torch.tensor([100, math.nan]), math.inf, np.array([100, -math.inf])):
        tfutil.autosummary("Loss/é", value)
        tfutil.autosummary("never finite", value)
    tfutil.finalize_autosummaries()
    tfutil.autosummary("half", torch.full([4], 60000, dtype=torch.float16))
    tfutil.save_summaries(writer, 10)
    tfutil.autosummary("Loss/é", torch.tensor([True, False]))
    tfutil.save_summaries(writer, torch.tensor(20))
    events = read_events(tmp_path)
    got = {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }
    assert got == {"Loss/é": [(10, 4), (20, 0.5)], "half": [(10, 60000)]}


def test_autosummary_keeps_the_gradient_and_never_reads_the_device():
    x = torch.ones(2, requires_grad=True)
    tfutil.autosummary("x", 3 * x).sum().backward()
    assert x.grad.tolist() == [3, 3]
    with tfutil.create_session():  # a meta tensor has no values, so any read would raise
        assert tfutil.autosummary("x", torch.ones(2, device="meta")).is_meta
    assert tfutil.save_summaries(None) == {"x": 3}


def test_weight_histograms(styled, tmp_path):
    module = tfutil.Network("C", Classifier, input_shapes=[[None, 3]])
    module.set_var("head.bias", [math.nan, 5])
    styled.components.synthesis.setup_weight_histograms()
    module.setup_weight_histograms("Title")
    tfutil.save_summaries(tfutil.create_summary_writer(tmp_path), 1)
    events = read_events(tmp_path)
    assert len(events.Tags()["histograms"]) == 5 + 6
    for tag, values in {
        "Painter_toplevel/start": styled.get_var("Painter/start"),
        "Painter_weight/Block0": styled.get_var("Painter/Block0/weight"),
        "Title_bias/head": np.array([5]),
    }.items():
        histogram = events.Histograms(tag)[0].histogram_value
        assert (histogram.num, histogram.max) == (values.size, values.max())


def test_mistakes_lose_nothing():
    tfutil.autosummary("x", 1)
    with pytest.raises(tfutil.Error, match="name first"):
        tfutil.autosummary(1.0, "x")
    with pytest.raises(tfutil.Error, match="must hold numbers"):
        tfutil.autosummary("x", "text")
    with pytest.raises(tfutil.Error, match="create_summary_writer"):
        tfutil.save_summaries("folder")
    assert tfutil.save_summaries(None) == {"x": 1}


def test_passthru_and_condition():
    x = torch.tensor([1.0, 3.0])
    for value in (x, 2.0):
        assert tfutil.autosummary("a", value, passthru="other") == "other"
        for never in (False, torch.tensor(False)):
            tfutil.autosummary("a", value * 10, condition=never)
            tfutil.autosummary("b", value, condition=never)
    assert tfutil.save_summaries(None) == {"a": 2}
