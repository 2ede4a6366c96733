"""Derivatives in the forms of `paddle.autograd`."""

from framework.autograd.anomaly import AnomalyError, detect_anomaly
from framework.autograd.incubate import jvp, vjp
from framework.autograd.lazy_jacobians import Hessian, Jacobian, hessian, jacobian
from framework.autograd.pylayer import PyLayer, PyLayerContext
from framework.dygraph import backward

__all__ = [
    "AnomalyError",
    "Hessian",
    "Jacobian",
    "PyLayer",
    "PyLayerContext",
    "backward",
    "detect_anomaly",
    "hessian",
    "jacobian",
    "jvp",
    "vjp",
]
