"""The ops that a backend is given. None is registered, differentiated or stored."""

from collections.abc import Sequence
from typing import Any, NoReturn

from framework.core.bodies import LoopOp
from prim.dtypes import float64
from prim.families import Primitive
from prim.layout import astype
from prim.primitives import qr, scatter_add
from prim.primitives.creation import box_muller
from prim.shapes import Type


def refuse_to_interpret(*_operands: Any, **_attrs: Any) -> NoReturn:
    """Stand in for the kernel of an op that only a backend can run."""
    raise NotImplementedError("This op has no NumPy kernel: compile its graph with a backend.")


take = Primitive(
    "take",
    doc="The rows of a table at int64 positions, all of which it has.",
    kernel=lambda table, rows: table[rows],
    infer=lambda table, rows: Type((*rows.shape, *table.shape[1:]), table.dtype),
)

add_at = Primitive(
    "add_at",
    doc="Zeros of `shape` and `dtype`, with updates added in order to rows as `take` names them.",
    kernel=lambda x, rows, *, shape, dtype: scatter_add(astype(x, dtype), rows, shape=shape),
    infer=lambda _updates, _rows, *, shape, dtype: Type(shape, dtype),
)


def _infer_elimination(a: Type, *right: Type) -> Sequence[Type]:
    return [Type(a.shape[:-1], float64), *right]


eliminate = Primitive(
    "eliminate",
    doc="The pivots of each matrix, signed so that their product is its determinant, and the "
    "solutions for a right-hand side with the same batch, if one is given. It works in float64.",
    kernel=refuse_to_interpret,
    infer=_infer_elimination,
    multiple=True,
)

householder = Primitive(
    "householder",
    doc="What `qr` gives for finite matrices. It works in float64.",
    kernel=refuse_to_interpret,
    infer=lambda a: qr.infer([a], {}),
    multiple=True,
)

DRAWS_PER_BLOCK = 4

philox = Primitive(
    "philox",
    doc="The first `blocks` of the float64 draws that `random_uniform` makes from each key.",
    kernel=refuse_to_interpret,
    infer=lambda key, *, blocks: [Type((*key.shape[:-1], DRAWS_PER_BLOCK * blocks), float64)],
    multiple=True,
)

normal_from_uniform = Primitive(
    "box_muller",
    doc="What `random_normal` makes of the pairs of uniform draws along the last axis.",
    kernel=box_muller,
    infer=lambda pairs, *, dtype: Type(pairs.shape[:-1], dtype),
)


class _Loop(LoopOp):
    """Has the attributes of both kinds of loop, and a `name`. `length` is also the limit."""

    multiple = True
    differentiable = False

    def tests_first(self, attrs: Any) -> bool:
        return attrs["tests_first"]


loop = _Loop("loop", doc="A loop whose body is all generated code.", kernel=refuse_to_interpret)
