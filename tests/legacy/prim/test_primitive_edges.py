"""Primitives at the edges of their domains."""

import numpy as np
import pytest

import framework as fw
import prim
from prim import DTypeError


@pytest.mark.parametrize(
    "run", [lambda function: function, fw.jit.to_static], ids=["eager", "compiled"]
)
@pytest.mark.parametrize("exponent", [-1.5, 2.0])
def test_the_power_primitive_keeps_its_dtype_or_refuses(run, exponent):
    counts = fw.to_tensor([1, 4])
    with pytest.raises(DTypeError, match="needs a floating base"):
        run(lambda x: prim.power(x, exponent=exponent))(counts)
    np.testing.assert_allclose(run(lambda x: x**exponent)(counts), [1, 4**exponent], rtol=1e-6)


def test_the_product_of_one_infinite_factor_has_slope_one():
    with fw.static.program_guard(program := fw.static.Program()):
        x = fw.static.data("x", [None], "float64")
        _, slope = fw.func.jvp(fw.prod, [x], [fw.ones_like(x)])
    assert fw.static.Executor().run(program, {"x": [np.inf]}, [slope]) == [1]
