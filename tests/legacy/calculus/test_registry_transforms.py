"""Every registered op under every transform, from the samples that it declares."""

import itertools

import numpy as np
import pytest

import framework as fw
import prim
from prim.dtypes import is_inexact
from prim.shapes import is_concrete

CASES = [
    pytest.param(op, sample, id=f"{name}-{k}")
    for name, op in prim.ops().items()
    for k, sample in enumerate(op.samples)
    if sample.operands
]
FLOATING_CASES = [
    case
    for case in CASES
    if any(is_inexact(x.dtype) for x in case.values[1].draw(np.random.default_rng(0)))
]


def as_list(op, attrs):
    def call(*operands):
        result = op(*operands, **attrs)
        return list(result) if op.multiple else [result]

    return call


def of_floats(op, sample, rng):
    """The op's floating results as a function of its floating operands, and values for those."""
    operands = [fw.to_tensor(array) for array in sample.draw(rng)]
    floating = [k for k, x in enumerate(operands) if is_inexact(x.dtype)]

    def function(*xs):
        given = dict(zip(floating, xs, strict=True))
        results = as_list(op, sample.attrs)(*(given.get(k, x) for k, x in enumerate(operands)))
        return [y for y in results if is_inexact(y.dtype)]

    return function, tuple(operands[k] for k in floating)


def draws_like(xs, rng):
    def draw(x):
        real = rng.normal(size=x.shape)
        return real + 1j * rng.normal(size=x.shape) if x.dtype.kind == "c" else real

    return [fw.to_tensor(np.asarray(draw(x), x.dtype)) for x in xs]


def dot(xs, ys):
    return sum(np.vdot(x.numpy(), y.numpy()).real for x, y in zip(xs, ys, strict=True))


def subsets(count):
    return [flags for flags in itertools.product((False, True), repeat=count) if any(flags)]


@pytest.mark.parametrize(("op", "sample"), FLOATING_CASES)
def test_jvp_is_the_transpose_of_vjp(op, sample):
    rng = np.random.default_rng(0)
    function, xs = of_floats(op, sample, rng)
    ys, pull_back = fw.func.vjp(function, *xs)
    cotangents = draws_like(ys, rng)
    pulled = pull_back(cotangents)
    for moving in subsets(len(xs)):
        directions = draws_like(xs, rng)
        _, pushed = fw.func.jvp(
            function,
            xs,
            [v if moves else None for v, moves in zip(directions, moving, strict=True)],
        )
        assert [(t.shape, t.dtype) for t in pushed] == [(y.shape, y.dtype) for y in ys]
        expected = dot(itertools.compress(pulled, moving), itertools.compress(directions, moving))
        assert dot(pushed, cotangents) == pytest.approx(expected, rel=1e-9, abs=1e-11), moving


@pytest.mark.parametrize(("op", "sample"), CASES)
def test_vmap_matches_a_loop(op, sample):
    rng = np.random.default_rng(1)
    function = as_list(op, sample.attrs)
    # Five is the size of no sample's axis, so a misplaced batch axis cannot broadcast by luck.
    draws = [sample.draw(rng) for _ in range(5)]
    for k, draw in enumerate(draws):
        draw[:] = [np.roll(x, k) if not is_inexact(x.dtype) and x.ndim else x for x in draw]
    types = op.result_type(draws[0], sample.attrs)
    if not all(is_concrete(known.shape) for known in (types if op.multiple else [types])):
        with pytest.raises(prim.ShapeError, match="size of its own"):
            fw.func.vmap(function)(*map(np.stack, zip(*draws, strict=True)))
        return
    for batched in subsets(len(draws[0])):
        examples = [
            [x if b else first for x, first, b in zip(draw, draws[0], batched, strict=True)]
            for draw in draws
        ]
        looped = [function(*map(fw.to_tensor, example)) for example in examples]
        columns = zip(*examples, strict=True)
        arguments = [
            fw.to_tensor(np.stack(xs) if b else xs[0])
            for xs, b in zip(columns, batched, strict=True)
        ]
        results = fw.func.vmap(function, in_axes=[0 if b else None for b in batched])(*arguments)
        for result, expected in zip(results, zip(*looped, strict=True), strict=True):
            stacked = np.stack([y.numpy() for y in expected])
            np.testing.assert_allclose(
                result.numpy(), stacked, rtol=1e-10, atol=1e-12, strict=True, err_msg=f"{batched}"
            )


@pytest.mark.parametrize(("op", "sample"), FLOATING_CASES)
def test_jet_matches_nested_jvp(op, sample):
    rng = np.random.default_rng(2)
    function, xs = of_floats(op, sample, rng)
    first, second, third = (draws_like(xs, rng) for _ in range(3))

    def along_curve(t):
        curves = zip(xs, first, second, third, strict=True)
        return function(*(x + (a + (b + c * t / 3) * t / 2) * t for x, a, b, c in curves))

    _, series = fw.func.jet(function, xs, list(zip(first, second, third, strict=True)))
    derivative = along_curve
    for order in range(3):
        derivative = lambda t, lower=derivative: fw.func.jvp(lower, (t,), (1.0,))[1]  # noqa: E731
        for terms, expected in zip(series, derivative(fw.to_tensor(np.float64(0))), strict=True):
            np.testing.assert_allclose(
                terms[order].numpy(), expected.numpy(), rtol=1e-8, atol=1e-9, strict=True
            )


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("op", "sample"), FLOATING_CASES)
def test_a_collapsed_laplacian_matches_nested_jvp(op, sample, compiled):
    rng = np.random.default_rng(3)
    function, xs = of_floats(op, sample, rng)
    first, second = (draws_like(xs, rng) for _ in range(2))

    def on_surface(p):
        surfaces = zip(xs, first, second, strict=True)
        return function(*(x + a * p[0] + b * p[1] * (1 + p[0] + p[1]) for x, a, b in surfaces))

    def second_derivative(unit):
        slope = lambda p: fw.func.jvp(on_surface, (p,), (unit,))[1]  # noqa: E731
        return fw.func.jvp(slope, (origin,), (unit,))[1]

    origin = fw.zeros([2], "float64")
    laplacian = fw.func.laplacian(on_surface)
    found = (fw.jit.to_static(laplacian, full_graph=True) if compiled else laplacian)(origin)
    for total, *terms in zip(found, *map(second_derivative, np.eye(2)), strict=True):
        np.testing.assert_allclose(total.numpy(), sum(terms).numpy(), rtol=1e-8, atol=1e-9)
