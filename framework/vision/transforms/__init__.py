"""Image transforms. An array is `[height, width, channels]`, and a tensor has channels first."""

from framework.vision.transforms import functional
from framework.vision.transforms.classes import (
    BaseTransform,
    CenterCrop,
    Compose,
    Normalize,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomVerticalFlip,
    Resize,
    ToTensor,
    Transpose,
)
from framework.vision.transforms.functional import *

__all__ = [
    "BaseTransform",
    "CenterCrop",
    "Compose",
    "Normalize",
    "Pad",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomVerticalFlip",
    "Resize",
    "ToTensor",
    "Transpose",
    "functional",
]
__all__ += functional.__all__
