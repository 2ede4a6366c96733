"""Executables against the NumPy kernels of the same graphs."""

import ctypes
import gc
import mmap
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import framework as fw
import prim
from framework.compiler.cpu import code_cache, scratch
from framework.compiler.cpu.executable import CPUExecutable
from framework.compiler.cpu.loops.transposing import TransposeKernel
from framework.compiler.cpu.reasons import Fallback, Native
from framework.compiler.cpu.schedule import Schedule
from framework.compiler.decisions import Explanation
from framework.compiler.llvm.jit import compilation_count
from framework.compiler.llvm.target import current_target, named_target, use_target
from framework.core.graph import trace
from framework.core.lru_cache import LRUCache
from framework.core.replay import evaluate
from prim.dims import Dim
from prim.dtypes import bool_, float16, float32, float64, int8, int32, int64
from prim.errors import DTypeError, ShapeError
from prim.op import Op
from prim.shapes import Type, type_of

rng = np.random.default_rng(0)


@pytest.fixture(params=["host", "avx2", "sse2"])
def target(request):
    if not named_target(request.param).runs_here():
        pytest.skip(f"this processor cannot run {request.param}")
    with use_target(request.param):
        yield


@pytest.fixture(autouse=True)
def three_threads():
    before = fw.get_num_threads()
    fw.set_num_threads(3)
    yield
    fw.set_num_threads(before)


def normal(*shape, dtype=float32):
    return rng.normal(size=shape).astype(dtype)


def whole(*shape, dtype=float32):
    """Small whole numbers, whose sums and products are exact in any order."""
    return rng.integers(-4, 5, shape).astype(dtype)


def planned(function, *arrays):
    return CPUExecutable(trace(function, map(type_of, arrays)))


def kernels(plan):
    return [launch.kernel for launch in Schedule(plan._graph, None, owns_outputs=False).steps]


def explained(plan):
    return Explanation(plan.decisions())


def summary(plan):
    (decision,) = explained(plan).of(Native.SUMMARY)
    return decision.facts


