"""Runs a graph of primitives as fused, vectorised, threaded loops."""

from framework.compiler.cpu.loops.plan import Plan

__all__ = ["Plan"]
