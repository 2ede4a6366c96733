"""The self-scaled Broyden method: quasi-Newton steps with a dense inverse Hessian."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from framework.compiler.backend import host_backend
from framework.core.tensor import Tensor
from framework.optimizer.base import Group, Parameters
from framework.optimizer.checks import non_negative
from framework.optimizer.full_batch import CLOSURE, Callback, FullBatchOptimizer, read_active
from framework.optimizer.inverse_hessian import VARIANTS, InverseHessian
from framework.optimizer.line_search import Trial, strong_wolfe
from framework.optimizer.objective import Objective
from framework.optimizer.two_loop import dot

# The first estimate is the identity, as long as that gives a move whose length is in this range.
_FIRST_MOVE = (1e-3, 1e3)


@dataclass
class _Memory:
    """What is known of the parameters at the `active` positions."""

    active: list[int] = field(default_factory=list)
    estimate: InverseHessian | None = None
    # How far the last iteration lowered the loss.
    gain: float = 0.0


class SSBroyden(FullBatchOptimizer):
    """Self-scaled Broyden: a quasi-Newton method that takes small networks to very small losses.

    It keeps a float64 matrix with a row and a column for each element of the parameters. The loss
    must be smooth, and the same function throughout a step. No tolerance ends a step early.

    Args:
        parameters: the tensors to train. Frozen ones are left alone.
        variant: "broyden", "ssbfgs" for self-scaled BFGS, or "bfgs" for plain BFGS.
        max_iter: the most iterations in one `step`.
        callback: called as `callback(n_iter, loss)` after each iteration. True ends the step.

    Attributes:
        stop_reason: "max_iter", "callback", "zero_gradient", "no_progress" or "non_finite".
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
        memory = self._memory
        loss, gradient = objective(objective.accepted)
        if not math.isfinite(loss) or not np.isfinite(gradient).all():
            return "non_finite"
        # Each product is too short to repay the threads of BLAS.
        alone = partial(host_backend().blas_threads, gradient.size**2)
        product = None
        for _ in range(int(group["max_iter"])):
            if not gradient.any():
                return "zero_gradient"
            estimate = memory.estimate
            trial = None
            if estimate is not None:
                with alone(), np.errstate(all="ignore"):
                    product = product or estimate.prepare(gradient)
                    direction = -estimate.times(product)
                trial = _search(objective, loss, gradient, direction, memory.gain)
            if trial is None:
                # The curvature may be stale, but it is kept unless steepest descent does better.
                norm = math.hypot(*gradient)
                scale = float(np.clip(norm, *_FIRST_MOVE)) / norm
                direction = -scale * gradient
                trial = _search(objective, loss, gradient, direction, norm / 2)
                if trial is None:
                    return self._no_progress(objective, loss)
                estimate = InverseHessian(gradient.size, scale)
                product = None
            assert estimate is not None
            move = trial.step * direction
            objective.accepted = objective.accepted + move
            with alone(), np.errstate(all="ignore"):
                old = product or estimate.prepare(gradient)
                new = estimate.prepare(trial.gradient)
                product = estimate.update(move, trial.step, old, new, group["variant"])
            memory.estimate = estimate
            memory.gain = loss - trial.loss
            loss = trial.loss
            gradient = trial.gradient
            self._n_iter += 1
            if self._callback_stops(objective, loss):
                return "callback"
        return "max_iter"

    def _store_memory(self) -> dict[str, Any]:
        memory = self._memory
        estimate = None if memory.estimate is None else memory.estimate.store()
        return {"active": list(memory.active), "inverse_hessian": estimate, "gain": memory.gain}

    def _read_memory(self, state: Mapping[str, Any], params: Sequence[Tensor]) -> _Memory:
        active, size = read_active(state, params)
        saved = state["inverse_hessian"]
        estimate = None if saved is None else InverseHessian.read(saved, size)
        return _Memory(active, estimate, non_negative("gain", state["gain"]))

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["variant"] not in VARIANTS:
            raise ValueError(f"variant must be one of {VARIANTS}, not {group['variant']!r}.")


def _search(
    objective: Objective, loss: float, gradient: np.ndarray, direction: np.ndarray, gain: float
) -> Trial | None:
    """Search along a line, expecting to `gain` about so much. Return None if it leads nowhere."""
    with np.errstate(all="ignore"):
        start = Trial(0.0, loss, dot(gradient, direction), gradient)
    if not -math.inf < start.derivative < 0:
        return None
    # The minimum of a parabola with that gain is nearly always accepted, and a step of 1 often not.
    step = min(1.0, 2.02 * gain / -start.derivative) or 1.0
    trial = strong_wolfe(partial(objective.try_step, direction), start, step, resolution=0.0)
    if trial is start or (trial.loss >= loss and objective.is_negligible(trial.step * direction)):
        return None
    return trial
