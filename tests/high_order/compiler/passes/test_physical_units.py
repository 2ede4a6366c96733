"""Derivatives in float32 of functions whose inputs are in metres to the Sun, or in nanometres."""

from functools import reduce

import numpy as np
import pytest

import framework as fw
from framework.compiler.passes.reasons import GradientReason, StreamReason
from tests.pinn_cases import Step, derivatives_of, gradient, layers, mean_square, mlp, phases

# A length, and a size of the solution at which the fourth derivative is representable.
SCALES = [(1.5e11, 1e11), (1e-10, 1e-10)]
scales = pytest.mark.parametrize(("length", "size"), SCALES)


def nth(y, x, order=4):
    return reduce(gradient, [x] * order, y)


def network(inputs=1):
    return layers(np.random.default_rng(0), [inputs, 8, 8, 1], "float32")


def points(*lengths, rows=20):
    return (np.random.default_rng(1).uniform(0.1, 1, (rows, len(lengths))) * lengths).astype("f4")


def leaf(array, dtype="float32"):
    return fw.to_tensor(array, dtype, stop_gradient=False)


def assert_close(result, expected):
    assert np.isfinite(expected).all()
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def check_against_float64(function, *arrays):
    """Compare with nested reverse mode in a dtype that has range to spare, and explain."""
    compiled = fw.jit.to_static(function, full_graph=True)
    arguments = [leaf(array) for array in arrays]
    expected = function(*(leaf(array, "float64") for array in arrays))
    assert_close(compiled(*arguments).numpy(), expected.numpy())
    return compiled.explain(*arguments)


# Each gives a solution of about 1, from points of about `length`.
SOLUTIONS = {
    "divided": lambda p, x, length: mlp(p, x / length),
    "centred": lambda p, x, length: mlp(p, (x - length / 2) * (2 / length)),
    "in_the_weights": lambda p, x, length: mlp([p[0] / length, *p[1:]], x),
    "by_its_own_extent": lambda p, x, length: mlp(p, x / x.detach().max()),
    "fourier_features": lambda p, x, length: mlp(p, fw.sin(3 / length * x)),
    "radial": lambda p, x, length: mlp(p, fw.sqrt((x / length) ** 2 + 1)),
    "constrained": lambda p, x, length: (x / length) * (1 - x / length) * mlp(p, x / length),
    "wave": lambda p, x, length: fw.sin(x / length),
    "polynomial": lambda p, x, length: (x / length) ** 6,
    "potential": lambda p, x, length: 1 / (x / length),
}


@scales
@pytest.mark.parametrize("name", SOLUTIONS)
def test_a_fourth_derivative_keeps_taylor_mode(name, length, size):
    def fourth(x, *params):
        return nth(SOLUTIONS[name](params, x, length) * size, x)

    explanation = check_against_float64(fourth, points(length), *network())
    assert explanation.of(StreamReason.IN_UNITS)
    assert len(explanation.of(GradientReason.FORWARD)) == 4


@scales
def test_each_gradient_made_dimensionless_in_turn(length, size):
    def sixth(x, *params):
        return reduce(lambda y, _: gradient(y, x) * length, range(6), mlp(params, x / length))

    check_against_float64(sixth, points(length), *network())


@scales
def test_a_size_that_comes_in_as_the_seed(length, size):
    def fourth(x, *params):
        return nth(mlp(params, x / length).sum() * size, x)

    check_against_float64(fourth, points(length), *network())


def test_a_single_point_at_the_origin():
    def fourth(x, *params):
        return nth(mlp(params, x / 1.5e11) * 1e11, x)

    check_against_float64(fourth, np.zeros((1, 1)), *network())


def test_tiny_points_of_an_ordinary_function_change_nothing():
    explanation = check_against_float64(lambda x: nth(3 * fw.tanh(2 * x), x, 3), points(1e-30))
    assert not explanation.of(StreamReason.IN_UNITS)


