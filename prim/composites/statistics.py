"""Reductions that are built from sums and extremes."""

from prim.families import composite
from prim.layout import astype, widened
from prim.primitives import reduce_sum, size_value
from prim.samples import Sample
from prim.shapes import Axes, element_count, normalise_axes
from prim.value import Value

__all__ = ["mean"]


@composite(samples=[Sample((2, 3), axis=(1,), keepdims=True), Sample((2, 3))])
def mean(x: Value, *, axis: Axes = None, keepdims: bool = False) -> Value:
    """Arithmetic mean over axes."""
    wide = widened(x)
    count = element_count(x.shape[a] for a in normalise_axes(axis, x.ndim))
    return astype(
        reduce_sum(wide, axis, keepdims) / size_value(size=count, dtype=wide.dtype), x.dtype
    )
