"""A stable merge sort, and binary search, along rows. As in NumPy, NaN is the largest value."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from framework.compiler.cuda.launches import Array, Frame, divisor, thread_each
from framework.compiler.fusion.fuser import Fuser, Located
from framework.compiler.fusion.views import Buffer, Sizes, View
from framework.compiler.llvm.builder import Register
from framework.compiler.llvm.lowering import widened
from prim.dtypes import DType, bool_, int64

# Each pass merges 2**3 runs, since a launch costs more than a few more searches do.
_MERGED_BITS = 3


def _is_less(x: Register, y: Register) -> Register:
    if x.dtype.kind != "f":
        return x < y
    b = x.builder
    x = widened(x)
    y = widened(y)
    return (x < y) | (b.compare("!=", y, y) & b.compare("==", x, x))


def _search(
    keys: Array, start: Register, stop: Register, precedes: Callable[[Register], Register]
) -> Register:
    """Emit a search for the first of the sorted keys in a range that `precedes` is false of."""
    b = start.builder
    zero_is_poison = b.constant(False, bool_)
    steps = 64 - b.pure_call("llvm.ctlz.i64", [stop - start, zero_is_poison], int64)
    with b.loop(0, steps, carried=[start, stop]) as loop:
        low, high = loop.values
        is_open = low < high
        middle = b.select(is_open, (low + high) >> 1, start)
        goes_up = precedes(keys.load(middle))
        loop.next = [
            b.select(is_open & goes_up, middle + 1, low),
            b.select(is_open & ~goes_up, middle, high),
        ]
    return loop.results[0]


@contextmanager
def at_start_of_run(keys: Array, position: Register, count: Register) -> Iterator[Register]:
    """Emit a block for a position that starts a run of equal keys. It gives the end of the run."""
    b = position.builder
    key = keys.load(position)
    previous = keys.load(b.maximum(position - 1, 0))
    with b.when(b.compare("==", position, 0) | b.compare("!=", previous, key)):
        yield _search(keys, position + 1, count, lambda other: other <= key)


@dataclass(frozen=True)
class _MergeKernel:
    """Each element counts those that go before it in the runs beside its own, and moves there."""

    dtype: DType
    descending: bool
    is_first: bool

    def emit(self, frame: Frame) -> None:
        b = frame.builder
        keys = frame.array(self.dtype)
        order = None if self.is_first else frame.array(int64)
        merged_keys = frame.array(self.dtype)
        merged_order = frame.array(int64)
        with frame.item() as element:
            length = frame.divisor()
            run_bits = frame.integer()
            _, position = length.divmod(element)
            row = element - position
            own = position >> run_bits
            first = own & -(2**_MERGED_BITS)
            key = keys.load(element)
            rank = position - ((own - first) << run_bits)
            with b.loop(first, first + 2**_MERGED_BITS, carried=[rank]) as run:
                start = row + b.minimum(run.index << run_bits, length.size)
                stop = row + b.minimum((run.index + 1) << run_bits, length.size)
                stop = b.select(b.compare("==", run.index, own), start, stop)

                def precedes(other: Register) -> Register:
                    # Among equals, those of an earlier run go first.
                    before = self._is_before(other, key)
                    return b.select(run.index < own, ~self._is_before(key, other), before)

                run.next = [run.values[0] + (_search(keys, start, stop, precedes) - start)]
            destination = row + run.results[0]
            merged_keys.store(destination, key)
            merged_order.store(destination, position if order is None else order.load(element))

    def _is_before(self, x: Register, y: Register) -> Register:
        return _is_less(y, x) if self.descending else _is_less(x, y)


def sort_rows(fuser: Fuser, x: Located, descending: bool = False) -> tuple[View, View]:
    """Add a sort along the last axis. Returns the sorted keys, and where each one was."""
    views = [fuser.contiguous(x)]
    length = x.shape[-1]
    label = f"sort {list(x.shape)}"
    for run_bits in range(0, max((length - 1).bit_length(), 1), _MERGED_BITS):
        kernel = _MergeKernel(x.dtype, descending, is_first=not run_bits)
        merged = [Buffer(x.shape, dtype).view() for dtype in (x.dtype, int64)]
        integers = [*divisor(length), run_bits]
        fuser.emit(thread_each(merged[0].size, kernel, views, merged, integers, label))
        views = merged
    keys, order = views
    return keys, order


def lower_argsort(fuser: Fuser, shape: Sizes, x: Located, *, axis: int, descending: bool) -> View:
    """Lower an `argsort` node."""
    perm = list(range(len(shape)))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    _, order = sort_rows(fuser, fuser.in_memory(x).transpose(perm), descending)
    return order.transpose(perm)


@dataclass(frozen=True)
class _SearchKernel:
    dtype: DType
    right: bool

    def emit(self, frame: Frame) -> None:
        edges = frame.array(self.dtype)
        values = frame.array(self.dtype)
        out = frame.array(int64)
        with frame.item() as element:
            row, _ = frame.divisor().divmod(element)
            length = frame.integer()
            value = values.load(element)

            def precedes(edge: Register) -> Register:
                return ~_is_less(value, edge) if self.right else _is_less(edge, value)

            start = row * length
            out.store(element, _search(edges, start, start + length, precedes) - start)


def lower_searchsorted(
    fuser: Fuser, shape: Sizes, edges: Located, values: Located, *, right: bool
) -> View:
    """Lower a `searchsorted` node."""
    length = edges.shape[-1]
    reads = [
        fuser.contiguous(fuser.in_memory(x).broadcast((*shape[:-1], x.shape[-1])))
        for x in (edges, values)
    ]
    out = Buffer(shape, int64).view()
    kernel = _SearchKernel(edges.dtype, right)
    integers = [*divisor(shape[-1]), length]
    fuser.emit(thread_each(out.size, kernel, reads, [out], integers, f"search {list(shape)}"))
    return out
