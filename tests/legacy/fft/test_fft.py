"""`fw.fft` against SciPy's and the definition."""

import numpy as np
import pytest
import scipy.fft
from numpy.testing import assert_allclose

import framework as fw
import prim

RNG = np.random.default_rng(0)
STEMS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
OPTIONS = {
    "": [{}, {"n": 3, "axis": 0}, {"n": 8}, {"n": 2}, {"n": 1}],
    "2": [{}, {"s": (3, 7)}, {"s": (6, 2), "axes": (2, 0)}],
    "n": [{}, {"s": (3, 7)}, {"axes": (1,)}, {"s": (2, 5, 3), "axes": (-1, 0, 1)}],
}


def signal(stem, shape=(2, 4, 5)):
    real = RNG.normal(size=shape)
    return real if stem in ("rfft", "ihfft") else real + 1j * RNG.normal(size=shape)


def test_there_are_paddle_s_22_functions():
    helpers = {"fftfreq", "rfftfreq", "fftshift", "ifftshift"}
    assert set(fw.fft.__all__) == {stem + suffix for stem in STEMS for suffix in OPTIONS} | helpers


def test_the_definition():
    x = signal("fft", (5,))
    assert_allclose(fw.fft.fft(x), np.exp(-2j * np.pi * np.outer(range(5), range(5)) / 5) @ x)


@pytest.mark.parametrize("suffix", OPTIONS)
@pytest.mark.parametrize("stem", STEMS)
def test_values(stem, suffix):
    x = signal(stem)
    ours, theirs = (getattr(module, stem + suffix) for module in (fw.fft, scipy.fft))
    for options in OPTIONS[suffix]:
        for norm in ("backward", "ortho", "forward"):
            expected = theirs(x, norm=norm, **options)
            assert_allclose(ours(x, norm=norm, **options), expected, atol=1e-13, strict=True)


@pytest.mark.parametrize("lengths", [(3, 4), (2, 3)])
@pytest.mark.parametrize("stem", STEMS)
def test_derivatives(stem, lengths):
    def squared(x):
        return getattr(fw.fft, stem + "2")(x, lengths, norm="ortho") ** 2

    fw.testing.check_vjp(squared, [signal(stem, (2, 4))], order=2)


@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        ("int64", "complex64"),
        ("float16", "complex64"),
        ("float32", "complex64"),
        ("float64", "complex128"),
    ],
)
def test_real_input(dtype, result):
    x = fw.arange(4, dtype=dtype)
    assert fw.fft.fft(x).dtype == fw.fft.rfft(x).dtype == result
    assert_allclose(fw.fft.irfft(fw.fft.rfft(x)), [0, 1, 2, 3], atol=1e-6)


@pytest.mark.parametrize("n", [1, 4, 5])
def test_frequencies_and_shifts(n):
    assert_allclose(fw.fft.fftfreq(n, 0.3, "float64"), np.fft.fftfreq(n, 0.3), strict=True)
    assert_allclose(fw.fft.rfftfreq(n), np.fft.rfftfreq(n).astype("float32"), strict=True)
    x = signal("fft", (n, 3))
    for axes in (None, 0, (-1,)):
        assert_allclose(fw.fft.fftshift(x, axes), np.fft.fftshift(x, axes))
        assert_allclose(fw.fft.ifftshift(x, axes), np.fft.ifftshift(x, axes))


def test_one_program_takes_a_spectral_derivative_at_any_length():
    program = fw.static.Program()
    with fw.static.program_guard(program):
        u = fw.static.data("u", [None], "float64")
        u.stop_gradient = False
        n = fw.shape(u)[0]
        slope = fw.fft.irfft(1j * fw.fft.rfftfreq(n, dtype="float64") * n * fw.fft.rfft(u), n)
        (gradient,) = fw.static.gradients((slope**2).sum() / 2, u)
    for count in (8, 11):
        x = 2 * np.pi * np.arange(count) / count
        found = fw.static.Executor().run(program, {"u": np.sin(2 * x)}, [slope, gradient])
        assert_allclose(found, [2 * np.cos(2 * x), 4 * np.sin(2 * x)], atol=1e-13)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fw.fft.fft(x, 0), prim.ShapeError, "at least 1"),
        (lambda x: fw.fft.fft(x, norm="unit"), ValueError, "norm must be"),
        (lambda x: fw.fft.fft(x[:, :0]), prim.ShapeError, "size 0"),
        (lambda x: fw.fft.fft(x, axis=2), ValueError, "axis"),
        (lambda x: fw.fft.fftn(x, axes=(0, -2)), prim.ShapeError, "distinct"),
        (lambda x: fw.fft.fftn(x, (2,), (0, 1)), prim.ShapeError, "2 axes but 1 lengths"),
        (lambda x: fw.fft.fft2(x, axes=(0,)), prim.ShapeError, "two axes"),
        (lambda x: fw.fft.rfft(x * 1j), prim.DTypeError, "real operands"),
        (lambda x: fw.fft.irfft(x[:, :1]), prim.ShapeError, "pass the length"),
        (lambda _: fw.fft.fftfreq(0), prim.ShapeError, "at least 1"),
        (lambda _: fw.fft.fftfreq(4, 0), ValueError, "cannot be 0"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(fw.ones([2, 4]))
