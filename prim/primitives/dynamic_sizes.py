"""Turns a number that a graph computes into a size."""

import operator

import numpy as np

from prim.dims import Dim
from prim.dtypes import int64
from prim.errors import DTypeError, ShapeError
from prim.families import primitive
from prim.op import Flags
from prim.samples import Sample
from prim.shapes import Type
from prim.value import Value

__all__ = ["dynamic_iota"]


def _infer_dynamic_iota(count: Type) -> Type:
    if count.dtype.kind not in "iu":
        raise DTypeError("the count must be an integer")
    if count.ndim:
        raise ShapeError("the count must be one number")
    return Type((Dim.fresh(),), int64)


def _batch_dynamic_iota(_: Flags, count: Value) -> Value:
    raise ShapeError("under vmap each example would have a size of its own")


dynamic_iota = primitive(
    "dynamic_iota",
    doc="Count 0, 1, ..., n - 1, where the operand gives n. The data decide the result's size.",
    numpy=lambda count: np.arange(operator.index(count), dtype=int64),
    infer=_infer_dynamic_iota,
    batch=_batch_dynamic_iota,
    samples=[Sample(np.array(3))],
)
