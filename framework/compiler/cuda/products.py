"""Chooses how a matrix product runs: on cuBLAS, or as a fused loop if it is thin or tiny."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import prim
from framework.compiler.cuda.cublas import Blas, Matrices
from framework.compiler.fusion.fuser import Fuser, Located
from framework.compiler.fusion.views import Buffer, Sizes, View
from framework.core.cuda_driver import OPTIONS

_LARGEST_TINY_SIDE = 8
# A weight's gradient is a long sum into a small result, which alone would busy few of the cores.
_SLAB_DEPTH = 512
_MOST_SLABS = 256
_LARGEST_SPLIT_RESULT = 128 * 128


class Product(NamedTuple):
    """A call of cuBLAS. Each view is a batch of matrices that it can read as they lie."""

    reads: Sequence[View]
    writes: Sequence[View]
    tf32: bool

    @property
    def label(self) -> str:
        a, b = self.reads
        return f"cuBLAS {list(a.shape[a.shape[0] == 1 :])} @ {list(b.shape[1:])}"

    def enqueue(self, blas: Blas, addresses: Sequence[int], lane: int) -> None:
        """Queue the product, given where each view starts."""
        views = (*self.reads, *self.writes)
        a, b, c = map(_matrices, views, addresses)
        count, m, k = views[0].shape
        blas.multiply(views[0].dtype, (count, m, k, views[1].shape[2]), (a, b, c), self.tf32, lane)


def lower_matmul(fuser: Fuser, x: Located, y: Located, shape: Sizes) -> Located:
    """Add a product. Returns its elements in row-major order, but in any shape."""
    *batch, m, n = shape
    k = x.shape[-1]
    if k == 1:
        return fuser.apply(prim.multiply, [x, y], {}, shape, x.dtype)
    a = fuser.in_memory(x).broadcast((*batch, m, k))
    b = fuser.in_memory(y).broadcast((*batch, k, n))
    if x.dtype.kind != "f" or 1 in (m, n) or max(m, k, n) <= _LARGEST_TINY_SIDE:
        return _as_loop(fuser, a, b)
    count = math.prod(batch)
    if not any(b.strides[:-2]) and (rows := a.reshape((1, count * m, k))):
        # One B serves the whole batch, so the product is one tall one.
        a = rows
        b = View(b.buffer, b.offset, (1, k, n), (0, *b.strides[-2:]))
    a = _for_blas(fuser, a)
    b = _for_blas(fuser, b)
    if a.shape[0] == 1 and k >= 4 * _SLAB_DEPTH and a.shape[1] * n <= _LARGEST_SPLIT_RESULT:
        return _in_slabs(fuser, a, b)
    out = Buffer((*a.shape[:2], n), x.dtype).view()
    fuser.emit(Product([a, b], [out], OPTIONS.tf32))
    return out


def _as_loop(fuser: Fuser, a: View, b: View) -> Located:
    *batch, m, k = a.shape
    shape = (*batch, m, k, b.shape[-1])
    left = a._replace(shape=shape, strides=(*a.strides, 0))
    right = b._replace(shape=shape, strides=(*b.strides[:-2], 0, *b.strides[-2:]))
    terms = [left, right]
    axis = len(shape) - 2
    if shape[-1] == 1 and abs(a.strides[-2]) < abs(a.strides[-1]):
        # With the rows of A innermost, neighbouring threads read neighbouring elements.
        perm = (*range(len(batch)), axis, axis - 1, axis + 1)
        terms = [term.transpose(perm) for term in terms]
        axis -= 1
    products = fuser.apply(prim.multiply, terms, {}, terms[0].shape, a.dtype)
    return fuser.reduce_axes(prim.reduce_sum, products, [axis])


def _for_blas(fuser: Fuser, x: View) -> View:
    """View matrices with one batch axis, by a copy if cuBLAS could not read them."""
    shape = (math.prod(x.shape[:-2]), *x.shape[-2:])
    view = x.reshape(shape)
    if view and view.strides[0] >= 0 and (_is_by_rows(view) or _is_by_rows(_turned(view))):
        return view
    return fuser.in_memory(fuser.reshape(fuser.copy(x), shape))


def _in_slabs(fuser: Fuser, a: View, b: View) -> Located:
    """Cut the long sum into a batch of shorter ones, and add their results."""
    _, m, k = a.shape
    n = b.shape[2]
    slabs = min(k // _SLAB_DEPTH, _MOST_SLABS)
    depth, rest = divmod(k, slabs)
    partials = Buffer((slabs + (rest > 0), m, n), a.dtype).view()
    left = a._replace(shape=(slabs, m, depth), strides=(depth * a.strides[2], *a.strides[1:]))
    right = b._replace(shape=(slabs, depth, n), strides=(depth * b.strides[1], *b.strides[1:]))
    fuser.emit(Product([left, right], [partials.window(0, 0, slabs, 1)], OPTIONS.tf32))
    if rest:
        ends = [a.window(2, k - rest, rest, 1), b.window(1, k - rest, rest, 1)]
        fuser.emit(Product(ends, [partials.window(0, slabs, 1, 1)], OPTIONS.tf32))
    return fuser.reduce(prim.reduce_sum, partials, (1, m, n))


def _turned(x: View) -> View:
    return x.transpose((0, 2, 1))


def _is_by_rows(x: View) -> bool:
    return x.strides[2] == 1 and x.strides[1] >= x.shape[2]


def _matrices(x: View, address: int) -> Matrices:
    if _is_by_rows(x):
        return Matrices(address, x.strides[1], x.strides[0])
    return Matrices(address, x.strides[2], x.strides[0], is_transposed=True)
