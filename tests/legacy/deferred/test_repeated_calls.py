"""A call that has been seen takes shortcuts. One that only resembles it must not."""

from contextlib import nullcontext

import numpy as np
import pytest

import framework as fw
from framework.nn.functional import linear
from tests.deferring import always_deferring


def leaf(*shape, dtype="float32"):
    values = np.random.default_rng(len(shape)).normal(size=shape).astype(dtype)
    return fw.to_tensor(values, stop_gradient=False)


@pytest.mark.parametrize("block", [nullcontext, always_deferring])
def test_keys_that_compare_equal_keep_their_own_meanings(block):
    x = leaf(3, 4)
    keys = [1, True, np.int64(1), (1, 0), (True, 0), np.s_[1:, 0], np.s_[1::2, None, ..., -1], ()]
    with block():
        for key in keys * 2:
            x.clear_grad(set_to_zero=False)
            part = (x * 2)[key]
            part.sum().backward()
            expected = np.zeros((3, 4))
            expected[key] = 2
            np.testing.assert_array_equal(part.numpy(), (x.numpy() * 2)[key], strict=True)
            np.testing.assert_array_equal(x.grad.numpy(), expected)
        for key in (1.0, (1, 0.0), np.s_[1.0:, 0], (3, 0), slice(1, ...)):
            with pytest.raises((IndexError, TypeError)):
                (x * 2)[key]


def outcome(call):
    """Return the result and the gradients for the operands, or else the error's type."""
    function, *operands = call()
    try:
        y = function(*operands)
    except (TypeError, ValueError) as error:
        return type(error)
    return [t.numpy() for t in (y, *fw.grad((y * y).sum(), operands))]


def stack(*operands):
    return fw.stack(operands, -1)


CALLS = [
    lambda: (linear, leaf(5, 3), leaf(3, 2), leaf(2)),
    lambda: (linear, leaf(5, 3), leaf(3, 2), leaf(2, dtype="float64")),
    lambda: (linear, leaf(5, 3, dtype="float64"), leaf(3, 2), leaf(2)),
    lambda: (linear, leaf(5, 3), leaf(3, 2), leaf(3)),
    lambda: (linear, leaf(5, 3), leaf(3, 2), leaf(4, 1, 1)),
    lambda: (fw.func.vmap(linear, (0, None, None)), leaf(4, 5, 3), leaf(3, 2), leaf(2)),
    lambda: (fw.func.grad(lambda *xs: linear(*xs).sin().sum()), leaf(5, 3), leaf(3, 2), leaf(2)),
    lambda: (stack, leaf(2), leaf(2)),
    lambda: (stack, leaf(2), leaf(3)),
    lambda: (stack, leaf(2), leaf(2, dtype="float64")),
    lambda: (fw.subtract, leaf(2), leaf(2)),
    lambda: (fw.subtract, leaf(2), leaf(2, dtype="float64")),
    lambda: (fw.func.grad(lambda x, y: (x * y * x).sum()), leaf(2), leaf(2)),
]


def test_calls_that_differ_in_a_type_or_a_transform():
    expected = list(map(outcome, CALLS))
    assert sum(isinstance(x, type) for x in expected) == 4
    with always_deferring():
        found = list(map(outcome, CALLS * 2))
    for got, want in zip(found, expected * 2, strict=True):
        if isinstance(want, type):
            assert got is want
            continue
        for a, b in zip(got, want, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5, strict=True)


def test_a_known_op_stays_off_the_tape_under_no_grad():
    x = leaf(3)
    with always_deferring():
        assert not (x * x).sin().stop_gradient
        square = x * x
        with fw.no_grad():
            assert (x * x).stop_gradient and square.sin().stop_gradient
