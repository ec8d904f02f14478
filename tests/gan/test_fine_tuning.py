"""Fine-tuning files and photos as they are."""

import numpy as np
import pytest
import torch
from judge_support import metric_pickle
from PIL import Image
from support import assert_same_variables
from torch_networks import Painter, linear_judge

import torchtfutil as tfutil
from torchtfutil.gan import snapshots
from torchtfutil.gan.player_calls import CriticCall, GeneratorCall
from torchtfutil.gan.players import cast

PAIRS = [("label_first", "projecting"), ("label_first", "predicting"), ("numbered", "scoring_each")]


def gan(generator="label_first", critic="projecting", classes=0):
    """Its Gs differs from its G."""
    G, D, Gs = (
        tfutil.Network(name, f"class_gans.{func}", label_size=classes)
        for name, func in [("G", generator), ("D", critic), ("Gs", generator)]
    )
    return G, D, Gs


@pytest.fixture
def photos(tmp_path):
    def write(classes=0):
        folder = tmp_path / f"photos{classes}"
        for index, mode in enumerate(["RGB", "L", "RGBA", "P", "1", "LA", "RGB", "RGB"]):
            path = folder / ("abcde"[index % classes] if classes else "") / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = np.random.randint(256, size=[3 + index, 9, 3]).astype(np.uint8)
            Image.fromarray(pixels).convert(mode).save(path)
        return folder

    return write


@pytest.fixture
def tune(tmp_path, photos):
    def call(networks, classes=0, **options):
        usual = {"fine_tune": networks, "data": photos(classes), "kimg": 0.004, "batch": 4}
        return tfutil.train(tmp_path / "run", **usual | options)

    return call


def test_a_run_begins_with_what_it_found_and_a_dry_run_ends_there(command, photos, tmp_path):
    tfutil.save(gan(), tmp_path / "gan")
    options = ["train", "--fine-tune", tmp_path / "gan", "--data", photos(2), "--fit", "pad"]
    printed = command(*options, "--dry-run")
    assert "Data: 8 images in" in printed
    assert "Fitted to 4x4 RGB: 5 padded, 8 scaled down, 3 taken from grey, 2 put over" in printed
    assert "2 different labels are ignored. --conditional uses them" in printed
    options += ["--conditional", "--max-images", 7, "--kimg", 0.004, "--out", tmp_path / "run"]
    opening = command(*options, "--dry-run").removesuffix("A dry run: nothing is trained.\n")
    assert "7 of 8 images" in opening
    assert "2 classes (0 a: " in opening
    assert not (tmp_path / "run").exists()
    assert command(*options).startswith(opening)


def test_a_dry_run_finds_a_batch_that_the_networks_cannot_take(tune):
    with pytest.raises(tfutil.Error, match="batch size of 6"):
        tune(gan(), d_kwargs={"group": 4}, batch=6, dry_run=True)


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
@pytest.mark.parametrize(("before", "after"), [(0, 0), (3, 3), (3, 5), (0, 2), (3, 2), (3, 0)])
def test_the_number_of_classes_may_change(tune, tmp_path, pair, before, after):
    old = gan(*pair, before)
    options = {"conditional": bool(after)} if after < before or not before else {}
    new = tune(old, after, learning_rate=1e-20, ema_kimg=1e9, ema_rampup=0, **options)
    generator = GeneratorCall(new[0])
    assert generator.classes == CriticCall(new[1], generator).classes == after
    for theirs, ours in zip(old, new, strict=True):
        for name in theirs.vars.keys() & ours.vars.keys():
            a, b = theirs.get_var(name), ours.get_var(name)
            if (name, pair[0]) == ("mix", "label_first"):  # the latents' rows are the last
                a, b = a[::-1][:4], b[::-1][:4]
            overlap = tuple(map(slice, np.minimum(a.shape, b.shape)))
            np.testing.assert_array_equal(a[overlap], b[overlap], name)
    is_reported = "copied in part: " in (tmp_path / "run/log.txt").read_text()
    assert is_reported == (before != after)


