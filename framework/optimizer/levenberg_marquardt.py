"""The Levenberg-Marquardt method, for a loss that is a sum of squared residuals."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from framework.core.placement import beside
from framework.core.tensor import Tensor, stored, wrap
from framework.optimizer.base import Group, Parameters
from framework.optimizer.checks import count, non_negative, positive
from framework.optimizer.full_batch import Callback, FullBatchOptimizer, read_active
from framework.optimizer.least_squares.bent_step import Point, bent_step, evaluate_at
from framework.optimizer.least_squares.normal_equations import NormalEquations, normal_equations
from framework.optimizer.least_squares.residuals import Residuals
from framework.optimizer.least_squares.subspace import Subspace

# The first and the least damping, as shares of the Gram matrix's trace.
_FIRST_DAMPING = 1e-4
_LEAST_DAMPING = 1e-32
# What divides the damping after a step, and after one that went as a linear function's would.
_RELIEF = 2.5
_LINEAR_RELIEF = 10.0

# A network's Jacobian has far fewer directions that the damping lets move than it has columns. A
# random subspace of a few times as many gives nearly the same step, from a much smaller matrix.
_OVERSAMPLING = 2.0
_SMALLEST_SUBSPACE = 256
_MOST_COMPRESSION = 8
_LEAST_COMPRESSION = 1.15


@dataclass
class _Memory:
    """What is known of the parameters at the `active` positions. Numbers start as 0."""

    active: list[int] = field(default_factory=list)
    damping: float = 0.0
    # These two are the last iteration's.
    trace: float = 0.0
    rank: int = 0
    # See `Residuals`.
    built_in: list[str] = field(default_factory=list)


class LevenbergMarquardt(FullBatchOptimizer):
    """Damped Gauss-Newton steps: the quickest way to a very small sum of squares.

    It derives the Jacobian of the residuals itself, and keeps a float64 matrix whose side is at
    most the lesser of their number and the parameters'. No tolerance ends a step early.

    Args:
        parameters: The tensors to train. Frozen ones are left alone.
        max_iter: The most iterations in one `step`.
        damping: What the first iteration adds to the diagonal of `J.T @ J`. By default, 1e-4 of
            its trace. From then on the damping adapts.
        callback: Called as `callback(n_iter, loss)` after each iteration. True ends the step.

    Attributes:
        stop_reason: "max_iter", "callback", "zero_gradient", "no_progress" or "non_finite".

    Example:
        >>> t = fw.linspace(0, 1, 10, "float64")
        >>> measured = 2 * fw.exp(-3 * t)
        >>> w = fw.to_tensor([1.0, 0.0], "float64", stop_gradient=False)
        >>> lm = fw.optimizer.LevenbergMarquardt(parameters=[w])
        >>> first_loss = lm.step(lambda: w[0] * fw.exp(w[1] * t) - measured)
        >>> w.numpy().round(6)
        array([ 2., -3.])
    """

    def __init__(
        self,
        parameters: Parameters = None,
        max_iter: int = 10,
        damping: float | None = None,
        callback: Callback = None,
    ) -> None:
        self._memory = _Memory()
        super().__init__(parameters, {"max_iter": max_iter, "damping": damping}, callback)

    def step(self, residuals: Callable[[], Any] | None = None) -> Tensor:
        """Minimise the sum of the squares of `residuals()`, and return the sum it started from.

        The function returns a tensor, or lists, tuples and dicts of them. It calls no
        `backward()`. Its Python runs once a step, on symbols.
        """
        group, active = self._begin_step(residuals, "a function that returns the residuals")
        assert residuals is not None
        params = [group["params"][k] for k in active]
        _refuse_hooks(params)
        function = Residuals(residuals, params, self._memory.built_in)
        size = len(function.accepted)
        sizes = f"{size} parameters and {function.size} residuals"
        self._require_room(min(size, function.size), sizes)
        if active != self._memory.active:
            self._memory = _Memory(active)
        try:
            with self._searching(function):
                with np.errstate(all="ignore"):
                    start = evaluate_at(function, function.accepted)
                function.commit()
                self.stop_reason = self._iterate(function, start, group)
        finally:
            self._memory.built_in = function.built_in
        with np.errstate(over="ignore"):
            loss = np.asarray(start.loss, function.dtype)
        return wrap(beside(loss, stored(group["params"][0])))

    def _iterate(self, function: Residuals, point: Point, group: Group) -> str:
        """Iterate until a stopping rule holds, and return its name."""
        if not math.isfinite(point.loss):
            return "non_finite"
        for _ in range(int(group["max_iter"])):
            with np.errstate(all="ignore"):
                found = self._next_point(function, point, group)
            if isinstance(found, str):
                return found
            if found is None:
                return self._no_progress(function, point.loss)
            point = found
            self._n_iter += 1
            if self._callback_stops(function, point.loss):
                return "callback"
        return "max_iter"

    def _next_point(self, function: Residuals, point: Point, group: Group) -> Point | str | None:
        """Accept a lower point. Otherwise return the reason, or None if rounding hides them all."""
        memory = self._memory
        size = len(point.parameters)
        if not (size and point.residuals.any()):
            return "zero_gradient"
        # A stream of its own, so that the user's draws are the same with any optimizer.
        rng = np.random.default_rng(self._n_iter)
        subspace = Subspace(size, _dimension(size, function.size, memory.rank), rng)
        jacobian = function.jacobian(point.parameters, subspace)
        relative_damping = memory.damping / memory.trace if memory.trace else _FIRST_DAMPING
        system = normal_equations(jacobian, function.pullback(point.parameters), relative_damping)
        if not math.isfinite(system.trace):
            return "non_finite"
        if not system.trace:
            return "zero_gradient"
        damping = memory.damping or group["damping"] or _FIRST_DAMPING * system.trace
        found = _search(function, system, point, float(damping))
        if found is None:
            return None
        lower, relief = found
        rank = max(0, round(system.effective_rank(rng)))
        function.accepted = lower.parameters
        self._memory = replace(
            memory, damping=system.damping / relief, trace=system.trace, rank=rank
        )
        return lower

    def _store_memory(self) -> dict[str, Any]:
        return asdict(self._memory)

    def _read_memory(self, state: Mapping[str, Any], params: Sequence[Tensor]) -> _Memory:
        active, _ = read_active(state, params)
        damping, trace = (non_negative(name, state[name]) for name in ("damping", "trace"))
        rank = count("rank", state["rank"], least=0)
        return _Memory(active, damping, trace, rank, list(map(str, state["built_in"])))

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["damping"] is not None:
            non_negative("damping", positive("damping", group["damping"]))


def _dimension(size: int, residual_count: int, rank: int) -> int:
    """Choose how many dimensions of the parameters an iteration works in."""
    wanted = max(_SMALLEST_SUBSPACE, int(_OVERSAMPLING * rank), size // _MOST_COMPRESSION)
    return wanted if _LEAST_COMPRESSION * wanted < min(size, residual_count) else size


def _search(
    function: Residuals, system: NormalEquations, start: Point, damping: float
) -> tuple[Point, float] | None:
    """Raise the damping until a step lowers the loss. Return its end, and the damping's relief."""
    least = max(_LEAST_DAMPING * system.trace, np.finfo(float).tiny)
    damping = max(damping, least)
    resolution = float(np.finfo(function.dtype).eps) * start.loss
    growth = 1.0
    while math.isfinite(damping):
        if system.factorise(damping):
            unknowns = system.correction(np.zeros(system.side), start.residuals)
            predicted = system.predicted_gain(unknowns, start.residuals)
            if predicted <= resolution or function.is_negligible(system.move(unknowns)):
                if growth > 1 or damping <= least:
                    break
                # Before any step has failed, it may be the damping that hides all progress.
                damping /= _LINEAR_RELIEF**2
                continue
            evaluations = function.evaluations
            if lower := bent_step(function, system, start, unknowns):
                is_linear = function.evaluations - evaluations <= 2 and growth == 1
                return lower, _LINEAR_RELIEF if is_linear else _RELIEF
        growth *= 2
        damping *= growth
    return None


def _refuse_hooks(params: Sequence[Tensor]) -> None:
    for param in params:
        slot = param.gradient_slot()
        if slot.hooks or slot.after_backward is not None:
            raise ValueError(
                "LevenbergMarquardt calls no backward(), so it would skip a parameter's gradient "
                "hooks and DataParallel's averaging. Remove those, or use SSBroyden."
            )
