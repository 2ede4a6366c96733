"""Helpers that act on a network's parameters and gradients."""

from framework.nn.utils.gradients import clip_grad_norm_, clip_grad_value_
from framework.nn.utils.vectors import parameters_to_vector, vector_to_parameters
from framework.nn.utils.weight_normalisation import remove_weight_norm, spectral_norm, weight_norm

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "parameters_to_vector",
    "remove_weight_norm",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]
