"""Compiles Python functions, from a single expression to a whole training step."""

from framework.jit.function import StaticFunction, enable_to_static, not_to_static, to_static

__all__ = ["StaticFunction", "enable_to_static", "not_to_static", "to_static"]
