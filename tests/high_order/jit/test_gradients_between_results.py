"""One result of a compiled function differentiated with respect to another, as in eager code."""

import numpy as np
import pytest

import framework as fw


def slope(y, x):
    return fw.grad(y, x, create_graph=True)[0]


def residual(x, w):
    u = fw.sin(x * w) + w
    u_x = slope(u.sum(), x)
    return u, u_x, slope(u_x, x) + u**3 * u_x + u.sum()


def hidden_layer(x, w):
    h = fw.sin(x * w)
    u = h**3 * w
    return h, u, slope(u, x) * u


def saved_output(x, w):
    u = fw.exp(x * w)
    return u, slope(u, x) ** 2


def target_and_seed(x, w):
    h, seed = x * w, fw.cos(w)
    return h, seed, fw.grad(fw.sin(h) * x, h, seed, create_graph=True)[0] * h


def flux(x, w):
    u = x * x * w
    return u, slope(u * u, x) + u


@pytest.mark.parametrize("function", [residual, hidden_layer, saved_output, target_and_seed, flux])
def test_every_path_is_followed_at_orders_one_and_two(function):
    def derivatives(function):
        x, w = (
            fw.to_tensor(np.array(values), stop_gradient=False)
            for values in ([0.3, -0.7], [1.1, 0.6])
        )
        *causes, effect = function(x, w)
        first = fw.grad(effect, [*causes, x, w], create_graph=True)
        second = fw.grad(first[-1] ** 2, [x, w])
        return [g.numpy() for g in (*first, *second, *fw.grad(effect, w, no_grad_vars=causes[:1]))]

    compiled = fw.jit.to_static(function, full_graph=True)
    np.testing.assert_allclose(derivatives(compiled), derivatives(function), rtol=1e-10, atol=1e-12)


def test_a_hook_on_a_result_sees_what_a_residual_sends_to_it():
    x, w = (
        fw.to_tensor(np.array(values), stop_gradient=False) for values in ([0.3, -0.7], [1.1, 0.6])
    )
    u, u_x, result = fw.jit.to_static(residual, full_graph=True)(x, w)
    seen = []
    u.register_hook(lambda g: seen.append(g.numpy()))
    result.sum().backward()
    np.testing.assert_allclose(seen, [3 * u.numpy() ** 2 * u_x.numpy() + 2])
