"""A new row count reruns no pass, and still gives eager mode's results and errors."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import framework as fw
import prim
from framework.compiler import CompiledGraph, compiler_options, interpret
from framework.compiler.tiles import Tiling
from framework.core.graph import trace
from framework.core.program import BaseProgram
from prim.dims import Dim
from prim.dtypes import float64
from prim.errors import DTypeError, ShapeError
from prim.shapes import Type, type_of
from tests.changing_sizes import assert_same_as_fresh, with_rows, without_plans
from tests.pinn_cases import assert_agree, derivatives_of, kuramoto, make, mean_square, mlp

WIDTH = 6


@pytest.fixture
def runs():
    with without_plans() as counted:
        yield counted


def points(rows, columns=2):
    return np.random.default_rng(rows).uniform(-1, 1, (rows, columns))


def burgers(params, x):
    """The first rows are boundary points, as DeepXDE lays them out."""
    d = derivatives_of(mlp(params, x), x)
    residual = d(1) + d() * d(0) - 0.01 * d(0, 0)
    return mean_square(residual[30:]) + mean_square(d()[:30] - fw.sin(x[:30, :1]))


def trainer(wrap):
    fw.seed(0)
    fw.set_default_dtype("float64")
    params = [fw.create_parameter(shape) for shape in [(2, WIDTH), (WIDTH,), (WIDTH, 1), (1,)]]
    optimizer = fw.optimizer.Adam(0.01, parameters=params)

    def step(x):
        x = x.detach()
        x.stop_gradient = False
        loss = burgers(params, x)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    wrapped = wrap(step)
    return lambda rows: wrapped(fw.to_tensor(points(rows))).item()


def with_any_rows(function, columns=2):
    spec = fw.static.InputSpec([None, columns], "float64")
    return fw.jit.to_static(function, input_spec=[spec], full_graph=True)


def test_a_growing_batch_compiles_nothing_after_its_second_size(runs):
    sizes = range(300, 340)
    expected = list(map(trainer(lambda step: step), sizes))
    train = trainer(with_any_rows)
    losses = [train(rows) for rows in sizes[:2]]
    before = runs.passes
    losses += [train(rows) for rows in sizes[2:]]
    assert runs.passes == before
    np.testing.assert_allclose(losses, expected, rtol=1e-9)


def test_graphs_that_differ_in_their_row_counts_share_a_plan(runs):
    first = make(burgers, [2, WIDTH, WIDTH, 1], rows=200)
    for rows in [200, 216, 232, 264, 1000]:
        step = with_rows(first, rows)
        assert_agree(step.compiled(), step.eager())
        if rows == 264:
            assert runs.schedules == 2
    assert runs.passes == 2
    assert step.explain().of(Tiling.MASKED)[0].facts == {"rows": 1000}
    assert_same_as_fresh(step)


def test_two_row_counts_change_independently(runs):
    def loss(params, inside, boundary):
        return kuramoto(params, inside) + mean_square(mlp(params, boundary))

    for inside, boundary in [(100, 20), (101, 20), (102, 21), (150, 33), (151, 70), (90, 71)]:
        step = make(loss, [2, WIDTH, 1], points=[(inside, 2), (boundary, 2)])
        assert_agree(step.compiled(), step.eager())
    assert runs.passes == 3
    for inside, boundary in [(64, 64), (20, 100)]:
        step = make(loss, [2, WIDTH, 1], points=[(inside, 2), (boundary, 2)])
        assert_agree(step.compiled(), step.eager())


def test_a_static_program_takes_new_sizes(runs):
    fw.enable_static()
    with fw.static.program_guard(fw.static.Program()):
        x = fw.static.data("x", [None, 2], "float64")
        spread = (x - x.mean(0)).square().sum() / fw.shape(x)[0].astype("float64")
        executor = fw.static.Executor()
        for rows in range(10, 30):
            (found,) = executor.run(feed={"x": points(rows)}, fetch_list=[spread])
            np.testing.assert_allclose(found, points(rows).var(0).sum(), rtol=1e-12)
    assert runs.passes == 2


def test_a_hundred_sizes_in_turn_are_all_kept(runs, monkeypatch):
    total = CompiledGraph(trace(lambda x: [prim.mean(x)], [Type((Dim.fresh(),), float64)]))
    arrays = [np.arange(float(size)) for size in range(10, 110)]
    for x in arrays:
        total([x])
    monkeypatch.delattr(CompiledGraph, "_compile")
    assert [total([x])[0] for x in arrays] == [(x.size - 1) / 2 for x in arrays]


def test_the_masks_of_long_batches_do_not_pile_up(runs):
    first = make(burgers, [2, WIDTH, WIDTH, 1])
    types = [*map(type_of, first.arrays[:-1]), Type((Dim.fresh(), 2), float64)]
    compiled = CompiledGraph(trace(first._traced, types, BaseProgram()))
    rows = 2**21

    def compile_for(extra):
        return compiled.explain([*types[:-1], Type((rows + extra, 2), float64)])

    assert all(compile_for(extra).of(Tiling.MASKED) for extra in range(2))
    tracemalloc.start()
    try:
        for extra in range(2, 100):
            compile_for(extra)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # Each size has two masks, of a byte for each row.
    assert 2 * rows < held < 20 * 2 * rows


def test_a_wrong_dtype_is_refused_however_often_the_right_one_ran():
    x = np.ones(3)
    compiled = CompiledGraph(trace(lambda x: [x + x], [type_of(x)]))
    for _ in range(2):
        assert compiled([x])[0].tolist() == [2, 2, 2]
    for _ in range(2):
        with pytest.raises(DTypeError, match=r"Argument 0 is float32\[3\]"):
            compiled([x.astype("float32")])


def test_a_plan_serves_only_the_sizes_that_it_suits(runs):
    first = make(kuramoto, [2, WIDTH, WIDTH, 1])
    for rows in [4, 5, 5000, 7, 9, 5001]:
        step = with_rows(first, rows)
        assert bool(step.explain().of(Tiling.TILED)) == (rows >= 8)
        assert_same_as_fresh(step)


WEIGHTS = np.random.default_rng(0).normal(size=(2, WIDTH))


def net(x):
    return fw.tanh(x @ fw.to_tensor(WEIGHTS))


def slope(function):
    def differentiated(x):
        x = x.detach()
        x.stop_gradient = False
        return fw.grad(function(x).sum(), x)[0]

    return differentiated


def running_sum(x):
    return fw.func.scan(lambda total, row: (total + row, total * row), fw.zeros([2], "float64"), x)[
        1
    ]


def hooked(x):
    h = net(x)
    h.register_hook(lambda gradient: 2 * gradient)
    return h * h


FUNCTIONS = {
    "mean": lambda x: net(x).mean(0),
    "mean by hand": slope(lambda x: net(x).square().sum() / x.shape[0]),
    "variance": lambda x: net(x).var(0, unbiased=False),
    "centred": slope(lambda x: (net(x) - net(x).mean(0)) ** 3),
    "softmax": slope(lambda x: fw.nn.functional.softmax(net(x), axis=0) ** 2),
    "pairs": slope(lambda x: fw.sin(net(x) @ net(x).T)),
    "halves": lambda x: net(x)[: x.shape[0] // 2].sum(0) - net(x)[x.shape[0] // 2 :].sum(0),
    "every other": slope(lambda x: net(x)[::-2] ** 2),
    "tail": slope(lambda x: net(x)[3:] ** 2),
    "joined": lambda x: fw.concat([x, x[:2], x]).cumsum(0),
    "flat": lambda x: net(x).reshape([-1]) * fw.arange(x.shape[0] * WIDTH).astype("float64"),
    "product": lambda x: x.prod(0),
    "laplacian": lambda x: fw.func.vmap(fw.func.laplacian(lambda row: net(row).sum()))(x),
    "jvp": lambda x: fw.func.jvp(net, (x,), (fw.ones_like(x),))[1],
    "scan": running_sum,
    "hook": slope(hooked),
    "selected": lambda x: fw.masked_select(x, x > 0).sum() / 3,
}
# The rows equal each width, and then are as few as can be.
AWKWARD = [40, 41, 42, WIDTH, 2, 3, 1, 0, 43, 16, 17, 1, 2 * WIDTH, 44]


@pytest.mark.parametrize("wrap", [fw.jit.to_static, with_any_rows], ids=["retraced", "symbolic"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_awkward_sizes_give_eager_results(name, wrap, runs):
    function = FUNCTIONS[name]
    for rows in AWKWARD:
        if rows == AWKWARD[0] or wrap is fw.jit.to_static:
            compiled = wrap(function)
        x = fw.to_tensor(points(rows))
        expected = function(x).numpy()
        np.testing.assert_allclose(compiled(x).numpy(), expected, 1e-10, 1e-12, strict=True)


# The data decide a size in one of these, and in the other the row count is also a tile's width.
@pytest.mark.parametrize("wrap", [fw.jit.to_static, with_any_rows], ids=["retraced", "symbolic"])
@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"selected", "pairs"}))
def test_ordinary_sizes_rerun_no_pass(name, wrap, runs):
    compiled = wrap(FUNCTIONS[name])
    for rows in (1100, 1102):
        compiled(fw.to_tensor(points(rows)))
    before = runs.passes
    for rows in (1104, 1151):
        compiled(fw.to_tensor(points(rows)))
    assert runs.passes == before


def test_a_size_that_does_not_fit_raises_and_spoils_no_plan(runs):
    def function(x, y):
        return [prim.slice_axis(x, axis=0, start=0, size=5, step=1), x + y]

    types = [Type((Dim.fresh(),), float64) for _ in range(2)]
    compiled = CompiledGraph(trace(function, types))
    for size in (8, 9, 10):
        compiled([np.ones(size), np.ones(size)])
    with pytest.raises(ShapeError, match="5 elements from position 0 do not fit"):
        compiled([np.ones(4), np.ones(4)])
    with pytest.raises(ShapeError, match="do not broadcast"):
        compiled([np.ones(11), np.ones(12)])
    before = runs.passes
    assert compiled([np.ones(13), np.ones(13)])[1].tolist() == [2] * 13
    assert runs.passes == before
    assert compiled([np.ones(7), np.ones(1)])[1].tolist() == [2] * 7


def test_graphs_that_differ_in_more_than_sizes_each_give_their_own_result(runs):
    def variant(table, axis, exponent, dtype):
        def function(x):
            return [prim.cumsum(x**exponent, axis=axis), prim.reduce_sum(x) * table.astype(dtype)]

        return function

    table = np.arange(5000.0)
    other_table = np.append(table[:-1], 0)  # The two differ where no hash looks.
    variants = [(table, 0, 2, "f8"), (other_table, 0, 2, "f8"), (table, 1, 2, "f8")]
    for rows, settings in enumerate(3 * [*variants, (table, 0, 3, "f8"), (table, 0, 2, "f4")], 10):
        x = points(rows).astype(settings[-1])
        graph = trace(variant(*settings), [type_of(x)])
        assert_agree(CompiledGraph(graph)([x]), interpret(graph, [x]), 1e-5)


def test_options_have_their_own_plans(runs):
    first = make(kuramoto, [2, WIDTH, 1])
    for rows in (100, 101, 102):
        assert with_rows(first, rows).explain().of(Tiling.TILED)
    with compiler_options(disable=["tiles"]):
        assert not with_rows(first, 103).explain().of(Tiling.TILED)


def test_a_rule_may_read_a_size_in_any_way(runs):
    rules = [
        lambda cotangent, out, x: cotangent * float(x.shape[0]),
        lambda cotangent, out, x: cotangent * x.shape[0],
        lambda cotangent, out, x: cotangent * np.ones(x.shape).sum(0),
    ]
    for rule in rules:
        scale = prim.families.Primitive(
            "scale", doc="", kernel=lambda x: x * len(x), infer=lambda x: x, vjp=rule
        )
        for rows in (10, 11, 12, 13):
            found = fw.jit.to_static(slope(scale), full_graph=True)(fw.to_tensor(points(rows)))
            assert found.tolist() == [[rows, rows]] * rows


def test_precautions_and_surveys_are_planned_too(runs):
    def loss(params, x):
        return mean_square(1e20 * derivatives_of(mlp(params, x * 1e-5), x)(0, 0, 0, 0))

    first = make(loss, [2, WIDTH, 1], dtype="float32")
    for rows in (100, 101):
        with_rows(first, rows).compiled()
    before = runs.passes
    assert before > 2
    step = with_rows(first, 102)
    assert_agree(step.compiled(), step.eager(), 1e-4)
    assert runs.passes == before


def test_a_planned_size_follows_the_thread_count(runs):
    first = make(kuramoto, [2, 20, 20, 1])
    steps = [with_rows(first, rows) for rows in (2000, 2001, 2002)]
    threads = fw.get_num_threads()
    try:
        for count in (1, 3, 1):
            fw.set_num_threads(count)
            for step in steps:
                step.compiled()
            assert runs.passes == 2
        fw.set_num_threads(3)
        assert_same_as_fresh(steps[-1])
    finally:
        fw.set_num_threads(threads)


def test_threads_share_plans(runs):
    def function(x):
        return [prim.mean(prim.slice_axis(x, axis=0, start=1, size=x.shape[0] - 1, step=1))]

    compiled = CompiledGraph(trace(function, [Type((Dim.fresh(),), float64)]))
    sizes = range(2, 400)
    with ThreadPoolExecutor(4) as pool:
        means = list(pool.map(lambda size: compiled([np.arange(float(size))])[0], sizes))
    assert means == [size / 2 for size in sizes]


def test_a_graph_with_one_size_is_not_kept_alive(runs):
    table = np.arange(5000.0)
    x = np.ones(5000)
    CompiledGraph(trace(lambda x, table=table: [x * table], [type_of(x)]))([x])
    alive = weakref.ref(table)
    del table
    gc.collect()
    assert alive() is None


def test_a_user_s_rule_is_read_again_for_a_new_graph():
    settings = {"scale": 1.0}
    scaled = prim.composite(name="scaled_by_setting")(lambda x: x * settings["scale"])
    function = fw.jit.to_static(lambda x: scaled(x))
    for size in range(20, 26):
        settings["scale"] = float(size)
        assert function(fw.ones([size])).tolist() == [size] * size
