"""The short path must be indistinguishable from the general dispatch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
import prim
from framework.core.shortcut import apply_binary, apply_unary
from framework.core.tensor import wrap
from prim.families import Elementwise

OPS = [
    op
    for op in prim.ops().values()
    if type(op) is Elementwise and "f" in op.accepts and len(op.partials) <= 2
]


@pytest.mark.parametrize(
    "op", [op for op in OPS if not op.samples[0].attrs], ids=lambda op: op.name
)
@pytest.mark.parametrize("shapes", [[(2, 3), (2, 3)], [(2, 1), (3,)]])
def test_values_and_gradients_are_those_of_the_general_path(op, shapes):
    rng = np.random.default_rng(0)
    xs = [
        fw.to_tensor(rng.uniform(0.2, 0.8, shape), stop_gradient=False)
        for shape in shapes[: len(op.partials)]
    ]
    short = wrap((apply_unary if len(xs) == 1 else apply_binary)(op, *(x.value for x in xs)))
    general = op(*xs)
    assert_array_equal(short.numpy(), general.numpy(), strict=True)
    assert short.stop_gradient == general.stop_gradient
    if not general.stop_gradient:
        for found, expected in zip(fw.grad(short, xs), fw.grad(general, xs), strict=True):
            assert_array_equal(found.numpy(), expected.numpy(), strict=True)


def test_mixed_dtypes_are_still_promoted():
    single = fw.to_tensor([1.0], "float32")
    assert (single * fw.to_tensor([1.0], "float64")).dtype == fw.float64
    assert (
        (single * np.float64(2)).dtype
        == (single * 2.0).dtype
        == (single * fw.to_tensor([2])).dtype
        == fw.float32
    )
    assert (fw.to_tensor([1]) * 0.5).dtype == fw.tanh(fw.to_tensor([1])).dtype == fw.float32


def test_a_shape_error_names_the_op_and_the_operands():
    with pytest.raises(
        prim.ShapeError, match=r"add\(float32\[2\], float32\[3\]\).*test_shortcut.py"
    ):
        fw.ones([2]) + fw.ones([3])


@pytest.mark.parametrize("axis", [(0,), (0, 1), (1,), (2,), (1, 2), (0, 2)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_large_sums_match_numpy(axis, keepdim):
    x = np.random.default_rng(0).uniform(size=(150, 7, 5))
    assert_allclose(
        fw.sum(x, axis, keepdim=keepdim).numpy(),
        x.sum(axis, keepdims=keepdim),
        rtol=1e-13,
        strict=True,
    )
