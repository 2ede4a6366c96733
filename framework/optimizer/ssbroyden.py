"""The self-scaled Broyden method: quasi-Newton steps with a dense inverse Hessian."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from framework.compiler.backend import host_backend
from framework.core.tensor import Tensor, wrap
from framework.optimizer.base import Group, Parameters
from framework.optimizer.checks import non_negative
from framework.optimizer.full_batch import CLOSURE, Callback, FullBatchOptimizer, read_active
from framework.optimizer.inverse_hessian import VARIANTS, InverseHessian
from framework.optimizer.line_search import TRIES, Trial, estimate_minimum, strong_wolfe
from framework.optimizer.objective import Objective
from framework.optimizer.snapshots import read_array
from framework.optimizer.two_loop import dot
from prim.dtypes import float64

# The first estimate is the identity, as long as that gives a move whose length is in this range.
_FIRST_MOVE = (1e-3, 1e3)
# A search from a point that was only estimated is not worth more evaluations than this.
_TRIES_FROM_SHIFT = 2


class _Point(NamedTuple):
    """Parameters with their loss and its gradient, or the difference of two such points."""

    parameters: np.ndarray
    loss: float
    gradient: np.ndarray

    def shifted(self, by: "_Point | None") -> "_Point":
        return self if by is None else _Point(*map(operator.add, self, by))


class _Search(NamedTuple):
    """A line search that lowered the loss.

    Attributes:
        estimate: The inverse Hessian that gave the direction.
        trial: The last evaluation, which is accepted.
        minimum: The estimate of the lowest point on the line.
    """

    origin: _Point
    estimate: InverseHessian
    direction: np.ndarray
    trial: Trial
    minimum: Trial


@dataclass
class _Memory:
    """What is known of the parameters at the `active` positions."""

    active: list[int] = field(default_factory=list)
    estimate: InverseHessian | None = None
    # How far the last iteration lowered the loss.
    gain: float = 0.0
    # From the accepted point to the minimum of its line, where the next search starts.
    shift: _Point | None = None


class SSBroyden(FullBatchOptimizer):
    """Self-scaled Broyden: a quasi-Newton method that takes small networks to very small losses.

    It keeps a float64 matrix with a row and a column for each element of the parameters. The loss
    must be smooth, and the same function throughout a step. No tolerance ends a step early.

    Args:
        parameters: The tensors to train. Frozen ones are left alone.
        variant: "broyden", "ssbfgs" for self-scaled BFGS, or "bfgs" for plain BFGS.
        max_iter: The most iterations in one `step`.
        callback: Called as `callback(n_iter, loss)` after each iteration. True ends the step.

    Attributes:
        stop_reason: "max_iter", "callback", "zero_gradient", "no_progress" or "non_finite".

    Example:
        >>> w = fw.to_tensor([-1.2, 1.0], "float64", stop_gradient=False)
        >>> ssbroyden = fw.optimizer.SSBroyden(parameters=[w], max_iter=100)
        >>> def rosenbrock():
        ...     ssbroyden.clear_grad()
        ...     loss = (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2
        ...     loss.backward()
        ...     return loss
        >>> first_loss = ssbroyden.step(rosenbrock)
        >>> w.numpy().round(3)
        array([1., 1.])
    """

    def __init__(
        self,
        parameters: Parameters = None,
        variant: str = "broyden",
        max_iter: int = 50,
        callback: Callback = None,
    ) -> None:
        self._memory = _Memory()
        super().__init__(parameters, {"variant": variant, "max_iter": max_iter}, callback)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor:
        """Minimise a loss, and return the value that it started from.

        `closure` computes the loss, calls `backward()` on it and returns it.
        """
        group, active = self._begin_step(closure, CLOSURE)
        assert closure is not None
        params = [group["params"][k] for k in active]
        size = sum(param.size for param in params)
        self._require_room(size, f"{size} parameters")
        if active != self._memory.active:
            self._memory = _Memory(active)
        objective = Objective(self, closure, params)
        with self._searching(objective):
            self.stop_reason = self._iterate(objective, group)
        return objective.first_loss

    def _iterate(self, objective: Objective, group: Group) -> str:
        """Iterate until a stopping rule holds, and return its name."""
        point = _Point(objective.accepted, *objective(objective.accepted))
        if not math.isfinite(point.loss) or not np.isfinite(point.gradient).all():
            return "non_finite"
        for _ in range(int(group["max_iter"])):
            if not point.gradient.any():
                return "zero_gradient"
            found = self._descend(objective, point)
            if found is None:
                return self._no_progress(objective, point.loss)
            point = self._accept(objective, found, group["variant"])
            self._n_iter += 1
            if self._callback_stops(objective, point.loss):
                return "callback"
        return "max_iter"

    def _descend(self, objective: Objective, point: _Point) -> _Search | None:
        """Find a lower point, by the boldest way that works."""
        memory = self._memory
        if memory.estimate is not None:
            search = partial(_search, objective, memory.estimate, memory.gain)
            found = memory.shift and search(point.shifted(memory.shift), _TRIES_FROM_SHIFT)
            if found := found or search(point):
                return found
        # The curvature may be stale, but it is kept unless steepest descent does better.
        norm = math.hypot(*point.gradient)
        identity = InverseHessian(point.gradient.size, float(np.clip(norm, *_FIRST_MOVE)) / norm)
        return _search(objective, identity, norm / 2, point)

    def _accept(self, objective: Objective, found: _Search, variant: str) -> _Point:
        """Move to the point that a search evaluated, and learn from its line. Return that point."""
        origin, estimate, direction, trial, minimum = found
        point = _Point(origin.parameters + trial.step * direction, trial.loss, trial.gradient)
        objective.accepted = point.parameters
        shift = None
        with _algebra(direction):
            if minimum is not trial:
                rest = (minimum.step - trial.step) * direction
                shift = _Point(rest, minimum.loss - trial.loss, minimum.gradient - trial.gradient)
            move = minimum.step * direction
            # This is to the bit what the next search multiplies, so one product serves both.
            gradient = point.shifted(shift).gradient
            estimate.update(move, minimum.step, origin.gradient, gradient, variant)
        self._memory = _Memory(self._memory.active, estimate, origin.loss - minimum.loss, shift)
        return point

    def _store_memory(self) -> dict[str, Any]:
        memory = self._memory
        return {
            "active": list(memory.active),
            "inverse_hessian": memory.estimate and memory.estimate.store(),
            "gain": memory.gain,
            "shift": memory.shift and [wrap(np.array(part)) for part in memory.shift],
        }

    def _read_memory(self, state: Mapping[str, Any], params: Sequence[Tensor]) -> _Memory:
        active, size = read_active(state, params)
        memory = _Memory(active, gain=non_negative("gain", state["gain"]))
        if (saved := state["inverse_hessian"]) is not None:
            memory.estimate = InverseHessian.read(saved, size)
        if saved := state.get("shift"):
            parts = zip(saved, [(size,), (), (size,)], strict=True)
            move, loss, gradient = (read_array("state['shift']", *part, float64) for part in parts)
            memory.shift = _Point(move, float(loss), gradient)
        return memory

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["variant"] not in VARIANTS:
            raise ValueError(f"variant must be one of {VARIANTS}, not {group['variant']!r}.")


def _search(
    objective: Objective, estimate: InverseHessian, gain: float, origin: _Point, tries: int = TRIES
) -> _Search | None:
    """Search along a line, expecting to `gain` about so much. Return None if it leads nowhere."""
    with _algebra(origin.gradient):
        direction = -estimate.times(origin.gradient)
        start = Trial(0.0, origin.loss, dot(origin.gradient, direction), origin.gradient)
    if not -math.inf < start.derivative < 0:
        return None
    # The minimum of a parabola with that gain is nearly always accepted, and a step of 1 often not.
    step = min(1.0, 2.02 * gain / -start.derivative) or 1.0
    try_step = partial(objective.try_step, origin.parameters, direction)
    trial = strong_wolfe(try_step, start, step, resolution=0.0, tries=tries)
    is_idle = trial.loss >= start.loss and objective.is_negligible(trial.step * direction)
    if trial is start or is_idle:
        return None
    return _Search(origin, estimate, direction, trial, estimate_minimum(start, trial))


@contextmanager
def _algebra(vector: np.ndarray) -> Iterator[None]:
    """Work on vectors of this size, whose results are checked for overflow afterwards."""
    # Each product is too short to repay the threads of BLAS.
    with host_backend().blas_threads(vector.size**2), np.errstate(all="ignore"):
        yield
