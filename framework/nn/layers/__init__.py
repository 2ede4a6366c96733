"""The ready-made layers, by topic."""
