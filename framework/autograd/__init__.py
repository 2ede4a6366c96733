"""Derivatives in the forms of `paddle.autograd`."""

from framework.autograd.jacobians import Hessian, Jacobian, hessian, jacobian
from framework.autograd.products import jvp, vjp
from framework.dygraph import backward

__all__ = ["Hessian", "Jacobian", "backward", "hessian", "jacobian", "jvp", "vjp"]
