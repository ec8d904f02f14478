"""Linear algebra, complex numbers and Fourier transforms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_op_parity, legacy_pickle, load_source, op_source, randn

import torchtfutil as tfutil

# Well conditioned: `a` is square, and `p` is positive definite.
MATRICES = """\
a = x[..., :3] / 3 + tf.diag([2.0, -3.0, 4.0])
p = tf.matmul(a, a, adjoint_b=True) / 4
z = tf.complex(x, tf.sin(y))
parts = lambda *values: tuple(f(v) / 8 for v in values for f in (tf.real, tf.imag))
"""


def check(body, **options):
    body = body if "return " in body else f"return {body}"
    assert_op_parity(MATRICES + body, **options, x=(2, 3, 4), y=(3, 4))


@pytest.mark.parametrize(
    "body",
    [
        "tf.einsum('bij,kj->bki', x, y), tf.einsum('aij, ik', x, y), tf.einsum('...j,ij', x, y)",
        "tf.tensordot(x, y, 2), tf.tensordot(x, y, [[-1], [1]]), tf.tensordot(x, y, [1, 0])",
        "tf.linalg.matvec(x, y[0]), tf.cross(a, p), tf.matrix_transpose(x), tf.linalg.adjoint(x)",
        "x * tf.norm(x), tf.norm(x, axis=1), tf.norm(x, 1, -1, True), tf.norm(x, 3.5, 2)",
        "tf.norm(x, np.inf, 1, keep_dims=True), tf.linalg.normalize(x, axis=1)[0]",
        "tuple(tf.norm(x, order, [-1, 1]) for order in ('fro', 1, np.inf))",
        "tf.matrix_diag(x), tf.matrix_diag_part(x), tf.matrix_set_diag(x, y[:2, :3]), tf.trace(x)",
        "tf.diag(y), tf.diag_part(y[:, :3]), tf.matrix_band_part(x, 1, 0)",
        "tf.matrix_band_part(x, -1, 1), tf.linalg.diag_part(x, k=0)",
        "tf.linalg.inv(a), tf.matrix_inverse(a, adjoint=True), tf.linalg.det(a / 3)",
        "tf.cholesky(p), tf.linalg.logdet(p), tf.cholesky_solve(tf.cholesky(p), x)",
        "tf.matrix_solve(a, x, True), tf.matrix_triangular_solve(a, x, False)",
        "tf.matrix_triangular_solve(a, x, adjoint=True), tf.self_adjoint_eigvals(p)",
        "s, u, v = tf.svd(x)\nreturn s, tf.matmul(u * s[:, None] ** 0.5, v, transpose_b=True)",
        "tuple(tf.qr(a))",
        "parts(z * z, tf.conj(z) / (z + 4), tf.exp(z), tf.cast(x, 'complex64') * 2j)",
        "tf.abs(z), tf.angle(z + 4), tf.imag(x), tf.real(x), tf.cast(z, 'float32')",
        "parts(tf.transpose(z, [0, 2, 1], conjugate=True), tf.matmul(z, z, adjoint_a=True))",
        "parts(tf.fft(z), tf.ifft(z), tf.fft2d(z), tf.ifft2d(z), tf.fft3d(z), tf.ifft3d(z))",
        "parts(tf.signal.rfft(x), tf.signal.rfft2d(x), tf.signal.rfft(x, [7]))",
        "tf.signal.fftshift(x, [1, 2]), tf.signal.ifftshift(x, 1), tf.signal.fftshift(x)",
    ],
)
def test_values_and_derivatives(body):
    check(body)


@pytest.mark.parametrize(
    "body",
    [
        "tf.reshape(tf.norm(x, 2, [1, 2], True), [2, 1]), tf.linalg.pinv(x), tf.linalg.expm(a / 4)",
        "(tf.linalg.slogdet(a)[1], abs(tf.linalg.eigh(p)[1]), tf.signal.irfft(z), *tf.qr(a))",
        "tf.matrix_solve_ls(x, a, 0.5), tf.matrix_solve_ls(a, x)",
        "parts(tf.to_complex64(x), tf.to_complex128(x))",
        "abs(tf.svd(x, True)[2]), abs(tf.svd(tf.matrix_transpose(x), True)[1])",
    ],
)
def test_values_and_first_derivatives(body):
    check(body, gradients="first")


@pytest.mark.parametrize(
    "body",
    [
        "(*tf.linalg.slogdet(a), *tf.qr(x), tf.qr(tf.matrix_transpose(x), True).q)",
        "abs(tf.self_adjoint_eig(p)[1])",
        "tf.linalg.lstsq(a, x, 9.0, False)",
        "tf.signal.irfft(z), tf.signal.irfft2d(z, [2, 5]), tf.signal.irfft3d(z, [2, 3, 6])",
        "parts(tf.signal.rfft3d(x, [2, 3, 4]), tf.sign(z), tf.reduce_mean(z, 1))",
    ],
)
def test_values(body):
    """TensorFlow lacks these gradients."""
    check(body, gradients=False)


@pytest.mark.parametrize("call", ["diag(x, k=1)", "diag(x, num_cols=6)", "diag_part(x, k=(0, 1))"])
def test_arguments_that_versions_of_tensorflow_disagree_on_are_refused(call):
    with pytest.raises(tfutil.Error, match="a diagonal with k"):
        load_source(f"tf.linalg.{call}")


@given(st.data())
def test_einsum_agrees_with_numpy(data):
    sizes = dict(zip("abcd", (2, 3, 4, 1), strict=True))
    left, right = (data.draw(st.text("abcd", min_size=1, max_size=3)) for _ in range(2))
    kept = data.draw(st.lists(st.sampled_from(sorted({*left, *right})), unique=True))
    equation = f"...{left},{right}" + data.draw(st.sampled_from(["", f"->...{''.join(kept)}"]))
    x, y = randn(2, *map(sizes.get, left)), randn(*map(sizes.get, right), seed=1)
    source = op_source(f"tf.einsum({equation!r}, x, {y.tolist()})", x=x.shape)
    net, expected = tfutil.load(legacy_pickle(source)), np.einsum(equation, x, y)
    assert net.output_shape == [None, *expected.shape[1:]]
    assert_close(net.run(x), expected)