def test_one_function_follows_a_length_that_changes_and_repeats_its_bits():
    params = [fw.to_tensor(p) for p in network(2)]

    def biharmonic(x, length, size):
        d = derivatives_of(mlp(params, x / length) * size, x)
        return 0.3 * d(0, 0, 0, 0) + 0.7 * d(1, 1, 1, 1)

    compiled = fw.jit.to_static(biharmonic, full_graph=True)
    first = {}
    for length, size in [(1.0, 1.0), (100.0, 1.0), *SCALES, (100.0, 1.0), SCALES[0], (1.0, 1.0)]:
        arguments = leaf(points(length, length)), fw.to_tensor(length), fw.to_tensor(size)
        result = compiled(*arguments).numpy()
        assert_close(result, biharmonic(*arguments).numpy())
        np.testing.assert_array_equal(result, first.setdefault(length, result))


@pytest.mark.parametrize(
    ("length", "time", "size"), [(1.5e11, 3e7, 1e14), (1e-9, 1e-15, 1e-9), (1e-10, 1e12, 1e-9)]
)
def test_a_training_step_with_a_unit_for_each_column_stays_collapsed_and_tiled(length, time, size):
    def beam(params, x):
        units = fw.to_tensor([length, time], x.dtype)
        d = derivatives_of(mlp(params, x / units) * size, x)
        return mean_square(d(1, 1) * (time**2 / size) + d(0, 0, 0, 0) * (length**4 / size))

    step = Step(beam, network(2), [points(length, time, rows=100)])
    exact = Step(beam, [p.astype("f8") for p in network(2)], [step.arrays[-1].astype("f8")])
    # The last bias does not reach a derivative.
    for result, expected in zip(step.compiled()[:-1], exact.eager()[:-1], strict=True):
        assert_close(result, expected)
    assert step.explain().of(StreamReason.COLLAPSED)
    assert phases(step) == 1


def test_lengths_that_no_one_step_suits_go_in_reverse():
    def fourth(x, *params):
        slow = nth(mlp(params, x / 1e11) * 1e20, x)
        return slow + 0 * nth(fw.sin(1e3 * x), x)

    check_against_float64(fourth, points(1e11), *network())


def test_streams_that_overflow_beside_a_value_that_just_fits_go_in_reverse():
    x = np.array([[0.0], [44.0], [44.25]])
    compiled = fw.jit.to_static(lambda x: nth(1e-20 * fw.exp(2 * x), x))
    np.testing.assert_allclose(compiled(leaf(x)).numpy(), 16e-20 * np.exp(2 * x), rtol=1e-5)


def test_a_derivative_that_is_truly_zero_changes_nothing():
    params = network()
    params[-2][:] = 0
    step = Step(lambda p, x: mean_square(nth(mlp(p, x), x) - 1), params, [points(1)])
    for result, expected in zip(step.compiled(), step.eager(), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4)
    assert not step.explain().of(StreamReason.IN_UNITS)


@scales
def test_in_a_static_program(length, size):
    program = fw.static.Program()
    with fw.static.program_guard(program):
        x = fw.static.data("x", [None, 1])
        x.stop_gradient = False
        y = size * fw.sin(x / length)
        for _ in range(4):
            (y,) = fw.static.gradients(y, x)
    feed = points(length)
    (result,) = fw.static.Executor().run(program, feed={"x": feed}, fetch_list=[y])
    assert_close(result, size / length**4 * np.sin(feed.astype("f8") / length))


def across_replicas(function, x):
    devices = fw.parallel.device_count()
    fw.parallel.set_n_cpu_devices(2)
    try:
        return fw.parallel.pmap(function, "replicas")(fw.to_tensor(x, "float32")).numpy()
    finally:
        fw.parallel.set_n_cpu_devices(devices)


def test_one_replica_repeats_its_work_but_not_the_collective_after_it():
    def fourth(x):
        x = x.detach()
        x.stop_gradient = False
        length = x.detach().max()
        y = reduce(lambda y, _: gradient(y, x) * length, range(4), fw.sin(x / length))
        return fw.parallel.psum(y, "replicas")

    x = np.stack([points(1), points(1e-10)])
    expected = np.sin(x / x.max((1, 2), keepdims=True)).sum(0)
    assert_close(across_replicas(fourth, x), np.stack([expected, expected]))


def test_streams_that_follow_a_collective_warn():
    def fourth(x):
        length = fw.parallel.pmax(x.max(), "replicas")
        x = x.detach()
        x.stop_gradient = False
        return nth(1e11 * fw.sin(x / length), x)

    with pytest.warns(RuntimeWarning, match="may have left the range.*'taylor'"):
        across_replicas(fourth, np.stack([points(1.5e11)] * 2))
