"""One op on arrays as they lie in memory, with no graph around it. Eager mode runs large ops this way.

Kernels take sizes and strides as arguments, so a new shape costs a fraction of a millisecond of
layout and rarely a compilation. Whether an op runs here depends on its operands' types alone, never
on what ran before, so a resumed run repeats an uninterrupted one bit for bit.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

import prim
from framework.compiler.backend import EAGER_KERNELS_ENABLED, EagerKernel
from framework.compiler.cpu.llvm.lowering import LARGE, LOWERINGS
from framework.compiler.cpu.llvm.target import host_target, use_target
from framework.compiler.cpu.loops.fusion import Fuser, Located
from framework.compiler.cpu.loops.kernels import Launch, compile_kernels, driver
from framework.compiler.cpu.loops.matmul import lower_matmul
from framework.compiler.cpu.loops.memory import (
    borrow_scratch,
    place,
    release_scratch_with,
    return_scratch,
)
from framework.compiler.cpu.loops.nest_kernel import FOLDS
from framework.compiler.cpu.loops.stages import NativeStage
from framework.compiler.cpu.loops.views import Buffer, Sizes, View
from framework.compiler.cpu.threads import get_num_threads
from framework.core.lru_cache import LRUCache
from prim.dtypes import DType, float32, float64
from prim.families import Elementwise
from prim.op import Op
from prim.operand import Attrs
from prim.value import Value

# A product does many multiplications for each element, so it pays at smaller sizes.
_MIN_SIZES = {prim.matmul: 2**12, prim.reduce_sum: LARGE}
# Below this many multiplications, NumPy is done before a call has been set up.
_SMALLEST_PRODUCT = 2**18
# BLAS is the faster at a matrix times a vector. In this range that is not worth waking its threads for.
_MATRIX_VECTOR = range(2**16, 2**21)
# NumPy folds shorter rows faster than a loop that has to gather them.
_SHORTEST_FOLDED = 8
_LAYOUTS_KEPT = 1024


class _Call:
    """The launches that compute one op from arrays of one layout."""

    def __init__(
        self, op: Op, arrays: Sequence[np.ndarray], attrs: Attrs, shape: Sizes, dtype: DType
    ) -> None:
        launches: list[Launch] = []
        fuser, self._shape, self._dtype = Fuser(launches.append), shape, dtype
        operands = [_as_it_lies(array, slot) for slot, array in enumerate(arrays, 1)]
        fuser.in_memory(_lower(fuser, op, operands, attrs, shape, dtype)).buffer.slot = (
            len(arrays) + 1
        )
        planned = place(
            [[view.buffer for view in launch.views if not view.buffer.slot] for launch in launches]
        )
        self._stage, self._drive = NativeStage(launches, compile_kernels(launches)), driver()
        self._table = self._stage.table(get_num_threads(), planned)
        self._scratch_bytes = planned + self._table.workspace_bytes
        release_scratch_with(self, planned)

    def __call__(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        out, scratch = np.empty(self._shape, self._dtype), borrow_scratch(self._scratch_bytes)
        self._drive(self._table.addresses[0], len(self._table.addresses), [scratch, *arrays, out])
        return_scratch(scratch)
        return out


_Runner: TypeAlias = Callable[[Sequence[np.ndarray]], np.ndarray | None]
_runners: LRUCache[Hashable, _Runner] = LRUCache(_LAYOUTS_KEPT)


def eager_kernel(op: Op) -> EagerKernel | None:
    """Return the generated code for `op` on large arrays, if it ever beats NumPy."""
    lowering = LOWERINGS.get(op.name)
    min_size = _MIN_SIZES.get(op) if lowering is None else lowering.eager_size
    return None if min_size is None else EagerKernel(partial(run_directly, op), min_size)


def run_directly(op: Op, operands: Sequence[Value], attrs: Attrs) -> np.ndarray | None:
    """An elementwise op that has a lowering, a reduction or a matrix product. None if it is left to NumPy."""
    if not EAGER_KERNELS_ENABLED.get():
        return None
    for operand in operands:
        if type(operand) is not np.ndarray:
            operands = [np.asarray(x) for x in op.typed(operands)]
            break
    key = (
        op,
        get_num_threads(),
        *attrs.items(),
        *[(x.shape, x.strides, x.dtype) for x in operands],
    )
    return (_runners.get(key) or _runners.put(key, _prepare(op, operands, attrs)))(operands)


def _prepare(op: Op, arrays: Sequence[np.ndarray], attrs: Attrs) -> _Runner:
    shape, dtype = op.result_type(arrays, attrs)
    # Our products are tuned for these processors. On others, the system's BLAS is the safer choice.
    suits = host_target().is_x86 and host_target().has_fma and dtype in (float32, float64)
    if not (suits and all(map(_is_addressable, arrays)) and _pays(op, arrays, shape)):
        return lambda _: None
    order = (
        _memory_order(max(arrays, key=lambda array: array.size))
        if isinstance(op, Elementwise)
        else []
    )
    with use_target("host"):
        if order == sorted(order) or len(order) < len(shape):
            return _Call(op, arrays, attrs, shape, dtype)
        # As in NumPy, the result takes the layout of a transposed operand, which is then read in order.
        turned = [
            array.reshape(*[1] * (len(shape) - array.ndim), *array.shape).transpose(order)
            for array in arrays
        ]
        call, back = (
            _Call(op, turned, attrs, tuple(shape[axis] for axis in order), dtype),
            np.argsort(order).tolist(),
        )
    return lambda operands: call(operands).transpose(back)


def _is_addressable(array: np.ndarray) -> bool:
    return (
        array.size > 0
        and array.dtype.isnative
        and not any(stride % array.itemsize for stride in array.strides)
    )


def _pays(op: Op, arrays: Sequence[np.ndarray], shape: Sizes) -> bool:
    x, y = arrays[0], arrays[-1]
    if op is not prim.matmul:
        return (
            x.shape[-1] >= _SHORTEST_FOLDED if op.name in FOLDS else not any(map(_has_gaps, arrays))
        )
    multiplications = math.prod(shape) * x.shape[-1]
    if 1 not in (*x.shape[-2:], y.shape[-1]):
        return multiplications > _SMALLEST_PRODUCT
    return multiplications in _MATRIX_VECTOR and not 1 < x.shape[-1] < _SHORTEST_FOLDED


def _has_gaps(array: np.ndarray) -> bool:
    strides = [
        stride
        for size, stride in zip(array.shape, array.strides, strict=True)
        if size > 1 and stride
    ]
    return array.size >= LARGE and bool(strides) and array.itemsize not in strides


def _memory_order(array: np.ndarray) -> list[int]:
    """The axes from the outermost in memory to the innermost, or in their own order if some repeat."""
    axes = list(range(array.ndim))
    return (
        axes
        if array.flags.c_contiguous or 0 in array.strides
        else sorted(axes, key=lambda k: -array.strides[k])
    )


def _as_it_lies(array: np.ndarray, slot: int) -> View:
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return View(Buffer(array.shape, array.dtype, slot), 0, array.shape, strides)


def _lower(
    fuser: Fuser, op: Op, operands: list[View], attrs: Attrs, shape: Sizes, dtype: DType
) -> Located:
    x = operands[0]
    if op is prim.matmul:
        return lower_matmul(fuser, x, operands[1], shape)
    if op.name in FOLDS:
        return fuser.reduce(
            op, x, tuple(1 if axis in attrs["axis"] else size for axis, size in enumerate(x.shape))
        )
    return fuser.apply(op, operands, attrs, shape, dtype)
