"""Deferred execution: Python runs every time, and the arithmetic runs as cached graphs."""
