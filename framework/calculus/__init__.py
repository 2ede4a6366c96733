"""Reverse mode, forward mode and batching. Each is written once, and emits ordinary ops."""
