"""Discrete Fourier transforms, which differentiate to any order."""

from framework.fft import frequencies, transforms
from framework.fft.frequencies import *
from framework.fft.transforms import *

__all__ = [*frequencies.__all__, *transforms.__all__]
