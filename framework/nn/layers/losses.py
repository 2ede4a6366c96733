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
    """`functional.binary_cross_entropy` as a layer."""


class BCEWithLogitsLoss(FunctionLayer, function=F.binary_cross_entropy_with_logits, inputs=2):
    """`functional.binary_cross_entropy_with_logits` as a layer."""


class CosineSimilarity(FunctionLayer, function=F.cosine_similarity, inputs=2):
    """`functional.cosine_similarity` as a layer."""


class CrossEntropyLoss(FunctionLayer, function=F.cross_entropy, inputs=2):
    """`functional.cross_entropy` as a layer."""


class KLDivLoss(FunctionLayer, function=F.kl_div, inputs=2):
    """`functional.kl_div` as a layer."""


class L1Loss(FunctionLayer, function=F.l1_loss, inputs=2):
    """`functional.l1_loss` as a layer."""


class MarginRankingLoss(FunctionLayer, function=F.margin_ranking_loss, inputs=3):
    """`functional.margin_ranking_loss` as a layer."""


class MSELoss(FunctionLayer, function=F.mse_loss, inputs=2):
    """`functional.mse_loss` as a layer."""


class NLLLoss(FunctionLayer, function=F.nll_loss, inputs=2):
    """`functional.nll_loss` as a layer."""


class SmoothL1Loss(FunctionLayer, function=F.smooth_l1_loss, inputs=2):
    """`functional.smooth_l1_loss` as a layer."""
