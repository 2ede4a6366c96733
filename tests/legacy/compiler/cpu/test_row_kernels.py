"""The kernels that move, add up and update rows, against NumPy."""

import numpy as np
import pytest

import prim
from framework.compiler.backend import host_backend
from framework.compiler.cpu.rows.moves import take_rows
from framework.row_sparse import row_totals

rng = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64"])
@pytest.mark.parametrize("layout", [lambda x: x, np.asfortranarray, lambda x: x[::-1]])
@pytest.mark.parametrize("lowest", [0, -50])
def test_take_rows_is_numpys_indexing(dtype, layout, lowest):
    table = layout((100 * rng.normal(size=(50, 7, 11))).astype(dtype))
    indices = rng.integers(lowest, 50, (60, 70), "int32").T
    np.testing.assert_array_equal(take_rows(table, indices), table[indices])
    for outside in (50, -51):
        indices[5, 5] = outside
        with pytest.raises(IndexError):
            take_rows(table, indices)


def test_totals_tell_apart_indices_that_differ_in_any_bit():
    distinct = np.array([0, *(1 << bit for bit in range(62))])
    picks = rng.integers(0, len(distinct), 500)
    rows = rng.integers(0, 100, 500).astype("float64")
    np.testing.assert_array_equal(
        row_totals(distinct[picks], rows, height=2**62), np.bincount(picks, rows)[picks]
    )


def normalised_momentum(param, velocity, norm, grad, rate):
    """A rule that is not Adagrad, with two sums along the row, one of which needs the other."""
    velocity = 0.5 * velocity + grad - prim.mean(grad)
    norm = prim.maximum(norm, prim.sqrt(prim.reduce_sum(velocity * velocity)))
    return param - rate * prim.tanh(velocity / norm), velocity, norm


@pytest.mark.parametrize("width", [1, 3, 16, 37])
def test_any_rule_in_ops_updates_rows_in_turn(width):
    tables = [rng.normal(size=(9, width)), rng.normal(size=(9, width)), rng.uniform(1, 2, 9)]
    indices = rng.integers(0, 9, 40)
    gradients = rng.normal(size=(40, width))
    found = host_backend().update_rows(
        normalised_momentum, tables, indices, gradients, np.array([0.1])
    )

    param, velocity, norm = (table.copy() for table in tables)
    for k, grad in zip(indices, gradients, strict=True):
        velocity[k] = 0.5 * velocity[k] + grad - grad.mean()
        norm[k] = max(norm[k], np.linalg.norm(velocity[k]))
        param[k] -= 0.1 * np.tanh(velocity[k] / norm[k])
    for rows, table in zip(found, (param, velocity, norm), strict=True):
        np.testing.assert_allclose(rows, table[indices], rtol=1e-12, atol=1e-13)
