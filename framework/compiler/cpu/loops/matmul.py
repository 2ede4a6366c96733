"""Chooses how a matrix product runs: as a fused loop if it has a size of 1, or else in blocks."""

import math
from dataclasses import dataclass

import prim
from framework.compiler.cpu.calling_convention import (
    LaunchArguments,
    format_label,
    locate,
    part_count,
)
from framework.compiler.cpu.loops.matmul_kernel import PACKED_ROWS, MatmulKernel
from framework.compiler.cpu.loops.small_matmul import LARGEST_SIDE, SmallMatmulLaunch
from framework.compiler.fusion.fuser import Fuser, Located
from framework.compiler.fusion.views import SCRATCH_SLOT, Buffer, Sizes, View
from framework.compiler.llvm.target import current_target
from framework.compiler.resizing import computed_items

# The most of the inner dimension that is packed at a time.
_SLAB_DEPTH = 256
# The most of B that one task packs: half of a small second-level cache.
_PACKED_BYTES = 256 * 1024
# Vector multiply-adds that make a second thread worth waking.
_WORK_PER_PART = 20_000
# Packing an element costs about as much as using it in this many rows or columns.
_PACKING_COST = 24
_PAGE_BYTES = 4096
# A product with so many terms, and no larger a result, is summed in slabs.
_LEAST_SPLIT_DEPTH = 2048
_LARGEST_SPLIT_RESULT = 128 * 128
_SLABS = 8
# The fewest columns in a band of a symmetric product.
_SYMMETRIC_BAND = 128


