"""Functions of images and volumes against differences, in every mode."""

import numpy as np
import pytest

import framework as fw
from framework import nn
from framework.nn import functional as F

CASES = {
    "conv3d": (
        lambda x, w: F.avg_pool3d(F.conv3d_transpose(F.conv3d(x, w), w), [1, 2, 2]),
        [(1, 1, 2, 2, 2), (1, 1, 2, 1, 2)],
    ),
    "unpool": (
        lambda x: F.max_unpool1d(*F.adaptive_max_pool1d(x, 2, True), 2, output_size=[5]) ** 3,
        [(1, 1, 5)],
    ),
    "bicubic": (lambda x: F.interpolate(x, [1, 3], mode="bicubic") ** 3, [(1, 1, 2, 2)]),
    "patches": (
        lambda x: F.fold(F.unfold(F.pixel_shuffle(x, 2), 2) ** 3, [2, 4], 2),
        [(1, 4, 1, 2)],
    ),
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid * 0.7, align_corners=False),
        [(1, 1, 2, 3), (1, 1, 2, 2)],
    ),
    "affine_grid": (
        lambda x, theta: F.grid_sample(
            x, F.affine_grid(theta, [1, 1, 1, 2]), padding_mode="reflection"
        ),
        [(1, 1, 2, 2), (1, 2, 3)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_third_order(name):
    function, shapes = CASES[name]
    rng = np.random.default_rng(0)
    fw.testing.check_vjp(function, [rng.normal(size=shape) for shape in shapes], order=3)


def test_spectral_norm_differentiates_through_its_iteration():
    fw.seed(0)
    layer = nn.SpectralNorm([2, 2], dtype="float64")
    fw.testing.check_vjp(layer, [np.array([[1.0, 2.0], [-0.5, 0.7]])])
