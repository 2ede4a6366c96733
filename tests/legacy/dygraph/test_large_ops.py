"""Eager ops on large arrays run as generated code. NumPy is the reference."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
import prim
from framework.compiler import interpret
from framework.compiler.llvm.jit import compilation_count
from framework.compiler.llvm.target import host_target, use_target
from framework.core.graph import trace
from prim.families import Elementwise
from prim.kernel_tables import KERNEL_TABLES, LARGE
from prim.shapes import type_of

pytestmark = pytest.mark.skipif(
    not (host_target().is_x86 and host_target().has_fma), reason="NumPy runs every op here"
)

KERNELS = KERNEL_TABLES[np.ndarray]
ELEMENTWISE = [op for op in prim.ops().values() if isinstance(op, Elementwise) and KERNELS[op]]
SHAPE = (LARGE // 37 + 1, 37)
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "every other": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "repeated row": lambda x: np.broadcast_to(x[:1], x.shape),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
}


def normal(shape, dtype="float64", seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def natively(op, *operands, **attrs):
    result = KERNELS[op].run(operands, attrs)
    assert result is not None
    return result


def test_arithmetic_and_the_usual_activations_are_in_the_table():
    assert {prim.add, prim.multiply, prim.where, prim.exp, prim.tanh} <= set(ELEMENTWISE)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ELEMENTWISE, ids=lambda op: op.name)
def test_elementwise_ops_match_numpy_also_on_special_values(op, dtype):
    operands = [3 * normal(SHAPE, dtype, seed) for seed in range(len(op.partials))]
    special = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-30, 1e30]
    for operand, values in zip(operands[::-1], np.meshgrid(special, special), strict=False):
        operand.flat[: values.size] = values.flat
    if len(operands) == 3:
        operands[0] = operands[0] > 0
    with np.errstate(all="ignore"):
        expected = op.kernel(
            *[x if x.dtype == bool else x.astype("float64") for x in operands]
        ).astype(dtype)
    limits = np.finfo(dtype)
    assert_allclose(
        natively(op, *operands), expected, rtol=64 * limits.eps, atol=limits.tiny, strict=True
    )


@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("second", LAYOUTS)
def test_any_layout_is_read_as_it_lies(first, second):
    x, y, w = (
        LAYOUTS[first](normal(SHAPE)),
        *(LAYOUTS[second](normal(s, seed=1)) for s in (SHAPE, (37, 19))),
    )
    assert_array_equal(prim.subtract(x, y), x - y, strict=True)
    assert_allclose(natively(prim.matmul, x, w), x @ w, atol=1e-12, strict=True)
    assert_allclose(natively(prim.matmul, x.T, y), x.T @ y, rtol=1e-12, atol=1e-11, strict=True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(4000, 37), (37, 1)],
        [(1, 4000), (4000, 37)],
        [(4000, 1), (1, 37)],
        [(1, 70_000), (70_000, 1)],
        [(5, 61, 33), (33, 47)],
        [(61, 33), (5, 33, 47)],
        [(3, 1, 61, 33), (2, 33, 47)],
    ],
    ids=str,
)
def test_products_of_every_form(shapes):
    x, y = normal(shapes[0]), normal(shapes[1], seed=1)
    assert_allclose(natively(prim.matmul, x, y), x @ y, atol=1e-10, strict=True)


@pytest.mark.parametrize("axis", [(), (0,), (1,), (2,), (0, 2), (0, 1, 2)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_sums_over_any_axes(axis, keepdims):
    x = normal((300, 7, 33))
    found = natively(prim.reduce_sum, x, axis=axis, keepdims=keepdims)
    assert_allclose(found, x.sum(axis, keepdims=keepdims), atol=1e-11, strict=True)


@pytest.mark.parametrize("perm", [(0, 3, 1, 2), (3, 2, 1, 0), (1, 0, 2, 3)])
def test_a_result_keeps_the_layout_of_a_transposed_operand(perm):
    x = normal((64, 9, 8, 16)).transpose(perm)
    bias = normal((x.shape[1], 1, 1))
    found = natively(prim.add, bias, x)
    assert_array_equal(found, bias + x, strict=True)
    assert found.strides == x.strides


def test_numbers_and_smaller_operands_broadcast():
    x, row = normal(SHAPE, "float32"), normal(37, "float32")
    tensor = fw.to_tensor(x)
    assert_array_equal(
        (2 - tensor / 3.0 + fw.to_tensor(row)).numpy(), 2 - x / np.float32(3) + row, strict=True
    )
    assert_array_equal((tensor * tensor[0, 0]).numpy(), x * x[0, 0], strict=True)
    assert (tensor[:, :, None] * fw.zeros([0])).shape == [*SHAPE, 0]


def test_gradients_of_a_layer_are_those_of_calculus():
    x, w, b, seed = (
        normal((4000, 20)),
        normal((20, 30), seed=1) / 4,
        normal(30),
        normal((4000, 30), seed=2),
    )
    tensors = [fw.to_tensor(array, stop_gradient=False) for array in (x, w, b)]
    y = fw.tanh(tensors[0] @ tensors[1] + tensors[2])
    inner = seed * 2 * np.tanh(x @ w + b) / np.cosh(x @ w + b) ** 2
    found = fw.grad(y * y, tensors, fw.to_tensor(seed))
    for tensor, expected in zip(found, [inner @ w.T, x.T @ inner, inner.sum(0)], strict=True):
        assert_allclose(tensor.numpy(), expected, atol=1e-11, strict=True)


def test_other_dtypes_are_left_to_numpy():
    x = np.arange(LARGE)
    assert_array_equal(prim.multiply(x, x), x * x, strict=True)
    half = normal(LARGE, "float16")
    assert_array_equal(prim.add(half, half), half + half, strict=True)


def test_errors_name_the_op_and_the_line():
    x = fw.ones(SHAPE)
    with pytest.raises(
        prim.ShapeError, match=r"add\(float32\[1772, 37\], float32\[3\]\).*test_large_ops.py"
    ):
        x + fw.ones([3])
    with pytest.raises(prim.ShapeError, match=r"matmul.*37 columns but the second has 1772 rows"):
        x @ x
    with pytest.raises(MemoryError):
        x.reshape([-1, 1, 1]) * x.reshape([-1, 1]).expand([-1, LARGE])


def test_a_new_batch_size_compiles_nothing():
    w = normal((37, 19))

    def layer(rows):
        x = normal((rows, 37))
        natively(prim.matmul, natively(prim.multiply, x, x), w)

    layer(4001)
    before = compilation_count()
    for rows in (4003, 5001, 9999):
        layer(rows)
    assert compilation_count() == before


def test_the_interpreter_keeps_to_numpy():
    x, w = normal((500, 700), "float32"), normal((700, 90), "float32")
    graph = trace(lambda x, w: [prim.matmul(x, w)], map(type_of, (x, w)))
    assert not np.array_equal(prim.matmul(x, w), x @ w), (
        "the two must round differently for this test to tell"
    )
    assert_array_equal(interpret(graph, [x, w])[0], x @ w)


def test_threads_get_the_bits_that_one_caller_gets():
    x = normal((3000, 64), "float32")
    expected = prim.matmul(x.T, x)
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(lambda _: prim.matmul(x.T, x), range(64)):
            assert_array_equal(found, expected)


def test_eager_ops_run_while_code_is_generated_for_another_processor():
    x = normal(LARGE + 3)
    with use_target("aarch64"):
        assert_array_equal(natively(prim.divide, x, x + 9), x / (x + 9))
