"""Compiles Python functions, from a single expression to a whole training step."""

from framework.compiler import compiler_options
from framework.jit.auto import auto_compile
from framework.jit.function import (
    StaticFunction,
    enable_to_static,
    ignore_module,
    not_to_static,
    to_static,
)
from framework.jit.saving import load, save

__all__ = [
    "StaticFunction",
    "auto_compile",
    "compiler_options",
    "enable_to_static",
    "ignore_module",
    "load",
    "not_to_static",
    "save",
    "to_static",
]
