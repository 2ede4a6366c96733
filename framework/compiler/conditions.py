"""Conditions under which a pass's arithmetic stays in range wherever eager mode's does.

A pass that regroups products adds a boolean result that says whether its condition held. If one did
not, the call is repeated with code that takes a precaution.
"""

from collections.abc import Sequence
from enum import Enum
from functools import reduce
from operator import and_
from typing import NamedTuple, TypeAlias

import numpy as np

import prim
from framework.calculus.operators import Direction
from framework.compiler.decisions import Decision
from framework.compiler.resizing import as_count
from framework.core.graph import Graph
from framework.core.replay import Replay, Visitor
from framework.core.rewriting import rebuild
from prim.dtypes import DType
from prim.layout import widened
from prim.primitives.complex_numbers import modulus
from prim.shapes import element_count, type_of
from prim.value import Value

# Three moderate numbers can be multiplied without leaving the range.
_MODERATE_POWER = 0.3


class Risk(Enum):
    """What a condition guards against. The value names the pass that takes the risk."""

    COEFFICIENT = "collapse"
    STREAM = "taylor"
    LATE_FACTOR = "hoist"
    ORDER = "reorder"
    KERNEL = "native"


# For each direction that does not move in steps of 1, the binary exponent of its step.
Units: TypeAlias = tuple[tuple[Direction, int], ...]


class Precautions(NamedTuple):
    """How derivatives are expanded for inputs that the usual way does not suit.

    Attributes:
        coefficients_stay: Whether a coefficient that is not a constant stays where it was written.
            Its condition is still computed, to tell when that is no longer needed.
        avoided: The risks whose passes do not run.
    """

    units: Units = ()
    coefficients_stay: bool = False
    avoided: frozenset[Risk] = frozenset()

    def avoiding(self, risk: Risk) -> "Precautions":
        return self._replace(avoided=self.avoided | {risk})


NO_PRECAUTIONS = Precautions()
ALL_PRECAUTIONS = Precautions(avoided=frozenset(Risk))


class Rewritten(NamedTuple):
    """A graph after some passes. Its last results are the conditions for the `risks`."""

    graph: Graph
    decisions: Sequence[Decision] = ()
    risks: Sequence[Risk] = ()


def regroup(
    graph: Graph,
    visit: Visitor,
    conditions: Sequence[Value],
    into: Graph,
    decisions: Sequence[Decision],
) -> Rewritten:
    """Copy `graph` through a visitor that regroups products, and that adds to `conditions`."""

    def body(*inputs: Value) -> list[Value]:
        results = Replay(graph, inputs).run(visit)
        return [*results, all_hold(conditions)] if conditions else results

    regrouped = rebuild(body, map(type_of, graph.inputs), into)
    return Rewritten(regrouped, decisions, [Risk.ORDER] if conditions else [])


def moderate_limit(dtype: DType) -> float:
    """Return the size beyond which, or below whose inverse, a factor is extreme."""
    return float(np.finfo(dtype).max) ** _MODERATE_POWER


def magnitude(x: Value) -> Value:
    """Compute the mean of the absolute values, which row tiles can add up as they go."""
    # Divided first, so that the sum does not overflow.
    shares = modulus(widened(x)) * (1 / max(as_count(element_count(x.shape)), 1))
    return prim.reduce_sum(shares, range(x.ndim))


def is_within(size: Value, limit: float) -> Value:
    """Tell whether `size` lies between the inverse of `limit` and `limit`. NaN does not."""
    return (size < limit) & (size > 1 / limit)


def is_moderate(x: Value, factors: int = 1) -> Value:
    """Tell whether a product of so many factors of the size of `x` is zero or moderate."""
    wide = widened(x)
    # A mean of subnormal numbers could round to zero.
    floor = float(np.finfo(wide.dtype).tiny) ** 0.5
    size = magnitude(prim.select(prim.equal(wide, 0), wide, abs(wide) + floor))
    return is_within(size, moderate_limit(x.dtype) ** (1 / factors)) | (size <= 0)


def all_hold(conditions: Sequence[Value]) -> Value:
    return reduce(and_, conditions)
