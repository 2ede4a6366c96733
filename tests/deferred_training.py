"""A small physics-informed problem, and ways to read the report of `auto_compile`."""

import numpy as np

import framework as fw
from framework.deferred.journal import Deferral


class Problem:
    """Burgers' residual on fresh points."""

    def __init__(self, optimizer=fw.optimizer.Adam, rate=0.01, **options):
        fw.seed(0)
        linear, tanh = fw.nn.Linear, fw.nn.Tanh
        self.net = fw.nn.Sequential(linear(2, 8), tanh(), linear(8, 8), tanh(), linear(8, 1))
        self.net.to(dtype="float64")
        self.optimizer = optimizer(rate, parameters=self.net.parameters(), **options)

    def residual(self, rows=64):
        x = fw.rand([rows, 2], "float64")
        x.stop_gradient = False
        u = self.net(x)
        (slope,) = fw.grad(u, x, create_graph=True)
        (second,) = fw.grad(slope[:, :1], x, create_graph=True)
        return slope[:, 1:] + u * slope[:, :1] - 0.1 * second[:, :1] - 1

    def loss(self, rows=64):
        return (self.residual(rows) ** 2).mean()

    def descend(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss

    def weights(self):
        return np.concatenate([p.numpy().ravel() for p in self.net.parameters()])


def runs(block, kind):
    """List the counts on the report's lines of one kind."""
    return [decision.facts["runs"] for decision in block.report().of(Deferral[kind])]


def same_as_eager(program):
    """Check that `program()` gives the same arrays inside `auto_compile`, and return the block."""
    expected = program()
    with fw.jit.auto_compile() as block:
        found = program()
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(got), np.asarray(want), rtol=1e-8, atol=1e-11)
    return block
