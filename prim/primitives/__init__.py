"""The closed set of primitives, a file for each family."""

from prim.primitives import weighting as weighting
from prim.primitives.arithmetic import *
from prim.primitives.circular import *
from prim.primitives.complex_numbers import *
from prim.primitives.creation import *
from prim.primitives.cumulative import *
from prim.primitives.dynamic_sizes import *
from prim.primitives.eigensystems import *
from prim.primitives.elimination import *
from prim.primitives.factorisations import *
from prim.primitives.fourier import *
from prim.primitives.indexing import *
from prim.primitives.logic import *
from prim.primitives.matrix_product import *
from prim.primitives.movement import *
from prim.primitives.norms import *
from prim.primitives.probability import *
from prim.primitives.reductions import *
from prim.primitives.searching import *
from prim.primitives.selection import *
from prim.primitives.solving import *
from prim.primitives.special import *
from prim.primitives.transcendental import *
from prim.primitives.windows import *
