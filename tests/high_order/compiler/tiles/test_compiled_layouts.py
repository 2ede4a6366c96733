"""Losses and layouts that the compiler must restate before a step fits in one pass over tiles."""

import numpy as np
import pytest

import framework as fw
from framework.compiler.llvm.jit import compilation_count
from framework.compiler.passes.reasons import GradientReason
from framework.compiler.tiles import Tiling
from tests.pinn_cases import Step, check, derivatives_of, kuramoto, make, mean_square, mlp, phases


def check_one_phase(step, *expected):
    check(step, Tiling.TILED, *expected)
    assert phases(step) == 1


def of_curvature(total):
    return lambda params, x: total(derivatives_of(mlp(params, x), x)(0, 0), x)


TOTALS = {
    "rmse": lambda r, x: fw.sqrt(mean_square(r - 1)),
    "norm": lambda r, x: fw.linalg.norm(r) / fw.linalg.norm(x),
    "logarithm": lambda r, x: fw.log(mean_square(r) + fw.abs(r).mean()),
    "hinge": lambda r, x: fw.sqrt(mean_square(fw.nn.functional.relu(r - x[:, :1]))),
    "two slices": lambda r, x: mean_square(r[7:] - x[7:, :1]) + fw.abs(r[:7, 0]).sum(),
    "overlapping slices": lambda r, x: (
        mean_square(r[:30]) + mean_square(r[20::3]) + r[::-2].sum() + mean_square(r[-1:])
    ),
    "rmse of a slice": lambda r, x: fw.sqrt(mean_square(r[9:])),
    "undefined outside the slice": lambda r, x: fw.log(r[:5] ** 2 * x[:5, :1] ** 2).sum(),
}


@pytest.mark.parametrize("name", TOTALS)
def test_a_loss_needs_one_phase(name):
    check_one_phase(make(of_curvature(TOTALS[name]), [2, 8, 8, 1]))


@pytest.mark.parametrize(
    "total",
    [
        lambda r, x: mean_square(r[:20] - r[20:40]),
        lambda r, x: fw.sqrt(mean_square(r)) + fw.sqrt(mean_square(r - 1)),
        lambda r, x: fw.sqrt(mean_square(r)) + r.mean(),
        lambda r, x: mean_square(r) + r[-1, 0] ** 2,
        lambda r, x: (r / (r > 0).sum()).max(),
    ],
)
def test_a_loss_that_needs_two_phases_is_still_right(total):
    check(make(of_curvature(total), [2, 8, 8, 1]), (Tiling.TILED, {"phase": 2}))


@pytest.mark.parametrize(
    ("total", "is_finite"),
    [
        (
            lambda r, x: fw.sqrt(mean_square(fw.nn.functional.relu(-r * r))),
            True,
        ),  # infinity meets a selection
        (lambda r, x: fw.sqrt(mean_square(r * 0)), False),  # and a plain zero
        (
            lambda r, x: fw.log(fw.exp(r + 705).sum()),
            True,
        ),  # the sums would overflow before they were scaled
        (lambda r, x: fw.log(fw.exp(r - 700).sum()), True),
    ],
)
def test_an_extreme_late_factor_gives_what_eager_code_gives(total, is_finite):
    step = make(of_curvature(total), [2, 8, 8, 1])
    assert phases(step) == 1
    expected = step.eager()
    assert all(np.isfinite(x).all() for x in expected) == is_finite
    for found, reference in zip(step.compiled(), expected, strict=True):
        np.testing.assert_allclose(found, reference, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize(("size", "length"), [(1e12, 1e28), (1e-14, 1e-32)])
def test_sums_that_leave_the_range_without_their_late_factor_are_repeated(size, length):
    def loss(params, x):
        # The first weights' gradient is about `length`, and without the factor `size` times that.
        return fw.sqrt(mean_square(fw.tanh(x @ params[0]) @ params[1] - size))

    rng = np.random.default_rng(0)
    params = [rng.normal(size=(2, 8)) / length, rng.normal(size=(8, 1))]
    points = rng.uniform(-1, 1, (53, 2)) * length
    if size < 1:
        params[0] *= size
    step = Step(loss, [x.astype("float32") for x in params], [points.astype("float32")])
    assert step.explain().of(Tiling.HOISTED)
    for found, expected in zip(step.compiled(), step.eager(), strict=True):
        assert 0 < abs(expected).max() < np.inf
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * abs(expected).max())


def test_rows_are_divided_by_a_late_number_as_written():
    first, last = fw.randn([2, 8]), fw.randn([8, 1])

    @fw.jit.to_static(full_graph=True)
    def profile(x):
        h = fw.tanh(x @ first)
        peak = (h @ last).abs().max()
        ratio = h @ last / peak
        return fw.sqrt(1 - ratio * ratio), (h / peak @ last).sum()

    assert profile.explain(fw.rand([53, 2])).of(Tiling.HOISTED)
    for _ in range(30):
        assert float(profile(fw.rand([53, 2]))[0].min()) == 0


def test_slices_and_totals_compile_no_new_code_for_a_new_batch_size():
    def loss(params, x):
        return (
            fw.sqrt(kuramoto(params, x))
            if len(x) % 2
            else of_curvature(TOTALS["two slices"])(params, x)
        )

    for rows in (200, 201):
        make(loss, [2, 10, 10, 1], rows=rows).compiled()
    before = compilation_count()
    for rows in (232, 233):
        make(loss, [2, 10, 10, 1], rows=rows).compiled()
    assert compilation_count() == before


@pytest.mark.parametrize(
    "transform", [fw.func.laplacian, fw.func.hessian], ids=lambda f: f.__name__
)
def test_derivatives_written_with_function_transforms(transform):
    def loss(params, x):
        return mean_square(fw.func.vmap(transform(lambda point: mlp(params, point)[0]))(x) + 1)

    step = make(loss, [3, 8, 8, 8, 1], rows=101)
    check_one_phase(step, (Tiling.TILED, {"rows": 101}))
    reasons = {decision.reason for decision in step.explain().of(Tiling)}
    assert reasons - {Tiling.UNSTACKED} == {Tiling.TILED}


WITHIN_ROWS = {
    "every other": lambda h: fw.concat([h[:, ::2] * h[:, ::-2], h[:, :6]], 1),
    "outer product": lambda h: (h[:, :3, None] * h[:, None, 3:7]).flatten(1),
    "transposed": lambda h: h.reshape([-1, 3, 4]).transpose([0, 2, 1]).flatten(1),
    "stacked and folded": lambda h: fw.stack([h, h * h, fw.sin(h)], -1)[..., 1:].sum(-1),
    "folded in the middle": lambda h: h.reshape([-1, 2, 3, 2]).max(2).flatten(1).tile([1, 3]),
    "einsum": lambda h: h * fw.einsum("bi,bi->b", h, h)[:, None],
    "a matrix for each row": lambda h: (
        (h.reshape([-1, 4, 3]) @ h[:, :3, None]).flatten(1).tile([1, 3])
    ),
    "product": lambda h: h * h[:, :3].prod(1, keepdim=True),
}


@pytest.mark.parametrize("name", WITHIN_ROWS)
def test_features_are_rearranged_inside_the_tile(name):
    def loss(params, x):
        d = derivatives_of(mlp(params, x, lambda z: WITHIN_ROWS[name](fw.tanh(z))), x)
        return mean_square(d(0, 0) + d(1, 1))

    check_one_phase(make(loss, [2, 12, 12, 1]), (GradientReason.FORWARD, {"order": 2}))
