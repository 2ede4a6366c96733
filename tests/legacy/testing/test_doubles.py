import unittest

import numpy as np
import pytest
from numpy.testing import assert_allclose
from parameterized import parameterized

import framework as fw
from framework import testing
from framework.jit import to_static
from framework.parallel import pmap, psum
from prim.operand import RECORDER

X = np.arange(6.0).reshape(3, 2)


@pytest.fixture(autouse=True)
def fresh():
    testing.clear_trace_counter()
    testing.set_n_cpu_devices(3)
    yield
    testing.set_n_cpu_devices()


def is_traced(x):
    return x * 0 + float(RECORDER.get() is not None)


def test_fake_jit_reaches_earlier_functions_nests_and_ends():
    compiled = to_static(is_traced)
    fake = testing.fake_jit()
    assert compiled(X).all()
    fake.start()
    assert not compiled(X).any()
    with testing.fake_jit(False):
        assert compiled(X).all()
    fake.stop()
    assert compiled(X).all()
    with pytest.raises(RuntimeError, match="not been started"):
        fake.stop()


@pytest.mark.parametrize("fake_pmap", [False, True])
@pytest.mark.parametrize("fake_jit", [False, True])
def test_the_two_switches_are_independent(fake_pmap, fake_jit):
    mapped = pmap(is_traced)
    compiled = to_static(is_traced)
    with testing.fake_pmap_and_jit(fake_pmap, fake_jit):
        assert (bool(mapped(X).any()), bool(compiled(X).any())) == (not fake_pmap, not fake_jit)


def test_fake_pmap_shows_each_replicas_values_in_order():
    seen = []

    def f(x, static):
        seen.append(float(x))
        total = to_static(lambda x: psum(x, "i"))(x)
        seen.append(float(total))
        return total * static[0]

    with testing.fake_pmap():
        assert pmap(f, "i", static_broadcasted_argnums=1)(np.arange(5.0), [2]).tolist() == [20] * 5
    assert seen == [0, 1, 2, 3, 4, *[10] * 5]


def test_fake_pmap_options():
    grouped = pmap(lambda x: psum(x, "i", axis_index_groups=[[0], [1], [2]]), "i")
    for options, expected in [
        ({}, X),
        ({"jit_result": True}, X),
        ({"ignore_axis_index_groups": True}, np.tile(X.sum(0), (3, 1))),
        ({"ignore_axis_index_groups": True, "jit_result": True}, np.tile(X.sum(0), (3, 1))),
    ]:
        with testing.fake_pmap(**options):
            assert_allclose(grouped(X), expected)
    with testing.fake_pmap(jit_result=True):
        assert pmap(is_traced)(X).all()
    with testing.fake_pmap(fake_parallel_axis=True):
        assert_allclose(pmap(lambda x: psum(x.sum(axis=0), "i"), "i")(X), X.sum(0))


@pytest.mark.parametrize(
    ("name", "observed", "other"),
    [
        (to_static, to_static, pmap),
        ("framework.jit.to_static", to_static, pmap),
        ("fw.parallel.pmap", pmap, to_static),
    ],
)
def test_on_call_of_transformed_function(name, observed, other):
    calls = []
    with testing.OnCallOfTransformedFunction(
        name, lambda f, *args, **kwargs: calls.append((f, len(args), [*kwargs]))
    ):
        inside = observed(fw.add)
        unrelated = other(fw.add)
    for function in (inside, unrelated, observed(fw.add), inside):
        function(X, y=X)
    assert calls == [(inside, 1, ["y"])] * 2
    with pytest.raises(ValueError, match="neither"):
        testing.OnCallOfTransformedFunction("fw.jit.missing", print)


