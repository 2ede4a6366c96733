"""Losses. Each takes the settings of the function that it names."""

from framework.core.tensor import Tensor
from framework.nn import functional as F
from framework.nn.layers.function_layer import FunctionLayer

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CTCLoss",
    "CosineEmbeddingLoss",
    "CosineSimilarity",
    "CrossEntropyLoss",
    "GaussianNLLLoss",
    "HingeEmbeddingLoss",
    "KLDivLoss",
    "L1Loss",
    "MSELoss",
    "MarginRankingLoss",
    "MultiLabelSoftMarginLoss",
    "MultiMarginLoss",
    "NLLLoss",
    "PairwiseDistance",
    "PoissonNLLLoss",
    "SmoothL1Loss",
    "SoftMarginLoss",
    "TripletMarginLoss",
    "TripletMarginWithDistanceLoss",
]


class BCELoss(FunctionLayer, function=F.binary_cross_entropy, inputs=2):
    """Apply `functional.binary_cross_entropy` with the constructor's settings."""


class BCEWithLogitsLoss(FunctionLayer, function=F.binary_cross_entropy_with_logits, inputs=2):
    """Apply `functional.binary_cross_entropy_with_logits` with the constructor's settings."""


class CosineEmbeddingLoss(FunctionLayer, function=F.cosine_embedding_loss, inputs=3):
    """Apply `functional.cosine_embedding_loss` with the constructor's settings."""


class CosineSimilarity(FunctionLayer, function=F.cosine_similarity, inputs=2):
    """Apply `functional.cosine_similarity` with the constructor's settings."""


class CrossEntropyLoss(FunctionLayer, function=F.cross_entropy, inputs=2):
    """Apply `functional.cross_entropy` with the constructor's settings."""


class CTCLoss(FunctionLayer, function=F.ctc_loss, settings="blank reduction zero_infinity"):
    """Apply `functional.ctc_loss` with the constructor's settings."""

    def forward(
        self,
        log_probs: Tensor,
        labels: Tensor,
        input_lengths: Tensor,
        label_lengths: Tensor,
        norm_by_times: bool = False,
    ) -> Tensor:
        inputs = log_probs, labels, input_lengths, label_lengths
        return super().forward(*inputs, norm_by_times=norm_by_times)


class GaussianNLLLoss(FunctionLayer, function=F.gaussian_nll_loss, inputs=3):
    """Apply `functional.gaussian_nll_loss` with the constructor's settings."""


class HingeEmbeddingLoss(FunctionLayer, function=F.hinge_embedding_loss, inputs=2):
    """Apply `functional.hinge_embedding_loss` with the constructor's settings."""


class KLDivLoss(FunctionLayer, function=F.kl_div, inputs=2):
    """Apply `functional.kl_div` with the constructor's settings."""


class L1Loss(FunctionLayer, function=F.l1_loss, inputs=2):
    """Apply `functional.l1_loss` with the constructor's settings."""


class MarginRankingLoss(FunctionLayer, function=F.margin_ranking_loss, inputs=3):
    """Apply `functional.margin_ranking_loss` with the constructor's settings."""


class MSELoss(FunctionLayer, function=F.mse_loss, inputs=2):
    """Apply `functional.mse_loss` with the constructor's settings."""


class MultiLabelSoftMarginLoss(FunctionLayer, function=F.multi_label_soft_margin_loss, inputs=2):
    """Apply `functional.multi_label_soft_margin_loss` with the constructor's settings."""


class MultiMarginLoss(FunctionLayer, function=F.multi_margin_loss, inputs=2):
    """Apply `functional.multi_margin_loss` with the constructor's settings."""


class NLLLoss(FunctionLayer, function=F.nll_loss, inputs=2):
    """Apply `functional.nll_loss` with the constructor's settings."""


class PairwiseDistance(FunctionLayer, function=F.pairwise_distance, inputs=2):
    """Apply `functional.pairwise_distance` with the constructor's settings."""


class PoissonNLLLoss(FunctionLayer, function=F.poisson_nll_loss, inputs=2):
    """Apply `functional.poisson_nll_loss` with the constructor's settings."""


class SmoothL1Loss(FunctionLayer, function=F.smooth_l1_loss, inputs=2):
    """Apply `functional.smooth_l1_loss` with the constructor's settings."""


class SoftMarginLoss(FunctionLayer, function=F.soft_margin_loss, inputs=2):
    """Apply `functional.soft_margin_loss` with the constructor's settings."""


class TripletMarginLoss(FunctionLayer, function=F.triplet_margin_loss, inputs=3):
    """Apply `functional.triplet_margin_loss` with the constructor's settings."""


class TripletMarginWithDistanceLoss(
    FunctionLayer, function=F.triplet_margin_with_distance_loss, inputs=3
):
    """Apply `functional.triplet_margin_with_distance_loss` with the constructor's settings."""
