"""Bends a Gauss-Newton step along the curved valley of the loss.

A correction costs one evaluation and two triangular solves, far less than a new Gram matrix. The
corrections are a fixed-point iteration, which Anderson's method accelerates.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from framework.compiler.backend import host_backend
from framework.optimizer.least_squares.normal_equations import NormalEquations
from framework.optimizer.least_squares.residuals import Residuals
from framework.optimizer.two_loop import dot

_MOST_EVALUATIONS = 30
_HISTORY = 10
# The loss need not fall at every correction, but it may fail to only so often in a row.
_PATIENCE = 3
# A correction that adds less than this share to the step's gain is the last.
_SMALL_SHARE = 0.01


class Point(NamedTuple):
    """Parameters, their residuals, and the sum of the squares of those."""

    parameters: np.ndarray
    residuals: np.ndarray
    loss: float


def evaluate_at(function: Residuals, parameters: np.ndarray) -> Point:
    """Compute the residuals and the loss."""
    residuals = function(parameters)
    return Point(parameters, residuals, dot(residuals, residuals))


def bent_step(
    function: Residuals, system: NormalEquations, start: Point, unknowns: np.ndarray
) -> Point | None:
    """Correct the linear solution `unknowns`. Return the best point, if it is below `start`."""
    corrections: deque[np.ndarray] = deque(maxlen=_HISTORY + 1)
    corrected: deque[np.ndarray] = deque(maxlen=_HISTORY + 1)
    best = start._replace(loss=math.inf)
    setbacks = 0
    for _ in range(_MOST_EVALUATIONS):
        trial = evaluate_at(function, start.parameters + system.move(unknowns))
        if not math.isfinite(trial.loss):
            break
        gain = best.loss - trial.loss
        best = trial if gain > 0 else best
        setbacks = 0 if gain > 0 else setbacks + 1
        if setbacks > _PATIENCE or abs(gain) <= _SMALL_SHARE * (start.loss - best.loss):
            break
        corrections.append(system.correction(unknowns, trial.residuals))
        corrected.append(unknowns + corrections[-1])
        if not np.isfinite(corrected[-1]).all():
            break
        unknowns = _extrapolate(np.array(corrected), np.array(corrections))
    return best if best.loss < start.loss else None


def _extrapolate(iterates: np.ndarray, corrections: np.ndarray) -> np.ndarray:
    """Combine the iterates in the way that makes the shortest combination of their corrections."""
    with host_backend().blas_threads(0):
        weights, *_ = np.linalg.lstsq(np.diff(corrections, axis=0).T, corrections[-1], rcond=1e-10)
        return iterates[-1] - weights @ np.diff(iterates, axis=0)
