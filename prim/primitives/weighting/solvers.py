"""Finds each weighting's weights, in float64.

The names of the solvers and of their options are attributes of `solve_weights`, and so part of the
file format. A solver with state takes it last and returns it second.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np

from prim.primitives.weighting.projection import minimise_above, non_negative_fit, square_root

Array: TypeAlias = np.ndarray


class Gramian(NamedTuple):
    """The matrix, and the relative rounding error of the dtype that it was computed in."""

    matrix: Array
    eps: float

    @staticmethod
    def of(matrix: Array) -> Gramian:
        return Gramian(np.asarray(matrix, np.float64), float(np.finfo(matrix.dtype).eps))

    @property
    def rows(self) -> int:
        return len(self.matrix)

    @property
    def norms(self) -> Array:
        return np.sqrt(np.maximum(self.matrix.diagonal(), 0))

    @property
    def inverse_norms(self) -> Array:
        """The reciprocals of the rows' norms, with zero for a zero row."""
        return np.divide(1, self.norms, out=np.zeros(self.rows), where=self.norms > 0)

    @property
    def cosines(self) -> Array:
        return self.matrix * self.inverse_norms * self.inverse_norms[:, None]

    def normalised(self, norm_eps: float) -> Array:
        trace = self.matrix.trace()
        return (
            self.matrix / trace if trace >= norm_eps and trace > 0 else np.zeros_like(self.matrix)
        )

    def uniform(self) -> Array:
        return np.full(self.rows, 1 / self.rows)

    def spectrum(self, matrix: Array) -> tuple[Array, Array]:
        """Return the rising eigenvalues that are more than rounding, and their eigenvectors."""
        values, vectors = np.linalg.eigh(matrix)
        kept = values > max(values[-1], 0) * self.rows * self.eps
        return values[kept], vectors[:, kept]

    def least_squares(self, matrix: Array, target: Array) -> Array:
        values, vectors = self.spectrum(matrix)
        return vectors @ (target @ vectors / values)


def given(g: Gramian, weights: Array | None = None) -> Array:
    """Return weights that do not depend on the matrix, which the op still checks for NaN."""
    return g.uniform() if weights is None else weights


def dual_cone(
    g: Gramian, preference: Array | None = None, *, each: bool, norm_eps: float, reg_eps: float
) -> Array:
    """Project the weighted rows onto their dual cone: `each` alone, or their sum."""
    u = given(g, preference)
    regularised = g.normalised(norm_eps) + reg_eps * np.eye(g.rows)
    bounds = np.diag(u) if each else u[:, None]
    tolerance = max(g.eps / 4, 1e-13)
    return minimise_above(regularised, bounds, tolerance).sum(axis=1)


def mgda(g: Gramian, *, epsilon: float, max_iters: int) -> Array:
    """Find the shortest vector in the rows' convex hull, by Frank-Wolfe steps."""
    weights = g.uniform()
    for _ in range(max_iters):
        products = g.matrix @ weights
        corner = products.argmin()
        mixed = products[corner]
        here = weights @ products
        there = g.matrix[corner, corner]
        if there <= mixed:
            step = 1.0
        elif here <= mixed:
            step = 0.0
        else:
            step = (here - mixed) / (here + there - 2 * mixed)
        weights *= 1 - step
        weights[corner] += step
        if step < epsilon:
            break
    return weights


def pcgrad(g: Gramian, shuffle: Array) -> Array:
    """Remove from each row its conflicts with the others, in the order that sorts `shuffle`."""
    rows = np.arange(g.rows)
    weights = np.eye(g.rows)
    for other in shuffle.argsort(axis=1).T:
        conflict = np.minimum((weights * g.matrix[other]).sum(axis=1), 0) * (other != rows)
        weights[rows, other] -= conflict * g.inverse_norms[other] ** 2
    return weights.sum(axis=0)


