"""`jvp`, `jet` and `laplacian` leave their derivatives to the compiler while they are traced."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
import prim
from framework.calculus.notes import Cause
from framework.compiler import compiler_options
from framework.compiler.passes.reasons import StreamReason, TransformReason
from framework.func import grad, jacfwd, jet, jvp, laplacian, vmap
from tests.pinn_cases import Step, assert_agree, check, derivatives_of, make, mean_square, mlp

X = np.array([0.3, -0.7, 1.1])


def along(tangent, f):
    return lambda x: jvp(f, (x,), (tangent(x),))[1]


def first_column(x):
    return fw.ones_like(x) * fw.to_tensor([1.0, 0.0], x.dtype)


def compiled(function, *arrays):
    return fw.jit.to_static(function, full_graph=True)(*map(fw.to_tensor, arrays))


def carried(step):
    return step.explain().of(StreamReason.CARRIED)[0].facts["streams"]


def test_a_laplacian_of_a_laplacian_is_the_biharmonic_operator_and_as_cheap():
    def by_transforms(params, x):
        biharmonic = vmap(laplacian(laplacian(lambda p: mlp(params, p))))
        return mean_square(biharmonic(x) - mlp(params, x))

    def by_gradients(params, x):
        d = derivatives_of(mlp(params, x), x)
        return mean_square(d(0, 0, 0, 0) + 2 * d(0, 0, 1, 1) + d(1, 1, 1, 1) - d())

    step = make(by_transforms, [2, 8, 8, 1])
    check(step, (TransformReason.TAYLOR, {"transform": "laplacian"}), StreamReason.COLLAPSED)
    assert_agree(step.compiled(), make(by_gradients, [2, 8, 8, 1]).eager())
    # Nine lower orders and the top one, against 24 if the two had directions of their own.
    assert carried(step) <= 11


def test_nested_jvps_along_one_tangent_share_their_streams():
    def loss(params, x):
        f = lambda x: mlp(params, x)  # noqa: E731
        for _ in range(4):
            f = along(first_column, f)
        return mean_square(f(x))

    step = make(loss, [2, 8, 8, 1])
    check(step)
    assert carried(step) == 4


def test_an_inner_derivative_does_not_confuse_its_argument_with_the_outer_one():
    def outer(x):
        return x * along(fw.ones_like, lambda y: fw.sin(x * y))(x)

    expected = 2 * X * np.cos(X**2) - 2 * X**3 * np.sin(X**2)
    assert_allclose(compiled(along(fw.ones_like, outer), X), expected)


def test_a_tangent_that_depends_on_the_point_is_differentiated_too():
    euler = along(lambda x: x, along(lambda x: x, fw.sin))
    assert_allclose(compiled(euler, X), X * np.cos(X) - X**2 * np.sin(X))


def test_a_line_inside_a_curve_is_not_that_curve():
    def second_term(x):
        ones = fw.ones_like(x)
        return jet(along(fw.ones_like, fw.sin), (x,), ([ones, 3 * ones],))[1][1]

    assert_allclose(compiled(second_term, X), -np.cos(X) - 3 * np.sin(X))


def test_a_line_that_moves_two_arguments_is_not_a_line_in_one():
    def mixed(x, y):
        ones = fw.ones_like(x)
        return jvp(
            lambda x, y: along(fw.ones_like, lambda x: fw.sin(x * y))(x), (x, y), (ones, ones)
        )

    y = X + 2
    assert_allclose(compiled(mixed, X, y)[1], np.cos(X * y) - y * (X + y) * np.sin(X * y))


def test_a_laplacian_is_along_each_element_although_rows_mix():
    def weighted(x):
        return x.sum() * laplacian(lambda x: fw.exp(x.cumsum(0)))(x)

    assert_allclose(compiled(weighted, X), X.sum() * np.exp(X.cumsum()) * [1, 2, 3])


def test_a_coefficient_for_each_row_does_not_pass_an_op_that_mixes_rows():
    def loss(params, x):
        def f(x):
            return mlp(params, x, lambda z: fw.tanh(z.cumsum(0)))

        first, second, third = jet(f, (x,), ([x, None, None],))[1]
        return mean_square(x[:, :1] * third + first + second * second)

    check(make(loss, [2, 6, 1], rows=9))


def test_results_that_are_arguments_constants_or_repeated():
    def f(x):
        y = fw.sin(x)
        return jvp(lambda x: (x, y, (z := x * x), z, fw.floor(x), x > 0), (x,), (2 * x,))

    values, tangents = compiled(f, X)
    assert_allclose(fw.stack(values[:5]), [X, np.sin(X), X * X, X * X, np.floor(X)])
    assert_allclose(fw.stack(tangents[:5]), [2 * X, 0 * X, 4 * X * X, 4 * X * X, 0 * X])


def test_a_batch_of_tangents_shares_the_value():
    def columns(x, tangents):
        return vmap(lambda t: jvp(fw.sin, (x,), (t,)), out_axes=(None, 0))(tangents)

    value, jacobian = compiled(columns, X, np.eye(3))
    assert_allclose(value, np.sin(X))
    assert_allclose(jacobian, np.diag(np.cos(X)))


def test_a_batch_of_constants():
    def rates(x, k):
        return vmap(lambda k: jvp(lambda x: (x * x, fw.sin(k * x)), (x,), (x,))[1], 0, (None, 0))(k)

    shared, batched = compiled(rates, X, np.array([1.0, 2.0]))
    assert_allclose(shared, 2 * X * X)
    assert_allclose(batched, [k * X * np.cos(k * X) for k in (1, 2)])


def cut_from_the_tape(params, x):
    def f(x):
        hidden = fw.tanh(x @ params[0])
        with fw.no_grad():
            hidden = fw.sin(hidden + params[1])
        return mlp(params[2:], hidden)

    return mean_square(along(first_column, f)(x))


def through_a_branch(params, x):
    def f(x):
        u = mlp(params, x)
        return fw.static.nn.cond(u.sum() > 0, lambda: fw.sin(u), lambda: u * u)

    return mean_square(jet(f, (x,), ([x, x],))[1][1])


def inside_a_gradient(params, x):
    return grad(lambda x: vmap(laplacian(lambda p: mlp(params, p)[0]))(x).sum())(x).square().sum()


def many_directions(params, x):
    return mean_square(laplacian(lambda x: mlp(params, x))(x))


def whole_jacobian(params, x):
    return mean_square(jacfwd(lambda x: mlp(params, x))(x))


@pytest.mark.parametrize(
    ("loss", "transform", "cause", "op"),
    [
        (cut_from_the_tape, "jvp", Cause.TAPE, None),
        (through_a_branch, "jet", Cause.OPAQUE_OP, "cond"),
        (many_directions, "laplacian", Cause.BATCHED_DIRECTIONS, None),
        (whole_jacobian, "jacfwd", Cause.BATCHED_DIRECTIONS, None),
    ],
)
def test_a_derivative_that_is_not_left_pending_is_right_and_explained(loss, transform, cause, op):
    step = make(loss, [2, 6, 6, 1], rows=17)
    check(step)
    (decision,) = [
        d for d in step.explain().of(TransformReason) if d.facts["transform"] == transform
    ]
    assert (decision.facts["cause"], decision.op) == (cause, op)
    assert decision.line.startswith(__file__)


@pytest.mark.parametrize("disabled", ["taylor", "collapse", "simplify"])
def test_without_a_pass(disabled):
    step = Step(lambda _, x: vmap(laplacian(lambda p: fw.sin(p).prod()))(x), [], [X.reshape(1, 3)])
    with compiler_options(disable=[disabled]):
        assert_allclose(step.compiled()[0], [-3 * np.sin(X).prod()])
        assert bool(step.explain().of(TransformReason.TAYLOR)) == (disabled != "taylor")


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("compile", [False, True])
def test_in_a_program_with_an_open_batch(compile, decompose):
    fw.enable_static()
    program = fw.static.Program()
    with fw.static.program_guard(program), prim.prim_guard(decompose):
        x = fw.static.data("x", [None, 3], "float64")
        x.stop_gradient = False
        y = vmap(laplacian(lambda p: (p**4).sum()))(x)
        (slope,) = fw.static.gradients(y, x)
    points = np.stack([X, 2 * X])
    found = fw.static.Executor(compile=compile).run(program, {"x": points}, [y, slope])
    assert_allclose(found[0], 12 * (points**2).sum(1))
    assert_allclose(found[1], 24 * points)


def test_a_stored_model_holds_no_pending_derivative(tmp_path):
    path = str(tmp_path / "model")
    spec = [fw.static.InputSpec([None, 3], "float64")]
    fw.jit.save(vmap(laplacian(lambda p: (p**4).sum())), path, spec)
    assert b"derivative" not in (tmp_path / "model.pgmodel").read_bytes()
    assert_allclose(fw.jit.load(path)(fw.to_tensor(X[None])), [12 * (X**2).sum()])


def test_a_parameter_that_a_derivative_does_not_read_gets_no_gradient():
    used = fw.nn.Sequential(fw.nn.Linear(2, 3), fw.nn.Tanh(), fw.nn.Linear(3, 1))
    unused = fw.nn.Linear(2, 1)

    @fw.jit.to_static(full_graph=True)
    def step(x):
        slope, _ = jvp(lambda x: (used(x), unused(x)), (x,), (x,))[1]
        slope.sum().backward()

    step(fw.ones([4, 2]))
    has_gradient = [p.grad is not None for p in (*used.parameters(), *unused.parameters())]
    assert has_gradient == [True, True, True, False, False, False]
