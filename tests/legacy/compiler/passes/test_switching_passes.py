"""Each pass can be switched off by name."""

import pytest

import framework as fw
from framework.compiler import compiler_options
from framework.compiler.options import PASSES
from tests.pinn_cases import (
    check,
    kuramoto,
    make,
)


@pytest.mark.parametrize("disabled", PASSES)
def test_each_pass_can_be_switched_off(disabled):
    step = make(lambda p, x: fw.sqrt(kuramoto(p, x)), [2, 6, 6, 1])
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