def check(function, *arrays, tolerance=0.0):
    graph = trace(function, map(type_of, arrays))
    plan = CPUExecutable(graph)
    for found, expected in zip(plan(arrays), evaluate(graph, arrays), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(
            found, expected, rtol=tolerance, atol=tolerance, err_msg=explained(plan)
        )
    return plan


def swapped(x):
    return prim.transpose(x, perm=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def custom(kernel, infer=lambda types, attrs: types[0], **flags):
    op = Op("custom", doc="", kernel=kernel)
    vars(op).update(infer=infer, **flags)
    return op


def test_a_chain_with_a_broadcast_a_reshape_and_a_sum_is_one_loop(target):
    def function(x, bias):
        y = prim.tanh(prim.reshape(x + bias, shape=(6, 5, 37)))
        return [y, prim.reduce_sum(y * y, 2)]

    plan = check(function, normal(30, 37), normal(37), tolerance=1e-5)
    assert summary(plan)["launches"] == 1
    assert not explained(plan).of(Fallback)


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize("length", [4096, 4097, 8192 + 33, 30_011])
def test_a_long_loop_of_functions_takes_several_vectors_at_once(length, dtype, target):
    def function(x, row, column):
        y = prim.sin(x * column) + prim.tanh(row)
        return [y, x < row]

    arrays = [normal(*shape, dtype=dtype) for shape in [(3, length), (length,), (3, 1)]]
    arrays[0][1, -1] = 1e15  # The C library reduces this one.
    plan = check(function, *arrays, tolerance=8 * np.finfo(dtype).eps)
    assert max(kernel.lanes for kernel in kernels(plan)) > current_target().lanes(dtype)


@pytest.mark.parametrize("dtype", [float32, float64, int8, int64, bool_], ids=str)
def test_reductions_over_every_set_of_axes(dtype, target):
    ops = [prim.reduce_max, prim.reduce_min, *([] if dtype == bool_ else [prim.reduce_sum])]
    axes = [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2), ()]
    for shape in [(3, 1, 5), (70, 33, 19), (2, 3, 9001), (9001, 2, 3)]:
        check(lambda x: [op(x, axis) for op in ops for axis in axes], whole(*shape, dtype=dtype))


def test_an_extreme_keeps_nan(target):
    x = normal(5, 41)
    x[1, 40] = x[3, 0] = np.nan
    check(
        lambda x: [
            op(x, axis) for op in (prim.reduce_max, prim.reduce_min) for axis in (0, 1, None)
        ],
        x,
    )


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_long_sums_are_accurate(dtype, target):
    x = np.full((2_000_000, 2), 0.1, dtype)
    total, columns = planned(lambda x: [prim.reduce_sum(x), prim.reduce_sum(x, 0)], x)([x])
    exact = 2e6 * float(x[0, 0])
    tolerance = 3e-7 if dtype == float32 else 3e-14
    np.testing.assert_allclose([total / 2, *columns], exact, rtol=tolerance)


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_matrix_products(dtype, target):
    def products(a, b, at, bt):
        return [a @ b, swapped(at) @ b, a @ swapped(bt), swapped(at) @ swapped(bt)]

    sizes = [
        (2, 2, 2),
        (7, 1, 5),
        (1, 9, 20),
        (20, 9, 1),
        (1, 7, 1),
        (13, 17, 33),
        (101, 530, 70),
        (64, 64, 576),
    ]
    for m, k, n in [*sizes, (5, 9000, 3), (55, 3, 1500)]:
        check(products, *(whole(*shape, dtype=dtype) for shape in [(m, k), (k, n), (k, m), (n, k)]))


@pytest.mark.parametrize(
    ("left", "right"), [((3,), ()), ((), (3,)), ((2, 1), (3,)), ((2, 3), (2, 3)), ((1,), (1, 1))]
)
@pytest.mark.parametrize("m", [1, 9])
def test_batched_and_strided_products(left, right, m):
    def products(a, b):
        def stepped(x):
            return prim.slice_axis(
                x, axis=x.ndim - 1, start=x.shape[-1] - 1, size=x.shape[-1] // 2, step=-2
            )

        ones = prim.broadcast_to(np.float32(1), shape=b.shape)
        return [
            a @ b,
            a @ stepped(b),
            stepped(a) @ swapped(stepped(b)),
            a @ ones,
            swapped(b) @ swapped(a),
        ]

    check(products, whole(*left, m, 20), whole(*right, 20, 20))


@pytest.mark.parametrize("dtype", [float32, float64, bool_], ids=str)
def test_large_transposes(dtype, target):
    def function(x):
        turned = prim.transpose(x, perm=(2, 0, 1))
        repeated = prim.maximum(
            swapped(x), prim.cast(np.arange(2).reshape(2, 1, 1, 1), dtype=dtype)
        )
        return [prim.reshape(turned, shape=(x.shape[2], x.shape[0] * x.shape[1])), repeated]

    for shape in [(3, 67, 131), (2, 13, 1000)]:
        plan = check(function, whole(*shape, dtype=dtype))
        assert any(isinstance(kernel, TransposeKernel) for kernel in kernels(plan))


@pytest.mark.parametrize("seed", range(8))
def test_sliding_windows_and_their_transpose(seed):
    random = np.random.default_rng(seed)
    axes = 1 + seed % 2
    names = ("counts", "window", "stride", "dilation")
    counts, window, *spacing = (tuple(random.integers(1, 4, axes).tolist()) for _ in names)
    geometry = dict(
        zip(names[2:], spacing, strict=True), padding=tuple(random.integers(0, 2, axes).tolist())
    )

    def function(x):
        image = swapped(x) if seed > 3 else x + 1
        windows = prim.extract_windows(image, counts=counts, window=window, **geometry)
        return [windows, prim.overlap_add(windows * 2, sizes=image.shape[1:-1], **geometry)]

    assert not explained(check(function, whole(2, *[7] * axes, 5))).of(Fallback)


def broadcasts(narrow, wide):
    return len(narrow) <= len(wide) and all(
        a in (1, b) for a, b in zip(narrow[::-1], wide[::-1], strict=False)
    )


def random_step(random, values):
    x = values[random.integers(len(values))]
    axis = int(random.integers(x.ndim)) if x.ndim else None
    kind = random.integers(10) if x.ndim else 0
    if kind < 4:
        partners = [y for y in values if broadcasts(y.shape, x.shape)]
        y = partners[random.integers(len(partners))]
        return [x + y, prim.maximum(y, -x), prim.where(x < y, x, 1), x - y * 2][kind]
    if kind == 4:
        return [prim.reduce_sum, prim.reduce_max][random.integers(2)](
            x, axis, bool(random.integers(2))
        )
    if kind == 5:
        return prim.transpose(x, perm=tuple(map(int, random.permutation(x.ndim))))
    if kind == 6:
        first, *rest = random.permutation(x.shape).tolist()
        merged = (first * rest[0], *rest[1:]) if rest else (1, first)
        return prim.reshape(x, shape=(first, *rest) if random.integers(2) else merged)
    size = x.shape[axis]
    if kind == 7:
        step = int(random.choice([1, 2, -1]))
        return prim.slice_axis(
            x, axis=axis, start=0 if step > 0 else size - 1, size=(size + 1) // 2, step=step
        )
    if kind == 8:
        return prim.concat(x, x * 3, axis=axis)
    if random.integers(2):
        return prim.broadcast_to(x, shape=(2, *x.shape))
    return prim.unslice(x, axis=axis, start=1, length=2 * size + 1, step=2)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_of_views_and_loops(seed, target, monkeypatch):
    monkeypatch.setattr(code_cache, "WORTH_OPTIMISING", 0 if seed % 3 == 0 else np.inf)
    random = np.random.default_rng(seed)

    def function(*values):
        values = list(values)
        for _ in range(30):
            values.append(random_step(random, values[-5:] if random.integers(3) else values))
        return values[-4:] + values[::7]

    shape = [int(size) for size in random.choice([1, 2, 3, 6, 17, 40], 3)]
    dtype = [float64, int32][seed % 2]
    check(
        function,
        whole(*shape, dtype=dtype),
        whole(*shape[1:], dtype=dtype),
        whole(shape[0], 1, 1, dtype=dtype),
    )


def test_arguments_in_any_layout():
    x = normal(6, 35)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), float32, offset=1).reshape(x.shape)
    for layout in (np.asfortranarray(x), x[::-1, ::-1], np.broadcast_to(x[0], x.shape), unaligned):
        check(lambda x: [x * 2, swapped(x), x], layout)
    check(lambda x, y: [x * y, x], np.float32(3), np.array(2, float32))
    check(lambda x: [x + 1, prim.reduce_sum(x, 1) + 1, x @ swapped(x)], normal(3, 0))
    check(
        lambda x: [prim.cast(prim.cast(x, dtype=float32) * 2, dtype=float16) + x],
        normal(5, dtype=float16),
    )