@pytest.mark.parametrize("transform", [to_static, lambda f: pmap(f, in_axes=(0, None))])
@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((X[:, :1], 2), r"\(points\) changed shape from \[3, 2\] to \[3, 1\]"),
        ((X.astype("float32"), 2), r"\(points\) changed dtype"),
        ((X, 3), r"\(power\) changed value from 2 to 3"),
    ],
)
def test_a_retrace_names_its_cause(transform, args, cause):
    @transform
    @testing.assert_max_traces(n=1)
    def f(points, power):
        return points**power

    f(X, 2)
    f(X + 1, 2)
    with pytest.raises(AssertionError, match=cause):
        f(*args)
    testing.clear_trace_counter()
    assert_allclose(f(*args), args[0] ** args[1])


def test_max_traces_catches_a_function_made_in_a_loop_and_ignores_eager_calls():
    with pytest.raises(AssertionError, match=r"traced 3 times.*compiled anew"):
        for _ in range(3):
            to_static(testing.assert_max_traces(lambda x: x + 1, 2))(X)
    assert testing.assert_max_traces(lambda x: x + 1, 0)(1) == 2
    with pytest.raises(ValueError, match="plain function"):
        testing.assert_max_traces(to_static(fw.sin), 1)


@testing.variants
@pytest.mark.parametrize("scale", [2, 3])
def test_variants_of_a_function(variant, scale):
    def f(x, k, *, shift):
        return {"slope": fw.grad((x**k).sum(), x)[0] + shift, "traced": is_traced(x)}

    result = variant(f, static_argnums=1)(fw.to_tensor(X, stop_gradient=False), scale, shift=X[0])
    assert_allclose(result["slope"], scale * X ** (scale - 1) + X[0])
    assert bool(result["traced"].all()) == (variant.type != "eager")


def test_variants_of_a_test_case():
    seen = []

    class Case(unittest.TestCase):
        @testing.all_variants(with_static=False)
        def test_sum(self):
            seen.append(self.variant.type)
            self.assertEqual(float(self.variant(fw.sum)(X)), 15)

        @testing.variants(with_jit=True)
        def test_unused(self, variant):
            self.assertEqual(variant.type, "jit")

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(unittest.TestResult())
    assert (sorted(seen), result.testsRun, result.failures) == (["eager", "jit", "pmap"], 4, [])
    ((_, report),) = result.errors
    assert "never applied its variant" in report
    with pytest.raises(ValueError, match="at least one"):
        testing.variants()


class TestVariantsOfAPytestClass:
    @testing.variants(with_pmap=True)
    def test_collectives_work(self, variant, tmp_path):
        assert_allclose(variant(lambda x: psum(x, "i"))(X), 3 * X)


def test_fakes_of_one_kind_stop_in_reverse_order():
    compiled = fw.jit.to_static(lambda x: x + float(x), full_graph=True)
    first = fw.testing.fake_jit().start()
    other = fw.testing.fake_pmap().start()
    second = fw.testing.fake_jit().start()
    with pytest.raises(RuntimeError, match="Stop that one first"):
        first.stop()
    for fake in (second, first, other):
        fake.stop()
    with pytest.raises(TypeError, match="symbolic"):
        compiled(fw.ones([]))


def test_variants_of_a_method_under_parameterized():
    seen = []

    class Case(unittest.TestCase):
        @parameterized.expand([(2,), (3,)])
        @fw.testing.variants(without_jit=True, with_jit=True)
        def test_scale(self, k):
            seen.append((self.variant.type, self.variant(lambda x: x * k)(fw.ones([])).item()))

    assert (
        unittest.defaultTestLoader.loadTestsFromTestCase(Case)
        .run(unittest.TestResult())
        .wasSuccessful()
    )
    assert seen == [("eager", 2), ("jit", 2), ("eager", 3), ("jit", 3)]


class TestMarksAboveVariants:
    @pytest.mark.parametrize("k", [3])
    @fw.testing.variants(without_jit=True)
    def test_scale(self, k):
        assert self.variant(lambda x: x * k)(fw.ones([])).item() == 3
