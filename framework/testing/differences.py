"""Central differences of each order of a derivative chain, as estimates of the order above."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from framework.testing.reference import Float64Reference

# A variable with more elements than this is probed along random directions, not element by element.
FULL_JACOBIAN_UP_TO = 64
_DIRECTIONS = 6


class Estimates(NamedTuple):
    """Estimates for orders 1 and up, along the first axis, and how far other formulas stray."""

    value: np.ndarray
    doubt: np.ndarray


class Differences:
    """Differences of the cotangent-weighted sum of each order."""

    def __init__(
        self,
        reference: Float64Reference,
        cotangents: Mapping[tuple[int, int], np.ndarray],
        step: float,
    ) -> None:
        self._reference = reference
        self._cotangents = cotangents
        self.step = step

    def along(self, variable: int, direction: np.ndarray, stretch: float = 1.0) -> Estimates:
        """Estimate the derivatives along a direction from four points.

        At a kink, or where the step is too long, simpler formulas part from that, and `doubt`
        grows.
        """
        step = self.step * stretch
        far_left, left, right, far_right = (
            self._rise(variable, k * step * direction) for k in (-2, -1, 1, 2)
        )
        value = (8 * (right - left) - (far_right - far_left)) / (12 * step)
        two_point = (right - left) / (2 * step)
        right_minus_left = (4 * (right + left) - (far_right + far_left)) / (2 * step)
        return Estimates(value, np.maximum(abs(value - two_point), abs(right_minus_left)))

    def culprit(
        self, variable: int, order: int, gradient: np.ndarray, direction: np.ndarray
    ) -> int:
        """Find by bisection the element most to blame when `gradient` is off along `direction`."""

        def part(elements: np.ndarray) -> np.ndarray:
            chosen = np.zeros(direction.shape)
            chosen.flat[elements] = direction.flat[elements]
            return chosen / np.linalg.norm(chosen)

        def error(elements: np.ndarray) -> float:
            probe = part(elements)
            off = abs(self.along(variable, probe).value[order - 1] - np.vdot(gradient, probe))
            return float(np.nan_to_num(off, nan=np.inf))

        suspects = np.flatnonzero(direction)
        while len(suspects) > 1:
            suspects = max(np.array_split(suspects, 2), key=error)
        return int(suspects[0])

    def _rise(self, variable: int, offset: np.ndarray) -> np.ndarray:
        moved = self._reference.moved(variable, offset)
        rises = np.zeros(len(moved))
        for (order, entry), cotangent in self._cotangents.items():
            new = moved[order - 1][entry]
            old = self._reference.values[order - 1][entry]
            # Subtracting first keeps what did not move out of the sum: its rounding, and a mask's
            # -inf.
            rises[order - 1] += np.vdot(cotangent, np.where(new == old, 0, new - old))
        return rises


def directions(shape: tuple[int, ...]) -> np.ndarray:
    """Stack unit vectors to probe a variable along: one for each element, or a few at random."""
    size = int(np.prod(shape))
    if size <= FULL_JACOBIAN_UP_TO:
        return np.eye(size).reshape(size, *shape)
    return np.random.default_rng(2).choice([-1, 1], (_DIRECTIONS, *shape)) / np.sqrt(size)
