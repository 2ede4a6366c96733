"""Compact forms of a batch of cotangents, one for each loss.

Derivative rules are linear in the cotangent and call only ops, so these forms pass through them
unannounced. An op that would break a form gets an ordinary batch instead: coupled rows cost
more, but the result is the same.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import prim
from framework.autojac.aggregation.base import as_matrix, gram
from framework.calculus.batching import Batched
from framework.core.levels import Wrapper, new_level
from prim.dims import Size
from prim.dtypes import int64, is_inexact
from prim.families import BilinearOp, Elementwise
from prim.layout import expand_dims, matrix_transpose, move_axis, reshaped
from prim.op import Op
from prim.operand import LITERALS, Attrs
from prim.shapes import Shape, Type, element_count, type_of
from prim.value import Scalar, Value


class LossBatch(NamedTuple):
    """The number of losses, and the levels of the dense form and of the compact ones above it."""

    size: Size
    dense_level: int
    level: int

    @staticmethod
    def of(size: Size) -> LossBatch:
        return LossBatch(size, new_level(), new_level())


class CompactCotangent(Wrapper):
    """A batch of cotangents that is stored in less room than a `Batched` would take."""

    __slots__ = ("batch", "dtype", "shape")
    batch: LossBatch

    def to_dense(self) -> Batched:
        """Expand this form into an ordinary batch."""
        raise NotImplementedError

    def apply_compact(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Value | None:
        """Apply `op`, or return None if it needs the dense form."""
        raise NotImplementedError

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        batches = [
            x
            for x in operands
            if isinstance(x, CompactCotangent | Batched) and x.level >= self.batch.dense_level
        ]
        if all(type(x) is type(self) for x in batches):
            result = self.apply_compact(op, operands, attrs)
            if result is not None:
                return result
        return op(
            *(x.to_dense() if isinstance(x, CompactCotangent) else x for x in operands), **attrs
        )


class RowBlocks(CompactCotangent):
    """Each loss has one block of `inner` along `axis`, and its cotangent is zero outside it."""

    __slots__ = ("axis",)

    def __init__(self, inner: Value, axis: int, batch: LossBatch) -> None:
        self.inner = inner
        self.axis = axis
        self.batch = batch
        self.level = batch.level
        self.shape = inner.shape
        self.dtype = inner.dtype

    def to_dense(self) -> Batched:
        count = self.batch.size
        index = prim.iota(size=count, dtype=int64)
        is_own = prim.equal(expand_dims(index, 1), index)
        mask = reshaped(is_own, (count, *[1] * self.axis, count, *[1] * (self.ndim - self.axis)))
        dense = prim.select(mask, self._blocks(), 0)
        return Batched(reshaped(dense, (count, *self.shape)), self.batch.dense_level)

    def _blocks(self) -> Value:
        """Split `axis` in two: which loss, and where in its block."""
        before = self.shape[: self.axis]
        size, *after = self.shape[self.axis :]
        return reshaped(self.inner, (*before, self.batch.size, size // self.batch.size, *after))

    def apply_compact(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Value | None:
        block_axes = {k: x.axis for k, x in enumerate(operands) if type(x) is RowBlocks}
        inners = [x.inner if type(x) is RowBlocks else x for x in operands]
        if not _is_linear_in(op, operands, tuple(block_axes)):
            return None
        if op is prim.reduce_sum and self.axis in attrs["axis"]:
            return self._summed_over_rows(attrs["axis"], attrs["keepdims"])
        if op is prim.matmul and block_axes in ({0: self.ndim - 1}, {1: self.ndim - 2}):
            return OuterProducts.of(inners[0], inners[1], self.batch)
        axis = (
            self._axis_in(attrs["shape"])
            if op is prim.reshape
            else _axis_following(op, inners, attrs, block_axes)
        )
        return None if axis is None else RowBlocks(op(*inners, **attrs), axis, self.batch)

    def _axis_in(self, shape: Shape) -> int | None:
        """Find the blocks after a reshape, which may regroup the elements within each."""
        before = element_count(self.shape[: self.axis])
        count = self.batch.size
        for axis, size in enumerate(shape):
            if element_count(shape[:axis]) == before and size // count * count == size:
                return axis
        return None

    def _summed_over_rows(self, axes: tuple[int, ...], keepdims: bool) -> Batched:
        per_loss = move_axis(self._blocks(), self.axis, 0)
        return Batched(
            prim.reduce_sum(per_loss, [axis + 1 for axis in axes], keepdims), self.batch.dense_level
        )


def _is_linear_in(op: Op, operands: Sequence[Any], positions: tuple[int, ...]) -> bool:
    """Tell whether `op` is linear in the operands at `positions`, so that their zeros stay zero."""
    if op.linear:
        # Conditions and indices are not among the operands that it is linear in.
        terms = [k for k, x in enumerate(operands) if _is_term(x)]
        return tuple(terms) == positions
    if isinstance(op, BilinearOp):
        return len(positions) == 1
    return isinstance(op, Elementwise) and positions in op.linear_in


def _is_term(operand: Any) -> bool:
    return operand != 0 if type(operand) in LITERALS else is_inexact(operand.dtype)


def _axis_following(
    op: Op, operands: Sequence[Any], attrs: Attrs, axes: Mapping[int, int]
) -> int | None:
    """Find the axis of the result that follows the given axis of each of some operands."""
    types = tuple([x if type(x) in LITERALS else type_of(x) for x in operands])
    return _cached_axis_following(op, types, tuple(attrs.items()), tuple(axes.items()))


@lru_cache(maxsize=256)
def _cached_axis_following(
    op: Op,
    types: tuple[Type | Scalar, ...],
    attrs: tuple[tuple[str, Any], ...],
    axes: tuple[tuple[int, int], ...],
) -> int | None:
    axis_map = op.axis_map([type_of(x) for x in op.typed(types)], dict(attrs))
    if axis_map is None or op.multiple:
        return None
    for result_axis, followed in enumerate(axis_map):
        if all(followed[k] == axis for k, axis in axes):
            return result_axis
    return None


def _is_zero(operand: object) -> bool:
    return type(operand) in LITERALS and operand == 0


class OuterProducts(CompactCotangent):
    """A weight's gradients as two thin factors: loss `i` has `inner[i].T @ right[i]`."""

    __slots__ = ("right",)

    def __init__(self, left: Value, right: Value, batch: LossBatch) -> None:
        self.inner = left
        self.right = right
        self.batch = batch
        self.level = batch.level
        self.shape = (left.shape[2], right.shape[2])
        self.dtype = left.dtype

    @staticmethod
    def of(x: Value, y: Value, batch: LossBatch) -> OuterProducts | None:
        """Factor `x @ y`, where each loss owns one block of the axis that is summed over."""
        if x.ndim != 2 or y.ndim != 2:
            return None
        blocks = (batch.size, y.shape[0] // batch.size)
        left = reshaped(matrix_transpose(x), (*blocks, x.shape[0]))
        return OuterProducts(left, reshaped(y, (*blocks, y.shape[1])), batch)

    def to_dense(self) -> Batched:
        return Batched(
            prim.matmul(matrix_transpose(self.inner), self.right), self.batch.dense_level
        )

    def apply_compact(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Value | None:
        if op is prim.transpose and attrs["perm"] == (1, 0):
            return OuterProducts(self.right, self.inner, self.batch)
        if op is prim.add and all(
            type(x) is OuterProducts and x.shape == self.shape for x in operands
        ):
            a, b = operands
            return OuterProducts(
                prim.concat(a.inner, b.inner, axis=1),
                prim.concat(a.right, b.right, axis=1),
                self.batch,
            )
        if (
            op is prim.where
            and operands[1] is self
            and _is_zero(operands[2])
            and operands[0].ndim == 2
        ):
            # The mask that follows a `where` back through a product covers whole columns.
            live = operands[0]
            if live.shape[0] == 1:
                return OuterProducts(self.inner, op(live, self.right, 0), self.batch)
            if live.shape[1] == 1:
                return OuterProducts(
                    op(matrix_transpose(live), self.inner, 0), self.right, self.batch
                )
        return self if op is prim.identity else None


def gramian_of(cotangent: Value, batch: LossBatch) -> Value | None:
    """Compute the inner products of the losses' cotangents, or None if they are all zero."""
    if type(cotangent) is OuterProducts and _factors_are_cheaper(cotangent):
        return _gramian_of_factors(cotangent)
    dense = cotangent.to_dense() if isinstance(cotangent, CompactCotangent) else cotangent
    if type(dense) is not Batched or dense.level != batch.dense_level:
        # No loss's seed reached it, and the rules are linear in the seed.
        return None
    return gram(as_matrix(dense.inner))


def _gramian_of_factors(outer: OuterProducts) -> Value:
    count = outer.batch.size
    terms = outer.inner.shape[1]
    rows, columns = outer.shape
    left = gram(reshaped(outer.inner, (count * terms, rows)))
    right = gram(reshaped(outer.right, (count * terms, columns)))
    products = left * right
    if terms == 1:
        return products
    return prim.reduce_sum(reshaped(products, (count, terms, count, terms)), (1, 3))


def _factors_are_cheaper(outer: OuterProducts) -> bool:
    terms = outer.inner.shape[1]
    rows, columns = outer.shape
    if not (isinstance(terms, int) and isinstance(rows, int) and isinstance(columns, int)):
        return False
    return terms * terms * (rows + columns) <= 2 * rows * columns
