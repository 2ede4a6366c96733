import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw

X, Y = np.array([0.5, -1.0, 2.0]), np.array([3.0, 0.25, -2.0])


def test_missing_seeds_are_ones_and_outputs_add_up(run):
    dx, dy = run(lambda x, y: fw.grad([x * y, fw.sin(x).sum()], [x, y]), X, Y)
    assert_allclose(dx, Y + np.cos(X))
    assert_allclose(dy, X)


def test_each_output_has_its_own_seed(run):
    (dx,) = run(lambda x, y: fw.grad([x * x, 3 * x], x, grad_outputs=[y, None]), X, Y)
    assert_allclose(dx, 2 * X * Y + 3)


def test_an_output_is_its_own_input(run):
    assert_array_equal(run(lambda x: fw.grad(x, x), X)[0], np.ones(3))


def test_inputs_may_be_intermediate_and_lie_on_each_others_path(run):
    def gradients(x):
        h = x * x
        return fw.grad(fw.sin(h) + x, [h, x])

    dh, dx = run(gradients, X)
    assert_allclose(dh, np.cos(X**2))
    assert_allclose(dx, 2 * X * np.cos(X**2) + 1)


def test_broadcast_operands_get_summed_gradients(run):
    row, column, scalar = run(lambda a, b, c: fw.grad(a * b + c, [a, b, c]), X, [[1.0], [2.0]], 4.0)
    assert_allclose(row, [3, 3, 3])
    assert_allclose(column, [[1.5], [1.5]])
    assert scalar.shape == () and scalar == 6


@pytest.mark.parametrize("create_graph", [False, True])
def test_create_graph_decides_whether_results_need_gradients(run, create_graph):
    def product_gradient(x):
        (slope,) = fw.grad(x**3, x, create_graph=create_graph)
        assert slope.stop_gradient is not create_graph
        return fw.grad(slope * x, x)

    assert_allclose(run(product_gradient, X)[0], (9 if create_graph else 3) * X**2)


def test_a_seed_is_differentiable_under_create_graph(run):
    (dy,) = run(lambda x, y: fw.grad(fw.grad(x * x, x, y, create_graph=True), y), X, Y)
    assert_allclose(dy, 2 * X)


def test_a_constant_slope_has_a_zero_derivative(run):
    assert_array_equal(
        run(lambda x: fw.grad(fw.grad(5 * x, x, create_graph=True), x), X)[0], np.zeros(3)
    )


@pytest.mark.parametrize("retain_graph", [None, False, True])
def test_grad_can_be_repeated(run, retain_graph):
    def twice(x):
        y = fw.exp(x)
        return fw.grad(y, x, retain_graph=retain_graph) + fw.grad(y, x)

    assert_allclose(run(twice, X), [np.exp(X)] * 2)


def test_an_unused_input_is_an_error_or_none(run):
    def gradients(x, y):
        with pytest.raises(ValueError, match="input 1 took no part"):
            fw.grad(x * 2, [x, y])
        with pytest.raises(ValueError, match="input 0 has stop_gradient=True"):
            fw.grad(x * 2, x.detach())
        dx, dy = fw.grad(x * 2, [x, y], allow_unused=True)
        assert dy is None
        return [dx]

    assert_array_equal(run(gradients, X, Y)[0], [2, 2, 2])


def test_no_grad_vars_are_constants(run):
    def gradient(x):
        h = fw.sin(x)
        with pytest.raises(ValueError, match="took no part"):
            fw.grad(h * 2, x, no_grad_vars=[h])
        return fw.grad(h * x, x, no_grad_vars=h)

    assert_allclose(run(gradient, X)[0], np.sin(X))


def test_stop_gradient_counts_as_it_was_when_the_op_ran(run):
    def gradient(x):
        h = x * 2
        early = h * 3
        h.stop_gradient = True
        return fw.grad(early + h * 100, x)

    assert_array_equal(run(gradient, X)[0], [6, 6, 6])


def test_the_branch_not_taken_adds_nothing(run):
    assert_allclose(
        run(lambda x: fw.grad(fw.where(x > 0, fw.sqrt(x), x), x), X)[0], [0.5**0.5, 1, 0.125**0.5]
    )


def test_grad_leaves_the_grad_attribute_alone():
    x = fw.to_tensor(X, stop_gradient=False)
    fw.grad(x * x, x)
    assert x.grad is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"only_inputs": False}, ValueError, "only_inputs"),
        ({"grad_outputs": [None, None]}, ValueError, "1 outputs but 2 seeds"),
        ({"grad_outputs": fw.ones([2])}, ValueError, r"shape \[3\] but its seed has \[2\]"),
        ({"inputs": []}, ValueError, "inputs is empty"),
        ({"inputs": [X]}, TypeError, "holds a ndarray"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    x = fw.to_tensor(X, stop_gradient=False)
    with pytest.raises(error, match=message):
        fw.grad(**{"outputs": x * x, "inputs": x, **arguments})


@pytest.mark.parametrize("used_again", [False, True])
def test_a_trace_does_not_drop_the_part_of_a_gradient_from_before_it(used_again):
    x = fw.to_tensor(X, stop_gradient=False)
    gradient = fw.jit.to_static(
        lambda h: fw.grad(h + x if used_again else h * 1, x, allow_unused=True)[0]
    )
    with pytest.warns(UserWarning, match="before the trace began"):
        assert_allclose(gradient(x * x).numpy(), 2 * X + used_again)


def test_no_grad_covers_the_body_of_a_generator_but_not_its_consumer():
    x, closed = fw.to_tensor(1.0, stop_gradient=False), []

    @fw.no_grad()
    def doubles():
        try:
            factor = yield x * 2
            yield x * factor
        finally:
            closed.append(fw.is_grad_enabled())

    generator = doubles()
    assert next(generator).stop_gradient and not (x * 2).stop_gradient
    assert generator.send(3).item() == 3
    generator.close()
    assert closed == [False]


@pytest.mark.parametrize(("keepdim", "seed"), [(False, [2.0]), (True, 2.0)])
def test_a_seed_of_one_element_suits_a_scalar(keepdim, seed):
    x = fw.to_tensor([1.0, 2.0], stop_gradient=False)
    (gradient,) = fw.grad((x * x).sum(keepdim=keepdim), x, fw.to_tensor(seed))
    assert gradient.tolist() == [4, 8]
