import weakref

import numpy as np
import pytest
import torch
from graph_support import assert_graph_parity
from support import assert_close, fixture_arrays, load_source, randn
from torch import nn

import torchtfutil as tfutil
from torchtfutil import backend as K

RECORDED = fixture_arrays("growing")
Z, IMAGES = RECORDED["in0"], RECORDED["0/out0"]


def identity(*shape):
    return tfutil.Network("I", nn.Identity, input_shapes=[[None, *shape]])


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "form",
    [
        np.float64,
        np.ndarray.tolist,
        np.asfortranarray,
        read_only,
        torch.tensor,
        lambda z: z[::-1].copy()[::-1],
        lambda z: z.astype(">f4"),
    ],
)
@pytest.mark.parametrize("minibatch_size", [None, 1, 2, 9])
def test_any_array_and_any_minibatch(growing, form, minibatch_size):
    assert_close(growing.run(form(Z), None, minibatch_size=minibatch_size), IMAGES)
    assert_close(growing(form(Z), None).detach().numpy(), IMAGES)


def test_integers_and_none_are_floats_and_zeros(styled):
    z, options = np.arange(10).reshape(2, 5), {"randomize_noise": False}
    expected = styled.run(np.float32(z), np.zeros([2, 2], np.float32), **options)
    np.testing.assert_array_equal(styled.run(z, None, **options), expected)


def test_zero_rows(styled, critic):
    pixels = styled.run(np.zeros([0, 5]), None, out_dtype=np.uint8, out_shrink=2, minibatch_size=4)
    assert (pixels.shape, pixels.dtype) == ((0, 3, 4, 6), np.uint8)
    assert [each.shape for each in critic.run([])] == [(0, 1), (0, 1)]
    assert styled(torch.zeros(0, 5), None).shape == (0, 3, 8, 12)


@pytest.mark.parametrize("method", ["run", "get_output_for"])
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([randn(2, 5)], r"takes 2 inputs \(latents_in \[None, 5\], labels_in .* 1 \(\[2, 5\]\)"),
        ([randn(5), None], r"latents_in of N must have shape \[None, 5\], but has \[5\]. Add a"),
        ([randn(2, 5), randn(2, 3)], r"labels_in of N must have shape \[None, 2\], but has \[2, 3"),
        ([randn(2, 5), randn(1, 2)], "latents_in has 2, labels_in has 1"),
        ([None, None], "All inputs"),
        ([[[1], [1, 2]], None], "latents_in of N cannot be read"),
        (["z", None], "latents_in of N must hold numbers"),
        ([randn(2, 5) * 1j, None], "must be real"),
    ],
)
def test_bad_inputs_are_named(styled, method, inputs, message):
    with pytest.raises(tfutil.Error, match=message):
        getattr(styled, method)(*inputs)


@pytest.mark.parametrize(
    "option",
    [
        {"minibatch_size": 0},
        {"num_gpus": 1.5},
        {"out_shrink": 99},
        {"out_dtype": "text"},
        {"output_transform": {}},
    ],
)
def test_bad_options(growing, option):
    with pytest.raises(tfutil.Error, match=r"minibatch_size|num_gpus|shrink|data type|transform"):
        growing.run(Z, None, **option)


def test_a_batch_that_the_network_cannot_group(critic):
    message = r"batch size of 6: Spread/Reshape \(stored source, line \d+\).*multiple of 4"
    with pytest.raises(tfutil.Error, match=message):
        critic.run(randn(14, 3, 8, 12), minibatch_size=8)
    assert critic.run(randn(11, 3, 8, 12), minibatch_size=8)[0].shape == (11, 1)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (np.uint8, [0, 0, 0, 2, 2, 255, 255]),
        ("int8", [-128, -2, 0, 2, 2, 127, 127]),
        (np.int32, [-(2**31), -2, 0, 2, 2, 300, 2**31 - 1]),
        (torch.int64, [-(2**63), -2, 0, 2, 2, 300, 2**63 - 1]),
        (np.float16, [-65504, -1.5, 0.5, 1.5, 2.5, 300, 65504]),
    ],
)
def test_out_dtype_rounds_halves_to_even_and_saturates(dtype, expected):
    values = [-1e30, -1.5, 0.5, 1.5, 2.5, 300, 1e30]
    assert identity().run(values, out_dtype=dtype).tolist() == expected


def test_outputs_are_scaled_then_shrunk(growing):
    got = growing.run(Z, None, out_mul=127.5, out_add=3, out_shrink=4)
    assert_close(got, (IMAGES * 127.5 + 3).reshape(3, 3, 2, 4, 3, 4).mean((3, 5)))


