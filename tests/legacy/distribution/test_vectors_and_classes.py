"""The distributions over vectors and classes, and the choice of a KL formula."""

import numpy as np
import pytest
from scipy import special, stats

import framework as fw
from framework import distribution as D

RNG = np.random.default_rng(0)
LOC = RNG.normal(size=(2, 3))
FACTOR = np.tril(RNG.uniform(-0.5, 0.5, size=(2, 3, 3))) + 1.5 * np.eye(3)
COVARIANCE = FACTOR @ FACTOR.transpose(0, 2, 1)
MATRICES = {
    "covariance_matrix": COVARIANCE,
    "precision_matrix": np.linalg.inv(COVARIANCE),
    "scale_tril": FACTOR,
}
WEIGHTS = np.array([[1.0, 2.0, 1.0], [0.5, 0.0, 1.5]])


def close(found, expected, rtol=1e-11):
    assert found.shape == list(np.shape(expected))
    np.testing.assert_allclose(found.numpy(), expected, rtol=rtol, atol=1e-14)


@pytest.mark.parametrize("given", MATRICES)
@pytest.mark.parametrize(("locs", "matrices"), [([0, 1], [0, 1]), (0, [0, 1]), ([0, 1], 0)])
def test_multivariate_normal_matches_scipy(given, locs, matrices):
    ours = D.MultivariateNormal(fw.to_tensor(LOC[locs]), **{given: MATRICES[given][matrices]})
    locs, matrices = np.broadcast_arrays(locs, matrices)
    references = list(map(stats.multivariate_normal, LOC[locs], COVARIANCE[matrices]))
    x = np.linspace(-2, 2, 12).reshape(4, 1, 3)
    assert (ours.batch_shape, ours.event_shape) == ((2,), (3,))
    close(ours.log_prob(x), np.transpose([reference.logpdf(x) for reference in references]))
    close(ours.entropy(), [reference.entropy() for reference in references])
    close(ours.mean, LOC[locs])
    close(ours.variance, COVARIANCE[matrices].diagonal(0, 1, 2))
    for name, matrix in MATRICES.items():
        close(getattr(ours, name), matrix[matrices])


def test_multivariate_normal_kl_divergence():
    p = D.MultivariateNormal(LOC, COVARIANCE)
    q = D.MultivariateNormal(LOC[1], COVARIANCE[1])
    ratio = np.linalg.solve(COVARIANCE[1], COVARIANCE[0])
    shift = LOC[0] - LOC[1]
    distance = shift @ np.linalg.solve(COVARIANCE[1], shift)
    close(
        D.kl_divergence(p, q),
        [(ratio.trace() - 3 + distance - np.log(np.linalg.det(ratio))) / 2, 0],
    )


@pytest.mark.parametrize("matrices", [0, [0, 1]])
def test_multivariate_normal_samples_have_its_moments(matrices):
    fw.seed(0)
    draws = D.MultivariateNormal(LOC, COVARIANCE[matrices]).sample([20_000]).numpy()
    for k, covariance in enumerate(np.broadcast_to(COVARIANCE[matrices], (2, 3, 3))):
        # Five standard errors.
        np.testing.assert_allclose(draws[:, k].mean(0), LOC[k], atol=0.07)
        np.testing.assert_allclose(np.cov(draws[:, k].T), covariance, atol=0.2)


@pytest.mark.parametrize("given", MATRICES)
def test_multivariate_normal_derivatives(given):
    other = D.MultivariateNormal(LOC[1], COVARIANCE[1])

    def everything(loc, factor, x):
        ours = D.MultivariateNormal(
            loc, **{given: factor if "tril" in given else factor @ factor.T}
        )
        return ours.log_prob(x) + ours.entropy() + ours.kl_divergence(other)

    fw.testing.check_vjp(everything, [LOC, FACTOR[0], LOC[::-1] + 1])