def gradvac(
    g: Gramian, shuffle: Array, targets: Array, *, beta: float, eps: float
) -> tuple[Array, Array]:
    """Turn each row towards its target cosine with the others, and update the targets."""
    rows = np.arange(g.rows)
    weights = np.eye(g.rows)
    for other in shuffle.argsort(axis=1).T:
        products = weights @ g.matrix
        norms = g.norms[other]
        target = targets[rows, other]
        lengths = np.sqrt(np.maximum((products * weights).sum(axis=1), 0))
        cosine = np.clip(products[rows, other] / (lengths * norms + eps), -1, 1)
        sine = np.sqrt(1 - cosine**2)
        target_sine = np.sqrt(1 - target**2)
        step = lengths * (target * sine - cosine * target_sine) / (norms * target_sine + eps)
        weights[rows, other] += np.where((cosine < target) & (other != rows) & (norms > 0), step, 0)
        targets[rows, other] = (1 - beta) * target + beta * cosine
    return weights.sum(axis=0), targets


def cagrad(g: Gramian, *, c: float, norm_eps: float) -> Array:
    """Find the update near the mean that is best for the worst objective."""
    from scipy.optimize import brentq

    rows = square_root(g.normalised(norm_eps))
    u = g.uniform()
    mean = rows @ u
    radius = c * np.linalg.norm(mean)
    if radius == 0:
        return u if rows.any() else 0 * u

    # A norm s is the least of (s**2 / t + t) / 2 over t. For one t, the best point is the nearest
    # of a hull.
    def best(t: float) -> Array:
        corners = rows + t / radius * mean[:, None]
        fit = non_negative_fit(np.vstack([corners, np.ones(g.rows)]), np.eye(g.rows + 1)[-1])
        return fit / fit.sum()

    def gap(t: float) -> float:
        return float(np.linalg.norm(rows @ best(t))) - t

    smallest = max(norm_eps, 1e-12)
    if gap(smallest) <= 0:
        return 0 * u
    v = best(brentq(gap, smallest, 2.0))
    return u + radius * v / np.linalg.norm(rows @ v)


def imtlg(g: Gramian) -> Array:
    """Find weights that sum to 1 and give an update at the same angle to every row."""
    if len(g.spectrum(g.cosines)[0]) == np.count_nonzero(g.norms):
        # The same solution, but a short row is not mistaken for rounding.
        weights = g.least_squares(g.cosines, np.sign(g.norms)) * g.inverse_norms
    else:
        weights = g.least_squares(g.matrix, g.norms)
    total = weights.sum()
    return weights / total if abs(total) * g.norms.max() > g.rows * g.eps else np.zeros(g.rows)


