"""Ops that move elements without changing them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.axis_maps import AxisMap, broadcast_axes, other_axes, reshaped_axes
from prim.dims import Size, may_equal
from prim.errors import ShapeError
from prim.families import LinearOp, linear
from prim.families.elementwise import common_dtype
from prim.layout import batch_all, broadcast, expand_dims, unbroadcast, zeros_like
from prim.op import Flags, Op
from prim.operand import Attrs
from prim.registry import register
from prim.samples import Sample
from prim.shapes import Shape, Type, element_count, with_size
from prim.value import Value

__all__ = ["broadcast_to", "concat", "reshape", "slice_axis", "sum_to", "transpose", "unslice"]


def _infer_reshape(x: Type, *, shape: Shape) -> Type:
    if not may_equal(element_count(x.shape), element_count(shape)):
        raise ShapeError(f"{element_count(x.shape)} elements do not fill shape {list(shape)}")
    return Type(shape, x.dtype)


reshape: LinearOp = linear(
    "reshape",
    doc="Give the same elements, in row-major order, another shape.",
    numpy=lambda x, *, shape: x.reshape(shape),
    infer=_infer_reshape,
    axis_map=reshaped_axes,
    transpose=lambda g, x, *, shape: reshape(g, shape=x.shape),
    batch=lambda _, x, *, shape: reshape(x, shape=(x.shape[0], *shape)),
    samples=[Sample((2, 3), shape=(3, 1, 2)), Sample((1,), shape=())],
)


def _infer_transpose(x: Type, *, perm: tuple[int, ...]) -> Type:
    if sorted(perm) != list(range(x.ndim)):
        raise ShapeError(f"{list(perm)} is not a permutation of the {x.ndim} axes")
    return Type(tuple(x.shape[axis] for axis in perm), x.dtype)


transpose: LinearOp = linear(
    "transpose",
    doc="Permute the axes.",
    numpy=lambda x, *, perm: x.transpose(perm),
    infer=_infer_transpose,
    axis_map=lambda _x, *, perm: tuple((axis,) for axis in perm),
    transpose=lambda g, _x, *, perm: transpose(g, perm=tuple(map(perm.index, range(len(perm))))),
    batch=lambda _, x, *, perm: transpose(x, perm=(0, *(axis + 1 for axis in perm))),
    samples=[Sample((2, 3, 2), perm=(1, 2, 0))],
)


def _check_broadcast(narrow: Shape, wide: Shape) -> None:
    pairs = zip(narrow[::-1], wide[::-1], strict=False)
    if len(narrow) > len(wide) or not all(a == 1 or may_equal(a, b) for a, b in pairs):
        raise ShapeError(f"shape {list(narrow)} does not broadcast to {list(wide)}")


def _broadcast_to(x: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    if type(x) is not np.ndarray or x.ndim:
        return np.broadcast_to(x, shape)
    # Every `zeros` and every seed comes here, and this skips the iterator that NumPy builds.
    repeated = np.ndarray(shape, x.dtype, x, 0, (0,) * len(shape))
    repeated.setflags(write=False)
    return repeated


def _infer_broadcast_to(x: Type, *, shape: Shape) -> Type:
    _check_broadcast(x.shape, shape)
    return Type(shape, x.dtype)


broadcast_to = linear(
    "broadcast_to",
    doc="Repeat the operand to fill a shape.",
    numpy=_broadcast_to,
    infer=_infer_broadcast_to,
    axis_map=lambda x, *, shape: broadcast_axes([x.shape], shape),
    transpose=lambda g, x, *, shape: unbroadcast(g, x.shape),
    batch=lambda _, x, *, shape: broadcast(
        expand_dims(x, range(1, len(shape) - x.ndim + 2)), (x.shape[0], *shape)
    ),
    samples=[Sample((3, 1), shape=(2, 3, 2))],
)


def _infer_sum_to(x: Type, *, shape: Shape) -> Type:
    _check_broadcast(shape, x.shape)
    return Type(shape, x.dtype)


def _sum_to_axes(x: Type, *, shape: Shape) -> AxisMap:
    kept = enumerate(shape, start=x.ndim - len(shape))
    return tuple((axis if x.shape[axis] == size else None,) for axis, size in kept)


def _batch_sum_to(_: Flags, x: Value, *, shape: Shape) -> Value:
    padded = (x.shape[0], *[1] * (x.ndim - 1 - len(shape)), *shape)
    return reshape(sum_to(x, shape=padded), shape=(x.shape[0], *shape))


sum_to = linear(
    "sum_to",
    doc="Sum the operand down to a shape that broadcasts to its own, decided at run time.",
    numpy=lambda x, *, shape: unbroadcast(x, shape),
    infer=_infer_sum_to,
    axis_map=_sum_to_axes,
    transpose=lambda g, x, *, shape: broadcast(g, x.shape),
    batch=_batch_sum_to,
    samples=[Sample((2, 3, 2), shape=(3, 1))],
)


def _slice_key(axis: int, start: int, size: int, step: int) -> tuple[Any, ...]:
    stop = start + size * step
    part = slice(start, stop if stop >= 0 else None, step) if size else slice(0)
    return (*[slice(None)] * axis, part)


def _check_slice(length: Size, start: Size, size: Size, step: int) -> None:
    last = start + (size - 1) * step
    is_concrete = isinstance(length, int) and isinstance(start, int) and isinstance(last, int)
    if is_concrete and size != 0 and not (0 <= start < length and 0 <= last < length):
        raise ShapeError(
            f"{size} elements from position {start} do not fit in an axis of size {length}"
        )


def _slice_axis(x: np.ndarray, *, axis: int, start: int, size: int, step: int) -> np.ndarray:
    _check_slice(x.shape[axis], start, size, step)
    return x[_slice_key(axis, start, size, step)]


def _infer_slice_axis(x: Type, *, axis: int, start: Size, size: Size, step: int) -> Type:
    _check_slice(x.shape[axis], start, size, step)
    return Type(with_size(x.shape, axis, size), x.dtype)


slice_axis: LinearOp = linear(
    "slice_axis",
    doc="Take `size` elements along one axis, `step` apart, from `start`.",
    numpy=_slice_axis,
    infer=_infer_slice_axis,
    axis_map=other_axes,
    transpose=lambda g, x, *, axis, start, size, step: unslice(
        g, axis=axis, start=start, length=x.shape[axis], step=step
    ),
    batch=lambda _, x, *, axis, **attrs: slice_axis(x, axis=axis + 1, **attrs),
    samples=[
        Sample((2, 5), axis=1, start=1, size=2, step=2),
        Sample((4, 2), axis=0, start=2, size=3, step=-1),
    ],
)


def _unslice(x: np.ndarray, *, axis: int, start: int, length: int, step: int) -> np.ndarray:
    out = np.zeros((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype)
    out[_slice_key(axis, start, x.shape[axis], step)] = x
    return out


def _infer_unslice(x: Type, *, axis: int, start: Size, length: Size, step: int) -> Type:
    _check_slice(length, start, x.shape[axis], step)
    return Type(with_size(x.shape, axis, length), x.dtype)


unslice: LinearOp = linear(
    "unslice",
    doc="Lay the operand into zeros along one axis of size `length`: the transpose of "
    "`slice_axis`.",
    numpy=_unslice,
    fills_zeros=True,
    infer=_infer_unslice,
    axis_map=other_axes,
    transpose=lambda g, x, *, axis, start, length, step: slice_axis(
        g, axis=axis, start=start, size=x.shape[axis], step=step
    ),
    batch=lambda _, x, *, axis, **attrs: unslice(x, axis=axis + 1, **attrs),
    samples=[Sample((2, 2), axis=1, start=1, length=5, step=2)],
)


class Concat(Op):
    """The join along an axis, which is linear in all its operands together."""

    linear = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> Type:
        axis = attrs["axis"]
        first = types[0]
        for other in types:
            sizes = with_size(first.shape, axis, 0), with_size(other.shape, axis, 0)
            if other.ndim != first.ndim or not all(map(may_equal, *sizes)):
                raise ShapeError(f"the shapes must agree except along axis {axis}")
        length = sum(t.shape[axis] for t in types)
        return Type(with_size(first.shape, axis, length), common_dtype(types))

    def axis_map(self, types: Sequence[Type], attrs: Attrs) -> AxisMap:
        return other_axes(*types, **attrs)

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return (False,) * len(wanted), False

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        axis = attrs["axis"]
        start = 0
        pieces: list[Value | None] = []
        for operand, is_wanted in zip(operands, wanted, strict=True):
            size = operand.shape[axis]
            pieces.append(
                slice_axis(cotangent, axis=axis, start=start, size=size, step=1)
                if is_wanted
                else None
            )
            start += size
        return pieces

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        pairs = zip(tangents, operands, strict=True)
        return self(*(zeros_like(x) if t is None else t for t, x in pairs), **attrs)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        return self(*batch_all(operands, batched), axis=attrs["axis"] + 1)


concat = register(
    Concat(
        "concat",
        doc="Join the operands along one axis.",
        kernel=lambda *arrays, axis: np.concatenate(arrays, axis, casting="no"),
        samples=[Sample((2, 1), (2, 3), (2, 0), axis=1), Sample((2,), (1,), axis=0)],
    )
)
