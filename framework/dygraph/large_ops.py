"""Sends the commonest ops on large arrays to generated code, which shares them out among threads.

NumPy's elementwise loops use one core, and its BLAS has threads of its own, which spin after each
product on the cores that an optimizer's step or an activation's slope is about to need.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import prim
from prim.op import LARGE, Op
from prim.operand import Attrs
from prim.value import Value

ELEMENTWISE = (
    *(prim.add, prim.subtract, prim.multiply, prim.divide, prim.negative, prim.sqrt),
    *(prim.maximum, prim.minimum, prim.where, prim.select),
    *(prim.exp, prim.expm1, prim.log, prim.log1p, prim.sin, prim.cos),
    *(prim.tanh, prim.sech_squared, prim.sigmoid, prim.erf, prim.erfc),
)
# A product does many multiplications for each element.
_LARGE_MATRIX = 2**12
# NumPy's `where` branches on each element, which is ten times slower than arithmetic on a mask like a ReLU's.
_LARGE_MASK = 2**12


def install() -> None:
    """Give the ops their accelerator."""
    for op in (*ELEMENTWISE, prim.reduce_sum):
        op.accelerate(_run, _LARGE_MASK if op in (prim.where, prim.select) else LARGE)
    prim.matmul.accelerate(_run, _LARGE_MATRIX)


def _run(op: Op, operands: Sequence[Value], attrs: Attrs) -> Value:
    return _runner()(op, operands, attrs)


@cache
def _runner() -> Callable[..., Any]:
    from framework.compiler.cpu.loops.direct import (
        run_directly,  # Here, to keep `import framework` quick.
    )

    return run_directly
