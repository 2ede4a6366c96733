"""Penalties on parameters, given to an optimizer as `weight_decay` or to `ParamAttr` as `regularizer`."""

from framework.optimizer.decay import L1Decay, L2Decay

__all__ = ["L1Decay", "L2Decay"]
