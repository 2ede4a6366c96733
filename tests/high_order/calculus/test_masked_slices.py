"""An op that declares its axis map leaks no NaN from slices that a `where` does not take.

The expected derivatives come from the same formula in built-in ops, at data with no bad slice.
"""

import numpy as np
import pytest

import framework as fw
import prim
from framework import static
from prim.primitives.solving import well_conditioned


def _unit(x, out):
    return x / fw.unsqueeze(out, -1)


row_norm = prim.register_primitive(
    "masked_row_norm",
    numpy=lambda x: np.sqrt((x * x).sum(-1)),
    infer=lambda x: prim.Type(x.shape[:-1], x.dtype),
    axis_map=lambda x: tuple(range(x.ndim - 1)),
    vjp=lambda g, out, x: fw.unsqueeze(g, -1) * _unit(x, out),
    jvp=lambda tangents, out, x: fw.sum(tangents[0] * _unit(x, out), -1),
)


def _weighted_vjp(g, out, x, w):
    scale = fw.unsqueeze(g / out, -1)
    return scale * w * x, fw.sum(0.5 * scale * x * x, list(range(x.ndim - 1)))


# All the rows share `w`.
weighted_norm = prim.register_primitive(
    "masked_weighted_norm",
    numpy=lambda x, w: np.sqrt((w * x * x).sum(-1)),
    infer=lambda x, w: prim.Type(x.shape[:-1], x.dtype),
    axis_map=lambda x, w: tuple((axis, None) for axis in range(x.ndim - 1)),
    vjp=_weighted_vjp,
)


def _grouped_vjp(g, out, x, w):
    scale = fw.unsqueeze(g / out, -1)
    return scale * fw.unsqueeze(w, 1) * x, fw.sum(0.5 * scale * x * x, 1)


# Each group of rows shares one row of `w`.
grouped_norm = prim.register_primitive(
    "masked_grouped_norm",
    numpy=lambda x, w: np.sqrt((w[:, None] * x * x).sum(-1)),
    infer=lambda x, w: prim.Type(x.shape[:-1], x.dtype),
    axis_map=lambda x, w: ((0, 0), (1, None)),
    vjp=_grouped_vjp,
)


def _distance_vjp(g, out, x, y):
    pulled = fw.unsqueeze(g / out, -1) * (x - fw.transpose(y, [1, 0]))
    return pulled, -fw.transpose(pulled, [1, 0])


# The points of `y` are its columns.
distance = prim.register_primitive(
    "masked_distance",
    numpy=lambda x, y: np.sqrt(((x - y.T) ** 2).sum(1)),
    infer=lambda x, y: prim.Type(x.shape[:1], x.dtype),
    axis_map=lambda x, y: ((0, 1),),
    vjp=_distance_vjp,
)


def _swapped_vjp(g, out, x, w):
    return _weighted_vjp(fw.transpose(g, [1, 0]), fw.transpose(out, [1, 0]), x, w)


swapped_norm = prim.register_primitive(
    "masked_swapped_norm",
    numpy=lambda x, w: np.sqrt((w * x * x).sum(-1)).T,
    infer=lambda x, w: prim.Type(x.shape[1::-1], x.dtype),
    axis_map=lambda x, w: ((1, None), (0, None)),
    vjp=_swapped_vjp,
)


def _pairwise_vjp(g, out, x, y):
    return fw.sum(0.5 * g / out * y, 1), fw.sum(0.5 * g / out * fw.unsqueeze(x, 1), 0)


pairwise_root = prim.register_primitive(
    "masked_pairwise_root",
    numpy=lambda x, y: np.sqrt(np.outer(x, y)),
    infer=lambda x, y: prim.Type((*x.shape, *y.shape), x.dtype),
    axis_map=lambda x, y: ((0, None), (None, 0)),
    vjp=_pairwise_vjp,
)

ROWS = np.array([False, True, True, False])
CELLS = np.array([[False, False, False], [False, True, True], [False, True, False]])


def draw(*shape):
    return np.random.default_rng(shape).uniform(0.5, 2.0, shape)


def spoiled(array, live, value=0.0):
    array = array.copy()
    array[~live] = value
    return array


def norm(x, w=1.0):
    return fw.sqrt((w * x * x).sum(-1))


def solve_roots(a, b):
    return prim.solve(a, fw.sqrt(b))


