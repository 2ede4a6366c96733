"""Measures of a model that accumulate over batches."""

from framework.metric.base import Metric
from framework.metric.binary import Auc, Precision, Recall
from framework.metric.top_k import Accuracy, accuracy

__all__ = ["Accuracy", "Auc", "Metric", "Precision", "Recall", "accuracy"]
