"""Transforms of functions, with JAX's calling conventions. They compose in any order."""

from framework.control.functions import scan
from framework.func.checkpointing import checkpoint
from framework.func.custom.rules import custom_jvp, custom_vjp
from framework.func.forward import jet, jvp
from framework.func.functional_call import functional_call
from framework.func.jacobians import hessian, hvp, jacfwd, jacrev, laplacian
from framework.func.linearizing import linearize
from framework.func.mapping import vmap
from framework.func.reverse import grad, value_and_grad, vjp

__all__ = [
    "checkpoint",
    "custom_jvp",
    "custom_vjp",
    "functional_call",
    "grad",
    "hessian",
    "hvp",
    "jacfwd",
    "jacrev",
    "jet",
    "jvp",
    "laplacian",
    "linearize",
    "scan",
    "value_and_grad",
    "vjp",
    "vmap",
]
