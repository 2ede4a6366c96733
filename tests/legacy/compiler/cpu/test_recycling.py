from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import framework as fw
from framework.compiler.cpu.recycling import LARGEST_KEPT, start_recycling
from framework.core.tensor import stored
from prim.kernel_context import KernelSettings

# On both sides of a size class, of mapping and of huge pages.
SIZES = [0, 1, 64, 65, 80, 81, 4096, 114_688, 114_689, 131_072, 131_073, 2**22 + 1]


@pytest.fixture(autouse=True)
def _recycling():
    start_recycling()


def test_live_arrays_never_overlap_and_zeros_are_zero():
    rng = np.random.default_rng(0)
    live = {}
    with KernelSettings():
        for mark in range(1, 1500):
            array = np.zeros(rng.choice(SIZES[:-1]), np.uint8)
            assert array.ctypes.data % 64 == 0
            assert not array.any()
            array[:] = mark % 255 + 1
            live[rng.integers(40)] = array, mark % 255 + 1
            assert all((x[:1] == m).all() and (x[-1:] == m).all() for x, m in live.values())


def test_resizing_keeps_the_elements():
    with KernelSettings():
        array = np.arange(3, dtype=np.uint8)
    for size in [*SIZES[2:], *SIZES[:1:-1]]:
        array[3:] = 7
        before = array.copy()
        array.resize(size, refcheck=False)
        np.testing.assert_array_equal(array[: len(before)], before[:size])


def test_a_huge_array_works_and_an_impossible_one_raises():
    with KernelSettings():
        assert np.zeros(LARGEST_KEPT + 1, np.uint8)[-1] == 0
        with pytest.raises(MemoryError):
            np.empty(2**62, np.uint8)


@pytest.mark.parametrize("size", [10, 5_000, 70_000])
def test_memory_is_reused_only_when_no_view_or_export_lives(size):
    x = fw.ones([size])
    kept = [stored(x * 2)[1:], np.from_dlpack(x * 2), memoryview(stored(x * 2))]
    later = [x * 5 for _ in range(8)]
    assert all((np.asarray(view) == 2).all() for view in kept)
    address = stored(later[0]).ctypes.data
    del later[0]
    assert stored(x * 5).ctypes.data == address


def test_threads_share_the_pool():
    def work(number):
        x = fw.full([20_000], number, "float64")
        return all(float((x * k + x).max()) == number * (k + 1) for k in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_it_serves_kernels_and_rules_but_never_the_users_numpy():
    allocators = []

    class Doubling(fw.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            allocators.append(get_handler_name())
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            allocators.append(get_handler_name())
            return gradient * 2

    x = fw.to_tensor(np.ones(5000), stop_gradient=False)
    y = Doubling.apply(x * x)
    y.register_hook(lambda _: allocators.append(get_handler_name()))
    (gradient,) = fw.grad(y, x)
    assert (
        get_handler_name(stored(gradient)) == get_handler_name(stored(gradient * 2)) == "primgrad"
    )
    allocators += [get_handler_name(), get_handler_name(gradient.numpy())]
    assert allocators == ["default_allocator"] * 5
