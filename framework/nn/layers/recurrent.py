"""Recurrent cells and networks."""

__all__: list[str] = []
