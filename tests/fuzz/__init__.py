"""Differential fuzzing: random programs must give the same results in every engine."""
