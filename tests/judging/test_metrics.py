"""The metrics against their definitions, worked out in NumPy."""

import json

import numpy as np
import PIL.Image
import pytest
import torch
from judge_support import WEIGHT, metric_pickle, pixels, plain_features
from support import FIXTURES, assert_close, finish, launch, randn
from torch import nn

import torchtfutil as tfutil
from torchtfutil.judging import feature_distances, metric_kinds

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:FID comes out too high")


def plain_fid(a, b):
    first, second = np.cov(a, rowvar=False), np.cov(b, rowvar=False)
    roots = np.sqrt(np.linalg.eigvals(first @ second).real.clip(0))
    return np.square(a.mean(0) - b.mean(0)).sum() + np.trace(first + second) - 2 * roots.sum()


def plain_kid(a, b):
    def mean(x, y):
        pairs = ((i, j) for i in range(len(x)) for j in range(len(y)) if x is not y or i != j)
        return np.mean([(x[i] @ y[j] / len(x[i]) + 1) ** 3 for i, j in pairs])

    return mean(a, a) + mean(b, b) - 2 * mean(a, b)


def plain_share(of, within):
    radii = np.sort(np.linalg.norm(within[:, None] - within, axis=2))[:, 3]
    return (np.linalg.norm(of[:, None] - within, axis=2) <= radii).any(1).mean()


def fid(a, b):
    sides = (feature_distances.gaussian(torch.tensor(x).split(7), CPU) for x in (a, b))
    return feature_distances.frechet_distance(*sides)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    metric_pickle(tmp_path / "features.pkl")
    metric_pickle(tmp_path / "pairs.pkl", pairs=True)
    np.save("real.npy", pixels(30))
    return tmp_path


def values(generator, data="real.npy", metrics="fid,kid,pr", **options):
    scores = tfutil.compute_metrics(
        generator, data, metrics, **{"features": "features.pkl"} | options
    )
    return {name: each.value for name, each in scores.items()}


def test_distances_over_several_blocks(monkeypatch):
    monkeypatch.setattr(feature_distances, "BLOCK_ROWS", 16)
    a, b = (randn(50, 5) + 1000).astype(float), (randn(67, 5, seed=1) * 1.5 + 1000.5).astype(float)
    assert fid(a, b) == pytest.approx(plain_fid(a, b), rel=1e-9)
    got = feature_distances.precision_and_recall(torch.tensor(a), torch.tensor(b), CPU)
    assert got == (plain_share(b, a), plain_share(a, b))
    assert 0 < got[0] < got[1]


def test_fid_with_fewer_images_than_features():
    a = randn(5, 300).astype(float)
    assert fid(a, a) < 1e-10
    # A copy that is scaled about the mean by 3 and moved by 2 in each feature.
    expected = 4 * 300 + 4 * a.var(0, ddof=1).sum()
    assert fid(a, (a - a.mean(0)) * 3 + a.mean(0) + 2) == pytest.approx(expected, rel=1e-12)


def test_kid_over_subsets_estimates_that_of_the_whole_sets():
    a, b = randn(40, 4).astype(float), randn(60, 4, seed=1).astype(float) + 1
    got = feature_distances.kernel_distance(torch.tensor(a), torch.tensor(b), 0, CPU)
    assert got == pytest.approx(plain_kid(a, b), rel=0.03)


def test_copies_lie_in_a_ball_of_no_size():
    x = torch.tensor(randn(3, 100)).repeat(4, 1)
    assert feature_distances.precision_and_recall(x, x, CPU) == (1, 1)


def test_two_sets_of_images(files, command):
    (files / "made").mkdir()
    made = pixels(30, seed=1) // 2
    for number, picture in enumerate(made):
        PIL.Image.fromarray(picture.transpose(1, 2, 0)).save(f"made/{number}.png")
    options = "--data", "real.npy", "--features", "features.pkl", "--metrics", "fid,kid,pr"
    lines = [json.loads(x) for x in command("metrics", "made", *options, "--json").splitlines()]
    a, b = plain_features(pixels(30)), plain_features(made)
    expected = plain_fid(a, b), plain_kid(a, b), plain_share(b, a), plain_share(a, b)
    assert [each["value"] for each in lines] == pytest.approx(expected, rel=1e-5)
    assert [each["metric"] for each in lines] == ["fid", "kid", "precision", "recall"]
    facts = {"file": "made", "features": "features.pkl", "num_images": 30, "num_reals": 30}
    assert all(facts.items() <= each.items() for each in lines)
    printed = command("metrics", "made", "real.npy", *options[:4], "--max-images", 20)
    assert printed.count("(30 images against 20 real ones; features.pkl)") == 2


