"""Each pass can be switched off by name."""

import pytest

import framework as fw
from framework.compiler import compiler_options
from framework.compiler.options import PASSES
from tests.pinn_cases import (
    check,
    kuramoto,
    make,
    mean_square,
    mlp,
)


@pytest.mark.parametrize("disabled", PASSES)
def test_each_pass_can_be_switched_off(disabled):
    loss, widths, rows = {
        "reorder": (lambda p, x: mean_square(mlp(p, x, lambda h: h)), [64, 64, 1], 900),
        "chunks": (lambda p, x: mean_square(mlp(p, x)), [2, 300, 300, 1], 6000),
        "native": (lambda p, x: mean_square(mlp(p, x)[x.argmax(1)]), [2, 6, 1], 53),
    }.get(disabled, (lambda p, x: fw.sqrt(kuramoto(p, x)), [2, 6, 6, 1], 53))
    step = make(loss, widths, rows)
    usual = step.explain()
    with compiler_options(disable=[disabled]):
        check(step)
        assert step.explain() != usual


def test_an_unknown_pass_is_refused():
    with (
        pytest.raises(ValueError, match="no pass is named 'tile'"),
        compiler_options(disable=["tile"]),
    ):
        pass
