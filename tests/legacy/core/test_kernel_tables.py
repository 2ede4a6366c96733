"""`Op.run` asks the kernel table of its operands' place."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np

import prim
from prim.kernel_tables import KERNEL_TABLES, KernelTable


class DeviceArray(np.ndarray):
    """Stands for the arrays of another place."""


def test_another_place_joins_by_the_type_of_its_arrays(monkeypatch):
    asked = []

    def run(operands, attrs):
        return "from the table" if operands[0].dtype == "float32" else None

    def find(op):
        asked.append(op)
        return SimpleNamespace(run=run, min_size=2) if op is prim.exp else None

    def zeros(size, dtype="float32"):
        return np.zeros(size, dtype).view(DeviceArray)

    monkeypatch.setitem(KERNEL_TABLES, DeviceArray, KernelTable(find))
    assert prim.exp(zeros(2)) == "from the table"
    assert prim.exp(zeros(1)).tolist() == [1], "too small"
    assert prim.exp(zeros(2, "float64")).tolist() == [1, 1], "declined"
    assert prim.cos(zeros(2)).tolist() == [1, 1], "not in the table"
    assert prim.exp(np.zeros(2, "float32")).tolist() == [1, 1], "another place"
    assert asked == [prim.exp, prim.cos]


def test_small_arithmetic_and_large_moves_do_not_load_the_compiler():
    code = """
import sys
import numpy as np
import framework as fw
x = fw.to_tensor([1.0, 2.0], stop_gradient=False)
fw.grad(fw.tanh(2 * x), x, create_graph=True)[0].backward()
fw.to_tensor(np.zeros((300, 300))).T.reshape([-1])
sys.exit("llvmlite" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
