"""Any op keeps Taylor mode by its axis map alone, and `explain` names the one that does not."""

import numpy as np
import pytest

import framework as fw
import prim
from framework.compiler.passes.reasons import GradientReason, StreamReason
from tests.pinn_cases import assert_agree, check, derivatives_of, gradient, make, mean_square, mlp

SECOND_ORDER = (GradientReason.FORWARD, {"order": 2})
COLLAPSED = (StreamReason.COLLAPSED, {"derivatives": 2, "streams": 1})


def declare_norm(name, **rules):
    """Register the norm along the last axis, with the rules that are not overridden."""
    defaults = {
        "vjp": lambda g, out, x: g * x / out,
        "jvp": lambda tangents, out, x: prim.reduce_sum(tangents[0] * x, -1, keepdims=True) / out,
        "axis_map": lambda x: (*range(x.ndim - 1), None),
    }
    return prim.register_primitive(
        name,
        numpy=lambda x: np.linalg.norm(x, axis=-1, keepdims=True),
        infer=lambda x: prim.Type((*x.shape[:-1], 1), x.dtype),
        **defaults | rules,
    )


norm = declare_norm("declared_norm")
undeclared_norm = declare_norm("undeclared_norm", axis_map=None)
reverse_norm = declare_norm("reverse_only_norm", jvp=None)
norm_by_reverse_norm = declare_norm(
    "norm_by_reverse_norm",
    jvp=lambda tangents, _, x: prim.reduce_sum(tangents[0] * x, -1, True) / reverse_norm(x),
)


def small_solve(z):
    matrices = z[:, :4].reshape([-1, 2, 2]) + 3 * fw.eye(2, dtype=z.dtype)
    return fw.concat([fw.linalg.solve(matrices, z[:, 4:, None])[..., 0], z[:, 2:]], 1)


WITHIN_ROWS = {
    "cumsum": lambda z: z.cumsum(1),
    "cumprod": lambda z: fw.cumprod(z, 1),
    "logcumsumexp": lambda z: fw.logcumsumexp(z, 1),
    "index_select": lambda z: fw.index_select(z, fw.to_tensor([5, 0, 0, 2, 3, 1]), 1),
    "transposed": lambda z: (fw.sin(z.T) * z.T.sum(0)).T,
    "transposed product": lambda z: (fw.ones([6, 6], z.dtype).tril() @ z.T).T,
    "solve": small_solve,
    "slogdet": lambda z: (
        z * fw.linalg.slogdet(z[:, :4].reshape([-1, 2, 2]) + 3 * fw.eye(2))[1][:, None]
    ),
    "user's": lambda z: z / norm(z),
}


def poisson(within_rows, coefficient=lambda x: 1):
    def loss(params, x):
        d = derivatives_of(mlp(params, x, lambda z: within_rows(fw.tanh(z))), x)
        return mean_square(d(0, 0) + coefficient(x) * d(1, 1))

    return make(loss, [2, 6, 6, 1])


@pytest.mark.parametrize("name", WITHIN_ROWS)
def test_an_op_within_rows_keeps_taylor_mode_and_collapse(name):
    check(
        poisson(WITHIN_ROWS[name]), SECOND_ORDER, COLLAPSED, (StreamReason.CARRIED, {"streams": 3})
    )


@pytest.mark.parametrize("name", WITHIN_ROWS)
def test_a_coefficient_for_each_point_follows_the_rows(name):
    check(poisson(WITHIN_ROWS[name], lambda x: fw.cos(x[:, :1])), SECOND_ORDER, COLLAPSED)


def test_a_users_primitive_at_fourth_order():
    def loss(params, x):
        d = derivatives_of(mlp(params, x, lambda z: fw.tanh(z / norm(z))), x)
        return mean_square(d(0, 0, 0, 0) + 2 * d(0, 0, 1, 1) + d(1))

    check(make(loss, [2, 6, 6, 1]), (GradientReason.FORWARD, {"order": 4}))


