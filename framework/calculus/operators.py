"""Differential operators: weighted sums of partial derivatives, named by multi-indices."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple, TypeAlias

from prim.dims import Size
from prim.value import Value

# A variable's number, and one of the ways in which that variable moves.
Direction: TypeAlias = tuple[int, int]
# The directions of a derivative, sorted. The empty index stands for the value itself.
MultiIndex: TypeAlias = tuple[Direction, ...]


class DirectionBatch(NamedTuple):
    """Many directions that travel as one batch: the batch's level, and its size."""

    level: int
    size: Size


class Partial(NamedTuple):
    """One term of an operator: the derivative along `directions`, times a coefficient.

    The coefficient is `weight` times the `factors`, each 0-d or with a number for each position
    along `axis`. With a `stack`, the term is summed over that batch of directions.
    """

    directions: MultiIndex
    weight: float = 1.0
    factors: tuple[Value, ...] = ()
    axis: int = 0
    stack: DirectionBatch | None = None


# A sum of derivatives commutes with linear ops, so it travels through them as a single stream.
Operator: TypeAlias = tuple[Partial, ...]


def single(directions: Iterable[Direction]) -> Operator:
    """Make the operator that takes one derivative."""
    return (Partial(tuple(sorted(directions))),)


@cache
def leibniz_terms(directions: MultiIndex) -> list[tuple[int, MultiIndex, MultiIndex]]:
    """List the terms of Leibniz's rule: a binomial weight, and each factor's directions.

    The first term gives the left factor none, and the last gives it all.
    """
    counts = sorted(Counter(directions).items())
    terms = []
    for taken in itertools.product(*(range(count + 1) for _, count in counts)):
        weight = 1
        left: MultiIndex = ()
        right: MultiIndex = ()
        for (direction, count), k in zip(counts, taken, strict=True):
            weight *= math.comb(count, k)
            left += (direction,) * k
            right += (direction,) * (count - k)
        terms.append((weight, left, right))
    return terms


def with_lower_orders(operators: Iterable[Operator]) -> list[Operator]:
    """List the streams that carry these operators through a nonlinear op, lowest orders first."""
    operators = list(operators)
    lower = {
        left
        for operator in operators
        for term in operator
        for _, left, _ in leibniz_terms(term.directions)[1:-1]
    }
    ordered = sorted(lower, key=lambda directions: (len(directions), directions))
    return list(dict.fromkeys([*map(single, ordered), *operators]))
