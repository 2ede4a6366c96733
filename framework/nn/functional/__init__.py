"""The functions behind the layers. They hold no state."""

from framework.nn.functional import (
    activations,
    attention,
    classification,
    convolution,
    dense,
    dropouts,
    embeddings,
    losses,
    normalisation,
    pooling,
    resizing,
)
from framework.nn.functional.activations import *
from framework.nn.functional.attention import *
from framework.nn.functional.classification import *
from framework.nn.functional.convolution import *
from framework.nn.functional.dense import *
from framework.nn.functional.dropouts import *
from framework.nn.functional.embeddings import *
from framework.nn.functional.losses import *
from framework.nn.functional.normalisation import *
from framework.nn.functional.pooling import *
from framework.nn.functional.resizing import *
from framework.ops import pad

_TOPICS = (
    activations,
    attention,
    classification,
    convolution,
    dense,
    dropouts,
    embeddings,
    losses,
    normalisation,
    pooling,
    resizing,
)
__all__ = ["pad"]
__all__ += [name for topic in _TOPICS for name in topic.__all__]
