"""Products that are taken in part, in slabs or in another order, against NumPy."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
from framework.compiler.passes.reasons import ProductReason

RNG = np.random.default_rng(0)


def run(function, *arrays):
    step = fw.jit.to_static(function, full_graph=True)
    tensors = list(map(fw.to_tensor, arrays))
    return step(*tensors).numpy(), step.explain(*tensors)


def integers(*shape):
    return RNG.integers(-9, 9, shape).astype(float)


@pytest.mark.parametrize("size", [256, 259, 530, 1031])
@pytest.mark.parametrize("by_columns", [False, True])
def test_a_gram_matrix_computes_little_more_than_a_triangle(size, by_columns):
    j = integers(size, 37)
    if by_columns:
        found, explanation = run(lambda j: j.T @ j, j.T.copy())
    else:
        found, explanation = run(lambda j: j @ j.T, j)
    assert_array_equal(found, j @ j.T)
    blocks = re.findall(r"matmul \[(\d+), 37\]'? @ \[37, (\d+)\]", explanation)
    assert size**2 / 2 < sum(int(m) * int(n) for m, n in blocks) <= 0.76 * size**2


@pytest.mark.parametrize("terms", [2048, 2049, 2055, 5001])
def test_a_long_sum_in_slabs_takes_every_term_once(terms):
    x = integers(terms, 5)
    g = integers(terms, 19)
    found, explanation = run(lambda x, g: x.T @ g, x, g)
    assert_array_equal(found, x.T @ g)
    assert "matmul [8, 5," in explanation


CHAINS = {
    "left": lambda x, a, b, c: (x @ a + b) @ c,
    "right": lambda x, a, b, c: c.T @ (b + x @ a).T,
    "columns": lambda x, a, b, c: c.T @ (a.T @ x.T + b[:, None]),
    "no bias": lambda x, a, b, c: x @ a @ a @ c,
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=list(CHAINS))
def test_a_chain_is_taken_in_the_cheaper_order(chain):
    arrays = [integers(900, 64), integers(64, 64), integers(64), integers(64, 3)]
    found, explanation = run(chain, *arrays)
    assert_array_equal(found, chain(*arrays))
    assert explanation.of(ProductReason.REORDERED)


@pytest.mark.parametrize(
    "chain",
    [
        lambda x, a, b, c: (x @ a + x[:, :1]) @ c,
        lambda x, a, b, c: (y := x @ a) @ c + y.sum(),
    ],
    ids=["a bias for each row", "the inner product is used again"],
)
def test_other_chains_are_left_alone(chain):
    arrays = [integers(900, 64), integers(64, 64), integers(64), integers(64, 3)]
    found, explanation = run(chain, *arrays)
    assert_array_equal(found, chain(*arrays))
    assert not explanation.of(ProductReason.REORDERED)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_matrices_whose_own_product_is_out_of_range_are_not_regrouped(scale):
    x, a, c = (np.ones(shape, "float32") for shape in [(900, 64), (64, 64), (64, 3)])
    found, _ = run(lambda x, a, c: x @ a @ c, x / scale, a * scale, c * scale)
    assert_allclose(found, 64 * 64 * scale, rtol=1e-5)


@pytest.mark.parametrize(
    "total",
    [
        lambda a, b, c, d: (a @ b - 1) - 2 * (a @ c),
        lambda a, b, c, d: (a @ b).reshape([-1]) + (d @ b + a @ c).reshape([-1]) / 4,
    ],
    ids=["left", "either"],
)
def test_products_in_a_sum_that_share_a_matrix_are_one(total):
    arrays = [integers(900, 64), integers(64, 48), integers(64, 48), integers(900, 64)]
    found, explanation = run(total, *arrays)
    assert_array_equal(found, total(*arrays))
    assert len(explanation.of(ProductReason.FACTORED)) == 1


@pytest.mark.parametrize(("size", "weight"), [(3e38, 1), (2.0**-133, 2.0**-10)])
def test_matrices_whose_own_sum_is_out_of_range_are_not_joined(size, weight):
    scale = 2.0**-20 if size > 1 else 2.0**100
    a = np.full((900, 64), scale, "float32")
    b = np.full((64, 48), size * (1 + 2.0**-10), "float32")
    found, _ = run(lambda a, b, c: a @ b * weight + a @ c * weight, a, b, b.copy())
    assert_allclose(found, 128 * scale * weight * float(b[0, 0]), rtol=1e-5)


@pytest.mark.parametrize(("m", "k", "n"), [(2, 3, 2), (3, 3, 3), (8, 8, 8), (5, 2, 7)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_batch_of_tiny_products(m, k, n, transposed):
    a = integers(3, 1, m, k)
    b = integers(11, n, k) if transposed else integers(11, k, n)
    found, _ = run(lambda a, b: a @ (b.transpose([0, 2, 1]) if transposed else b), a, b)
    assert_array_equal(found, a @ (b.mT if transposed else b))


REPEATS = {
    "edges": lambda x, h, i: fw.concat([x, h[i], h[i[::-1]]], 1),
    "only a look-up": lambda x, h, i: fw.concat([h, h, h], 1)[i],
    "neighbours": lambda x, h, i: fw.concat([h[i.reshape([-1, 4])]] * 3, 2),
    "a code": lambda x, h, i: fw.concat([x, fw.broadcast_to(h[:2].reshape([64]), [2000, 64])], 1),
    "pairs": lambda x, h, i: fw.concat(
        [fw.broadcast_to(y, [50, 50, 32]) for y in (h[:, None], h[None], h[0])], 2
    ),
}


@pytest.mark.parametrize("joined", REPEATS.values(), ids=list(REPEATS))
def test_rows_that_repeat_are_multiplied_once(joined):
    arrays = [integers(2000, 32), integers(50, 32), RNG.integers(-50, 50, 2000)]
    rows = joined(*map(fw.to_tensor, arrays)).numpy()
    w = integers(96, 40)
    found, explanation = run(lambda w, *xs: joined(*xs) @ w, w, *arrays)
    assert_array_equal(found, rows @ w)
    assert explanation.of(ProductReason.ROWS_ONCE)

    def loss(w, *xs):
        return ((joined(*xs) @ w) ** 2).sum() / 2

    rows = rows.reshape(-1, 96)
    assert_array_equal(run(fw.func.grad(loss), w, *arrays)[0], rows.T @ (rows @ w))


def test_a_row_that_nothing_looks_up_stays_out_of_the_gradient():
    table = integers(50, 96)
    table[0] = np.inf
    i = RNG.integers(1, 50, 2000)
    found, _ = run(fw.func.grad(lambda w, h, i: (h[i] @ w).sum()), integers(96, 40), table, i)
    assert_array_equal(found, table[i].T @ np.ones((2000, 40)))