MATRICES = well_conditioned(4, 3, 3)(np.random.default_rng(0))
COLUMNS = np.broadcast_to(ROWS, (3, 4))
# The op, its formula, the mask, sound operands, and operands that are bad in the dead slices.
CASES = {
    "rows": (row_norm, norm, ROWS, [draw(4, 3)], [spoiled(draw(4, 3), ROWS)]),
    "cells": (row_norm, norm, CELLS, [draw(3, 3, 2)], [spoiled(draw(3, 3, 2), CELLS)]),
    "two operands": (
        distance,
        lambda x, y: norm(x - y.T),
        ROWS,
        [draw(4, 3), draw(3, 4)],
        [spoiled(draw(4, 3), ROWS), spoiled(draw(3, 4).T, ROWS).T],
    ),
    "shared operand": (
        weighted_norm,
        norm,
        ROWS,
        [draw(4, 3), draw(3)],
        [spoiled(draw(4, 3), ROWS, np.nan), draw(3)],
    ),
    "shared by cells": (
        weighted_norm,
        norm,
        CELLS,
        [draw(3, 3, 2), draw(2)],
        [spoiled(draw(3, 3, 2), CELLS), draw(2)],
    ),
    "shared in groups": (
        grouped_norm,
        lambda x, w: norm(x, w.unsqueeze(1)),
        CELLS,
        [draw(3, 3, 2), draw(3, 2)],
        [spoiled(draw(3, 3, 2), CELLS), spoiled(draw(3, 2), CELLS.any(1), np.inf)],
    ),
    "swapped axes": (
        swapped_norm,
        lambda x, w: norm(x, w).T,
        CELLS[:, 1:].T,
        [draw(3, 2, 2), draw(2)],
        [spoiled(draw(3, 2, 2), CELLS[:, 1:]), draw(2)],
    ),
    "nothing live": (
        weighted_norm,
        norm,
        np.zeros(4, bool),
        [draw(4, 3), draw(3)],
        [np.zeros((4, 3)), draw(3)],
    ),
    "rows and columns": (
        pairwise_root,
        lambda x, y: fw.sqrt(x.unsqueeze(1) * y),
        CELLS,
        [draw(3), draw(3) + 1],
        [spoiled(draw(3), CELLS.any(1)), spoiled(draw(3) + 1, CELLS.any(0), -1.0)],
    ),
    "columns of a solve": (
        solve_roots,
        solve_roots,
        COLUMNS,
        [MATRICES[0], draw(3, 4)],
        [MATRICES[0], spoiled(draw(3, 4), COLUMNS, -1.0)],
    ),
    "matrices of a solve": (
        solve_roots,
        solve_roots,
        ROWS[:, None, None],
        [MATRICES, draw(3, 2)],
        [spoiled(MATRICES, ROWS, np.nan), draw(3, 2)],
    ),
}


def derivatives(op, live, *xs, order=3):
    """The gradients of each order, each of a nonlinear function of the order below."""
    total = fw.sin(fw.where(live, op(*xs), 0.0)).sum()
    found = []
    for _ in range(order):
        gradients = fw.grad(total, list(xs), create_graph=True)
        found += gradients
        total = sum(fw.sin(g + 0.3).sum() for g in gradients)
    return found


def variables(arrays):
    return [fw.to_tensor(array, stop_gradient=False) for array in arrays]


def eager(op, live, arrays):
    return [g.numpy() for g in derivatives(op, fw.to_tensor(live), *variables(arrays))]


def compiled(op, live, arrays):
    function = fw.jit.to_static(lambda *args: derivatives(op, *args), full_graph=True)
    return [g.numpy() for g in function(fw.to_tensor(live), *variables(arrays))]


def program(op, live, arrays):
    """Interpreted, with a symbolic size for each operand's first axis."""
    main = static.Program()
    with static.program_guard(main, static.Program()):
        xs = [static.data(f"x{k}", [None, *x.shape[1:]], x.dtype) for k, x in enumerate(arrays)]
        for x in xs:
            x.stop_gradient = False
        fetches = derivatives(op, static.data("live", [None, *live.shape[1:]], "bool"), *xs)
    feed = {"live": live} | {f"x{k}": x for k, x in enumerate(arrays)}
    return static.Executor(compile=False).run(main, feed, fetches)


@pytest.mark.parametrize("engine", [eager, program, compiled])
@pytest.mark.parametrize("case", CASES)
def test_dead_slices_add_nothing_at_any_order(case, engine):
    op, formula, live, sound, bad = CASES[case]
    for found, expected in zip(engine(op, live, bad), eager(formula, live, sound), strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def test_a_nan_in_a_live_row_still_shows():
    x, w = variables([spoiled(draw(4, 3), ~ROWS), draw(3)])
    dx, dw = fw.grad(fw.where(fw.to_tensor(ROWS), weighted_norm(x, w), 0.0).sum(), [x, w])
    assert np.isnan(dx.numpy()).all(1).tolist() == ROWS.tolist()
    assert np.isnan(dw.numpy()).all()


def test_an_axis_that_is_fed_empty():
    found = program(weighted_norm, np.zeros(0, bool), [np.zeros((0, 3)), draw(3)])
    assert [g.tolist() for g in found] == [[], [0, 0, 0]] * 3


def test_each_example_of_a_vmap_has_its_own_live_rows():
    def gradient(op, x):
        def loss(w, x, live):
            return fw.where(live, op(x, w), 0.0).sum()

        return fw.func.vmap(fw.func.grad(loss), (None, 0, 0))(draw(2), x, CELLS).numpy()

    batchable = prim.register_primitive(
        "masked_batchable_norm",
        numpy=weighted_norm.kernel,
        infer=lambda x, w: prim.Type(x.shape[:-1], x.dtype),
        axis_map=lambda x, w: tuple((axis, None) for axis in range(x.ndim - 1)),
        vjp=_weighted_vjp,
        batch=lambda batched, x, w: batchable(x, w),
    )
    found = gradient(batchable, spoiled(draw(3, 3, 2), CELLS))
    np.testing.assert_allclose(found, gradient(norm, draw(3, 3, 2)), rtol=1e-12)


def test_followed_operands_that_are_not_floating():
    def vjp(g, out, x, count, flag, w):
        return None, None, None, fw.sum(0.5 * g * out / w)

    op = prim.register_primitive(
        "masked_counted_root",
        numpy=lambda x, count, flag, w: np.sqrt(w * x / (count * flag)),
        infer=lambda x, count, flag, w: x,
        axis_map=lambda *_: ((0, 0, 0, None),),
        vjp=vjp,
    )
    (w,) = variables([np.array(4.0)])
    live = fw.to_tensor(ROWS)
    out = op(fw.to_tensor(np.array([1.0, 2.0, 18.0, 1.0])), 2 * live.astype("int64"), live, w)
    assert float(fw.grad(fw.where(live, out, 0.0).sum(), w)[0]) == pytest.approx((1 + 3) / 4)
