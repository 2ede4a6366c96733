"""The public tensor functions, by topic. They check arguments and call `prim`."""

from framework.ops.arithmetic import *
from framework.ops.creation import *
from framework.ops.logic import *
from framework.ops.maths import *
from framework.ops.products import *
from framework.ops.random import *
from framework.ops.reductions import *
from framework.ops.shaping import *
