"""Discrete Fourier transforms over several axes, with SciPy's kernels.

Each divides its result by the number of points to the power `scaling`, which is 0, 0.5 or 1.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.axis_maps import AxisMap
from prim.dims import Size, may_equal
from prim.dtypes import DType, complex_dtype, int64, real_dtype
from prim.errors import ShapeError
from prim.families import LinearOp, linear
from prim.families.elementwise import COMPLEX, FLOATS, common_dtype
from prim.layout import astype, expand_dims
from prim.op import Rule
from prim.primitives.complex_numbers import conj
from prim.primitives.creation import iota, size_value
from prim.primitives.logic import equal
from prim.samples import ComplexDraw, Sample
from prim.shapes import Type, type_of, with_size
from prim.value import Value

__all__ = ["fft", "irfft", "rfft"]


def _scipy(name: str, x: np.ndarray, scaling: float, **options: Any) -> np.ndarray:
    import scipy.fft

    norms = ("backward", "ortho", "forward")
    norm = (norms[::-1] if name.startswith("i") else norms)[round(2 * scaling)]
    return getattr(scipy.fft, name)(x, norm=norm, **options)


def _checked_dtype(x: Type, axes: Sequence[int], accepts: str) -> DType:
    if not axes or len(set(axes)) < len(axes) or not set(axes) <= set(range(x.ndim)):
        raise ShapeError(f"{list(axes)} are not distinct axes among the {x.ndim}")
    if any(x.shape[axis] == 0 for axis in axes):
        raise ShapeError("an axis of size 0 has no transform")
    return common_dtype([x], accepts)


def _untransformed_axes(x: Type, *, axes: tuple[int, ...], **_: Any) -> AxisMap:
    return tuple((None if axis in axes else axis,) for axis in range(x.ndim))


def _transform(name: str, **declaration: Any) -> LinearOp:
    def batch(_: object, x: Value, *, axes: tuple[int, ...], **attrs: Any) -> Value:
        return op(x, axes=tuple(axis + 1 for axis in axes), **attrs)

    op = linear(name, axis_map=_untransformed_axes, batch=batch, mixes=True, **declaration)
    return op


def _checking(infer: Rule, kernel: Rule) -> Rule:
    """Make a kernel refuse the real operands that its op does, which SciPy would convert."""

    def checked(x: np.ndarray, **attrs: Any) -> np.ndarray:
        infer(type_of(x), **attrs)
        return kernel(x, **attrs)

    return checked


def _infer_fft(x: Type, *, axes: tuple[int, ...], **_: Any) -> Type:
    return Type(x.shape, _checked_dtype(x, axes, COMPLEX))


def _fft(x: np.ndarray, *, axes: tuple[int, ...], inverse: bool, scaling: float) -> np.ndarray:
    return _scipy("ifftn" if inverse else "fftn", x, scaling, axes=axes)


fft: LinearOp = _transform(
    "fft",
    doc="Transform complex values along `axes`, with a positive exponent if `inverse`.",
    numpy=_checking(_infer_fft, _fft),
    infer=_infer_fft,
    # Its matrix is symmetric.
    transpose=lambda g, _x, **attrs: fft(g, **attrs),
    samples=[
        Sample(ComplexDraw((2, 3)), axes=(1,), inverse=False, scaling=0.0),
        Sample(ComplexDraw((3, 1, 2)), axes=(2, 0), inverse=True, scaling=0.5),
    ],
)


def _multiplicities(half: Value, axis: int, length: Size) -> Value:
    """Count how often each frequency of a half spectrum stands in the whole one: once or twice."""
    frequencies = iota(size=half.shape[axis], dtype=int64)
    is_own_mirror = equal(frequencies, 0) | equal(
        2 * frequencies, size_value(size=length, dtype=int64)
    )
    return expand_dims(2 - astype(is_own_mirror, half.dtype), range(1, half.ndim - axis))


def _infer_rfft(x: Type, *, axes: tuple[int, ...], scaling: float) -> Type:
    dtype = complex_dtype(_checked_dtype(x, axes, FLOATS))
    return Type(with_size(x.shape, axes[-1], x.shape[axes[-1]] // 2 + 1), dtype)


def _rfft_transpose(g: Value, x: Value, *, axes: tuple[int, ...], scaling: float) -> Value:
    length = x.shape[axes[-1]]
    shares = conj(g) / _multiplicities(g, axes[-1], length)
    return astype(irfft(shares, axes=axes, length=length, scaling=scaling), x.dtype)


rfft: LinearOp = _transform(
    "rfft",
    doc="Transform real values along `axes`, and keep the frequencies from 0 up on the last.",
    numpy=_checking(
        _infer_rfft, lambda x, *, axes, scaling: _scipy("rfftn", x, scaling, axes=axes)
    ),
    infer=_infer_rfft,
    transpose=_rfft_transpose,
    samples=[Sample((2, 4), axes=(1,), scaling=0.0), Sample((3, 2), axes=(1, 0), scaling=1.0)],
)


def _infer_irfft(x: Type, *, axes: tuple[int, ...], length: Size, scaling: float) -> Type:
    dtype = real_dtype(_checked_dtype(x, axes, COMPLEX))
    if length == 0 or not may_equal(x.shape[axes[-1]], length // 2 + 1):
        raise ShapeError(f"{x.shape[axes[-1]]} frequencies do not give {length} points")
    return Type(with_size(x.shape, axes[-1], length), dtype)


def _irfft(x: np.ndarray, *, axes: tuple[int, ...], length: int, scaling: float) -> np.ndarray:
    sizes = [*(x.shape[axis] for axis in axes[:-1]), length]
    return _scipy("irfftn", x, scaling, axes=axes, s=sizes)


def _irfft_transpose(
    g: Value, _x: Value, *, axes: tuple[int, ...], length: Size, scaling: float
) -> Value:
    half = conj(rfft(g, axes=axes, scaling=scaling))
    return half * _multiplicities(half, axes[-1], length)


irfft: LinearOp = _transform(
    "irfft",
    doc="Sum a half spectrum and its mirror image to real values, `length` along the last of "
    "the `axes`.",
    numpy=_checking(_infer_irfft, _irfft),
    infer=_infer_irfft,
    transpose=_irfft_transpose,
    samples=[
        Sample(ComplexDraw((2, 3)), axes=(1,), length=4, scaling=1.0),
        Sample(ComplexDraw((2, 3)), axes=(1, 0), length=3, scaling=0.5),
    ],
)
