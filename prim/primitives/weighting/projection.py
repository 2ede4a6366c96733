"""Projection onto the dual cone of a Jacobian's rows, for many vectors at once."""

import numpy as np

# Below this many problems, solving each exactly is faster than iterating on all.
_FEW = 8
_ROUNDS = 20
_STEPS_IN_ROUND = 8


def minimise_above(matrix: np.ndarray, bounds: np.ndarray, tolerance: float) -> np.ndarray:
    """Find, for each column `u` of `bounds`, the `v >= u` that minimises `v @ matrix @ v`."""
    norms = np.sqrt(np.maximum(matrix.diagonal(), 0))
    norms[norms == 0] = 1
    unit = matrix / np.outer(norms, norms)
    floors = bounds * norms[:, None]
    # A solution scales with its bounds, so all the problems can be given one size.
    sizes = np.abs(floors).max(axis=0)
    sizes[sizes == 0] = 1
    floors /= sizes
    excess = np.zeros_like(floors)
    unsolved = np.ones(floors.shape[1], bool)
    if floors.shape[1] > _FEW:
        excess, unsolved = _iterate(unit, floors, tolerance)
    if unsolved.any():
        root = square_root(unit)
        for k in np.flatnonzero(unsolved):
            excess[:, k] = non_negative_fit(root, -root @ floors[:, k])
    return bounds + excess * sizes / norms[:, None]


def _iterate(
    matrix: np.ndarray, floors: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Run the modulus method, and return `v - u` and the columns that have not converged.

    The excess `|z| + z` and the gradient `shift * (|z| - z)` are non-negative and complementary for
    any `z`. Only the equation between them is left, and solved for `z` it is a contraction.
    """
    try:
        pivots = np.linalg.cholesky(matrix).diagonal()
    except np.linalg.LinAlgError:
        return np.zeros_like(floors), np.ones(floors.shape[1], bool)
    shift = np.exp(2 * np.log(pivots).mean())  # The geometric mean of the eigenvalues.
    identity = np.eye(len(matrix))
    contraction = 2 * shift * np.linalg.inv(matrix + shift * identity) - identity
    offset = 0.5 * (contraction @ floors - floors)
    z = offset
    size = np.empty_like(offset)
    for _ in range(_ROUNDS):
        for _ in range(_STEPS_IN_ROUND):
            previous = z
            z = contraction @ np.abs(z, out=size)
            z += offset
        unsolved = np.abs(z - previous).max(axis=0) > tolerance
        if not unsolved.any():
            break
    return np.abs(z) + z, unsolved


def square_root(matrix: np.ndarray) -> np.ndarray:
    """Find a matrix whose columns have these inner products. Negative eigenvalues count as 0."""
    values, vectors = np.linalg.eigh(matrix)
    return np.sqrt(np.maximum(values, 0))[:, None] * vectors.T


def non_negative_fit(columns: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Find the non-negative combination of the columns that is nearest to `target`."""
    from scipy.optimize import nnls

    # SciPy 1.15 goes wrong once it has as many columns in use as there are rows. Rows of zeros
    # keep it from that, and leave the problem as it is.
    rows, count = columns.shape
    spare = np.zeros((max(count + 1 - rows, 0), count))
    padded_target = np.concatenate([target, np.zeros(len(spare))])
    return nnls(np.concatenate([columns, spare]), padded_target, maxiter=100 * count)[0]
