"""Programs on which the fuzzer saw Taylor mode multiply a selected zero by an infinite or NaN slope."""

import numpy as np
import pytest

import framework as fw

F = fw.nn.functional


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fw.sqrt(F.relu(x)),
        lambda x: fw.acosh(F.hardswish(x * 4)),
        lambda x: fw.atanh(fw.cosh(F.hardshrink(x, 2.0))),
    ],
)
def test_a_flat_piece_has_zero_derivatives_whatever_follows_it(function):
    @fw.jit.to_static(full_graph=True)
    def derivatives(x):
        x.stop_gradient = False
        (first,) = fw.grad(function(x), x, create_graph=True)
        return first, fw.grad(first, x)[0]

    assert [result.tolist() for result in derivatives(np.array([[-1.0], [-1.5]]))] == [
        [[0.0], [0.0]]
    ] * 2