def test_nothing_is_read_past_an_arrays_end(target):
    def before_a_guard_page(x):
        pages = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        block = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + pages), mmap.PAGESIZE, 0)
            == 0
        )
        placed = block[pages - x.nbytes : pages].view(x.dtype).reshape(x.shape)
        placed[...] = x
        return placed

    x = before_a_guard_page(whole(51, 53))
    check(
        lambda x: [x + 1, prim.reduce_sum(x, 0), swapped(x) * 2, x @ swapped(x), swapped(x) @ x], x
    )
    check(lambda x: [prim.tanh(x)], before_a_guard_page(whole(4099)), tolerance=1e-6)


def test_indices_past_two_to_the_31():
    x = np.frombuffer(mmap.mmap(-1, 2**31 + 2**20), int8)  # Untouched pages take no memory.
    x[-1] = 5
    x[2**31] = 7

    def function(x):
        pages = prim.slice_axis(x, axis=0, start=0, size=2**11 + 1, step=2**20)
        return [
            prim.reduce_sum(pages),
            prim.slice_axis(x, axis=0, start=x.shape[0] - 2, size=2, step=1) + 1,
        ]

    total, end = planned(function, x)([x])
    assert (total, end.tolist()) == (7, [1, 6])


def test_wrong_arrays_never_reach_native_code():
    x = normal(8)
    with pytest.raises(ShapeError, match=r"Argument 0 is float32\[4\].*float32\[8\]"):
        planned(lambda x: [x + 1], x)([x[:4]])
    with pytest.raises(DTypeError, match="float16"):
        planned(lambda x: [x + 1], x)([x.astype(float16)])
    with pytest.raises(ShapeError, match="result of custom"):
        planned(lambda x: [custom(lambda x: x[:2])(x) + 1], x)([x])
    with pytest.raises(MemoryError):
        planned(lambda x: [prim.broadcast_to(x, shape=(2**55, 8)) + 1], x)([x])


