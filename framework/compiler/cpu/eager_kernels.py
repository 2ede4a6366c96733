"""One op on arrays as they lie in memory, with no graph around it: eager mode's large ops.

Kernels take sizes and strides as arguments, so a new shape costs a fraction of a millisecond of
layout and rarely a compilation. Whether an op runs here depends on its operands' types alone, never
on what ran before, so a resumed run repeats an uninterrupted one bit for bit.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

import prim
from framework.compiler.backend import EAGER_KERNELS_ENABLED, EagerKernel
from framework.compiler.cpu.calling_convention import Launch
from framework.compiler.cpu.code_cache import compile_launches
from framework.compiler.cpu.driver import driver, launch_table
from framework.compiler.cpu.loops.matmul import lower_matmul
from framework.compiler.cpu.loops.nests import CPU_LOOPS
from framework.compiler.cpu.recycling import start_recycling
from framework.compiler.cpu.scratch import (
    borrow_scratch,
    place_buffers,
    release_scratch_with,
    return_scratch,
)
from framework.compiler.cpu.threads import get_num_threads
from framework.compiler.fusion.fuser import Fuser, Located
from framework.compiler.fusion.nest import COMBINERS
from framework.compiler.fusion.views import SCRATCH_SLOT, Buffer, Sizes, View
from framework.compiler.llvm.lowering import LOWERINGS
from framework.compiler.llvm.target import host_target, use_target
from framework.core.device_array import DeviceArray
from framework.core.lru_cache import LRUCache
from prim.dtypes import DType, float32, float64
from prim.families import Elementwise
from prim.kernel_context import KERNEL_CONTEXT
from prim.kernel_tables import LARGE
from prim.op import Op
from prim.operand import Attrs

# A product does many multiplications for each element, so it pays at smaller sizes.
_MIN_SIZES = {prim.matmul: 2**12, prim.reduce_sum: LARGE}
# Below this many multiplications, NumPy is done before a call has been set up.
_SMALLEST_PRODUCT = 2**18
# BLAS is faster at a matrix times a vector, but in this range not worth waking its threads for.
_MATRIX_VECTOR = range(2**16, 2**21)
# NumPy reduces shorter rows faster than a loop that has to gather them.
_SHORTEST_REDUCED = 8
_LAYOUTS_KEPT = 1024

_Runner: TypeAlias = Callable[[Sequence[np.ndarray]], np.ndarray | None]
_runners: LRUCache[Hashable, _Runner] = LRUCache(_LAYOUTS_KEPT)


def find_eager_kernel(op: Op) -> EagerKernel | None:
    """Return the generated code for `op` on large arrays, if it ever beats NumPy."""
    start_recycling()  # The question first arises when arrays are large enough to need it.
    lowering = LOWERINGS.get(op.name)
    min_size = _MIN_SIZES.get(op) if lowering is None else lowering.eager_size
    return None if min_size is None else EagerKernel(partial(_run, op), min_size)


def _run(op: Op, operands: Sequence[Any], attrs: Attrs) -> np.ndarray | None:
    if not EAGER_KERNELS_ENABLED.get():
        return None
    for operand in operands:
        if type(operand) is not np.ndarray:
            if DeviceArray in map(type, operands):
                return None
            operands = [np.asarray(x) for x in op.typed(operands)]
            break
    layouts = [(x.shape, x.strides, x.dtype) for x in operands]
    key = (op, get_num_threads(), *attrs.items(), *layouts)
    runner = _runners.get(key) or _runners.put(key, _prepare(op, operands, attrs))
    return runner(operands)


class _OpLaunches:
    """The launches that compute one op from arrays of one layout."""

    def __init__(
        self, op: Op, arrays: Sequence[np.ndarray], attrs: Attrs, shape: Sizes, dtype: DType
    ) -> None:
        self._shape = shape
        self._dtype = dtype
        launches: list[Launch] = []
        fuser = Fuser(launches.append, CPU_LOOPS)
        operands = [_view_of(array, slot) for slot, array in enumerate(arrays, SCRATCH_SLOT + 1)]
        result = fuser.in_memory(_lower(fuser, op, operands, attrs, shape, dtype))
        result.buffer.slot = operands[-1].buffer.slot + 1
        buffer_bytes = place_buffers(launches)
        code = compile_launches(launches)
        self._table = launch_table(launches, code, get_num_threads(), buffer_bytes)
        self._scratch_bytes = buffer_bytes + self._table.workspace_bytes
        self._drive = driver()
        release_scratch_with(self, buffer_bytes)

    def __call__(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        out = KERNEL_CONTEXT.copy().run(np.empty, self._shape, self._dtype)
        scratch = borrow_scratch(self._scratch_bytes)
        addresses = self._table.addresses
        self._drive(addresses[0], len(addresses), [scratch, *arrays, out])
        return_scratch(scratch)
        return out


def _prepare(op: Op, arrays: Sequence[np.ndarray], attrs: Attrs) -> _Runner:
    shape, dtype = op.result_type(arrays, attrs)
    # Our products are tuned for these processors. On others, the system's BLAS is the safer choice.
    is_tuned = host_target().is_x86 and host_target().has_fma and dtype in (float32, float64)
    if not (is_tuned and all(map(_is_addressable, arrays)) and _beats_numpy(op, arrays, shape)):
        return lambda _: None
    largest = max(arrays, key=lambda array: array.size)
    order = _memory_order(largest) if isinstance(op, Elementwise) else []
    with use_target("host"):
        if order == sorted(order) or len(order) < len(shape):
            return _OpLaunches(op, arrays, attrs, shape, dtype)
        # As in NumPy, the result takes a transposed operand's layout, so that is read in order.
        at_full_rank = [x.reshape(*[1] * (len(shape) - x.ndim), *x.shape) for x in arrays]
        transposed = [x.transpose(order) for x in at_full_rank]
        launches = _OpLaunches(op, transposed, attrs, tuple(shape[axis] for axis in order), dtype)
    inverse = np.argsort(order).tolist()
    return lambda operands: launches(operands).transpose(inverse)


def _is_addressable(array: np.ndarray) -> bool:
    has_whole_strides = not any(stride % array.itemsize for stride in array.strides)
    return array.size > 0 and array.dtype.isnative and has_whole_strides


def _beats_numpy(op: Op, arrays: Sequence[np.ndarray], shape: Sizes) -> bool:
    if op.name in COMBINERS:
        return bool(arrays[0].shape[-1] >= _SHORTEST_REDUCED)
    if op is not prim.matmul:
        return not any(map(_has_gaps, arrays))
    x, y = arrays
    inner: int = x.shape[-1]
    multiplications = math.prod(shape) * inner
    if 1 not in (*x.shape[-2:], y.shape[-1]):
        return multiplications > _SMALLEST_PRODUCT
    return multiplications in _MATRIX_VECTOR and not 1 < inner < _SHORTEST_REDUCED


def _has_gaps(array: np.ndarray) -> bool:
    """Whether a large array has no axis along which its elements are adjacent."""
    axes = zip(array.shape, array.strides, strict=True)
    strides = [stride for size, stride in axes if size > 1 and stride]
    return array.size >= LARGE and bool(strides) and array.itemsize not in strides


def _memory_order(array: np.ndarray) -> list[int]:
    """List the axes from the outermost in memory to the innermost, unless some are broadcast."""
    axes = list(range(array.ndim))
    if array.flags.c_contiguous or 0 in array.strides:
        return axes
    return sorted(axes, key=lambda axis: -array.strides[axis])


def _view_of(array: np.ndarray, slot: int) -> View:
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return View(Buffer(array.shape, array.dtype, slot), 0, array.shape, strides)


def _lower(
    fuser: Fuser, op: Op, operands: list[View], attrs: Attrs, shape: Sizes, dtype: DType
) -> Located:
    if op is prim.matmul:
        return lower_matmul(fuser, operands[0], operands[1], shape)
    if op.name in COMBINERS:
        return fuser.reduce_axes(op, operands[0], attrs["axis"])
    return fuser.apply(op, operands, attrs, shape, dtype)
