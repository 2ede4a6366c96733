"""Mixed precision, which can only be switched off."""

__all__: list[str] = []
