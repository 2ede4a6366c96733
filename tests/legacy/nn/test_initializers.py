"""Initializers draw what they state."""

import numpy as np
import pytest
from scipy import ndimage

import framework as fw
from framework import nn

init = nn.initializer


@pytest.mark.parametrize(
    ("initializer", "shape", "std", "bound"),
    [
        (init.XavierNormal(), [100, 300], (2 / 400) ** 0.5, None),
        (init.XavierUniform(), [100, 300], (2 / 400) ** 0.5, (6 / 400) ** 0.5),
        (init.KaimingNormal(), [100, 300], (2 / 100) ** 0.5, None),
        (init.KaimingUniform(), [300, 10, 3, 3], (2 / 90) ** 0.5, (6 / 90) ** 0.5),
        (init.Normal(std=3), [30000], 3, None),
        (init.TruncatedNormal(), [30000], 0.8796, 2),
    ],
)
def test_initializers_have_the_stated_spread(initializer, shape, std, bound):
    fw.seed(0)
    parameter = fw.create_parameter(shape, is_bias=True)
    initializer(parameter)
    draws = parameter.numpy()
    assert (
        parameter.trainable
        and draws.std() == pytest.approx(std, rel=0.02)
        and abs(draws.mean()) < 0.02 * std
    )
    assert (
        np.abs(draws).max() > 3.5 * std
        if bound is None
        else np.abs(draws).max() == pytest.approx(bound, rel=0.01)
    )


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_orthogonal(shape):
    matrix = fw.create_parameter(shape, "float64", default_initializer=init.Orthogonal(2.0)).numpy()
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2.0)


def test_dirac_makes_a_convolution_copy_its_input():
    x = fw.randn([1, 4, 3, 5])
    layer = nn.Conv2D(4, 6, 3, padding=1, groups=2, weight_attr=init.Dirac(2))
    y = layer(x).numpy()
    np.testing.assert_allclose(y[:, [0, 1, 3, 4]], x, atol=1e-6)
    assert not y[:, [2, 5]].any()


@pytest.mark.parametrize("stride", [2, 3])
def test_bilinear_makes_a_transposed_convolution_interpolate(stride):
    x = fw.randn([1, 1, 4, 5])
    size = 2 * stride - stride % 2
    layer = nn.Conv2DTranspose(1, 1, size, stride, stride // 2, weight_attr=init.Bilinear())
    expected = ndimage.zoom(x.numpy()[0, 0], stride, order=1, mode="grid-constant", grid_mode=True)
    np.testing.assert_allclose(layer(x)[0, 0], expected, atol=1e-6)


def test_a_global_initializer_replaces_defaults_but_not_a_parameters_own():
    init.set_global_initializer(init.Constant(2), init.Constant(3))
    try:
        layer = nn.Conv1D(1, 1, 1)
        own = nn.Linear(1, 1, init.Constant(5))
    finally:
        init.set_global_initializer(None)
    assert (layer.weight.item(), layer.bias.item(), own.weight.item()) == (2, 3, 5)
    assert nn.Linear(1, 1).bias.item() == 0
