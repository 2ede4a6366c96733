"""The damped Gauss-Newton system at one point, in its primal or its dual form.

Both seek the move `m` that minimises `|r(w + m)|^2 + damping * |m|^2`. They hold it as some
*unknowns*, and correct those from the residuals at the move's end, with the Jacobian at its start.
SciPy is imported late, because it is slow to load.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from framework.compiler.backend import host_backend
from framework.optimizer.least_squares.jacobian import Jacobian

# A Jacobian of up to this size is kept. A larger one exists only in blocks of half of it.
_KEPT_BYTES = 64 * 2**20
# The random vectors by which the effective rank is estimated.
_PROBES = 2
# The columns that a QR factorisation takes at a time.
_PANEL = 48
# A damping under this share of the trace drowns in the rounding of a Gram matrix.
_GRAM_ROUNDING = 4e-15


class NormalEquations:
    """A Gram matrix, and its Cholesky factor for one damping. Only lower triangles count.

    `pullback(z)` gives `z @ J` for the Jacobian in all the parameters.

    Attributes:
        trace: That of the Gram matrix, which is the sum of the Jacobian's squares.
    """

    def __init__(self, jacobian: Jacobian, pullback: Callable[[np.ndarray], np.ndarray]) -> None:
        self._jacobian = jacobian
        self._pullback = pullback
        rows, columns = jacobian.shape
        self.side = min(rows, columns)
        self.damping = 0.0
        self._kept = jacobian.rows(0, rows) if 8 * rows * columns <= _KEPT_BYTES else None
        self._gram = np.zeros((self.side, self.side), order="F")
        self._factor = np.empty_like(self._gram)
        with host_backend().blas_threads(rows * columns * self.side // 2):
            self.trace = self._fill_gram()

    def factorise(self, damping: float) -> bool:
        """Use this damping from now on. Return False if it is too small to hide the rounding."""
        from scipy.linalg.lapack import dpotrf

        self.damping = damping
        self._factor[...] = self._gram
        self._factor[np.diag_indices(self.side)] += damping
        with host_backend().blas_threads(self.side**3 // 6):
            _, failure = dpotrf(self._factor, lower=True, clean=False, overwrite_a=True)
        return not failure

    def correction(self, unknowns: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Return what to add to the unknowns, given the residuals that their move led to."""
        from scipy.linalg.blas import dtrsv

        with host_backend().blas_threads(0):
            mismatch = self._right_side(residuals) + self.damping * unknowns
            halfway = dtrsv(self._factor, mismatch, lower=True)
            return -dtrsv(self._factor, halfway, lower=True, trans=True)

    def move(self, unknowns: np.ndarray) -> np.ndarray:
        """Return the change of the parameters for which the unknowns stand."""
        raise NotImplementedError

    def predicted_gain(self, unknowns: np.ndarray, residuals: np.ndarray) -> float:
        """Return the fall of the damped loss that the first correction gives a linear function."""
        raise NotImplementedError

    def effective_rank(self, rng: np.random.Generator) -> float:
        """Estimate how many eigenvalues of the Gram matrix exceed the damping."""
        from scipy.linalg.blas import dtrsv

        probes = rng.choice([-1.0, 1.0], (_PROBES, self.side))
        solved = np.array([dtrsv(self._factor, probe, lower=True) for probe in probes])
        return self.side - float(np.sum(self.damping * solved * solved)) / _PROBES

    def _fill_gram(self) -> float:
        """Compute the Gram matrix, and return its trace."""
        raise NotImplementedError

    def _right_side(self, residuals: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _blocks(self, stop: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the Jacobian's rows up to `stop`, which ends a block, with their positions."""
        if self._kept is not None:
            yield from [(slice(0, stop), self._kept)] if stop else ()
            return
        height = max(1, _KEPT_BYTES // (16 * self._jacobian.shape[1]))
        for top in range(0, stop, height):
            bottom = min(top + height, stop)
            yield slice(top, bottom), self._jacobian.rows(top, bottom)

    def _times_jacobian(self, vector: np.ndarray) -> np.ndarray:
        if self._kept is not None:
            return vector @ self._kept
        return self._jacobian.subspace.project(self._pullback(vector)[None])[0]


class _Primal(NormalEquations):
    """`J.T @ J`, where the unknowns are the move's coordinates."""

    def move(self, unknowns: np.ndarray) -> np.ndarray:
        return self._jacobian.subspace.expand(unknowns)

    def predicted_gain(self, unknowns: np.ndarray, residuals: np.ndarray) -> float:
        from scipy.linalg.blas import dtrmv

        # The gain is -unknowns @ J.T @ r, and the factor gives that with no pass over J.
        with host_backend().blas_threads(0):
            root = dtrmv(self._factor, unknowns, lower=True, trans=True)
        return float(root @ root)

    def _fill_gram(self) -> float:
        from scipy.linalg.blas import dsyrk

        for _, block in self._blocks(self._jacobian.shape[0]):
            dsyrk(1.0, block.T, beta=1.0, c=self._gram, lower=True, overwrite_c=True)
        return float(self._gram.trace())

    def _right_side(self, residuals: np.ndarray) -> np.ndarray:
        return self._times_jacobian(residuals)


class _PrimalByQR(_Primal):
    """The primal form, with `J.T @ J` held as the `R` of `J = Q @ R`.

    That costs about three times as much, but the product would round a very small damping away.
    """

    def factorise(self, damping: float) -> bool:
        from scipy.linalg.lapack import dtpqrt

        self.damping = damping
        root = np.eye(self.side, order="F") * math.sqrt(damping)
        with host_backend().blas_threads(self.side**3 // 3):
            upper, *_ = dtpqrt(self.side, self._panel, self._gram, root, overwrite_b=True)
        self._factor[...] = upper.T
        return True

    def _fill_gram(self) -> float:
        from scipy.linalg.lapack import dtpqrt

        self._panel = min(_PANEL, self.side)
        for _, block in self._blocks(self._jacobian.shape[0]):
            dtpqrt(0, self._panel, self._gram, block, overwrite_a=True)
        return float(np.einsum("ij,ij", self._gram, self._gram))


class _Dual(NormalEquations):
    """`J @ J.T`, where the move is the unknowns' combination of the Jacobian's rows."""

    def move(self, unknowns: np.ndarray) -> np.ndarray:
        with host_backend().blas_threads(0):
            return self._jacobian.subspace.expand(self._times_jacobian(unknowns))

    def predicted_gain(self, unknowns: np.ndarray, residuals: np.ndarray) -> float:
        from scipy.linalg.blas import dsymv

        with host_backend().blas_threads(0):
            return -float(unknowns @ dsymv(1.0, self._gram, residuals, lower=True))

    def _fill_gram(self) -> float:
        from scipy.linalg.blas import dgemm, dsyrk

        for rows, block in self._blocks(self.side):
            self._gram[rows, rows] = dsyrk(1.0, block.T, trans=True, lower=True)
            for columns, earlier in self._blocks(rows.start):
                self._gram[rows, columns] = dgemm(1.0, block.T, earlier.T, trans_a=True)
        return float(self._gram.trace())

    def _right_side(self, residuals: np.ndarray) -> np.ndarray:
        return residuals


def normal_equations(
    jacobian: Jacobian, pullback: Callable[[np.ndarray], np.ndarray], relative_damping: float
) -> NormalEquations:
    """Build the form with the smaller matrix, for a damping of about this share of its trace."""
    rows, columns = jacobian.shape
    if rows < columns:
        return _Dual(jacobian, pullback)
    return (_PrimalByQR if relative_damping < _GRAM_ROUNDING else _Primal)(jacobian, pullback)