def test_a_users_primitive_in_a_branch_not_taken_leaks_nothing_into_taylor_mode():
    def make_step(norm_of):
        def loss(params, x):
            def gated(z):
                z = fw.tanh(z) * (x[:, :1] > 0).astype(z.dtype)
                return z + fw.where(x[:, :1] > 0, norm_of(z, x), 0)

            d = derivatives_of(mlp(params, x, gated), x)
            return mean_square(d(0, 0) + d(1, 1))

        return make(loss, [2, 6, 6, 1])

    step = make_step(lambda z, _: norm(z))
    check(step, SECOND_ORDER)
    never_zero = make_step(lambda z, x: (z * z + (x[:, :1] <= 0)).sum(1, keepdim=True).sqrt())
    assert all(np.isfinite(result).all() for result in step.compiled())
    assert_agree(step.compiled(), never_zero.eager())


@pytest.mark.parametrize("within_rows", [lambda z: z / norm(z), lambda z: z.cumsum(-1)])
def test_an_op_within_the_points_of_a_grid(within_rows):
    def loss(params, x):
        slope = gradient(mlp(params, x, lambda z: within_rows(fw.tanh(z))), x)
        return mean_square(sum(gradient(slope[..., k], x)[..., k] for k in range(2)))

    check(make(loss, [2, 6, 6, 1], points=[(5, 7, 2)]), SECOND_ORDER)


@pytest.mark.parametrize("name", ["index_select", "user's"])
def test_an_op_within_the_rows_of_joined_batches(name):
    def loss(params, x, boundary):
        u = mlp(params, fw.concat([boundary, x]), lambda z: WITHIN_ROWS[name](fw.tanh(z)))
        return mean_square(derivatives_of(u[11:], x)(0, 0)) + mean_square(u[:11])

    check(make(loss, [2, 6, 6, 1], points=[(30, 2), (11, 2)]), SECOND_ORDER)


def test_results_whose_rows_lie_along_another_axis():
    def loss(params, x):
        return mean_square(gradient(gradient(fw.sin(mlp(params, x).T), x)[:, 0], x)[:, 0])

    check(make(loss, [2, 6, 3]), SECOND_ORDER)


@pytest.mark.parametrize(
    ("across_rows", "reason", "op"),
    [
        (lambda z: z.cumsum(0) / 50, GradientReason.MIXES_ROWS, "cumsum"),
        (lambda z: z[:, :1] * z.T[:6, :6].sum(1), GradientReason.MIXES_ROWS, "slice_axis"),
        (lambda z: z / undeclared_norm(z), GradientReason.NO_AXIS_MAP, "undeclared_norm"),
        (lambda z: z / reverse_norm(z), GradientReason.NO_JVP, "reverse_only_norm"),
    ],
)
def test_the_op_that_keeps_a_gradient_in_reverse_is_named_with_its_line(across_rows, reason, op):
    step = poisson(across_rows)
    check(step)
    decision = step.explain().of(reason)[0]
    assert (decision.op, decision.line) == (op, f"{__file__}:{across_rows.__code__.co_firstlineno}")
    assert not step.explain().of(GradientReason.FORWARD)


def test_a_value_whose_rows_arrive_along_two_axes_mixes_them():
    def loss(params, x):
        u = mlp(params, x)
        return mean_square(derivatives_of(fw.sin(u * u.T) @ u, x)(0, 0))

    step = make(loss, [2, 6, 1], rows=9)
    check(step)
    assert step.explain().of(GradientReason.MIXES_ROWS)[0].op == "multiply"


def test_a_forward_rule_that_cannot_be_differentiated_falls_back_to_reverse_mode():
    check(poisson(lambda z: z / norm_by_reverse_norm(z)), GradientReason.RULE_FAILED)


def test_a_size_that_the_data_decide_is_blamed_on_its_op():
    def loss(params, x):
        return mean_square(derivatives_of(mlp(params, x[x[:, 1] > 0]), x)(0, 0))

    step = make(loss, [2, 6, 1])
    check(step, GradientReason.SIZE_FROM_DATA)
    decision = step.explain().of(GradientReason.SIZE_FROM_DATA)[0]
    assert decision.op == "gather"
    assert decision.line == f"{__file__}:{loss.__code__.co_firstlineno + 1}"
