"""Taylor mode, collapsed sums and row tiles against eager reverse mode, on common networks."""

import numpy as np
import pytest

import framework as fw
from framework.compiler.llvm.jit import compilation_count
from framework.compiler.llvm.target import named_target, use_target
from framework.compiler.passes.reasons import GradientReason, StreamReason
from framework.compiler.tiles import Tiling
from tests.pinn_cases import (
    ACTIVATIONS,
    Step,
    assert_agree,
    check,
    derivatives_of,
    gradient,
    kuramoto,
    layers,
    make,
    mean_square,
    mlp,
    phases,
)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_any_activation_goes_forward_and_is_tiled(name):
    step = make(lambda p, x: kuramoto(p, x, ACTIVATIONS[name]), [2, 7, 9, 1])
    check(
        step,
        (GradientReason.FORWARD, {"order": 4}),
        (StreamReason.CARRIED, {"streams": 4}),
        Tiling.TILED,
    )


@pytest.mark.parametrize("rows", [1, 7, 8, 24, 25, 3301])
def test_any_batch_size(rows):
    check(make(kuramoto, [2, 13, 5, 1], rows))


@pytest.mark.parametrize("target", ["sse2", "avx2", "avx512", "aarch64"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_other_processors(target, dtype):
    step = make(kuramoto, [2, 11, 20, 1], dtype=dtype)
    with use_target(target):
        assert phases(step) == 1
        if named_target(target).runs_here():
            assert_agree(step.compiled(), step.eager(), 1e-9 if dtype == "float64" else 1e-4)


def test_navier_stokes_with_separate_coordinates_and_trainable_coefficients():
    def loss(params, x, y, t):
        u, v, p = fw.split(mlp(params[:-2], fw.concat([x, y, t], 1)), 3, axis=1)
        total = mean_square(gradient(u, x) + gradient(v, y))
        for w, along in ((u, x), (v, y)):
            w_x, w_y, w_t = fw.grad(w, [x, y, t], create_graph=True)
            viscous = params[-1] * (gradient(w_x, x) + gradient(w_y, y))
            total = total + mean_square(
                w_t + params[-2] * (u * w_x + v * w_y) + gradient(p, along) - viscous
            )
        return total

    step = make(loss, [3, 10, 10, 3], extra=[(), (1,)], points=[(41, 1)] * 3)
    check(step, (StreamReason.CARRIED, {"streams": 3}), Tiling.TILED)


def test_gated_network_with_skips_fourier_features_and_a_hard_constraint():
    def loss(params, x):
        *net, gate_u, gate_v, frequencies = params
        phase = x @ frequencies.detach()
        features = fw.concat([fw.sin(phase), fw.cos(phase)], 1)
        u, v = fw.tanh(features @ gate_u), fw.tanh(features @ gate_v)
        raw = mlp(net, features, between=lambda before, h: before + (1 - h) * u + h * v)
        d = derivatives_of(raw * x[:, :1] * (1 - x[:, :1]) + fw.sin(x[:, 1:]), x)
        return mean_square(d(0, 0) + 2 * d(1, 1))

    step = make(loss, [6, 9, 9, 9, 1], extra=[(6, 9), (6, 9), (2, 3)], points=[(60, 2)])
    check(step, (StreamReason.COLLAPSED, {"derivatives": 2, "streams": 1}), Tiling.TILED)


def test_boundary_terms_on_other_points_and_on_a_slice():
    def loss(params, x, boundary):
        d = derivatives_of(mlp(params, x), x)
        neumann = gradient(mlp(params, boundary), boundary)[:, :1]
        return (
            mean_square(d(0, 0)[10:] + d(1)[10:]) + mean_square(d()[:10] - 1) + mean_square(neumann)
        )

    check(
        make(loss, [2, 8, 8, 1], points=[(70, 2), (19, 2)]),
        (Tiling.TILED, {"rows": 70}),
        (Tiling.TILED, {"rows": 19}),
    )


def test_padding_rows_reach_no_result():
    def loss(params, x):
        # Infinite for a row of zeros, and counted twice for a repeated one.
        return (
            fw.log(x * x).sum(1, keepdim=True) * derivatives_of(mlp(params, 1 / x), x)(0, 0)
        ).sum()

    check(make(loss, [2, 8, 8, 1], rows=25), Tiling.TILED)


def test_a_new_batch_size_compiles_no_new_code():
    make(kuramoto, [2, 10, 10, 1], rows=200).compiled()
    step = make(kuramoto, [2, 10, 10, 1], rows=333)
    before = compilation_count()
    step.compiled()
    assert compilation_count() == before
    # Only now, since the eager reference compiles kernels of its own.
    check(step)


def test_the_same_thread_count_gives_the_same_bits():
    step = make(kuramoto, [2, 20, 20, 1], rows=2000, dtype="float32")
    for first, again in zip(step.compiled(), step.compiled(), strict=True):
        np.testing.assert_array_equal(first, again)


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_results_do_not_depend_on_which_thread_takes_a_share(threads):
    """With these rows, two or three threads race for shares, and sixteen have one each."""
    step, before = make(kuramoto, [2, 20, 20, 1], rows=4001), fw.get_num_threads()
    fw.set_num_threads(threads)
    try:
        check(step, Tiling.TILED)
        first, *repeats = (step.compiled() for _ in range(10))
    finally:
        fw.set_num_threads(before)
    for again in repeats:
        np.testing.assert_equal(again, first)


@pytest.mark.parametrize("order", [4, 5, 6, 7, 8])
def test_float32_error_is_at_most_twice_that_of_nested_reverse_mode(order):
    rng = np.random.default_rng(order)
    params, x = (
        layers(rng, [1, 16, 16, 1], "float32"),
        rng.uniform(-1, 1, (512, 1)).astype("float32"),
    )

    def step(dtype):
        def derivative(_, x):
            return derivatives_of(mlp([fw.to_tensor(p, dtype) for p in params], x), x)(*[0] * order)

        return Step(derivative, [], [x.astype(dtype)])

    exact, single = step("float64").eager()[0], step("float32")
    assert single.explain().of(GradientReason.FORWARD)[-1].facts["order"] == order
    assert np.linalg.norm(single.compiled()[0] - exact) <= 2 * np.linalg.norm(
        single.eager()[0] - exact
    )


def test_totals_of_totals_cost_no_further_pass_through_the_network():
    def loss(params, x):
        r = derivatives_of(mlp(params, x), x)(0, 0)
        for _ in range(3):
            r = r / fw.abs(r).mean().detach() + x[:, :1]
        return fw.sqrt(mean_square(r))

    step = make(loss, [2, 8, 8, 1])
    check(step, (Tiling.TILED, {"phase": 2}))
    assert phases(step) == 2


def test_wide_layers_go_forward_but_are_not_tiled():
    check(
        make(kuramoto, [2, 200, 200, 1], rows=20),
        (GradientReason.FORWARD, {"order": 4}),
        Tiling.WEIGHTS_TOO_LARGE,
    )