def test_other_ops_run_in_order_and_may_keep_their_operands():
    seen = []
    note = custom(lambda x: seen.append(x) or x[::-1], effectful=True)
    x = whole(40)
    plan = planned(lambda x: [note(x + 1), note(x * 2) + 1][1:], x)
    (first,) = plan([x])
    plan([x + 1])
    np.testing.assert_array_equal(first, x[::-1] * 2 + 1)
    np.testing.assert_array_equal(seen, [x + 1, x * 2, x + 2, x * 2 + 2])
    assert [decision.op for decision in explained(plan).of(Fallback)] == ["custom"] * 2


def test_sizes_that_depend_on_data():
    positives = custom(
        lambda x: x[x > 0], lambda types, attrs: Type((Dim.fresh(),), types[0].dtype)
    )

    def function(x):
        y = positives(x - 1)
        return [prim.reduce_sum(y * prim.broadcast_to(np.float32(2), shape=y.shape)) + x]

    check(function, whole(30))


def test_threads_share_a_plan_and_any_count_gives_the_same_bits():
    def function(x, w):
        y = prim.tanh(x @ w)
        return [prim.reduce_sum(y, 0), prim.reduce_sum(y * y)]

    arguments = [(normal(500, 100), normal(100, 300)) for _ in range(8)]
    plan = planned(function, *arguments[0])
    with ThreadPoolExecutor(8) as callers:
        shared = list(callers.map(plan, arguments * 5))
    fw.set_num_threads(1)
    for found, arrays in zip(shared, arguments * 5, strict=True):
        assert [x.tobytes() for x in found] == [x.tobytes() for x in plan(arrays)]


def test_a_long_chain_reuses_its_kernels_and_its_scratch():
    def function(x):
        for _ in range(500):
            x = prim.sin(x) - prim.reduce_max(x)
        return [x]

    x = normal(4096)
    plan = planned(function, x)
    assert (summary(plan)["kernels"], summary(plan)["calls"]) == (4, 1)
    assert plan.scratch_bytes < 4 * x.nbytes
    plan([x])
    tracemalloc.start()
    plan([x])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes


def test_a_results_memory_is_reused_only_when_no_view_of_it_lives():
    x = whole(200, 200)
    plan = planned(lambda x: [x + 1, swapped(x * 2)], x)
    first, second = plan([x])
    addresses = {first.ctypes.data, second.ctypes.data}
    kept = [first[5:].T[::2], np.from_dlpack(second)]
    del first, second
    later = plan([-x])
    assert addresses.isdisjoint(result.ctypes.data for result in later)
    np.testing.assert_array_equal(kept[0], (x + 1)[5:].T[::2])
    np.testing.assert_array_equal(kept[1], 2 * x.T)
    del kept
    assert {result.ctypes.data for result in plan([x])} == addresses


def test_large_scratch_goes_with_its_plan():
    x = whole(4000)
    plan = planned(
        lambda x: [
            prim.reduce_sum((y := prim.reshape(x, shape=(4000, 1)) * x) - prim.reduce_max(y))
        ],
        x,
    )
    plan([x])
    assert max(block.size for block in scratch._spare_scratch) >= 64_000_000
    del plan
    gc.collect()
    assert not scratch._spare_scratch


def test_an_interrupt_leaves_the_plan_and_the_pool_sound():
    x = whole(300, 300)
    plan = planned(lambda x: [(x @ x + 1) * 2], x)
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(10):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.002)
                for _ in range(100_000):
                    plan([x])
            np.testing.assert_array_equal(plan([x])[0], (x @ x + 1) * 2)
    finally:
        signal.signal(signal.SIGVTALRM, handler)


def test_new_shapes_and_constants_need_no_new_code_and_the_cache_is_bounded(monkeypatch):
    check(lambda x: [x * 3 + x], whole(1001))
    before = compilation_count()
    check(lambda x: [x * 5 + x], whole(7, 333))
    assert compilation_count() == before
    monkeypatch.setattr(code_cache, "_cache", LRUCache(1))
    plan = check(lambda x: [x + x, x * x, -x], whole(3))
    assert summary(plan)["kernels"] > len(code_cache._cache) == 1


@pytest.mark.parametrize("foreign", ["avx512", "aarch64"])
def test_plans_compile_for_other_processors(foreign):
    def function(x):
        y = swapped(x) @ x
        return [prim.reduce_max(prim.exp(y), 1), prim.reduce_sum(swapped(y) * y, 0), x @ swapped(x)]

    x = normal(19, 70) / 8
    with use_target(foreign):
        if current_target().runs_here():
            check(function, x, tolerance=1e-5)
        else:
            with pytest.raises(RuntimeError, match="another processor"):
                planned(function, x)([x])
