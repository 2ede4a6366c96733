"""Normalisation layers, without their scale and shift."""

from prim.composites.statistics import mean
from prim.families import composite
from prim.operand import Value
from prim.primitives import sqrt
from prim.samples import Sample

__all__ = ["layer_norm"]


@composite(samples=[Sample((2, 4), axis=(1,)), Sample((2, 2, 3), axis=(1, 2))])
def layer_norm(x: Value, *, axis: tuple[int, ...] = (-1,), epsilon: float = 1e-5) -> Value:
    """`x` with mean 0 and variance 1 over the given axes."""
    centred = x - mean(x, axis=axis, keepdims=True)
    return centred / sqrt(mean(centred * centred, axis=axis, keepdims=True) + epsilon)
