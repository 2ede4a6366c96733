"""Physics-informed losses, and a harness that runs one eagerly, interpreted and compiled."""

from itertools import pairwise

import numpy as np

import framework as fw
import prim
from framework.compiler import CompiledGraph, interpret
from framework.compiler.tiles import Tiling
from framework.core.graph import trace
from framework.core.levels import innermost
from framework.core.program import BaseProgram
from framework.core.tensor import wrap
from prim.shapes import type_of

ACTIVATIONS = {
    "tanh": fw.tanh,
    "sin": fw.sin,
    "silu": prim.silu,
    "gelu": prim.gelu,
    "sigmoid": fw.sigmoid,
    "gaussian": lambda z: fw.exp(-z * z),
    "rational": lambda z: z / (1 + z * z),
    "branches": lambda z: fw.where(z > 0, fw.log1p(z), fw.expm1(z)),
    "relu_cubed": lambda z: prim.relu(z) ** 3,
}


class Step:
    """`loss(params, *points)` with its gradients for all the parameters."""

    def __init__(self, loss, params, points):
        self.loss, self.count, self.arrays = loss, len(params), [*params, *points]
        self.graph = trace(self._traced, map(type_of, self.arrays), BaseProgram())
        self.executable = CompiledGraph(self.graph)

    def _results(self, values):
        tensors = [wrap(value) for value in values]
        for tensor in tensors:
            tensor.stop_gradient = False
        loss = self.loss(tensors[: self.count], *tensors[self.count :])
        gradients = fw.grad(loss, tensors[: self.count], allow_unused=True) if self.count else []
        return [loss, *(gradient for gradient in gradients if gradient is not None)]

    def _traced(self, *values):
        return [innermost(result.value) for result in self._results(values)]

    def eager(self):
        return [result.numpy() for result in self._results(self.arrays)]

    def interpreted(self):
        return interpret(self.graph, self.arrays)

    def compiled(self):
        return self.executable(self.arrays)

    def explain(self):
        return self.executable.explain(self.arrays)


def assert_agree(results, expected, tolerance=1e-9):
    assert len(results) == len(expected)
    for result, reference in zip(results, expected, strict=True):
        assert np.isfinite(reference).all()
        assert result.shape == reference.shape
        np.testing.assert_allclose(
            result, reference, rtol=0, atol=tolerance * max(np.abs(reference).max(), 1e-3)
        )


def layers(rng, widths, dtype="float64"):
    pairs = [(rng.normal(0, a**-0.5, (a, b)), rng.normal(0, 0.3, b)) for a, b in pairwise(widths)]
    return [array.astype(dtype) for pair in pairs for array in pair]


def mlp(params, x, act=fw.tanh, between=lambda before, after: after):
    for k, (w, b) in enumerate(zip(params[:-2:2], params[1:-2:2], strict=True)):
        x = between(x, act(x @ w + b)) if k else act(x @ w + b)
    return x @ params[-2] + params[-1]


def gradient(y, x):
    return fw.grad(y, x, create_graph=True)[0]


def derivatives_of(u, x):
    """`d(i, j, ...)`: the derivative of `u` along those columns of `x`, by nested gradients."""
    gradients = {}

    def d(*axes):
        if not axes:
            return u
        if axes[:-1] not in gradients:
            gradients[axes[:-1]] = gradient(d(*axes[:-1]), x)
        return gradients[axes[:-1]][:, axes[-1] : axes[-1] + 1]

    return d


def mean_square(r):
    return (r * r).mean()


def make(loss, widths, rows=53, dtype="float64", extra=(), points=None):
    rng = np.random.default_rng(0)
    params = [
        *layers(rng, widths, dtype),
        *(rng.normal(0, 0.5, shape).astype(dtype) for shape in extra),
    ]
    return Step(
        loss,
        params,
        [rng.uniform(-1, 1, shape).astype(dtype) for shape in points or [(rows, widths[0])]],
    )


def check(step, *expected):
    """Compare compiled with eager results, and find each expected `Reason` or `(Reason, facts)`."""
    assert_agree(step.compiled(), step.eager())
    explanation = step.explain()
    for wanted in expected:
        reason, facts = wanted if isinstance(wanted, tuple) else (wanted, {})
        found = [decision.facts for decision in explanation.of(reason)]
        assert any(facts.items() <= each.items() for each in found), explanation


def phases(step):
    """Count the phases of the batch that has the most, or return 0 if none is tiled."""
    return max((tiled.facts["phase"] for tiled in step.explain().of(Tiling.TILED)), default=0)


def kuramoto(params, x, act=fw.tanh):
    d = derivatives_of(mlp(params, x, act), x)
    return mean_square(d(1) + d() * d(0) + d(0, 0) + d(0, 0, 0, 0))
