"""A network and its optimizer that the first release pickled carry on as if never saved.

`released.pickle` holds `{name: train(*start(name), steps=2)}`, as written at commit 2cbee1d.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

import framework as fw
from framework.optimizer import LBFGS, SGD, Adagrad, Adam, AdamW, Momentum, RMSProp, lr

# Schedulers and whole numbers keep their identity in a pickle, so a stale cache would be trusted.
OPTIMIZERS = {
    "SGD": lambda p: SGD(lr.StepDecay(0.1, 1), p, momentum=1, dampening=0),
    "Momentum": lambda p: Momentum(lr.OneCycleLR(0.1, 9), 0.9, p, use_nesterov=True),
    "Adam": lambda p: Adam(0.1, parameters=p, weight_decay=fw.regularizer.L1Decay(0.1)),
    "AdamW": lambda p: AdamW(0.1, parameters=p, grad_clip=fw.nn.ClipGradByGlobalNorm(1.0)),
    "RMSProp": lambda p: RMSProp(0.1, parameters=p, grad_clip=fw.nn.ClipGradByValue(1.0)),
    "Adagrad": lambda p: Adagrad(lr.OneCycleLR(0.1, 9, anneal_strategy="linear"), parameters=p),
    "LBFGS": lambda p: LBFGS(0.1, max_iter=2, parameters=p),
}


def start(name):
    fw.seed(0)
    net = fw.nn.Sequential(fw.nn.Linear(2, 3), fw.nn.Tanh(), fw.nn.Linear(3, 1))
    if name == "LBFGS":
        # It magnifies rounding, which differs between the processor that pickled it and this one.
        net.to(dtype="float64")
    return net, OPTIMIZERS[name](net.parameters())


def train(net, optimizer, steps):
    def closure():
        optimizer.clear_grad()
        x = fw.to_tensor([[1.0, 2.0], [-1.0, 0.5]], net[0].weight.dtype)
        loss = (net(x) - 3).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return net, optimizer


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_continues_from_a_released_pickle(name):
    saved = pickle.loads(Path(__file__).with_name("released.pickle").read_bytes())
    resumed, _ = train(*saved[name], steps=2)
    uninterrupted, _ = train(*start(name), steps=4)
    for found, expected in zip(resumed.parameters(), uninterrupted.parameters(), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5, atol=1e-6)
