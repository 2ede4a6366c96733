"""Derivatives of sparse functions, in every mode, against finite differences."""

import numpy as np
import pytest

import framework as fw
from framework import sparse

RNG = np.random.default_rng(0)
# Unsorted, with a duplicate and an empty row.
INDICES = [[2, 0, 2, 2], [1, 0, 1, 0]]


def coo(values):
    return sparse.sparse_coo_tensor(INDICES, values, [3, 2], stop_gradient=False)


def csr(values):
    return sparse.sparse_csr_tensor([0, 1, 1, 4], [0, 1, 1, 0], values, [3, 2], stop_gradient=False)


FUNCTIONS = {
    "matmul": lambda v, x: coo(v) @ x,
    "mv": lambda v, x: sparse.mv(csr(v), x[0]),
    "dense_first": lambda v, x: x @ csr(v).T,
    "sparse_product": lambda v, x: (coo(v) @ x.to_sparse_csr()).to_dense(),
    "masked_matmul": lambda v, x: sparse.masked_matmul(coo(v).to_dense(), x, csr(v)).values(),
    "elementwise": lambda v, x: (sparse.sin(coo(v)) * csr(v) - csr(v) * x[0]).to_dense(),
    "shaping": lambda v, x: sparse.sum(sparse.slice(csr(v), [0], [1], [3]), 0) @ x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_sparse_functions_to_order_3(name):
    arguments = [RNG.uniform(0.5, 1.5, shape) for shape in (4, (2, 2))]
    fw.testing.check_vjp(lambda v, x: fw.tanh(FUNCTIONS[name](v, x) / 4), arguments, order=3)
