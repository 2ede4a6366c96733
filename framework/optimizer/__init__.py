"""Optimizers, which serve eager code, static Programs and compiled steps alike."""

from framework.optimizer import functional, lr
from framework.optimizer.base import Optimizer
from framework.optimizer.custom import CustomOptimizer
from framework.optimizer.first_order import SGD, Adagrad, Adam, AdamW, Momentum, RMSProp
from framework.optimizer.lbfgs import LBFGS
from framework.optimizer.levenberg_marquardt import LevenbergMarquardt
from framework.optimizer.preconditioned import SOAP, Muon
from framework.optimizer.ssbroyden import SSBroyden

__all__ = [
    "LBFGS",
    "SGD",
    "SOAP",
    "Adagrad",
    "Adam",
    "AdamW",
    "CustomOptimizer",
    "LevenbergMarquardt",
    "Momentum",
    "Muon",
    "Optimizer",
    "RMSProp",
    "SSBroyden",
    "functional",
    "lr",
]
