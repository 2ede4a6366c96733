import unittest

import numpy as np
from parameterized import parameterized, parameterized_class

import framework as fw

CASES = [([2, 3, 2], "float32"), ([2, 3, 2, 4], "float64")]


@parameterized_class(
    ("place", "shape", "dtype"), [(place, *case) for place in ("cpu", "gpu") for case in CASES]
)
class TestFourthOrder(unittest.TestCase):
    @parameterized.expand(["sin", "cos", "tanh"])
    def test_op(self, name):
        if self.place == "gpu" and not fw.is_compiled_with_cuda():
            self.skipTest("there is no CUDA place")
        x = fw.to_tensor(np.random.default_rng(0).normal(size=self.shape), self.dtype, self.place)
        fw.testing.check_vjp(getattr(fw, name), [x], order=4)
