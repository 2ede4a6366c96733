"""The tile pass gives the true cause of each decision, with the op and the user's line."""

import linecache

import numpy as np
import pytest

import framework as fw
import prim
from framework.compiler import compiler_options
from framework.compiler.passes.reasons import GradientReason
from framework.compiler.tiles import Refusal, Tiling
from tests.pinn_cases import Step, check, derivatives_of, kuramoto, make, mean_square, mlp, phases


def register_flip(name, **declaration):
    """Register a primitive that reverses each row, for which there is no native code."""
    op = prim.register_primitive(
        name,
        numpy=lambda x: x[:, ::-1],
        infer=lambda x: x,
        vjp=lambda g, out, x: op(g),
        jvp=lambda tangents, out, x: op(tangents[0]),
        **declaration,
    )
    return op


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr("prim.registry._OPS", dict(prim.ops()))


@pytest.fixture
def flip(own_registry):
    return register_flip("flip_rows", axis_map=lambda x: (0, None))


def only(step, reason):
    (decision,) = step.explain().of(reason)
    return decision


def source_of(decision):
    path, number = decision.line.rsplit(":", 1)
    return linecache.getline(path, int(number))


def regression(params, x, **options):
    return mean_square(mlp(params, x, **options) - 1)


def curvature(params, x, **options):
    return derivatives_of(mlp(params, x, **options), x)(0, 0)


def after_first_layer(extra, order):
    def loss(params, x):
        u = mlp(params[2:], extra(fw.tanh(x @ params[0] + params[1])))
        return mean_square(derivatives_of(u, x)(*[0] * order) - 1)

    return loss


def test_a_phase_reports_its_work():
    decision = only(make(regression, [3, 8, 5, 2]), Tiling)
    assert decision.reason is Tiling.TILED
    assert "x @ w" in source_of(decision)
    # Each layer forwards and for its weights, and all but the first backwards.
    multiply_adds = 2 * 3 * 8 + 3 * (8 * 5 + 5 * 2)
    assert decision.facts == {
        "rows": 53,
        "phase": 1,
        "products": 5,
        "contractions": 3,
        "multiply_adds": multiply_adds,
    }


def test_no_product():
    step = make(lambda params, x: mean_square(x * params[1]), [2, 2])
    assert only(step, Tiling).reason is Tiling.NO_PRODUCT


@pytest.mark.parametrize(
    ("widths", "options", "reason", "facts"),
    [
        ([2, 8, 1], {"rows": 7}, Tiling.TOO_FEW_ROWS, {"needed": 8}),
        ([2, 8, 1], {"rows": 1}, Tiling.TOO_FEW_ROWS, {"needed": 8}),
        ([2, 8, 1], {"dtype": "float16"}, Tiling.DTYPE, {"dtype": np.dtype("float16")}),
        ([2, 130, 1], {}, Tiling.TOO_FEW_ROWS_FOR_WIDTH, {"width": 130, "needed": 520}),
        ([2, 190, 190, 1], {"rows": 800}, Tiling.WEIGHTS_TOO_LARGE, {"size": 190 * 190 * 8}),
        ([190, 190], {"rows": 800}, Tiling.WEIGHTS_TOO_LARGE, {"size": 190 * 190 * 8}),
        ([1, 8], {}, Tiling.ONLY_OUTER_PRODUCTS, {}),
        ([100, 2], {}, Tiling.TOO_LITTLE_WORK, {}),
    ],
)
def test_why_a_plain_network_is_not_tiled(widths, options, reason, facts):
    decision = only(make(regression, widths, **options), Tiling)
    assert (decision.reason, decision.op) == (reason, "matmul")
    assert decision.facts["rows"] == options.get("rows", 53)
    assert facts.items() <= decision.facts.items()
    assert " @ " in source_of(decision)


