"""Branches and loops on tensors' values, as ops that hold graphs."""
