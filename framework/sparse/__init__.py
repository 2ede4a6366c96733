"""Sparse tensors."""

__all__: list[str] = []
