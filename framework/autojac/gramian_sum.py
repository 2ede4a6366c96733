"""Adds up the parameters' terms of a Gramian, in memory for a few results."""

import prim
from framework.autojac import chunks
from framework.autojac.chunks import Rows, bytes_of, estimate, join_columns, map_chunks, take
from prim.dims import Size
from prim.dtypes import DType
from prim.layout import add_up, astype, full, matrix_transpose, reshaped, widened
from prim.value import Value


class GramianSum:
    """`J @ J.T` for a Jacobian of `count` rows, whose columns arrive a block at a time.

    Blocks wait until they outweigh the result, so that narrow ones share a pass over it.
    `as_loop` is that of `map_chunks`.
    """

    def __init__(self, count: Size, dtype: DType, as_loop: bool) -> None:
        self._count = count
        self._dtype = dtype
        self._as_loop = as_loop
        self._total: Value | None = None
        self._columns: list[Value] = []
        self._factors: list[tuple[Value, Value]] = []
        self._waiting_bytes = 0

    def add_columns(self, columns: Value) -> None:
        """Add a matrix of the Jacobian's columns."""
        self._columns.append(widened(columns))
        self._note_waiting(bytes_of(columns))

    def add_outer_products(self, left: Value, right: Value) -> None:
        """Add the columns of a weight whose gradient for loss `i` is `left[i].T @ right[i]`."""
        _, terms, rows = left.shape
        columns = right.shape[2]
        if _factors_are_cheaper(terms, rows, columns):
            self._factors.append((widened(left), widened(right)))
            self._note_waiting(bytes_of(left) + bytes_of(right))
            return
        row_bytes = estimate(self._count, columns) * left.dtype.itemsize
        for part in _split_last_axis(left, max(1, chunks.CHUNK_BYTES // max(1, row_bytes))):
            gradients = prim.matmul(matrix_transpose(part), right)
            self.add_columns(reshaped(gradients, (self._count, part.shape[2] * columns)))

    def result(self) -> Value:
        """Return the sum so far."""
        self._flush()
        if self._total is None:
            return full((self._count, self._count), 0, self._dtype)
        return self._total

    def _note_waiting(self, nbytes: int) -> None:
        self._waiting_bytes += nbytes
        if self._waiting_bytes >= estimate(self._count, self._count) * self._dtype.itemsize:
            self._flush()

    def _flush(self) -> None:
        if not (self._columns or self._factors):
            return
        if len(self._columns) > 1:
            self._columns = [join_columns(self._columns)]
        # For each element of the result: the sum, and two products for each pair of terms.
        numbers = 2 + sum(2 * estimate(left.shape[1]) ** 2 for left, _ in self._factors)
        row_bytes = estimate(numbers, self._count) * self._dtype.itemsize
        self._total = map_chunks(self._new_total, self._count, row_bytes, self._as_loop)
        self._columns = []
        self._factors = []
        self._waiting_bytes = 0

    def _new_total(self, rows: Rows) -> Value:
        terms = [] if self._total is None else [take(self._total, rows)]
        terms += [prim.matmul(take(x, rows), matrix_transpose(x)) for x in self._columns]
        terms += [_gramian_of_factors(left, right, rows) for left, right in self._factors]
        total = add_up([astype(term, self._dtype) for term in terms])
        assert total is not None
        return total


def _gramian_of_factors(left: Value, right: Value, rows: Rows) -> Value:
    count, terms, _ = left.shape
    chosen = count if rows is None else rows.shape[0]

    def inner_products(factor: Value) -> Value:
        width = factor.shape[2]
        some = reshaped(take(factor, rows), (chosen * terms, width))
        return prim.matmul(some, matrix_transpose(reshaped(factor, (count * terms, width))))

    products = prim.multiply(inner_products(left), inner_products(right))
    if terms == 1:
        return products
    # In two steps, since one sum over a short last axis and another is many times slower.
    partial = prim.reduce_sum(reshaped(products, (chosen, terms, count * terms)), (1,))
    return prim.reduce_sum(reshaped(partial, (chosen, count, terms)), (2,))


def _factors_are_cheaper(terms: Size, rows: Size, columns: Size) -> bool:
    if not (isinstance(terms, int) and isinstance(rows, int) and isinstance(columns, int)):
        return False
    return terms * terms * (rows + columns) <= 2 * rows * columns


def _split_last_axis(value: Value, size: int) -> list[Value]:
    length = value.shape[-1]
    if not isinstance(length, int) or length <= size:
        return [value]
    axis = value.ndim - 1
    return [
        prim.slice_axis(value, axis=axis, start=start, size=min(size, length - start), step=1)
        for start in range(0, length, size)
    ]
