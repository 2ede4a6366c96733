"""Restates loops, indexing and small linear algebra in ops that a backend runs without Python.

Generated code cannot raise. So `ops` that always succeed take the place of those that may not, each
with a condition that says whether the original would have. If one fails, the call is repeated
without this pass, and the op's own kernel raises or gives its answer.
"""

from framework.compiler.native.determinants import expand_small_determinants
from framework.compiler.native.kernels import lower_kernels
from framework.compiler.native.loops import BodyPasses, lower_loops

__all__ = ["BodyPasses", "expand_small_determinants", "lower_kernels", "lower_loops"]
