"""Normalisation layers, without their scale and shift."""

from prim.composites.scaling import Squares, centred_squares, count_of, squares
from prim.families import composite
from prim.layout import astype, widened
from prim.samples import Sample
from prim.shapes import normalise_axes
from prim.value import Value

__all__ = ["layer_norm", "rms_norm"]

_SAMPLES = [Sample((2, 4), axis=(1,)), Sample((2, 2, 3), axis=(1, 2))]


@composite(samples=_SAMPLES)
def rms_norm(x: Value, *, axis: tuple[int, ...] = (-1,), epsilon: float = 1e-5) -> Value:
    """Scale `x` to mean square 1 over the given axes."""
    axes = normalise_axes(axis, x.ndim)
    return astype(normalised(squares(widened(x), axes, epsilon), axes, epsilon), x.dtype)


@composite(samples=_SAMPLES)
def layer_norm(x: Value, *, axis: tuple[int, ...] = (-1,), epsilon: float = 1e-5) -> Value:
    """Shift and scale `x` to mean 0 and variance 1 over the given axes."""
    axes = normalise_axes(axis, x.ndim)
    return astype(normalised(centred_squares(widened(x), axes, epsilon), axes, epsilon), x.dtype)


def normalised(summed: Squares, axes: tuple[int, ...], epsilon: float) -> Value:
    """Divide by the root of the mean square plus `epsilon`. The scale cancels."""
    return summed.scaled * (1 / summed.root(count_of(summed.scaled, axes), epsilon))
