"""Kept until its last user imports from `taylor`."""

from framework.calculus.taylor import Series

__all__ = ["Series"]
