"""What ops mean: one registry of primitives, and of composites that decompose into them.

An op called on NumPy arrays runs its kernel. Called on a tensor, or on any other engine's value,
it hands itself to that engine. This package knows nothing of tensors, tapes or Programs.
"""

from prim.composites import *
from prim.errors import DTypeError as DTypeError
from prim.errors import ShapeError as ShapeError
from prim.families import composite as composite
from prim.families import register_primitive as register_primitive
from prim.guard import is_eager_enabled as is_eager_enabled
from prim.guard import is_static_enabled as is_static_enabled
from prim.guard import prim_guard as prim_guard
from prim.guard import prim_scope as prim_scope
from prim.guard import set_eager_enabled as set_eager_enabled
from prim.guard import set_static_enabled as set_static_enabled
from prim.primitives import *
from prim.registry import is_primitive as is_primitive
from prim.registry import ops as ops
from prim.samples import Draw as Draw
from prim.samples import Interval as Interval
from prim.samples import Sample as Sample
from prim.shapes import Type as Type
