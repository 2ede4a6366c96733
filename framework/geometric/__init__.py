"""Segment reductions and message passing on graphs."""

__all__: list[str] = []
