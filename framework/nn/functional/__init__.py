"""The functions behind the layers. They hold no state."""

from framework.nn.functional import (
    activations,
    adaptive_pooling,
    attention,
    classification,
    convolution,
    ctc,
    dense,
    dropouts,
    embeddings,
    losses,
    margins,
    normalisation,
    pooling,
    rearranging,
    resizing,
    sampling,
    unpooling,
)
from framework.nn.functional.activations import *
from framework.nn.functional.adaptive_pooling import *
from framework.nn.functional.attention import *
from framework.nn.functional.classification import *
from framework.nn.functional.convolution import *
from framework.nn.functional.ctc import *
from framework.nn.functional.dense import *
from framework.nn.functional.dropouts import *
from framework.nn.functional.embeddings import *
from framework.nn.functional.losses import *
from framework.nn.functional.margins import *
from framework.nn.functional.normalisation import *
from framework.nn.functional.pooling import *
from framework.nn.functional.rearranging import *
from framework.nn.functional.resizing import *
from framework.nn.functional.sampling import *
from framework.nn.functional.unpooling import *
from framework.ops import pad

_TOPICS = (
    activations,
    adaptive_pooling,
    attention,
    classification,
    convolution,
    ctc,
    dense,
    dropouts,
    embeddings,
    losses,
    margins,
    normalisation,
    pooling,
    rearranging,
    resizing,
    sampling,
    unpooling,
)
__all__ = ["pad"]
__all__ += [name for topic in _TOPICS for name in topic.__all__]
