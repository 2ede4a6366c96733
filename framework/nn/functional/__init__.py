"""The functions behind the layers. They hold no state."""

from framework.nn.functional import activations, dense, normalisation
from framework.nn.functional.activations import *
from framework.nn.functional.dense import *
from framework.nn.functional.normalisation import *

__all__ = [name for topic in (activations, dense, normalisation) for name in topic.__all__]
