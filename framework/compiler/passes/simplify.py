"""A graph that simplifies as it is built.

It decomposes composites, splits complex arithmetic, folds constants, applies the rewrites and
merges common subexpressions.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

import prim
from framework.calculus.gradient_op import gradient
from framework.compiler.backend import host_backend
from framework.compiler.elementwise_composite import ElementwiseComposite
from framework.compiler.passes.complex_parts import split_complex
from framework.compiler.passes.markers import before_reshapes, curve, pending, variable
from framework.compiler.passes.rewrites import (
    FINAL_REWRITES,
    REWRITES,
    constant_of,
    sink_broadcasts,
)
from framework.compiler.resizing import computed
from framework.core.fingerprint import attribute_key
from framework.core.graph import Graph, append_typed
from framework.core.symbol import Symbol
from prim.families import Composite, Elementwise
from prim.op import Op
from prim.operand import Attrs, recording
from prim.shapes import Shape, element_count, is_concrete
from prim.value import Value

# Folding or comparing larger constants would cost more memory and time than it saves.
_SMALL = 4096
_COMMUTATIVE = (prim.add, prim.multiply, prim.equal, prim.not_equal)


class Simplifier(Graph):
    """With `final`, no gradient is left to take, so the ops that only steer gradients go too."""

    def __init__(self, rewriting: bool = True, final: bool = False) -> None:
        super().__init__()
        self._rewriting = rewriting
        self._final = final
        self._seen: dict[Hashable, Value] = {}

    def record(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        inputs = [self.own(operand) for operand in op.typed(operands)]
        if isinstance(op, Composite) and not self._keeps_whole(op, inputs):
            return op.decompose(inputs, attrs)
        # Passes get a marker back by undoing its reshape, which a split would hide.
        is_kept = op is prim.reshape and not self._final and _is_marker(inputs[0])
        if not is_kept and (result := split_complex(op, inputs, attrs)) is not None:
            return result
        if self._final and op in (variable, curve, prim.stop_gradient):
            return inputs[0]
        if self._final and op.expansion is not None:
            return op.expansion(*inputs, **attrs)
        key = _key(op, inputs, attrs)
        if key is None:
            return self.append(op, inputs, attrs)
        result = self._seen.get(key)
        if result is None:
            result = self._seen[key] = self._simplest(op, inputs, attrs)
        return result

    def _keeps_whole(self, op: Composite, inputs: Sequence[Symbol]) -> bool:
        return self._rewriting and isinstance(op, ElementwiseComposite) and op.stays_whole(inputs)

    def _simplest(self, op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Any:
        """Record a constant, a rewrite or, failing those, the op itself."""
        if not self._rewriting or op in (variable, curve, prim.constant) or op.multiple:
            return self.append(op, inputs, attrs)
        # Inferred first, so that no rewrite hides a mismatch of sizes that were symbolic until now.
        inferred = op.result_type(inputs, attrs, self.line)
        if _can_fold(op, inputs, attrs, inferred.shape):
            folded = computed(_fold, op, tuple(attrs.items()), *map(constant_of, inputs))
            return prim.constant(value=folded)
        shared = [sink_broadcasts] if isinstance(op, Elementwise) else []
        last = FINAL_REWRITES.get(op, ()) if self._final else ()
        for rule in (*shared, *REWRITES.get(op, ()), *last):
            if (simpler := rule(op, inputs, attrs)) is not None:
                return simpler
        return append_typed(self, op, inputs, attrs, [inferred]).outputs[0]


def _is_marker(x: Symbol) -> bool:
    """Tell whether `x` is a marker's result, in any shape."""
    return before_reshapes(x).node.op in (variable, curve)


def _can_fold(op: Op, inputs: Sequence[Symbol], attrs: Attrs, shape: Shape) -> bool:
    if op in (prim.broadcast_to, pending) or any(x.node.op is not prim.constant for x in inputs):
        return False
    # Generated code and NumPy may round cos(c) apart, and `cos(x) - cos(c)` must be 0 at x = c.
    lowering = host_backend().lowering(op, [x.dtype for x in inputs], attrs)
    if lowering is not None and lowering.approximate:
        return False
    return is_concrete((*shape, *attrs.values())) and element_count(shape) <= _SMALL


def _fold(op: Op, attrs: Iterable[tuple[str, Any]], *arrays: np.ndarray) -> np.ndarray:
    with recording(None):
        return np.array(op.run(arrays, dict(attrs)))


def _key(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Hashable:
    """Make a key that is equal for applications with equal results. None if it must not merge."""
    if op is prim.constant:
        array = attrs["value"]
        return (array.dtype, array.shape, array.tobytes()) if array.size <= _SMALL else id(array)
    if (
        op.effectful
        or op.reentrant
        or op is gradient
        or any(isinstance(x, Graph) for x in attrs.values())
    ):
        return None
    operands = frozenset(inputs) if op in _COMMUTATIVE else tuple(inputs)
    return op, operands, *[(name, attribute_key(value)) for name, value in attrs.items()]
