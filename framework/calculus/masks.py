"""Keeps the branch of a `where` that was not taken out of the gradient.

A cotangent that came through a `where` is zero at the elements not taken, but further back it
meets slopes that may be infinite or NaN there. So it travels with a mask of the live elements,
and each rule's result is zeroed outside the mask. `0 * inf` itself stays NaN, as it must.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import prim
from prim.families import Elementwise, Reduction
from prim.families.reduction import with_axes_kept
from prim.layout import add_up, astype, broadcast, expand_dims, matrix_transpose, plus, unbroadcast
from prim.op import Flags, Op
from prim.operand import Attrs
from prim.shapes import broadcast_shapes
from prim.value import Value

_RUNNING = {prim.cumprod, prim.logcumsumexp, prim.recurrence}
_PER_MATRIX = {
    prim.cholesky,
    prim.cofactors,
    prim.det,
    prim.eigh,
    prim.pinv,
    prim.qr,
    prim.slogdet,
    prim.solve,
    prim.svd,
}


class Masked(NamedTuple):
    """A cotangent that is exactly zero wherever `live`, which broadcasts against it, is false.

    `branch` is the (condition, side) that `live` is still the whole of, if it is.
    """

    value: Value
    live: Value
    branch: tuple[Value, int] | None = None


def unmasked(cotangent: Any) -> Value:
    """The cotangent's value."""
    return cotangent.value if type(cotangent) is Masked else cotangent


def accumulate(a: Any, b: Any) -> Any:
    """The sum of two cotangents, either of which may be masked."""
    if type(a) is not Masked and type(b) is not Masked:
        return plus(a, b)
    if type(a) is not Masked or type(b) is not Masked:
        return unmasked(a) + unmasked(b)
    if a.branch and b.branch and a.branch[0] is b.branch[0]:
        # The two sides of one condition cover everything, and the rest of the graph need not pay.
        return (
            a._replace(value=a.value + b.value) if a.branch[1] == b.branch[1] else a.value + b.value
        )
    return Masked(a.value + b.value, a.live if a.live is b.live else a.live | b.live)


def masked_vjp(
    op: Op, cotangent: Any, operands: Sequence[Value], out: Value, wanted: Flags, attrs: Attrs
) -> Any:
    """`op.vjp` for a masked cotangent, or for `where`, which starts a mask."""
    if op is prim.where:
        return _through_where(cotangent, operands, wanted)
    if isinstance(op, Elementwise) and op is not prim.cast:
        return [
            _through_elementwise(op, k, cotangent, operands, out, attrs) if is_wanted else None
            for k, is_wanted in enumerate(wanted)
        ]
    if op is prim.matmul:
        return _through_matmul(cotangent, operands[0], operands[1], wanted)
    if op in _RUNNING:
        return _through_running(op, cotangent, operands, out, wanted, attrs)
    if op in _PER_MATRIX:
        return _through_matrices(op, [cotangent], operands, [out], wanted, attrs)
    results = op.vjp(cotangent.value, operands, out, wanted, attrs)
    if op is prim.cast:
        return [cotangent._replace(value=results[0])]
    if isinstance(op, Reduction):
        live = with_axes_kept(broadcast(cotangent.live, cotangent.value.shape), attrs)
        return [Masked(results[0] if op.linear else prim.select(live, results[0], 0), live)]
    if op.linear:
        # A NaN sent through the transpose lands on exactly the elements that a live one reaches.
        dye = prim.select(cotangent.live, np.asarray(np.nan, cotangent.value.dtype), 0)
        dyed = op.vjp(broadcast(dye, cotangent.value.shape), operands, out, wanted, attrs)
        return [
            r if r is None else Masked(r, prim.not_equal(d, d))
            for r, d in zip(results, dyed, strict=True)
        ]
    return results


def multiple_vjp(
    op: Op,
    cotangents: Sequence[Any],
    operands: Sequence[Value],
    outs: Sequence[Value],
    wanted: Flags,
    attrs: Attrs,
) -> Any:
    """`op.vjp` for an op with several results, whose cotangents may be masked."""
    if op in _PER_MATRIX and all(
        cotangent is None or type(cotangent) is Masked for cotangent in cotangents
    ):
        return _through_matrices(op, cotangents, operands, outs, wanted, attrs)
    return op.vjp([unmasked(cotangent) for cotangent in cotangents], operands, outs, wanted, attrs)


