"""A graph of elementwise ops as one op, which generated code computes in a single pass over an array."""

from collections.abc import Callable

import numpy as np

from framework.compiler.cpu.loops.direct import run_directly
from framework.compiler.options import Options
from framework.compiler.pipeline import optimise
from framework.core.graph import Graph, trace
from framework.core.replay import evaluate
from prim.dtypes import DType
from prim.families import Elementwise
from prim.shapes import Type
from prim.value import Value


def _by_numpy(x: np.ndarray, *, graph: Graph) -> np.ndarray:
    return evaluate(graph, [x])[0]


_formula = Elementwise("formula", doc="Never differentiated.", kernel=_by_numpy, partials=[None])
_formula.accelerate(run_directly, 1)


def fused(function: Callable[[Value], Value], dtype: DType) -> Callable[[np.ndarray], np.ndarray]:
    """`function` for arrays of any shape. It acts on each element alone, and may take gradients."""
    # A vector, since Taylor mode needs rows. Nothing in the result depends on its length.
    types = [Type((2,), dtype)]
    graph = optimise(
        trace(lambda x: [function(x)], types), types, Options(disabled=frozenset({"tiles"}))
    ).graph
    return lambda x: _formula.run([x], {"graph": graph})
