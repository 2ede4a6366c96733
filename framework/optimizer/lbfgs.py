"""Limited-memory BFGS. It branches on the loss, so it runs in Python. Compile the closure."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from framework.core.cuda_driver import DEVICES
from framework.core.lazy import computed
from framework.core.levels import innermost
from framework.core.placement import beside, on_host
from framework.core.program import current_program
from framework.core.tensor import Tensor, store_atomically, stored, wrap
from framework.dygraph import enable_grad
from framework.dygraph.accumulation import get_grad
from framework.optimizer import snapshots
from framework.optimizer.base import (
    Group,
    LearningRate,
    Optimizer,
    Parameters,
    WeightDecay,
    learning_rate_of,
)
from framework.optimizer.checks import count, non_negative
from framework.optimizer.decay import L1Decay, as_decay
from framework.optimizer.line_search import Trial, strong_wolfe
from framework.optimizer.two_loop import Pair, descent_direction, dot, leads_downhill, make_pair
from prim.dtypes import DType, float32, float64
from prim.errors import NotConcreteError
from prim.shapes import type_of

_LINE_SEARCH_TRIES = 25


class LBFGS(Optimizer):
    """L-BFGS: a quasi-Newton method for smooth losses, which needs a closure.

    Each `step(closure)` runs up to `max_iter` iterations, and begins none after `max_eval`
    evaluations. `line_search_fn` is None, for steps of length `learning_rate`, or "strong_wolfe".
    `callback(n_iter, loss)` is called after each iteration, and stops the step by returning True.

    `stop_reason` then says why the step ended: "max_iter", "max_eval", "tolerance_grad",
    "tolerance_change", "line_search", "non_finite" or "callback". A step that can make no
    progress counts as one iteration.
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
        callback: Callable[[int, float], object] | None = None,
    ) -> None:
        self.callback = callback
        self.stop_reason: str | None = None
        self._memory = _Memory()
        self._n_iter = 0
        self._func_evals = 0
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
        super().__init__(parameters, defaults)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(
                "LBFGS moves all its parameters along one line, "
                "so it takes only one parameter group."
            )
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor:
        """Minimise a loss, and return the value that it started from.

        `closure` computes the loss, calls `backward()` on it and returns it.
        """
        if not callable(closure):
            raise TypeError(
                "LBFGS.step needs a closure that computes the loss, "
                "calls backward() and returns the loss."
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
        params = [group["params"][k] for k in active]
        objective = _Objective(self, closure, params, as_decay(group["weight_decay"]).coeff)
        try:
            self.stop_reason = self._iterate(objective, group)
        finally:
            # A line search, or an exception within one, leaves the parameters at its last trial.
            objective.load(objective.accepted)
            self._func_evals += objective.evaluations
        return objective.first_loss

    def state_dict(self) -> dict[str, Any]:
        memory = self._memory
        state = {
            "n_iter": self._n_iter,
            "func_evals": self._func_evals,
            "active": list(memory.active),
            "history": [
                [wrap(x.astype(float64, copy=False)) for x in pair[:2]] for pair in memory.history
            ],
            "last": [wrap(vector) for vector in memory.last or ()],
        }
        return {"state": state, "param_groups": snapshots.store_groups(self.param_groups)}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        (group,), restore_groups = snapshots.read_groups(self, state_dict)
        state = state_dict["state"]
        if missing := sorted(self.state_dict()["state"].keys() - state.keys()):
            raise ValueError(f"set_state_dict: the snapshot's state lacks {missing}.")
        memory = _Memory(list(state["active"]))
        params = [group["params"][k] for k in memory.active]
        shape = (sum(param.size for param in params),)
        dtype = _history_dtype(params)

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
        n_iter = count("n_iter", state["n_iter"], least=0)
        func_evals = count("func_evals", state["func_evals"], least=0)
        restore_groups()
        self._memory = memory
        self._n_iter = n_iter
        self._func_evals = func_evals

    def _iterate(self, objective: "_Objective", group: Group) -> str:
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
        memory.update(gradient, capacity, objective.dtype)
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
            memory.update(trial.gradient, capacity, objective.dtype)
            loss_change = abs(loss - trial.loss)
            loss = trial.loss
            gradient = trial.gradient
            if self.callback is not None:
                objective.load(objective.accepted)
                if self.callback(self._n_iter, loss) is True:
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
        self, objective: "_Objective", group: Group, loss: float, gradient: np.ndarray
    ) -> tuple[np.ndarray, Trial] | str:
        """Return the next move and the trial at its end, or the reason for making none."""
        with np.errstate(all="ignore"):
            direction = descent_direction(gradient, self._memory.history)
            start = Trial(0.0, loss, dot(gradient, direction), gradient)
        if start.derivative >= -group["tolerance_change"]:
            return "tolerance_change"

        def try_step(step: float) -> Trial:
            loss, gradient = objective(objective.accepted + step * direction)
            with np.errstate(all="ignore"):
                return Trial(step, loss, dot(gradient, direction), gradient)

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
        trial = strong_wolfe(try_step, start, step, resolution, _LINE_SEARCH_TRIES)
        return "line_search" if trial is start else (trial.step * direction, trial)

    def _check(self, group: Group) -> None:
        super()._check(group)
        for name in ("max_iter", "history_size"):
            count(name, group[name])
        if group["max_eval"] is not None:
            count("max_eval", group["max_eval"])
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


