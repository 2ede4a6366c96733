"""Layers, the functions behind them, and the initializers of their parameters."""

from typing import TYPE_CHECKING

from framework.nn import containers, functional, initializer, torch_names, utils
from framework.nn.containers import *
from framework.nn.layer import Layer
from framework.nn.layers import (
    activations,
    attention,
    convolution,
    dense,
    dropouts,
    losses,
    normalisation,
    padding,
    pooling,
    recurrent,
    resizing,
    transformer,
)
from framework.nn.layers.activations import *
from framework.nn.layers.attention import *
from framework.nn.layers.convolution import *
from framework.nn.layers.dense import *
from framework.nn.layers.dropouts import *
from framework.nn.layers.losses import *
from framework.nn.layers.normalisation import *
from framework.nn.layers.padding import *
from framework.nn.layers.pooling import *
from framework.nn.layers.recurrent import *
from framework.nn.layers.resizing import *
from framework.nn.layers.transformer import *
from framework.optimizer.clipping import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue

loss = losses

_TOPICS = (
    activations,
    attention,
    containers,
    convolution,
    dense,
    dropouts,
    losses,
    normalisation,
    padding,
    pooling,
    recurrent,
    resizing,
    transformer,
)
__all__ = [
    "ClipGradByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "Layer",
    "functional",
    "initializer",
    "loss",
    "utils",
]
__all__ += [name for topic in _TOPICS for name in topic.__all__]

_ALIASES = {alias: globals()[name] for alias, name in torch_names.aliases(__all__).items()}
globals().update(_ALIASES)
__all__ += list(_ALIASES)

if not TYPE_CHECKING:  # Type checkers would take this to mean that every name exists.

    def __getattr__(name):
        raise torch_names.missing(name, __all__)
