"""What each op without a derivative means, in plain Python on one element or one row at a time.

The kernels are NumPy calls, so these use NumPy only to hold and to index arrays.
"""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np


def elementwise(function, dtype=None):
    """Lift a function of Python numbers to arrays. The result has `dtype`, or the operands'."""

    def reference(*arrays):
        arrays = np.broadcast_arrays(*arrays)
        elements = zip(*(array.ravel().tolist() for array in arrays), strict=True)
        results = [function(*numbers) for numbers in elements]
        return np.array(results, dtype or arrays[0].dtype).reshape(arrays[0].shape)

    return reference


def along(axis, x, function, length):
    """Replace each row along `axis` by the `length` positions that `function` finds in its list."""
    rows = np.moveaxis(x, axis, -1)
    found = [function(rows[at].tolist()) for at in np.ndindex(rows.shape[:-1])]
    return np.moveaxis(np.array(found, np.int64).reshape(*rows.shape[:-1], length), -1, axis)


def rank(number):
    """Order numbers so that NaN is the largest, and equal to itself."""
    return (1, 0) if math.isnan(number) else (0, number)


def whole(function):
    """Lift a rounding function, which Python defines for finite numbers only."""
    return elementwise(lambda x: function(x) if math.isfinite(x) else x)


def sign(x):
    return x if math.isnan(x) else (x > 0) - (x < 0)


def least_count(fraction, masses):
    """Find the first count at which the running total of the masses reaches `fraction`."""
    return next(k for k, total in enumerate(itertools.accumulate(masses)) if total >= fraction)


def poisson_quantile(fraction, rate):
    masses = (math.exp(-rate) * rate**k / math.factorial(k) for k in itertools.count())
    return least_count(fraction, masses)


def binomial_quantile(fraction, count, p):
    n = int(count)
    return least_count(
        fraction, (math.comb(n, k) * p**k * (1 - p) ** (n - k) for k in range(n + 1))
    )


def bitwise_not(x):
    if x.dtype.kind == "b":
        return elementwise(operator.not_)(x)
    all_ones = 2 ** (8 * x.itemsize) - 1 if x.dtype.kind == "u" else -1
    return elementwise(lambda number: all_ones - number)(x)


def argmax(x, *, axis):
    def first_largest(row):
        ranks = [rank(number) for number in row]
        return [ranks.index(max(ranks))]

    return along(axis, x, first_largest, 1).squeeze(axis)


def running_argmax(x, *, axis):
    def last_largest_so_far(row):
        ranked = [(rank(number), position) for position, number in enumerate(row)]
        return [max(ranked[: end + 1])[1] for end in range(len(row))]

    return along(axis, x, last_largest_so_far, x.shape[axis])


def argsort(x, *, axis, descending):
    def order(row):
        # Python's sort keeps the order of ties, in reverse too.
        return sorted(range(len(row)), key=lambda k: rank(row[k]), reverse=descending)

    return along(axis, x, order, x.shape[axis])


def searchsorted(edges, values, *, right):
    precedes = operator.le if right else operator.lt
    leading = np.broadcast_shapes(edges.shape[:-1], values.shape[:-1])
    edges = np.broadcast_to(edges, (*leading, edges.shape[-1]))
    values = np.broadcast_to(values, (*leading, values.shape[-1]))
    counts = np.zeros(values.shape, np.int64)
    for at in np.ndindex(values.shape):
        counts[at] = sum(precedes(rank(edge), rank(values[at])) for edge in edges[at[:-1]])
    return counts


def last_write(positions, *, size):
    def write_in_turn(row):
        writers = [-1] * size
        for writer, place in enumerate(row):
            writers[place] = writer
        return writers

    return along(-1, positions, write_in_turn, size)


def nonzero(x):
    found = [at for at in np.ndindex(x.shape) if x[at] != 0]
    return np.array(found, np.int64).reshape(len(found), x.ndim)


def put_rows(table, indices, rows):
    result = table.copy()
    for at in np.ndindex(indices.shape):
        result[indices[at]] = rows[at]
    return result


def row_totals(indices, rows, *, height):
    totals = np.zeros_like(rows)
    for at, other in itertools.product(np.ndindex(indices.shape), repeat=2):
        if indices[at] % height == indices[other] % height:
            totals[at] += rows[other]
    return totals


def sparse_adagrad(param, moment, indices, grad, lr, *, epsilon, weight_decay, row_wise=False):
    param = param.astype(np.float64)
    moment = moment.astype(np.float64)
    for at in np.ndindex(indices.shape):
        row = indices[at]
        gradient = grad[at] + weight_decay * param[row]
        squares = gradient**2
        moment[row] += math.fsum(squares.flat) / squares.size if row_wise else squares
        param[row] += lr.item() * gradient / (moment[row] ** 0.5 + epsilon)
    return param[indices], moment[indices]


