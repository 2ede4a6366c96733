"""Ops that make values from their attributes, and random draws from a key."""

from typing import Any

import numpy as np

from prim.axis_maps import AxisMap, leading_axes
from prim.dims import Size
from prim.dtypes import DType, float32, float64, int64
from prim.families import Primitive, primitive
from prim.op import Rule
from prim.samples import Sample
from prim.shapes import Shape, Type

__all__ = ["constant", "iota", "random_normal", "random_uniform", "size_value"]

constant = primitive(
    "constant",
    doc="Return an array that the Program holds.",
    numpy=lambda *, value: value,
    infer=lambda *, value: Type(value.shape, value.dtype),
    samples=[Sample(value=np.array([1.0, 2.0]))],
)

iota = primitive(
    "iota",
    doc="Count 0, 1, ..., size - 1.",
    numpy=lambda *, size, dtype: np.arange(size).astype(dtype, copy=False),
    infer=lambda *, size, dtype: Type((size,), dtype),
    samples=[Sample(size=3, dtype=int64)],
)


def _infer_size_value(*, size: Size, dtype: DType) -> Type:
    return Type((), dtype)


size_value = primitive(
    "size_value",
    doc="Turn a dimension, which may be known only at run time, into a number.",
    numpy=lambda *, size, dtype: np.asarray(size, dtype),
    infer=_infer_size_value,
    samples=[Sample(size=3, dtype=float64)],
)


def _random_bits(key: np.ndarray, shape: tuple[int, ...], bits: int) -> np.ndarray:
    """Draw whole numbers below 2**bits. Element i depends on the key and on i alone."""
    words = np.random.Philox(key=np.ascontiguousarray(key).view(np.uint64)).random_raw(shape)
    return np.asarray(words >> np.uint64(64 - bits), float64)


def _uniform(key: np.ndarray, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    # No more bits than the dtype holds, so that rounding cannot reach 1.
    bits = np.finfo(dtype).nmant + 1
    return np.asarray(_random_bits(key, shape, bits) * 2.0**-bits, dtype)


def _normal(key: np.ndarray, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    # Box-Muller, because rejection sampling would tie an element to those before it.
    return box_muller(_random_bits(key, (*shape, 2), 53) * 2.0**-53, dtype=dtype)


def box_muller(pairs: np.ndarray, *, dtype: DType) -> np.ndarray:
    """Make a normal draw of each pair of uniform ones along the last axis."""
    angle = (2 * np.pi * pairs[..., 1]).astype(np.promote_types(dtype, float32))
    return np.asarray(np.sqrt(-2 * np.log1p(-pairs[..., 0])) * np.cos(angle), dtype)


def _random(name: str, doc: str, draw: Rule) -> Primitive:
    def kernel(key: np.ndarray, *, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
        if key.ndim == 1:
            return draw(key, shape, dtype)
        draws = [draw(one, shape, dtype) for one in key.reshape(-1, 2)]
        return np.array(draws, dtype).reshape(*key.shape[:-1], *shape)

    def infer(key: Type, *, shape: Shape, dtype: DType) -> Type:
        return Type((*key.shape[:-1], *shape), dtype)

    def axis_map(key: Type, *, shape: Shape, dtype: DType) -> AxisMap:
        return leading_axes(key.ndim - 1, key.ndim - 1 + len(shape))

    def batch(_: object, key: Any, **attrs: Any) -> Any:
        return op(key, **attrs)

    sample = Sample(np.array([7, 0]), shape=(2, 3), dtype=float64)
    op = primitive(
        name, doc=doc, numpy=kernel, infer=infer, axis_map=axis_map, batch=batch, samples=[sample]
    )
    return op


random_uniform = _random(
    "random_uniform", "Draw uniformly from [0, 1), as decided by a key of two int64.", _uniform
)
random_normal = _random(
    "random_normal",
    "Draw from the standard normal distribution, as decided by a key of two int64.",
    _normal,
)
