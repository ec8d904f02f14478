"""`pickle.dumps(net)` and `torch.save(net.module)`, in each version that has been written."""

import importlib
import io
import pickle
import sys
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from graph_support import unpack
from support import (
    FIXTURES,
    assert_close,
    assert_matches,
    assert_same_variables,
    finish,
    fixture_arrays,
    randn,
    start,
)

import torchtfutil as tfutil
from torchtfutil import backend, checkpoints, towers, video
from torchtfutil.base import pickled_names

ARCHIVES = [FIXTURES / f"pickles_v{version}.zip" for version in (1, 2)]
RECORDED = {"source": "critic", "trusted": "critic", "components": "styled", "frozen": "styled"}
TORCH = ["torch_function", "torch_module", "torch_instance"]
X = randn(4, 3)


class Archive:
    def __init__(self, path):
        self.path = path

    def file(self, name):
        with zipfile.ZipFile(self.path) as archive:
            return io.BytesIO(archive.read(name))

    def network(self, kind):
        return pickle.load(self.file(f"{kind}.pkl"))

    def module(self, kind):
        return torch.load(self.file(f"{kind}.pt"), weights_only=False)


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def stored(request):
    return Archive(request.param)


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
def test_stored_source(stored, kind):
    recorded = fixture_arrays(RECORDED[kind])
    assert_matches(stored.network(kind), recorded)
    assert_matches(tfutil.load(stored.file(f"{kind}.pkl"), trust=kind == "frozen"), recorded)
    inputs = [recorded[name] for name in ("in0", "in1") if name in recorded]
    kwargs = {"randomize_noise": False} if RECORDED[kind] == "styled" else {}
    assert_close(called(stored.module(kind), *inputs, **kwargs), recorded["0/out0"])


def test_a_pickle_that_a_script_wrote(stored):
    assert_matches(tfutil.load(stored.file("script.pkl")), fixture_arrays("critic"))


def test_a_module_keeps_its_speed_settings_and_its_trust(stored):
    assert stored.module("frozen").tuning.frozen and not stored.module("components").tuning.frozen
    assert not stored.module("trusted").tuning.passes
    assert (
        stored.module("trusted").function.trusted and not stored.module("source").function.trusted
    )
    assert stored.network("trusted").module.function.trusted
    assert not tfutil.load(stored.file("trusted.pkl")).module.function.trusted


def test_a_forks_scalars_and_tensorflow_values_among_the_arguments(stored):
    loaded = [tfutil.load(stored.file("fork.pkl"), trust=trust) for trust in (False, True)]
    for net in (stored.network("fork"), *loaded):
        assert {name: net.get_var(name) for name in net.vars} == {"epochs": 7, "gain": 2}
        assert net.static_kwargs.options.a == 1
        assert_close(net.run(X), 2 * X[..., None])
    assert stored.module("fork").state_dict()["epochs"] == 7
    assert called(stored.module("fork"), X).dtype == np.float64
    assert_close(called(stored.module("fork"), X), 2 * X[..., None])


def test_a_graph(stored, tmp_path):
    expected = unpack(tmp_path, "pix2pix")[1]
    assert_close(stored.network("graph").run(expected["x"]), expected["inference"])
    assert_close(called(stored.module("graph"), expected["x"]), expected["inference"])
    assert_close(
        called(stored.module("graph"), expected["x"], is_training=True), expected["training"]
    )


@pytest.mark.parametrize("kind", TORCH)
def test_torch_code(stored, kind):
    assert_close(stored.network(kind).run(X), torch_result(kind))
    assert_close(called(stored.module(kind), X), torch_result(kind))
    assert_close(tfutil.load(stored.file(f"{kind}.pkl"), trust=True).run(X), torch_result(kind))
    with pytest.raises(tfutil.Error, match="trust=True"):
        tfutil.load(stored.file(f"{kind}.pkl"))


def test_they_open_in_a_process_that_has_not_imported_the_library(stored):
    text = f"""
import pickle, zipfile, torch
with zipfile.ZipFile({str(stored.path)!r}) as archive:
    for name in sorted(set(archive.namelist()) - {{"script.pkl"}}, reverse=True):
        with archive.open(name) as file:
            is_module = name.endswith(".pt")
            found = torch.load(file, weights_only=False) if is_module else pickle.load(file).module
            print(name, len(found.state_dict()) > 0)
"""
    assert finish(start([sys.executable, "-c", text])).count(" True\n") == 18


@pytest.mark.parametrize("kind", [*RECORDED, *TORCH, "fork", "graph"])
def test_new_pickles_name_no_inner_module(kind):
    named = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    net = Archive(ARCHIVES[0]).network(kind)
    twin, module = Watcher(io.BytesIO(pickle.dumps((net, net.module)))).load()
    assert_same_variables(net, twin)
    assert type(module) is type(net.module)
    ours = {name for name in named if name.startswith("torchtfutil")}
    assert ours - {"torchtfutil.EasyDict"} == {"torchtfutil._unpickle"}


def test_a_pickle_of_a_later_version_asks_for_an_upgrade(critic, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickled_names, "VERSION", 99)
        data = pickle.dumps(critic)
    for read in (pickle.load, tfutil.load, partial(tfutil.load, trust=True)):
        with pytest.raises(tfutil.Error, match=r"version 99.*Upgrade"):
            read(io.BytesIO(data))


@pytest.mark.parametrize("name", ["load", "SourceFunction.from_state", "EasyDict", None])
def test_load_lets_the_stable_function_make_only_networks_and_plain_values(name):
    class Call:
        def __reduce__(self):
            return tfutil._unpickle, (2, name, "x")

    with pytest.raises(tfutil.Error, match="not plain data"):
        tfutil.load(io.BytesIO(pickle.dumps(Call())))


def test_public_names_open_from_their_old_modules():
    assert pickle.loads(b"ctorchtfutil.maths\nlerp\n.") is tfutil.lerp
    assert pickle.loads(b"ctorchtfutil.scopes\nReuse\n.") is type(tfutil.AUTO_REUSE)
    assert pickle.loads(b"ctorchtfutil.specs\nTensorSpec\n.") is towers.TensorSpec


@pytest.mark.parametrize(
    ("module", "public"),
    [
        ("errors", tfutil.Error),
        ("session", tfutil.run),
        ("network.copying", tfutil.CopyReport),
        ("checkpoints.pairing", tfutil.RestoreReport),
        ("exporting.checking", tfutil.ExportReport),
        ("compat.checkpoints.reader", checkpoints.TensorInfo),
        ("towers.functions", towers.TowerFunc),
        ("backend.state", backend.get_value),
        ("video.tensors", video.with_flat_batch),
        ("scopes", type(tfutil.get_variable_scope())),
    ],
)
def test_the_names_of_each_public_package_open_from_their_old_modules(module, public):
    assert pickle.loads(f"ctorchtfutil.{module}\n{public.__name__}\n.".encode()) is public


def test_an_old_module_would_replace_no_public_name():
    for module in pickled_names._MODULES_OF_VERSION_1.split():
        parent, _, name = f"torchtfutil.{module}".rpartition(".")
        assert name not in getattr(importlib.import_module(parent), "__all__", ())
