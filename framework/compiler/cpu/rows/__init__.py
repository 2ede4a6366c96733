"""Kernels that move, add up and update the rows of a table at given indices."""
