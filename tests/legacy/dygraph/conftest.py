import numpy as np
import pytest

import framework as fw
from framework.calculus.gradient_op import expand_gradients
from framework.core.graph import trace
from framework.core.program import BaseProgram
from framework.core.replay import evaluate
from framework.core.tensor import wrap
from prim.shapes import type_of


def call_on_leaves(function, tensors):
    for tensor in tensors:
        tensor.stop_gradient = False
    return function(*tensors)


def run_eagerly(function, *arrays):
    results = call_on_leaves(
        function, [fw.to_tensor(np.array(array, "float64")) for array in arrays]
    )
    return [result.numpy() for result in results]


def run_recorded(function, *arrays):
    arrays = [np.array(array, "float64") for array in arrays]

    def body(*symbols):
        results = call_on_leaves(function, [wrap(symbol) for symbol in symbols])
        return [result.detach().value for result in results]

    return evaluate(expand_gradients(trace(body, map(type_of, arrays), BaseProgram())), arrays)


@pytest.fixture(params=[run_eagerly, run_recorded], ids=["eager", "recorded"])
def run(request):
    """Calls a function on float64 leaves, at once or through a Program, and gives arrays."""
    return request.param
