"""Keeps the branch of a `where` that was not taken out of the gradient.

A cotangent that came through a `where` is zero at the elements not taken, but further back it
meets derivatives that may be infinite or NaN there. So it travels with a mask of the live elements,
and each rule's result is zeroed outside the mask. `0 * inf` itself stays NaN, as it must.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

import prim
from framework.calculus.live_slices import LiveSlices, any_along
from prim.dtypes import in_every_part, int64, real_dtype
from prim.families import Cumulative, Elementwise, PerMatrix, Reduction
from prim.families.per_matrix import broadcast_batches
from prim.families.reduction import with_axes_kept
from prim.kernel_tables import LARGE
from prim.layout import astype, broadcast, expand_dims, matrix_transpose, plus, unbroadcast
from prim.op import Flags, Op
from prim.operand import Attrs
from prim.shapes import Shape, type_of
from prim.value import Value


class Masked(NamedTuple):
    """A cotangent that is exactly zero wherever `live`, which broadcasts against it, is false.

    `branch` is the (condition, side) that `live` is still the whole of, if it is.
    """

    value: Value
    live: Value
    branch: tuple[Value, int] | None = None


def unmasked(cotangent: Any) -> Any:
    """Return the cotangent without its mask. None stays None."""
    return cotangent.value if type(cotangent) is Masked else cotangent


def accumulate(a: Any, b: Any) -> Any:
    """Add two cotangents, either of which may be masked."""
    # What `plus` would do for most of an eager backward pass, without the call.
    if type(a) is ndarray and type(b) is ndarray and a.size < LARGE:
        return a + b
    if type(a) is not Masked and type(b) is not Masked:
        return plus(a, b)
    total = unmasked(a) + unmasked(b)
    if type(a) is not Masked or type(b) is not Masked:
        return total
    if a.branch and b.branch and a.branch[0] is b.branch[0]:
        # The two sides of one condition cover everything, and the rest of the graph need not pay.
        return a._replace(value=total) if a.branch[1] == b.branch[1] else total
    return Masked(total, a.live if a.live is b.live else a.live | b.live)


def masked_vjp(
    op: Op, cotangent: Any, operands: Sequence[Value], out: Value, wanted: Flags, attrs: Attrs
) -> Any:
    """Apply `op.vjp` to a masked cotangent, or start a mask if the op is `where`."""
    if op is prim.where:
        return _through_where(cotangent, operands, wanted)
    if op is prim.cast:
        (result,) = op.vjp(cotangent.value, operands, out, wanted, attrs)
        return [cotangent._replace(value=result)]
    if isinstance(op, Elementwise):
        return [
            _through_elementwise(op, k, cotangent, operands, out, attrs) if is_wanted else None
            for k, is_wanted in enumerate(wanted)
        ]
    if op is prim.matmul:
        return _through_matmul(cotangent, operands[0], operands[1], wanted)
    if isinstance(op, Reduction):
        (result,) = op.vjp(cotangent.value, operands, out, wanted, attrs)
        live = with_axes_kept(broadcast(cotangent.live, cotangent.value.shape), attrs)
        return [Masked(result if op.linear else prim.select(live, result, 0), live)]
    if op.linear:
        return _through_linear(op, cotangent, operands, out, wanted, attrs)
    if isinstance(op, Cumulative):
        return _through_cumulative(op, cotangent, operands, out, wanted, attrs)
    return _through_slices(op, [cotangent], operands, [out], wanted, attrs)


def multiple_vjp(
    op: Op,
    cotangents: Sequence[Any],
    operands: Sequence[Value],
    outs: Sequence[Value],
    wanted: Flags,
    attrs: Attrs,
) -> Any:
    """Apply `op.vjp` for an op with several results, whose cotangents may be masked."""
    if all(cotangent is None or type(cotangent) is Masked for cotangent in cotangents):
        return _through_slices(op, cotangents, operands, outs, wanted, attrs)
    return _unmasked_vjp(op, cotangents, operands, outs, wanted, attrs)


def _unmasked_vjp(
    op: Op,
    cotangents: Sequence[Any],
    operands: Sequence[Value],
    outs: Sequence[Value],
    wanted: Flags,
    attrs: Attrs,
) -> Any:
    values = [unmasked(cotangent) for cotangent in cotangents]
    if op.multiple:
        return op.vjp(values, operands, outs, wanted, attrs)
    return op.vjp(values[0], operands, outs[0], wanted, attrs)


def _through_where(cotangent: Any, operands: Sequence[Value], wanted: Flags) -> list[Masked | None]:
    condition = operands[0]
    results: list[Masked | None] = [None, None, None]
    for side in (1, 2):
        if not wanted[side]:
            continue
        taken = condition if side == 1 else prim.bitwise_not(condition)
        # `where` again, so that the next order's cotangent is masked too.
        value = prim.where(taken, unmasked(cotangent), 0)
        if type(cotangent) is Masked:
            result = Masked(value, taken & cotangent.live)
        else:
            result = Masked(value, taken, (condition, side))
        results[side] = _summed_to(result, operands[side].shape)
    return results


def _through_elementwise(
    op: Elementwise, k: int, cotangent: Masked, operands: Sequence[Value], out: Value, attrs: Attrs
) -> Masked | None:
    scaled = op.scale(k, cotangent.value, operands, out, attrs)
    if scaled is None:
        return None
    if callable(op.partials[k]):
        scaled = prim.where(cotangent.live, scaled, 0)
    return _summed_to(cotangent._replace(value=scaled), operands[k].shape)


def _through_matmul(cotangent: Masked, x: Value, y: Value, wanted: Flags) -> list[Masked | None]:
    """Leave a row of `x` or column of `y` that feeds nothing live out of the other's gradient."""
    g = cotangent.value
    live = _live_in_full_rank(cotangent)
    rows = any_along(live, [-1])
    columns = any_along(live, [-2])
    dx = dy = None
    if wanted[0]:
        used = y if live.shape[-1] == 1 else prim.where(columns, y, 0)
        dx = _zeroed_outside(rows, prim.matmul(g, matrix_transpose(used)), x.shape)
    if wanted[1]:
        used = x if live.shape[-2] == 1 else prim.where(rows, x, 0)
        dy = _zeroed_outside(columns, prim.matmul(matrix_transpose(used), g), y.shape)
    return [dx, dy]