def test_fewer_classes_than_the_networks_have_are_pointed_out(tune):
    with pytest.warns(tfutil.NetworkWarning, match=r"2 of the networks' 3 .*\(2\).*--conditional"):
        assert tune(gan(classes=3), 2, dry_run=True)[0].input_shapes[1] == [None, 3]
    with pytest.warns(tfutil.NetworkWarning, match="has no labels, so the networks lose"):
        assert tune(gan(classes=3), dry_run=True)[0].input_shapes[1] == [None, 0]


def test_the_log_has_the_warnings_and_the_users_names_as_they_are(tune, photos, tmp_path, capsys):
    folder = photos(2).rename(tmp_path / ":cat:")
    (folder / "a").rename(folder / "a\x1b[2J")
    with pytest.warns(tfutil.NetworkWarning, match="get no training") as caught:
        tune(gan(classes=3), data=folder)
    logged = (tmp_path / "run/log.txt").read_text()
    assert logged.splitlines()[1] == f"warning: {caught[0].message}"
    for text in (logged, capsys.readouterr().out):
        assert r":cat:; 2 classes (0 a\x1b[2J: 4" in text


def test_years_are_not_taken_for_class_numbers_unasked(tune, photos, tmp_path):
    folder = photos(2).rename(tmp_path / "years")
    (folder / "a").rename(folder / "2019")
    (folder / "b").rename(folder / "2020")
    with pytest.raises(tfutil.Error, match=r'more classes than there are images.*size": 2021'):
        tune(gan(classes=3), data=folder)
    with pytest.warns(tfutil.NetworkWarning, match="2 of the networks' 2021"):
        tune(gan(classes=3), data=folder, g_kwargs={"label_size": 2021}, dry_run=True)


def test_the_secrets_of_a_url_stay_out_of_the_run(tune, server, tmp_path, monkeypatch):
    def address(path):
        url = server.add(path.name, path.read_bytes())
        return f"{url.replace('//', '//me:SECRET@')}?token=SECRET"

    monkeypatch.chdir(tmp_path)
    tfutil.save(gan(), tmp_path / "gan")
    metric_pickle(tmp_path / "features.pkl")
    metrics = {"metrics": "kid", "features": address(tmp_path / "features.pkl"), "num_images": 8}
    tune(address(tmp_path / "gan"), **metrics)
    snapshot = address(snapshots.in_folder(tmp_path / "run")[4])
    with pytest.raises(tfutil.Error, match="--out is needed"):
        tfutil.train(resume=snapshot)
    with pytest.raises(tfutil.Error, match="Give --features again"):
        tfutil.train("run/more", resume=snapshot)
    tfutil.train("run/more", resume=snapshot, features=metrics["features"], kimg=0.008)
    files = [each for each in (tmp_path / "run").rglob("*") if each.is_file()]
    assert [each for each in files if b"SECRET" in each.read_bytes()] == []


def test_networks_with_a_fixed_number_of_classes_refuse_another(tune):
    with pytest.raises(tfutil.Error, match="G cannot be rebuilt for 3 classes"):
        tune(gan("two_classes", classes=2), 3)


def test_networks_in_torch_get_other_classes_too(tune):
    sizes = {"latent_size": 2, "label_size": 2, "num_channels": 3}
    G = tfutil.Network("G", Painter, input_shapes=[[None, 2], [None, 2]], **sizes)
    D = tfutil.Network("D", linear_judge, input_shapes=[G.output_shape], label_size=2)
    new, critic, _ = tune((G, D), 3, dry_run=True)
    assert new.input_shapes[1] == critic.output_shapes[1] == [None, 3]
    assert torch.equal(new.module.body[0].weight[:, :4], G.module.body[0].weight)


def test_a_score_for_each_class_is_that_of_the_images_class():
    G, D, _ = gan("numbered", "scoring_each", 3)
    images, numbers = torch.randn(4, 3, 4, 4), torch.tensor([2, 0, 1, 2])
    scores, _ = CriticCall(D, GeneratorCall(G))(images, numbers.float())
    assert torch.equal(scores, D(images)[range(4), numbers])


