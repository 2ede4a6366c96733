"""What the optimizers that iterate on one fixed loss share. They branch on it, so run in Python."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from framework.core.program import current_program
from framework.core.tensor import Tensor
from framework.optimizer import snapshots
from framework.optimizer.base import Group, Optimizer, Parameters
from framework.optimizer.checks import count
from framework.optimizer.objective import ParameterVector
from prim.dtypes import float64
from prim.errors import NotConcreteError, user_line

Callback: TypeAlias = Callable[[int, float], object] | None

CLOSURE = "a closure that computes the loss, calls backward() and returns the loss"
# The side of a float64 matrix of 2 GiB.
_LARGEST_SIDE = 16_384


class FullBatchOptimizer(Optimizer):
    """An optimizer whose step runs up to `max_iter` iterations, and then says why it stopped."""

    def __init__(self, parameters: Parameters, defaults: Group, callback: Callback) -> None:
        if not (callback is None or callable(callback)):
            raise TypeError(f"callback must be a function, not {type(callback).__name__}.")
        self.callback = callback
        self.stop_reason: str | None = None
        self._n_iter = 0
        self._func_evals = 0
        super().__init__(parameters=parameters, defaults=defaults)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(
                f"{type(self).__name__} moves all its parameters along one line, "
                "so it takes only one parameter group."
            )
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        groups = snapshots.store_groups(self.param_groups)
        counts = {"n_iter": self._n_iter, "func_evals": self._func_evals}
        return {"state": counts | self._store_memory(), "param_groups": groups}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        (group,), restore_groups = snapshots.read_groups(self, state_dict)
        state = state_dict["state"]
        try:
            n_iter = count("n_iter", state["n_iter"], least=0)
            func_evals = count("func_evals", state["func_evals"], least=0)
            memory = self._read_memory(state, group["params"])
        except KeyError as error:
            raise ValueError(f"set_state_dict: the snapshot's state lacks [{error}].") from None
        restore_groups()
        self._memory = memory
        self._n_iter = n_iter
        self._func_evals = func_evals

    def _store_memory(self) -> dict[str, Any]:
        """Copy what `_memory` holds into plain data and tensors."""
        raise NotImplementedError

    def _read_memory(self, state: Mapping[str, Any], params: Sequence[Tensor]) -> Any:
        """Check what `_store_memory` gave against the parameters, and return a new `_memory`."""
        raise NotImplementedError

    def _begin_step(self, function: object, needed: str) -> tuple[Group, list[int]]:
        """Check a step's function and options. Return those, and which parameters are trained."""
        name = type(self).__name__
        if not callable(function):
            raise TypeError(f"{name}.step needs {needed}.")
        if current_program() is not None:
            raise NotConcreteError(
                f"{name}.step branches on the loss, "
                "so call it in eager code and compile the closure"
            )
        (group,) = self.param_groups
        self._check(group)
        self.stop_reason = None
        return group, [k for k, param in enumerate(group["params"]) if not param.stop_gradient]

    @contextmanager
    def _searching(self, vector: ParameterVector) -> Iterator[None]:
        """Let a block try points. However it ends, leave the parameters at the accepted one."""
        try:
            yield
        finally:
            vector.load(vector.accepted)
            self._func_evals += vector.evaluations

    def _callback_stops(self, vector: ParameterVector, loss: float) -> bool:
        """Show the callback the accepted point, and tell whether it asks to stop."""
        if self.callback is None:
            return False
        vector.load(vector.accepted)
        return self.callback(self._n_iter, loss) is True

    def _no_progress(self, vector: ParameterVector, loss: float) -> str:
        """Return the reason for stopping at the limit of precision, with advice if that is low."""
        if narrow := {str(dtype) for _, dtype in vector.types if dtype != float64}:
            warnings.warn(
                f"{type(self).__name__} (at {user_line()}) finds no loss lower than {loss:.3g} in "
                f"{' and '.join(sorted(narrow))}. For a smaller error, make the parameters and "
                "the points float64.",
                stacklevel=2,
            )
        return "no_progress"

    def _require_room(self, side: int, sizes: str) -> None:
        """Refuse a dense matrix that is too large. `sizes` says what decides its side."""
        if side > _LARGEST_SIDE:
            raise ValueError(
                f"{type(self).__name__}: {sizes} need a dense {side} x {side} matrix of "
                f"{8 * side**2 / 1e9:.1f} GB, and the limit is {_LARGEST_SIDE} x {_LARGEST_SIDE}. "
                "Use a smaller network, or fw.optimizer.SOAP."
            )

    def _check(self, group: Group) -> None:
        super()._check(group)
        count("max_iter", group["max_iter"])
        if group.get("grad_clip") is not None:
            raise ValueError(
                f"{type(self).__name__} takes no grad_clip: "
                "it estimates curvature from the true gradients."
            )
        for name in ("learning_rate", "weight_decay"):
            if name in group and name not in self._defaults:
                raise ValueError(f"{type(self).__name__} has no {name}.")


def read_active(state: Mapping[str, Any], params: Sequence[Tensor]) -> tuple[list[int], int]:
    """Read the positions of the parameters that were trained, and count their elements."""
    active = [count("active", k, least=0) for k in state["active"]]
    if max(active, default=0) >= len(params):
        raise ValueError(f"set_state_dict: there are no parameters at the positions {active}.")
    return active, sum(params[k].size for k in active)
