"""A graph of elementwise ops as one op, which generated code computes in a single pass."""

from collections.abc import Callable

import numpy as np

from framework.compiler.backend import host_backend
from framework.compiler.options import Options
from framework.compiler.pipeline import optimise
from framework.core.graph import Graph, trace
from framework.core.replay import evaluate
from prim.dtypes import DType
from prim.families import Elementwise
from prim.shapes import Type
from prim.value import Value


def _by_numpy(x: np.ndarray, *, graph: Graph) -> np.ndarray:
    return np.asarray(evaluate(graph, [x])[0])


_formula = Elementwise("formula", doc="Never differentiated.", kernel=_by_numpy, partials=[None])


def fused(function: Callable[[Value], Value], dtype: DType) -> Callable[[np.ndarray], np.ndarray]:
    """Compile `function` into one loop over an array of any shape.

    `function` must act on each element alone, and may take gradients.
    """
    # A vector, since Taylor mode needs rows. Nothing in the result depends on its length.
    types = [Type((2,), dtype)]
    traced = trace(lambda x: [function(x)], types)
    optimised = optimise(traced, types, Options(disabled=frozenset({"tiles"})))
    attrs = {"graph": optimised.graph}
    kernel = host_backend().eager_kernel(_formula)

    def run(x: np.ndarray) -> np.ndarray:
        result = None if kernel is None else kernel.run([x], attrs)
        return _formula.run([x], attrs) if result is None else result

    return run
