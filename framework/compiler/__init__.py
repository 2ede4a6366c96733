"""Graph in, callable out."""

from framework.compiler.executable import Executable, interpret
from framework.compiler.options import compiler_options

__all__ = ["Executable", "compiler_options", "interpret"]
