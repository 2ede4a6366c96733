"""Layers that build indices or weights of their own keep to the place of their input."""

import copy

import pytest

import framework as fw
from framework import nn
from framework.nn import functional as F
from tests.places import assert_on_gpu_and_close

pytestmark = pytest.mark.filterwarnings("ignore:.* has no GPU kernel")

FUNCTIONS = {
    "bicubic": lambda x: F.interpolate(x, [5, 2], mode="bicubic"),
    "antialiased": lambda x: F.interpolate(x, 2, mode="bilinear", antialias=True),
    "unpooled": lambda x: F.max_unpool2d(*F.adaptive_max_pool2d(x, 2, True), 2),
    "warped": lambda x: F.grid_sample(x, F.affine_grid(x[:, 0, :2], x.shape)),
    "ctc": lambda x: F.ctc_loss(x[0], [[1], [2], [1]], [2, 2, 1], [1, 1, 1]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_gradient(name):
    def run(x):
        x.stop_gradient = False
        y = FUNCTIONS[name](x)
        return y, fw.grad(y.sin(), x)

    fw.seed(0)
    x = fw.randn([1, 2, 3, 3], "float64")
    assert_on_gpu_and_close(run(x.cuda()), run(x), 1e-10)


def test_a_spectral_norm_of_a_layer_that_is_on_the_gpu_already():
    on_gpu = nn.utils.spectral_norm(nn.Linear(3, 2).double().cuda())
    on_cpu = copy.deepcopy(on_gpu).cpu()
    x = fw.randn([2, 3], "float64")
    assert_on_gpu_and_close(
        [on_gpu(x.cuda()), on_gpu.weight_u], [on_cpu(x), on_cpu.weight_u], 1e-10
    )
