"""A graph that simplifies as it is built.

It decomposes composites, folds constants, applies the rewrites and merges common subexpressions.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

import prim
from framework.calculus.gradient_op import gradient
from framework.compiler.passes.markers import curve, variable
from framework.compiler.passes.rewrites import REWRITES, constant_of, sink_broadcasts
from framework.core.fingerprint import attribute_key
from framework.core.graph import Graph
from framework.core.symbol import Symbol
from prim.families import Composite, Elementwise
from prim.op import Op
from prim.operand import Attrs, recording
from prim.shapes import element_count, is_concrete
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
        if isinstance(op, Composite):
            return op.decompose(inputs, attrs)
        if self._final and op in (variable, prim.stop_gradient):
            return inputs[0]
        key = _key(op, inputs, attrs)
        if key is None:
            return self.append(op, inputs, attrs)
        if key not in self._seen:
            simpler = self._simplified(op, inputs, attrs) if self._rewriting else None
            self._seen[key] = self.append(op, inputs, attrs) if simpler is None else simpler
        return self._seen[key]

    def _simplified(self, op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
        if op in (variable, curve, prim.constant) or op.multiple:
            return None
        # Checked first, so that no rewrite hides a mismatch of sizes that were symbolic until now.
        shape = op.result_type(inputs, attrs, self.line).shape
        foldable = all(x.node.op is prim.constant for x in inputs) and op is not prim.broadcast_to
        if (
            foldable
            and is_concrete((*shape, *attrs.values()))
            and int(element_count(shape)) <= _SMALL
        ):
            with recording(None):
                folded = np.array(op.run([constant_of(x) for x in inputs], attrs))
            return prim.constant(value=folded)
        for rule in [
            *([sink_broadcasts] if isinstance(op, Elementwise) else []),
            *REWRITES.get(op, ()),
        ]:
            if (simpler := rule(op, inputs, attrs)) is not None:
                return simpler
        return None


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
