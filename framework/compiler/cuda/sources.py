"""Kernels that read no array of their result's size: counting, and random bits."""

from dataclasses import dataclass

from framework.compiler.cuda.launches import Frame, divisor, thread_each
from framework.compiler.fusion.fuser import Fuser, Located
from framework.compiler.fusion.views import Buffer, Sizes, View
from framework.compiler.llvm.lowering import cast
from framework.compiler.llvm.philox import philox_block
from framework.compiler.native.ops import DRAWS_PER_BLOCK
from prim.dtypes import DType, float64, int64


@dataclass(frozen=True)
class _IotaKernel:
    dtype: DType

    def emit(self, frame: Frame) -> None:
        out = frame.array(self.dtype)
        with frame.item() as element:
            out.store(element, cast(element, dtype=self.dtype))


def lower_iota(fuser: Fuser, shape: Sizes, *, size: int, dtype: DType) -> View:
    """Lower an `iota` node."""
    out = Buffer(shape, dtype).view()
    fuser.emit(thread_each(size, _IotaKernel(dtype), [], [out], [], f"iota {list(shape)}"))
    return out


@dataclass(frozen=True)
class _PhiloxKernel:
    """Each thread makes one block of one key."""

    def emit(self, frame: Frame) -> None:
        keys = frame.array(int64)
        out = frame.array(float64)
        with frame.item() as item:
            which, block = frame.divisor().divmod(item)
            key = [keys.load(2 * which + word) for word in range(2)]
            for k, draw in enumerate(philox_block(block, key)):
                out.store(item * DRAWS_PER_BLOCK + k, draw)


def lower_philox(fuser: Fuser, shape: Sizes, keys: Located, *, blocks: int) -> View:
    """Lower a `philox` node."""
    out = Buffer(shape, float64).view()
    reads = [fuser.contiguous(keys)]
    count = out.size // DRAWS_PER_BLOCK
    label = f"random bits {list(shape)}"
    fuser.emit(thread_each(count, _PhiloxKernel(), reads, [out], divisor(blocks), label))
    return out
