"""Ops that shift or scale by a largest element take a None dimension that is fed empty."""

import numpy as np
import pytest
import scipy.special

import framework as fw

F = fw.nn.functional
CASES = {
    "softmax": (F.softmax, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    "log_softmax": (F.log_softmax, lambda x: x - np.log(np.exp(x).sum(1, keepdims=True))),
    "logsumexp": (lambda x: fw.logsumexp(x, 1), lambda x: scipy.special.logsumexp(x, 1)),
    "norm": (lambda x: fw.linalg.norm(x, 2, 1), lambda x: np.sqrt((x * x).sum(1))),
    "max norm": (lambda x: fw.linalg.norm(x, np.inf, 1), lambda x: np.abs(x).max(1, initial=0)),
    "normalize": (F.normalize, lambda x: x / np.sqrt((x * x).sum(1, keepdims=True))),
}


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_reduced_axis_may_be_fed_empty(name, compile):
    function, reference = CASES[name]
    with fw.static.program_guard(program := fw.static.Program()):
        x = fw.static.data("x", [2, None], "float64")
        x.stop_gradient = False
        y = function(x)
        (slope,) = fw.static.gradients(y, x)
    for width in (0, 3):
        fed = np.linspace(-2, 1, 2 * width).reshape(2, width)
        found, slopes = fw.static.Executor(compile=compile).run(program, {"x": fed}, [y, slope])
        with np.errstate(divide="ignore"):
            np.testing.assert_allclose(found, reference(fed), rtol=1e-12, strict=True)
        np.testing.assert_allclose(
            function(fw.to_tensor(fed)).numpy(), found, rtol=1e-12, strict=True
        )
        assert slopes.shape == fed.shape


def test_max_of_an_axis_that_is_fed_empty_is_refused():
    with fw.static.program_guard(program := fw.static.Program()):
        y = fw.static.data("x", [2, None], "float64").max(1)
    with pytest.raises(ValueError, match="no extreme element"):
        fw.static.Executor().run(program, {"x": np.zeros((2, 0))}, [y])
