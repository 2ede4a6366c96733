"""Draws from generated code equal NumPy's to the last bit, and keep loops native."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
import prim
from framework.compiler.native.reasons import Lowered
from framework.func import grad, scan, vmap
from framework.static.nn import while_loop

RNG = np.random.default_rng(0)


def both_ways(function, *arrays):
    """The results and the RNG state after them, compiled and then eager, and the explanation."""
    step = fw.jit.to_static(function, full_graph=True)
    tensors = list(map(fw.to_tensor, arrays))
    found = []
    for run in (step, function):
        fw.seed(11)
        found.append((run(*tensors).numpy(), fw.get_rng_state()))
    (compiled, state), (eager, expected_state) = found
    assert state == expected_state
    return compiled, eager, step.explain(*tensors)


@pytest.mark.parametrize("count", [1, 4, 7, 50_001])
def test_uniform_draws_are_those_of_numpys_philox(count):
    keys = RNG.integers(-(2**63), 2**63 - 1, (2, 3))
    found, _, explanation = both_ways(
        lambda keys: prim.random_uniform(keys.T, shape=(count,), dtype=np.dtype("float64")), keys
    )
    generators = (np.random.Philox(key=key.view("uint64")) for key in keys.T.copy())
    assert_array_equal(found, [np.random.Generator(x).random(count) for x in generators])
    assert explanation.of(Lowered.DRAWS)


@pytest.mark.parametrize("draw", [fw.rand, fw.randn])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [[], [3, 5], [1001]])
def test_each_example_gets_its_eager_draws(draw, dtype, shape):
    found, eager, explanation = both_ways(vmap(lambda x: draw(shape, dtype) * x), np.ones(3, dtype))
    assert_array_equal(found, eager)
    assert explanation.of(Lowered.DRAWS)


def noises(x, reverse):
    def step(y, _):
        return y, fw.stack(
            [fw.randn(y.shape, y.dtype), fw.rand(y.shape, y.dtype), fw.randn(y.shape, y.dtype)]
        )

    return scan(step, x, None, length=7, reverse=reverse)[1]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, vmap], ids=["plain", "vmap"])
def test_a_scan_that_draws_is_native(reverse, wrap):
    found, eager, explanation = both_ways(wrap(lambda x: noises(x, reverse)), np.ones((2, 3)))
    assert_array_equal(found, eager)
    assert len(np.unique(found)) == found.size
    assert explanation.of(Lowered.LOOP)


def test_the_gradient_of_a_stochastic_equation_sees_the_same_noise():
    def growth(x):
        def step(y, _):
            return y * (1 + 0.1 * fw.randn(y.shape, y.dtype)), None

        return scan(step, x, None, length=9)[0].sum()

    found, _, explanation = both_ways(grad(growth), np.ones(4))
    fw.seed(11)
    factors = [1 + 0.1 * fw.randn([4], "float64").numpy() for _ in range(9)]
    assert_allclose(found, np.prod(factors, 0), rtol=1e-13)
    assert len(explanation.of(Lowered.LOOP)) == 2


@pytest.mark.parametrize(("draw", "is_native"), [(fw.rand, True), (fw.randn, False)])
def test_rejection_sampling(draw, is_native):
    def first_above(x):
        return while_loop(lambda y: y < 0.95, lambda y: [draw([], "float64")], [x])[0]

    found, eager, explanation = both_ways(first_above, np.zeros(()))
    assert found == eager > 0.95
    assert bool(explanation.of(Lowered.LOOP)) is is_native


def test_a_key_that_depends_on_the_carry_is_not_foreseen():
    def walk(key):
        def step(key, _):
            draw = prim.random_normal(key, shape=(), dtype=np.dtype("float64"))
            return key + 1 + (draw > 0).astype("int64"), draw

        return scan(step, key, None, length=12)[1]

    found, eager, _ = both_ways(walk, np.array([5, 0]))
    assert_array_equal(found, eager)


def test_a_key_of_the_wrong_length_is_an_error():
    step = fw.jit.to_static(lambda key: prim.random_uniform(key, shape=(3,), dtype=np.dtype("f8")))
    with pytest.raises(ValueError, match="key"):
        step(fw.to_tensor([1]))
