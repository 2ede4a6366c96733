"""Fused, vectorised, threaded loops, and matrix products."""