@pytest.mark.parametrize(
    ("points", "inner", "outer"),
    [
        (points, inner, outer)
        for points in [(0,), (0, 0), (0, 3), (3, 0), (100,), (100, 0), (100, 2)]
        for inner in (0, 7)
        for outer in (0, 7)
        if 0 in (*points, inner, outer)
    ],
)
def test_products_with_an_empty_axis(points, inner, outer):
    def loss(params, x):
        return (fw.tanh(x @ params[0]) @ params[0].T + 1).sum()

    step = Step(loss, [np.full((inner, outer), 0.1)], [np.ones((*points, inner))])
    for found, expected in zip(step.compiled(), step.eager(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12, strict=True)
    assert phases(step) == 0


def test_an_op_without_native_code_starts_a_phase(flip):
    step = make(after_first_layer(lambda h: flip(h), 2), [2, 20, 20, 20, 20, 1])
    check(step, (GradientReason.FORWARD, {"order": 2}))
    assert phases(step) == 3
    for decision in step.explain().of(Tiling.NEW_PHASE):
        assert (decision.op, decision.facts["cause"]) == ("flip_rows", Refusal.NO_TILE_CODE)
    assert "flip(h)" in source_of(step.explain().of(Tiling.NEW_PHASE)[0])


def test_rows_leave_and_return_on_another_axis():
    step = make(after_first_layer(lambda h: h.T.cumprod(0).T, 0), [2, *[6] * 12, 1])
    check(step)
    decision = step.explain().of(Tiling.NEW_PHASE)[0]
    assert (decision.op, decision.facts["cause"]) == ("cumprod", Refusal.NO_TILE_CODE)


def test_loops_are_chosen_where_phases_around_such_an_op_cost_more(flip):
    step = make(after_first_layer(lambda h: flip(h), 0), [2, 48, 48, 1])
    check(step)
    decision = only(step, Tiling)
    assert (decision.reason, decision.op) == (Tiling.PHASES_COST_MORE, "flip_rows")
    assert decision.facts["cause"] is Refusal.NO_TILE_CODE
    assert "flip(h)" in source_of(decision)


def test_a_narrow_network_is_not_told_that_its_weights_are_too_large(flip):
    step = make(lambda p, x: kuramoto(p, x, lambda z: flip(fw.tanh(z))), [2, 20, 20, 20, 1])
    check(step)
    decision = only(step, Tiling)
    assert (decision.reason, decision.op) == (Tiling.TOO_MANY_PHASES, "flip_rows")
    assert "flip(fw.tanh(z))" in source_of(decision)


BREAKS = {
    "cumprod": (lambda h: h.cumprod(1), Refusal.NO_TILE_CODE),
    "cumsum": (lambda h: h.cumsum(0), Refusal.MIXES_ROWS),
    "gather": (lambda h: h[np.arange(53)[::-1].copy()], Refusal.MIXES_ROWS),
    "reduce_sum": (lambda h: h - h.mean(0), Refusal.SUMS_ROWS),
    "cast": (lambda h: h + h.detach().astype("float16").astype("float64"), Refusal.DTYPE),
    "slogdet": (
        lambda h: h * fw.linalg.slogdet(h.detach().reshape([-1, 2, 2]))[0][:, None],
        Refusal.NO_TILE_CODE,
    ),
    "logcumsumexp": (lambda h: h.T.logcumsumexp(0).T, Refusal.NO_TILE_CODE),
}


@pytest.mark.parametrize("op", BREAKS)
def test_the_op_that_breaks_the_region_is_named(op):
    between, cause = BREAKS[op]
    step = make(lambda p, x: regression(p, x, act=lambda z: between(fw.tanh(z))), [2, *[4] * 4, 1])
    check(step)
    decision = only(step, Tiling.TOO_MANY_PHASES)
    assert (decision.op, decision.facts["cause"]) == (op, cause)
    assert "lambda h:" in source_of(decision)


def test_an_op_that_does_not_declare_its_axes(own_registry):
    flip = register_flip("flip_somehow")
    step = make(lambda p, x: regression(p, x, act=lambda z: flip(fw.tanh(z))), [2, 8, 8, 8, 1])
    check(step, (Tiling.TOO_MANY_PHASES, {"cause": Refusal.UNDECLARED_AXES}))


def test_rows_that_are_too_wide_to_rearrange():
    def loss(params, x):
        h = mlp(params, x).detach()
        return (h[:, :, None] * h[:, None, :]).sum() + params[0].sum()

    step = make(loss, [2, 40, 40, 40, 33])
    check(step, (Tiling.LEAVES_TILES, {"cause": Refusal.ROWS_TOO_WIDE}))


def test_weighted_sums_of_rows_are_tiled():
    def loss(params, x, mixing):
        return mean_square(mixing @ mlp(params, x))

    check(make(loss, [2, 8, 8, 4], points=[(53, 2), (5, 53)]), Tiling.TILED)


def test_rows_that_go_into_a_batch_of_products():
    def loss(params, x, heads):
        return mean_square(mlp(params, x) @ heads)

    step = make(loss, [2, 8, 8, 4], points=[(53, 2), (3, 4, 4)])
    check(step)
    decision = only(step, Tiling.PRODUCT_OUTSIDE)
    assert decision.facts == {"rows": 53, "cause": Refusal.NO_TILE_CODE}
    assert "@ heads" in source_of(decision)


def test_rows_that_mostly_leave():
    def loss(params, x):
        return mlp(params, x).detach().cumsum(0).max() * params[1].sum()

    decision = only(make(loss, [2, 40]), Tiling)
    assert (decision.reason, decision.op) == (Tiling.MOSTLY_TRANSFERS, "cumsum")


def test_the_op_at_which_the_last_phase_ends():
    def loss(params, x):
        r = curvature(params, x)
        return mean_square(r) + r.detach().cumsum(0).max()

    step = make(loss, [2, 8, 8, 1])
    check(step)
    decision = only(step, Tiling.LEAVES_TILES)
    assert (decision.op, decision.facts["cause"]) == ("cumsum", Refusal.MIXES_ROWS)
    assert "cumsum(0)" in source_of(decision)
    assert phases(step) == 1


def test_a_hoisted_factor_and_the_phase_that_it_saves():
    step = make(lambda p, x: fw.sqrt((curvature(p, x) ** 2).sum()), [2, 8, 8, 1])
    assert ".sum()" in source_of(only(step, Tiling.HOISTED))
    assert not step.explain().of(Tiling.MASKED, Tiling.UNSTACKED, Tiling.NEW_PHASE)
    with compiler_options(disable=["hoist"]):
        assert not step.explain().of(Tiling.HOISTED)
        decision = only(step, Tiling.NEW_PHASE)
    assert decision.facts == {"rows": 53, "phase": 2, "cause": Refusal.SUMS_ROWS}
    assert ".sum()" in source_of(decision)


def test_a_masked_slice():
    step = make(lambda p, x: mean_square(curvature(p, x)[7:]), [2, 8, 8, 1])
    decision = only(step, Tiling.MASKED)
    assert decision.op == "slice_axis"
    assert "[7:]" in source_of(decision)


def test_a_rewrite_that_saves_no_phase_is_not_reported():
    def loss(params, x):
        r = curvature(params, x)
        return mean_square(r[:20] - r[20:40]) + mean_square(r[40:])

    step = make(loss, [2, 8, 8, 1])
    assert not step.explain().of(Tiling.MASKED)
    assert only(step, Tiling.NEW_PHASE).op == "slice_axis"


def test_many_streams_need_fewer_rows_for_a_wide_layer():
    widths = [2, 130, 130, 1]
    check(make(kuramoto, widths, rows=300), Tiling.TILED)
    check(make(kuramoto, widths, rows=200), (Tiling.TOO_FEW_ROWS_FOR_WIDTH, {"needed": 260}))
    check(make(regression, widths, rows=300), (Tiling.TOO_FEW_ROWS_FOR_WIDTH, {"needed": 520}))
