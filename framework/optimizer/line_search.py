"""A search along a line for a point that meets the strong Wolfe conditions (Nocedal and Wright, section 3.5)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_DECREASE, _CURVATURE = 1e-4, 0.9


class Trial(NamedTuple):
    """The loss at distance `step` along the line, with its gradient and its slope along the line."""

    step: float
    loss: float
    slope: float
    gradient: np.ndarray


def strong_wolfe(
    try_step: Callable[[float], Trial], start: Trial, step: float, resolution: float, tries: int
) -> Trial:
    """The first acceptable trial, or else the lowest one that decreased enough, which may be `start` itself.

    The search gives up after `tries` evaluations, or when the candidates are within `resolution` of each other.
    """
    # `low` is the best point so far. Once there is a `high`, an acceptable step lies between the two.
    low, high = start, None
    for _ in range(tries):
        trial, previous = try_step(step), low
        decreased = (
            trial.loss <= start.loss + _DECREASE * trial.step * start.slope
            and trial.loss <= low.loss
        )
        if not (decreased and math.isfinite(trial.loss + trial.slope)):
            high = trial
        elif abs(trial.slope) <= -_CURVATURE * start.slope:
            return trial
        else:
            low = trial
            if trial.slope * (trial.step - previous.step) >= 0:
                high = previous
        if high is None:
            step = _cubic_minimum(
                previous, low, 1.1 * low.step, 10 * low.step, otherwise=10 * low.step
            )
        else:
            left, right = sorted((low.step, high.step))
            if right - left <= resolution:
                break
            # Staying off the ends makes the bracket shrink by a tenth at least.
            margin = (right - left) / 10
            step = _cubic_minimum(
                low, high, left + margin, right - margin, otherwise=(left + right) / 2
            )
    return low


def _cubic_minimum(a: Trial, b: Trial, least: float, most: float, otherwise: float) -> float:
    """Where, within bounds, the cubic that matches two trials has its minimum."""
    width = b.step - a.step
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width if width else math.nan
    discriminant = bend * bend - a.slope * b.slope
    if not 0 <= discriminant < math.inf:
        return otherwise
    root = math.copysign(math.sqrt(discriminant), width)
    denominator = b.slope - a.slope + 2 * root
    return (
        min(max(b.step - width * (b.slope + root - bend) / denominator, least), most)
        if denominator
        else otherwise
    )
