"""mode, histogram, matrix_exp and interpolate against SciPy and NumPy, also with sizes unknown."""

import numpy as np
import pytest
from scipy import linalg, ndimage, stats

import framework as fw

F = fw.nn.functional
RNG = np.random.default_rng(0)


def eager(function, array):
    return fw.tree.flatten(fw.tree.map(lambda y: y.numpy(), function(fw.to_tensor(array))))[0]


def static(function, array):
    with fw.static.program_guard(program := fw.static.Program()):
        results = function(fw.static.data("x", [None] * array.ndim, array.dtype))
    return fw.static.Executor().run(program, {"x": array}, fw.tree.flatten(results)[0])


both_modes = pytest.mark.parametrize("run", [eager, static])


@both_modes
@pytest.mark.parametrize("axis", [0, -1])
def test_mode_is_the_smallest_commonest_element_at_its_last_position(run, axis):
    x = RNG.integers(0, 4, (9, 8)).astype("float32")
    values, positions = run(lambda x: x.mode(axis, keepdim=True), x)
    np.testing.assert_array_equal(values, stats.mode(x, axis, keepdims=True).mode)
    from_end = np.flip(x == values, axis).argmax(axis, keepdims=True)
    np.testing.assert_array_equal(positions, x.shape[axis] - 1 - from_end)


@both_modes
def test_histogram(run):
    x, weights = RNG.normal(size=(2, 6, 7))
    np.testing.assert_array_equal(*run(lambda x: x.histogram(5), x), np.histogram(x, 5)[0])
    (found,) = run(lambda x: x.histogram(4, -1, 0.5, np.abs(weights), density=True), x)
    np.testing.assert_allclose(
        found, np.histogram(x, 4, (-1, 0.5), weights=np.abs(weights), density=True)[0]
    )
    assert run(lambda x: x.histogram(3), np.array([2, np.nan, np.inf, 2]))[0].tolist() == [0, 2, 0]
    assert run(lambda x: x.histogram(2), np.zeros(0))[0].tolist() == [0, 0]


@both_modes
def test_matrix_exp_scales_each_matrix_of_a_batch(run):
    a = RNG.normal(size=(4, 3, 3)) * np.array([0, 1e-3, 1, 30])[:, None, None]
    np.testing.assert_allclose(*run(fw.linalg.matrix_exp, a), linalg.expm(a), rtol=1e-10)
    assert np.isnan(run(fw.linalg.matrix_exp, np.array([[0, 1e12], [-1e12, 0]]))[0]).all()


@pytest.mark.parametrize("scale", [0, 3])
def test_matrix_exp_has_the_frechet_derivative(scale):
    a, direction = RNG.normal(size=(2, 3, 3))
    x = fw.to_tensor(a * scale, stop_gradient=False)
    (found,) = fw.grad(fw.linalg.matrix_exp(x), x, fw.to_tensor(direction))
    np.testing.assert_allclose(
        found, linalg.expm_frechet(a.T * scale, direction)[1], rtol=1e-10, atol=1e-13
    )


@both_modes
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("target", [{"size": [9, 2]}, {"scale_factor": [1.5, 0.5]}])
def test_bilinear_interpolation(run, corners, target):
    x = RNG.normal(size=(2, 3, 6, 4))
    (found,) = run(lambda x: F.interpolate(x, mode="bilinear", align_corners=corners, **target), x)
    expected = ndimage.zoom(x, (1, 1, 1.5, 0.5), order=1, mode="nearest", grid_mode=not corners)
    np.testing.assert_allclose(found, expected, atol=1e-12)


@both_modes
def test_nearest_interpolation(run):
    x = RNG.normal(size=(2, 5, 3))
    np.testing.assert_array_equal(
        *run(lambda x: F.interpolate(x, scale_factor=3), x), x.repeat(3, 2)
    )
    np.testing.assert_array_equal(
        *run(lambda x: F.interpolate(x, 3, data_format="NWC"), x), x[:, [0, 1, 3]]
    )


def test_interpolation_differentiates():
    fw.testing.check_vjp(
        lambda x: F.interpolate(x, 5, mode="linear") ** 2, [RNG.normal(size=(1, 2, 3))], order=2
    )


def test_a_nan_that_a_function_makes_and_masks_is_no_anomaly():
    # Both compute with infinities in intermediate tensors, and keep the NaN out of the result.
    with fw.autograd.detect_anomaly():
        assert fw.histogram(fw.to_tensor([1.0, 2.0, 2.0, np.inf]), 2).tolist() == [1, 2]
        assert fw.histogram(fw.to_tensor([np.inf]), 2).tolist() == [0, 0]
        assert fw.quantile(fw.to_tensor([1.0, np.inf]), 1.0).item() == np.inf
