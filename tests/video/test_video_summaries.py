import io
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from support import read_events
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.util.tensor_util import make_ndarray

import torchtfutil as tfutil
from torchtfutil import towers, video


@pytest.fixture
def saved(tmp_path_factory):
    def save(**options):
        folder = tmp_path_factory.mktemp("log")
        tfutil.save_summaries(tfutil.create_summary_writer(folder), 7, **options)
        return read_events(folder)

    return save


def tags(events):
    return {tag for kind in ("scalars", "images", "tensors") for tag in events.Tags()[kind]}


def frames(encoded, mode="RGB"):
    file = Image.open(io.BytesIO(encoded))
    return np.stack([np.array(each.convert(mode)) for each in ImageSequence.Iterator(file)])


def test_add_summaries_chooses_by_rank_and_keeps_copies(saved):
    clips, images = torch.rand(9, 3, 2, 2, 3), torch.randint(256, [4, 5, 6, 1], dtype=torch.uint8)
    clip, picture = video.tensor_to_clip(clips[:8]).numpy(), images[2, ..., 0].tolist()
    loss = torch.tensor(2.5, requires_grad=True)
    skipped = {"vector": torch.ones(3), "maps": torch.ones(1, 2, 2, 2, 5)}
    video.add_summaries({"loss": loss * 0})
    with pytest.warns(tfutil.NetworkWarning, match="No summary.*(vector|maps)") as caught:
        video.add_summaries({"loss": loss, "gen/clips": clips, "images": images, **skipped})
    assert len(caught) == 2
    video.add_summaries({"number": 1.0, "array": np.array(2)})
    tfutil.set_vars({loss: 0, clips: 0 * clips, images: 0 * images})
    events = saved()
    pictures = {f"images/images/image/{index}" for index in range(3)}
    assert tags(events) == {
        "loss/loss",
        "number/number",
        "array/array",
        "gen/gen/clips/gif/0",
        *pictures,
    }
    assert [(each.step, each.value) for each in events.Scalars("loss/loss")] == [(7, 2.5)]
    png = events.Images("images/images/image/2")[0].encoded_image_string
    assert frames(png, "L")[0].tolist() == picture
    gif = events.Images("gen/gen/clips/gif/0")[0].encoded_image_string
    np.testing.assert_array_equal(frames(gif), clip)
    assert {"loop": 0, "duration": 250}.items() <= Image.open(io.BytesIO(gif)).info.items()
    assert tags(saved()) == set()


def test_images_and_curves_equal_tensorflows(saved):
    from real_tensorflow import v1 as tf
    from tensorboard.plugins.pr_curve.summary import raw_data_op

    x, y, images = np.linspace(0, 1, 200), np.random.rand(200), np.random.rand(4, 3, 5, 3)
    with tf.Graph().as_default(), tf.Session():
        curve = raw_data_op("c", *np.ones([4, 200]), y[::-1], x[::-1], 200, "Title", "About")
        with tf.name_scope("i"):
            pictures = tf.summary.image("i", tf.image.convert_image_dtype(images, tf.uint8, True))
        curve, pictures = (Summary.FromString(each.eval()).value for each in (curve, pictures))
    (ours,) = Summary.FromString(tfutil.run(video.plot_summary("c", x, y, "Title", "About"))).value
    assert (ours.tag, ours.metadata) == (curve[0].tag, curve[0].metadata)
    np.testing.assert_array_equal(make_ndarray(ours.tensor), make_ndarray(curve[0].tensor))
    video.add_image_summaries({"i": images})
    events = saved()
    assert events.Tags()["images"] == [each.tag for each in pictures]
    for each in pictures:
        got = events.Images(each.tag)[0].encoded_image_string
        np.testing.assert_array_equal(frames(got), frames(each.image.encoded_image_string))


def test_plots(saved):
    video.add_plot_and_scalar_summaries({"psnr": torch.tensor([30.0, 20.0, 10.0])}, x_offset=2)
    video.add_plot_summaries({"ssim": [0.9, 0.8]})
    video.add_plot_image_summaries({"rising": [0, 1]})
    events = saved()
    curves = {"psnr/psnr/pr_curves", "ssim/ssim/pr_curves"}
    assert tags(events) == {"psnr/psnr", "psnr/psnr/plot", "rising/rising/image", *curves}
    assert events.Scalars("psnr/psnr")[0].value == 20
    rows = make_ndarray(events.Tensors("psnr/psnr/pr_curves")[0].tensor_proto)
    assert rows[4:].tolist() == [[10, 20, 30], [4, 3, 2]]
    png = events.Images("rising/rising/image")[0].encoded_image_string
    for encoded, slope in ((png, -1), (video.plot_buf([1, 0]), 1)):
        picture = frames(encoded)[0].astype(int)
        assert picture.shape == (300, 300, 3)
        line = np.nonzero(picture[..., 2] > picture[..., 0] + 50)  # the only blue
        assert np.corrcoef(*line)[0, 1] * slope > 0.99


