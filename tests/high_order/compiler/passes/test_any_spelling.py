"""A derivative gets Taylor mode and collapse however it is written."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
from framework.calculus.notes import Cause
from framework.compiler import compiler_options
from framework.compiler.passes.reasons import GradientReason, StreamReason, TransformReason
from framework.compiler.tiles import Tiling
from framework.func import grad, hessian, jacfwd, jacrev, jvp, laplacian, linearize, vjp, vmap
from tests.pinn_cases import assert_agree, check, derivatives_of, make, mean_square, mlp

X = np.array([0.3, -0.7, 1.1])
EYE = np.eye(3)


def compiled(function, *arrays):
    return fw.jit.to_static(function, full_graph=True)(*map(fw.to_tensor, arrays))


def carried(step):
    return step.explain().of(StreamReason.CARRIED)[0].facts["streams"]


def by_scalars(f):
    def g(*coordinates):
        return f(fw.stack(coordinates))

    return lambda p: sum(grad(grad(g, k), k)(*p) for k in range(3))


def by_linearizing(f):
    def total(p):
        push = linearize(grad(f), p)[1]
        return sum(push(EYE[k])[k] for k in range(3))

    return total


LAPLACIANS = {
    "trace of hessian": lambda f: lambda p: fw.trace(hessian(f)(p)),
    "diagonal of jacfwd twice": lambda f: lambda p: jacfwd(jacfwd(f))(p).diagonal().sum(),
    "einsum of jacrev twice": lambda f: lambda p: fw.einsum("ii", jacrev(jacrev(f))(p)),
    "jacrev of jacfwd": lambda f: lambda p: fw.trace(jacrev(jacfwd(f))(p)),
    "entries": lambda f: lambda p: (h := hessian(f)(p))[0, 0] + h[1][1] + h[-1, -1],
    "jvp of grad": lambda f: lambda p: sum(jvp(grad(f), (p,), (EYE[k],))[1][k] for k in range(3)),
    "jvp twice": lambda f: (
        lambda p: sum(jvp(lambda p, e=e: jvp(f, (p,), (e,))[1], (p,), (e,))[1] for e in EYE)
    ),
    "grad of a component": lambda f: (
        lambda p: sum(grad(lambda p, k=k: grad(f)(p)[k])(p)[k] for k in range(3))
    ),
    "scalar arguments": by_scalars,
    "linearize": by_linearizing,
    "laplacian": laplacian,
}


def poisson_by_gradients(params, x):
    d = derivatives_of(mlp(params, x), x)
    return mean_square(d(0, 0) + d(1, 1) + d(2, 2) - d() ** 2)


@pytest.mark.parametrize("operator", LAPLACIANS.values(), ids=list(LAPLACIANS))
def test_a_laplacian_takes_one_stream_more_than_the_gradient(operator):
    def loss(params, x):
        u = lambda p: mlp(params, p)[0]  # noqa: E731
        return mean_square(vmap(lambda p: operator(u)(p) - u(p) ** 2)(x))

    step = make(loss, [3, 8, 8, 1])
    check(step, StreamReason.COLLAPSED, (Tiling.TILED, {"rows": 53}))
    assert_agree(step.compiled(), make(poisson_by_gradients, [3, 8, 8, 1]).eager())
    assert carried(step) == 4


@pytest.mark.parametrize("outer", ["trace of hessian", "laplacian", "grad of a component"])
@pytest.mark.parametrize("inner", ["trace of hessian", "laplacian"])
def test_a_laplacian_of_a_laplacian_in_any_mix(outer, inner):
    def loss(params, x):
        biharmonic = LAPLACIANS[outer](LAPLACIANS[inner](lambda p: mlp(params, p)[0]))
        return mean_square(vmap(biharmonic)(x))

    def by_gradients(params, x):
        d = derivatives_of(mlp(params, x), x)
        return mean_square(sum(d(i, i, j, j) for i in range(3) for j in range(3)))

    step = make(loss, [3, 6, 1], rows=9)
    reference = make(by_gradients, [3, 6, 1], rows=9)
    assert_agree(step.compiled()[:4], reference.eager()[:4])
    assert carried(step) == carried(reference)


def test_the_components_of_a_vector_field_share_one_collapsed_stream():
    def loss(params, x):
        def residual(p):
            field = partial(mlp, params)
            h = hessian(field)(p)
            return jacfwd(field)(p) @ field(p) - 0.1 * (h[:, 0, 0] + h[:, 1, 1])

        return mean_square(vmap(residual)(x))

    step = make(loss, [2, 8, 8, 2])
    check(step)
    assert carried(step) == 3


def test_gradients_of_a_sum_over_the_batch():
    def loss(params, x):
        def slope(x):
            y, pull = vjp(partial(mlp, params), x)
            return pull(fw.ones_like(y))[0]

        return mean_square(sum(grad(lambda x, k=k: slope(x)[:, k].sum())(x)[:, k] for k in (0, 1)))

    step = make(loss, [2, 8, 8, 1])
    check(step, (GradientReason.FORWARD, {"order": 2}))
    assert carried(step) == 3


def test_points_on_a_grid_under_two_vmaps():
    def loss(params, x, t):
        u = lambda x, t: mlp(params, fw.stack([x, t]))[0]  # noqa: E731
        residual = lambda x, t: grad(u, 1)(x, t) - grad(grad(u))(x, t)  # noqa: E731
        return mean_square(vmap(vmap(residual, (None, 0)), (0, None))(x, t))

    step = make(loss, [2, 8, 8, 1], points=[(7,), (9,)])
    check(step, (GradientReason.FORWARD, {"order": 2}), (Tiling.TILED, {"rows": 63}))


def test_a_whole_hessian_in_many_dimensions_is_forward_over_reverse():
    step = make(lambda params, x: mean_square(vmap(hessian(partial(mlp, params)))(x)), [7, 6, 1])
    check(step, GradientReason.COSTLIER)
    assert carried(step) == 7


def test_one_gradient_alone_stays_in_reverse_mode():
    step = make(lambda ps, x: mean_square(vmap(grad(lambda p: mlp(ps, p)[0]))(x)), [3, 6, 6, 1])
    check(step, GradientReason.COSTLIER)


def test_each_points_gradient_for_the_parameters_keeps_taylor_mode():
    def residual(params, p):
        return fw.trace(hessian(lambda p: mlp([2 * w for w in params], p)[0])(p))

    def loss(params, x):
        rows = vmap(grad(residual), (None, 0))(params, x)
        return sum(mean_square(fw.sin(row + 1)) for row in rows)

    step = make(loss, [2, 20, 20, 1], rows=11)
    check(step, StreamReason.COLLAPSED)
    assert carried(step) == 3


def test_a_jacobian_of_residuals_for_the_parameters_keeps_taylor_mode():
    def loss(params, x):
        def residuals(params):
            return vmap(laplacian(lambda p: mlp(params, p)[0]))(x)

        return sum(mean_square(fw.sin(block + 1)) for block in jacrev(residuals)(params))

    check(make(loss, [2, 5, 1], rows=6), StreamReason.COLLAPSED)


@pytest.mark.parametrize("outer", [grad, jacfwd, jacrev])
@pytest.mark.parametrize("inner", [grad, jacfwd])
def test_a_point_that_the_function_also_closes_over_stays_still(outer, inner):
    def f(x):
        return x * inner(lambda y: fw.sin(x * y))(x)

    expected = 2 * X * np.cos(X**2) - 2 * X**3 * np.sin(X**2)
    assert_allclose(compiled(vmap(outer(f)), X), expected)
    assert_allclose(compiled(vmap(lambda x: outer(lambda y: f(y) * x)(x)), X), X * expected)


def test_one_value_given_for_two_arguments():
    both = vmap(lambda x: grad(lambda a, b: a * a * fw.sin(b), (0, 1))(x, x))
    assert_allclose(fw.stack(compiled(both, X)), [2 * X * np.sin(X), X * X * np.cos(X)])


def test_a_derivative_that_one_call_uses_is_a_constant_of_the_next():
    def f(x):
        slope = grad(fw.sin)(x)
        return grad(lambda y: slope * y * y)(x)

    assert_allclose(compiled(vmap(f), X), 2 * X * np.cos(X))
    assert_allclose(compiled(vmap(grad(f)), X), 2 * np.cos(X) - 2 * X * np.sin(X))


def test_no_grad_inside_cuts_the_gradient_as_in_eager_mode():
    def f(x):
        with fw.no_grad():
            scale = x * x
        return scale * fw.sin(x)

    assert_allclose(compiled(vmap(grad(f)), X), X * X * np.cos(X))
    assert_allclose(compiled(vmap(grad(grad(f))), X), -X * X * np.sin(X))


def test_a_hook_inside_is_run_and_explained():
    def f(x):
        y = fw.sin(x)
        y.register_hook(lambda g: 2 * g)
        return y.sum()

    step = fw.jit.to_static(grad(f), full_graph=True)
    assert_allclose(step(fw.to_tensor(X)), 2 * np.cos(X))
    (decision,) = step.explain(fw.to_tensor(X)).of(TransformReason)
    assert decision.facts["cause"] is Cause.TAPE


def test_a_parameter_that_a_gradient_does_not_read_gets_none():
    net = fw.nn.Sequential(fw.nn.Linear(2, 3), fw.nn.Tanh(), fw.nn.Linear(3, 1))

    @fw.jit.to_static(full_graph=True)
    def step(x):
        vmap(hessian(net))(x).sum().backward()

    step(fw.ones([4, 2]))
    assert [p.grad is not None for p in net.parameters()] == [True, True, True, False]


def test_a_pullback_keeps_the_tape_mode_of_its_forward_pass():
    w = fw.to_tensor(X, stop_gradient=False)

    def f(x):
        with fw.no_grad():
            _, pull = vjp(lambda x: fw.sin(w * x), x)
        return fw.grad(pull(fw.ones_like(x))[0], w)[0]

    assert_allclose(compiled(f, X), f(fw.to_tensor(X)))


def test_a_point_in_physical_units_mixes_forward_and_reverse():
    length = np.float32(1e7)

    def u(x):
        return fw.tanh(x / length) * 1e20

    points = (X * length).astype("float32")
    found = compiled(vmap(jacfwd(grad(jacfwd(grad(u))))), points)
    t = np.tanh(X)
    assert_allclose(found, 1e-8 * 8 * t * (2 - 3 * t * t) * (1 - t * t), rtol=1e-4)


@pytest.mark.parametrize("disabled", ["taylor", "collapse", "simplify"])
def test_without_a_pass(disabled):
    f = vmap(lambda p: fw.trace(hessian(lambda p: fw.sin(p).prod())(p)))
    with compiler_options(disable=[disabled]):
        assert_allclose(compiled(f, X[None]), [-3 * np.sin(X).prod()])


@pytest.mark.parametrize("compile", [False, True])
def test_in_a_stored_program_with_an_open_batch(compile, tmp_path):
    path = str(tmp_path / "model")
    f = vmap(hessian(lambda p: (p**4).sum()))
    fw.jit.save(f, path, [fw.static.InputSpec([None, 3], "float64")])
    assert b"pullback" not in (tmp_path / "model.pgmodel").read_bytes()
    assert_allclose(fw.jit.load(path)(fw.to_tensor(X[None]))[0], np.diag(12 * X**2))
    fw.enable_static()
    with fw.static.program_guard(program := fw.static.Program()):
        y = f(fw.static.data("x", [None, 3], "float64"))
    (found,) = fw.static.Executor(compile=compile).run(program, {"x": np.stack([X, X])}, [y])
    assert_allclose(found[1], np.diag(12 * X**2))


def test_a_mean_of_nothing_adds_nothing_to_a_derivative():
    second = vmap(grad(grad(lambda x: fw.sin(x) + (x * fw.zeros([0], x.dtype)).mean())))
    assert_allclose(compiled(second, X), -np.sin(X))
