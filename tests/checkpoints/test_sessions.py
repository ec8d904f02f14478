"""The interfaces of tensorpack, odin and video_prediction."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from checkpoint_support import assert_identical, tensorflow, tf_load, tf_save, whole
from graph_support import unpack

import torchtfutil as tfutil
from torchtfutil import checkpoints
from torchtfutil.checkpoints import SessionUpdate

W = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def w():
    return tfutil.get_variable("a/w", initializer=np.zeros_like(W))


@pytest.fixture
def step():
    return tfutil.get_variable("global_step", initializer=0, trainable=False)


def test_names():
    assert checkpoints.get_savename_from_varname("tower0/a/w", "tower0", "net") == "net/a/w"
    assert checkpoints.get_savename_from_varname("a/w", "tower0") == "a/w"
    for name in ("w/Adam_1:0", "w/Momentum", "w/RMSProp", "EMA/cost", "t/EMA/x", "AccumGrad_1"):
        assert checkpoints.is_training_name(name)
    for name in ("bn/mean/EMA", "Adam", "w/Adam_2", "Adam/w", "global_step"):
        assert not checkpoints.is_training_name(name)
    assert checkpoints.load_chkpt_vars is tfutil.load_checkpoint_vars
    assert checkpoints.save_chkpt_vars is tfutil.save_checkpoint_vars


@pytest.mark.parametrize(
    ("given", "wanted", "is_cast"),
    [
        ("float64", "float16", True),
        ("float32", "bfloat16", True),
        ("uint8", "int16", True),
        ("uint8", "int8", False),
        ("int64", "int32", False),
        ("int8", "float32", False),
        ("bool", "int32", False),
    ],
)
def test_cast_rules(given, wanted, is_cast):
    args = np.ones(2, given), torch.zeros(2, dtype=getattr(torch, wanted))
    with pytest.warns(tfutil.NetworkWarning) if is_cast else pytest.raises(tfutil.Error):
        assert SessionUpdate.relaxed_value_for_var(*args).dtype.name == wanted


def test_session_update(fresh_session, w, step):
    update = SessionUpdate(fresh_session, [w, step]).update
    with pytest.raises(ValueError, match=r"global_step has shape \[2\]"):
        update({"a/w:0": W, "global_step": [1, 2]})
    with pytest.raises(tfutil.Error, match="Did you mean 'a/w:0'"):
        update({"a/W": W})
    assert not w.any()
    with pytest.warns(tfutil.NetworkWarning, match="reshaped"):
        update({"a/w:0": W.ravel()})
    with pytest.warns(tfutil.NetworkWarning, match="skipped"):
        SessionUpdate(None, [w, step], ignore_mismatch=True).update({"a/w": [1], "global_step": 4})
    assert (w.tolist(), step.item()) == (W.tolist(), 4)
    with pytest.raises(tfutil.Error, match="has no name"):
        SessionUpdate(None, [torch.zeros(1)])


def test_dump_session_params(tmp_path, w, step, growing):
    mean = tfutil.get_variable("mean", initializer=1.0, trainable=False)
    checkpoints.add_roles(mean, "model_variables")
    checkpoints.dump_session_params(tmp_path / "m.npz")
    with np.load(tmp_path / "m.npz") as got:
        assert set(got) == {"a/w:0", "mean:0", *(f"N/{name}:0" for name in growing.vars)}
        assert got["mean:0"] == 1


def test_variables_and_roles_come_back_in_a_new_session(tmp_path, w, step):
    tfutil.set_vars({w: W, step: 9})
    checkpoints.add_roles(w, [type("Weight", (), {}), "mine"])
    prefix = checkpoints.save_variables([w, step], tmp_path / "m")
    assert_identical(tf_load(prefix), {"a/w": W, "global_step": np.array(9)})
    roles = ("Weight", "mine", "trainable_variables", "variables")
    assert pickle.loads((tmp_path / "m.collections").read_bytes()) == [
        {"a/w:0": roles, "global_step:0": ("variables",)},
        [("a/w", "float32", [2, 3]), ("global_step", "int64", [])],
    ]
    assert not (tmp_path / "checkpoint").exists()
    with tfutil.create_session({"device": "cpu"}):
        with tfutil.variable_scope("s"), pytest.raises(tfutil.Error, match="scope 's'"):
            checkpoints.restore_variables(prefix)
        checkpoints.restore_variables(prefix)
        with tfutil.variable_scope("", reuse=True):
            new, count = map(tfutil.get_variable, ("a/w", "global_step"))
        assert (new.tolist(), count.item(), count.requires_grad) == (W.tolist(), 9, False)
        assert checkpoints.get_roles(new) == roles


def test_files_in_odins_own_form(tmp_path, w):
    tf_save(tmp_path / "m", whole({"a/w": W}))
    with pytest.raises(tfutil.Error, match=r"m\.collections: No such file"):
        checkpoints.restore_variables(tmp_path / "m")
    (tmp_path / "m.collections").write_bytes(pickle.dumps([1, 2]))
    with pytest.raises(tfutil.Error, match="does not list variables"):
        checkpoints.restore_variables(tmp_path / "m")
    content = [
        {"a/w:0": ("Bias", "trainable_variables", "variables")},
        [("a/w", "float32", [2, 3])],
    ]
    (tmp_path / "m.collections").write_bytes(pickle.dumps(content, pickle.HIGHEST_PROTOCOL))
    checkpoints.restore_variables(tmp_path / "m.collections")
    assert (w.tolist(), checkpoints.get_roles(w)) == (W.tolist(), content[0]["a/w:0"])


def test_restore_saver(tmp_path, w, step, capsys):
    tfutil.get_variable("fresh", [1])
    tfutil.save_checkpoint_vars({"old/w": W, "global_step": 7, "spare": 1}, tmp_path / "[m]-7")
    saver, path = checkpoints.get_checkpoint_restore_saver(
        tmp_path,
        skip_global_step=True,
        restore_to_checkpoint_mapping=lambda name, stored: name[:-2].replace("a/", "old/"),
    )
    assert path == str(tmp_path / "[m]-7")
    assert capsys.readouterr().out.splitlines()[1::2] == ["  fresh", "  spare"]
    tfutil.run([saver.saver_def.restore_op_name])
    assert (w.tolist(), step.item()) == (W.tolist(), 0)
    checkpoints.get_checkpoint_restore_saver(tmp_path, [step])[0].restore(None, path)
    assert_identical(tf_load(saver.save(None, tmp_path / "new", step)), {"old/w": W})
    assert (tmp_path / "new-7.index").exists()
    tfutil.save_checkpoint_vars({"old/w": W.T}, path)
    with pytest.raises(tfutil.Error, match=r"old/w is \[3, 2\]"):
        saver.restore(None, path)


def test_restoring_gives_a_variable_on_the_meta_device_its_value(tmp_path):
    prefix = checkpoints.save_variables({"w": torch.from_numpy(W)}, tmp_path / "m")
    for restore in (
        lambda w: checkpoints.restore_variables(prefix),
        lambda w: checkpoints.get_checkpoint_restore_saver(prefix)[0].restore(None, prefix),
        lambda w: SessionUpdate(None, [w]).update({"w": W}),
        lambda w: tfutil.set_vars({w: W}),
    ):
        with tfutil.create_session({"device": "cpu"}):
            with torch.device("meta"):
                w = tfutil.get_variable("w", W.shape)
            restore(w)
            tfutil.init_uninited_vars()
            assert w.tolist() == W.tolist()


def test_a_network_and_its_namesake_in_the_session_are_both_restored(tmp_path):
    prefix = checkpoints.save_variables({"N/bias": torch.ones(3)}, tmp_path / "m")
    early = tfutil.get_variable("N/bias", [3])
    net = tfutil.Network("N", torch.nn.Linear(3, 3), input_shapes=[[None, 3]])
    checkpoints.restore_variables(prefix)
    assert net.vars["bias"].tolist() == early.tolist() == [1, 1, 1]
    with pytest.raises(tfutil.Error, match="Two of the variables are called N/bias"):
        checkpoints.save_variables([early, net.vars["bias"]], prefix)


def test_copying_as_stored_does_not_pass_for_a_conversion(tmp_path):
    net = tfutil.Network("N", torch.nn.Linear(2, 2), input_shapes=[[None, 2]])
    tfutil.save_checkpoint_vars({"N/kernel": W[:, :2], "N/weight": W[:, 1:]}, tmp_path / "m")
    with pytest.raises(tfutil.Error, match=r"need N/kernel .* Use torchtfutil\.restore"):
        checkpoints.get_checkpoint_restore_saver(
            tmp_path, None, False, lambda name, _: name[:-2].replace("weight", "kernel")
        )
    saver, path = checkpoints.get_checkpoint_restore_saver(tmp_path)
    saver.restore(None, path)
    assert net.vars["weight"].tolist() == W[:, 1:].tolist()


def test_a_square_kernel_under_tensorflows_name_is_not_copied_as_it_is(tmp_path):
    own = torch.nn.ParameterDict({"w": torch.zeros(2, 2)})
    given = {"fc/kernel": own["w"]}
    tfutil.save_checkpoint_vars({"fc/kernel": W[:, :2]}, tmp_path / "m")
    for arguments in ((given,), (own, False, lambda *_: "fc/kernel")):
        with pytest.raises(tfutil.Error, match="need fc/kernel"):
            checkpoints.get_checkpoint_restore_saver(tmp_path, *arguments)
    with pytest.raises(tfutil.Error, match="whether or not it is transposed"):
        SessionUpdate(None, given).update({"fc/kernel": W[:, :2]})
    assert not own["w"].any()
    SessionUpdate(None, own).update({"w": W[:, :2]})
    assert own["w"].tolist() == W[:, :2].tolist()


@pytest.mark.parametrize(
    ("given", "wanted", "fits"),
    [
        ([3, 2], [2, 3], None),
        ([2, 6], [3, 4], None),
        ([2, 3, 4], [4, 6], None),
        ([1, 1, 4, 4], [4, 4, 1, 1], None),
        ([3, 3, 3, 1], [3, 1, 3, 3], None),
        ([1, 1, 3, 2], [2, 3], None),
        ([6], [2, 3], "scoped"),
        ([2, 3, 4], [6, 4], "scoped"),
        ([1, 1, 2, 3], [2, 3], "any"),
        ([3], [1, 3, 1, 1], "any"),
        ([3, 1], [1, 3], "any"),
        ([], [1], "any"),
    ],
)
def test_a_reshape_must_keep_the_meaning(given, wanted, fits):
    value = np.arange(1, np.prod(given) + 1, dtype=np.float32).reshape(given)
    scoped = tfutil.get_variable("w", wanted, initializer=0)
    for kind, w in (("scoped", scoped), ("layer's", torch.nn.Parameter(torch.zeros(wanted)))):
        if fits in (kind, "any"):
            with pytest.warns(tfutil.NetworkWarning, match="reshaped"):
                SessionUpdate(None, {"w": w}).update({"w": value})
            assert w.flatten().tolist() == value.ravel().tolist()
            continue
        with pytest.raises(ValueError, match="scramble"):
            SessionUpdate.relaxed_value_for_var(value, w)
        with pytest.warns(tfutil.NetworkWarning, match="skipped"):
            SessionUpdate(None, {"w": w}, ignore_mismatch=True).update({"w": value})
        assert not w.any()


def test_session_update_refuses_what_would_change_values():
    layer = torch.nn.Linear(2, 2).half()
    with pytest.raises(ValueError, match="scramble"):
        SessionUpdate(None, layer).update({"weight": W[None, None, :, :2]})
    with pytest.raises(tfutil.Error, match="beyond that type's range"):
        SessionUpdate(None, layer).update({"bias": [1, 1e5]})


def test_a_graph_finds_its_own_variables(tmp_path):
    prefix = str(unpack(tmp_path, "pix2pix")[0] / "checkpoint" / "model-100")
    net = tfutil.load_graph(prefix, outputs="fake")
    values = {k: v for k, v in tfutil.load_checkpoint_vars(prefix).items() if k in net.vars}
    scoped = checkpoints.save_variables(net, tmp_path / "scoped")
    plain = checkpoints.save_variables(dict(net.vars), tmp_path / "plain")

    def saver(path, *arguments):
        checkpoints.get_checkpoint_restore_saver(path, *arguments)[0].restore(None, path)

    for restore in (
        *(partial(saver, prefix, each) for each in (net, net.module, [*net.vars.values()], None)),
        lambda: saver(prefix, net, False, lambda name, _: name.removesuffix(":0")),
        lambda: saver(scoped, net),
        lambda: SessionUpdate(None, net).update(values),
        lambda: SessionUpdate(None, net.vars.values()).update(values),
        lambda: checkpoints.restore_variables(scoped),
        lambda: checkpoints.restore_variables(plain),
    ):
        tfutil.set_vars({each: torch.zeros_like(each) for each in net.vars.values()})
        restore()
        assert_identical(tfutil.run(dict(net.vars)), values)


def test_a_saved_model_finds_its_variables_under_their_objects_keys(tmp_path):
    tf = tensorflow()
    model = tf.train.Checkpoint(part=tf.Variable(W, name="fc/kernel"))
    call = tf.function(lambda x: x @ model.part, input_signature=[tf.TensorSpec([None, 2])])
    tf.saved_model.save(model, str(tmp_path), call)
    (kernel,) = (net := tfutil.load_graph(tmp_path)).vars.values()
    tfutil.set_vars({kernel: 0 * W})
    saver, path = checkpoints.get_checkpoint_restore_saver(tmp_path, net)
    saver.restore(None, path)
    assert kernel.tolist() == W.tolist()


def test_only_a_network_that_is_given_takes_its_local_names(tmp_path, growing):
    values = {name: value + 1 for name, value in tfutil.run(dict(growing.vars)).items()}
    tfutil.save_checkpoint_vars({name: np.float32(x) for name, x in values.items()}, tmp_path / "m")
    with pytest.raises(tfutil.Error, match="none of the variables"):
        checkpoints.get_checkpoint_restore_saver(tmp_path)
    saver, path = checkpoints.get_checkpoint_restore_saver(tmp_path, growing)
    saver.restore(None, path)
    assert_identical(tfutil.run(dict(growing.vars)), values)
