"""Aggregators turn a Jacobian into one update, most by weighting its rows from the Gramian."""

from framework.autojac.aggregation import aggregators, weightings
from framework.autojac.aggregation.aggregators import *
from framework.autojac.aggregation.base import Aggregator as Aggregator
from framework.autojac.aggregation.base import WeightedAggregator as WeightedAggregator
from framework.autojac.aggregation.base import Weighting as Weighting
from framework.autojac.aggregation.weightings import *

__all__ = ["Aggregator", "WeightedAggregator", "Weighting"]
__all__ += aggregators.__all__ + weightings.__all__
