"""The stochastic Taylor estimator of the Laplacian."""

import numpy as np
import pytest

import framework as fw
from framework.func import grad, laplacian, vmap

# Every subset of these has a sum of its own.
POWERS = 2.0 ** np.arange(10)
X = np.random.default_rng(0).normal(size=(4000, 10))


def bowl(x):
    return (fw.to_tensor(POWERS) * x * x).sum() / 2 + x[0] * x[1]


def drawn(estimates, samples):
    sums = np.rint(np.asarray(estimates) * samples / 10).astype(int)
    np.testing.assert_allclose(estimates, sums * 10 / samples, rtol=1e-12)
    return sums[..., None] >> np.arange(10) & 1


def test_each_point_draws_distinct_axes_uniformly():
    fw.seed(0)
    axes = drawn(vmap(laplacian(bowl, samples=3))(fw.to_tensor(X)).numpy(), 3)
    assert (axes.sum(1) == 3).all()
    together = np.where(np.eye(10), 3 / 10, 3 * 2 / (10 * 9))
    np.testing.assert_allclose(axes.T @ axes / len(X), together, atol=0.03)


def test_points_may_share_their_axes_and_enough_samples_are_exact():
    x = fw.to_tensor(X[:5])
    assert len(set(vmap(laplacian(bowl, samples=3), randomness="same")(x).tolist())) == 1
    for samples in (10, 11):
        np.testing.assert_allclose(vmap(laplacian(bowl, samples=samples))(x).numpy(), 1023)


def test_the_draw_spans_several_arguments():
    estimate = laplacian(lambda a, b: bowl(fw.concat([a, b.flatten()])), (0, 1), samples=4)
    fw.seed(0)
    a, b = fw.to_tensor(X[0, :4]), fw.to_tensor(X[0, 4:].reshape(2, 3))
    axes = drawn([estimate(a, b).item() for _ in range(30)], 4)
    assert (axes.sum(1) == 4).all()
    assert axes.any(0).all()


def test_compiled_calls_draw_anew_and_differentiate_as_eager_ones_do():
    def loss(w, x):
        estimate = vmap(laplacian(lambda point: fw.tanh(point @ w).sum(), samples=4))
        return (estimate(x) * estimate(x)).mean()

    rng = np.random.default_rng(1)
    w, x = fw.to_tensor(rng.normal(size=(200, 6)) / 9), fw.to_tensor(rng.normal(size=(7, 200)))
    results = []
    for function in (grad(loss), fw.jit.to_static(grad(loss), full_graph=True)):
        fw.seed(1)
        results.append([function(w, x).numpy() for _ in range(2)])
    np.testing.assert_allclose(*results, rtol=1e-9, atol=1e-12)
    assert not np.allclose(*results[1])


@pytest.mark.parametrize("samples", [0, -1, 2.5, True])
def test_a_bad_count_is_refused(samples):
    with pytest.raises((TypeError, ValueError), match="samples"):
        laplacian(bowl, samples=samples)
