"""Families of ops. Each derives types, both derivatives and batching from one short statement."""

from prim.families.composite import Composite, composite
from prim.families.elementwise import Elementwise, elementwise
from prim.families.general import Primitive, primitive, register_primitive
from prim.families.linear import Bilinear, Linear, bilinear, linear
from prim.families.reduction import Reduction, reduction

__all__ = [
    "Bilinear",
    "Composite",
    "Elementwise",
    "Linear",
    "Primitive",
    "Reduction",
    "bilinear",
    "composite",
    "elementwise",
    "linear",
    "primitive",
    "reduction",
    "register_primitive",
]
