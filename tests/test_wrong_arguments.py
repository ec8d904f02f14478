"""A slip in a call of the public functions gets an error that names it."""

import io

import pytest
import torch
from support import fixture_network, load_source

import torchtfutil as tfutil
from torchtfutil import video
from torchtfutil.gan.players import Players

ONES = torch.ones(2, 3)
CALLS = {
    "tfutil.export('net', out / 'a.py')": "takes a Network first",
    "tfutil.export(net, out, format='python')": "is a folder",
    "tfutil.export(net, out / 'a.py', example=ONES)": "example must be a list",
    "tfutil.export(net, out / 'a.py', kwargs=[1])": "must be dicts",
    "tfutil.export(net, out / 'a.py', kwargs={'a': 1}, expose={'a': 1})": "both fixed and an input",
    "tfutil.export({'a': net, 'b': net}, out / 'a.py')": "holds one network",
    "tfutil.save(net, net)": "then a path",
    "tfutil.load(io.StringIO('text'))": "opened with 'rb'",
    "tfutil.restore('net', out)": "fills a Network or an nn.Module",
    "tfutil.blend(net, 'other', 8)": "takes two networks",
    "tfutil.Network(3, 'torch.nn.Identity', input_shapes=[[None, 3]])": "name comes first",
    "net.copy_vars_from('other')": "must be a Network",
    "net.get_var_localname(ONES)": "not a variable",
    "net.run_with_session(ONES)": "takes a session first",
    "tfutil.set_vars([ONES])": "takes a dict",
    "tfutil.get_variable('w')": "needs a shape",
    "tfutil.call_func_by_name()": "needs func=",
    "tfutil.Optimizer([ONES])": "takes a name first",
    "video.dimension([1], 0)": "only tensors",
    "video.maybe_pad_or_slice(ONES[0, 0], 2)": "is a scalar",
    "video.reduce_tensors([])": "one or more",
}


@pytest.mark.parametrize("call", CALLS)
def test_a_wrong_call(call, tmp_path):
    names = {"tfutil": tfutil, "video": video, "io": io, "ONES": ONES, "out": tmp_path}
    with pytest.raises(tfutil.Error, match=CALLS[call]):
        eval(call, {**names, "net": load_source("x * kwargs.get('a', 1)")})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("rule", "setting", "message"),
    [("Adam", {"beta1": 1}, "below 1"), ("Adagrad", {"initial_accumulator_value": 0}, "positive")],
)
def test_a_setting_that_would_divide_by_zero_changes_no_weight(rule, setting, message):
    w = torch.ones(2, requires_grad=True)
    with pytest.raises(tfutil.Error, match=message):
        optimizer = tfutil.Optimizer("T", f"tf.train.{rule}Optimizer", **setting)
        optimizer.register_gradients(w.sum(), [w])
        optimizer.apply_updates()
    assert w.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["critic", "growing", "growing"], "must make .* from latents"),
        (["growing", "growing", "critic"], "do not fit"),
    ],
)
def test_a_gan_s_networks_in_the_wrong_order(names, message):
    with pytest.raises(tfutil.Error, match=message):
        Players(*map(fixture_network, names))
