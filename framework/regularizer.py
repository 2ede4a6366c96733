"""Penalties on parameters: an optimizer's `weight_decay`, or a `ParamAttr`'s `regularizer`."""

from framework.optimizer.decay import L1Decay, L2Decay

__all__ = ["L1Decay", "L2Decay"]
