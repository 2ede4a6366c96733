"""Checks for ops and their derivatives."""

from framework.testing.op_check import check_op
from framework.testing.vjp_check import check_vjp

__all__ = ["check_op", "check_vjp"]
