"""What `explain` says about loops, indexing, draws and small matrices."""

from framework.compiler.decisions import Reason


class Lowered(Reason):
    """What runs without returning to Python. A loop's body has its decisions inside."""

    LOOP = "{op}: a native loop"
    BRANCH = "{op}: a native branch"
    INDEXING = "{op}: fused with its neighbours, once its indices are checked"
    MATRICES = "{op}: a native kernel for a batch of small matrices"
    DRAWS = "{op}: its random bits come from a native kernel"
    POLYNOMIAL = "{op}: written out, since the matrices are {size} by {size}"
    RESTATED = "{op}: restated in ops that have GPU kernels"