def test_multivariate_normal_draws_carry_gradients_only_when_asked():
    factor = fw.to_tensor(FACTOR[0], stop_gradient=False)
    ours = D.MultivariateNormal(np.zeros(3), scale_tril=factor)
    draw = ours.rsample()
    noise = np.linalg.solve(FACTOR[0], draw.numpy())
    close(fw.grad(draw.sum(), factor)[0], np.tril(np.tile(noise, (3, 1))))
    assert ours.sample().stop_gradient


def test_categorical_has_paddle_s_two_meanings_of_logits():
    ours = D.Categorical(WEIGHTS)
    softmax = special.softmax(WEIGHTS, -1)
    close(ours.entropy(), stats.entropy(softmax, axis=-1))
    divergence = stats.entropy(softmax, softmax[::-1], axis=-1)
    close(D.kl_divergence(ours, D.Categorical(WEIGHTS[::-1])), divergence[:, None])
    fw.seed(0)
    draws = ours.sample([2000, 2])
    assert (draws.shape, draws.dtype) == ([2000, 2, 2], fw.int64)
    np.testing.assert_allclose(np.eye(3)[draws.numpy()].mean((0, 1)), softmax, atol=0.04)

    close(ours.probs(fw.to_tensor([2, 0])), [[0.25, 0.25], [0.75, 0.25]])
    close(ours.log_prob([[1], [2]]), np.log([[0.5], [0.75]]))
    close(D.Categorical(WEIGHTS[0]).probs([[1], [2]]), [[0.5], [0.25]])
    close(D.Categorical(WEIGHTS[0]).prob(1), 0.5)
    with pytest.warns(UserWarning, match="negative"):
        D.Categorical(-WEIGHTS).log_prob([0])


def test_a_masked_class_is_never_drawn_and_leaves_gradients_finite():
    logits = fw.to_tensor([0.0, -np.inf, 0.0], stop_gradient=False)
    ours = D.Categorical(logits)
    assert set(ours.sample([100]).tolist()) == {0, 2}
    assert ours.sample().shape == []
    assert ours.entropy().item() == pytest.approx(np.log(2))
    np.testing.assert_allclose(fw.grad(ours.entropy(), logits)[0].numpy(), 0, atol=1e-7)


def test_categorical_derivatives():
    def everything(logits, others):
        ours = D.Categorical(logits)
        picked = ours.log_prob([[0], [2]]) + ours.kl_divergence(D.Categorical(others))
        return picked[:, 0] + ours.entropy()

    fw.testing.check_vjp(everything, [WEIGHTS + 1, LOC])


def test_dirichlet_matches_scipy():
    ours = D.Dirichlet(WEIGHTS + 0.5)
    references = list(map(stats.dirichlet, WEIGHTS + 0.5))
    x = np.array([0.2, 0.3, 0.5])
    close(ours.log_prob(x), [reference.logpdf(x) for reference in references])
    close(ours.entropy(), [reference.entropy() for reference in references])
    close(ours.mean, [reference.mean() for reference in references])
    close(ours.variance, [reference.var() for reference in references])
    fw.seed(0)
    assert stats.kstest(ours.sample([2000])[:, 0, 1].numpy(), stats.beta(2.5, 3).cdf).pvalue > 1e-3


def test_multinomial_matches_scipy():
    ours = D.Multinomial(6, WEIGHTS)
    references = [stats.multinomial(6, row / row.sum()) for row in WEIGHTS]
    for x in ([2, 0, 4], [1, 2, 3]):
        close(ours.log_prob(x), [reference.logpmf(x) for reference in references])
    close(ours.entropy(), [reference.entropy() for reference in references])
    close(ours.variance, [reference.cov().diagonal() for reference in references])
    fw.seed(0)
    draws = ours.sample([4000]).numpy()
    assert (draws.sum(-1) == 6).all()
    np.testing.assert_allclose(draws.mean(0), [r.mean() for r in references], atol=0.1)


