import numpy as np
import pytest

from framework.compiler.cpu.rows import take_rows
from framework.optimizer.row_ops import row_totals

rng = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64"])
@pytest.mark.parametrize("layout", [lambda x: x, np.asfortranarray, lambda x: x[::-1]])
@pytest.mark.parametrize("lowest", [0, -50])
def test_take_rows_is_numpys_indexing(dtype, layout, lowest):
    table = layout((100 * rng.normal(size=(50, 7, 11))).astype(dtype))
    indices = rng.integers(lowest, 50, (60, 70), "int32").T
    np.testing.assert_array_equal(take_rows(table, indices), table[indices])
    indices[5, 5] = 50
    with pytest.raises(IndexError):
        take_rows(table, indices)


def test_totals_tell_apart_indices_that_differ_in_any_bit():
    distinct = np.array([0, *(1 << bit for bit in range(62))])
    picks = rng.integers(0, len(distinct), 500)
    rows = rng.integers(0, 100, 500).astype("float64")
    np.testing.assert_array_equal(
        row_totals(distinct[picks], rows, height=2**62), np.bincount(picks, rows)[picks]
    )