class Linear(nn.Module):
    """Its pictures are `latents @ weight`, a level for the class, and noise."""

    def __init__(self, noise=0.0, dtype=torch.float32):
        super().__init__()
        self.noise, self.dtype = noise, dtype
        self.register_buffer("weight", torch.tensor(randn(5, 3).repeat(144, 1) / 4))

    def forward(self, latents, labels):
        x = (latents @ self.weight + labels[:, :1] / 2).view(-1, 3, 12, 12)
        return (x + self.noise * torch.randn_like(x)).to(self.dtype)


def linear(**kwargs):
    return tfutil.Network("G", Linear(**kwargs), input_shapes=[[None, 5], [None, 2]])


def test_generated_images_are_those_of_seeds_as_bytes_with_real_labels(files):
    np.save("labels.npy", np.zeros(30, int))
    net = linear()
    pictures = net.run(tfutil.seed_latents(net, range(140, 210)), np.tile([1.0, 0], (70, 1)))
    made = np.floor(pictures * 127.5 + 128).clip(0, 255)
    expected = plain_fid(plain_features(pixels(30)), plain_features(made))
    got = values(net, metrics="fid", num_images=70, seed=2, labels="labels.npy")
    assert got["fid"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(tfutil.Error, match="--labels"):
        values(net, num_images=70)


def test_there_is_no_truncation_and_no_trace(files, styled):
    options = {"num_images": 8, "metrics": "fid,ppl", "labels": "labels.npy"}
    np.save("labels.npy", np.arange(30) % 2)
    truncated = styled.clone(truncation_psi=0.1)
    before, state = tfutil.run(truncated.vars), torch.get_rng_state()
    got = values(truncated, **options)
    assert torch.equal(state, torch.get_rng_state())
    assert all(np.array_equal(x, truncated.get_var(name)) for name, x in before.items())
    assert got == pytest.approx(values(styled.clone(truncation_psi=1), **options), rel=1e-3)


def test_two_ranks_and_other_batches_give_the_same_with_noise(files, command):
    np.save("labels.npy", np.arange(30) % 2)
    options = [FIXTURES / "styled.pkl", "--data", "real.npy", "--labels", "labels.npy", "--json"]
    options += ["--metrics", "fid,kid,pr,ppl", "--num-images", 150, "--device", "cpu"]
    options += ["--features", "features.pkl", "--perceptual", "pairs.pkl"]
    two = finish(launch(2, "-m", "torchtfutil", "metrics", *options, "--batch", 7))
    for path in (files / "cache" / "torchtfutil" / "features").iterdir():
        path.unlink()
    one = command("metrics", *options, "--batch", 100)
    got = [[json.loads(x)["value"] for x in y.splitlines() if x[:1] == "{"] for y in (one, two)]
    assert len(got[0]) == 5
    assert got[1] == pytest.approx(got[0], rel=1e-4)


class Squares(nn.Module):
    """A distance: the mean squared difference of values from -1 to 1."""

    def forward(self, a, b):
        return (a - b).square().mean((1, 2, 3))


def squares():
    return tfutil.Network("Squares", Squares(), input_shapes=[[None, 3, None, None]] * 2)


def trimmed_mean(x):
    x = np.sort(x)
    return x[int(0.01 * (len(x) - 1)) : int(np.ceil(0.99 * (len(x) - 1))) + 1].mean()


def test_path_length_in_z_is_the_speed_on_the_sphere_with_the_same_noise_at_both_ends():
    net = linear(noise=0.05)
    a, b = (tfutil.seed_latents(net, range(first, first + 300)) for first in (0, 2**31))
    a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
    cosine = (a * b).sum(1, keepdims=True)
    velocity = 5**0.5 * np.arccos(cosine) * (b - cosine * a) / np.sqrt(1 - cosine**2)
    expected = trimmed_mean(np.square(velocity @ net.module.weight.numpy()).mean(1))
    score = tfutil.compute_metrics(net, None, "ppl", perceptual=squares(), num_images=300)["ppl"]
    assert (score.space, score.caveat) == ("z", None)
    assert score.value == pytest.approx(expected, rel=1e-3)
    with pytest.raises(tfutil.Error, match="has no W"):
        tfutil.compute_metrics(net, None, "ppl2_wend", perceptual=squares())


class Styled(nn.Module):
    class Synthesis(nn.Module):
        def forward(self, w):
            return w.square().view(-1, 3, 1, 1) * torch.linspace(0, 1, 16).expand(16, 16)

    def __init__(self):
        super().__init__()
        self.synthesis = self.Synthesis()

    def forward(self, z):
        return self.synthesis(z.tanh())


def test_path_length_in_w_at_the_ends_and_all_along():
    net = tfutil.Network("G", Styled(), input_shapes=[[None, 3]])
    a, b = (np.tanh(tfutil.seed_latents(net, range(n, n + 2000))) for n in (0, 2**31))
    names, ramp = "ppl,ppl_wend,ppl_wfull", np.linspace(0, 1, 16) ** 2
    got = values(net, None, names, features=squares(), num_images=2000)
    at_ends = trimmed_mean(np.square(2 * a * (b - a)).mean(1))
    assert got["ppl"] == pytest.approx(at_ends * ramp.mean(), rel=1e-3)
    assert got["ppl_wend"] == pytest.approx(at_ends * ramp[4:12].mean(), rel=1e-3)
    w = a + (b - a) * np.random.rand(2000, 1)
    along = trimmed_mean(np.square(2 * w * (b - a)).mean(1))
    assert got["ppl_wfull"] == pytest.approx(along * ramp[4:12].mean(), rel=0.1)


def test_path_length_in_16_bits_is_called_rounding():
    with pytest.warns(tfutil.NetworkWarning, match="mostly rounding"):
        values(linear(dtype=torch.bfloat16), None, "ppl", features=squares(), num_images=8)


def test_the_cache_is_used_and_is_never_stale(files, monkeypatch):
    np.save("made.npy", pixels(20, seed=1))
    seen, features = [], tfutil.FeatureNetwork.features
    monkeypatch.setattr(
        tfutil.FeatureNetwork, "features", lambda net, x: seen.append(len(x)) or features(net, x)
    )

    def computed(**options):
        """FID, and whether the real images were looked at."""
        seen.clear()
        return values("made.npy", metrics="fid", **options)["fid"], sum(seen) >= 50

    first, _ = computed()
    assert computed() == (first, False)
    (entry,) = (files / "cache" / "torchtfutil" / "features").iterdir()
    entry.write_bytes(entry.read_bytes()[:-60] + bytes(60))
    assert computed() == (first, True)

    changed = pixels(30)
    changed[-1] = 0
    np.save("real.npy", changed)
    expected = plain_fid(plain_features(changed), plain_features(pixels(20, seed=1)))
    assert computed() == (pytest.approx(expected, rel=1e-5), True)
    metric_pickle(files / "features.pkl", weight=WEIGHT * (1 + 1e-6))
    for options in ({}, {"layer": "Conv"}, {"feature_range": (0, 254)}, {"resolution": 8}):
        assert computed(**options)[1]

    class Scaled(nn.Module):
        gain = 1

        def forward(self, x):
            return x.mean((2, 3)) * self.gain

    before, _ = computed(features=Scaled())
    Scaled.gain = 2  # a change in code, which no weight shows
    assert computed(features=Scaled()) == (pytest.approx(4 * before), True)


def test_few_images_get_a_warning_for_fid_alone(files):
    with pytest.warns(tfutil.NetworkWarning, match="one side has only 30"):
        assert_close(values("real.npy", metrics="fid")["fid"], 0, floor=1e-12)
    assert (
        tfutil.compute_metrics("real.npy", "real.npy", "kid", features="features.pkl")["kid"].caveat
        is None
    )


def test_the_default_is_downloaded_and_the_advice_for_a_failure_works(
    files, command, server, monkeypatch
):
    address = f"{server.url}/default.pkl"
    monkeypatch.setitem(metric_kinds.METRICS, "fid", metric_kinds.Metric("fid", address))
    options = "metrics", "real.npy", "--data", "real.npy"
    command(*options, error="give the file's path with --features")
    assert "; features.pkl)" in command(*options, "--features", "features.pkl")
    server.add("default.pkl", (files / "features.pkl").read_bytes())
    assert f"; {address})" in command(*options)
    assert "secret" not in command(*options, "--features", f"{address}?token=secret", "--json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data real.npy --metrics fdi", "There is no metric 'fdi'"),
        ("", "Give --data"),
        ("--data real.npy --metrics pr --max-images 3", "needs 4 images or more"),
        ("--data real.npy --num-images 1", "--num-images must be"),
        ("--data real.npy --metrics ppl", "Path length needs a generator"),
        ("--data real.npy --features models/lost.pkl", "lost.pkl"),
    ],
)
def test_bad_options(files, command, server, options, message):
    command("metrics", "real.npy", "--features", "features.pkl", *options.split(), error=message)
    assert not server.requests
