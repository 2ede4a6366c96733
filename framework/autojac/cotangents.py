"""Compact forms of a batch of cotangents, one for each loss.

Derivative rules are linear in the cotangent and call only ops, so these forms pass through them
unannounced. An op that would break a form gets an ordinary batch instead: coupled rows cost
more, but the result is the same. Where even that would not fit in memory, only types go on, and
the engine comes back for those parameters with a few losses at a time.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import prim
from framework.autojac import chunks
from framework.autojac.aggregation.base import as_matrix
from framework.autojac.chunks import Rows, bytes_of, estimate, take
from framework.calculus.batching import Batched, unbatch
from framework.core.levels import Wrapper, new_level
from prim.dims import Size
from prim.dtypes import int64, is_inexact
from prim.families import BilinearOp, Elementwise
from prim.layout import expand_dims, matrix_transpose, move_axis, reshaped
from prim.op import Op
from prim.operand import LITERALS, Attrs
from prim.shapes import Shape, Type, element_count, type_of
from prim.value import HasType, Scalar, Value


class LossBatch:
    """The losses of one backward pass, and the memory that their dense cotangents take.

    Dense cotangents are for the `chosen` losses alone. Unless the caller knows that the batch
    `fits` in memory, those that would not are left out.

    Attributes:
        dense_level: The level of a `Batched` cotangent. The forms here have `level`, above it.
        peak_bytes: The most that one loss's dense cotangents took, or would have, at one time.
    """

    def __init__(self, size: Size, chosen: Rows = None, fits: bool = False) -> None:
        self.size = size
        self.chosen = chosen
        self.dense_level = new_level()
        self.level = new_level()
        self.peak_bytes = 0
        self._fits = fits
        self._dense: list[tuple[weakref.ref[Dense], int]] = []

    def track(self, cotangent: Dense) -> None:
        """Count a dense cotangent for as long as the backward pass holds it."""
        self._dense.append((weakref.ref(cotangent), bytes_of(cotangent)))

    def has_room(self, types: Sequence[HasType]) -> bool:
        """Tell whether dense values of these types fit beside those that are held."""
        held = [(x, nbytes) for ref, nbytes in self._dense if (x := ref()) is not None]
        self._dense = [(weakref.ref(x), nbytes) for x, nbytes in held]
        new_bytes = sum(map(bytes_of, types))
        self.peak_bytes = max(self.peak_bytes, new_bytes + sum(nbytes for _, nbytes in held))
        needed = new_bytes + sum(nbytes for x, nbytes in held if not x.is_left_out)
        return self._fits or estimate(self.size, needed) <= chunks.JACOBIAN_BYTES


class CompactCotangent(Wrapper):
    """A batch of cotangents that is stored in less room than a `Batched` would take."""

    __slots__ = ("batch", "dtype", "shape")
    batch: LossBatch

    def to_dense(self) -> Value:
        """Expand this form into an ordinary batch."""
        raise NotImplementedError

    def apply_compact(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Value | None:
        """Apply `op`, or return None if it needs the dense form."""
        raise NotImplementedError

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        forms = [x for x in operands if isinstance(x, CompactCotangent)]
        if all(type(x) is type(self) for x in forms):
            result = self.apply_compact(op, operands, attrs)
            if result is not None:
                return result
        return self.apply_dense(op, operands, attrs)

    def apply_dense(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        """Apply `op` to ordinary batches if there is room, and else only infer its results."""
        inferred = op.result_type(op.typed(operands), attrs)
        results = inferred if op.multiple else [inferred]
        forms = [x for x in operands if isinstance(x, CompactCotangent)]
        has_room = self.batch.has_room([*results, *(x for x in forms if type(x) is not Dense)])
        if has_room and not any(type(x) is Dense and x.is_left_out for x in forms):
            batches = (x.to_dense() if isinstance(x, CompactCotangent) else x for x in operands)
            computed = op(*batches, **attrs)
            results = computed if op.multiple else [computed]
        dense = tuple(Dense(result, self.batch) for result in results)
        return dense if op.multiple else dense[0]


class Dense(CompactCotangent):
    """An ordinary batch, `inner`, or only its `Type` if it was left out for lack of room."""

    __slots__ = ("__weakref__",)

    def __init__(self, inner: Any, batch: LossBatch) -> None:
        self.inner = inner
        self.batch = batch
        self.level = batch.level
        self.shape = inner.shape
        self.dtype = inner.dtype
        batch.track(self)

    @property
    def is_left_out(self) -> bool:
        return isinstance(self.inner, Type)

    def to_dense(self) -> Value:
        return self.inner

    def apply_compact(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> None:
        return None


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
        is_own = prim.equal(expand_dims(take(index, self.batch.chosen), 1), index)
        chosen = is_own.shape[0]
        mask = reshaped(is_own, (chosen, *[1] * self.axis, count, *[1] * (self.ndim - self.axis)))
        dense = prim.select(mask, self._blocks(), 0)
        return Batched(reshaped(dense, (chosen, *self.shape)), self.batch.dense_level)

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

    def _summed_over_rows(self, axes: tuple[int, ...], keepdims: bool) -> Dense:
        per_loss = take(move_axis(self._blocks(), self.axis, 0), self.batch.chosen)
        sums = prim.reduce_sum(per_loss, [axis + 1 for axis in axes], keepdims)
        return Dense(Batched(sums, self.batch.dense_level), self.batch)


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
        left = take(self.inner, self.batch.chosen)
        right = take(self.right, self.batch.chosen)
        return Batched(prim.matmul(matrix_transpose(left), right), self.batch.dense_level)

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


def jacobian_of(cotangent: Value, batch: LossBatch) -> Value:
    """Return a cotangent as a matrix, with a row for each of the batch's chosen losses."""
    dense = cotangent.to_dense() if isinstance(cotangent, CompactCotangent) else cotangent
    count = batch.size if batch.chosen is None else batch.chosen.shape[0]
    return as_matrix(unbatch(dense, batch.dense_level, count))
