"""Sampling of images and volumes at given points, as in a spatial transformer.

A point's coordinates run from -1 to 1 across the input, and name its last axis first: (x, y) is
(column, row).
"""

from collections.abc import Sequence
from typing import Any

import prim
from framework import ops
from framework.core.tensor import Tensor, wrap
from framework.nn.functional.arguments import check_choice
from framework.ops.arguments import TensorLike, as_floating
from framework.ops.checking import checked
from framework.ops.sizes import as_shape
from prim.dims import Size, may_equal
from prim.dtypes import int64
from prim.errors import ShapeError
from prim.layout import astype, expand_dims, move_axis, reshaped, widened
from prim.shapes import same_shape
from prim.value import Value

__all__ = ["affine_grid", "grid_sample"]


@checked
def affine_grid(
    theta: TensorLike, out_shape: Any, align_corners: bool = True, name: str | None = None
) -> Tensor:
    """Map each cell of a regular grid by an affine transform, to give points for `grid_sample`.

    Args:
        theta: The transforms, as [batch, 2, 3] for images or [batch, 3, 4] for volumes.
        out_shape: The shape that `grid_sample` is to give: `[batch, channels, *sizes]`.
        align_corners: Whether -1 and 1 are the centres of the outer cells, or their outer edges.
    """
    matrices = as_floating(theta)
    shape = as_shape(out_shape)
    axes = len(shape) - 2
    if axes not in (2, 3) or not same_shape(matrices.shape, (shape[0], axes, axes + 1)):
        raise ShapeError(
            "theta must be [batch, 2, 3] for an out_shape of [batch, channels, height, width], or "
            f"[batch, 3, 4] for one with a depth too, but out_shape is {list(shape)}"
        )
    columns = wrap(expand_dims(widened(matrices), range(1, axes + 1)))
    points = columns[..., axes]
    for column, size in enumerate(shape[:1:-1]):
        steps = wrap(prim.iota(size=size, dtype=points.dtype))
        last = _number(size - 1, steps)
        coordinates = (2 * steps - last) / (last.maximum(1) if align_corners else last + 1)
        points = points + columns[..., column] * coordinates.reshape([size, *[1] * (column + 1)])
    return wrap(astype(points.value, matrices.dtype))


@checked
def grid_sample(
    x: TensorLike,
    grid: TensorLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
    name: str | None = None,
) -> Tensor:
    """Sample a batch of images or volumes at the points of `grid`. Both get gradients.

    Args:
        x: [batch, channels, height, width], or [batch, channels, depth, height, width].
        grid: `[batch, *new sizes, 2]` for images, or `[batch, *new sizes, 3]` for volumes.
        mode: "bilinear", which is trilinear in a volume, or "nearest".
        padding_mode: What lies outside `x`: "zeros", its "border" repeated, or its "reflection".
        align_corners: Whether -1 and 1 are the centres of the outer cells, or their outer edges.
    """
    check_choice("grid_sample: mode", mode, ("bilinear", "nearest"))
    check_choice("grid_sample: padding_mode", padding_mode, ("zeros", "border", "reflection"))
    source = as_floating(x)
    points = wrap(widened(as_floating(grid)))
    axes = source.ndim - 2
    if (
        axes not in (2, 3)
        or points.ndim != source.ndim
        or not may_equal(points.value.shape[0], source.shape[0])
        or not may_equal(points.value.shape[-1], axes)
    ):
        raise ShapeError(
            "images of [batch, channels, height, width] take a grid of [batch, rows, columns, 2], "
            "and volumes one of [batch, planes, rows, columns, 3]"
        )
    # Zeros outside are the repeated border of an input that has a margin of zeros.
    margin = int(padding_mode == "zeros")
    table = move_axis(ops.pad(source, [margin] * 2 * axes).value, 1, -1)
    neighbours = []
    for axis, size in enumerate(source.shape[2:]):
        positions = _positions(points[..., axes - 1 - axis], size, padding_mode, align_corners)
        neighbours.append(_neighbours(positions, size, margin, mode))
    examples = prim.iota(size=source.shape[0], dtype=int64)
    result = _blend(table, [reshaped(examples, (source.shape[0], *[1] * axes))], neighbours)
    if mode == "nearest":  # No weight carries the NaN of a point into the result.
        is_nan = ops.isnan(points).any(-1, keepdim=True).value
        result = prim.select(is_nan, float("nan"), result)
    return wrap(move_axis(result, -1, 1))


def _number(size: Size, like: Tensor) -> Tensor:
    return wrap(prim.size_value(size=size, dtype=like.dtype))


def _positions(coordinates: Tensor, size: Size, padding_mode: str, align_corners: bool) -> Tensor:
    """Convert coordinates to fractional indices along an axis of `size` elements."""
    span = _number(size - 1 if align_corners else size, coordinates)
    offsets = (coordinates + 1) * (span / 2)
    if padding_mode == "reflection":
        period = (2 * span).maximum(1)
        offsets = offsets - period * (offsets / period).floor()
        offsets = ops.where(offsets > span, period - offsets, offsets)
    return offsets if align_corners else offsets - 0.5


def _neighbours(positions: Tensor, size: Size, margin: int, mode: str) -> tuple[Value, ...]:
    """Return the nearest index, or the indices on both sides and the weight of the upper one."""
    last = _number(size - 1 + margin, positions)
    # On a border that is repeated or mirrored, the derivative is 0.
    below = positions < -1 if margin else positions <= 0
    positions = ops.where(below, -margin, ops.where(positions >= last, last, positions))
    fixed = positions.detach().nan_to_num()
    if mode == "nearest":
        return ((fixed.round().astype(int64) + margin).value,)
    low = fixed.floor()
    high = (low + 1).minimum(last)
    return *((side.astype(int64) + margin).value for side in (low, high)), (positions - low).value


def _blend(table: Value, indices: list[Value], neighbours: Sequence[tuple[Value, ...]]) -> Value:
    """Index the leading axes of `table`, and interpolate along each of the axes after them."""
    if not neighbours:
        return prim.gather(table, *indices)
    first, *rest = neighbours
    sides = [_blend(table, [*indices, index], rest) for index in first[:2]]
    if len(sides) == 1:
        return sides[0]
    return prim.lerp(*sides, expand_dims(astype(first[2], table.dtype), -1))
