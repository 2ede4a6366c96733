"""Arrays that a tensor hands out."""

import pickle

import numpy as np
import pytest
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


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickled_place_is_still_the_cpu(protocol):
    place = pickle.loads(pickle.dumps(fw.CPUPlace(), protocol))
    assert place == fw.CPUPlace()
    assert (fw.to_tensor([1.0], place=place) + fw.ones([1])).place == place


def test_a_capsule_comes_back_as_a_copy_and_says_so():
    x = fw.to_tensor([1.0, 2.0], place="cpu")
    assert fw.from_dlpack(fw.to_dlpack(x), device="cpu", copy=True).tolist() == [1, 2]
    with pytest.raises(BufferError, match="shared"):
        fw.from_dlpack(x, copy=False)
