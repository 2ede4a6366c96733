"""A line search for the strong Wolfe conditions (Nocedal and Wright, section 3.5)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

TRIES = 25
# The constants c1 and c2 of the two conditions.
_SUFFICIENT_DECREASE = 1e-4
_CURVATURE = 0.9
# A parabola stands in for the loss if it has the fall right to this share, and so many steps far.
_PARABOLA_MISFIT = 0.1
_PARABOLA_REACH = 2.0


class Trial(NamedTuple):
    """The loss at distance `step` along the line, its derivative along it, and its gradient."""

    step: float
    loss: float
    derivative: float
    gradient: np.ndarray

    def repeats(self, other: "Trial") -> bool:
        """Tell whether the distance between two trials was lost to rounding."""
        return self.loss == other.loss and self.derivative == other.derivative


def strong_wolfe(
    try_step: Callable[[float], Trial],
    start: Trial,
    step: float,
    resolution: float,
    tries: int = TRIES,
) -> Trial:
    """Search for a trial that meets both conditions, starting with `step`.

    The search gives up after `tries` evaluations, or when the candidates are within `resolution` or
    rounding of each other. It then returns the lowest trial that decreased enough, or else `start`.
    """
    # `low` is the best point so far. Once there is a `high`, an acceptable step lies between them.
    low = start
    high = None
    for _ in range(tries):
        previous = low
        trial = try_step(step)
        if trial.repeats(low):
            if high is not None:
                break
            step *= 10
            continue
        armijo_bound = start.loss + _SUFFICIENT_DECREASE * trial.step * start.derivative
        decreased = trial.loss <= armijo_bound and trial.loss <= low.loss
        if not (decreased and math.isfinite(trial.loss + trial.derivative)):
            high = trial
        elif abs(trial.derivative) <= -_CURVATURE * start.derivative:
            return trial
        else:
            low = trial
            if trial.derivative * (trial.step - previous.step) >= 0:
                high = previous
        if high is None:
            farthest = 10 * low.step
            step = _cubic_minimum(previous, low, 1.1 * low.step, farthest, fallback=farthest)
        else:
            left, right = sorted((low.step, high.step))
            if right - left <= resolution:
                break
            # Staying off the ends makes the bracket shrink by a tenth at least.
            margin = (right - left) / 10
            middle = (left + right) / 2
            step = _cubic_minimum(low, high, left + margin, right - margin, fallback=middle)
    # The bound of a short step rounds to the starting loss, which a tie then meets.
    return low if low.loss < start.loss else start


def estimate_minimum(start: Trial, trial: Trial) -> Trial:
    """Estimate what an exact search would find, with no further evaluation.

    Along a parabola the whole gradient changes linearly. On any other line, return `trial`.
    """
    fall = -trial.step * (start.derivative + trial.derivative) / 2
    rise = trial.derivative - start.derivative
    if not (rise > 0 and abs(start.loss - trial.loss - fall) < _PARABOLA_MISFIT * fall):
        return trial
    share = min(-start.derivative / rise, _PARABOLA_REACH)
    derivative = start.derivative + share * rise
    loss = trial.loss + (share - 1) * trial.step * (trial.derivative + derivative) / 2
    gradient = start.gradient + share * (trial.gradient - start.gradient)
    return Trial(share * trial.step, loss, derivative, gradient)


def _cubic_minimum(a: Trial, b: Trial, lower: float, upper: float, fallback: float) -> float:
    """Find the minimum of the cubic through two trials, clipped to [lower, upper].

    Return `fallback` if the cubic has no minimum.
    """
    width = b.step - a.step
    if not width:
        return fallback
    d1 = a.derivative + b.derivative - 3 * (b.loss - a.loss) / width
    discriminant = d1 * d1 - a.derivative * b.derivative
    if not 0 <= discriminant < math.inf:
        return fallback
    d2 = math.copysign(math.sqrt(discriminant), width)
    denominator = b.derivative - a.derivative + 2 * d2
    if not denominator:
        return fallback
    step = b.step - width * (b.derivative + d2 - d1) / denominator
    return min(max(step, lower), upper)
