"""`pickle.dumps(net)` and `torch.save(net.module)`, as the first release wrote them."""

import io
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch
from graph_support import unpack
from support import FIXTURES, assert_close, assert_matches, finish, fixture_arrays, randn, start

import torchtfutil as tfutil

ARCHIVE = FIXTURES / "pickles_v1.zip"
RECORDED = {"source": "critic", "trusted": "critic", "components": "styled", "frozen": "styled"}
TORCH = ["torch_function", "torch_module", "torch_instance"]
X = randn(4, 3)


def stored(name):
    with zipfile.ZipFile(ARCHIVE) as archive:
        return io.BytesIO(archive.read(name))


def network(kind):
    return pickle.load(stored(f"{kind}.pkl"))


def module(kind):
    return torch.load(stored(f"{kind}.pt"), weights_only=False)


def called(module, *arrays, **kwargs):
    with torch.no_grad():
        outputs = module.eval()(*map(torch.tensor, arrays), **kwargs)
    return (outputs[0] if isinstance(outputs, tuple) else outputs).numpy()


def sines(*shape):
    """The trainables of the torch networks in the archive."""
    return np.sin(np.arange(np.prod(shape)) + 1.0).reshape(shape)


def torch_result(kind):
    if kind == "torch_function":
        hidden = np.tanh(X @ sines(3, 4) + sines(4))
        return 3 * np.tanh(hidden @ sines(4, 2) + sines(2)) * sines(2)
    normalized = (X @ sines(4, 3).T + sines(4)) / np.sqrt(1 + 1e-5) * sines(4) + sines(4)
    return 3 * (np.maximum(normalized, 0) @ sines(2, 4).T + sines(2))


@pytest.mark.parametrize("kind", RECORDED)
def test_stored_source(kind):
    recorded = fixture_arrays(RECORDED[kind])
    assert_matches(network(kind), recorded)
    assert_matches(tfutil.load(stored(f"{kind}.pkl")), recorded)
    inputs = [recorded[name] for name in ("in0", "in1") if name in recorded]
    kwargs = {"randomize_noise": False} if RECORDED[kind] == "styled" else {}
    assert_close(called(module(kind), *inputs, **kwargs), recorded["0/out0"])


def test_a_pickle_that_a_script_wrote():
    assert_matches(tfutil.load(stored("script.pkl")), fixture_arrays("critic"))


def test_a_module_keeps_its_speed_settings_and_its_trust():
    assert module("frozen").tuning.frozen and not module("components").tuning.frozen
    assert not module("trusted").tuning.passes
    assert module("trusted").function.trusted and not module("source").function.trusted
    assert network("trusted").module.function.trusted
    assert not tfutil.load(stored("trusted.pkl")).module.function.trusted


def test_a_forks_scalars_and_tensorflow_values_among_the_arguments():
    for net in (network("fork"), tfutil.load(stored("fork.pkl"))):
        assert {name: net.get_var(name) for name in net.vars} == {"epochs": 7, "gain": 2}
        assert net.static_kwargs.options.a == 1
        assert_close(net.run(X), 2 * X[..., None])
    assert module("fork").state_dict()["epochs"] == 7
    assert called(module("fork"), X).dtype == np.float64
    assert_close(called(module("fork"), X), 2 * X[..., None])


def test_a_graph(tmp_path):
    expected = unpack(tmp_path, "pix2pix")[1]
    assert_close(network("graph").run(expected["x"]), expected["inference"])
    assert_close(called(module("graph"), expected["x"]), expected["inference"])
    assert_close(called(module("graph"), expected["x"], is_training=True), expected["training"])


@pytest.mark.parametrize("kind", TORCH)
def test_torch_code(kind):
    assert_close(network(kind).run(X), torch_result(kind))
    assert_close(called(module(kind), X), torch_result(kind))


def test_they_open_in_a_process_that_has_not_imported_the_library():
    text = f"""
import pickle, zipfile, torch
with zipfile.ZipFile({str(ARCHIVE)!r}) as archive:
    for name in sorted(set(archive.namelist()) - {{"script.pkl"}}, reverse=True):
        with archive.open(name) as file:
            is_module = name.endswith(".pt")
            found = torch.load(file, weights_only=False) if is_module else pickle.load(file).module
            print(name, len(found.state_dict()) > 0)
"""
    assert finish(start([sys.executable, "-c", text])).count(" True\n") == 18
