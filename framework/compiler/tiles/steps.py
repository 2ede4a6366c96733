"""What is done to one tile. A value is `width` features of each row, stored feature by feature."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np

import prim
from framework.compiler.cpu.llvm.lowering import can_lower
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import DType, float32, float64
from prim.families import Elementwise
from prim.op import Op
from prim.operand import Attrs, recording
from prim.shapes import element_count

# Larger weights do not stay in cache between tiles, and are better served by a blocked product.
_WEIGHT_BYTES = 256 * 1024
# Rows with more features, as images have, are rearranged faster where they lie.
_WIDEST_REARRANGED = 1024


class Kind(Enum):
    UNIFORM = auto()  # An input that is the same for every row.
    LOAD = auto()  # An input with rows.
    MAP = auto()  # An elementwise op.
    RESHAPE = auto()  # The same features. It gets no step.
    SLICE = auto()  # Features from `attrs["at"]` on, in place.
    JOIN = auto()  # The operands, laid into zeros at the features `attrs["at"]`.
    PICK = (
        auto()
    )  # Feature k is feature `attrs["picks"][k]` of the operands laid end to end, or zero for -1.
    PRODUCT = auto()  # Each row times a matrix.
    FOLD = (
        auto()
    )  # A reduction over some of each row's features, which lie `attrs["stride"]` apart.
    STORE = auto()  # A result with rows.
    TOTAL = auto()  # Adds up the rows.
    CONTRACT = auto()  # Adds up the outer products of the rows of pairs of operands.


SUMS = (Kind.TOTAL, Kind.CONTRACT)


@dataclass(eq=False)
class Step:
    """`slot` numbers the array that an input or a result comes from or goes to."""

    kind: Kind
    width: int
    dtype: DType
    operands: list[Step] = field(default_factory=list)
    op: Op | None = None
    attrs: Attrs = field(default_factory=dict)
    slot: int = -1


def width_of(x: Symbol) -> int:
    """The number of features in each row."""
    return math.prod(map(int, x.shape[1:]))


def classify(node: GraphNode, rows: int, dtype: DType) -> tuple[Kind, list[Symbol]] | None:
    """How a tile carries `node` out, and the operands that it reads row by row. None if it cannot."""
    op, inputs, attrs = node.op, list(node.inputs), node.attrs
    if (
        op is None
        or len(node.outputs) != 1
        or not inputs
        or any(0 in x.shape for x in (*inputs, *node.outputs))
    ):
        return None
    out = node.outputs[0]
    if op is prim.matmul:
        return _classify_product(inputs, rows) if out.ndim == 2 and out.dtype == dtype else None
    if op is prim.reduce_sum and 0 in attrs["axis"]:
        return (Kind.TOTAL, inputs) if inputs[0].shape[0] == rows and out.dtype == dtype else None
    if out.shape[:1] != (rows,) or not all(
        x.dtype.kind != "f" or x.dtype in (float32, float64) for x in (*inputs, out)
    ):
        return None
    is_narrow = max(map(width_of, (*inputs, out))) <= _WIDEST_REARRANGED
    if op is prim.broadcast_to or (
        isinstance(op, Elementwise) and can_lower(op, [x.dtype for x in inputs], attrs)
    ):
        with_rows = [x for x in inputs if x.ndim == out.ndim and x.shape[0] == rows]
        return (
            (Kind.MAP, with_rows)
            if is_narrow or all(width_of(x) in (1, width_of(out)) for x in with_rows)
            else None
        )
    if inputs[0].shape[:1] != (rows,):
        return None
    if op is prim.reshape:
        return Kind.RESHAPE, inputs
    if op in (prim.slice_axis, prim.unslice, prim.concat) and attrs["axis"] != 0:
        if attrs["axis"] == 1 and attrs.get("step", 1) == 1:
            return Kind.SLICE if op is prim.slice_axis else Kind.JOIN, inputs
        return (Kind.PICK, inputs) if is_narrow else None
    if op is prim.transpose and attrs["perm"][0] == 0:
        return (Kind.PICK, inputs) if is_narrow else None
    if op in FOLDS and out.dtype.kind == "f" and (axes := attrs["axis"]) and axes[0] > 0:
        adjacent = axes[-1] - axes[0] == len(axes) - 1
        return (Kind.FOLD, inputs) if width_of(out) == 1 or (is_narrow and adjacent) else None
    return None


FOLDS: dict[Op, Op] = {
    prim.reduce_sum: prim.add,
    prim.reduce_max: prim.maximum,
    prim.reduce_min: prim.minimum,
}


def _classify_product(inputs: list[Symbol], rows: int) -> tuple[Kind, list[Symbol]] | None:
    x, y = inputs
    if x.node.op is prim.transpose and y.shape[0] == rows:
        kind, with_rows, weights = (
            Kind.CONTRACT,
            [x.node.inputs[0], y],
            int(x.shape[0]) * int(y.shape[1]),
        )
    elif x.shape[0] == rows:
        kind, with_rows, weights = Kind.PRODUCT, [x], math.prod(map(int, y.shape))
    else:
        return None
    return (kind, with_rows) if weights * x.dtype.itemsize <= _WEIGHT_BYTES else None


class Region:
    """The steps for some row-wise nodes, and the values that they take from the graph around them."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        # Each outside value, with the shape to broadcast it to if it is uniform.
        self.inputs: list[tuple[Symbol, tuple[Any, ...] | None]] = []
        self.results: list[Step] = []
        self._steps: dict[Any, Step] = {}

    def add(self, node: GraphNode, kind: Kind, with_rows: Sequence[Symbol]) -> None:
        """Add the step for a node whose result has rows."""
        (out,), op, attrs = node.outputs, node.op, node.attrs
        operands = [self._rows(x) for x in with_rows]
        if kind is Kind.RESHAPE:
            self._steps[out] = operands[0]
            return
        if kind is Kind.MAP:
            row = (1, *out.shape[1:])
            operands = [
                self._repeated(x, row) if x in with_rows else self._uniform(x, row)
                for x in node.inputs
            ]
            op, attrs = (prim.identity, {}) if op is prim.broadcast_to else (op, attrs)
        elif kind is Kind.PRODUCT:
            operands.append(self._uniform(node.inputs[1], node.inputs[1].shape))
            if operands[0].width == 1:
                kind, op = Kind.MAP, prim.multiply
        elif kind is Kind.PICK:
            assert op is not None
            attrs = {"picks": _picks(partial(op, **attrs), with_rows)}
        elif kind is Kind.FOLD:
            attrs = {
                "stride": 1
                if width_of(out) == 1
                else element_count(with_rows[0].shape[attrs["axis"][-1] + 1 :])
            }
        elif op is prim.concat:
            attrs = {"at": [sum(x.width for x in operands[:k]) for k in range(len(operands))]}
        elif kind in (Kind.SLICE, Kind.JOIN):
            attrs = {"at": [attrs["start"] * math.prod(map(int, out.shape[2:]))]}
        self._steps[out] = self._append(Step(kind, width_of(out), out.dtype, operands, op, attrs))

    def add_result(self, kind: Kind, operands: Sequence[Symbol]) -> None:
        """Add a result: one value's rows, the total of several values, or of several pairs' outer products."""
        steps = [self._rows(x) for x in operands]
        width = steps[0].width * (steps[1].width if kind is Kind.CONTRACT else 1)
        self.results.append(
            self._append(Step(kind, width, steps[0].dtype, steps, slot=len(self.results)))
        )

    def _rows(self, x: Symbol) -> Step:
        if x not in self._steps:
            self._steps[x] = self._append(
                Step(Kind.LOAD, width_of(x), x.dtype, slot=len(self.inputs))
            )
            self.inputs.append((x, None))
        return self._steps[x]

    def _repeated(self, x: Symbol, row: tuple[Any, ...]) -> Step:
        """`x` broadcast within each row. A single feature needs no copy."""
        if width_of(x) in (1, math.prod(row)):
            return self._rows(x)
        if (x, Kind.PICK, row) not in self._steps:
            attrs = {"picks": _picks(partial(prim.broadcast_to, shape=row), [x])}
            step = Step(Kind.PICK, math.prod(row), x.dtype, [self._rows(x)], attrs=attrs)
            self._steps[x, Kind.PICK, row] = self._append(step)
        return self._steps[x, Kind.PICK, row]

    def _uniform(self, x: Symbol, shape: tuple[Any, ...]) -> Step:
        if element_count(x.shape) in (1, math.prod(shape)):
            shape = tuple(map(int, x.shape))
        if (x, shape) not in self._steps:
            self._steps[x, shape] = self._append(
                Step(Kind.UNIFORM, math.prod(shape), x.dtype, slot=len(self.inputs))
            )
            self.inputs.append((x, shape))
        return self._steps[x, shape]

    def _append(self, step: Step) -> Step:
        self.steps.append(step)
        return step


def _picks(move: Callable[..., np.ndarray], operands: Sequence[Symbol]) -> np.ndarray:
    """Where an op that only moves elements takes each from, found by moving one row of their numbers."""
    ends = itertools.accumulate(map(width_of, operands))
    rows = [
        np.arange(end - width_of(x) + 1, end + 1).reshape(1, *map(int, x.shape[1:]))
        for x, end in zip(operands, ends, strict=True)
    ]
    with recording(None):
        return move(*rows).ravel() - 1
