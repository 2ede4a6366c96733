"""Limited-memory BFGS. It branches on the loss, so it runs in Python; the closure may be compiled."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from framework.core.atomic import set_atomically
from framework.core.program import current_program
from framework.core.tensor import Tensor, wrap
from framework.dygraph import enable_grad
from framework.dygraph.accumulation import get_grad
from framework.optimizer import snapshots
from framework.optimizer.base import Group, Optimizer, Parameters, Rate, WeightDecay, rate_of
from framework.optimizer.checks import count, non_negative
from framework.optimizer.decay import L1Decay, as_decay
from framework.optimizer.line_search import Trial, strong_wolfe
from prim.dtypes import float64
from prim.errors import NotConcreteError

_LINE_SEARCH_TRIES = 25


class LBFGS(Optimizer):
    """Each `step(closure)` runs up to `max_iter` iterations, and begins none after `max_eval` evaluations.

    `line_search_fn` is None, for steps of length `learning_rate`, or "strong_wolfe". `callback(n_iter, loss)`
    is called after each iteration, and stops the step by returning True. `stop_reason` then says why the step
    ended: "max_iter", "max_eval", "tolerance_grad", "tolerance_change", "line_search", "non_finite" or "callback".
    """

    def __init__(
        self,
        learning_rate: Rate = 1.0,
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
        callback: Callable[[int, float], object] | None = None,
    ) -> None:
        self.callback = callback
        self.stop_reason: str | None = None
        self._memory = _Memory()
        self._n_iter = self._func_evals = 0
        limits = {"max_iter": max_iter, "max_eval": max_eval, "history_size": history_size}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        rest = {
            "line_search_fn": line_search_fn,
            "weight_decay": weight_decay,
            "grad_clip": grad_clip,
        }
        super().__init__(
            parameters, {"learning_rate": learning_rate, **limits, **tolerances, **rest}
        )

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(
                "LBFGS moves all its parameters along one line, so it takes only one parameter group."
            )
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor:
        """Minimise the loss that `closure` returns after calling `backward()` on it. Returns the first loss."""
        if not callable(closure):
            raise TypeError(
                "LBFGS.step needs a closure that computes the loss, calls backward() and returns the loss."
            )
        if current_program() is not None:
            raise NotConcreteError(
                "LBFGS.step branches on the loss, so call it in eager code and compile the closure"
            )
        (group,) = self.param_groups
        self._check(group)
        active = [k for k, param in enumerate(group["params"]) if not param.stop_gradient]
        if active != self._memory.active:
            self._memory = _Memory(active)
        objective = _Objective(
            self,
            closure,
            [group["params"][k] for k in active],
            as_decay(group["weight_decay"]).coeff,
        )
        try:
            self.stop_reason = self._iterate(objective, group)
        finally:
            # A line search, or an exception within one, leaves the parameters at its last trial.
            objective.load(objective.accepted)
            self._func_evals += objective.evaluations
        return objective.first_loss

    def state_dict(self) -> dict[str, Any]:
        memory = self._memory
        state: dict[str, Any] = {
            "n_iter": self._n_iter,
            "func_evals": self._func_evals,
            "active": list(memory.active),
        }
        state["history"] = [[wrap(move), wrap(change)] for move, change, _ in memory.history]
        state["last"] = [wrap(vector) for vector in memory.last or ()]
        return {"state": state, "param_groups": snapshots.store_groups(self.param_groups)}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        (group,), restore_groups = snapshots.read_groups(self, state_dict)
        state = state_dict["state"]
        if missing := sorted(self.state_dict()["state"].keys() - state.keys()):
            raise ValueError(f"set_state_dict: the snapshot's state lacks {missing}.")
        memory = _Memory(list(state["active"]))
        shape = (sum(group["params"][k].size for k in memory.active),)

        def pair(name: str, saved: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
            first, second = (
                snapshots.read_array(f"state[{name!r}]", vector, shape, float64) for vector in saved
            )
            return first, second

        for saved in state["history"]:
            move, change = pair("history", saved)
            memory.history.append((move, change, float(move @ change)))
        memory.last = pair("last", state["last"]) if state["last"] else None
        counts = [count(name, state[name], least=0) for name in ("n_iter", "func_evals")]
        restore_groups()
        self._memory, (self._n_iter, self._func_evals) = memory, counts

    def _iterate(self, objective: "_Objective", group: Group) -> str:
        memory, tolerance = self._memory, group["tolerance_change"]
        budget = group["max_eval"] or max(group["max_iter"] * 5 // 4, group["max_iter"] + 1)
        loss, gradient = objective(objective.accepted)
        if not math.isfinite(loss) or not np.isfinite(gradient).all():
            return "non_finite"
        if _largest(gradient) <= group["tolerance_grad"]:
            return "tolerance_grad"
        for remaining in reversed(range(int(group["max_iter"]))):
            self._n_iter += 1
            memory.learn(gradient, int(group["history_size"]))
            found = self._advance(objective, group, loss, gradient)
            if found == "line_search" and memory.history:
                # The curvature may be stale, so steepest descent gets one try.
                memory.history.clear()
                found = self._advance(objective, group, loss, gradient)
            if isinstance(found, str):
                return found
            move, trial = found
            objective.accepted, memory.last = objective.accepted + move, (move, gradient)
            gain, loss, gradient = abs(loss - trial.loss), trial.loss, trial.gradient
            if self.callback is not None:
                objective.load(objective.accepted)
                if self.callback(self._n_iter, loss) is True:
                    return "callback"
            if _largest(gradient) <= group["tolerance_grad"]:
                return "tolerance_grad"
            if _largest(move) <= tolerance or gain < tolerance:
                return "tolerance_change"
            if remaining and objective.evaluations >= budget:
                return "max_eval"
        return "max_iter"

    def _advance(
        self, objective: "_Objective", group: Group, loss: float, gradient: np.ndarray
    ) -> tuple[np.ndarray, Trial] | str:
        """One move and what is found at its end, or the reason for making none."""
        direction = self._memory.direction(gradient)
        start = Trial(0.0, loss, float(gradient @ direction), gradient)
        if start.slope >= -group["tolerance_change"]:
            return "tolerance_change"

        def try_step(step: float) -> Trial:
            loss, gradient = objective(objective.accepted + step * direction)
            with np.errstate(all="ignore"):
                return Trial(step, loss, float(gradient @ direction), gradient)

        # With no curvature yet, nothing says how far a gradient should carry.
        step = rate_of(group) * (
            1.0 if self._memory.history else min(1.0, 1 / float(np.abs(gradient).sum()))
        )
        if group["line_search_fn"] is None:
            trial = try_step(step)
            return (
                (step * direction, trial)
                if math.isfinite(trial.loss + trial.slope)
                else "non_finite"
            )
        resolution = group["tolerance_change"] / _largest(direction)
        trial = strong_wolfe(try_step, start, step, resolution, _LINE_SEARCH_TRIES)
        return "line_search" if trial is start else (trial.step * direction, trial)

    def _check(self, group: Group) -> None:
        super()._check(group)
        for name in (
            "max_iter",
            "history_size",
            *(["max_eval"] if group["max_eval"] is not None else []),
        ):
            count(name, group[name])
        for name in ("tolerance_grad", "tolerance_change"):
            non_negative(name, group[name])
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise ValueError(
                f"line_search_fn must be None or 'strong_wolfe', not {group['line_search_fn']!r}."
            )
        if group["grad_clip"] is not None:
            raise ValueError(
                "LBFGS takes no grad_clip: it estimates curvature from the true gradients."
            )
        if isinstance(as_decay(group["weight_decay"]), L1Decay):
            raise ValueError("LBFGS needs a smooth loss, so its weight_decay cannot be an L1Decay.")


@dataclass
class _Memory:
    """What is known of the curvature, for the parameters at the `active` positions. No vector is ever written to."""

    active: list[int] = field(default_factory=list)
    # Each entry is a move, the change of the gradient over it, and their product.
    history: list[tuple[np.ndarray, np.ndarray, float]] = field(default_factory=list)
    # The latest move and the gradient before it, which await the gradient after it.
    last: tuple[np.ndarray, np.ndarray] | None = None

    def learn(self, gradient: np.ndarray, capacity: int) -> None:
        """Complete the latest move's entry, if it shows the positive curvature that keeps directions downhill."""
        if self.last is not None:
            move, change = self.last[0], gradient - self.last[1]
            curvature = float(move @ change)
            if curvature > 1e-10 * np.linalg.norm(move) * np.linalg.norm(change):
                self.history.append((move, change, curvature))
        self.last = None
        del self.history[:-capacity]

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        """Minus the inverse Hessian's estimate times the gradient, by the two-loop recursion."""
        direction, weights = -gradient, []
        for move, change, curvature in reversed(self.history):
            weights.append(move.dot(direction) / curvature)
            direction -= weights[-1] * change
        if self.history:
            _, change, curvature = self.history[-1]
            direction *= curvature / change.dot(change)
        for move, change, curvature in self.history:
            direction += (weights.pop() - change.dot(direction) / curvature) * move
        return direction


