"""The Transformer's encoder and decoder."""

__all__: list[str] = []
