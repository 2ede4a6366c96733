"""A compiled function's results, differentiated from outside and under transforms."""

import numpy as np
import pytest

import framework as fw

pytestmark = pytest.mark.filterwarnings("error")
POINTS = np.array([0.3, -0.7, 1.1])


def test_eager_gradients_to_order_four():
    rate = fw.to_tensor(np.array(2.0), stop_gradient=False)
    x = fw.to_tensor(POINTS, stop_gradient=False)
    y = fw.jit.to_static(lambda x: fw.sin(rate * x))(x)
    for order in range(1, 5):
        (y,) = fw.grad(y, x, create_graph=True)
        np.testing.assert_allclose(
            y.numpy(), 2**order * np.sin(2 * POINTS + order * np.pi / 2), rtol=1e-10
        )
    expected = 32 * np.sin(2 * POINTS) + 16 * POINTS * np.cos(2 * POINTS)
    np.testing.assert_allclose(float(fw.grad(y, rate)[0]), expected.sum(), rtol=1e-10)


def test_a_gradient_taken_inside_is_differentiated_outside():
    slope = fw.jit.to_static(lambda x: fw.grad(x**4, x, create_graph=True)[0])
    x = fw.to_tensor(POINTS, stop_gradient=False)
    np.testing.assert_allclose(fw.grad(slope(x), x)[0].numpy(), 12 * POINTS**2, rtol=1e-10)


def test_backward_inside_reaches_leaves_under_an_argument():
    w = fw.to_tensor(POINTS, stop_gradient=False)
    with pytest.warns(UserWarning, match="before the trace began"):
        fw.jit.to_static(lambda h: (h * h).sum().backward())(w * 3)
    np.testing.assert_allclose(w.grad.numpy(), 18 * POINTS)


TRANSFORMS = {
    "hessian": lambda f, x: fw.func.hessian(f)(x),
    "vmap of grad": lambda f, x: fw.func.vmap(fw.func.grad(f))(fw.stack([x, 2 * x])),
    "grad of vmap": lambda f, x: fw.func.grad(lambda x: fw.func.vmap(f)(x).sum())(
        fw.stack([x, 2 * x])
    ),
    "jet": lambda f, x: fw.func.jet(f, [x], [[x, x * x, x + 1]])[1][2],
    "jvp without grad mode": fw.no_grad(lambda f, x: fw.func.jvp(f, [x], [x])[1]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("draws", [False, True])
def test_transforms_agree_with_the_plain_function(name, draws):
    w = fw.to_tensor(POINTS + 1, stop_gradient=False)

    def function(x):
        return (fw.tanh(x * w) * (fw.rand([3], "float64") if draws else x.sum())).sum()

    results = []
    for f in (function, fw.jit.to_static(function)):
        fw.seed(0)
        results.append(
            [
                TRANSFORMS[name](f, fw.to_tensor(POINTS, stop_gradient=False)).numpy()
                for _ in range(2)
            ]
        )
    np.testing.assert_allclose(*results, rtol=1e-10)
