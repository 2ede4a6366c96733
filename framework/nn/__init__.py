"""Layers, the functions behind them, and the initializers of their parameters."""

from framework.nn import containers, functional, initializer
from framework.nn.containers import *
from framework.nn.layer import Layer
from framework.nn.layers import activations, dense
from framework.nn.layers.activations import *
from framework.nn.layers.dense import *

__all__ = ["Layer", "functional", "initializer"]
__all__ += [name for topic in (activations, containers, dense) for name in topic.__all__]
