"""The two-loop recursion against BFGS's own update of the inverse Hessian."""

import numpy as np
import pytest

from framework.optimizer.two_loop import descent_direction, make_pair


def inverse_hessian_times(vector, history):
    """Apply (I - s y'/c) H (I - y s'/c) + s s'/c, where H is that of the earlier pairs."""
    *earlier, (s, y, curvature) = history
    inner = vector - y * (s @ vector) / curvature
    inner = inverse_hessian_times(inner, earlier) if earlier else inner
    return inner - s * (y @ inner) / curvature + s * (s @ vector) / curvature


@pytest.mark.parametrize("length", [40, 12_345])
@pytest.mark.parametrize("count", [1, 10, 25, 61])
def test_short_and_long_vectors(length, count):
    rng = np.random.default_rng(0)
    diagonal, gradient = rng.uniform(0.5, 2, length), rng.normal(size=length)
    moves = rng.normal(size=(count, length))
    # Scaled so that the estimate starts from the identity.
    diagonal *= (moves[-1] ** 2 @ diagonal) / (moves[-1] ** 2 @ diagonal**2)
    history = [(s, diagonal * s, float(s**2 @ diagonal)) for s in moves]
    expected = -inverse_hessian_times(gradient, history)
    np.testing.assert_allclose(descent_direction(gradient, history), expected, atol=1e-12)


@pytest.mark.parametrize("count", [3, 45])
@pytest.mark.parametrize("dtypes", [["float32"], ["float64", "float32"]], ids=str)
def test_narrow_pairs_are_combined_in_float64(dtypes, count):
    rng = np.random.default_rng(0)
    diagonal, gradient = rng.uniform(0.5, 2, 300), rng.normal(size=300)
    moves = rng.normal(size=(count, 300))
    history = [make_pair(s, diagonal * s, dtypes[k % len(dtypes)]) for k, s in enumerate(moves)]
    wide = [(s.astype(float), y.astype(float)) for s, y, _ in history]
    s, y = wide[-1]
    # The pairs (s, c y) give 1 / c of the estimate that (s, y) give from c times the identity.
    c = (s @ y) / (y @ y)
    expected = -c * inverse_hessian_times(gradient, [(s, c * y, c * (s @ y)) for s, y in wide])
    np.testing.assert_allclose(descent_direction(gradient, history), expected, atol=1e-12)
