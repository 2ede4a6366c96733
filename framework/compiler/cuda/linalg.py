"""Solves and factorisations on cuSOLVER, in float64 as NumPy's are.

Each gives None for a matrix that is singular or not finite. The op's own kernel then has the last
word, and raises or answers as on the CPU.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import prim
from framework.compiler.native.guarded import everywhere
from framework.core.cuda_driver import DEVICES
from framework.core.device_array import DeviceArray, as_strided, dense_copy, from_strided
from framework.core.placement import on_place
from prim.dtypes import float64
from prim.families.per_matrix import broadcast_batches
from prim.layout import astype, expand_dims
from prim.layout import matrix_transpose as mT
from prim.op import Op
from prim.operand import Attrs
from prim.primitives.solving import identity_like, part_read


class _Declined(Exception):
    """cuSOLVER cannot be trusted with these matrices."""


def has_solver(op: Op, operand_count: int) -> bool:
    """Tell whether `apply_solver` takes this op."""
    return op in _SOLVERS and (op is not prim.cofactors or operand_count == 1)


def apply_solver(op: Op, arrays: Sequence[DeviceArray], attrs: Attrs) -> Any:
    """Return the op's result, or None to decline."""
    try:
        results = _SOLVERS[op](*(astype(x, float64) for x in arrays), **attrs)
    except _Declined:
        return None
    narrowed = tuple(astype(x, arrays[0].dtype) for x in results)
    return narrowed if op.multiple else narrowed[0]


def _call(name: str, *arrays: Any, **options: Any) -> list[Any]:
    _require_finite(arrays)
    # Copies, since some routines work in place.
    copies = [as_strided(dense_copy(x)) for x in arrays]
    results = DEVICES[arrays[0].place.device_id].linalg(name, copies, **options)
    if results is None:
        raise _Declined
    return list(map(from_strided, results))


def _require_finite(arrays: Sequence[Any]) -> None:
    if not all(everywhere(abs(x) < np.inf) for x in arrays):
        raise _Declined


def _flipped(x: Any, *axes: int) -> Any:
    for axis in axes:
        size = x.shape[axis]
        x = prim.slice_axis(x, axis=x.ndim + axis, start=size - 1, size=size, step=-1)
    return x


def _solve(a: Any, b: Any, *, triangle: str | None = None, strict: bool = True) -> list[Any]:
    if triangle == "lower":
        # An upper triangle is never pivoted, so eliminating it is substitution.
        (x,) = _solve(_flipped(a, -2, -1), _flipped(b, -2), triangle="upper")
        return [_flipped(x, -2)]
    results = _call("solve", *broadcast_batches([part_read(a, triangle), b]))
    _require_finite(results)
    return results


def _det(a: Any) -> list[Any]:
    sign, logarithm = _call("slogdet", a)
    return [sign * prim.exp(logarithm)]


def _cofactors(a: Any) -> list[Any]:
    (inverse,) = _solve(a, on_place(identity_like(a), a.place))
    (determinant,) = _det(a)
    size = abs(determinant)
    if not everywhere((size > np.finfo(float64).tiny) & (size < np.inf)):
        raise _Declined
    return [expand_dims(determinant, (-2, -1)) * mT(inverse)]


def _signs(columns: Any) -> Any:
    """Take the sign of each column's largest element, as the CPU's kernels do."""
    axis = columns.ndim - 2
    weights = abs(columns) * np.linspace(1.001, 1, columns.shape[axis])[:, None]
    largest = expand_dims(prim.argmax(weights, axis=axis), axis)
    return prim.sign(prim.take_along_axis(columns, largest, axis=axis))


def _eigh(a: Any) -> list[Any]:
    values, vectors = _call("eigh", 0.5 * a + 0.5 * mT(a))
    return [values, vectors * _signs(vectors)]


def _svd(a: Any) -> list[Any]:
    u, values, vh = _call("svd", a, full_matrices=False)
    signs = _signs(u)
    return [u * signs, values, vh * mT(signs)]


def _pinv(a: Any, *, rcond: float) -> list[Any]:
    u, values, vh = _call("svd", a, full_matrices=False)
    is_kept = values > rcond * prim.reduce_max(values, -1, keepdims=True)
    return [(mT(vh) * expand_dims(prim.select(is_kept, 1 / values, 0), -2)) @ mT(u)]


_SOLVERS: dict[Op, Callable[..., list[Any]]] = {
    prim.solve: _solve,
    prim.det: _det,
    prim.slogdet: lambda a: _call("slogdet", a),
    prim.cofactors: _cofactors,
    prim.cholesky: lambda a: _call("cholesky", 0.5 * a + 0.5 * mT(a)),
    prim.eigh: _eigh,
    prim.svd: _svd,
    prim.pinv: _pinv,
    prim.qr: lambda a: _call("qr", a),
}
