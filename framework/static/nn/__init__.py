"""Branches and loops on tensors' values, for eager code and Programs alike."""

from framework.static.nn.control_flow import case, cond, switch_case, while_loop

__all__ = ["case", "cond", "switch_case", "while_loop"]
