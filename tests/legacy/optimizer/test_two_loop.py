"""The two-loop recursion against BFGS's own update of the inverse Hessian."""

import numpy as np
import pytest

from framework.optimizer.two_loop import descent_direction


def inverse_hessian_times(vector, history):
    """Apply (I - s y'/c) H (I - y s'/c) + s s'/c, where H is that of the earlier pairs."""
    *earlier, (s, y, curvature) = history
    inner = vector - y * (s @ vector) / curvature
    inner = inverse_hessian_times(inner, earlier) if earlier else inner
    return inner - s * (y @ inner) / curvature + s * (s @ vector) / curvature


@pytest.mark.parametrize("length", [40, 12_345])
@pytest.mark.parametrize("count", [1, 10, 23])
def test_short_and_long_vectors(length, count):
    rng = np.random.default_rng(0)
    diagonal, gradient = rng.uniform(0.5, 2, length), rng.normal(size=length)
    moves = rng.normal(size=(count, length))
    # Scaled so that the estimate starts from the identity.
    diagonal *= (moves[-1] ** 2 @ diagonal) / (moves[-1] ** 2 @ diagonal**2)
    history = [(s, diagonal * s, float(s**2 @ diagonal)) for s in moves]
    expected = -inverse_hessian_times(gradient, history)
    np.testing.assert_allclose(descent_direction(gradient, history), expected, atol=1e-12)
