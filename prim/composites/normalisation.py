"""Normalisation layers, without their scale and shift."""

from prim.composites.reductions import mean
from prim.families import composite
from prim.layout import astype, widened
from prim.primitives import sqrt
from prim.samples import Sample
from prim.value import Value

__all__ = ["layer_norm", "rms_norm"]

_SAMPLES = [Sample((2, 4), axis=(1,)), Sample((2, 2, 3), axis=(1, 2))]


@composite(samples=_SAMPLES)
def rms_norm(x: Value, *, axis: tuple[int, ...] = (-1,), epsilon: float = 1e-5) -> Value:
    """Scale `x` to mean square 1 over the given axes."""
    wide = widened(x)
    mean_square = mean(wide * wide, axis=axis, keepdims=True)
    return astype(wide * (1 / sqrt(mean_square + epsilon)), x.dtype)


@composite(samples=_SAMPLES)
def layer_norm(x: Value, *, axis: tuple[int, ...] = (-1,), epsilon: float = 1e-5) -> Value:
    """Shift and scale `x` to mean 0 and variance 1 over the given axes."""
    wide = widened(x)
    centred = wide - mean(wide, axis=axis, keepdims=True)
    return astype(rms_norm(centred, axis=axis, epsilon=epsilon), x.dtype)
