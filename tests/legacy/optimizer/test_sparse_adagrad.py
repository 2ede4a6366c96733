import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import framework as fw
from framework.compiler.llvm.jit import compilation_count
from framework.optimizer import SGD, Adagrad, Adam, Momentum, functional

MODES = ["eager", "static", "compiled"]


def one_by_one(row_wise):
    def reference(param, moment, indices, grad, lr, epsilon, weight_decay):
        wide = np.promote_types(param.dtype, "float32")
        for k in np.ndindex(indices.shape):
            p, h = (table[indices[k]].astype(wide) for table in (param, moment))
            g = grad[k] + weight_decay * p
            h = h + (np.mean(g * g) if row_wise else g * g)
            param[indices[k]], moment[indices[k]] = p + lr.item() * g / (np.sqrt(h) + epsilon), h
        return param, moment

    return reference


OPTIONS = st.fixed_dictionaries(
    {"epsilon": st.sampled_from([1e-5, 0.5]), "weight_decay": st.sampled_from([0.0, 0.1])}
)
# The same examples on every run, and no deadline, since a first call compiles.
REPEATABLE = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
DTYPES = st.sampled_from(["float16", "float32", "float64"])


@pytest.mark.parametrize("row_wise", [False, True])
@settings(REPEATABLE, max_examples=40)
@given(
    height=st.integers(1, 6),
    row=st.sampled_from([(), (1,), (3,), (16,), (37,), (2, 5)]),
    lookups=array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
    dtype=DTYPES,
    index_dtype=st.sampled_from(["int32", "int64"]),
    options=OPTIONS,
    seed=st.integers(0, 99),
)
def test_sparse_ops_match_numpy(row_wise, height, row, lookups, dtype, index_dtype, options, seed):
    rng, wide = np.random.default_rng(seed), np.promote_types(dtype, "float32")
    param = rng.normal(size=(height, *row)).astype(dtype)
    moment = rng.random((height,) if row_wise else param.shape).astype(dtype)
    indices, grad = (
        np.array(rng.integers(0, height, lookups), index_dtype),
        np.array(rng.normal(size=lookups + row), wide),
    )
    op = functional.row_wise_sparse_adagrad if row_wise else functional.sparse_adagrad
    fw.testing.check_op(
        op, one_by_one(row_wise), [param, moment, indices, grad, np.array([-0.3], wide)], options
    )


@settings(REPEATABLE, max_examples=12)
@given(shape=array_shapes(min_dims=0, min_side=0), dtype=DTYPES, options=OPTIONS)
def test_dense_op_matches_numpy(shape, dtype, options):
    def reference(param, moment, grad, lr, epsilon, weight_decay, decay):
        g = grad + weight_decay * param.astype("float64")
        h = decay * moment.astype("float64") + g * g
        return param + lr * g / (np.sqrt(h) + epsilon), h

    args = [np.array(x, dtype) for x in np.random.default_rng(0).uniform(1, 2, (3, *shape))]
    fw.testing.check_op(functional.adagrad, reference, [*args, -0.3], options | {"decay": 0.9})


def test_float16_is_rounded_after_each_duplicate_exactly_as_numpy_rounds():
    rng = np.random.default_rng(0)
    grad = (
        (rng.normal(size=(4000, 5)) * 10.0 ** rng.integers(-6, 3, (4000, 1)))
        .astype("float16")
        .astype("float32")
    )
    indices, tables = rng.integers(0, 1000, 4000), np.zeros((2, 1000, 5), "float16")
    found = functional.sparse_adagrad(*map(fw.to_tensor, tables), indices, grad, -0.25)
    with np.errstate(over="ignore"):
        expected = one_by_one(False)(*tables, indices, grad, np.array(-0.25), 1e-5, 0.0)
    assert np.isinf(expected[1]).any() and (abs(expected[1][expected[1] > 0]) < 6e-5).any()
    for table, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(table.numpy(), wanted)


