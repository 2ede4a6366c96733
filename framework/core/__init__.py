"""Tensors, the values behind them, graphs, and the state that a Program captures."""
