import functools
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
import prim
from framework.parallel import axis_index, pmap, pmean, psum, set_n_cpu_devices
from prim.families import Elementwise

X = np.random.default_rng(0).normal(size=(4, 3))


@pytest.fixture(autouse=True)
def devices():
    set_n_cpu_devices(4)
    yield
    set_n_cpu_devices()


@pytest.fixture(params=["real", "fake", "fake and compiled"])
def real_or_fake(request):
    with fw.testing.fake_pmap(
        request.param != "real", jit_result=request.param == "fake and compiled"
    ):
        yield


def calling(kernel):
    """An op, known to no registry, that runs `kernel` whenever the compiled code reaches it."""
    op = Elementwise("probe", doc="", kernel=kernel, partials=[1])
    op.effectful = op.reentrant = True
    return op


def test_axes_keywords_defaults_and_partials(real_or_fake):
    def f(x, w, mode, scale=2.0, *, shift=0.0):
        return {"y": (x * w if mode == "times" else x + w) * scale + shift, "w": w}

    mapped = pmap(
        f,
        in_axes=(1, None, None, None),
        out_axes={"y": -1, "w": None},
        static_broadcasted_argnums=2,
    )
    result = mapped(X.T, X[0], "times", shift=np.arange(4.0))
    assert_allclose(result["y"], (2 * X * X[0]).T + np.arange(4))
    assert_array_equal(result["w"], X[0])
    assert_allclose(mapped(X.T, mode="plus", w=X[0], scale=3.0)["y"], 3 * (X + X[0]).T)
    assert_allclose(pmap(functools.partial(f, mode="plus", scale=1.0))(X, w=X)["y"], 2 * X)
    assert pmap(lambda: axis_index("i"), "i", axis_size=3)().tolist() == [0, 1, 2]


def test_parameters_are_read_afresh_and_get_gradients(real_or_fake):
    w = fw.to_tensor(np.ones(3), stop_gradient=False)
    mapped = pmap(lambda x: psum((x * w * w).sum(), "i"), "i", out_axes=None)
    for value in (1.0, 3.0):
        w.set_value(np.full(3, value))
        assert_allclose(fw.grad(mapped(X), w)[0], 2 * value * X.sum(0))


@pytest.mark.parametrize("fake", [False, True])
def test_a_replica_takes_its_own_gradient_of_shared_parameters(fake):
    w = fw.to_tensor(np.ones(3), stop_gradient=False)

    def step(x):
        return fw.grad((x * w).sum(), w)[0], fw.grad(pmean((x * w).sum(), "i"), w)[0]

    with fw.testing.fake_pmap(fake):
        for found in pmap(step, "i")(X):
            assert_allclose(found, X)


def test_it_is_traced_once_for_each_signature():
    traces = []
    mapped = pmap(lambda x, k: traces.append(k) or x * k, static_broadcasted_argnums=1)
    for x, k in [(X, 2), (X + 1, 2), (X, 3), (X[:2], 3), (X, 2)]:
        assert_allclose(mapped(x, k), x * k)
    assert traces == [2, 3, 3]


def test_inside_to_static_and_a_program_with_open_sizes():
    normalised = pmap(lambda x: x / psum((x * x).sum(), "i"), "i")
    assert_allclose(
        fw.jit.to_static(lambda x: normalised(x + 0) * 2, full_graph=True)(X), 2 * X / (X * X).sum()
    )
    with fw.static.program_guard(program := fw.static.Program()):
        y = normalised(fw.static.data("x", [4, None], "float64"))
    for x in (X, X[:, :2]):
        assert_allclose(fw.static.Executor().run(program, {"x": x}, [y])[0], x / (x * x).sum())


def test_replicas_run_at_the_same_time():
    everyone, threads = threading.Barrier(4, timeout=20), set()
    probe = calling(lambda x: (threads.add(threading.get_ident()), everyone.wait(), x)[-1])
    assert_array_equal(pmap(probe)(X), X)
    assert len(threads) == 4


