"""Resampling and sampling at points, against SciPy and the filters' definitions."""

import numpy as np
import pytest
from scipy import ndimage

import framework as fw
from framework import nn
from framework.nn import functional as F
from tests.legacy.nn.test_nn_windows import draw


def keys_cubic(distance, a):
    d = abs(distance)
    return np.select(
        [d <= 1, d < 2], [(a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)]
    )


@pytest.mark.parametrize("corners", [False, True])
def test_bicubic_interpolation(corners):
    x = draw(2, 3, 5, 6)
    padded = np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)], "edge")
    matrices = []
    for old, new in ((5, 9), (6, 4)):
        at = np.linspace(0, old - 1, new) if corners else (np.arange(new) + 0.5) * old / new - 0.5
        matrices.append(keys_cubic(at[:, None] - np.arange(-2, old + 2), -0.75))
    found = nn.Upsample([9, 4], mode="bicubic", align_corners=corners)(x)
    np.testing.assert_allclose(found, matrices[0] @ padded @ matrices[1].T, atol=1e-12)


@pytest.mark.parametrize(
    ("mode", "kernel"),
    [("bilinear", lambda d: np.maximum(1 - abs(d), 0)), ("bicubic", lambda d: keys_cubic(d, -0.5))],
)
def test_antialiasing_stretches_the_filter_only_to_shrink(mode, kernel):
    x = draw(2, 3, 11, 4)
    matrices = []
    for old, new in ((11, 3), (4, 7)):
        at = (np.arange(new) + 0.5) * old / new - 0.5
        weights = kernel((at[:, None] - np.arange(old)) / max(old / new, 1))
        matrices.append(weights / weights.sum(1, keepdims=True))
    found = F.interpolate(x, [3, 7], mode=mode, antialias=True)
    np.testing.assert_allclose(found, matrices[0] @ x @ matrices[1].T, atol=1e-12)


def test_the_other_ways_to_resample():
    x = draw(2, 3, 6, 4)
    means = x.reshape(2, 3, 3, 2, 2, 2).mean((3, 5))
    np.testing.assert_allclose(F.upsample(x, scale_factor=0.5, mode="area"), means)
    np.testing.assert_array_equal(nn.UpsamplingNearest2D(None, 2)(x), x.repeat(2, 2).repeat(2, 3))
    np.testing.assert_allclose(
        nn.UpsamplingBilinear2D(12)(x), ndimage.zoom(x, (1, 1, 2, 3), order=1), atol=1e-12
    )
    rounded = nn.Upsample(scale_factor=1.6, mode="bilinear", recompute_scale_factor=True)(x)
    expected = ndimage.zoom(x, (1, 1, 1.5, 1.5), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(rounded, expected, atol=1e-12)
    np.testing.assert_array_equal(F.interpolate(x, None, 1.6, "bilinear", False, True), rounded)


@pytest.mark.parametrize("sizes", [(4, 5), (1, 3), (3, 4, 2)])
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "order"), [("nearest", 0), ("bilinear", 1)])
def test_grid_sample(mode, order, padding, corners, sizes):
    x = draw(2, 2, *sizes)
    grid = 2 * draw(2, *[4] * len(sizes), len(sizes))
    found = F.grid_sample(x, grid, mode, padding, corners).numpy()
    lengths = np.array(sizes)
    unit = (grid[..., ::-1] + 1) / 2
    indices = unit * (lengths - 1) if corners else unit * lengths - 0.5
    outside = {"zeros": "grid-constant", "border": "nearest"}.get(
        padding, "mirror" if corners else "reflect"
    )
    for n, c in np.ndindex(2, 2):
        at = np.moveaxis(indices[n], -1, 0)
        expected = ndimage.map_coordinates(x[n, c], at, order=order, mode=outside)
        np.testing.assert_allclose(found[n, c], expected, atol=1e-12)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_points_that_are_not_finite(mode):
    grid = np.array([[[[np.nan, 0], [np.inf, 0], [0, -1e30], [0, 0]]]])
    found = F.grid_sample(np.ones((1, 1, 3, 3)), grid, mode)
    np.testing.assert_array_equal(found, [[[[np.nan, 0, 0, 1]]]])


@pytest.mark.parametrize("corners", [False, True])
def test_affine_grid(corners):
    x = draw(1, 2, 3, 4, 5)
    # Exchanges the two last axes, and reverses the first.
    theta = np.array([[[0.0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0]]])
    grid = F.affine_grid(theta, [1, 2, 3, 5, 4], corners)
    found = F.grid_sample(x, grid, align_corners=corners)
    np.testing.assert_allclose(found, x[:, :, ::-1].swapaxes(3, 4), atol=1e-12)
    edge = 1 if corners else 0.5
    shifted = F.affine_grid([[[2.0, 0, 1], [0, 1, 3]]], fw.to_tensor([1, 1, 1, 2]), corners)
    assert shifted.tolist() == [[[[1 - 2 * edge, 3], [1 + 2 * edge, 3]]]]


def test_unknown_sizes():
    def warp(x, theta):
        y = F.interpolate(x, scale_factor=2, mode="bicubic")
        return F.grid_sample(y, F.affine_grid(theta, x.shape), padding_mode="reflection")

    with fw.static.program_guard(program := fw.static.Program()):
        data = fw.static.data("x", [None, 2, None, None], "float64")
        result = warp(data, fw.static.data("theta", [None, 2, 3], "float64"))
    for x in (draw(1, 2, 3, 4), draw(2, 2, 5, 2)):
        theta = draw(len(x), 2, 3)
        (found,) = fw.static.Executor().run(program, {"x": x, "theta": theta}, [result])
        np.testing.assert_allclose(found, warp(x, theta), atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.grid_sample(x, draw(1, 2, 2, 3)), "take a grid of"),
        (lambda x: F.grid_sample(x, draw(2, 2, 2, 2)), "take a grid of"),
        (lambda x: F.grid_sample(x, draw(1, 2, 2, 2), "bicubic"), "mode"),
        (lambda x: F.grid_sample(x, draw(1, 2, 2, 2), padding_mode="wrap"), "padding_mode"),
        (lambda x: F.affine_grid(draw(1, 3, 4), x.shape), "theta must be"),
        (lambda x: F.interpolate(x, 2, antialias=True), "with antialias"),
        (lambda x: F.interpolate(x, 2, recompute_scale_factor=True), "needs scale_factor"),
        (lambda x: F.interpolate(x[0], 2, mode="bicubic"), "4 dimensions"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(draw(1, 3, 4, 4))
