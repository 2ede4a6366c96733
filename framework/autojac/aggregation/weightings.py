"""The weightings. `prim.primitives.weighting.solvers` holds their mathematics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import prim
from framework.autojac.aggregation.base import Weighting, as_vector, require
from framework.core.tensor import Tensor, wrap
from framework.ops import rand, randn
from framework.ops.arguments import TensorLike, as_argument, as_floating
from prim.dtypes import float64
from prim.errors import ShapeError
from prim.layout import add_up, astype, full
from prim.value import Value

__all__ = [
    "AlignedMTLWeighting",
    "CAGradWeighting",
    "ConstantWeighting",
    "DualProjWeighting",
    "ExcessMTLWeighting",
    "FairGradWeighting",
    "GradVacWeighting",
    "IMTLGWeighting",
    "KrumWeighting",
    "MGDAWeighting",
    "MeanWeighting",
    "NashMTLWeighting",
    "PCDWeighting",
    "PCGradWeighting",
    "QuadprogProjector",
    "RandomWeighting",
    "SumWeighting",
    "UPGradWeighting",
]


class _RowCountWeighting(Weighting):
    """Needs only the number of rows, so it is spared the Gramian."""

    def forward(self, gramian: Tensor) -> Tensor:
        return self._solve("given", gramian.value, *self._weights(gramian.value))

    def of_blocks(self, blocks: Sequence[Value]) -> Tensor:
        return self.forward(wrap(finiteness(blocks)))

    def _weights(self, matrix: Value) -> list[Value]:
        return []


def finiteness(blocks: Sequence[Value]) -> Value:
    """Make a column that is NaN in the rows where any block is not finite, and zero elsewhere."""
    dtype = np.result_type(*(block.dtype for block in blocks))
    zeros = [prim.multiply(prim.stop_gradient(block), 0) for block in blocks]
    return add_up([astype(prim.reduce_sum(zero, 1, keepdims=True), dtype) for zero in zeros])


class MeanWeighting(_RowCountWeighting):
    """Gives 1/m to each of m rows."""


class SumWeighting(_RowCountWeighting):
    """Gives 1 to each row."""

    def _weights(self, matrix: Value) -> list[Value]:
        return [full(matrix.shape[:1], 1, float64)]


class ConstantWeighting(_RowCountWeighting):
    """Gives the weights that it was made with."""

    def __init__(self, weights: TensorLike) -> None:
        self.weights = as_vector("Constant: weights", weights)

    def _weights(self, matrix: Value) -> list[Value]:
        return self._per_row("weights", self.weights, matrix)


class RandomWeighting(_RowCountWeighting):
    """Gives the softmax of standard normal draws."""

    def _weights(self, matrix: Value) -> list[Value]:
        return [prim.softmax(randn(matrix.shape[:1], float64).value)]


@dataclass(frozen=True)
class QuadprogProjector:
    """How a Gramian is regularised before a projection.

    One whose trace is under `norm_eps` counts as zero. Scaled to trace 1, its diagonal gains
    `reg_eps`.
    """

    norm_eps: float = 1e-4
    reg_eps: float = 1e-4

    def __post_init__(self) -> None:
        require(
            self.norm_eps >= 0 and self.reg_eps >= 0,
            "norm_eps and reg_eps must not be negative",
            self,
        )


class DualProjWeighting(Weighting):
    """Combines the rows, and projects that onto the cone of updates that conflict with none."""

    _projects_each_row = False

    def __init__(
        self, pref_vector: TensorLike | None = None, projector: QuadprogProjector | None = None
    ) -> None:
        self.pref_vector = as_vector("pref_vector", pref_vector)
        self.projector = projector or QuadprogProjector()

    def forward(self, gramian: Tensor) -> Tensor:
        preference = self._per_row("pref_vector", self.pref_vector, gramian.value)
        return self._solve(
            "dual_cone",
            gramian.value,
            *preference,
            each=self._projects_each_row,
            **self._settings(),
        )

    def _settings(self) -> dict[str, Any]:
        return {"norm_eps": self.projector.norm_eps, "reg_eps": self.projector.reg_eps}


class UPGradWeighting(DualProjWeighting):
    """Projects each row onto the cone of updates that conflict with none, and combines them."""

    _projects_each_row = True


class MGDAWeighting(Weighting):
    """Finds the shortest vector in the rows' convex hull.

    It takes Frank-Wolfe steps until one is under `epsilon`, or `max_iters` of them.
    """

    def __init__(self, epsilon: float = 1e-3, max_iters: int = 100) -> None:
        require(
            epsilon > 0 and max_iters > 0,
            "MGDA: epsilon and max_iters must be positive",
            (epsilon, max_iters),
        )
        self.epsilon = epsilon
        self.max_iters = max_iters

    def forward(self, gramian: Tensor) -> Tensor:
        return self._solve("mgda", gramian.value, epsilon=self.epsilon, max_iters=self.max_iters)


class PCGradWeighting(Weighting):
    """Takes from each row its conflict with each other one, in random order, and sums them."""

    def forward(self, gramian: Tensor) -> Tensor:
        return self._solve("pcgrad", gramian.value, rand(gramian.value.shape, float64).value)


class GradVacWeighting(Weighting):
    """Turns each pair of rows towards a moving average of their cosine. Keeps state."""

    def __init__(self, beta: float = 0.5, eps: float = 1e-8) -> None:
        require(
            0 <= beta <= 1 and eps > 0,
            "GradVac: beta must be in [0, 1] and eps positive",
            (beta, eps),
        )
        self.beta = beta
        self.eps = eps

    def forward(self, gramian: Tensor) -> Tensor:
        shuffle = rand(gramian.value.shape, float64).value
        targets = self._state("targets", gramian.value.shape)
        return self._solve(
            "gradvac", gramian.value, shuffle, state=targets, beta=self.beta, eps=self.eps
        )


class CAGradWeighting(Weighting):
    """Finds the update near the mean of the rows that is best for the worst objective.

    It is within `c` times the mean's length of the mean.
    """

    def __init__(self, c: float, norm_eps: float = 1e-4) -> None:
        require(
            c >= 0 and norm_eps >= 0, "CAGrad: c and norm_eps must not be negative", (c, norm_eps)
        )
        self.c = c
        self.norm_eps = norm_eps

    def forward(self, gramian: Tensor) -> Tensor:
        return self._solve("cagrad", gramian.value, c=self.c, norm_eps=self.norm_eps)


class IMTLGWeighting(Weighting):
    """Finds weights that sum to 1 and give an update at the same angle to every row."""

    def forward(self, gramian: Tensor) -> Tensor:
        return self._solve("imtlg", gramian.value)


class AlignedMTLWeighting(Weighting):
    """Combines the rows of the nearest Jacobian whose singular values are all equal.

    `scale_mode` picks their value: the "min", the "median" or the "rmse" of the present ones.
    """

    def __init__(self, pref_vector: TensorLike | None = None, scale_mode: str = "min") -> None:
        modes = ("min", "median", "rmse")
        require(scale_mode in modes, f"AlignedMTL: scale_mode must be one of {modes}", scale_mode)
        self.pref_vector = as_vector("pref_vector", pref_vector)
        self.scale_mode = scale_mode

    def forward(self, gramian: Tensor) -> Tensor:
        preference = self._per_row("pref_vector", self.pref_vector, gramian.value)
        return self._solve("aligned", gramian.value, *preference, scale_mode=self.scale_mode)


class NashMTLWeighting(Weighting):
    """Finds the Nash bargaining solution. Where there is none, the last weights stay.

    The update is no longer than `max_norm`, if that is positive.
    """

    def __init__(
        self,
        n_tasks: int,
        max_norm: float = 1.0,
        update_weights_every: int = 1,
        optim_niter: int = 20,
    ) -> None:
        counts = (n_tasks, update_weights_every, optim_niter)
        require(
            min(counts) > 0,
            "NashMTL: n_tasks, update_weights_every and optim_niter must be positive",
            counts,
        )
        require(max_norm >= 0, "NashMTL: max_norm must not be negative", max_norm)
        self.n_tasks = n_tasks
        self.update_weights_every = update_weights_every
        self.optim_niter = optim_niter
        self.max_norm = max_norm

    def forward(self, gramian: Tensor) -> Tensor:
        require(
            gramian.shape[0] == self.n_tasks,
            f"NashMTL: n_tasks is {self.n_tasks}",
            gramian.shape[0],
        )
        options = {
            "max_norm": self.max_norm,
            "every": self.update_weights_every,
            "iterations": self.optim_niter,
        }
        return self._solve(
            "nash", gramian.value, state=self._state("weights", (self.n_tasks + 1,)), **options
        )


class FairGradWeighting(Weighting):
    """Finds the alpha-fair update.

    That is the mean at `alpha` 0, proportionally fair at 1, and max-min fair in the limit.
    """

    def __init__(self, alpha: float, max_iters: int | None = None) -> None:
        require(alpha >= 0, "FairGrad: alpha must not be negative", alpha)
        require(
            max_iters is None or max_iters > 0,
            "FairGrad: max_iters must be None or positive",
            max_iters,
        )
        self.alpha = alpha
        self.max_iters = max_iters

    def forward(self, gramian: Tensor) -> Tensor:
        return self._solve(
            "fairgrad", gramian.value, alpha=self.alpha, max_iters=self.max_iters or 200
        )


class KrumWeighting(Weighting):
    """Averages the `n_selected` rows that lie closest to their neighbours.

    Up to `n_byzantine` rows may be hostile.
    """

    def __init__(self, n_byzantine: int, n_selected: int = 1) -> None:
        require(n_byzantine >= 0, "Krum: n_byzantine must not be negative", n_byzantine)
        require(n_selected >= 1, "Krum: n_selected must be positive", n_selected)
        self.n_byzantine = n_byzantine
        self.n_selected = n_selected

    def forward(self, gramian: Tensor) -> Tensor:
        return self._solve(
            "krum", gramian.value, n_byzantine=self.n_byzantine, n_selected=self.n_selected
        )


class PCDWeighting(Weighting):
    """Finds the update nearest to row 0 that lets the other rows progress. Keeps state.

    Each of them gets at least the fraction `tau` of the progress that it would make alone.
    """

    def __init__(self, tau: TensorLike = 0.02, beta: float = 0.999, eps: float = 1e-8) -> None:
        fractions = np.asarray(tau, float64)
        require(
            fractions.ndim <= 1 and bool(((fractions >= 0) & (fractions <= 1)).all()),
            "PCD: tau must be in [0, 1]",
            tau,
        )
        require(
            0 <= beta < 1 and eps > 0, "PCD: beta must be in [0, 1) and eps positive", (beta, eps)
        )
        self.tau = tuple(fractions.tolist()) if fractions.ndim else float(fractions)
        self.beta = beta
        self.eps = eps

    def forward(self, gramian: Tensor) -> Tensor:
        rows = gramian.value.shape[0]
        tau = np.asarray(self.tau, float64)
        require(
            not tau.ndim or len(tau) == rows - 1, f"PCD: tau needs {rows - 1} entries", self.tau
        )
        state = self._state("averages", (rows + 1,))
        return self._solve("pcd", gramian.value, tau, state=state, beta=self.beta, eps=self.eps)


class ExcessMTLWeighting(Weighting):
    """Shifts weight to the objectives with most excess risk. Keeps state.

    It takes the Jacobian itself, and not the Gramian.
    """

    def __init__(self, robust_step_size: float = 1.0, n_warmup_steps: int = 0) -> None:
        require(
            robust_step_size > 0, "ExcessMTL: robust_step_size must be positive", robust_step_size
        )
        require(
            n_warmup_steps >= 0, "ExcessMTL: n_warmup_steps must not be negative", n_warmup_steps
        )
        self.robust_step_size = robust_step_size
        self.n_warmup_steps = n_warmup_steps

    def __call__(self, matrix: TensorLike) -> Tensor:
        jacobian = as_floating(wrap(as_argument(matrix)))
        if jacobian.ndim != 2:
            raise ShapeError(f"ExcessMTL needs a matrix; got shape {list(jacobian.shape)}.")
        return self.of_blocks([jacobian])

    def of_blocks(self, blocks: Sequence[Value]) -> Tensor:
        self._guard_settings()
        wide = [astype(prim.stop_gradient(block), float64) for block in blocks]
        squares = prim.concat(*wide, axis=1) ** 2
        history = self._state("squares", squares.shape)
        total = history.value + squares
        risks = prim.reduce_sum(prim.divide(squares, prim.sqrt(total + 1e-7)), 1, keepdims=True)
        state = self._state("weights", (2 * squares.shape[0] + 1,))
        weights = self._solve(
            "excess", risks, state=state, step=self.robust_step_size, warm_up=self.n_warmup_steps
        )
        history.overwrite(total)
        return wrap(astype(weights.value, blocks[0].dtype))
