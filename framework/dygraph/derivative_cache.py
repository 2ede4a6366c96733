"""Keeps the derivatives of an activation, so that nested backward passes compute each only once.

Left to its rule, an activation is differentiated afresh by every pass, each time adding several
nodes that all later passes must cross. Here its n-th derivative is one node, filled by one compiled
loop, whose own derivative is the next one. All refer only to the operand, so there are no cycles.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from framework.calculus.gradient_op import GradientRequest
from framework.core.levels import BASE_TAPE
from framework.core.node import Node
from framework.core.taped import Taped
from prim.dtypes import DType, float32, float64
from prim.families.elementwise import CachedDerivative, Elementwise
from prim.layout import ones_like
from prim.op import Op
from prim.value import Value

# On smaller arrays, compiling would take long to pay.
SMALLEST_SIZE = 1024

# For each op made here: the function that it is a derivative of, and the order.
_ORDERS: dict[Op, tuple[Op, int]] = {}


def cache_derivative(node: Node) -> None:
    """If `node` is a large activation, put its derivative where its rule will find it.

    The node is on the base tape, and has one operand.
    """
    (x,) = node.inputs
    if type(x) is not np.ndarray or x.size < SMALLEST_SIZE or node.attrs:
        return
    out = node.outputs[0]
    if type(out) is CachedDerivative and _is_unreleased(out.derivative):
        return
    # Graphs share the derivative's node, which `backward` releases. With a leaf as operand they
    # might share nothing else, and a second `backward` would be refused only because of this.
    (source,) = node.sources
    if source is None or source[0].op is None or not isinstance(node.op, Elementwise):
        return
    function, order = _ORDERS.get(node.op, (node.op, 0))
    if _is_worth_caching(function, x.dtype):
        derivative = _derivative_op(function, order + 1)(Taped(x, source, BASE_TAPE))
        node.outputs = (CachedDerivative(x.shape, x.dtype, derivative),)


def _is_unreleased(derivative: Value) -> bool:
    return isinstance(derivative, Taped) and derivative.source[0].inputs is not None


@cache
def _is_worth_caching(function: Op, dtype: DType) -> bool:
    if dtype not in (float32, float64):
        return False
    from framework.compiler.backend import host_backend  # Here, to keep `import framework` quick.

    lowering = host_backend().lowering(function, [dtype], {})
    return lowering is not None and lowering.cache_derivatives


@cache
def _derivative_op(function: Op, order: int) -> Op:
    op = Elementwise(
        f"{function.name}_derivative_{order}",
        doc="Only ever on a tape.",
        kernel=partial(_evaluate, function, order),
        partials=[lambda x, _out: _derivative_op(function, order + 1)(x)],
    )
    _ORDERS[op] = function, order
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