class _Objective:
    """The closure as a function from one float64 vector to the loss and its gradient."""

    def __init__(
        self, optimizer: LBFGS, closure: Callable[[], Tensor], params: list[Tensor], decay: float
    ) -> None:
        self._optimizer = optimizer
        self._closure = enable_grad()(closure)
        self._params = params
        self._decay = decay
        ends = accumulate([param.size for param in params], initial=0)
        self._parts = list(starmap(slice, pairwise(ends)))
        self._types = [type_of(stored(param)) for param in params]
        self.dtype = _history_dtype(params)
        # The point that the last finished iteration reached.
        self.accepted = _flatten([param.array() for param in params])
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
        # Deferred values take one run between them.
        values = [
            np.zeros(shape) if gradient is None else innermost(stored(gradient))
            for (shape, _), gradient in zip(self._types, gradients, strict=True)
        ]
        value = innermost(stored(loss)) if isinstance(loss, Tensor) else loss
        *parts, _ = computed([*values, value], early=False)
        if not self._decay:
            return float(loss), _flatten(parts)
        penalty = self._decay / 2 * dot(point, point)
        return float(loss) + penalty, _flatten(parts) + self._decay * point

    def is_negligible(self, move: np.ndarray) -> bool:
        """Tell whether a move would change no more than the last few bits of any parameter."""
        precisions = [8 * float(np.finfo(param.dtype).eps) for param in self._params]
        precision = np.repeat(precisions, [param.size for param in self._params])
        return bool((np.abs(move) <= precision * np.abs(self.accepted)).all())

    def load(self, point: np.ndarray) -> None:
        """Give the parameters these values."""
        places = zip(self._params, self._parts, self._types, strict=True)
        with np.errstate(over="ignore"):
            values = [
                param.successor(beside(point[part].astype(dtype).reshape(shape), stored(param)))
                for param, part, (shape, dtype) in places
            ]
        store_atomically(self._params, values)


def _history_dtype(params: Sequence[Tensor]) -> DType:
    return np.result_type(float32, *{param.dtype for param in params})


def _flatten(arrays: Sequence[np.ndarray]) -> np.ndarray:
    # The empty array makes the result float64, and lets `arrays` be empty.
    return np.concatenate([np.zeros(0), *(map(on_host, arrays) if DEVICES else arrays)], axis=None)


def _max_abs(vector: np.ndarray) -> float:
    return float(np.abs(vector).max(initial=0.0))