@pytest.mark.parametrize("culprit", [0, 2])
def test_an_exception_in_one_replica_reaches_the_caller(real_or_fake, culprit):
    def kernel(x):
        if (x == culprit).any():
            raise KeyError("bad slice")
        return x

    mapped, before = pmap(lambda x: psum(calling(kernel)(x), "i"), "i"), threading.active_count()
    with pytest.raises(KeyError, match="bad slice"):
        mapped(np.arange(4.0))
    assert threading.active_count() == before
    assert mapped(np.full(4, 5.0)).tolist() == [20] * 4


def test_replicas_that_part_ways_do_not_hang():
    with fw.testing.fake_pmap(), pytest.raises(RuntimeError, match="same collectives"):
        pmap(lambda x: psum(x, "i") if x > 1 else x, "i")(np.arange(4.0))


def test_each_replica_and_each_call_draws_anew_and_the_fake_agrees():
    mapped = pmap(lambda _: psum(fw.rand([2]), "i") * 0 + fw.rand([2]), "i")
    runs = []
    for fake in (False, True):
        fw.seed(1)
        with fw.testing.fake_pmap(fake):
            runs.append(np.stack([mapped(X).numpy(), mapped(X).numpy()]))
    assert len(np.unique(runs[0])) == 16
    assert_array_equal(*runs)


def test_shared_state_cannot_be_changed():
    total = fw.zeros([3], "float64")
    with pytest.raises(RuntimeError, match="Return the new values"):
        pmap(lambda x: total.set_value(x) or x)(X)
    assert total.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pmap(fw.sin)(np.ones(5)), r"5 replicas.*device_count\(\) is 4"),
        (lambda: pmap(pmap(fw.sin))(X), "12 replicas"),
        (lambda: pmap(fw.add)(X, X[:2]), "one size"),
        (lambda: pmap(fw.sin)(1.0), "no axis 0"),
        (lambda: pmap(fw.sin)(X[:0]), "empty"),
        (lambda: pmap(fw.sin, in_axes=None)(X), "no argument is mapped"),
        (lambda: pmap(fw.sin, axis_size=2)(X), "axis_size is 2"),
        (lambda: pmap(fw.reshape, static_broadcasted_argnums=1)(X, [3]), "must be hashable"),
        (lambda: pmap(lambda x: x, static_broadcasted_argnums=1)(X), "there are 1 arguments"),
        (lambda: pmap(fw.sin, backend="gpu"), "backend must be"),
        (lambda: set_n_cpu_devices(0), "at least one"),
    ],
)
def test_bad_calls_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_python_cannot_branch_on_a_slice():
    with pytest.raises(prim.errors.NotConcreteError):
        pmap(lambda x: x if x.sum() > 0 else -x)(X)


def test_draws_under_an_outer_vmap_leave_the_random_stream_usable():
    draws = fw.func.vmap(pmap(lambda _: fw.rand([])))(X)
    assert len({*draws.flatten().tolist(), float(fw.rand([]))}) == 13


def test_collectives_inside_loops(real_or_fake):
    def f(x):
        return fw.func.scan(lambda carry, v: (psum(carry * v, "i"), carry), x[0], x)[0]

    last = X[:, 0] @ X[:, 0] * X[:, 1].sum()
    assert_allclose(pmap(f, "i")(X), last * X[:, 2].sum())
    assert_allclose(fw.func.grad(lambda x: pmap(f, "i", out_axes=None)(x))(X)[:, 2], last)


def test_a_float16_mean_does_not_overflow():
    found = pmap(lambda x: pmean(x, "i"), "i")(np.full(4, 60000, "float16"))
    assert_array_equal(found.numpy(), np.full(4, 60000, "float16"), strict=True)


def test_results_of_different_sizes_are_refused():
    with pytest.raises(RuntimeError, match="must have the same shapes"):
        pmap(lambda x: x[x > 0])(np.array([[1.0, 1.0], [1.0, -1.0]]))


def test_a_shared_array_is_a_tensor_under_a_fake_too():
    with fw.testing.fake_pmap():
        assert_allclose(
            pmap(lambda x, shared: x * shared.sin(), in_axes=(0, None))(X, X[0]), X * np.sin(X[0])
        )


def test_check_vjp_widens_the_replicas_of_a_float32_map():
    fw.testing.check_vjp(pmap(lambda x: psum(fw.sin(x), "i") * x, "i"), [X[:2].astype("float32")])
