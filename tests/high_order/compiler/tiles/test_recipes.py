"""Ingredients of published recipes keep a step on its fast path, alone and in random mixes."""

from functools import partial

import numpy as np
import pytest

import framework as fw
from framework.compiler import compiler_options
from framework.compiler.backend import host_backend
from framework.compiler.cpu.reasons import Native
from framework.compiler.native.reasons import Lowered
from framework.compiler.passes.reasons import GradientReason, ProductReason
from framework.compiler.tiles import Tiling, chunks, phases
from framework.func import grad, hessian, jacfwd, vmap
from tests.pinn_cases import assert_agree, check, derivatives_of, make, mean_square, mlp
from tests.pinn_cases import phases as phase_count

FORWARD = (GradientReason.FORWARD, {"order": 2})


def heat(u, x):
    d = derivatives_of(u, x)
    return d(1) - d(0, 0) + d() ** 2


def multiply_adds(step):
    return sum(x.facts["multiply_adds"] for x in step.explain().of(Tiling.TILED))


def causal(r, x):
    by_time = (r.reshape([8, -1]) ** 2).mean(1)
    return (fw.exp(-fw.cumsum(by_time)).detach() * by_time).mean()


WEIGHTINGS = {
    "causal": causal,
    "attention": lambda r, x: mean_square((1 + abs(r) / abs(r).max()).detach() * r),
    "top_k": lambda r, x: fw.topk(r.flatten() ** 2, 5)[0].mean(),
}
SELECTIONS = {
    "rows": lambda r, x: mean_square(r[x[:, 1] > -0.5]),
    "elements": lambda r, x: abs(r[r > r.mean().detach() * 0]).sum() + mean_square(r),
    "two masks": lambda r, x: (r * x)[x[:, 0] > 0].mean() + fw.masked_select(r, r < 0).exp().sum(),
    "nan elsewhere": lambda r, x: (fw.log(x[:, :1][x[:, 0] > 0]) * r.mean()).sum(),
}


def pinn(weighting, widths=(2, 32, 32, 32, 1), rows=104):
    return make(lambda params, x: weighting(heat(mlp(params, x), x), x), widths, rows)


