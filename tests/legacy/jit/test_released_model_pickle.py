"""A loaded model that the first release pickled still opens, with every op that holds graphs.

`released_model.pickle` holds `fw.jit.load` of `model`, saved for one float32 vector of 2, as
written at commit 2cbee1d.
"""

import pickle
from pathlib import Path

import numpy as np

import framework as fw


class Double(fw.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def model(x):
    x = fw.static.nn.cond(x.sum() > 0, lambda: x + 1, lambda: -x)
    (x,) = fw.static.nn.while_loop(lambda y: y.sum() < 10, lambda y: y * 2, [x])
    total, _ = fw.func.scan(lambda carry, item: (carry + item, None), 0.0, x)
    return Double.apply(fw.recompute(fw.sin, total))


def test_it_computes_what_it_did():
    loaded = pickle.loads(Path(__file__).with_name("released_model.pickle").read_bytes())
    # [1, 2] becomes [2, 3], then [4, 6], whose sum is 10.
    np.testing.assert_allclose(loaded(fw.to_tensor([1.0, 2.0])).numpy(), 2 * np.sin(10), rtol=1e-6)
