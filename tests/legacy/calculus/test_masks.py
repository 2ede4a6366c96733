"""The branch that a `where` does not take adds nothing to a derivative."""

import numpy as np
import pytest

import framework as fw
from framework.func import jacfwd, jacrev


@pytest.mark.filterwarnings("error")
def test_the_branch_not_taken_is_silent_in_every_mode():
    def f(x):
        return fw.where(x > 0, fw.sqrt(x), 0.0).sum()

    x = np.array([-1.0, 0.0, 4.0])
    assert jacfwd(f)(x).tolist() == jacrev(f)(x).tolist() == [0, 0, 0.25]
    assert float(fw.func.laplacian(f)(x)) == -1 / 32
