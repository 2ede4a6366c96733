"""Transforms of images and of other samples. There are no data sets and no pretrained models."""

from framework.vision import transforms
from framework.vision.transforms import Compose

__all__ = ["Compose", "transforms"]