class _Objective:
    """The closure as a function of one float64 vector."""

    def __init__(
        self, optimizer: LBFGS, closure: Callable[[], Tensor], params: list[Tensor], decay: float
    ) -> None:
        self._optimizer, self._closure, self._params, self._decay = (
            optimizer,
            enable_grad()(closure),
            params,
            decay,
        )
        self._ends = np.cumsum([param.size for param in params], dtype=int)
        self.accepted = _joined([param.array() for param in params])
        self.evaluations = 0
        self.first_loss: Tensor

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        self.load(point)
        self._optimizer.clear_grad(set_to_zero=False)
        loss = self._closure()
        if loss is None:
            raise TypeError("LBFGS.step: the closure must return the loss.")
        gradients = [get_grad(param) for param in self._params]
        if gradients and all(gradient is None for gradient in gradients):
            raise RuntimeError(
                "LBFGS.step: the closure left no gradients. It must call backward() on the loss."
            )
        if not self.evaluations:
            self.first_loss = loss
        self.evaluations += 1
        parts = [
            np.zeros(p.size) if g is None else g.array()
            for p, g in zip(self._params, gradients, strict=True)
        ]
        if not self._decay:
            return float(loss), _joined(parts)
        return float(loss) + self._decay / 2 * float(point @ point), _joined(
            parts
        ) + self._decay * point

    def load(self, point: np.ndarray) -> None:
        """Give the parameters these values."""
        with np.errstate(over="ignore"):
            pieces = zip(self._params, np.split(point, self._ends), strict=False)
            set_atomically(
                [
                    (p, "_held", p.successor(piece.astype(p.dtype).reshape(p.shape)))
                    for p, piece in pieces
                ]
            )


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *arrays], axis=None)


def _largest(vector: np.ndarray) -> float:
    return float(np.abs(vector).max(initial=0.0))
