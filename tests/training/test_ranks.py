"""Two ranks under real torchrun. The scenarios are in rank_scenarios.py."""

from pathlib import Path

import numpy as np
import pytest
import rank_scenarios as scenarios
import torch
from support import assert_close, finish, fixture_network, launch, read_events

import torchtfutil as tfutil
from torchtfutil.base.process_group import backend_for

SCRIPT = Path(scenarios.__file__)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    finish(launch(2, SCRIPT, folder))
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.mark.parametrize("scenario", ["wgan_gp", "penalty_only"])
def test_two_ranks_equal_one_process_on_the_joined_batch(ranks, scenario):
    alone = getattr(scenarios, scenario)()
    start = fixture_network("critic").get_var("Look/weight")
    assert np.abs(alone["D/Look/weight"] - start).max() > 1e-3
    np.testing.assert_equal(ranks[0][scenario], ranks[1][scenario])
    for name, expected in alone.items():
        assert_close(ranks[0][scenario][name], expected, what=name)


def test_the_average_is_over_all_calls_of_all_ranks(ranks):
    assert [each["uneven_calls"] for each in ranks] == [-3, -3]


def test_a_nan_on_one_rank_skips_the_step_on_both(ranks):
    for each in ranks:
        assert each["nan_on_one_rank"] == ([(False, 0), (True, -1)] * 2, 3)


def test_a_frozen_network_uses_the_values_that_another_rank_has_sent(ranks):
    first, second = (each["frozen_network"] for each in ranks)
    assert not np.allclose(first[0], first[1])
    assert not np.allclose(first[1], first[2])
    np.testing.assert_equal(second, first)


def test_replicas_stay_identical_with_their_state_and_averages(ranks):
    first, second = (each["own_draws"] for each in ranks)
    for name in ("G/centre", "G/Painter/start"):
        assert not np.array_equal(first["start"][name], first["end"][name])
    assert second["draw"] != first["draw"]
    np.testing.assert_equal(second["start"], first["start"])
    np.testing.assert_equal(second["end"], first["end"])


@pytest.mark.parametrize("changer", [0, 1])
def test_a_change_by_one_rank_ends_as_if_every_rank_had_made_it(ranks, changer):
    for each in ranks:
        lone, together = ({k: v[:2] for k, v in run.items()} for run in each["lone"][changer])
        torch.testing.assert_close(lone, together, rtol=0, atol=0)


@pytest.mark.parametrize("changer", [0, 1])
def test_a_change_by_one_rank_reaches_the_moving_averages_of_all(ranks, changer):
    torch.testing.assert_close(*(each["lone"][changer][0] for each in ranks), rtol=0, atol=0)


def test_frozen_layers_and_buffers_are_found_from_a_list_of_parameters(ranks):
    first, second = (each["frozen_layers"] for each in ranks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[1]["hidden.bias"].tolist() == [5] * 4
    weights = [each["hidden.weight"] for each in first]
    assert list(map(torch.equal, weights, weights[1:])) == [True, False, True]


def test_what_one_rank_adds_to_a_module_leaves_the_rest_identical(ranks):
    first, second = (each["additions_by_one_rank"] for each in ranks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert second["hidden.bias"].tolist() == [1] * 4


def test_all_gradients_count_when_the_weights_differ_at_every_step(ranks):
    assert [each["weights_that_differ_at_every_step"] for each in ranks] == [8, 8]


def test_other_settings_or_variables_stop_every_rank(ranks):
    for each in ranks:
        rate, beta, frozen = each["disagreements"]
        assert "learning_rate=1.0 on rank 0, but 2.0 on rank 1" in rate
        assert "beta1=0.0 on rank 0, but 0.5 on rank 1" in beta
        assert "other variables on rank 1" in frozen


@pytest.mark.parametrize("is_built_in", [False, True])
def test_clipping_groups_and_a_scheduler_equal_plain_ddp_and_resume_exactly(ranks, is_built_in):
    expected, norms = ranks[0]["ddp"]
    assert min(norms) < 1 < max(norms)
    whole = ranks[0]["like_ddp"][is_built_in][0]
    torch.testing.assert_close(whole, expected, rtol=0, atol=1e-6)
    for each in ranks:
        torch.testing.assert_close(each["like_ddp"][is_built_in], (whole, whole), rtol=0, atol=0)


def test_one_rank_may_read_the_gradients_but_not_change_them(ranks):
    for each in ranks:
        read, changed, rate, value = each["one_rank_looks"]
        assert (read, value) == (True, -2)
        assert "in different ways" in changed
        assert "learning_rate=1.0 on rank 0, but 2.0 on rank 1" in rate


def test_summaries_join_ranks_that_saw_different_names(ranks, folder):
    expected = {"shared": 3, "rank0": 7, "rank1": 8}
    assert [each["summaries"] for each in ranks] == [
        (expected, False, False),
        (expected, True, False),
    ]
    assert len(list((folder / "log").iterdir())) == 1
    events = read_events(folder / "log")
    assert {tag: events.Scalars(tag)[0].value for tag in events.Tags()["scalars"]} == expected


# Gloo's threads end with the group. One that outlives Python may abort the process.
WATCHING_THE_GROUP = """
import atexit, runpy, sys, weakref
atexit.register(lambda: print(f"group at exit: {group()}"))  # registered first, so it runs last
import torch, torchtfutil

runpy.run_path(sys.argv.pop(1), run_name="__main__")
group, w = weakref.ref(torch.distributed.group.WORLD), torch.zeros(1, requires_grad=True)
kept = torchtfutil.Optimizer()
kept.register_gradients(w.sum(), [w])
kept.apply_updates()
"""


def test_the_example_learns_under_torchrun_and_frees_its_group(tmp_path):
    (script := tmp_path / "watch.py").write_text(WATCHING_THE_GROUP)
    output = finish(launch(2, script, SCRIPT.parents[1] / "scripts/example_training.py", tmp_path))
    assert output.count("group at exit: None") == 2
    assert output.count("step 600") == 1
    assert read_events(tmp_path).Scalars("Loss/error")[-1].value < 0.01


def test_gloo_stands_in_for_a_missing_nccl_and_mps_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for has_nccl, expected in [(True, "nccl"), (False, "gloo")]:
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda has=has_nccl: has)
        assert backend_for(torch.device("cuda")) == expected
    with pytest.raises(tfutil.Error, match="tensors that are on mps"):
        backend_for(torch.device("mps"))


def test_all_ranks_augment_at_one_strength(ranks):
    assert [each["augmentation"] for each in ranks] == [(0.8, 0.4)] * 2
