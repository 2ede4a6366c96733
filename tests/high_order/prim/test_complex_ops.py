"""Every op either refuses complex operands or is right on them, from its own samples."""

import numpy as np
import pytest

import framework as fw
import prim
from prim.dtypes import is_inexact


def with_imaginary_parts(sample):
    rng = np.random.default_rng(0)
    return [
        x + 1j * rng.uniform(0.1, 0.3, x.shape) if x.dtype.kind == "f" else x
        for x in sample.draw(rng)
    ]


def takes(op, arrays, attrs):
    try:
        op.result_type(arrays, attrs)
    except (prim.DTypeError, prim.ShapeError):
        return False
    return True


ACCEPTED, REFUSED = [], []
for name, op in prim.ops().items():
    for number, sample in enumerate(op.samples):
        if any(x.dtype.kind == "f" for x in sample.draw(np.random.default_rng(0))):
            arrays = [np.asarray(x) for x in with_imaginary_parts(sample)]
            case = pytest.param(op, arrays, sample.attrs, id=f"{name}-{number}")
            (ACCEPTED if takes(op, arrays, sample.attrs) else REFUSED).append(case)


def test_the_arithmetic_is_accepted_and_what_needs_an_order_is_not():
    accepted, refused = ({case.values[0].name for case in cases} for cases in (ACCEPTED, REFUSED))
    assert {"multiply", "exp", "matmul", "solve", "svd", "eigh", "cumprod", "gather"} <= accepted
    assert {"maximum", "less_than", "argsort", "floor", "softmax", "variance", "abs"} <= refused


@pytest.mark.parametrize(("op", "arrays", "attrs"), REFUSED)
def test_eager_mode_refuses_what_a_program_does(op, arrays, attrs):
    for stop_gradient in (True, False):
        tensors = [
            fw.to_tensor(x, stop_gradient=stop_gradient or not is_inexact(x.dtype)) for x in arrays
        ]
        with pytest.raises(prim.DTypeError):
            op(*tensors, **attrs)


@pytest.mark.parametrize(("op", "arrays", "attrs"), ACCEPTED)
def test_values_and_derivatives(op, arrays, attrs):
    results = fw.tree.leaves(op(*arrays, **attrs))
    if op.differentiable and any(is_inexact(x.dtype) for x in results):
        fw.testing.check_vjp(op, arrays, attrs, order=2)
        fw.testing.check_jvp(op, arrays, attrs, order=2)
    else:
        fw.testing.check_op(op, op, arrays, attrs)
