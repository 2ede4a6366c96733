"""Every other op, as a plain function of primitives."""

from prim.composites.activations import *
from prim.composites.convolution import *
from prim.composites.labels import *
from prim.composites.lookups import *
from prim.composites.maths import *
from prim.composites.normalisation import *
from prim.composites.reductions import *
from prim.composites.sparse import *