def row_wise_sparse_adagrad(*operands, **attrs):
    return sparse_adagrad(*operands, **attrs, row_wise=True)


def solve_weights(gramian, *, method, stateful, stacked):
    """IMTL-G for two rows: the combination that projects equally on both, with weights of sum 1.

    That is the bisector, whose weights are inverse to the rows' lengths. The tests of `autojac`
    hold the other solvers against recorded values.
    """
    assert (method, gramian.shape, stateful, stacked) == ("imtlg", (2, 2), False, 0)
    first, second = (math.sqrt(gramian[k, k]) for k in range(2))
    return (np.array([second, first]) / (first + second),)


def philox(counter, key):
    """Compute one block of Philox-4x64-10 (Salmon and others, 2011): four words of 64 bits."""
    word = 2**64
    x0, x1, x2, x3 = counter
    k0, k1 = (part % word for part in key)
    for _ in range(10):
        high0, low0 = divmod(0xD2E7470EE14C6C93 * x0, word)
        high1, low1 = divmod(0xCA5A826395121157 * x2, word)
        x0, x1, x2, x3 = high1 ^ x1 ^ k0, low1, high0 ^ x3 ^ k1, low0
        k0 = (k0 + 0x9E3779B97F4A7C15) % word
        k1 = (k1 + 0xBB67AE8584CAA73B) % word
    return [x0, x1, x2, x3]


def unit_stream(key, bits):
    """Yield the leading `bits` of each word of a key's stream, as a fraction."""
    for block in itertools.count(1):
        for word in philox([block, 0, 0, 0], key):
            yield (word >> (64 - bits)) / 2**bits


def draws(keys, shape, dtype, stream):
    """Fill `shape` in row-major order from the start of each key's stream."""
    count = math.prod(shape)
    rows = [list(itertools.islice(stream(key), count)) for key in keys.reshape(-1, 2).tolist()]
    return np.array(rows, dtype).reshape((*keys.shape[:-1], *shape))


def random_uniform(keys, *, shape, dtype):
    significant_bits = {"float16": 11, "float32": 24, "float64": 53}[dtype.name]
    return draws(keys, shape, dtype, lambda key: unit_stream(key, significant_bits))


def random_normal(keys, *, shape, dtype):
    def box_muller(key):
        units = unit_stream(key, 53)
        while True:
            radius = math.sqrt(-2 * math.log(1 - next(units)))
            yield radius * math.cos(math.tau * next(units))

    return draws(keys, shape, dtype, box_muller)


def exchanged_order(pivots, *, size):
    orders = []
    for row in pivots.reshape(-1, pivots.shape[-1]).tolist():
        order = list(range(size))
        for step, pivot in enumerate(row):
            order[step], order[pivot - 1] = order[pivot - 1], order[step]
        orders.append(order)
    return np.reshape(orders, (*pivots.shape[:-1], size))


REFERENCES = {
    "argmax": argmax,
    "argsort": argsort,
    "binomial_quantile": elementwise(binomial_quantile),
    "bitwise_and": elementwise(operator.and_),
    "bitwise_not": bitwise_not,
    "bitwise_or": elementwise(operator.or_),
    "bitwise_xor": elementwise(operator.xor),
    "constant": lambda *, value: value,
    "equal": elementwise(operator.eq, bool),
    "exchanged_order": exchanged_order,
    "floor": whole(math.floor),
    "floor_divide": elementwise(lambda x, y: math.floor(Fraction(x) / Fraction(y))),
    "iota": lambda *, size, dtype: np.array(range(size), dtype),
    "label_index": lambda labels, *, count: elementwise(range(count).index, np.int64)(labels),
    "last_write": last_write,
    "less_equal": elementwise(operator.le, bool),
    "less_than": elementwise(operator.lt, bool),
    "nonzero": nonzero,
    "dynamic_iota": lambda count: np.array(range(int(count)), np.int64),
    "not_equal": elementwise(operator.ne, bool),
    "poisson_quantile": elementwise(poisson_quantile),
    "put_rows": put_rows,
    "random_normal": random_normal,
    "random_uniform": random_uniform,
    "round": whole(round),
    "row_totals": row_totals,
    "row_wise_sparse_adagrad": row_wise_sparse_adagrad,
    "running_argmax": running_argmax,
    "searchsorted": searchsorted,
    "sign": elementwise(sign),
    "size_value": lambda *, size, dtype: np.array(size, dtype),
    "solve_weights": solve_weights,
    "sparse_adagrad": sparse_adagrad,
    "stop_gradient": lambda x: x,
}
