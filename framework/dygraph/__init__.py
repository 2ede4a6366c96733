"""The eager engine: gradients from the tape. In a Program, they become a `gradient` node."""

from framework.dygraph.accumulation import backward
from framework.dygraph.grad import grad
from framework.dygraph.grad_mode import enable_grad, is_grad_enabled, no_grad, set_grad_enabled

__all__ = ["backward", "enable_grad", "grad", "is_grad_enabled", "no_grad", "set_grad_enabled"]
