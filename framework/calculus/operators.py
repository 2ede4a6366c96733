"""Differential operators: weighted sums of partial derivatives, named by multi-indices."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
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

    With `collapses_below`, the derivatives one order lower that such terms need travel in sums too,
    one for each direction. The term must have order 3 or more, 0-d factors and no stack.
    """

    directions: MultiIndex
    weight: float = 1.0
    factors: tuple[Value, ...] = ()
    axis: int = 0
    stack: DirectionBatch | None = None
    collapses_below: bool = False


# A sum of derivatives commutes with linear ops, so it travels through them as a single stream.
Operator: TypeAlias = tuple[Partial, ...]


class Split(NamedTuple):
    """An operator for each factor of a product, with `weight` times the coefficient of `term`."""

    left: Operator
    right: Operator
    term: Partial = Partial(())
    weight: float = 1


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


def product_splits(operator: Operator) -> Iterator[Split]:
    """List the terms of `operator(f * g)` that differentiate both `f`, the left, and `g`."""
    for term in operator:
        for weight, left, right in _separate_terms(term):
            yield Split(single(left), single(right), term, weight)
    for first, rest, order in _sums_below(operator):
        yield Split(first, rest, weight=order)
        yield Split(rest, first, weight=order)


def chain_splits(operator: Operator) -> Iterator[Split]:
    """List the terms of `operator(f(x))` that differentiate both `f'(x)`, the left, and `x`.

    They come from Leibniz's rule on the first derivative, `f'(x) * x'`, along any one of a term's
    directions. The mean over all of them gives the terms that `_sums_below` can join.
    """
    for term in operator:
        if term.collapses_below:
            for weight, left, right in _separate_terms(term):
                share = len(right) / len(term.directions)
                yield Split(single(left), single(right), term, weight * share)
        else:
            # Taking the rarest direction out leaves the fewest terms.
            rarest, *others = sorted(term.directions, key=term.directions.count)
            for weight, left, right in reversed(leibniz_terms(tuple(others))[1:]):
                yield Split(single(left), single((rarest, *right)), term, weight)
    for first, rest, order in _sums_below(operator):
        yield Split(rest, first)
        yield Split(first, rest, weight=order - 1)


def with_lower_orders(operators: Iterable[Operator]) -> list[Operator]:
    """List the streams that carry these operators through a nonlinear op, lowest orders first."""
    operators = list(operators)
    lower: dict[Operator, None] = {}
    unsplit = list(operators)
    while unsplit:
        for split in product_splits(unsplit.pop()):
            if split.left not in lower:
                lower[split.left] = None
                unsplit.append(split.left)
    ordered = sorted(lower, key=lambda x: (len(x[0].directions), x[0].directions))
    return list(dict.fromkeys([*ordered, *operators]))


def _separate_terms(term: Partial) -> list[tuple[int, MultiIndex, MultiIndex]]:
    """List the Leibniz terms that differentiate both factors, and that are not joined in sums."""
    fewest = 2 if term.collapses_below else 1
    return [x for x in leibniz_terms(term.directions) if min(map(len, x[1:])) >= fewest]


def _sums_below(operator: Operator) -> list[tuple[Operator, Operator, int]]:
    """Write the terms that collapse below as a sum of `first(rest(f))`, with one direction first.

    Each pair comes with its order. So the biharmonic is `d/dx (xxx + xyy) + d/dy (xxy + yyy)`.
    """
    sums: dict[tuple[Direction, int], list[Partial]] = defaultdict(list)
    for term in operator:
        order = len(term.directions)
        for count, left, right in leibniz_terms(term.directions) if term.collapses_below else ():
            if len(left) == 1:
                sums[left[0], order].append(
                    Partial(right, term.weight * count / order, term.factors)
                )
    return [(single([first]), tuple(rest), order) for (first, order), rest in sums.items()]
