"""Sparse tensors and message passing on a GPU, against the CPU."""

import numpy as np
import pytest

import framework as fw
from framework import geometric, sparse
from tests.places import assert_on_gpu_and_close

pytestmark = pytest.mark.filterwarnings("error:.* has no GPU kernel")


def results(place):
    x = fw.to_tensor(np.arange(6.0).reshape(3, 2), place=place, stop_gradient=False)
    values = np.array([1.0, 2.0, 3.0])
    a = sparse.sparse_csr_tensor([0, 1, 3], [1, 2, 0], values, place=place, stop_gradient=False)
    product = a @ x
    product.square().sum().backward()
    rearranged = sparse.sum(sparse.slice(sparse.sin(a.T + a.T), [0], [1], [3]), 0)
    return [
        product,
        fw.jit.to_static(lambda x: a @ x)(x),
        x.grad,
        a.grad.to_dense(),
        rearranged.to_dense(),
        rearranged.crows(),
        (a @ x.to_sparse_coo()).to_dense(),
        geometric.segment_max(x, [0, 0, 2]),
        geometric.send_u_recv(x, [0, 1, 2], [1, 1, 0]),
    ]


def test_results_stay_on_the_gpu_and_are_the_cpu_s():
    assert_on_gpu_and_close(results("gpu"), results("cpu"), 1e-12)


def test_a_sparse_tensor_moves_whole():
    a = sparse.sparse_coo_tensor([[1], [0]], [2.0]).cuda()
    assert_on_gpu_and_close([a.indices(), a.to_dense()], [a.cpu().indices(), a.cpu().to_dense()], 0)
