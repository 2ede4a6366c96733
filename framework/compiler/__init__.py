"""Graph in, callable out."""

from framework.compiler.compiled_graph import CompiledGraph, interpret
from framework.compiler.options import compiler_options

__all__ = ["CompiledGraph", "compiler_options", "interpret"]
