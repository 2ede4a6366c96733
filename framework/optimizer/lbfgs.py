"""Limited-memory BFGS. It branches on the loss, so it runs in Python. Compile the closure."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from framework.core.tensor import Tensor, wrap
from framework.optimizer import snapshots
from framework.optimizer.base import (
    Group,
    LearningRate,
    Parameters,
    WeightDecay,
    learning_rate_of,
)
from framework.optimizer.checks import count, non_negative
from framework.optimizer.decay import L1Decay, as_decay
from framework.optimizer.full_batch import CLOSURE, Callback, FullBatchOptimizer, read_active
from framework.optimizer.line_search import Trial, strong_wolfe
from framework.optimizer.objective import Objective
from framework.optimizer.two_loop import Pair, descent_direction, dot, leads_downhill, make_pair
from prim.dtypes import DType, float32, float64


class LBFGS(FullBatchOptimizer):
    """L-BFGS: a quasi-Newton method for smooth losses, which needs a closure.

    Args:
        learning_rate: The length of a step, or of a line search's first trial.
        max_iter: The most iterations in one `step`. One that can make no progress counts as one.
        max_eval: No iteration begins after this many evaluations. By default, 1.25 * `max_iter`.
        tolerance_grad: A step ends once no element of the gradient is larger.
        tolerance_change: A step ends once the move, or the change in the loss, is smaller.
        history_size: How many past moves estimate the curvature.
        line_search_fn: None for steps of a fixed length, or "strong_wolfe".
        parameters: The tensors to train, in one group. Frozen ones are left alone.
        weight_decay: The coefficient of an L2 penalty.
        grad_clip: Must be None.
        name: Accepted for Paddle's sake, and unused.
        callback: Called as `callback(n_iter, loss)` after each iteration. True ends the step.

    Attributes:
        stop_reason: Why the last step ended: "max_iter", "max_eval", "tolerance_grad",
            "tolerance_change", "line_search", "non_finite" or "callback".

    Example:
        >>> w = fw.to_tensor([-1.2, 1.0], "float64", stop_gradient=False)
        >>> lbfgs = fw.optimizer.LBFGS(max_iter=100, line_search_fn="strong_wolfe", parameters=[w])
        >>> def rosenbrock():
        ...     lbfgs.clear_grad()
        ...     loss = (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2
        ...     loss.backward()
        ...     return loss
        >>> first_loss = lbfgs.step(rosenbrock)
        >>> w.numpy().round(3)
        array([1., 1.])
    """

    def __init__(
        self,
        learning_rate: LearningRate = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: None = None,
        name: str | None = None,
        *,
        callback: Callback = None,
    ) -> None:
        self._memory = _Memory()
        defaults = {
            "learning_rate": learning_rate,
            "max_iter": max_iter,
            "max_eval": max_eval,
            "history_size": history_size,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "line_search_fn": line_search_fn,
            "weight_decay": weight_decay,
            "grad_clip": grad_clip,
        }
        super().__init__(parameters, defaults, callback)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor:
        """Minimise a loss, and return the value that it started from.

        `closure` computes the loss, calls `backward()` on it and returns it.
        """
        group, active = self._begin_step(closure, CLOSURE)
        assert closure is not None
        if active != self._memory.active:
            self._memory = _Memory(active)
        params = [group["params"][k] for k in active]
        objective = Objective(self, closure, params, as_decay(group["weight_decay"]).coeff)
        with self._searching(objective):
            self.stop_reason = self._iterate(objective, group)
        return objective.first_loss

    def _store_memory(self) -> dict[str, Any]:
        memory = self._memory
        return {
            "active": list(memory.active),
            "history": [
                [wrap(x.astype(float64, copy=False)) for x in pair[:2]] for pair in memory.history
            ],
            "last": [wrap(vector) for vector in memory.last or ()],
        }

    def _read_memory(self, state: Mapping[str, Any], params: Sequence[Tensor]) -> "_Memory":
        active, size = read_active(state, params)
        memory = _Memory(active)
        shape = (size,)
        dtype = _history_dtype([params[k] for k in active])

        def read_pair(name: str, saved: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
            what = f"state[{name!r}]"
            first, second = (snapshots.read_array(what, vector, shape, float64) for vector in saved)
            return first, second

        for saved in state["history"]:
            s, y = read_pair("history", saved)
            pair = make_pair(s, y, dtype)
            is_exact = np.array_equal(pair[0], s) and np.array_equal(pair[1], y)
            memory.history.append(pair if is_exact else make_pair(s, y, float64))
        memory.last = read_pair("last", state["last"]) if state["last"] else None
        return memory

    def _iterate(self, objective: Objective, group: Group) -> str:
        """Iterate until a stopping rule holds, and return its name."""
        memory = self._memory
        tolerance = group["tolerance_change"]
        max_eval = group["max_eval"] or max(group["max_iter"] * 5 // 4, group["max_iter"] + 1)
        loss, gradient = objective(objective.accepted)
        # An iteration counts even if it finds nothing to do, so a loop over `n_iter` always ends.
        self._n_iter += 1
        if not math.isfinite(loss) or not np.isfinite(gradient).all():
            return "non_finite"
        if _max_abs(gradient) <= group["tolerance_grad"]:
            return "tolerance_grad"
        last_iteration = self._n_iter + int(group["max_iter"]) - 1
        capacity = int(group["history_size"])
        dtype = _history_dtype(objective.params)
        memory.update(gradient, capacity, dtype)
        while True:
            found = self._take_step(objective, group, loss, gradient)
            if found == "line_search" and memory.history:
                # The curvature may be stale, so steepest descent gets one try.
                memory.history.clear()
                found = self._take_step(objective, group, loss, gradient)
            if isinstance(found, str):
                return found
            move, trial = found
            if trial.loss >= loss and objective.is_negligible(move):
                return "tolerance_change"
            objective.accepted = objective.accepted + move
            # The pair is completed now, since the next step may have another closure.
            memory.last = (move, gradient)
            memory.update(trial.gradient, capacity, dtype)
            loss_change = abs(loss - trial.loss)
            loss = trial.loss
            gradient = trial.gradient
            if self._callback_stops(objective, loss):
                return "callback"
            if _max_abs(gradient) <= group["tolerance_grad"]:
                return "tolerance_grad"
            if _max_abs(move) <= tolerance or loss_change < tolerance:
                return "tolerance_change"
            if self._n_iter >= last_iteration:
                return "max_iter"
            if objective.evaluations >= max_eval:
                return "max_eval"
            self._n_iter += 1

    def _take_step(
        self, objective: Objective, group: Group, loss: float, gradient: np.ndarray
    ) -> tuple[np.ndarray, Trial] | str:
        """Return the next move and the trial at its end, or the reason for making none."""
        with np.errstate(all="ignore"):
            direction = descent_direction(gradient, self._memory.history)
            start = Trial(0.0, loss, dot(gradient, direction), gradient)
        if start.derivative >= -group["tolerance_change"]:
            return "tolerance_change"
        try_step = partial(objective.try_step, objective.accepted, direction)
        step = learning_rate_of(group)
        if not self._memory.history:
            # With no curvature yet, nothing says how far a gradient should carry.
            step *= min(1.0, 1 / float(np.abs(gradient).sum()))
        if group["line_search_fn"] is None:
            trial = try_step(step)
            if not math.isfinite(trial.loss + trial.derivative):
                return "non_finite"
            return "tolerance_change" if trial.repeats(start) else (step * direction, trial)
        resolution = group["tolerance_change"] / _max_abs(direction)
        trial = strong_wolfe(try_step, start, step, resolution)
        return "line_search" if trial is start else (trial.step * direction, trial)

    def _check(self, group: Group) -> None:
        super()._check(group)
        count("history_size", group["history_size"])
        if group["max_eval"] is not None:
            count("max_eval", group["max_eval"])
        for name in ("tolerance_grad", "tolerance_change"):
            non_negative(name, group[name])
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise ValueError(
                f"line_search_fn must be None or 'strong_wolfe', not {group['line_search_fn']!r}."
            )
        if isinstance(as_decay(group["weight_decay"]), L1Decay):
            raise ValueError("LBFGS needs a smooth loss, so its weight_decay cannot be an L1Decay.")


@dataclass
class _Memory:
    """The curvature pairs of the parameters at the `active` positions.

    No vector is ever written to, so snapshots can share them.
    """

    active: list[int] = field(default_factory=list)
    history: list[Pair] = field(default_factory=list)
    # The latest move and the gradient before it, which await the gradient after it. Stored states
    # may end with one.
    last: tuple[np.ndarray, np.ndarray] | None = None

    def update(self, gradient: np.ndarray, capacity: int, dtype: DType) -> None:
        """Add the latest move's pair, unless its curvature would turn directions uphill."""
        if self.last is not None:
            s, previous_gradient = self.last
            pair = make_pair(s, gradient - previous_gradient, dtype)
            if leads_downhill(pair):
                self.history.append(pair)
        self.last = None
        del self.history[:-capacity]


def _history_dtype(params: Sequence[Tensor]) -> DType:
    return np.result_type(float32, *{param.dtype for param in params})


def _max_abs(vector: np.ndarray) -> float:
    return float(np.abs(vector).max(initial=0.0))