def aligned(g: Gramian, preference: Array | None = None, *, scale_mode: str) -> Array:
    """Combine the rows after making their singular values equal."""
    u = given(g, preference)
    values, vectors = g.spectrum(g.matrix)
    if not len(values):
        return u
    scales = {"min": values[0], "median": values[(len(values) - 1) // 2], "rmse": values.mean()}
    scale = scales[scale_mode]
    return vectors @ (u @ vectors * np.sqrt(scale / values))


def conflict_free(g: Gramian, preference: Array | None = None) -> Array:
    """Find the update whose cosines with the rows are in the preferred ratios."""
    u = given(g, preference)
    direction = g.least_squares(g.cosines, u)
    cosines = g.cosines @ direction
    squared_length = direction @ cosines
    if squared_length <= g.eps * (u @ u):
        return np.zeros(g.rows)
    return direction * g.inverse_norms * (g.norms @ cosines / squared_length)


def _bargain(g: Gramian, alpha: float, iterations: int) -> tuple[Array, bool]:
    """Solve `G @ w == w ** (-1 / alpha)` for `w > 0` by damped Newton steps.

    Returns `w`, and whether it is a solution.
    """
    live = g.norms > 0
    matrix = g.matrix[np.ix_(live, live)]
    norms = g.norms[live]
    weights = g.uniform()
    w = norms ** (-2 * alpha / (1 + alpha))  # Exact for orthogonal rows.

    def residual(w: Array) -> Array:
        return matrix @ w - w ** (-1 / alpha)

    def magnitude(w: Array) -> Array:
        return np.abs(matrix) @ w + w ** (-1 / alpha)

    for _ in range(iterations):
        gradient = residual(w)
        # Rows that cancel have no solution: their weights grow until the sum is only rounding.
        rows_cancel = w @ matrix @ w < g.eps**0.75 * (norms @ w) ** 2
        if rows_cancel or np.abs(gradient / magnitude(w)).max() < 1e-14:
            break
        hessian = matrix + np.diag(w ** (-1 / alpha - 1) / alpha)
        scale = np.sqrt(hessian.diagonal())
        step = np.linalg.lstsq(hessian / np.outer(scale, scale), gradient / scale)[0] / scale
        # `residual` is the gradient of a convex function, which falls for as long as its derivative
        # along the step keeps its sign.
        trials = (w - step * 0.7**k for k in range(200))
        allowance = -1e-3 * (gradient @ step)
        positive = (trial for trial in trials if (trial > 0).all())
        better = next((trial for trial in positive if residual(trial) @ step >= allowance), None)
        if better is None:
            break
        w = better
    weights[live] = w
    return weights, bool(live.all() and np.abs(residual(w) * w ** (1 / alpha)).max() < 1e-4)


def fairgrad(g: Gramian, *, alpha: float, max_iters: int) -> Array:
    """Find the alpha-fair weights."""
    return _bargain(g, alpha, max_iters)[0] if alpha and g.norms.any() else g.uniform()


def nash(
    g: Gramian, state: Array, *, max_norm: float, every: int, iterations: int
) -> tuple[Array, Array]:
    """Find the Nash bargaining weights. The state is the number of calls and the last weights."""
    calls = state[0]
    weights = state[1:] if state[0] else np.ones(g.rows)
    if calls % every == 0 and g.norms.all():
        solution, found = _bargain(g, 1.0, iterations)
        weights = solution if found else weights
    length = np.sqrt(max(weights @ g.matrix @ weights, 0))
    clipping = max_norm / length if 0 < max_norm < length else 1
    return weights * clipping, np.append(calls + 1, weights)


def krum(g: Gramian, *, n_byzantine: int, n_selected: int) -> Array:
    """Average the rows that lie closest to their neighbours."""
    needed = max(n_byzantine + 3, n_selected)
    if g.rows < needed:
        raise ValueError(f"Krum needs at least {needed} objectives, but got {g.rows}.")
    squares = g.matrix.diagonal()
    distances = np.sqrt(np.maximum(squares + squares[:, None] - 2 * g.matrix, 0))
    scores = np.sort(distances, axis=1)[:, 1 : g.rows - n_byzantine - 1].sum(axis=1)
    return np.isin(np.arange(g.rows), scores.argsort(kind="stable")[:n_selected]) / n_selected


def pcd(g: Gramian, tau: Array, state: Array, *, beta: float, eps: float) -> tuple[Array, Array]:
    """Find the update nearest to row 0 that gives each other row a fraction `tau` of progress."""
    calls = state[0] + 1
    averages = beta * state[1:] + (1 - beta) * g.matrix.diagonal()
    # Rescaled rows, as multiples of unit ones.
    lengths = g.norms / np.sqrt(averages / (1 - beta**calls) + eps)
    d = np.eye(g.rows)[0] * lengths[0]
    if g.rows > 1:
        # The shortest step that meets linear bounds is a non-negative fit (Lawson and Hanson,
        # chapter 23).
        shortfall = tau * lengths[1:] - g.cosines[1:] @ d
        values, vectors = g.spectrum(g.cosines)
        # A zero row's column is only rounding, which the fit would use with a huge coefficient.
        columns = np.vstack([np.sqrt(values)[:, None] * vectors.T[:, 1:], shortfall])
        columns = columns * (g.norms[1:] > 0)
        fit = non_negative_fit(columns, np.eye(len(columns))[-1])
        feasibility = 1 - shortfall @ fit
        if feasibility > 100 * np.finfo(float).eps:
            d[1:] = fit / feasibility
    squared_length = d @ g.cosines @ d
    scale = g.norms[0] / np.sqrt(squared_length) if squared_length > g.rows * g.eps * (d @ d) else 0
    return d * g.inverse_norms * scale, np.append(calls, averages)


def excess(g: Gramian, state: Array, *, step: float, warm_up: int) -> tuple[Array, Array]:
    """Shift weight to the objectives of most excess risk, which is the one column of `g`."""
    risks = g.matrix[:, 0]
    calls = state[0]
    baseline, logits = state[1:].reshape(2, -1)
    if calls < warm_up:
        baseline = baseline + risks / warm_up
    elif calls == 0:
        baseline = risks
        logits = step * risks
    else:
        logits = logits + step * risks / (baseline + 1e-7)
    logits = logits - logits.max()
    return np.exp(logits) / np.exp(logits).sum(), np.concatenate([[calls + 1], baseline, logits])
