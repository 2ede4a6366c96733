"""L-BFGS's curvature pairs, and the two-loop recursion over them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

import prim
from framework.compiler import CompiledGraph
from framework.core.graph import trace
from prim.dtypes import DType, float64
from prim.layout import astype, reshaped
from prim.shapes import Type

# A move `s`, the change `y` of the gradient over it, and `s @ y`.
Pair: TypeAlias = tuple[np.ndarray, np.ndarray, float]

# From this length BLAS starts threads, which would compete with those that compute the loss.
_LONG = 10_000
# The pairs that one compiled call takes.
_BLOCK = 25
# NumPy's overhead for a pair, in elements, and the size of a history that repays compiling.
_OVERHEAD = 4000
_WORTH_COMPILING = 150_000


def make_pair(s: np.ndarray, y: np.ndarray, dtype: DType) -> Pair:
    """Round the vectors to `dtype`, as reading them is most of the recursion's time.

    All arithmetic on them is still in float64.
    """
    with np.errstate(all="ignore"):
        s = s.astype(dtype, copy=False)
        y = y.astype(dtype, copy=False)
        return s, y, dot(s, y)


def leads_downhill(pair: Pair) -> bool:
    """Tell whether a pair's curvature is safely positive."""
    s, y, curvature = pair
    return curvature > 1e-10 * math.sqrt(dot(s, s)) * math.sqrt(dot(y, y))


def dot(x: np.ndarray, y: np.ndarray) -> float:
    """Compute an inner product in float64."""
    x = x.astype(float64, copy=False)
    return float(x.dot(y) if len(x) < _LONG else np.einsum("i,i", x, y))


def descent_direction(gradient: np.ndarray, history: Sequence[Pair]) -> np.ndarray:
    """Compute `-H @ gradient`, for the inverse Hessian that the pairs estimate."""
    if not history:
        return -gradient
    s, y, curvatures = zip(*history, strict=True)
    is_large = len(history) * (len(gradient) + _OVERHEAD) >= _WORTH_COMPILING
    sweep = _compiled_sweep if is_large else _sweep
    direction, alphas = sweep(-gradient, s[::-1], y[::-1], curvatures[::-1], np.zeros(len(s)))
    scale = curvatures[-1] / np.float64(dot(y[-1], y[-1]))
    return sweep(direction * scale, y, s, curvatures, alphas[::-1])[0]


def _sweep(
    direction: Any, firsts: Any, seconds: Any, curvatures: Any, offsets: Any, inner: Any = dot
) -> tuple[Any, list[Any]]:
    """Take a multiple of each of the `seconds` off `direction`, and list the multiples.

    The `offsets` are NumPy's float64 numbers or symbols, which keeps each product in float64.
    """
    factors = []
    for first, second, curvature, offset in zip(firsts, seconds, curvatures, offsets, strict=True):
        factors.append(inner(first, direction) / curvature - offset)
        direction = direction - factors[-1] * second
    return direction, factors


def _compiled_sweep(
    direction: np.ndarray, firsts: Any, seconds: Any, curvatures: Any, offsets: Any
) -> tuple[np.ndarray, list[Any]]:
    """Apply `_sweep` as threaded, fused loops. Pairs of zeros fill the last block."""
    count = len(firsts)
    spare = -count % _BLOCK
    dtypes = {x.dtype for x in firsts}
    dtype = np.result_type(*dtypes)
    if len(dtypes) > 1:  # Pairs that were loaded may be wider than those made since.
        firsts, seconds = ([x.astype(dtype, copy=False) for x in xs] for xs in (firsts, seconds))
    zeros = [np.zeros(len(direction), dtype)] * spare if spare else []
    firsts = [*firsts, *zeros]
    seconds = [*seconds, *zeros]
    curvatures = np.array([*curvatures, *[1.0] * spare])
    offsets = np.array([*offsets, *[0.0] * spare])
    block = _compiled_block(len(direction), dtype)
    factors: list[Any] = []
    for start in range(0, count, _BLOCK):
        part = slice(start, start + _BLOCK)
        numbers = curvatures[part], offsets[part]
        direction, found = block.run_unchecked([direction, *numbers, *firsts[part], *seconds[part]])
        factors += found.tolist()
    return direction, factors[:count]


@lru_cache(maxsize=8)
def _compiled_block(length: int, dtype: DType) -> CompiledGraph:
    def inner(x: Any, direction: Any) -> Any:
        return reshaped(prim.reduce_sum(x * direction), (1,))

    def entries(vector: Any) -> list[Any]:
        return [prim.slice_axis(vector, axis=0, start=k, size=1, step=1) for k in range(_BLOCK)]

    def block(direction: Any, curvatures: Any, offsets: Any, *vectors: Any) -> list[Any]:
        wide = [astype(x, float64) for x in vectors]
        terms = wide[:_BLOCK], wide[_BLOCK:], entries(curvatures), entries(offsets)
        direction, factors = _sweep(direction, *terms, inner)
        return [direction, prim.concat(*factors, axis=0)]

    numbers = [Type((_BLOCK,), float64)] * 2
    vectors = [Type((length,), dtype)] * (2 * _BLOCK)
    return CompiledGraph(trace(block, [Type((length,), float64), *numbers, *vectors]))