@dataclass
class MatmulLaunch:
    """C = A B. The views are those of A, B and C.

    The last product of a batch leaves out the last `shortfall` of its terms.
    """

    kernel: MatmulKernel
    views: list[View]
    shortfall: int = 0

    @property
    def label(self) -> str:
        a, b, _ = self.views
        a_mark = "'" if self.kernel.a_transposed else ""
        b_mark = "'" if self.kernel.b_transposed else ""
        return format_label("matmul {}{} @ {}{}", a.shape, a_mark, b.shape[-2:], b_mark)

    @property
    def work(self) -> int:
        a, b, _ = self.views
        return math.prod(a.shape) * _ceil_div(b.shape[-1], self.kernel.lanes)

    def arguments(self, threads: int, workspace: int) -> LaunchArguments:
        a, b, out = self.views
        *batch, m, n = out.shape
        k = a.shape[-1]
        width = self.kernel.width
        itemsize = self.kernel.dtype.itemsize
        parts = part_count(threads, self.work // _WORK_PER_PART)
        k_block = _block_size(k, _ceil_div(k, _SLAB_DEPTH), 16)
        widest = _PACKED_BYTES // itemsize // k_block // width * width
        m_block, n_block = computed_items(_best_block, self.kernel, out.shape, parts, widest)
        m_blocks = _ceil_div(m, m_block)
        n_blocks = _ceil_div(n, n_block)
        tasks = math.prod(batch) * m_blocks * n_blocks
        parts = part_count(parts, tasks)
        # One spare row keeps the panels out of one another's cache sets.
        panel_size = (k_block + 1) * width
        a_size = k_block * PACKED_ROWS
        part_size = _block_size(a_size + n_block // width * panel_size, 1, _PAGE_BYTES // itemsize)

        record = [tasks, m, n, k, m_block, n_block, k_block, m_blocks, n_blocks]
        record += [out.strides[-2], k - self.shortfall, math.prod(batch) - 1]
        record += [*a.strides[-2:], *b.strides[-2:], panel_size, a_size, part_size]
        record += [*batch, *a.strides[:-2], *b.strides[:-2]]
        record += [*locate(a), *locate(b), *locate(out), SCRATCH_SLOT, workspace]
        return LaunchArguments(parts, record, parts * part_size * itemsize)


def _best_block(kernel: MatmulKernel, shape: Sizes, parts: int, widest: int) -> tuple[int, int]:
    """Choose the block of C, which has `shape`, with which the busiest thread finishes soonest."""
    *batch, m, n = shape

    def time(block: tuple[int, int]) -> int:
        rows, columns = block
        tasks = math.prod(batch) * _ceil_div(m, rows) * _ceil_div(n, columns)
        return _ceil_div(tasks, parts) * (rows + _PACKING_COST) * (columns + _PACKING_COST)

    fewest = _ceil_div(n, widest)
    heights = {_block_size(m, count + 1, kernel.rows) for count in range(parts)}
    breadths = {_block_size(n, count + fewest, kernel.width) for count in range(parts)}
    return min(((rows, columns) for rows in heights for columns in breadths), key=time)


def lower_matmul(fuser: Fuser, x: Located, y: Located, shape: Sizes) -> Located:
    """Add a product. Returns its elements in row-major order, but in any shape."""
    *batch, m, n = shape
    k = x.shape[-1]
    if k == 1:
        return fuser.apply(prim.multiply, [x, y], {}, shape, x.dtype)
    a = fuser.in_memory(x).broadcast((*batch, m, k))
    b = fuser.in_memory(y).broadcast((*batch, k, n))
    if not any(b.strides[:-2]) and (rows := a.reshape((math.prod(batch) * m, k))):
        # One B serves the whole batch, so the product is one tall one.
        a = rows
        b = _first_matrix(b)
        m *= math.prod(batch)
        batch = []
    if batch and k <= LARGEST_SIDE and n <= LARGEST_SIDE and m <= LARGEST_SIDE:
        result = Buffer(shape, x.dtype).view()
        fuser.emit(SmallMatmulLaunch([a, b, result]))
        return result
    if m == 1 or n == 1:
        vector = a if m == 1 else b
        matrix = b if m == 1 else a
        turned = vector.transpose([*range(len(batch)), -1, -2])
        products = fuser.apply(prim.multiply, [turned, matrix], {}, matrix.shape, x.dtype)
        return fuser.reduce(prim.reduce_sum, products, (*batch, m, n))
    if 1 not in b.strides[-2:]:
        b = fuser.in_memory(fuser.copy(y)).broadcast((*shape[:-2], k, n))
        if not batch:
            b = _first_matrix(b)
    if not batch and k >= _LEAST_SPLIT_DEPTH and m * n <= _LARGEST_SPLIT_RESULT:
        return _in_slabs(fuser, a, b)
    if not batch and m >= 2 * _SYMMETRIC_BAND and b == a.transpose((1, 0)):
        return _symmetric(fuser, a)
    out = Buffer(shape, x.dtype)
    fuser.emit(MatmulLaunch(_choose_kernel(a, b), [a, b, out.view((*batch, m, n))]))
    return out.view()


def _in_slabs(fuser: Fuser, a: View, b: View) -> Located:
    """Split a long sum into a small result, so that no two threads read the same terms."""
    m, k = a.shape
    n = b.shape[1]
    depth = _ceil_div(k, _SLABS)
    lefts = a._replace(shape=(_SLABS, m, depth), strides=(depth * a.strides[1], *a.strides))
    rights = b._replace(shape=(_SLABS, depth, n), strides=(depth * b.strides[0], *b.strides))
    partial = Buffer((_SLABS, m, n), a.dtype).view()
    kernel = _choose_kernel(lefts, rights)
    fuser.emit(MatmulLaunch(kernel, [lefts, rights, partial], shortfall=_SLABS * depth - k))
    return fuser.reduce(prim.reduce_sum, partial, (1, m, n))


def _symmetric(fuser: Fuser, a: View) -> View:
    """Multiply a matrix by its transpose: bands of the upper triangle, and their mirror images."""
    size = a.shape[0]
    out = Buffer((size, size), a.dtype).view()
    bands = next(count for count in (8, 4, 2) if size >= count * _SYMMETRIC_BAND)
    breadth = _block_size(size, bands, 16)
    for band in range(bands):
        start = band * breadth
        stop = size if band == bands - 1 else start + breadth
        # Bands of columns, so that each part of the right factor is packed only once.
        upper = out.window(0, 0, stop, 1).window(1, start, stop - start, 1)
        factors = [a.window(0, 0, stop, 1), a.window(0, start, stop - start, 1).transpose((1, 0))]
        fuser.emit(MatmulLaunch(_choose_kernel(*factors), [*factors, upper]))
        if band:
            lower = out.window(0, start, stop - start, 1).window(1, 0, start, 1)
            fuser.write(upper.window(0, 0, start, 1).transpose((1, 0)), lower)
    return out


def _first_matrix(batch: View) -> View:
    return batch._replace(shape=batch.shape[-2:], strides=batch.strides[-2:])


def _choose_kernel(a: View, b: View) -> MatmulKernel:
    target = current_target()
    n = b.shape[-1]
    lanes = target.lanes(a.dtype)
    has_many_registers = target.vector_registers >= 32
    choices = (4, 3, 2, 1) if has_many_registers else (2, 1)
    # The least padding wins, but a narrow tile spends more loads on each multiplication.
    vectors = min(choices, key=lambda count: _ceil_div(n, count * lanes) * (count + 0.3))
    rows_when_widest = 6 if target.has_fma else 4
    rows = rows_when_widest if vectors == max(choices) else 8
    return MatmulKernel(
        a.dtype,
        lanes,
        rows,
        vectors,
        ragged=n % (vectors * lanes) != 0,
        batch_rank=len(a.shape) - 2,
        a_transposed=a.strides[-2] == 1 and abs(a.strides[-1]) > PACKED_ROWS,
        b_transposed=b.strides[-1] != 1,
    )


def _ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def _block_size(size: int, count: int, unit: int) -> int:
    """Return the least multiple of `unit` that covers `size` in `count` blocks."""
    return _ceil_div(_ceil_div(size, count), unit) * unit
