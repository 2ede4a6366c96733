"""Arrays that a tensor hands out."""

import numpy as np
from numpy.testing import assert_array_equal

import framework as fw

X = np.array([0.5, -1.0, 2.0])


def leaf():
    return fw.to_tensor(X, stop_gradient=False)


def test_dlpack_and_numpy_cannot_change_a_tensor():
    x = leaf()
    for exported in (np.from_dlpack(x), np.asarray(x), x.numpy()):
        assert_array_equal(exported, X)
        exported[:] = 0
    assert_array_equal(x.numpy(), X)
    shared = np.from_dlpack(x, copy=False)
    assert np.shares_memory(shared, x.array()) and not shared.flags.writeable
