"""Jacobian descent: train on several objectives without one harming another."""

from framework.autojac import aggregation, transforms
from framework.autojac.engine import Engine
from framework.autojac.functions import backward, jac, jac_to_grad, mtl_backward

__all__ = ["Engine", "aggregation", "backward", "jac", "jac_to_grad", "mtl_backward", "transforms"]
