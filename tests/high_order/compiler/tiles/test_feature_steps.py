"""Running sums, gathers and scatters along the features, and rows on other axes, in a tile."""

import numpy as np
import pytest

import framework as fw
import prim
from framework.compiler import CompiledGraph
from framework.compiler.llvm.jit import compilation_count
from framework.compiler.llvm.target import named_target, use_target
from framework.compiler.passes.reasons import GradientReason
from framework.compiler.tiles import Tiling
from framework.core.graph import trace
from prim.shapes import type_of
from tests.pinn_cases import assert_agree, check, derivatives_of, make, mean_square, mlp, phases

WIDTH = 12
INDICES = np.array([3, 3, -1, 0, 11, -12, 7, 3, 5, -4, 8, 2])


def cubes(h):
    return h.reshape([-1, 2, 3, 2])


ALONG_FEATURES = {
    "cumsum": lambda h: h.cumsum(1),
    "cumsum from the end": lambda h: prim.cumsum(h, axis=1, reverse=True),
    "cumsum in the middle": lambda h: cubes(h).cumsum(2).flatten(1),
    "cumsum between transposes": lambda h: h.T.cumsum(0).T,
    "index_select": lambda h: fw.index_select(h, fw.to_tensor(INDICES), 1),
    "indices in the middle": lambda h: cubes(h)[:, :, [2, 2, -3]].flatten(1),
    "two indices": lambda h: cubes(h)[:, [[1], [-2]], [0, 2, 2]].flatten(1),
    "index_add": lambda h: fw.index_add(h, fw.to_tensor(INDICES[:5]), 1, h[:, 4:9] ** 2),
    "arithmetic between transposes": lambda h: (fw.sin(h.T) * h.T[:1] + h.T.max(0)).T,
    "joined between transposes": lambda h: fw.concat([h.T[5:], h.T[::-2][:5]]).T,
    "a sum over separate axes": lambda h: cubes(h).sum([1, 3]).tile([1, 4]),
    "a maximum around the rows": lambda h: (
        cubes(h).transpose([1, 0, 2, 3]).max([0, 2]).tile([1, 6])
    ),
    "rows in the middle": lambda h: (
        fw.sin(cubes(h).transpose([2, 0, 3, 1])).cumsum(0).transpose([1, 0, 2, 3]).flatten(1)
    ),
}


def step_with(between, total=mean_square, **options):
    def loss(params, x):
        d = derivatives_of(mlp(params, x, lambda z: between(fw.tanh(z)) / 4), x)
        return total(d(0, 0) + d(1))

    return make(loss, [2, WIDTH, WIDTH, 1], **options)


@pytest.mark.parametrize("name", ALONG_FEATURES)
def test_the_step_stays_in_one_phase(name):
    step = step_with(ALONG_FEATURES[name])
    check(step, (GradientReason.FORWARD, {"order": 2}))
    assert [decision.reason for decision in step.explain().of(Tiling)] == [Tiling.TILED]


@pytest.mark.parametrize("name", ALONG_FEATURES)
def test_a_batch_as_long_as_the_features(name):
    check(step_with(ALONG_FEATURES[name], rows=WIDTH))


@pytest.mark.parametrize("name", ["cumsum", "index_select"])
def test_a_late_factor_is_hoisted_through_them(name):
    step = step_with(ALONG_FEATURES[name], lambda r: fw.sqrt(mean_square(r)))
    check(step, Tiling.HOISTED)
    assert phases(step) == 1


@pytest.mark.parametrize("name", ["cumsum", "index_select", "rows in the middle"])
def test_they_are_masked_on_a_slice_of_the_rows(name):
    step = make(lambda p, x: mean_square(ALONG_FEATURES[name](mlp(p, x)[5:])), [2, 9, 9, WIDTH])
    check(step, Tiling.MASKED)
    assert phases(step) == 1


@pytest.mark.parametrize("name", ["cumsum", "index_select", "rows in the middle"])
def test_they_are_unstacked(name):
    def loss(params, x):
        h = fw.tanh(x @ params[0] + params[1])
        stack = fw.stack([h, h * h, fw.sin(h)], 1).reshape([-1, WIDTH])
        y = ALONG_FEATURES[name](stack @ params[2]) @ params[4]
        return mean_square(y.reshape([-1, 3]) * h[:, :3])

    step = make(loss, [2, WIDTH, WIDTH, 1], rows=101)
    check(step, (Tiling.TILED, {"rows": 101}))
    reasons = [decision.reason for decision in step.explain().of(Tiling)]
    assert reasons == [Tiling.UNSTACKED, Tiling.TILED]


@pytest.mark.parametrize("name", ["cumsum", "index_select"])
def test_they_are_tiled_under_vmap(name):
    def loss(params, x):
        def network(point):
            return mlp(params, point[None], lambda z: ALONG_FEATURES[name](fw.tanh(z)) / 4)[0, 0]

        return mean_square(fw.func.vmap(fw.func.hessian(network))(x))

    step = make(loss, [2, WIDTH, WIDTH, WIDTH, 1], rows=101)
    check(step)
    assert [decision.facts["rows"] for decision in step.explain().of(Tiling.TILED)] == [101]


