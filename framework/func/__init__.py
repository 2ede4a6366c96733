"""Transforms of functions, with JAX's calling conventions. They compose in any order."""

from framework.control.functions import scan
from framework.func.forward import jet, jvp
from framework.func.functional_call import functional_call
from framework.func.jacobians import hessian, hvp, jacfwd, jacrev, laplacian
from framework.func.mapping import vmap
from framework.func.reverse import grad, value_and_grad, vjp

__all__ = [
    "functional_call",
    "grad",
    "hessian",
    "hvp",
    "jacfwd",
    "jacrev",
    "jet",
    "jvp",
    "laplacian",
    "scan",
    "value_and_grad",
    "vjp",
    "vmap",
]
