"""Measures of a model that accumulate over batches."""

__all__: list[str] = []
