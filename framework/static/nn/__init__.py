"""Branches and loops on tensors' values, for eager code and Programs alike, and `fc`."""

from framework.control.functions import case, cond, switch_case, while_loop
from framework.static.nn.dense import fc

__all__ = ["case", "cond", "fc", "switch_case", "while_loop"]
