"""Paddle's collectives over MPI ranks."""

__all__: list[str] = []
