"""`detect_anomaly` names the op that made a NaN, and its line."""

import sys

import numpy as np
import pytest

import framework as fw
from framework.autograd import detect_anomaly


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    return (lambda f: f) if request.param == "eager" else fw.jit.to_static(full_graph=True)


def tensor(data, grad=True):
    return fw.to_tensor(np.array(data, "float64"), stop_gradient=not grad)


def test_an_anomaly_names_the_op_and_the_line(mode):
    def function(x):
        return fw.log(x - 2) * 3

    with pytest.raises(FloatingPointError) as caught, detect_anomaly():
        mode(function)(tensor([1.0]))
    assert (
        str(caught.value)
        == f"log made a NaN, at {__file__}:{function.__code__.co_firstlineno + 1}."
    )
    assert sys.getprofile() is None and np.isnan(float(function(tensor(1.0))))


def test_an_anomaly_in_a_gradient_names_the_forward_line():
    def function(x):
        root = fw.sqrt(x)
        return root * root

    line = function.__code__.co_firstlineno + 1
    with (
        pytest.raises(FloatingPointError, match=rf"gradient of sqrt .*:{line}\."),
        detect_anomaly(),
    ):
        function(tensor([0.0])).backward()


def test_masked_and_given_nans_are_no_anomalies():
    x = tensor([0.0, 4.0])
    with detect_anomaly():
        fw.where(x > 0, fw.sqrt(x), x).sum().backward()
        assert np.isnan(float(tensor(np.nan) + 1))
    assert x.grad.tolist() == [1.0, 0.25]


def test_anomaly_in_a_forward_derivative():
    with (
        pytest.raises(fw.autograd.AnomalyError, match="forward derivative of sqrt made a NaN"),
        detect_anomaly(),
    ):
        fw.func.jvp(lambda x: fw.sqrt(x * 0) + 1, (1.0,), (1.0,))
    with detect_anomaly():
        assert (
            fw.func.jvp(lambda x: fw.where(x > 0, x, fw.sqrt(x * 0)), (1.0,), (1.0,))[1].item() == 1
        )
