"""Optimizers, which serve eager code, static Programs and compiled steps alike."""

from framework.optimizer import functional, lr
from framework.optimizer.base import Optimizer
from framework.optimizer.custom import CustomOptimizer
from framework.optimizer.first_order import SGD, Adagrad, Adam, AdamW, Momentum, RMSProp
from framework.optimizer.lbfgs import LBFGS
from framework.optimizer.levenberg_marquardt import LevenbergMarquardt
from framework.optimizer.preconditioned import SOAP, Muon
from framework.optimizer.ssbroyden import SSBroyden
from framework.optimizer.variants import ASGD, Adadelta, Adamax, Lamb, NAdam, RAdam, Rprop

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "SOAP",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "CustomOptimizer",
    "Lamb",
    "LevenbergMarquardt",
    "Momentum",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSProp",
    "Rprop",
    "SSBroyden",
    "functional",
    "lr",
]
