"""Values that need a gradient. Applying an op to one leaves a node on the tape."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import prim
from framework.core.levels import BASE_TAPE, Wrapper, layers
from framework.core.node import Node, Source
from framework.core.symbol import Symbol
from prim.dtypes import DType
from prim.families import Composite
from prim.op import Op
from prim.operand import LITERALS, RECORDER, Attrs
from prim.shapes import Shape, Type
from prim.value import Value

# Tapes up to this level record nothing. `no_grad` raises it, yet a transform begun inside still works.
PAUSED_UP_TO: ContextVar[int] = ContextVar("paused_up_to", default=0)
# The tape that `stop_gradient = False` puts a tensor on. A function transform opens its own.
CURRENT_TAPE: ContextVar[int] = ContextVar("current_tape", default=BASE_TAPE)


class Taped(Wrapper):
    """`inner`, and the place on the tape that it came from.

    A node keeps only the inner values that its rule reads, never a `Taped`, so there are no cycles.
    """

    __slots__ = ("source",)
    is_tape = True

    def __init__(self, inner: Value, source: Source, level: int) -> None:
        self.inner = inner
        self.source = source
        self.level = level

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.inner.shape

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.inner.dtype

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        level, recorded = self.level, RECORDER.get() is not None
        # In a Program the tape only says what depends on what; gradients are expanded later.
        symbolic = recorded and level == BASE_TAPE
        paused = level <= PAUSED_UP_TO.get()
        if isinstance(op, Composite) and not (symbolic or paused) and _decomposes_on_tape(op):
            return op.decompose(operands, attrs)

        inners: list[Value] = []
        sources: list[Source | None] = []
        wanted = []
        for operand in operands:
            taped = type(operand) is Taped and operand.level == level
            inners.append(operand.inner if taped else operand)
            sources.append(operand.source if taped else None)
            wanted.append(taped)
        if paused:
            cut = (
                prim.stop_gradient(x) if w and type(x) is Symbol else x
                for x, w in zip(inners, wanted, strict=True)
            )
            return op(*cut, **attrs)

        on_arrays = level == BASE_TAPE and not recorded and Symbol not in map(type, inners)
        result = op.run(inners, attrs) if on_arrays else op(*inners, **attrs)
        outputs = result if op.multiple else (result,)
        if not op.differentiable or not (op.multiple or result.dtype.kind == "f"):
            return result
        saved = outputs
        if not symbolic:
            unread, reads_result = _unread_by(op, *wanted)
            for k in unread:
                if type(x := inners[k]) not in LITERALS:
                    inners[k] = _new_type(Type, (x.shape, x.dtype))
            if not reads_result:
                saved = [_new_type(Type, (out.shape, out.dtype)) for out in outputs]
        node = Node(op, inners, attrs, saved, tuple(sources))
        if op.multiple:
            return tuple(
                Taped(out, (node, k), level) if out.dtype.kind == "f" else out
                for k, out in enumerate(outputs)
            )
        return Taped(result, (node, 0), level)


_new_type = tuple.__new__  # Skips NamedTuple's Python-level constructor, on the hottest path.


@cache
def _unread_by(op: Op, *wanted: bool) -> tuple[list[int], bool]:
    """The positions of the operands that the op's rule does not read, and whether it reads the result."""
    reads, reads_result = op.saves(wanted)
    return [k for k, is_read in enumerate(reads) if not is_read], reads_result


def _decomposes_on_tape(op: Composite) -> bool:
    # With no fused derivative, one node would only mean computing the decomposition twice.
    return op.fused_vjp is None or prim.is_eager_enabled()


def new_leaf(value: Value, level: int) -> Taped:
    """`value` as a variable of its own on the tape of that level. A symbol must be a fresh one."""
    kept = value if type(value) is Symbol else Type(value.shape, value.dtype)
    return Taped(value, (Node(None, (), {}, (kept,), ()), 0), level)


def tape_of(value: Value) -> Taped | None:
    """The outermost tape that `value` is on."""
    if type(value) is Taped:
        return value
    return next((layer for layer in layers(value) if type(layer) is Taped), None)
