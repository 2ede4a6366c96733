"""Chooses how a matrix product runs: as a fused loop if it has a dimension of 1, or else in tiles."""

import math
from dataclasses import dataclass

import prim
from framework.compiler.cpu.llvm.target import current_target
from framework.compiler.cpu.loops.fusion import Fuser, Located
from framework.compiler.cpu.loops.kernels import Arguments, locate
from framework.compiler.cpu.loops.matmul_kernel import PACKED_ROWS, MatmulKernel
from framework.compiler.cpu.loops.views import Buffer, Sizes, View

# The deepest slab, and the most of B that one task packs: half of a small second-level cache.
_DEPTH, _PACKED_BYTES = 256, 256 * 1024
# Vector multiply-adds that make a second thread worth waking.
_WORK_PER_PART = 20_000
# Packing an element costs about as much as using it in this many rows or columns.
_PACKING_COST = 24


@dataclass
class MatmulLaunch:
    kernel: MatmulKernel
    views: list[View]

    @property
    def label(self) -> str:
        a, b, _ = self.views
        marks = ["'" * flag for flag in (self.kernel.a_transposed, self.kernel.b_transposed)]
        return f"matmul {list(a.shape)}{marks[0]} @ {list(b.shape[-2:])}{marks[1]}"

    @property
    def work(self) -> int:
        a, b, _ = self.views
        return math.prod(a.shape) * _pieces(b.shape[-1], self.kernel.lanes)

    def arguments(self, threads: int, workspace: int) -> Arguments:
        kernel, (a, b, out) = self.kernel, self.views
        (*batch, m, n), k, size = out.shape, a.shape[-1], kernel.dtype.itemsize
        parts = max(1, min(threads, self.work // _WORK_PER_PART))
        k_block = _block(k, _pieces(k, _DEPTH), 16)
        m_block, n_block = self._split(
            parts, _PACKED_BYTES // size // k_block // kernel.width * kernel.width
        )
        m_blocks, n_blocks = _pieces(m, m_block), _pieces(n, n_block)
        tasks = math.prod(batch) * m_blocks * n_blocks
        # One spare row keeps the panels out of one another's cache sets.
        panel_size, a_size = (k_block + 1) * kernel.width, k_block * PACKED_ROWS
        part_size = _block(a_size + n_block // kernel.width * panel_size, 1, 4096 // size)

        record = [tasks, m, n, k, m_block, n_block, k_block, m_blocks, n_blocks]
        record += [*a.strides[-2:], *b.strides[-2:], panel_size, a_size, part_size]
        for axis in reversed(range(len(batch))):
            record += [batch[axis], a.strides[axis], b.strides[axis]]
        record += [*locate(a), *locate(b), *locate(out), 0, workspace]
        return Arguments(min(parts, tasks), record, min(parts, tasks) * part_size * size)

    def _split(self, parts: int, widest: int) -> tuple[int, int]:
        """The block of C with which the busiest thread finishes soonest."""
        *batch, m, n = self.views[2].shape

        def time(block: tuple[int, int]) -> int:
            rows, columns = block
            tasks = math.prod(batch) * _pieces(m, rows) * _pieces(n, columns)
            return _pieces(tasks, parts) * (rows + _PACKING_COST) * (columns + _PACKING_COST)

        least = _pieces(n, widest)
        heights = [_block(m, pieces, self.kernel.rows) for pieces in range(1, parts + 1)]
        breadths = [_block(n, pieces, self.kernel.width) for pieces in range(least, least + parts)]
        return min(
            ((rows, columns) for rows in set(heights) for columns in set(breadths)), key=time
        )


def lower_matmul(fuser: Fuser, x: Located, y: Located, shape: Sizes) -> Located:
    """The product's elements in row-major order, in any shape."""
    (*batch, m, n), k = shape, x.shape[-1]
    if k == 1:
        return fuser.apply(prim.multiply, [x, y], {}, shape, x.dtype)
    a, b = (
        fuser.in_memory(x).broadcast((*batch, m, k)),
        fuser.in_memory(y).broadcast((*batch, k, n)),
    )
    if not any(b.strides[:-2]) and (rows := a.reshape((math.prod(batch) * m, k))):
        a, b = rows, b._replace(shape=(k, n), strides=b.strides[-2:])
        batch, m = [], math.prod(batch) * m
    if m == 1 or n == 1:
        vector, matrix = (a, b) if m == 1 else (b, a)
        column = vector.transpose([*range(len(batch)), -1, -2])
        products = fuser.apply(prim.multiply, [column, matrix], {}, matrix.shape, x.dtype)
        return fuser.reduce(prim.reduce_sum, products, (*batch, m, n))
    if 1 not in b.strides[-2:]:
        b = fuser.in_memory(fuser.copy(y)).broadcast((*shape[:-2], k, n))
        b = b if batch else b._replace(shape=(k, n), strides=b.strides[-2:])
    out = Buffer(shape, x.dtype)
    fuser.emit(MatmulLaunch(_kernel(a, b), [a, b, out.view((*batch, m, n))]))
    return out.view()


def _kernel(a: View, b: View) -> MatmulKernel:
    target, n = current_target(), b.shape[-1]
    lanes, roomy = target.lanes(a.dtype), target.vector_registers >= 32
    # The least padding wins, but a narrow tile spends more loads on each multiplication.
    vectors = min(
        (4, 3, 2, 1) if roomy else (2, 1), key=lambda v: _pieces(n, v * lanes) * (v + 0.3)
    )
    rows = 8 if vectors <= (3 if roomy else 1) else 6 if target.has_fma else 4
    a_transposed = a.strides[-2] == 1 and abs(a.strides[-1]) > PACKED_ROWS
    ragged = n % (vectors * lanes) != 0
    return MatmulKernel(
        a.dtype, lanes, rows, vectors, ragged, len(a.shape) - 2, a_transposed, b.strides[-1] != 1
    )


def _pieces(size: int, block: int) -> int:
    return -(-size // block)


def _block(size: int, pieces: int, unit: int) -> int:
    """The least multiple of `unit` that covers `size` in so many pieces."""
    return _pieces(_pieces(size, pieces), unit) * unit
