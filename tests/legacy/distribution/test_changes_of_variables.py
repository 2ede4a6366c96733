"""Transforms against the Jacobians that autodiff gives, and their distributions against SciPy."""

import numpy as np
import pytest
from scipy import stats

import framework as fw
from framework import distribution as D

X = np.array([[0.3, 1.2, 0.7], [0.9, 0.4, 1.5]])
AFFINE = D.AffineTransform(np.array(1.0), np.array(-2.0))
ONE_TO_ONE = [
    AFFINE,
    D.ExpTransform(),
    D.PowerTransform(np.array([2.0, -0.5, 1.0])),
    D.SigmoidTransform(),
    D.TanhTransform(),
    D.StickBreakingTransform(),
    D.ReshapeTransform([3], [1, 3]),
    D.IndependentTransform(AFFINE, 1),
    D.StackTransform([AFFINE, D.ExpTransform()]),
    D.ChainTransform(
        [AFFINE, D.ReshapeTransform([3], [3, 1]), D.TanhTransform(), D.ReshapeTransform([1], [])]
    ),
]


@pytest.mark.parametrize("transform", ONE_TO_ONE, ids=lambda x: type(x).__name__)
def test_inverse_shapes_and_log_determinant(transform):
    y = transform(X)
    assert (transform.forward_shape(X.shape), transform.inverse_shape(y.shape)) == (
        y.shape,
        X.shape,
    )
    np.testing.assert_allclose(transform.inverse(y).numpy(), X, rtol=1e-12)

    def free_results(flat):
        # The last share is fixed by the others.
        return transform(flat.reshape(X.shape)).reshape([2, -1])[:, :3].flatten()

    _, expected = np.linalg.slogdet(fw.func.jacrev(free_results)(fw.to_tensor(X.ravel())).numpy())
    whole = D.ChainTransform([D.ReshapeTransform(X.shape, X.shape), transform])
    assert whole.forward_log_det_jacobian(X).item() == pytest.approx(expected, abs=1e-12)
    assert whole.inverse_log_det_jacobian(y).item() == pytest.approx(-expected, abs=1e-11)


def test_many_to_one_transforms_have_no_determinant():
    assert [x.item() for x in D.AbsTransform().inverse(2.0)] == [-2, 2]
    np.testing.assert_allclose(D.SoftmaxTransform()(np.log([[1.0, 3.0]])).numpy(), [[0.25, 0.75]])
    for transform in (D.AbsTransform(), D.SoftmaxTransform()):
        with pytest.raises(NotImplementedError, match="one-to-one"):
            transform(D.Normal(X, 1.0)).log_prob(X)


def test_zeros_break_a_stick_evenly():
    np.testing.assert_allclose(D.StickBreakingTransform()(np.zeros(3)).numpy(), [0.25] * 4)


def test_the_slope_of_a_saturated_tanh_stays_finite():
    found = D.TanhTransform().forward_log_det_jacobian([-50.0, 50.0])
    np.testing.assert_allclose(found.numpy(), np.log(4) - 100, rtol=1e-6)


def test_a_transformed_normal_is_log_normal_with_a_draw_for_each_entry():
    loc = np.array([0.0, 1.0, -1.0])
    transforms = [D.AffineTransform(loc, np.array(0.5)), D.ExpTransform()]
    ours = D.TransformedDistribution(D.Normal(np.array(0.0), 1.0), transforms)
    expected = stats.lognorm(0.5, scale=np.exp(loc)).logpdf(X)
    np.testing.assert_allclose(ours.log_prob(X).numpy(), expected, rtol=1e-12)
    fw.seed(0)
    noise = (np.log(ours.sample([1000]).numpy()) - loc) / 0.5
    np.testing.assert_allclose(np.cov(noise.T), np.eye(3), atol=0.2)


def test_a_constant_slope_counts_for_each_element_of_an_event():
    ours = AFFINE(D.MultivariateNormal(np.zeros(3), np.eye(3)))
    expected = stats.multivariate_normal(np.ones(3), 4 * np.eye(3)).logpdf(X)
    np.testing.assert_allclose(ours.log_prob(X).numpy(), expected, rtol=1e-12)


def test_derivatives_of_a_transformed_density():
    def log_prob(loc, scale):
        chain = D.AffineTransform(loc, scale)(D.StickBreakingTransform())
        return chain(D.Normal(np.zeros(3), 1.0)).log_prob(np.array([0.1, 0.2, 0.3, 0.4]))

    fw.testing.check_vjp(log_prob, list(X))


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: D.ReshapeTransform([2], [3]), ValueError, "numbers of elements"),
        (lambda: D.ReshapeTransform([2], [2, 1])(X), ValueError, "does not end in"),
        (lambda: D.StackTransform([AFFINE])(X), ValueError, "2 slices"),
        (lambda: D.SoftmaxTransform()(1.0), ValueError, "needs 1 axes"),
        (lambda: D.ChainTransform([np.exp]), TypeError, "list of transforms"),
    ],
)
def test_bad_input_is_refused(act, error, message):
    with pytest.raises(error, match=message):
        act()
