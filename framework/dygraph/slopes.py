"""Keeps the derivatives of an activation, so that nested sweeps compute each of them once.

Left to its rule, tanh would be differentiated afresh by every sweep, each time adding several nodes
that all later sweeps must cross. Here its n-th derivative is one node, filled by one compiled loop,
whose own slope is the next one. All of them refer only to the operand, so there are no cycles.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

import prim
from framework.calculus.gradient_op import GradientRequest
from framework.core.levels import BASE_TAPE
from framework.core.node import Node
from framework.core.taped import Taped
from prim.dtypes import DType, float32, float64
from prim.families.elementwise import Elementwise, Sloped
from prim.layout import ones_like
from prim.op import Op
from prim.shapes import type_of
from prim.value import Value

# On smaller arrays, compiling would take long to pay.
SMALLEST_SIZE = 1024

# Smooth functions whose rules read only the operand, and their derivatives as they come to be needed.
_towers: dict[Op | None, tuple[Op, int]] = {
    op: (op, 0) for op in (prim.tanh, prim.sigmoid, prim.sin, prim.cos, prim.erf)
}


def remember_slope(node: Node) -> None:
    """If `node` is a large activation on the base tape, put its slope where its rule will find it."""
    if node.op not in _towers:
        return
    (x,), (out,), (source,) = node.inputs, node.outputs, node.sources
    if type(out) is Sloped and out.slope.source[0].inputs is not None:
        return
    # Graphs share the slope's node, which `backward` releases. With a leaf as operand, they might
    # have shared nothing else, and a second `backward` would be refused only because of this.
    if (
        type(x) is not np.ndarray
        or x.size < SMALLEST_SIZE
        or source is None
        or source[0].op is None
    ):
        return
    if x.dtype in (float32, float64):
        function, order = _towers[node.op]
        slope = _derivative(function, order + 1)(Taped(x, source, BASE_TAPE))
        node.outputs = (Sloped(*type_of(x), slope),)


@cache
def _derivative(function: Op, order: int) -> Op:
    op = Elementwise(
        f"{function.name}_derivative_{order}",
        doc="Only ever on a tape.",
        kernel=partial(_evaluate, function, order),
        partials=[lambda x, _out: _derivative(function, order + 1)(x)],
    )
    _towers[op] = function, order
    return op


def _evaluate(function: Op, order: int, x: np.ndarray) -> np.ndarray:
    return _compiled(function, order, x.dtype)(x)


@cache
def _compiled(function: Op, order: int, dtype: DType) -> Callable[[np.ndarray], np.ndarray]:
    from framework.compiler.formulas import fused  # Here, to keep `import framework` quick.

    def nested(x: Value) -> Value:
        y = function(x)
        for _ in range(order):
            (y,) = GradientRequest([y], [ones_like(y)], [x]).defer()
        return y

    return fused(nested, dtype)
