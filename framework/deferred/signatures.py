"""What is known of an op from the types of its operands, worked out once for each such call."""

from collections.abc import Hashable, Iterable, Sequence
from enum import Enum, auto
from math import prod
from typing import Any

import numpy as np

import prim
from framework.core.deferred_whole import DeferredWhole
from framework.core.device_array import DeviceArray
from framework.core.graph import trace
from framework.core.op_origins import BUILT_IN
from prim.dtypes import is_inexact
from prim.families import BilinearOp, Composite, Cumulative, Elementwise, Reduction
from prim.op import Flags, Op
from prim.operand import LITERALS, Attrs
from prim.shapes import Type, is_concrete, type_of

# No floating values make these raise.
_TOTAL = (Elementwise, Reduction, BilinearOp, Cumulative, Composite)
# A smaller op on arrays takes no longer to run than to record.
WORTH_FUSING = 4096
# The microseconds that the smallest op takes in eager code.
_DISPATCH = 3.0


class Timing(Enum):
    """When an op runs. Whatever may raise runs at its own line, as in eager code."""

    LATER = auto()
    # Its indices are checked now.
    LATER_IF_IN_RANGE = auto()
    # It may still be part of a compiled backward pass.
    NOW = auto()
    # The eager engine takes it, and raises any error about its types.
    EAGERLY = auto()


class Signature:
    """An op with its attributes, its operands' types, and which of them are `wanted` by the tape.

    Equal ones are one object, so a graph's key can hold them by identity.

    Attributes:
        types: Those of the results.
        unknown: A None for each result, which is what an application starts with.
        numbers: The position of each operand that is a Python number, and the dtype that it takes.
        is_taped: Whether it leaves a node on the tape.
        is_plain: Whether it can wait, and leaves a node with one result on the tape.
        is_number: Whether it is plain and its result has one element, as a loss has.
        is_heavy: Whether it pays to defer it even if it is off the tape and its operands are ready.
        passes_all: Whether a cotangent at its result is sure to reach every wanted operand.
        cost: An estimate of its time in eager code, in microseconds.
    """

    __slots__ = (
        "attrs",
        "cost",
        "is_heavy",
        "is_number",
        "is_plain",
        "is_taped",
        "key",
        "numbers",
        "op",
        "passes_all",
        "timing",
        "types",
        "unknown",
        "wanted",
    )

    def __init__(
        self, key: Hashable, op: Op, operands: Sequence[Any], attrs: Attrs, wanted: Flags
    ) -> None:
        self.key = key
        self.op = op
        self.attrs = dict(attrs)
        self.wanted = wanted
        self.timing = Timing.EAGERLY
        self.is_plain = self.is_number = False
        self.cost = _DISPATCH
        # Any other op may read Python state in its kernel or its rules, so it cannot wait.
        if op not in BUILT_IN and not isinstance(op, EngineOp):
            return
        try:
            typed = op.typed(operands)
            inferred = op.infer([Type(x.shape, x.dtype) for x in typed], attrs)
        except (ValueError, TypeError, IndexError, OverflowError):
            return
        self.types: tuple[Type, ...] = tuple(inferred) if op.multiple else (inferred,)
        if not all(is_concrete(result.shape) for result in self.types):
            return
        self.unknown = (None,) * len(self.types)
        self.timing = _timing(op, typed)
        self.numbers = [(k, typed[k].dtype) for k, x in enumerate(operands) if type(x) in LITERALS]
        self.is_taped = any(wanted) and any(is_inexact(result.dtype) for result in self.types)
        self.is_plain = self.timing is Timing.LATER and self.is_taped and not op.multiple
        self.is_number = self.is_plain and prod(self.types[0].shape) == 1
        self.passes_all = not (isinstance(op, EngineOp) or _has_zero_derivative(op, attrs))
        self.is_heavy = _size(typed, self.types) >= WORTH_FUSING and _does_arithmetic(op)
        self.cost = _cost(op, typed, self.types, attrs)


class EngineOp(Op):
    """A backward pass or an optimizer's step, which a pending graph holds as one node."""

    multiple = True


def _size(operands: Sequence[Any], results: Sequence[Any]) -> int:
    return max(prod(x.shape) for x in (*operands, *results))


def _cost(op: Op | None, operands: Sequence[Any], results: Sequence[Any], attrs: Attrs) -> float:
    if isinstance(op, DeferredWhole):
        graph = trace(lambda *values: [op(*values, **attrs)], map(type_of, operands))
        return sum(_cost(x.op, x.inputs, x.outputs, x.attrs) for x in graph.nodes)
    cost = _DISPATCH + _size(operands, results) / 3000
    if isinstance(op, BilinearOp):
        cost += prod(results[0].shape) * operands[0].shape[-1] / 25_000
    return cost


def _timing(op: Op, operands: Iterable[Any]) -> Timing:
    if isinstance(op, EngineOp):
        return Timing.LATER
    if not (op.linear or isinstance(op, _TOTAL)):
        return Timing.NOW
    has_indices = any(x.dtype.kind in "iu" for x in operands)
    return Timing.LATER_IF_IN_RANGE if has_indices else Timing.LATER


def _has_zero_derivative(op: Op, attrs: Attrs) -> bool:
    if op is prim.power:
        return attrs["exponent"] == 0
    return isinstance(op, Elementwise) and None in op.partials


def _does_arithmetic(op: Op) -> bool:
    is_marker = op is prim.identity or op is prim.stop_gradient
    return isinstance(op, Elementwise | BilinearOp | Composite) and not is_marker


def check_indices(signature: Signature, operands: Sequence[Any]) -> None:
    """Raise what the op would for these integer operands. Zeros stand for the others."""
    arrays = [
        x
        if type(x) in (np.ndarray, DeviceArray)
        else np.broadcast_to(np.zeros((), x.dtype), x.shape)
        for x in operands
    ]
    signature.op.run(arrays, signature.attrs)