def _through_linear(
    op: Op, cotangent: Masked, operands: Sequence[Value], out: Value, wanted: Flags, attrs: Attrs
) -> list[Masked | None]:
    results = op.vjp(cotangent.value, operands, out, wanted, attrs)
    # A NaN sent through the transpose lands on exactly the elements that a live one reaches.
    marker = prim.select(cotangent.live, in_every_part(np.nan, cotangent.value.dtype), 0)
    marks = op.vjp(broadcast(marker, cotangent.value.shape), operands, out, wanted, attrs)
    return [
        None if result is None else Masked(result, prim.not_equal(mark, mark))
        for result, mark in zip(results, marks, strict=True)
    ]


def _through_cumulative(
    op: Op, cotangent: Masked, operands: Sequence[Value], out: Value, wanted: Flags, attrs: Attrs
) -> list[Masked]:
    """Replace whatever comes after the last live element by a harmless 1."""
    flags = astype(broadcast(cotangent.live, out.shape), int64)
    live = prim.cumsum(flags, axis=attrs["axis"], reverse=not attrs.get("reverse")) > 0
    operands = [prim.where(live, operand, 1) for operand in operands]
    results = op.vjp(cotangent.value, operands, prim.where(live, out, 1), wanted, attrs)
    return [Masked(prim.where(live, result, 0), live) for result in results]


def _through_slices(
    op: Op,
    cotangents: Sequence[Masked | None],
    operands: Sequence[Value],
    outs: Sequence[Value],
    wanted: Flags,
    attrs: Attrs,
) -> Any:
    """Follow the mask along the axes that the op keeps apart. With no axis map, drop the mask."""
    # Broadcast first, or the rule would add a dead matrix's NaN into a shared operand's gradient.
    inputs = broadcast_batches(operands) if isinstance(op, PerMatrix) else operands
    declared = op.axis_map([type_of(x) for x in op.typed(inputs)], attrs)
    if declared is None:
        return _unmasked_vjp(op, cotangents, operands, outs, wanted, attrs)
    masks = [None if c is None else _live_in_full_rank(c) for c in cotangents]
    slices = LiveSlices(declared if op.multiple else [declared], masks)
    if op is not prim.solve:
        inputs, outs = slices.replace_dead(inputs, outs, wanted)
    elif wanted[0] and slices.is_shared(0):
        # A solution is linear in its right-hand side, so zeros can stand in for a dead column.
        outs = [prim.where(slices.of_result(0), outs[0], 0)]
    results = _unmasked_vjp(op, cotangents, inputs, outs, wanted, attrs)
    return [
        _zeroed_outside(slices.of_operand(k, inputs[k].shape), results[k], operands[k].shape)
        if is_wanted and results[k] is not None
        else None
        for k, is_wanted in enumerate(wanted)
    ]


def _live_in_full_rank(cotangent: Masked) -> Value:
    return expand_dims(cotangent.live, range(cotangent.value.ndim - cotangent.live.ndim))


def _zeroed_outside(live: Value, value: Value, shape: Shape) -> Masked:
    return _summed_to(Masked(prim.where(live, value, 0), live), shape)


def _summed_to(cotangent: Masked, shape: Shape) -> Masked:
    value = cotangent.value
    if value.shape == shape:
        return cotangent
    counts = unbroadcast(
        broadcast(astype(cotangent.live, real_dtype(value.dtype)), value.shape), shape
    )
    return Masked(unbroadcast(value, shape), counts > 0)
