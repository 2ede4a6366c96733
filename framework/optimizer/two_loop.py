"""L-BFGS's two-loop recursion, and its other products of long vectors."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

import prim
from framework.compiler import CompiledGraph
from framework.core.graph import trace
from prim.dtypes import float64
from prim.shapes import Type

# A move `s`, the change `y` of the gradient over it, and `s @ y`.
Pair: TypeAlias = tuple[np.ndarray, np.ndarray, float]

# From this length BLAS starts threads, which would compete with those that compute the loss.
_LONG = 10_000
# The pairs that one compiled call takes.
_BLOCK = 10


def dot(x: np.ndarray, y: np.ndarray) -> float:
    return float(x.dot(y) if len(x) < _LONG else np.einsum("i,i", x, y))


def descent_direction(gradient: np.ndarray, history: Sequence[Pair]) -> np.ndarray:
    """Compute `-H @ gradient`, for the inverse Hessian that the pairs estimate."""
    if not history:
        return -gradient
    newest_first = [(s, y, curvature, 0.0) for s, y, curvature in reversed(history)]
    direction, alphas = _sweep(-gradient, newest_first)
    _, y, curvature = history[-1]
    pairs = zip(history, reversed(alphas), strict=True)
    oldest_first = [(y, s, curvature, alpha) for (s, y, curvature), alpha in pairs]
    return _sweep(direction * (curvature / np.float64(dot(y, y))), oldest_first)[0]


def _sweep(direction: np.ndarray, terms: Sequence[Any]) -> tuple[np.ndarray, list[Any]]:
    """Apply `_project`. A long vector takes whole blocks of terms as threaded, fused loops."""
    factors: list[Any] = []
    while len(direction) >= _LONG and len(terms) >= _BLOCK:
        block = [np.asarray(x) for term in terms[:_BLOCK] for x in term]
        direction, *found = _compiled_block(len(direction))([direction, *block])
        factors += found
        terms = terms[_BLOCK:]
    direction, found = _project(direction, terms, dot)
    return direction, factors + found


def _project(direction: Any, terms: Sequence[Any], inner: Any) -> tuple[Any, list[Any]]:
    """Take a multiple of each term's second vector off `direction`, and list the multiples."""
    factors = []
    for first, second, curvature, offset in terms:
        factors.append(inner(first, direction) / curvature - offset)
        direction = direction - factors[-1] * second
    return direction, factors


@lru_cache(maxsize=8)
def _compiled_block(length: int) -> CompiledGraph:
    def block(direction: Any, *values: Any) -> list[Any]:
        terms = [values[k : k + 4] for k in range(0, len(values), 4)]
        direction, factors = _project(direction, terms, lambda x, y: prim.reduce_sum(x * y))
        return [direction, *factors]

    vector = Type((length,), float64)
    number = Type((), float64)
    return CompiledGraph(trace(block, [vector, *[vector, vector, number, number] * _BLOCK]))
