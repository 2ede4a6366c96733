"""Restates graph nodes as the steps of a region."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

import prim
from framework.compiler.tiles.classification import REDUCTIONS, Batch, Role, row_shape, width_of
from framework.compiler.tiles.region import Region, StepKind, TileStep, row_tiles
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import DType, float64, int64
from prim.layout import broadcast, move_axis
from prim.op import Op
from prim.operand import recording
from prim.shapes import Shape, Type, element_count, normalise_axis
from prim.value import Value

_AS_TILES = (("as_tiles", True),)


class RegionBuilder:
    """Collects the steps of one region, and the operands of its node.

    `values` maps the symbols around the region to those of the graph that is being recorded, and
    `kept` has the tiles that earlier phases kept. A step is referred to by its position.
    """

    def __init__(
        self,
        batch: Batch,
        values: Mapping[Symbol, Value],
        kept: Mapping[tuple[Symbol, int | None], Value],
    ) -> None:
        self._kept = kept
        self._operands: list[Value] = []
        self._batch = batch
        self._values = values
        self._steps: list[TileStep] = []
        self._result_types: list[Type] = []
        self._with_rows: dict[tuple[Symbol, int], int] = {}
        self._shared: dict[Hashable, int] = {}
        self._stores: dict[tuple[int, Type], int] = {}

    def record(self) -> Sequence[Value]:
        """Record the finished region's node, and return its results by slot."""
        region = Region(self._batch.dtype, tuple(self._steps))
        types = tuple(self._result_types)
        return row_tiles(*self._operands, region=region, rows=self._batch.rows, types=types)

    def add(self, node: GraphNode, role: Role) -> None:
        """Add the steps for a node whose result has rows."""
        assert role.axis is not None
        self._with_rows[node.outputs[0], role.axis] = self._translate(node, role, role.axis)

    def add_store(self, x: Symbol, axis: int) -> int:
        """Make `x`, with its rows moved to the first axis, a result. Return the result's slot."""
        shape = (x.shape[axis], *x.shape[:axis], *x.shape[axis + 1 :])
        key = (self._rows(x, axis), Type(shape, x.dtype))
        if key not in self._stores:
            self._stores[key] = self._add_result(StepKind.STORE, [key[0]], key[1])
        return self._stores[key]

    def add_kept(self, x: Symbol, axis: int) -> int:
        """Make the tiles of `x` a result, as they lie. Return the result's slot."""
        rows = self._batch.rows + self._batch.backend.tile_limits.most_rows
        tiles = Type((rows, width_of(x, axis)), x.dtype)
        return self._add_result(StepKind.STORE, [self._rows(x, axis)], tiles, _AS_TILES)

    def add_sum(
        self, kind: StepKind, operands: Sequence[tuple[Symbol, int]], result_type: Type
    ) -> int:
        """Make a TOTAL or a CONTRACT of the operands a result. Return the result's slot."""
        terms = [self._rows(x, axis) for x, axis in operands]
        if kind is StepKind.TOTAL:
            terms = [reduce(self._add, terms)]
        return self._add_result(kind, terms, result_type)

    def _add(self, x: int, y: int) -> int:
        like = self._steps[x]
        return self._step(StepKind.MAP, [x, y], width=like.width, dtype=like.dtype, op=prim.add)

    def _add_result(
        self,
        kind: StepKind,
        operands: Sequence[int],
        result_type: Type,
        attrs: tuple[Any, ...] = (),
    ) -> int:
        width = self._steps[operands[0]].width
        if kind is StepKind.CONTRACT:
            width *= self._steps[operands[1]].width
        slot = len(self._result_types)
        self._result_types.append(result_type)
        self._append(TileStep(kind, width, result_type.dtype, tuple(operands), None, attrs, slot))
        return slot

    def _translate(self, node: GraphNode, role: Role, axis: int) -> int:
        (out,) = node.outputs
        kind = role.kind
        attrs = node.attrs
        row = row_shape(out, axis)
        with_rows = role.row_operands(node)
        operands = [self._rows(x, k) for x, k in with_rows]
        step = partial(self._step, width=width_of(out, axis), dtype=out.dtype)
        assert node.op is not None

        if kind is StepKind.RESHAPE:
            return operands[0]
        if kind is StepKind.MAP:
            operands = [
                self._uniform(x, row) if k is None else self._repeated(x, k, row)
                for x, k in zip(node.inputs, role.operand_axes, strict=True)
            ]
            if node.op is prim.broadcast_to:
                return step(kind, operands, op=prim.identity)
            return step(kind, operands, op=node.op, attrs=attrs)
        if kind is StepKind.PICK:
            picks = _trace_features(partial(node.op, **attrs), with_rows)
            return step(kind, operands, attrs={"picks": picks})
        if kind is StepKind.PRODUCT:
            weights = role.weights(node)
            operands.append(
                self._transposed(weights) if axis else self._uniform(weights, weights.shape)
            )
            if node.inputs[0].shape[1] == 1:
                return step(StepKind.MAP, operands, op=prim.multiply)
            return step(kind, operands)
        if node.op is prim.concat:
            widths = [self._steps[x].width for x in operands]
            starts = tuple(itertools.accumulate(widths[:-1], initial=0))
            return step(kind, operands, attrs={"starts": starts})

        if kind is StepKind.GATHER:
            positions = self._positions(row_shape(*with_rows[0]), node.inputs[1:])
            return step(kind, [*operands, positions])
        if kind is StepKind.SCATTER_ADD:
            sums = step(kind, [*operands, self._positions(row, node.inputs[1:])], dtype=float64)
            if out.dtype == float64:
                return sums
            return step(StepKind.MAP, [sums], op=prim.cast, attrs={"dtype": out.dtype})
        if kind is StepKind.REDUCE:
            terms, stride = self._in_runs(*with_rows[0], attrs["axis"])
            return step(kind, [terms], op=REDUCTIONS[node.op], attrs={"stride": stride})
        along = normalise_axis(attrs["axis"], out.ndim)
        stride = _stride(row, along)
        if kind is StepKind.CUMSUM:
            reverse = bool(attrs.get("reverse"))
            run = {"length": row[along], "stride": stride, "reverse": reverse}
            return step(kind, operands, attrs=run)
        start = attrs["start"] * stride
        if kind is StepKind.SLICE:
            return step(kind, operands, attrs={"start": start})
        return step(kind, operands, attrs={"starts": (start,)})

    def _rows(self, x: Symbol, axis: int) -> int:
        """Find the step that holds the rows of `x`, loading them if none does."""
        if (x, axis) not in self._with_rows:
            load = TileStep(StepKind.LOAD, width_of(x, axis), x.dtype, slot=len(self._operands))
            if (x, axis) in self._kept:
                load = load._replace(attrs=_AS_TILES)
                self._operands.append(self._kept[x, axis])
            else:
                self._operands.append(move_axis(self._values[x], axis, 0))
            self._with_rows[x, axis] = self._append(load)
        return self._with_rows[x, axis]

    def _repeated(self, x: Symbol, axis: int, row: Shape) -> int:
        """Broadcast each row of `x` to the shape `row`. A single feature needs no copy."""
        rows = self._rows(x, axis)
        width = int(element_count(row))
        if self._steps[rows].width in (1, width):
            return rows
        key = (StepKind.PICK, x, axis, row)
        if key not in self._shared:
            picks = _trace_features(partial(prim.broadcast_to, shape=row), [(x, axis)])
            self._shared[key] = self._step(
                StepKind.PICK, [rows], width=width, dtype=x.dtype, attrs={"picks": picks}
            )
        return self._shared[key]

    def _in_runs(self, x: Symbol, axis: int, reduced: Sequence[int]) -> tuple[int, int]:
        """Return a step in which the terms of each reduction lie evenly apart, and how far."""
        rows = self._rows(x, axis)
        row = row_shape(x, axis)
        kept = [k for k in range(x.ndim) if k not in reduced]
        if all(row[k] == 1 for k in kept if reduced[0] < k < reduced[-1]):
            return rows, _stride(row, reduced[-1])
        picks = _trace_features(partial(prim.transpose, perm=(*kept, *reduced)), [(x, axis)])
        attrs = {"picks": picks}
        return self._step(StepKind.PICK, [rows], width=len(picks), dtype=x.dtype, attrs=attrs), 1

    def _uniform(self, x: Symbol, shape: Shape) -> int:
        """Pass `x` in whole, with one element or one for each of `shape`."""
        if element_count(x.shape) in (1, element_count(shape)):
            shape = x.shape
        key = (StepKind.UNIFORM, x, shape)
        if key not in self._shared:
            self._shared[key] = self._add_uniform(broadcast(self._values[x], shape))
        return self._shared[key]

    def _transposed(self, matrix: Symbol) -> int:
        """Pass in the left factor of a product whose rows are the columns of the right one."""
        key = (StepKind.PRODUCT, matrix)
        if key not in self._shared:
            self._shared[key] = self._add_uniform(move_axis(self._values[matrix], 0, 1))
        return self._shared[key]

    def _positions(self, row: Shape, indices: Sequence[Symbol]) -> int:
        """Pass in the position of each feature that `indices` select from a row of this shape.

        They are gathered, before the kernel runs, from the features' numbers. So a negative index
        is resolved, and one out of range raises, exactly as for the values themselves.
        """
        key = (StepKind.GATHER, row, *indices)
        if key not in self._shared:
            numbers = np.arange(int(element_count(row)), dtype=int64).reshape(_as_ints(row))
            positions = prim.gather(numbers, *(self._values[index] for index in indices))
            self._shared[key] = self._add_uniform(positions)
        return self._shared[key]

    def _add_uniform(self, value: Value) -> int:
        width = int(element_count(value.shape))
        attrs = (("shape", _as_ints(value.shape)),)
        step = TileStep(StepKind.UNIFORM, width, value.dtype, attrs=attrs, slot=len(self._operands))
        self._operands.append(value)
        return self._append(step)

    def _step(
        self,
        kind: StepKind,
        operands: Sequence[int],
        *,
        width: int,
        dtype: DType,
        op: Op | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> int:
        pairs = tuple(sorted(attrs.items())) if attrs else ()
        return self._append(TileStep(kind, width, dtype, tuple(operands), op, pairs))

    def _append(self, step: TileStep) -> int:
        # The code depends on each width, so a traced one is read outright.
        self._steps.append(step._replace(width=int(step.width)))
        return len(self._steps) - 1


def _as_ints(shape: Shape) -> tuple[int, ...]:
    return tuple(map(int, shape))


def _stride(row: Shape, axis: int) -> int:
    """Count the features between neighbours along an axis."""
    return int(element_count(row[axis + 1 :]))


def _trace_features(
    move: Callable[..., np.ndarray], operands: Sequence[tuple[Symbol, int]]
) -> tuple[int, ...]:
    """Find where an op that only moves elements takes each from, by moving their numbers.

    The features of the operands are numbered in turn. A zero that the op fills in gives -1.
    """
    rows = []
    first = 1
    for x, axis in operands:
        width = width_of(x, axis)
        rows.append(np.arange(first, first + width).reshape(_as_ints(row_shape(x, axis))))
        first += width
    with recording(None):
        return tuple((move(*rows).ravel() - 1).tolist())
