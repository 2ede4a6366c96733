"""Losses. Each takes the settings of the function that it names."""

from framework.nn import functional as F
from framework.nn.layers.function_layer import FunctionLayer

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CosineSimilarity",
    "CrossEntropyLoss",
    "KLDivLoss",
    "L1Loss",
    "MSELoss",
    "MarginRankingLoss",
    "NLLLoss",
    "SmoothL1Loss",
]


class BCELoss(FunctionLayer, function=F.binary_cross_entropy, inputs=2):
    """Apply `functional.binary_cross_entropy` with the constructor's settings."""


class BCEWithLogitsLoss(FunctionLayer, function=F.binary_cross_entropy_with_logits, inputs=2):
    """Apply `functional.binary_cross_entropy_with_logits` with the constructor's settings."""


class CosineSimilarity(FunctionLayer, function=F.cosine_similarity, inputs=2):
    """Apply `functional.cosine_similarity` with the constructor's settings."""


class CrossEntropyLoss(FunctionLayer, function=F.cross_entropy, inputs=2):
    """Apply `functional.cross_entropy` with the constructor's settings."""


class KLDivLoss(FunctionLayer, function=F.kl_div, inputs=2):
    """Apply `functional.kl_div` with the constructor's settings."""


class L1Loss(FunctionLayer, function=F.l1_loss, inputs=2):
    """Apply `functional.l1_loss` with the constructor's settings."""


class MarginRankingLoss(FunctionLayer, function=F.margin_ranking_loss, inputs=3):
    """Apply `functional.margin_ranking_loss` with the constructor's settings."""


class MSELoss(FunctionLayer, function=F.mse_loss, inputs=2):
    """Apply `functional.mse_loss` with the constructor's settings."""


class NLLLoss(FunctionLayer, function=F.nll_loss, inputs=2):
    """Apply `functional.nll_loss` with the constructor's settings."""


class SmoothL1Loss(FunctionLayer, function=F.smooth_l1_loss, inputs=2):
    """Apply `functional.smooth_l1_loss` with the constructor's settings."""