@pytest.mark.parametrize("target", ["sse2", "avx2", "avx512", "aarch64"])
def test_other_processors(target):
    def between(h):
        return ALONG_FEATURES["index_select"](h.cumsum(1))

    step = step_with(between, dtype="float32")
    with use_target(target):
        assert phases(step) == 1
        if named_target(target).runs_here():
            assert_agree(step.compiled(), step.eager(), 1e-4)


def in_a_tile(function, x, *others):
    """Compile `function(x, *others)` so that it runs in a tile, whatever numbers `x` holds."""

    def with_a_network(x, *others):
        h = prim.cast(x > 0, dtype=x.dtype) + 1
        for _ in range(12):
            h = prim.tanh(prim.matmul(h, np.eye(x.shape[1], dtype=x.dtype)))
        return [function(prim.select(h > 0, x, h), *others)]

    graph = trace(with_a_network, map(type_of, (x, *others)))
    compiled = CompiledGraph(graph)
    explanation = compiled.explain([x, *others])
    assert [decision.reason for decision in explanation.of(Tiling)] == [Tiling.TILED]
    return lambda *arrays: compiled(arrays)[0]


def select_columns(x, index):
    return prim.transpose(prim.gather(prim.transpose(x, perm=(1, 0)), index), perm=(1, 0))


def add_into_columns(x, index):
    scattered = prim.scatter_add(prim.transpose(x, perm=(1, 0)), index, shape=x.shape[::-1])
    return prim.transpose(scattered, perm=(1, 0))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_running_sum_overflows_cancels_and_meets_nan_as_in_float64(reverse):
    x = np.tile(
        np.array(
            [
                [3e38, 3e38, -3e38, -3e38, 1],
                [1e8, 1, 1, -1e8, 1],
                [1, 2, np.nan, 3, 4],
                [1, np.inf, 2, -np.inf, 3],
                [-0.0, -0.0, 0.0, -0.0, -0.0],
            ],
            "float32",
        ),
        (11, 1),
    )
    order = slice(None, None, -1 if reverse else 1)
    with np.errstate(all="ignore"):
        expected = np.cumsum(x[:, order], 1, "float64")[:, order].astype("float32")
    found = in_a_tile(lambda x: prim.cumsum(x, axis=1, reverse=reverse), x)(x)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[4]), np.signbit(expected[4]))


def test_updates_to_one_feature_add_up_in_float64_and_reach_no_other():
    x = np.tile(np.array([1e8, 1, -1e8, np.nan, np.inf], "float32"), (60, 1))
    index = np.array([1, -4, 1, 4, 0])
    found = in_a_tile(add_into_columns, x, index)(x, index)
    np.testing.assert_array_equal(found, np.tile([np.inf, 1, 0, 0, np.nan], (60, 1)))


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_indices_are_read_at_each_call(dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(53, 6))
    run = in_a_tile(select_columns, x, np.zeros(9, dtype))
    before = compilation_count()
    for _ in range(3):
        index = rng.integers(0 if dtype == "uint8" else -6, 6, 9).astype(dtype)
        np.testing.assert_array_equal(run(x, index), x[:, index])
    assert compilation_count() == before


@pytest.mark.parametrize("function", [select_columns, add_into_columns])
@pytest.mark.parametrize("wrong", [6, -7, 2**40])
def test_an_index_out_of_range_raises_as_in_eager_code(function, wrong):
    x = np.ones((53, 6))
    index = np.array([0, 1, wrong, 2, 3, 4])
    with pytest.raises(IndexError) as eager:
        function(x, index)
    with pytest.raises(IndexError) as compiled:
        in_a_tile(function, x, index)(x, index)
    assert str(compiled.value) == str(eager.value)


def test_a_step_with_an_index_out_of_range_changes_nothing():
    first = fw.nn.Linear(2, WIDTH)
    last = fw.nn.Linear(WIDTH, 1)
    parameters = [*first.parameters(), *last.parameters()]
    optimizer = fw.optimizer.SGD(0.1, parameters=parameters)
    x = fw.rand([64, 2])

    @fw.jit.to_static(full_graph=True)
    def train(index):
        mean_square(last(fw.index_select(fw.tanh(first(x)), index, 1))).backward()
        optimizer.step()
        optimizer.clear_grad()

    train(fw.to_tensor(INDICES))
    assert len(train.explain(fw.to_tensor(INDICES)).of(Tiling.TILED)) == 1
    before = [parameter.numpy().copy() for parameter in parameters]
    with pytest.raises(IndexError, match="out of bounds"):
        train(fw.to_tensor(INDICES + 1))
    np.testing.assert_equal([parameter.numpy() for parameter in parameters], before)