def test_a_generator_alone_gets_the_discriminator_of_its_source(tune, tmp_path):
    Gs = gan(classes=2)[2]
    tfutil.export(Gs, tmp_path / "Gs.pkl", verbose=False)
    G, D, _ = tune(tmp_path / "Gs.pkl", 2)
    assert "D is new and untrained: projecting" in (tmp_path / "run/log.txt").read_text()
    assert (G.name, D.input_shapes) == ("G", [[None, 3, 4, 4], [None, 2]])
    assert 0 < np.abs(G.get_var("mix") - Gs.get_var("mix")).max() < 0.003  # one step of Adam
    with pytest.raises(tfutil.Error, match=r"nor among the networks.*scoring_each"):
        tfutil.train(fine_tune=Gs, data=tmp_path / "photos2", discriminator="x", dry_run=True)


def test_freezing_a_new_discriminator_is_pointed_out(tune, styled):
    with pytest.warns(tfutil.NetworkWarning, match="keeps its first layers random"):
        tune(styled, 2, freeze_d=1, dry_run=True)


def test_any_other_generator_gets_ours_and_the_run_resumes_exactly(tune, styled, tmp_path):
    whole = tune(styled, 2, kimg=0.008, snapshot_kimg=0.004, max_images=7)
    assert "torchtfutil's residual discriminator" in (tmp_path / "run/log.txt").read_text()
    first = snapshots.in_folder(tmp_path / "run")[4]
    for pair in zip(whole, tfutil.train(tmp_path / "again", resume=first), strict=True):
        assert_same_variables(*pair)


def test_g_kwargs_change_a_loaded_generator_and_its_average(tune, tmp_path):
    old, latents = gan(), np.random.randn(2, 4)
    new = tune(old, g_kwargs={"gain": 2}, dry_run=True)
    for theirs, ours in zip(old[::2], new[::2], strict=True):
        np.testing.assert_allclose(ours.run(latents, None), 2 * theirs.run(latents, None), 1e-5)
    with pytest.raises(tfutil.Error, match=r"'gian', which G never reads. Did you mean 'gain'"):
        tune(old, g_kwargs={"gian": 2})
    tune(old, g_kwargs={"gain": 2})
    with pytest.raises(tfutil.Error, match="A resumed run cannot change gain of G"):
        tfutil.train(resume=tmp_path / "run", g_kwargs={"gain": 3})


def test_another_resolution_keeps_the_layers_that_both_have(tune, capsys):
    old = gan()
    G, D, _ = tune(old, resolution=8, dry_run=True)
    assert G.output_shape == D.input_shape == [None, 3, 8, 8]
    assert torch.equal(G.vars["mix"], old[0].vars["mix"])
    assert "start anew: paint8\n  dropped: paint4" in capsys.readouterr().out


@pytest.mark.parametrize("size", [{"resolution": 8}, {"g_kwargs": {"resolution": 8}}])
def test_the_labels_place_is_found_at_another_resolution_too(tune, size):
    old = gan(classes=3)
    new = tune(old, 5, dry_run=True, **size)
    assert new[1].input_shapes == [[None, 3, 8, 8], [None, 5]]
    for theirs, ours in zip(old[::2], new[::2], strict=True):
        assert torch.equal(ours.vars["mix"][-4:], theirs.vars["mix"][-4:])  # the latents' rows


def test_a_discriminator_that_does_not_fit_is_not_replaced_unasked(tune, critic):
    with pytest.raises(tfutil.Error, match="do not fit"):
        tune({"G": gan()[0], "D": critic})


def test_what_holds_no_generator_is_refused(tune, critic):
    for given, why in [(critic, "must make images"), (torch.nn.Linear(2, 2), "Wrap a torch")]:
        with pytest.raises(tfutil.Error, match=f"holds no generator to train.*{why}"):
            tune(given)


def test_networks_are_told_apart_in_any_order_and_a_stranger_is_named(styled):
    (G, D, Gs), notes = gan(critic="predicting"), []
    assert cast([D, Gs, G], "file", notes) == (G, D, Gs)
    assert not notes
    average = cast([G, D, styled], "file", notes)[2]
    assert_same_variables(average, G)
    assert notes == [f"Left out of file, as no G, D or Gs of one GAN: {styled.name}."]
