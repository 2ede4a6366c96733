"""Random subspaces of the parameters, onto which a Jacobian is cheap to project."""

import numpy as np

# So many rows stay in the cache between the passes of a projection.
_ROWS_AT_ONCE = 32


class Subspace:
    """An orthonormal basis, in which each of `size` parameters has a share in one vector alone.

    The parameters are dealt out at random, with random signs (a count sketch). With a `dimension`
    of `size`, it is the parameters' own basis.
    """

    def __init__(self, size: int, dimension: int, rng: np.random.Generator) -> None:
        self.size = size
        self.dimension = dimension
        self.is_whole = dimension == size
        self._order = np.arange(size) if self.is_whole else rng.permutation(size)
        dealt = np.arange(size) % dimension
        signs = np.ones(size) if self.is_whole else rng.choice([-1.0, 1.0], size)
        self._dealt_weights = signs / np.sqrt(np.bincount(dealt))[dealt]
        positions = np.argsort(self._order)
        # For each parameter, its basis vector and its element of that.
        self.vectors = dealt[positions]
        self.weights = self._dealt_weights[positions]

    def project(self, rows: np.ndarray) -> np.ndarray:
        """Give the coordinates of each row of a matrix."""
        if self.is_whole:
            return rows
        result = np.zeros((len(rows), self.dimension))
        for top in range(0, len(rows), _ROWS_AT_ONCE):
            some = slice(top, top + _ROWS_AT_ONCE)
            terms = rows[some].take(self._order, axis=1, mode="clip")  # It skips a bounds check.
            terms *= self._dealt_weights
            for left in range(0, self.size, self.dimension):
                part = terms[:, left : left + self.dimension]
                result[some, : part.shape[1]] += part
        return result

    def expand(self, coordinates: np.ndarray) -> np.ndarray:
        """Give the vector of parameters that has these coordinates."""
        return self.weights * coordinates[self.vectors]
