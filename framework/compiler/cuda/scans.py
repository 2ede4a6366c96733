"""Cumulative ops. A thread walks each sequence, in float64 if it is floating."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from framework.compiler.cuda.launches import Frame, divisor, thread_each
from framework.compiler.fusion.fuser import Fuser, Located
from framework.compiler.fusion.views import Buffer, Sizes, View
from framework.compiler.llvm import maths
from framework.compiler.llvm.builder import Register
from framework.compiler.llvm.lowering import LOWERINGS, cast
from prim.dtypes import DType, float64, int64

_maximum = LOWERINGS["maximum"].emit


def _log_add_exp(total: Register, x: Register) -> Register:
    b = x.builder
    # Two equal infinities have no difference.
    gap = b.select(b.compare("==", total, x), 0, maths.fabs(total - x))
    return _maximum(total, x) + maths.log1p(maths.exp(-gap))


# Each takes the total so far and the next element of each operand, and gives the next total.
_STEPS: dict[str, Callable[..., Register]] = {
    "cumsum": lambda total, x: total + x,
    "cumprod": lambda total, x: total * x,
    "logcumsumexp": _log_add_exp,
    "recurrence": lambda total, factor, term: factor * total + term,
    "running_argmax": _maximum,
}


@dataclass(frozen=True)
class _ScanKernel:
    name: str
    dtype: DType
    operands: int

    def emit(self, frame: Frame) -> None:
        b = frame.builder
        gives_positions = self.name == "running_argmax"
        operands = [frame.array(self.dtype) for _ in range(self.operands)]
        out = frame.array(int64 if gives_positions else self.dtype)
        dtype = float64 if self.dtype.kind == "f" else self.dtype
        with frame.item() as sequence:
            across = frame.divisor()
            length, first, step = (frame.integer() for _ in range(3))
            outer, inner = across.divmod(sequence)
            start = (outer * length + first) * across.size + inner

            def load(offset: Register) -> list[Register]:
                return [cast(array.load(offset), dtype=dtype) for array in operands]

            def store(offset: Register, state: Sequence[Register]) -> None:
                out.store(offset, cast(state[-1], dtype=out.dtype))

            state = [load(start)[-1], *[b.index(0)] * gives_positions]
            store(start, state)
            with b.loop(1, length, carried=state) as loop:
                offset = start + loop.index * step
                total, *positions = loop.values
                elements = load(offset)
                state = [_STEPS[self.name](total, *elements)]
                if gives_positions:
                    (x,) = elements
                    is_record = (x >= total) | b.compare("!=", x, x)
                    state.append(b.select(is_record, loop.index, positions[0]))
                store(offset, state)
                loop.next = state


def _lower_scan(
    name: str, fuser: Fuser, shape: Sizes, *operands: Located, axis: int, reverse: bool = False
) -> View:
    dtype = operands[0].dtype
    out = Buffer(shape, int64 if name == "running_argmax" else dtype).view()
    length = shape[axis]
    across = math.prod(shape[axis % len(shape) + 1 :])
    walk = [length - 1, -across] if reverse else [0, across]
    reads = list(map(fuser.contiguous, operands))
    kernel = _ScanKernel(name, dtype, len(operands))
    integers = [*divisor(across), length, *walk]
    label = f"{name} {list(shape)}"
    fuser.emit(thread_each(out.size // length, kernel, reads, [out], integers, label))
    return out


SCANS = {name: partial(_lower_scan, name) for name in _STEPS}
