"""Each distribution over one number, against SciPy and in every mode."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pytest
from scipy import integrate, stats

import framework as fw
from framework import distribution as D


class Family(NamedTuple):
    kind: Any
    reference: Any
    # Each parameter of two distributions. With several, the first is a column, which broadcasts.
    parameters: list

    @property
    def arrays(self):
        first, *rest = map(np.array, self.parameters)
        return [first[:, None] if rest else first, *rest]

    @property
    def is_discrete(self):
        return hasattr(self.reference(*self.arrays), "pmf")

    def make(self, dtype="float64"):
        return self.kind(*(fw.to_tensor(x, dtype) for x in self.arrays))


LOC = [-1.0, 0.5]
SCALE = [0.6, 2.0]
PROBS = [0.3, 0.85]
FAMILIES = [
    Family(D.Normal, stats.norm, [LOC, SCALE]),
    Family(D.Laplace, stats.laplace, [LOC, SCALE]),
    Family(D.Cauchy, stats.cauchy, [LOC, SCALE]),
    Family(D.Gumbel, stats.gumbel_r, [LOC, SCALE]),
    Family(D.LogNormal, lambda m, s: stats.lognorm(s, scale=np.exp(m)), [LOC, SCALE]),
    Family(D.Uniform, lambda a, b: stats.uniform(a, b - a), [[0.5, -1.0], [2.0, 3.0]]),
    Family(D.Exponential, lambda rate: stats.expon(scale=1 / rate), [SCALE]),
    Family(D.Gamma, lambda a, rate: stats.gamma(a, scale=1 / rate), [[0.7, 3.0], SCALE]),
    Family(D.Chi2, stats.chi2, [[2.5, 7.0]]),
    Family(D.Beta, stats.beta, [[0.7, 3.0], [2.0, 1.5]]),
    Family(D.StudentT, stats.t, [[2.5, 9.0], LOC, SCALE]),
    Family(D.Bernoulli, stats.bernoulli, [PROBS]),
    Family(D.Geometric, lambda p: stats.geom(p, loc=-1), [PROBS]),
    Family(D.Poisson, stats.poisson, [[0.7, 20.0]]),
    Family(D.Binomial, stats.binom, [[5.0, 12.0], PROBS]),
]


def each(keep=lambda family: True):
    kept = list(filter(keep, FAMILIES))
    return pytest.mark.parametrize("family", kept, ids=lambda family: family.kind.__name__)


def has_kl(family):
    return family.kind not in (D.Gumbel, D.StudentT)


def close(found, expected, rtol=1e-11):
    assert found.shape == list(np.shape(expected))
    np.testing.assert_allclose(found.numpy(), expected, rtol=rtol)


def log_density(reference, x):
    return reference.logpmf(x) if hasattr(reference, "pmf") else reference.logpdf(x)


def typical_points(family):
    fractions = np.array([0.1, 0.45, 0.9]).reshape(-1, *[1] * family.arrays[0].ndim)
    return family.reference(*family.arrays).ppf(fractions)


@each()
def test_densities_and_moments_match_scipy(family):
    ours = family.make()
    reference = family.reference(*family.arrays)
    x = typical_points(family)
    assert (ours.batch_shape, ours.event_shape) == (x.shape[1:], ())
    close(ours.log_prob(fw.to_tensor(x)), log_density(reference, x))
    close(ours.prob(x), np.exp(log_density(reference, x)))
    close(ours.entropy(), reference.entropy())
    if family.kind is not D.Cauchy:
        close(ours.mean, reference.mean())
        close(ours.variance, reference.var())
        close(ours.stddev, reference.std())
    if hasattr(ours, "cdf"):
        close(ours.cdf(x), reference.cdf(x))
        close(ours.cdf(-3.0), reference.cdf(-3.0))
    if hasattr(ours, "icdf"):
        close(ours.icdf(reference.cdf(x)), x)
    if family.kind is not D.Bernoulli:
        close(ours.log_prob(-3.0), log_density(reference, -3.0))


@each()
def test_samples_follow_the_distribution(family):
    fw.seed(0)
    count = 4000
    ours = family.make("float32")
    samples = ours.sample([count // 2, 2])
    assert (samples.shape, samples.dtype) == ([count // 2, 2, *ours.batch_shape], fw.float32)
    assert ours.sample().shape == list(ours.batch_shape)
    points = typical_points(family)
    draws = samples.numpy().reshape(count, 1, *ours.batch_shape)
    # Five standard errors of a fraction.
    expected = family.reference(*family.arrays).cdf(points)
    np.testing.assert_allclose((draws <= points).mean(0), expected, atol=2.5 / count**0.5)
    ranks = stats.rankdata(draws.reshape(count, -1), axis=0)
    assert abs(np.corrcoef(ranks.T)[0, 1:]).max() < 5 / count**0.5


@each(has_kl)
def test_kl_divergence_matches_its_definition(family):
    first, second = zip(*family.parameters, strict=True)
    p = family.reference(*first)
    q = family.reference(*second)

    def term(x):
        density = np.exp(log_density(p, x))
        return density * (log_density(p, x) - log_density(q, x)) if np.any(density) else 0.0

    low, high = p.support()
    if family.is_discrete:
        expected = term(np.arange(min(high, 120) + 1)).sum()
    else:
        edges = np.clip([low, -1, 0.5, high], low, high)
        pieces = [(a, b) for a, b in pairwise(edges) if a < b]
        expected = sum(integrate.quad(term, a, b, epsabs=1e-11)[0] for a, b in pieces)
    ours = [family.kind(*map(np.array, parameters)) for parameters in (first, second)]
    close(D.kl_divergence(*ours), expected, rtol=1e-8)


@each()
def test_derivatives_in_every_mode(family):
    x = typical_points(family)[1] if family.kind is not D.Uniform else np.ones((2, 2))

    def everything(*parameters):
        ours = family.kind(*parameters)
        total = ours.log_prob(x) + ours.entropy()
        return total + ours.kl_divergence(other) if has_kl(family) else total

    shifts = {D.Uniform: [-1, 1], D.Binomial: [1, 0.1]}.get(family.kind, [0.1] * 3)
    other = family.kind(*(a + shift for a, shift in zip(family.arrays, shifts, strict=False)))
    fw.testing.check_vjp(
        everything, family.arrays, argnums=1 if family.kind is D.Binomial else None
    )


@each(lambda family: not family.is_discrete)
def test_reparameterised_samples_carry_the_right_gradient(family):
    def draw(arrays):
        fw.seed(3)
        parameters = [fw.to_tensor(x, stop_gradient=False) for x in arrays]
        return family.kind(*parameters).rsample([2]).sum(), parameters

    gradients = fw.grad(*draw(family.arrays))
    for k, gradient in enumerate(gradients):
        up, down = (
            draw([x + step * (j == k) for j, x in enumerate(family.arrays)])[0].item()
            for step in (1e-6, -1e-6)
        )
        assert gradient.sum().item() == pytest.approx((up - down) / 2e-6, rel=1e-6)
    # Paddle lets gradients through `sample` for just these.
    plain = family.kind(*draw(family.arrays)[1]).sample()
    assert plain.stop_gradient == (family.kind not in (D.Normal, D.Uniform, D.LogNormal))


@each()
def test_every_mode_makes_the_same_fresh_draws(family):
    def draw(*parameters):
        ours = family.kind(*parameters)
        samples = ours.sample([8])
        return samples + ours.log_prob(samples) + ours.entropy()

    program = fw.static.Program()
    feeds = {str(k): x for k, x in enumerate(family.arrays)}
    with fw.static.program_guard(program):
        result = draw(*(fw.static.data(k, [None, *x.shape[1:]], x.dtype) for k, x in feeds.items()))
    tensors = list(map(fw.to_tensor, family.arrays))
    compiled = fw.jit.to_static(draw, full_graph=True)
    found = []
    for run in (
        lambda: draw(*tensors).numpy(),
        lambda: fw.static.Executor().run(program, feeds, [result])[0],
        lambda: compiled(*tensors).numpy(),
        fw.jit.auto_compile()(lambda: draw(*tensors).numpy()),
    ):
        fw.seed(5)
        found.append([run() for _ in range(3)])
    assert not np.array_equal(found[0][0], found[0][1])
    np.testing.assert_allclose(found[1:], [found[0]] * 3, rtol=1e-10)


@each(lambda family: family.kind is not D.Uniform)
def test_a_negative_parameter_is_refused_by_name(family):
    *others, last = family.arrays
    with pytest.raises(ValueError, match=family.kind.__name__):
        family.kind(*others, fw.to_tensor(-last, stop_gradient=False))


@pytest.mark.parametrize("kind", [D.Normal, D.Uniform])
def test_numbers_lists_and_arrays_as_parameters(kind):
    assert (kind(0, 1).sample([3]).shape, kind(0, 1).sample().dtype) == ([3], fw.float32)
    assert kind(0.0, [1.0, 2.0]).entropy().dtype == fw.float32
    wide = kind(np.zeros((3, 1)), [0.1, 2.0])
    assert (wide.batch_shape, wide.sample([4]).shape) == ((3, 2), [4, 3, 2])
    assert wide.log_prob(fw.to_tensor(0.05)).dtype == fw.float64
    assert (wide.scale if kind is D.Normal else wide.high).tolist() == [[0.1, 2.0]] * 3
    with pytest.raises(ValueError, match="do not broadcast"):
        kind([0.0, 1.0], [1.0, 2.0, 3.0])
    with pytest.raises(TypeError, match="list of sizes"):
        wide.sample(4)


@pytest.mark.parametrize("kind", [D.Normal, D.Uniform])
def test_a_seed_fixes_the_draw_and_leaves_the_stream(kind):
    state = fw.get_rng_state()
    first, again, other = (kind(0, 1).sample([3], seed).tolist() for seed in (7, 7, 8))
    assert first == again != other
    assert fw.get_rng_state() == state


def test_a_distribution_follows_a_parameter_through_training():
    loc = fw.to_tensor([0.0], stop_gradient=False)
    normal = D.Normal(loc, 1.0)
    optimizer = fw.optimizer.SGD(0.5, [loc])
    for _ in range(2):
        (-normal.log_prob(4.0)).backward()
        optimizer.step()
        optimizer.clear_grad()
    assert normal.mean.tolist() == [3.0]


def test_uniform_has_no_density_at_its_ends():
    assert D.Uniform(1.0, 3.0).probs([0.0, 1.0, 2.0, 3.0]).tolist() == [0, 0, 0.5, 0]
    assert D.kl_divergence(D.Uniform(0.0, 2.0), D.Uniform(1.0, 5.0)).item() == np.inf


@pytest.mark.parametrize("kind", [D.Laplace, D.Cauchy, D.Gumbel])
def test_the_most_extreme_uniform_draws_stay_finite_and_on_their_side(kind):
    low, high = kind(0.0, 1.0).icdf([2.0**-25, 1 - 2.0**-24]).tolist()
    assert -np.inf < low < -2 < 2 < high < np.inf


def test_laplace_is_smooth_at_its_centre_where_it_should_be():
    loc = fw.to_tensor(0.0, "float64", stop_gradient=False)
    assert fw.grad(D.Laplace(loc, 2.0).cdf(0.0), loc)[0].item() == -0.25
    divergence = D.Laplace(loc, 2.0).kl_divergence(D.Laplace(0.0, 2.0))
    (slope,) = fw.grad(divergence, loc, create_graph=True)
    assert fw.grad(slope, loc)[0].item() == 0.25


def test_relaxed_bernoulli_draws_are_logistic():
    fw.seed(0)
    draws = D.Bernoulli(0.2).rsample([4000], temperature=0.5).numpy()
    assert stats.kstest(draws, stats.logistic(np.log(0.25) / 0.5, 1 / 0.5).cdf).pvalue > 1e-3


@pytest.mark.parametrize("size", [70, 1000, 100_000])
def test_wide_sums_over_counts_keep_their_digits(size):
    counts = np.arange(2 * size + 200)
    for ours, reference in (
        (D.Poisson(np.array(float(size))), stats.poisson(size)),
        (D.Binomial(size, np.array(0.25)), stats.binom(size, 0.25)),
    ):
        close(ours.entropy(), stats.entropy(reference.pmf(counts)), rtol=1e-10)
    single = D.Poisson(float(size)).log_prob(float(size))
    close(single, [stats.poisson(size).logpmf(size)], rtol=1e-6)


def test_certain_outcomes_have_no_entropy():
    for ours in (D.Poisson([0.0]), D.Binomial(3, [0.0, 1.0]), D.Geometric([1.0])):
        assert not ours.entropy().numpy().any()
        assert not ours.log_prob(ours.sample()).numpy().any()
    assert D.Binomial(3, 0.5).kl_divergence(D.Binomial(2, 0.5)).item() == np.inf


def test_tiny_concentrations_give_usable_draws():
    fw.seed(0)
    for ours in (D.Beta(1e-3, 1e-3), D.Gamma(1e-3, 1.0), D.Dirichlet([1e-3] * 3)):
        assert ours.log_prob(ours.sample([200])).isfinite().all()


def test_moments_that_do_not_exist():
    ours = D.StudentT([0.5, 1.5], 3.0, 1.0)
    np.testing.assert_array_equal([ours.mean, ours.variance], [[np.nan, 3], [np.nan, np.inf]])
    with pytest.raises(ValueError, match="no variance"):
        _ = D.Cauchy(0.0, 1.0).stddev
