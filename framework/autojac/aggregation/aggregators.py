"""The aggregators: three that work on the Jacobian itself, and one for each weighting."""

from collections.abc import Callable

import numpy as np

import prim
from framework import ops
from framework.autojac.aggregation import weightings as w
from framework.autojac.aggregation.base import (
    Aggregator,
    WeightedAggregator,
    as_vector,
    combine_rows,
    gram,
    require,
)
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike
from prim.dtypes import float64
from prim.layout import full

__all__ = [
    "IMTLG",
    "MGDA",
    "PCD",
    "AlignedMTL",
    "CAGrad",
    "ConFIG",
    "Constant",
    "DualProj",
    "ExcessMTL",
    "FairGrad",
    "GradDrop",
    "GradVac",
    "Krum",
    "Mean",
    "NashMTL",
    "PCGrad",
    "Random",
    "Sum",
    "TrimmedMean",
    "UPGrad",
]


class ConFIG(Aggregator):
    """Finds the update whose cosines with the rows are in the ratios of `pref_vector`, or equal."""

    def __init__(self, pref_vector: TensorLike | None = None) -> None:
        self.pref_vector = as_vector("pref_vector", pref_vector)

    def forward(self, matrix: Tensor) -> Tensor:
        preference = self._per_row("pref_vector", self.pref_vector, matrix.value)
        weights = self._solve("conflict_free", gram(prim.stop_gradient(matrix.value)), *preference)
        return wrap(combine_rows(weights, matrix.value))


class GradDrop(Aggregator):
    """Sums each column's entries of one sign, drawn at random.

    The sign is positive with the chance `f(p)`, where `p` is the positive entries' fraction of the
    column's absolute sum.

    The fraction `leak` of each row gets through whatever its sign.
    """

    def __init__(
        self, f: Callable[[Tensor], Tensor] | None = None, leak: TensorLike | None = None
    ) -> None:
        self.f = f
        self.leak = as_vector("GradDrop: leak", leak)

    def forward(self, matrix: Tensor) -> Tensor:
        given = self._per_row("leak", self.leak, matrix.value)
        leaks = given or [full(matrix.value.shape[:1], 0, float64)]
        leak = self._solve("given", w.finiteness([matrix.value]), *leaks).unsqueeze(1)
        purity = 0.5 * (1 + matrix.sum(0) / matrix.abs().sum(0))
        chance = purity if self.f is None else self.f(purity)
        draw = ops.rand_like(purity)
        kept = ((chance > draw) & (matrix > 0)) | ((chance < draw) & (matrix < 0))
        return ops.where(kept, matrix, leak * matrix).sum(0)


class TrimmedMean(Aggregator):
    """Averages each column without its `trim_number` largest and smallest entries."""

    def __init__(self, trim_number: int) -> None:
        require(trim_number >= 0, "TrimmedMean: trim_number must not be negative", trim_number)
        self.trim_number = trim_number

    def forward(self, matrix: Tensor) -> Tensor:
        rows = len(matrix)
        trim = self.trim_number
        require(rows > 2 * trim, f"TrimmedMean needs at least {2 * trim + 1} objectives", rows)
        window = np.pad(np.full(rows - 2 * trim, 1 / (rows - 2 * trim)), trim)
        weights = self._solve("given", w.finiteness([matrix.value]), window)
        return wrap(combine_rows(weights, ops.sort(matrix, axis=0).value))


class Mean(WeightedAggregator):
    """Averages the rows."""

    def __init__(self) -> None:
        super().__init__(w.MeanWeighting())


class Sum(WeightedAggregator):
    """Sums the rows."""

    def __init__(self) -> None:
        super().__init__(w.SumWeighting())


class Constant(WeightedAggregator):
    """Combines the rows with the given weights."""

    def __init__(self, weights: TensorLike) -> None:
        super().__init__(w.ConstantWeighting(weights))


class Random(WeightedAggregator):
    """Combines the rows by `RandomWeighting`."""

    def __init__(self) -> None:
        super().__init__(w.RandomWeighting())


class UPGrad(WeightedAggregator):
    """Combines the rows by `UPGradWeighting`."""

    def __init__(
        self, pref_vector: TensorLike | None = None, projector: w.QuadprogProjector | None = None
    ) -> None:
        super().__init__(w.UPGradWeighting(pref_vector, projector))


class DualProj(WeightedAggregator):
    """Combines the rows by `DualProjWeighting`."""

    def __init__(
        self, pref_vector: TensorLike | None = None, projector: w.QuadprogProjector | None = None
    ) -> None:
        super().__init__(w.DualProjWeighting(pref_vector, projector))


class MGDA(WeightedAggregator):
    """Combines the rows by `MGDAWeighting`."""

    def __init__(self, epsilon: float = 1e-3, max_iters: int = 100) -> None:
        super().__init__(w.MGDAWeighting(epsilon, max_iters))


class PCGrad(WeightedAggregator):
    """Combines the rows by `PCGradWeighting`."""

    def __init__(self) -> None:
        super().__init__(w.PCGradWeighting())


class GradVac(WeightedAggregator):
    """Combines the rows by `GradVacWeighting`."""

    def __init__(self, beta: float = 0.5, eps: float = 1e-8) -> None:
        super().__init__(w.GradVacWeighting(beta, eps))


class CAGrad(WeightedAggregator):
    """Combines the rows by `CAGradWeighting`."""

    def __init__(self, c: float, norm_eps: float = 1e-4) -> None:
        super().__init__(w.CAGradWeighting(c, norm_eps))


class IMTLG(WeightedAggregator):
    """Combines the rows by `IMTLGWeighting`."""

    def __init__(self) -> None:
        super().__init__(w.IMTLGWeighting())


class AlignedMTL(WeightedAggregator):
    """Combines the rows by `AlignedMTLWeighting`."""

    def __init__(self, pref_vector: TensorLike | None = None, scale_mode: str = "min") -> None:
        super().__init__(w.AlignedMTLWeighting(pref_vector, scale_mode))


class NashMTL(WeightedAggregator):
    """Combines the rows by `NashMTLWeighting`."""

    def __init__(
        self,
        n_tasks: int,
        max_norm: float = 1.0,
        update_weights_every: int = 1,
        optim_niter: int = 20,
    ) -> None:
        super().__init__(w.NashMTLWeighting(n_tasks, max_norm, update_weights_every, optim_niter))


class FairGrad(WeightedAggregator):
    """Combines the rows by `FairGradWeighting`."""

    def __init__(self, alpha: float, max_iters: int | None = None) -> None:
        super().__init__(w.FairGradWeighting(alpha, max_iters))


class Krum(WeightedAggregator):
    """Combines the rows by `KrumWeighting`."""

    def __init__(self, n_byzantine: int, n_selected: int = 1) -> None:
        super().__init__(w.KrumWeighting(n_byzantine, n_selected))


class PCD(WeightedAggregator):
    """Combines the rows by `PCDWeighting`."""

    def __init__(self, tau: TensorLike = 0.02, beta: float = 0.999, eps: float = 1e-8) -> None:
        super().__init__(w.PCDWeighting(tau, beta, eps))


class ExcessMTL(WeightedAggregator):
    """Combines the rows by `ExcessMTLWeighting`."""

    def __init__(self, robust_step_size: float = 1.0, n_warmup_steps: int = 0) -> None:
        super().__init__(w.ExcessMTLWeighting(robust_step_size, n_warmup_steps))
