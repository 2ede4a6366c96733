import unittest

import numpy as np
from parameterized import parameterized_class

import framework as fw

CASES = [
    ([2, 3, 2], [2, 3, 2], "float32"),
    ([2, 3, 2], [2, 3, 2], "float64"),
    ([2, 3, 2, 1], [2, 3, 2, 4], "float32"),
    ([2, 3, 2, 1], [2, 3, 2, 4], "float64"),
]


@parameterized_class(
    ("place", "x_shape", "y_shape", "dtype"), [(p, *case) for p in ("cpu", "gpu") for case in CASES]
)
class TestMultiply(unittest.TestCase):
    def setUp(self):
        if self.place == "gpu" and not fw.is_compiled_with_cuda():
            self.skipTest("there is no CUDA place")
        rng = np.random.default_rng(0)
        self.args = [
            fw.to_tensor(rng.normal(size=s), self.dtype, self.place)
            for s in (self.x_shape, self.y_shape)
        ]

    def test_as_given(self):
        fw.testing.check_vjp(fw.multiply, self.args, argnums=(0, 1), order=2)

    def test_broadcast_beforehand(self):
        fw.testing.check_vjp(fw.multiply, fw.broadcast_tensors(self.args), argnums=(0, 1), order=2)
