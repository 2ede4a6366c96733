"""A dense estimate of the inverse Hessian, and the self-scaled Broyden update of it."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from framework.core.atomic import call_atomically
from framework.core.tensor import wrap
from framework.optimizer.checks import non_negative
from framework.optimizer.snapshots import read_array
from prim.dtypes import float64

VARIANTS = ("broyden", "ssbfgs", "bfgs")

# Updates wait as thin factors until there are this many, and then share one pass over the matrix.
_DELAYED_UPDATES = 32
# BFGS's share of the "broyden" update is this over the size, and DFP has the rest. DFP enlarges the
# estimate less, so the scaling does more of that, and also reaches directions not yet explored.
_BFGS_WEIGHT = 5


class _Product(NamedTuple):
    """A gradient, and its product with the dense part of the estimate."""

    gradient: np.ndarray
    dense: np.ndarray


class _Delayed(NamedTuple):
    """The estimate is `scale * (dense + vectors.T * signs @ vectors)`."""

    scale: float
    vectors: np.ndarray
    signs: np.ndarray


class InverseHessian:
    """A symmetric matrix that costs one pass over a triangle for each iteration.

    Its arithmetic is on the host. SciPy is imported late, because it is slow to load.
    """

    _last: _Product | None = None

    def __init__(self, size: int, scale: float) -> None:
        # Only the lower triangle counts. In any other order, SciPy would copy it for each call.
        self._dense = np.eye(size, order="F")
        self._delayed = _Delayed(scale, np.zeros((0, size)), np.zeros(0))

    def times(self, gradient: np.ndarray) -> np.ndarray:
        """Multiply by a vector."""
        return self._with_delayed(gradient, self._times_dense(gradient))

    def update(
        self, s: np.ndarray, step: float, old: np.ndarray, new: np.ndarray, variant: str
    ) -> None:
        """Learn from the move `s = -step * H @ old`, which led from the gradient `old` to `new`."""
        y = new - old
        # One product is kept. The last direction left `old`'s, and the next needs `new`'s.
        dense_old = self._times_dense(old)
        dense_new = self._times_dense(new)
        u = self._with_delayed(y, dense_new - dense_old)
        sy = s @ y
        yu = y @ u
        if not (sy > 0 and yu > 0):
            return
        tau = 1.0 if variant == "bfgs" else min(1.0, sy / (-step * (s @ old)))
        phi = min(1.0, _BFGS_WEIGHT / len(s)) if variant == "broyden" else 1.0
        # The textbook's H / tau + (three outer products). Completing the square leaves one product
        # to add and one to take away, which fold at half the cost.
        h = yu / sy
        pivot = tau + phi * h
        added = np.sqrt(pivot / sy) * (s - phi / pivot * u)
        removed = np.sqrt((1 - phi + phi * phi * h / pivot) / yu) * u
        scale, vectors, signs = self._delayed
        pair = np.array([added, removed]) / math.sqrt(scale)
        if not (tau > 0 and np.isfinite(pair).all()):
            return
        vectors = np.concatenate([vectors, pair])
        self._delayed = _Delayed(float(scale / tau), vectors, np.append(signs, [1.0, -1.0]))
        if len(vectors) >= 2 * _DELAYED_UPDATES:
            self._fold()

    def _times_dense(self, gradient: np.ndarray) -> np.ndarray:
        from scipy.linalg.blas import dsymv

        if self._last is None or not np.array_equal(self._last.gradient, gradient):
            self._last = _Product(gradient, dsymv(1.0, self._dense, gradient, lower=True))
        return self._last.dense

    def _with_delayed(self, vector: np.ndarray, dense: np.ndarray) -> np.ndarray:
        """Finish a product with `vector`, from that of the dense part."""
        scale, vectors, signs = self._delayed
        return scale * (dense + (signs * (vectors @ vector)) @ vectors)

    def _fold(self) -> None:
        from scipy.linalg.blas import dsyrk

        self._last = None
        scale, vectors, signs = self._delayed
        in_place = partial(dsyrk, c=self._dense, lower=True, overwrite_c=True)
        call_atomically(
            [
                (in_place, -scale, vectors[signs < 0].T, scale),
                (in_place, scale, vectors[signs > 0].T, 1.0),
                (setattr, self, "_delayed", _Delayed(1.0, vectors[:0], signs[:0])),
            ]
        )

    def store(self) -> dict[str, Any]:
        """Copy the estimate into plain data and tensors."""
        from scipy.linalg.lapack import dtrttp

        scale, vectors, signs = self._delayed
        triangle, _ = dtrttp(self._dense, uplo="L")
        arrays = {"triangle": triangle, "vectors": vectors, "signs": signs}
        return {"scale": scale} | {name: wrap(array) for name, array in arrays.items()}

    @classmethod
    def read(cls, saved: Mapping[str, Any], size: int) -> Self:
        """Rebuild what `store` gave, refusing any other size."""
        from scipy.linalg.lapack import dtpttr

        def array(name: str, *shape: int) -> np.ndarray:
            return read_array(f"state['inverse_hessian'][{name!r}]", saved[name], shape, float64)

        estimate = object.__new__(cls)
        triangle = array("triangle", size * (size + 1) // 2)
        estimate._dense, _ = dtpttr(size, triangle, uplo="L")
        rows = len(saved["signs"])
        scale = non_negative("scale", saved["scale"])
        estimate._delayed = _Delayed(scale, array("vectors", rows, size), array("signs", rows))
        return estimate
