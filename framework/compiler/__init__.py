"""Graph in, callable out."""

from framework.compiler.executable import Executable, interpret

__all__ = ["Executable", "interpret"]
