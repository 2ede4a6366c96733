"""The public tensor functions, by topic. They check arguments and call `prim`."""

from typing import TYPE_CHECKING

from framework.ops.arithmetic import *
from framework.ops.complex_numbers import *
from framework.ops.contraction import *
from framework.ops.counting import *
from framework.ops.creation import *
from framework.ops.diagonals import *
from framework.ops.distances import *
from framework.ops.floats import *
from framework.ops.gathering import *
from framework.ops.in_place_table import VARIANTS
from framework.ops.integers import *
from framework.ops.joining import *
from framework.ops.limits import *
from framework.ops.linalg import cholesky as cholesky
from framework.ops.linalg import inv
from framework.ops.linalg import norm as norm
from framework.ops.linalg import vecdot as vecdot
from framework.ops.logic import *
from framework.ops.maths import *
from framework.ops.padding import *
from framework.ops.parts import *
from framework.ops.products import *
from framework.ops.quantiles import *
from framework.ops.random import *
from framework.ops.reductions import *
from framework.ops.rounding import *
from framework.ops.running import *
from framework.ops.searching import *
from framework.ops.shaping import *
from framework.ops.special import *

inverse = inv

if not TYPE_CHECKING:
    globals().update(VARIANTS)
    # Leave out the submodules. Type checkers follow the imports above.
    __all__ = [name for name, item in list(globals().items()) if callable(item) and name != "inv"]