def runner(mode, function, *examples):
    if mode == "static":
        program = fw.static.Program()
        with fw.static.program_guard(program):
            function(
                *[
                    fw.static.data(str(k), [None, *x.shape[1:]], x.dtype)
                    for k, x in enumerate(examples)
                ]
            )
        return lambda *arrays: fw.static.Executor().run(
            program, {str(k): x for k, x in enumerate(arrays)}
        )
    run = fw.jit.to_static(function, full_graph=True) if mode == "compiled" else function
    return lambda *arrays: run(*map(fw.to_tensor, arrays))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bad", [4, -1, 2**40])
def test_a_bad_index_changes_nothing(mode, bad):
    param, moment, indices = fw.ones([4, 2]), fw.ones([4, 2]), np.array([0, 1, bad])
    run = runner(
        mode,
        lambda at: functional.sparse_adagrad(param, moment, at, fw.ones([3, 2]), -0.1),
        indices,
    )
    with pytest.raises(IndexError, match=f"index {bad} "):
        run(indices)
    assert param.tolist() == moment.tolist() == [[1, 1]] * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grad": np.ones((2, 3))}, "grad"),
        ({"moment": fw.ones([4])}, "moment"),
        ({"indices": [0.0, 1.0]}, "integers"),
    ],
)
def test_operands_that_do_not_fit_are_named(change, message):
    arguments = {
        "param": fw.ones([4, 2]),
        "moment": fw.ones([4, 2]),
        "indices": [0, 1],
        "grad": np.ones((2, 2)),
    }
    with pytest.raises(ValueError, match=message):
        functional.sparse_adagrad(**arguments | change, lr=-0.1)


def trainer(mode, make_optimizer, sparse, height=12, width=5, tied=False, dtype="float64"):
    fw.set_default_dtype(dtype)
    layer = fw.nn.Embedding(height, width, sparse=sparse)
    layer.weight.set_value(np.sin(np.arange(height * width)).reshape(height, width))
    optimizer = make_optimizer(layer.parameters())

    def step(ids):
        loss = (fw.sin(layer(ids)) * layer(ids[:, :1])).sum() + (
            (layer.weight**2).sum() if tied else 0
        )
        if mode == "static":
            return optimizer.minimize(loss)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return layer.weight, runner(mode, step, np.zeros((1, 3), "int64"))


BATCHES = [
    np.array([[0, 3, 0], [3, 3, 7]]),
    np.array([[1, 0, 11]]),
    np.array([[7, 7, 7], [2, 1, 0]]),
]
EQUAL_TO_DENSE = {
    "SGD": lambda ps: SGD(0.1, ps),
    "Momentum": lambda ps: Momentum(0.1, parameters=ps),
    "Adam": lambda ps: Adam(0.1, parameters=ps),
    "Adagrad": lambda ps: Adagrad(0.1, parameters=ps, lr_decay=0.1),
    "row-wise": lambda ps: Adagrad(0.1, parameters=ps, row_wise=True),
    "decayed": lambda ps: Adagrad(0.1, parameters=ps, weight_decay=0.1),
    "clipped": lambda ps: SGD(0.1, ps, grad_clip=fw.nn.ClipGradByGlobalNorm(0.5)),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("name", "tied"), [*((name, False) for name in EQUAL_TO_DENSE), ("Adagrad", True)]
)
def test_sparse_training_equals_dense(mode, name, tied):
    table, step = trainer(mode, EQUAL_TO_DENSE[name], sparse=True, tied=tied)
    dense_table, dense_step = trainer("eager", EQUAL_TO_DENSE[name], sparse=False, tied=tied)
    for ids in BATCHES:
        step(ids)
        dense_step(ids)
    np.testing.assert_allclose(table.numpy(), dense_table.numpy(), rtol=1e-10)