@pytest.mark.parametrize(
    "make",
    [
        D.Categorical,
        D.Dirichlet,
        lambda x: D.Multinomial(4, x),
        lambda x: D.MultivariateNormal(x, COVARIANCE[0]),
        lambda x: D.MultivariateNormal(x, precision_matrix=fw.diag_embed(x)),
        lambda x: D.Independent(D.Normal(x, 1.0), 1),
    ],
)
def test_programs_and_compiled_functions_draw_as_eager_code_does(make):
    def draw(x):
        return make(x).sample([5]), make(x).entropy()

    program = fw.static.Program()
    with fw.static.program_guard(program):
        results = draw(fw.static.data("x", [None, 3], "float64"))
    x = fw.to_tensor(WEIGHTS + 1)
    fw.seed(2)
    expected = draw(x)
    for run in (
        lambda: fw.static.Executor().run(program, {"x": x}, list(results)),
        lambda: fw.jit.to_static(draw, full_graph=True)(x),
    ):
        fw.seed(2)
        for found, wanted in zip(run(), expected, strict=True):
            close(wanted, np.array(found))


def test_independent_normals_are_a_diagonal_multivariate_normal():
    scale = WEIGHTS + 1
    ours, other = (D.Independent(D.Normal(LOC * k, scale * k), 1) for k in (1, 2))
    full, full_other = (
        D.MultivariateNormal(LOC * k, scale_tril=scale[..., None] * k * np.eye(3)) for k in (1, 2)
    )
    assert (ours.batch_shape, ours.event_shape, ours.rsample([4]).shape) == ((2,), (3,), [4, 2, 3])
    close(ours.log_prob(WEIGHTS), full.log_prob(WEIGHTS).numpy())
    close(ours.entropy(), full.entropy().numpy())
    close(D.kl_divergence(ours, other), D.kl_divergence(full, full_other).numpy())


def test_the_nearest_kl_formula_wins():
    class Child(D.Normal):
        pass

    class Grandchild(Child):
        pass

    assert D.kl_divergence(Grandchild(2.0, 1.0), D.Normal(0.0, 1.0)).item() == 2

    @D.register_kl(Child, D.Normal)
    def tripled(p, q):
        return 3 * p.kl_divergence(q)

    assert D.kl_divergence(Grandchild(2.0, 1.0), Child(0.0, 1.0)).item() == 6
    assert D.kl_divergence(D.Normal(2.0, 1.0), Child(0.0, 1.0)).item() == 2


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: D.MultivariateNormal(LOC), ValueError, "exactly one"),
        (lambda: D.MultivariateNormal(LOC, COVARIANCE, COVARIANCE), ValueError, "exactly one"),
        (lambda: D.MultivariateNormal(LOC, np.eye(2)), ValueError, "square matrices"),
        (lambda: D.MultivariateNormal(LOC, np.ones(3)), ValueError, "square matrices"),
        (lambda: D.MultivariateNormal(LOC, -np.eye(3)), ValueError, "positive definite"),
        (lambda: D.MultivariateNormal(LOC, np.eye(3)).log_prob([0, 0]), ValueError, "event shape"),
        (lambda: D.Categorical(1.0), ValueError, "axis of classes"),
        (lambda: D.Categorical([1.0, 2.0]).probs([0.5]), TypeError, "integers"),
        (lambda: D.Categorical([1.0, 2.0]).probs([2]), IndexError, "2"),
        (lambda: D.Categorical([1, 2]).kl_divergence(D.Categorical([1])), ValueError, "classes"),
        (lambda: D.Independent(D.Normal([0.0], 1.0), 2), ValueError, "reinterpreted"),
        (lambda: D.Normal(0, 1).kl_divergence(D.Laplace(0, 1)), TypeError, "another Normal"),
        (lambda: D.kl_divergence(D.Normal(0, 1), D.Laplace(0, 1)), NotImplementedError, "register"),
        (lambda: D.register_kl(D.Normal, int), TypeError, "subclasses"),
        (lambda: D.Poisson(1.0).rsample(), NotImplementedError, "Poisson has no rsample"),
    ],
)
def test_bad_input_is_refused(act, error, message):
    with pytest.raises(error, match=message):
        act()
