"""A dense estimate of the inverse Hessian, and Al-Baali's self-scaled Broyden update of it."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from framework.core.atomic import NativeCall, call_atomically
from framework.core.tensor import wrap
from framework.optimizer.checks import non_negative
from framework.optimizer.snapshots import read_array
from prim.dtypes import float64

VARIANTS = ("broyden", "ssbfgs", "bfgs")

# Updates wait as thin factors until there are this many, and then share one pass over the matrix.
_DELAYED_UPDATES = 32


class Product(NamedTuple):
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

    def __init__(self, size: int, scale: float) -> None:
        # Only the lower triangle counts. In any other order, SciPy would copy it for each call.
        self._dense = np.eye(size, order="F")
        self._delayed = _Delayed(scale, np.zeros((0, size)), np.zeros(0))

    def prepare(self, gradient: np.ndarray) -> Product:
        """Do the costly part of multiplying by `gradient`."""
        from scipy.linalg.blas import dsymv

        return Product(gradient, dsymv(1.0, self._dense, gradient, lower=True))

    def times(self, product: Product) -> np.ndarray:
        """Finish a product."""
        scale, vectors, signs = self._delayed
        return scale * (product.dense + (signs * (vectors @ product.gradient)) @ vectors)

    def update(
        self, s: np.ndarray, step: float, old: Product, new: Product, variant: str
    ) -> Product:
        """Learn from the move `s = -step * H @ old.gradient`. Return `new`, or what replaces it."""
        y = new.gradient - old.gradient
        u = self.times(Product(y, new.dense - old.dense))
        sy = s @ y
        yu = y @ u
        if not (sy > 0 and yu > 0):
            return new
        h = yu / sy
        tau, phi = _scaling(variant, -step * (s @ old.gradient) / sy, h, len(s))
        scale, vectors, signs = self._delayed
        # The textbook's H / tau + (three outer products), as a 2 x 2 form in `s` and `u`.
        cross = -phi * math.sqrt(h)
        form = np.array([[tau + phi * h, cross], [cross, phi - 1]]) / scale
        pair = np.array([s / math.sqrt(sy), u / math.sqrt(yu)])
        if not (0 < tau < math.inf and np.isfinite(form).all() and np.isfinite(pair).all()):
            return new
        # Along its own axes the form is two squares, which fold at half the cost.
        weights, axes = np.linalg.eigh(form)
        vectors = np.concatenate([vectors, (axes * np.sqrt(abs(weights))).T @ pair])
        self._delayed = _Delayed(float(scale / tau), vectors, np.append(signs, np.sign(weights)))
        if len(vectors) < 2 * _DELAYED_UPDATES:
            return new
        self._fold()
        return self.prepare(new.gradient)

    def _fold(self) -> None:
        from scipy.linalg.blas import dsyrk

        scale, vectors, signs = self._delayed
        in_place = partial(dsyrk, c=self._dense, lower=True, overwrite_c=True)
        calls: list[NativeCall] = []
        for sign in np.unique(signs):
            beta = 1.0 if calls else scale
            calls.append((in_place, sign * scale, vectors[signs == sign].T, beta))
        call_atomically(
            [*calls, (setattr, self, "_delayed", _Delayed(1.0, vectors[:0], signs[:0]))]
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


def _scaling(variant: str, b: float, h: float, size: int) -> tuple[float, float]:
    """Return `tau`, which divides the old estimate, and `phi`, which is 1 for BFGS and 0 for DFP.

    `b` and `h` are `s @ inv(H) @ s` and `y @ H @ y`, each over `s @ y`.
    """
    if variant == "bfgs":
        return 1.0, 1.0
    shrinkage = min(1.0, 1 / b)
    if variant == "ssbfgs" or size == 1:
        return shrinkage, 1.0
    a = max(b * h - 1, 1e-12)
    # This is h * (1 - sqrt(a / (1 + a))), without the cancellation.
    rho = min(1.0, h / (1 + a) / (1 + np.sqrt(a / (1 + a))))
    theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
    sigma = 1 + theta * a
    root = abs(sigma) ** (1 / (1 - size))
    tau = min(shrinkage * root, sigma) if theta <= 0 else shrinkage * min(root, 1 / theta)
    return tau, (1 - theta) / sigma