def test_row_wise_adagrad_shares_one_accumulator_in_a_row():
    p = fw.to_tensor([[0.0, 0.0], [0.0, 0.0]], stop_gradient=False)
    (p * fw.to_tensor([[1.0, 7.0], [0.0, 0.0]])).sum().backward()
    Adagrad(1.0, parameters=[p], row_wise=True).step()
    np.testing.assert_allclose(p.numpy(), [[-0.2, -1.4], [0, 0]], rtol=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_lazy_adam_advances_only_the_rows_touched(mode):
    table, step = trainer(mode, lambda ps: Adam(0.1, parameters=ps, lazy_mode=True), sparse=True)
    p = table.numpy()
    m, v = np.zeros_like(p), np.zeros_like(p)
    for t, ids in enumerate(BATCHES, 1):
        step(ids)
        g, at = np.zeros_like(p), np.unique(ids)
        np.add.at(g, ids, np.cos(p[ids]) * p[ids[:, :1]])
        np.add.at(g, ids[:, 0], np.sin(p[ids]).sum(1))
        m[at], v[at] = 0.9 * m[at] + 0.1 * g[at], 0.999 * v[at] + 0.001 * g[at] ** 2
        p[at] -= 0.1 * m[at] / (1 - 0.9**t) / (np.sqrt(v[at] / (1 - 0.999**t)) + 1e-8)
    np.testing.assert_allclose(table.numpy(), p, rtol=1e-10)


@pytest.mark.parametrize("mode", MODES)
def test_a_step_allocates_for_its_rows_and_not_for_the_table(mode):
    table, step = trainer(mode, EQUAL_TO_DENSE["Adagrad"], sparse=True, height=200_000, width=8)
    kept = [step(BATCHES[0]) for _ in range(2)]
    tracemalloc.start()
    kept.append(step(BATCHES[0]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.numpy().nbytes / 20


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "keep", [lambda t: t.detach(), lambda t: t[:4], lambda t: t.reshape([-1]), lambda t: t.array()]
)
def test_whatever_saw_the_old_table_still_sees_it(mode, keep):
    table, step = trainer(mode, EQUAL_TO_DENSE["SGD"], sparse=True)
    step(BATCHES[0])
    kept, old = keep(table), table.numpy()
    before = np.array(kept)
    step(BATCHES[0])
    np.testing.assert_array_equal(np.array(kept), before)
    assert not np.array_equal(table.numpy(), old)


def test_a_tape_keeps_the_table_that_it_saved():
    table, step = trainer("eager", EQUAL_TO_DENSE["SGD"], sparse=True)
    old, pending = table.numpy(), (table * table).sum()
    step(BATCHES[0])
    np.testing.assert_allclose(fw.grad(pending, table)[0].numpy(), 2 * old)


def test_grad_hooks_and_dot_grad_see_the_whole_gradient():
    layer, ids, seen = fw.nn.Embedding(3, 1, sparse=True), fw.to_tensor([2, 0, 2]), []
    layer.weight.set_value(np.array([[1.0], [2.0], [3.0]]))
    (first,) = fw.grad((layer(ids) ** 3).sum(), layer.weight, create_graph=True)
    assert first.tolist() == [[3], [0], [54]]
    first.sum().backward()
    layer(ids).sum().backward()
    assert layer.weight.grad.tolist() == [[6 + 1], [0], [36 + 2]]
    layer.weight.register_hook(lambda g: seen.append(g.tolist()))
    layer(ids).sum().backward()
    assert seen == [[[1], [0], [2]]]


def test_threads_and_heavy_duplication_give_the_same_bits():
    ids, tables, before = (
        (np.random.default_rng(0).zipf(1.3, (4000, 3)) - 1) % 500,
        [],
        fw.get_num_threads(),
    )
    try:
        for sparse, threads in itertools.chain([(False, 1)], itertools.product([True], [1, 3])):
            fw.set_num_threads(threads)
            table, step = trainer("eager", lambda ps: SGD(0.001, ps), sparse, height=500, width=19)
            step(ids)
            tables.append(table.numpy())
    finally:
        fw.set_num_threads(before)
    np.testing.assert_array_equal(tables[1], tables[2])
    np.testing.assert_allclose(tables[1], tables[0], rtol=1e-9)


def test_eager_steps_with_ever_changing_counts_compile_rarely():
    layer, before = fw.nn.Embedding(3, 2, sparse=True), compilation_count()
    layer.weight.set_value(np.zeros((3, 2)))
    optimizer = SGD(1.0, layer.parameters())
    for count in range(100):
        layer(fw.ones([count], "int64")).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    assert layer.weight.tolist() == [[0, 0], [-4950, -4950], [0, 0]]
    assert compilation_count() - before < 20
