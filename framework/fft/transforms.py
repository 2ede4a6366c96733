"""The transforms: complex, real and Hermitian, over one axis, two, or any number.

`n`, or `s` for several axes, is the length of the signal. The input is cut or padded with zeros to
fit it. The last of the axes holds only the `n // 2 + 1` first elements of a spectrum of real values
or of a Hermitian signal, and from such a half `n` defaults to an even length.

`norm` says which direction divides by the number of points: "backward", "forward", or "ortho" for
both by its root.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_floating, as_inexact
from framework.ops.checking import checked
from framework.ops.sizes import as_axes, as_single_size
from prim.dims import Size
from prim.dtypes import complex_dtype
from prim.errors import ShapeError
from prim.layout import astype, resized
from prim.shapes import normalise_axis
from prim.value import Value

__all__ = [
    "fft",
    "fft2",
    "fftn",
    "hfft",
    "hfft2",
    "hfftn",
    "ifft",
    "ifft2",
    "ifftn",
    "ihfft",
    "ihfft2",
    "ihfftn",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftn",
]

Axes: TypeAlias = Sequence[int] | None
Sizes: TypeAlias = Sequence[Any] | None
# Takes the operand, the length or None for each axis, whether it is the inverse, and the scaling.
_Transform: TypeAlias = Callable[[Value, dict[int, Size | None], bool, float], Value]

_FORWARD_SCALINGS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}


def _fitted(x: Value, lengths: dict[int, Size | None]) -> Value:
    for axis, length in lengths.items():
        if length is not None:
            x = resized(x, axis, length)
    return x


def _complex(x: Value, lengths: dict[int, Size | None], inverse: bool, scaling: float) -> Value:
    signal = _fitted(astype(x, complex_dtype(x.dtype)), lengths)
    return prim.fft(signal, axes=tuple(lengths), inverse=inverse, scaling=scaling)


def _from_real(x: Value, lengths: dict[int, Size | None], inverse: bool, scaling: float) -> Value:
    half = prim.rfft(_fitted(as_floating(x), lengths), axes=tuple(lengths), scaling=scaling)
    return prim.conj(half) if inverse else half


def _to_real(x: Value, lengths: dict[int, Size | None], inverse: bool, scaling: float) -> Value:
    *_, (last, length) = lengths.items()
    if length is None:
        length = 2 * (x.shape[last] - 1)
    if length == 0:
        raise ShapeError("one frequency gives no points; pass the length")
    half = _fitted(astype(x, complex_dtype(x.dtype)), lengths | {last: length // 2 + 1})
    half = half if inverse else prim.conj(half)
    return prim.irfft(half, axes=tuple(lengths), length=length, scaling=scaling)


def _over_axes(
    transform: _Transform, inverse: bool, x: TensorLike, s: Sizes, axes: Axes, norm: str
) -> Tensor:
    if norm not in _FORWARD_SCALINGS:
        raise ValueError(f"norm must be 'backward', 'ortho' or 'forward', not {norm!r}.")
    value = as_inexact(x)
    sizes = None if s is None else [size if size is None else as_single_size(size) for size in s]
    if axes is None:
        axes = range(-(value.ndim if sizes is None else len(sizes)), 0)
    chosen = [normalise_axis(axis, value.ndim) for axis in as_axes(axes)]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ShapeError(f"the axes must be one or more distinct ones, not {list(axes)}")
    if sizes is not None and len(sizes) != len(chosen):
        raise ShapeError(f"there are {len(chosen)} axes but {len(sizes)} lengths")
    if any(isinstance(size, int) and size < 1 for size in sizes or ()):
        raise ShapeError(f"a length must be at least 1, but they are {sizes}")
    lengths = dict(zip(chosen, sizes or [None] * len(chosen), strict=True))
    scaling = _FORWARD_SCALINGS[norm]
    return wrap(transform(value, lengths, inverse, 1 - scaling if inverse else scaling))


def _family(
    stem: str, transform: _Transform, inverse: bool, result: str
) -> list[Callable[..., Tensor]]:
    """Make the public functions over one axis, over two, and over any number."""

    def over_one(
        x: TensorLike,
        n: int | None = None,
        axis: int = -1,
        norm: str = "backward",
        name: str | None = None,
    ) -> Tensor:
        return _over_axes(transform, inverse, x, [n], [axis], norm)

    def over_two(
        x: TensorLike,
        s: Sizes = None,
        axes: Axes = (-2, -1),
        norm: str = "backward",
        name: str | None = None,
    ) -> Tensor:
        axes = (-2, -1) if axes is None else axes
        if len(axes) != 2:
            raise ShapeError(f"two axes are needed, not {list(axes)}")
        return _over_axes(transform, inverse, x, s, axes, norm)

    def over_any(
        x: TensorLike,
        s: Sizes = None,
        axes: Axes = None,
        norm: str = "backward",
        name: str | None = None,
    ) -> Tensor:
        return _over_axes(transform, inverse, x, s, axes, norm)

    functions: dict[str, tuple[Callable[..., Tensor], str]] = {
        "": (over_one, "along `axis`"),
        "2": (over_two, "over two `axes`"),
        "n": (over_any, "over `axes`, by default all or the last `len(s)`"),
    }
    for suffix, (function, where) in functions.items():
        function.__name__ = function.__qualname__ = stem + suffix
        function.__doc__ = f"Compute {result.format(suffix)} {where}."
    return [checked(function) for function, _ in functions.values()]


fft, fft2, fftn = _family("fft", _complex, False, "the discrete Fourier transform")
ifft, ifft2, ifftn = _family("ifft", _complex, True, "the inverse of `fft{}`")
rfft, rfft2, rfftn = _family(
    "rfft", _from_real, False, "the transform of real values, as half a spectrum,"
)
irfft, irfft2, irfftn = _family("irfft", _to_real, True, "the real values that `rfft{}` came from")
hfft, hfft2, hfftn = _family(
    "hfft", _to_real, False, "the real spectrum of half a Hermitian signal"
)
ihfft, ihfft2, ihfftn = _family(
    "ihfft", _from_real, True, "the half signal that `hfft{}` came from"
)
