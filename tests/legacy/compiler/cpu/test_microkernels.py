"""The products of a tile against NumPy, and what their machine code keeps on the stack."""

import ctypes
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from framework.compiler.cpu.tiles.microkernels import Contraction, TileShape, product_function
from framework.compiler.cpu.tiles.panels import PanelContraction
from framework.compiler.llvm import jit
from framework.compiler.llvm.builder import POINTER, Module
from framework.compiler.llvm.target import named_target, use_target
from prim.dtypes import float32, float64

# A vector register and the stack in one instruction, on x86 and then on AArch64.
SPILL = re.compile(r"^(?=.*%[xyz]mm).*\(%r[sb]p\).*|^.*\bq\d+, \[(?:sp|x29).*", re.MULTILINE)
RUNNABLE = [name for name in ("host", "avx2", "sse2") if named_target(name).runs_here()]


def assembly(module, target):
    with jit._parsed(str(module), target) as parsed:
        return jit._code_generator(target, False).emit_assembly(parsed)


@pytest.mark.parametrize("name", RUNNABLE)
@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_a_product_takes_every_feature_once_whatever_unrolling_leaves_over(name, dtype):
    rng = np.random.default_rng(0)
    outer = 11
    with use_target(name) as target:
        tile = TileShape.on(target, dtype)
        module = Module()
        functions = {inner: product_function(module, tile, inner, outer) for inner in range(1, 10)}
        code = jit.compile_module(str(module))
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)
    for inner, function in functions.items():
        x = rng.integers(1, 9, (inner, tile.rows)).astype(dtype)
        weights = rng.integers(1, 9, (inner, outer)).astype(dtype)
        out = np.zeros((outer, tile.rows), dtype)
        signature(code.address(function))(x.ctypes.data, weights.ctypes.data, out.ctypes.data)
        assert_array_equal(out, weights.T @ x)


@pytest.mark.parametrize("name", ["sse2", "avx2", "avx512", "aarch64"])
def test_products_and_contractions_keep_their_sums_in_registers(name):
    with use_target(name) as target:
        tile = TileShape.on(target, float32)
        module = Module()
        product_function(module, tile, 50, 64)
        Contraction(tile, 50, 64).function(module)
    assert SPILL.findall(assembly(module, target)) == []


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_vectors_spill_to_an_aligned_stack(name):
    with use_target(name) as target:
        module = Module()
        b = module.function("reverse", [POINTER])
        lanes = target.lanes(float32)
        addresses = [b.offset(b.arguments[0], k * lanes, float32) for k in range(48)]
        vectors = [b.load(address, float32, lanes) for address in addresses]
        b.call("opaque")
        for vector, address in zip(vectors, reversed(addresses), strict=True):
            b.store(vector, address)
    text = assembly(module, target)
    assert SPILL.search(text)
    assert re.search(rf"andq\s+\$-{target.vector_bytes}, %rsp", text)


@pytest.mark.parametrize("name", RUNNABLE)
@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize("form", [Contraction, PanelContraction])
def test_a_contraction_adds_each_product_to_its_own_sum(name, dtype, form):
    rng = np.random.default_rng(0)
    left, right, pairs = 13, 59, 2
    with use_target(name) as target:
        contraction = form(TileShape.on(target, dtype), left, right)
        module = Module()
        function = contraction.function(module)
        code = jit.compile_module(str(module))
    values = rng.integers(1, 9, (pairs, left + right, contraction.tile.rows)).astype(dtype)
    offsets = np.array([[k * values.strides[0], left * values.strides[1]] for k in range(pairs)])
    offsets[:, 1] += offsets[:, 0]
    sums = np.ones(len(contraction.elements), dtype)
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)
    signature(code.address(function))(*(x.ctypes.data for x in (values, offsets, sums)), pairs)
    used = contraction.elements >= 0
    expected = 1 + np.einsum("pir,pjr->ij", values[:, :left], values[:, left:])
    assert_array_equal(sums[used][np.argsort(contraction.elements[used])], expected.ravel())