@pytest.fixture
def small_chunks(monkeypatch):
    """Have layers 24 wide count as too wide for tiles, and a few points as too many."""
    limits = host_backend().tile_limits._replace(weight_bytes=4000)
    monkeypatch.setattr(type(host_backend()), "tile_limits", limits)
    monkeypatch.setattr(chunks, "_LEAST_BYTES", 60_000)
    monkeypatch.setattr(chunks, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(chunks, "_SMALLEST_CHUNK", 30_000)
    monkeypatch.setattr(chunks, "_LARGEST_CHUNK", 30_000)


@pytest.mark.parametrize("weighting", WEIGHTINGS.values(), ids=list(WEIGHTINGS))
def test_weights_that_wait_for_all_the_residuals_repeat_no_wide_product(weighting):
    step = pinn(weighting)
    check(step, FORWARD, Tiling.KEPT)
    # Only the first layer, which has two terms, runs again.
    assert multiply_adds(step) <= multiply_adds(pinn(lambda r, x: mean_square(r))) + 2 * 32


def test_products_are_computed_again_where_keeping_them_would_take_too_much(monkeypatch):
    monkeypatch.setattr(phases, "_MOST_BYTES_KEPT", 1000)
    step = pinn(causal, rows=112)
    check(step)
    assert phase_count(step) == 2 and not step.explain().of(Tiling.KEPT)


@pytest.mark.parametrize("name", ["rows", "two masks", "elements"])
def test_a_boolean_index_after_the_derivatives_keeps_one_phase(name):
    step = pinn(SELECTIONS[name], (2, 8, 8, 1))
    check(step, Tiling.SELECTED, FORWARD)
    # That one's mask waits for the mean.
    assert phase_count(step) == (2 if name == "elements" else 1)
    assert step.explain().of(Native.SUMMARY)[0].facts["calls"] == 1


def test_rows_that_a_boolean_index_leaves_out_reach_nothing():
    check(pinn(SELECTIONS["nan elsewhere"], (2, 8, 8, 1)), Tiling.SELECTED)


def test_a_mean_of_no_selected_rows_is_nan():
    f = fw.jit.to_static(lambda x: (x[x > 5].mean(), x[x > 5].sum()), full_graph=True)
    mean, total = f(fw.ones([4]))
    assert np.isnan(float(mean)) and float(total) == 0


def test_a_selection_that_cannot_be_masked_still_leaves_taylor_mode_and_tiles():
    step = pinn(lambda r, x: (r[x[:, 0] > 0] ** 2).cumsum(0).mean())
    check(step, FORWARD, Tiling.TILED)


def stacked(params, count):
    scales = fw.to_tensor(np.linspace(1, 0.7, count))
    return [p.reshape([1, -1, p.shape[-1]]) * scales.reshape([-1, 1, 1]) for p in params]


def shares_of_one_batch(params, x):
    return heat(mlp(stacked(params, 3), x.reshape([3, -1, 2])).reshape([-1, 1]), x)


def own_points(params, x):
    x = x.reshape([3, -1, 2])
    slope = fw.grad(mlp(stacked(params, 3), x), x, create_graph=True)[0]
    return slope[..., 1] - fw.grad(slope[..., 0], x, create_graph=True)[0][..., 0]


def ensemble_under_vmap(params, x):
    def member(params):
        u = lambda p: mlp(params, p).sum()  # noqa: E731
        return vmap(lambda p: fw.trace(hessian(u)(p)))(x[:200])

    return vmap(member)([p[:, 0] if k % 2 else p for k, p in enumerate(stacked(params, 3))])


def summed_networks(params, x):
    return heat(mlp(stacked(params, 3), x).sum(0), x)


@pytest.mark.parametrize(
    "residuals", [shares_of_one_batch, own_points, ensemble_under_vmap, summed_networks]
)
def test_several_networks_in_one_product_keep_taylor_mode_and_tiles(residuals):
    step = make(lambda params, x: mean_square(residuals(params, x)), [2, 8, 8, 1], rows=600)
    check(step, (Tiling.BY_NETWORK, {"count": 3}), GradientReason.FORWARD)
    assert "tiles carry" in step.explain()
    assert not step.explain().of(GradientReason.MIXES_ROWS, GradientReason.COSTLIER)[1:]


def test_a_deeponet_is_tiled_and_folds_its_last_layer_into_the_coefficients():
    def loss(params, x):
        *trunk, coefficients = params
        u = lambda x: fw.einsum("fk,nk->fn", coefficients, mlp(trunk, x))  # noqa: E731
        value, rate = fw.func.jvp(u, (x,), (fw.ones_like(x),))
        return mean_square(rate - value**2 - x[:, 0])

    step = make(loss, [2, 64, 64], rows=700, extra=[(10, 64)])
    check(step, ProductReason.REORDERED, (Tiling.TILED, {"rows": 700}))


def scratch_bytes(rows):
    step = make(lambda ps, x: mean_square(heat(mlp(ps, x), x)), [2, 512, 512, 1], rows, "float32")
    return step.explain().of(Native.SUMMARY)[0].facts["scratch_bytes"]


def test_the_memory_of_a_wide_network_does_not_grow_with_the_points():
    assert scratch_bytes(40_960) < 1.2 * scratch_bytes(4096)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("rows", [96, 101])
def test_chunks_with_and_without_points_left_over(rows):
    step = pinn(lambda r, x: fw.sqrt(mean_square(r[3:])), (2, 24, 24, 24, 1), rows)
    check(step, Tiling.CHUNKED)
    # The slice is masked and the root hoisted, so the points are passed over once.
    assert len(step.explain().of(Lowered.LOOP)) == 1 + (rows == 101)
    with compiler_options(disable=["chunks"]):
        assert not step.explain().of(Tiling.CHUNKED)


def per_point(u, x):
    def residual(p):
        return jacfwd(u)(p)[0, 1] - grad(lambda p: grad(lambda p: u(p)[0])(p)[0])(p)[0] + u(p) ** 2

    return vmap(residual)(x)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("seed", range(24))
def test_random_mixes(seed):
    rng = np.random.default_rng(seed)
    pick = lambda items: items[rng.integers(len(items))]  # noqa: E731
    losses = {**WEIGHTINGS, **SELECTIONS, "plain": lambda r, x: mean_square(r)}
    weighting = losses[pick(list(losses))]
    width = pick([8, 17, 24, 26])
    act = pick([fw.tanh, fw.sin, lambda h: fw.tanh(h)[..., ::-1] * h.mean(-1, keepdim=True)])
    spelling = pick(["batch", "batch", "per point", "networks"])
    rows = 8 * (75 if spelling == "networks" else int(rng.integers(3, 20)))

    def loss(params, x):
        if spelling == "per point":
            return weighting(per_point(partial(mlp, params, act=act), x), x)
        if spelling == "batch":
            return weighting(heat(mlp(params, x, act), x), x)
        u = mlp(stacked(params, 2), x.reshape([2, -1, 2]), act)
        return weighting(heat(u.reshape([-1, 1]), x), x)

    step = make(loss, [2, width, width, 1], rows)
    assert_agree(step.compiled(), step.eager())
