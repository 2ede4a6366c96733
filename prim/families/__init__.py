"""Families of ops. Each derives types, both derivatives and batching from one short statement."""

from prim.families.composite import Composite, composite
from prim.families.cumulative import Cumulative, cumulative
from prim.families.elementwise import Elementwise, elementwise
from prim.families.general import Primitive, primitive, register_primitive
from prim.families.linear import BilinearOp, LinearOp, bilinear, linear
from prim.families.per_matrix import PerMatrix, per_matrix
from prim.families.reduction import Reduction, reduction

__all__ = [
    "BilinearOp",
    "Composite",
    "Cumulative",
    "Elementwise",
    "LinearOp",
    "PerMatrix",
    "Primitive",
    "Reduction",
    "bilinear",
    "composite",
    "cumulative",
    "elementwise",
    "linear",
    "per_matrix",
    "primitive",
    "reduction",
    "register_primitive",
]
