"""How an op treats axes. Engines read this to prove that rows stay apart.

`axis_map[a][k]` is the axis of operand `k` that result axis `a` follows one to one, or None. The
claim is that slice `i` of the result along `a` is computed from slice `i` of each axis followed and
from the whole of the other operands, in the same way for every `i`. So the op can be applied to any
selection of those slices. A result axis that follows nothing claims nothing.
"""

from collections.abc import Sequence
from typing import TypeAlias

from prim.shapes import Shape, Type, broadcast_shapes, element_count

AxisMap: TypeAlias = tuple[tuple[int | None, ...], ...]


def broadcast_axes(shapes: Sequence[Shape], result: Shape | None = None) -> AxisMap:
    """Map the axes of a result to those of operands that are broadcast to its shape."""
    result = broadcast_shapes(*shapes) if result is None else result
    axis_map = []
    for back in range(-len(result), 0):
        sizes = [shape[back] if len(shape) >= -back else None for shape in shapes]
        # Whether another symbolic size is repeated or followed is known only at run time.
        is_known = all(size in (None, 1, result[back]) for size in sizes)
        axis_map.append(
            tuple(
                len(shape) + back if is_known and size == result[back] else None
                for shape, size in zip(shapes, sizes, strict=True)
            )
        )
    return tuple(axis_map)


def other_axes(*types: Type, axis: int, **_: object) -> AxisMap:
    """Map every axis but `axis` to the same axis of all the operands."""
    ndim = types[0].ndim
    return tuple((None if k == axis % ndim else k,) * len(types) for k in range(ndim))


def reshaped_axes(x: Type, *, shape: Shape) -> AxisMap:
    """Map each axis to the operand's that has its size and as many elements before it."""
    # Reversed, so that of several axes of size 1 the first is found.
    old = {(element_count(x.shape[:k]), x.shape[k]): k for k in reversed(range(x.ndim))}
    return tuple((old.pop((element_count(shape[:k]), size), None),) for k, size in enumerate(shape))
