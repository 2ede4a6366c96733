"""Ops that reduce over axes. They state the partial derivative along each element."""

from collections.abc import Sequence
from typing import Any

from prim.axis_maps import AxisMap
from prim.errors import ShapeError
from prim.families.elementwise import ORDERED, common_dtype
from prim.layout import broadcast, expand_dims
from prim.op import Flags, Op, Rule, late
from prim.operand import Attrs
from prim.registry import register
from prim.samples import Sample
from prim.shapes import Axes, Type, normalise_axes
from prim.value import Value

_reduce_sum = late("reduce_sum")


class Reduction(Op):
    """An op that reduces over the axes in `axis`.

    `partial(x, out, axis)` is the derivative along each element, and gets `out` with its axes kept.
    Further attributes follow as keywords. With no `partial` the op is a plain sum.
    """

    def __init__(
        self,
        name: str,
        *,
        partial: Rule | None,
        accepts: str = ORDERED,
        allows_empty: bool = True,
        **declaration: Any,
    ) -> None:
        super().__init__(name, **declaration)
        self.partial = partial
        self.accepts = accepts
        self.allows_empty = allows_empty
        self.linear = partial is None

    def __call__(self, x: Value, axis: Axes = None, keepdims: bool = False, **attrs: Any) -> Any:  # type: ignore[override]
        return super().__call__(
            x, axis=normalise_axes(axis, x.ndim), keepdims=bool(keepdims), **attrs
        )

    def infer(self, types: Sequence[Type], attrs: Attrs) -> Type:
        shape = types[0].shape
        axes = attrs["axis"]
        if not self.allows_empty and any(shape[axis] == 0 for axis in axes):
            raise ShapeError("an axis of size 0 has no extreme element")
        kept = [
            1 if axis in axes else size
            for axis, size in enumerate(shape)
            if attrs["keepdims"] or axis not in axes
        ]
        return Type(tuple(kept), common_dtype(types, self.accepts))

    def axis_map(self, types: Sequence[Type], attrs: Attrs) -> AxisMap:
        followed = [None if axis in attrs["axis"] else axis for axis in range(types[0].ndim)]
        return tuple((axis,) for axis in followed if attrs["keepdims"] or axis is not None)

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return (not self.linear,), not self.linear

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        (x,) = operands
        cotangent = with_axes_kept(cotangent, attrs)
        if self.partial is None:
            return [broadcast(cotangent, x.shape)]
        return [cotangent * self._partial_at(x, out, attrs)]

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        (tangent,) = tangents
        if self.partial is not None:
            tangent = tangent * self._partial_at(operands[0], out, attrs)
        return _reduce_sum(tangent, attrs["axis"], attrs["keepdims"])

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        return self(operands[0], **{**attrs, "axis": [axis + 1 for axis in attrs["axis"]]})

    def _partial_at(self, x: Value, out: Value, attrs: Attrs) -> Value:
        assert self.partial is not None
        others = {name: value for name, value in attrs.items() if name != "keepdims"}
        return self.partial(x, with_axes_kept(out, attrs), **others)


def with_axes_kept(result: Value, attrs: Attrs) -> Value:
    """Reshape a reduction's result, or its cotangent, to broadcast against the operand."""
    return result if attrs["keepdims"] or not result.ndim else expand_dims(result, attrs["axis"])


def reduction(name: str, *, numpy: Rule, **declaration: Any) -> Reduction:
    """Register a `Reduction` whose kernel is `numpy(x, axis=, keepdims=)`."""
    samples = [
        Sample((2, 3, 2), axis=(0, 2), keepdims=False),
        Sample((2, 3), axis=(1,), keepdims=True),
    ]
    return register(Reduction(name, kernel=numpy, **{"samples": samples, **declaration}))
