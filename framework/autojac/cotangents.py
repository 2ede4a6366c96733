"""Compact forms of a batch of cotangents, one for each loss.

Derivative rules are linear in the cotangent and call only ops, so these forms pass through them
unannounced. An op that would break a form gets the batch written out instead: coupled rows cost
more, but the result is the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import prim
from framework.autojac.aggregation.base import as_matrix, gram
from framework.calculus.batching import Batched
from framework.core.levels import Wrapper, new_level
from prim.dims import Size
from prim.dtypes import int64
from prim.layout import expand_dims, matrix_transpose, move_axis, reshaped, shape_of
from prim.op import Op
from prim.operand import LITERALS, Attrs
from prim.shapes import element_count
from prim.value import Value


class Batch(NamedTuple):
    """The number of losses, the level of the written-out form, and that of the compact ones above it."""

    size: Size
    dense_level: int
    level: int

    @staticmethod
    def of(size: Size) -> Batch:
        return Batch(size, new_level(), new_level())


class Compact(Wrapper):
    __slots__ = ("batch", "dtype", "shape")
    batch: Batch

    def written_out(self) -> Batched:
        raise NotImplementedError

    def after(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> Value:
        """The result of `op`, or None if the batch must be written out for it."""
        raise NotImplementedError

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        kin = [
            x
            for x in operands
            if isinstance(x, Compact | Batched) and x.level >= self.batch.dense_level
        ]
        result = (
            self.after(op, operands, attrs) if all(type(x) is type(self) for x in kin) else None
        )
        if result is None:
            return op(
                *(x.written_out() if isinstance(x, Compact) else x for x in operands), **attrs
            )
        return result


class Rows(Compact):
    """Along `axis`, `inner` is cut into one block for each loss, whose cotangent is zero outside its block."""

    __slots__ = ("axis",)

    def __init__(self, inner: Value, axis: int, batch: Batch) -> None:
        self.inner, self.axis, self.batch, self.level = inner, axis, batch, batch.level
        self.shape, self.dtype = inner.shape, inner.dtype

    def written_out(self) -> Batched:
        count, blocks = self.batch.size, self.in_blocks(self.inner)
        index = prim.iota(size=count, dtype=int64)
        own = prim.equal(expand_dims(index, 1), index)
        mask = reshaped(own, (count, *[1] * self.axis, count, *[1] * (self.ndim - self.axis)))
        return Batched(
            reshaped(prim.select(mask, blocks, 0), (count, *self.shape)), self.batch.dense_level
        )

    def in_blocks(self, value: Value) -> Value:
        """`value` with `axis` split in two: which loss, and where in its block."""
        shape, axis, count = value.shape, self.axis, self.batch.size
        return reshaped(value, (*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :]))

    def after(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> Value:
        ours = tuple(k for k, x in enumerate(operands) if type(x) is Rows)
        inners = [x.inner if type(x) is Rows else x for x in operands]
        if op is prim.reduce_sum and self.axis in attrs["axis"]:
            return self._summed_over_rows(attrs["axis"], attrs["keepdims"])
        if op is prim.matmul and len(ours) == 1 and self.axis == self.ndim - 1 - ours[0]:
            return Outer.of(inners[0], inners[1], self.batch)
        axis = self._axis_after(op, operands, ours, attrs)
        return None if axis is None else Rows(op(*inners, **attrs), axis, self.batch)

    def _axis_after(
        self, op: Op, operands: Sequence[Value], ours: tuple[int, ...], attrs: Attrs
    ) -> int | None:
        """Where the blocks lie in the result of `op`, or None if it mixes them."""
        axis, shape = self.axis, self.shape
        if any(operands[k].ndim - operands[k].axis != self.ndim - axis for k in ours):
            return None
        if op is prim.broadcast_to or _scales_blocks(op, operands, ours):
            shapes = (
                [attrs["shape"]] if op is prim.broadcast_to else [shape_of(x) for x in operands]
            )
            back = axis - self.ndim
            ignored = 1 - ours[0] if op is prim.matmul and back >= -2 else None
            sizes = {s[back] for k, s in enumerate(shapes) if len(s) >= -back and k != ignored}
            return max(map(len, shapes)) + back if sizes <= {1, shape[axis]} else None
        if op is prim.transpose:
            return attrs["perm"].index(axis)
        if op is prim.reduce_sum:
            return axis if attrs["keepdims"] else axis - sum(gone < axis for gone in attrs["axis"])
        if op in (prim.slice_axis, prim.unslice, prim.concat):
            return axis if attrs["axis"] != axis and len(ours) == len(operands) else None
        if op is prim.reshape:
            new, before = attrs["shape"], element_count(shape[:axis])
            fits = (
                k
                for k in range(len(new))
                if element_count(new[:k]) == before and new[k] % self.batch.size == 0
            )
            return next(fits, None)
        if op is prim.scatter_add and ours == (0,):
            result_axis = axis - self.ndim + len(attrs["shape"])
            return result_axis if result_axis >= len(operands) - 1 else None
        return None

    def _summed_over_rows(self, axes: tuple[int, ...], keepdims: bool) -> Batched:
        per_loss = move_axis(self.in_blocks(self.inner), self.axis, 0)
        return Batched(
            prim.reduce_sum(per_loss, [axis + 1 for axis in axes], keepdims), self.batch.dense_level
        )


def _scales_blocks(op: Op, operands: Sequence[Value], ours: tuple[int, ...]) -> bool:
    """Whether `op` broadcasts its operands and is linear in those at `ours`, so that their zeros stay zero."""
    if op in (prim.where, prim.select):
        return 0 not in ours and all(type(x) is Rows or _is_zero(x) for x in operands[1:])
    if op in (prim.multiply, prim.matmul):
        return len(ours) == 1
    if op in (prim.add, prim.subtract):
        return len(ours) == 2
    return ours == (0,) and op in (prim.divide, prim.negative, prim.identity, prim.cast)


def _is_zero(operand: Value) -> bool:
    return type(operand) in LITERALS and operand == 0


class Outer(Compact):
    """Loss `i` has the matrix `inner[i].T @ right[i]`: a weight's gradient, as its two thin factors."""

    __slots__ = ("right",)

    def __init__(self, left: Value, right: Value, batch: Batch) -> None:
        self.inner, self.right, self.batch, self.level = left, right, batch, batch.level
        self.shape, self.dtype = (left.shape[2], right.shape[2]), left.dtype

    @staticmethod
    def of(x: Value, y: Value, batch: Batch) -> Outer | None:
        """`x @ y`, where each loss owns one block of the axis that is summed over."""
        if x.ndim != 2 or y.ndim != 2:
            return None
        blocks = (batch.size, y.shape[0] // batch.size)
        left = reshaped(matrix_transpose(x), (*blocks, x.shape[0]))
        return Outer(left, reshaped(y, (*blocks, y.shape[1])), batch)

    def written_out(self) -> Batched:
        return Batched(
            prim.matmul(matrix_transpose(self.inner), self.right), self.batch.dense_level
        )

    def after(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> Value:
        if op is prim.transpose and attrs["perm"] == (1, 0):
            return Outer(self.right, self.inner, self.batch)
        if op is prim.add and all(type(x) is Outer and x.shape == self.shape for x in operands):
            a, b = operands
            return Outer(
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
            live = operands[
                0
            ]  # The mask that follows a `where` back through a product covers whole columns.
            if live.shape[0] == 1:
                return Outer(self.inner, op(live, self.right, 0), self.batch)
            if live.shape[1] == 1:
                return Outer(op(matrix_transpose(live), self.inner, 0), self.right, self.batch)
        return self if op is prim.identity else None


def gramian_of(cotangent: Value, batch: Batch) -> Value:
    """The inner products of the losses' cotangents."""
    count = batch.size
    if type(cotangent) is Outer and _factors_are_cheaper(cotangent):
        terms = cotangent.inner.shape[1]
        left, right = (
            gram(reshaped(f, (count * terms, f.shape[2])))
            for f in (cotangent.inner, cotangent.right)
        )
        products = left * right
        return (
            products
            if terms == 1
            else prim.reduce_sum(reshaped(products, (count, terms, count, terms)), (1, 3))
        )
    dense: Any = cotangent.written_out() if isinstance(cotangent, Compact) else cotangent
    if type(dense) is not Batched or dense.level != batch.dense_level:
        # No loss's seed reached it, and a rule that is linear in the seed can then only have given zeros.
        return None
    return gram(as_matrix(dense.inner))


def _factors_are_cheaper(outer: Outer) -> bool:
    terms, (p, q) = outer.inner.shape[1], outer.shape
    return (
        all(isinstance(size, int) for size in (terms, p, q))
        and terms * terms * (p + q) <= 2 * p * q
    )
