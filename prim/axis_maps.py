"""How an op treats axes. Engines read this to prove that rows stay apart.

`axis_map[a][k]` is the axis of operand `k` that result axis `a` follows one to one, or None. The
claim is that slice `i` of the result along `a` is computed from slice `i` of each axis followed and
from the whole of the other operands, in the same way for every `i`. So the op can be applied to any
selection of those slices. A result axis that follows nothing claims nothing.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

from prim.dims import may_equal
from prim.shapes import Shape, Type, broadcast_shapes, element_count

# For one result axis, the axis that it follows in each operand.
Followed: TypeAlias = tuple[int | None, ...]
AxisMap: TypeAlias = tuple[Followed, ...]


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


def leading_axes(count: int, ndim: int, operands: int = 1) -> AxisMap:
    """Map the first `count` of a result's `ndim` axes to the same axes of all the operands."""
    return tuple((k if k < count else None,) * operands for k in range(ndim))


def reshaped_axes(x: Type, *, shape: Shape) -> AxisMap:
    """Map each axis to the operand's that has its size and as many elements before it."""
    # Reversed, so that of several axes of size 1 the first is found.
    old = {(element_count(x.shape[:k]), x.shape[k]): k for k in reversed(range(x.ndim))}
    return tuple((old.pop((element_count(shape[:k]), size), None),) for k, size in enumerate(shape))


def normalise_axis_map(name: str, declared: Any, types: Sequence[Type], result: Type) -> AxisMap:
    """Check the axis map that op `name` declares against the types, and return its full form.

    A declaration may count axes from the end, give None for a result axis that follows nothing,
    and give a bare axis where there is one operand. Raises `ValueError` if it cannot be true.
    """
    try:
        if not isinstance(declared, tuple | list) or len(declared) != result.ndim:
            raise ValueError(f"it must be a tuple with an entry for each axis of the {result}")
        axis_map = tuple(_normalise_entry(entry, types) for entry in declared)
        _check_one_to_one(axis_map, types, result)
    except ValueError as error:
        call = f"{name}({', '.join(map(str, types))})"
        raise ValueError(f"{call}: axis_map gives {declared!r}, but {error}.") from None
    return axis_map


def _normalise_entry(entry: Any, types: Sequence[Type]) -> Followed:
    if entry is None:
        return (None,) * len(types)
    axes = entry if isinstance(entry, tuple | list) else (entry,)
    if len(axes) != len(types):
        raise ValueError(f"each entry needs an axis or None for each of {len(types)} operands")
    followed: list[int | None] = []
    for k, (axis, operand) in enumerate(zip(axes, types, strict=True)):
        if axis is None:
            followed.append(None)
            continue
        if isinstance(axis, bool) or not isinstance(axis, Integral):
            raise ValueError(f"{axis!r} is neither an axis nor None")
        if not -operand.ndim <= int(axis) < operand.ndim:
            raise ValueError(f"axis {axis} is out of range for operand {k}")
        followed.append(int(axis) % operand.ndim)
    return tuple(followed)


def _check_one_to_one(axis_map: AxisMap, types: Sequence[Type], result: Type) -> None:
    for k, operand in enumerate(types):
        seen = set()
        for result_axis, followed in enumerate(axis_map):
            axis = followed[k]
            if axis is None:
                continue
            if axis in seen:
                raise ValueError(f"axis {axis} of operand {k} is followed twice")
            seen.add(axis)
            if not may_equal(operand.shape[axis], result.shape[result_axis]):
                raise ValueError(
                    f"result axis {result_axis} has size {result.shape[result_axis]} "
                    f"and axis {axis} of operand {k} has size {operand.shape[axis]}"
                )