def test_transforms():
    pixels = np.random.randint(256, size=[3, 4, 6, 2]).astype(np.uint8)
    got = identity(2, 4, 6).run(
        pixels,
        minibatch_size=2,
        input_transform={"func": tfutil.convert_images_from_uint8, "nhwc_to_nchw": True},
        output_transform={"func": tfutil.convert_images_to_uint8, "nchw_to_nhwc": True},
    )
    np.testing.assert_array_equal(got, pixels, strict=True)
    assert tfutil.convert_images_to_uint8([0.5, 1.5, 2.49, 300], (0, 255)).tolist() == [
        1,
        2,
        2,
        255,
    ]


def test_result_forms(growing, critic):
    assert type(growing.run(Z, None, return_as_list=True)) is list
    assert type(critic.run(randn(1, 3, 8, 12))) is type(critic(randn(1, 3, 8, 12))) is tuple
    assert type(critic.get_output_for(randn(1, 3, 8, 12), return_as_list=True)) is list


def test_towers_share_each_minibatch():
    net = load_source("x * 0 + tf.to_float(tf.shape(x)[0])")
    assert net.run(randn(7, 3), minibatch_size=6, num_gpus=2)[:, 0].tolist() == [3] * 6 + [1]


def test_an_input_without_a_batch_axis_goes_whole_to_each_minibatch():
    net = tfutil.Network("N", lambda x, gain: x * gain, input_shapes=[[None, 3], [3]])
    assert_close(net.run(randn(3, 3), [1, 2, 3], minibatch_size=2), randn(3, 3) * [1, 2, 3])


def test_progress_and_session(growing, capsys):
    session = tfutil.create_session()
    assert_close(growing.run_with_session(session, Z, None, print_progress=True), IMAGES)
    assert "3/3" in capsys.readouterr().out


def test_one_minibatch_is_alive_at_a_time_and_the_callers_array_is_safe():
    def double(x):
        assert not any(earlier() is not None for earlier in results)
        results.append(weakref.ref(x))
        return x.mul_(2)

    results, x = [], randn(6, 3)
    net = tfutil.Network("N", double, input_shapes=[[None, 3]])
    assert_close(net.run(x, minibatch_size=2), 2 * randn(6, 3))
    np.testing.assert_array_equal(x, randn(6, 3))


def test_an_output_without_a_batch_axis_is_never_joined():
    net = tfutil.Network("R", nn.GRU(2, 3), input_shapes=[[None, None, 2]])  # its rows are steps
    assert net.run(randn(4, 2, 2))[1].shape == (1, 2, 3)
    for each, x in ((net, randn(4, 2, 2)), (load_source("x, tf.ones([2])"), randn(4, 3))):
        with pytest.raises(tfutil.Error, match=r"Output 1 .* cannot be joined"):
            each.run(x, minibatch_size=2)


def test_an_input_transform_gets_zeros_for_none(growing):
    assert_close(growing.run(Z / 2, None, input_transform=lambda z, y: (2 * z, 2 * y)), IMAGES)


@pytest.mark.parametrize(
    ("dtype", "value", "shown"),
    [
        ("uint8", 0.5, "0.5"),
        ("uint8", 256.0, "256"),
        ("uint8", -1, "-1"),
        ("int8", np.uint8(200), "200"),
        ("int32", np.nan, "nan"),
        ("int32", 2**40, "1.099512e"),
        ("uint16", 0.5, "0.5"),
        ("bool", 0.25, "0.25"),
    ],
)
def test_a_value_that_an_integer_cannot_hold_is_refused(dtype, value, shown):
    net = tfutil.Network("N", torch.nn.Identity(), input_shapes=[[None]], input_dtypes=[dtype])
    variable = tfutil.get_variable("v", [2], dtype, trainable=False)
    function = K.Function(K.TensorSpec([None], dtype), lambda x: x)
    np.testing.assert_array_equal(net.run([1.0, 0.0]), np.array([1, 0], dtype), strict=True)
    for call in (
        net,
        net.run,
        function,
        lambda x: net.run(x, input_transform=lambda x: x),
        lambda x: tfutil.set_vars({variable: x}),
    ):
        with pytest.raises(tfutil.Error, match=f"must be {dtype}, .* its value {shown}"):
            call(np.array([1, value], np.asarray(value).dtype))


def test_zero_rows_with_free_sizes(tmp_path):
    def build(tf, x):
        y = tf.nn.conv2d(x, randn(3, 3, 2, 4), [1, 2, 2, 1], "SAME")
        return y, tf.reduce_sum(y, [0, 1, 2]) + 1, tf.shape(y)

    assert_graph_parity(tmp_path, build, randn(0, 6, 10, 2), shapes=[[None, None, None, 2]])


def test_zero_rows_that_a_module_cannot_take():
    def enlarged(x, total=False):
        x = x.reshape(len(x), -1).view_as(x)  # -1 is ambiguous without rows
        return x.sum() if total else x.repeat(1, 2)

    net = tfutil.Network("N", enlarged, input_shapes=[[None, None]])
    assert net.run(np.zeros([0, 5])).shape == (0, 10)
    with pytest.raises(tfutil.Error, match="cannot compute on no rows"):
        net.clone(total=True).run(np.zeros([0, 5]))