def _through_where(cotangent: Any, operands: Sequence[Value], wanted: Flags) -> list[Any]:
    condition, results = operands[0], [None]
    for side in (1, 2):
        result: Any = None
        if wanted[side]:
            taken = condition if side == 1 else prim.bitwise_not(condition)
            # `where` again, so that the next order's cotangent is masked too.
            value = prim.where(taken, unmasked(cotangent), 0)
            fresh = type(cotangent) is not Masked
            result = (
                Masked(value, taken, (condition, side))
                if fresh
                else Masked(value, taken & cotangent.live)
            )
            result = _summed_to(result, operands[side].shape)
        results.append(result)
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


def _through_matmul(cotangent: Masked, x: Value, y: Value, wanted: Flags) -> list[Any]:
    """A row of `x` or a column of `y` that feeds no live element is left out of the other's gradient."""
    g = cotangent.value
    live = expand_dims(cotangent.live, range(g.ndim - cotangent.live.ndim))
    rows, columns = _any(live, -1), _any(live, -2)
    dx = dy = None
    if wanted[0]:
        used = y if live.shape[-1] == 1 else prim.where(columns, y, 0)
        dx = _summed_to(
            Masked(prim.where(rows, prim.matmul(g, matrix_transpose(used)), 0), rows), x.shape
        )
    if wanted[1]:
        used = x if live.shape[-2] == 1 else prim.where(rows, x, 0)
        dy = _summed_to(
            Masked(prim.where(columns, prim.matmul(matrix_transpose(used), g), 0), columns), y.shape
        )
    return [dx, dy]


def _through_running(
    op: Op, cotangent: Masked, operands: Sequence[Value], out: Value, wanted: Flags, attrs: Attrs
) -> list[Any]:
    """Whatever comes after the last live element is replaced by a harmless 1."""
    flags = astype(broadcast(cotangent.live, out.shape), np.dtype("int64"))
    live = prim.cumsum(flags, axis=attrs["axis"], reverse=not attrs.get("reverse")) > 0
    *operands, out = (prim.where(live, value, 1) for value in (*operands, out))
    return [
        Masked(prim.where(live, r, 0), live)
        for r in op.vjp(cotangent.value, operands, out, wanted, attrs)
    ]


def _through_matrices(
    op: Op,
    cotangents: Sequence[Any],
    operands: Sequence[Value],
    outs: Sequence[Value],
    wanted: Flags,
    attrs: Attrs,
) -> list[Any]:
    """A matrix of the batch is live if any element of its results is."""
    batch = broadcast_shapes(*(x.shape[:-2] for x in operands))
    flags = [
        astype(broadcast(c.live, c.value.shape), np.dtype("int64"))
        for c in cotangents
        if c is not None
    ]
    live = expand_dims(
        add_up([prim.reduce_sum(f, range(len(batch), f.ndim)) for f in flags]) > 0, (-2, -1)
    )
    values = [unmasked(cotangent) for cotangent in cotangents]
    # Broadcast first, or the rule would add a dead matrix's NaN into a shared operand's gradient.
    spread = [broadcast(x, (*batch, *x.shape[-2:])) for x in operands]
    if op is prim.solve:
        outs = [prim.where(prim.reduce_sum(flags[0], -2, keepdims=True) > 0, outs[0], 0)]
    results = op.vjp(
        values if op.multiple else values[0],
        spread,
        outs if op.multiple else outs[0],
        wanted,
        attrs,
    )
    return [
        None if result is None else _summed_to(Masked(prim.where(live, result, 0), live), x.shape)
        for result, x in zip(results, operands, strict=True)
    ]


def _any(live: Value, axis: int) -> Value:
    if live.shape[axis] == 1:
        return live
    return prim.reduce_sum(astype(live, np.dtype("float32")), axis, keepdims=True) > 0


def _summed_to(cotangent: Masked, shape: Any) -> Masked:
    value = cotangent.value
    if value.shape == shape:
        return cotangent
    counts = unbroadcast(broadcast(astype(cotangent.live, value.dtype), value.shape), shape)
    return Masked(unbroadcast(value, shape), counts > 0)