def test_only_plot_images_need_matplotlib(saved, monkeypatch):
    for name in ("matplotlib", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(tfutil.Error, match="`plot` extra"):
        video.add_plot_image_summaries({"a": [1, 2]})
    video.add_plot_summaries({"a": [1, 2]})
    assert tags(saved()) == {"a/a/pr_curves"}


def test_collections_and_towers_choose_what_is_written(saved):
    for index in range(2):
        with towers.TrainTowerContext(f"t{index}", index=index, total=2):
            video.add_summaries({"s": torch.tensor(1), "i": torch.ones(1, 1, 1, 1)})
    with towers.TowerContext("p", False):
        video.add_scalar_summaries({"s": (2.0, 0.1)}, [video.EVAL_SUMMARIES])
    tfutil.autosummary("mean", 1)
    listed = [each.name for each in towers.get_collection(towers.GraphKeys.SUMMARIES)]
    assert listed == ["t0/s/s", "t0/i/i/image"]
    assert tags(saved(collections=video.EVAL_SUMMARIES)) == {"p/s/s"}
    assert tags(saved()) == {"mean", "t0/s/s", "t0/i/i/image/0"}
    assert tags(saved(collections=[video.IMAGE_SUMMARIES])) == {"t1/i/i/image/0"}


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_tensors_in_a_summary_become_gifs(mode):
    clips = np.random.randint(0, 256, [2, 3, 4, 5, len(mode)], np.uint8)
    if "A" in mode:
        clips[..., -1] = 255 * (clips[..., -1] > 60)
    summary = Summary.FromString(video.tensor_summary("clips", clips)())
    summary.value.add(tag="loss", simple_value=3)
    gif, scalar = video.convert_tensor_to_gif_summary(summary.SerializeToString()).value
    assert (gif.tag, gif.image.height, gif.image.width, scalar.simple_value) == ("clips", 4, 10, 3)
    expected = np.concatenate(clips, 2)
    got = frames(gif.image.encoded_image_string, mode).reshape(expected.shape)
    if "A" in mode:
        got, expected = (each * (each[..., -1:] > 0) for each in (got, expected))
    np.testing.assert_array_equal(got, expected)


def test_mistakes_add_nothing(saved):
    good, convert = torch.ones(1, 1, 1, 1), video.convert_tensor_to_gif_summary
    for call, message in (
        (
            lambda: video.add_scalar_summaries({"a": 1, "b": [1]}),
            r"metrics\['b'\] must be a scalar",
        ),
        (lambda: video.add_gif_summaries({"a": good, "b": good[0]}), r"outputs\['b'\] must be of"),
        (lambda: video.add_image_summaries([good]), "outputs must be a dict"),
        (lambda: video.add_image_summaries({"a": good}, collections=3), "collections must be"),
        (lambda: video.add_plot_summaries({"a": good}), r"metrics\['a'\] must be a vector"),
        (lambda: video.plot_summary("a", [1], [1, 2]), "x and y must be equally long"),
        (lambda: convert(b"\xff"), "summ must be a Summary"),
        (lambda: convert(video.tensor_summary("a", good[0], [])), "4-D or 5-D"),
        (lambda: convert(video.tensor_summary("a", torch.ones(1, 1, 1, 5), [])), "4 channels"),
    ):
        with pytest.raises(tfutil.Error, match=message):
            call()
    assert tags(saved()) == set()


def test_the_example_learns_and_writes_every_kind(tmp_path, monkeypatch):
    example = runpy.run_path(str(Path(__file__).parents[2] / "scripts/example_video.py"))
    monkeypatch.setattr(example["backend"], "tied_session", lambda: None)  # it would outlast this
    example["main"](tmp_path, steps=19)
    events = read_events(tmp_path)
    losses = [each.value for each in events.Scalars("Loss/train")]
    assert losses[-1] < 0.8 * losses[0]
    assert len(frames(events.Images("clips/clips/gif/0")[-1].encoded_image_string)) == 7
    assert {"frames/frames/image/0", "explained_variance/pr_curves"} <= tags(events)
    assert "Predictor/cell/weight_hh" in [node.name for node in events.Graph().node]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("shape", [(2, 4, 6), (2, 2, 4, 6), (2, 2, 4, 6, 2)])
def test_channels_may_come_before_the_height(shape, channels, saved):
    axis = min(len(shape), 4)
    x = torch.rand(*shape[:axis], channels, *shape[axis:])
    for add in (video.add_image_summaries, video.add_gif_summaries):
        add({"last": x, "first": x.movedim(axis, axis - 2)})
    events = saved()
    for end in ("image/1", "gif/0"):
        first, last = (events.Images(f"{k}/{k}/{end}")[0] for k in ("first", "last"))
        assert first.encoded_image_string == last.encoded_image_string


def test_a_layout_in_doubt_is_refused():
    with pytest.raises(tfutil.Error, match="thin pictures or 3 x 3 feature maps"):
        video.add_image_summaries({"x": torch.ones(2, 3, 3, 16)})
    with pytest.warns(tfutil.NetworkWarning, match=r"No summary.*\[2, 3, 3, 16\]"):
        video.add_summaries({"x": torch.ones(2, 3, 3, 16)})
