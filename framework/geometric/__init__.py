"""Reductions over segments of rows, and message passing along a graph's edges."""

from framework.geometric.messages import send_u_recv, send_ue_recv, send_uv
from framework.geometric.segments import segment_max, segment_mean, segment_min, segment_sum

__all__ = [
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_sum",
    "send_u_recv",
    "send_ue_recv",
    "send_uv",
]
