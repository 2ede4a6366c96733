"""What deferred execution costs, beside `to_static` and beside eager code, in one process.

    python deferral.py pinns|never_repeating|storms  ->  one JSON line of time ratios

The two sides take turns in short spells, so a slow spell of the machine falls on both.
"""

import json
import statistics
import sys
import time
import warnings
from contextlib import nullcontext

import numpy as np

import framework as fw
from benchmarks import pinn
from benchmarks.cases import PINNS


def spell(block, step, count):
    """List the times of `count` calls of `step` inside `block`."""
    times = []
    with block:
        for _ in range(count):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    return times


def pinns():
    """The median step with no decorator under `auto_compile`, over that under `to_static`."""
    ratios = {}
    for problem in PINNS:
        residual, widths, points, act = pinn.PROBLEMS[problem]
        work = residual, *pinn.start(widths, points, "float32"), act
        plain, _ = pinn.paddle_like_step(fw, lambda f: f, *work)
        static, _ = pinn.paddle_like_step(fw, fw.jit.to_static, *work)
        block = fw.jit.auto_compile()
        ratios[problem] = statistics.median(
            statistics.median(spell(block, plain, 10))
            / statistics.median(spell(nullcontext(), static, 10))
            for _ in range(25)
        )
    return ratios


def total_ratio(block, step, eager_step, spells, count):
    """Divide the whole time of `step` inside `block` by that of `eager_step`."""
    ours = eager = 0.0
    for _ in range(spells):
        eager += sum(spell(nullcontext(), eager_step, count))
        ours += sum(spell(block, step, count))
    return ours / eager


def random_programs(largest, length, differentiates):
    """Make a function that runs a new chain of random ops, on a new size, at each call."""
    rng = np.random.default_rng(0)
    moves = [
        lambda y, x: fw.tanh(y),
        lambda y, x: fw.sin(y),
        lambda y, x: y * x,
        lambda y, x: y - x,
        lambda y, x: y + 0.5,
        lambda y, x: y * 0.9,
    ]

    def program():
        x = y = fw.ones([rng.integers(1, largest)])
        x.stop_gradient = not differentiates
        for kind in rng.integers(len(moves), size=length).tolist():
            y = moves[kind](y, x)
        return (fw.grad(y, x)[0] if differentiates else y).numpy()

    return program


def never_repeating():
    """The whole time of 20,000 ops under `auto_compile` over that of eager code."""
    ratios = {}
    for largest in (50, 50_000):
        for length in (10, 200):
            for differentiates in (False, True):
                ours, eager = (random_programs(largest, length, differentiates) for _ in range(2))
                # A block of its own, as `auto_compile()` would carry on with this line's budget.
                block = fw.jit.auto.AutoCompile(warns=False)
                name = f"{largest}, {length}, {differentiates}"
                ratios[name] = total_ratio(block, ours, eager, 10, 2000 // length)
    return ratios | {"worst": max(ratios.values())}


def changing_step(wrap, arguments):
    """Make a function that takes a training step on `arguments(k)` at its kth call."""
    fw.seed(0)
    linear, tanh = fw.nn.Linear, fw.nn.Tanh
    net = fw.nn.Sequential(linear(2, 16), tanh(), linear(16, 16), tanh(), linear(16, 1))
    optimizer = fw.optimizer.Adam(1e-3, parameters=net.parameters())

    @wrap
    def step(x, epoch, exponent, leak=0.0, row=0):
        x.stop_gradient = False
        (slope,) = fw.grad(net(x), x, create_graph=True)
        slope = fw.nn.functional.leaky_relu(slope, leak) if leak else slope
        slope = slope - slope[row] if row else slope
        loss = ((slope * slope + 1) ** exponent).mean() * (1 + epoch / 1000)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    counter = iter(range(10**9))

    def call():
        rows, *numbers = arguments(next(counter))
        return float(step(fw.ones([rows, 2]), *numbers))

    return call


def storms():
    """The time of calls 200 to 1,200 of a `to_static` step over that of eager code."""
    kinds = {
        "number": lambda k: (200, k, 2),
        "sizes_in_turn": lambda k: (100 + 7 * (k % 17), 0, 2),
        "growing_batch": lambda k: (100 + k // 4, 0, 2),
        "exponent": lambda k: (200, 0, 1 + k / 1000),
        "attribute": lambda k: (200, 0, 2, 0.1 + k / 10_000),
        "index": lambda k: (200, 0, 2, 0.0, k % 199 + 1),
    }
    warnings.filterwarnings("ignore", "to_static")
    ratios = {}
    for name, arguments in kinds.items():
        ours, eager = (changing_step(wrap, arguments) for wrap in (fw.jit.to_static, lambda f: f))
        total_ratio(nullcontext(), ours, eager, 1, 200)
        ratios[name] = total_ratio(nullcontext(), ours, eager, 20, 50)
    return ratios


if __name__ == "__main__":
    probes = {probe.__name__: probe for probe in (pinns, never_repeating, storms)}
    print(json.dumps({name: round(x, 3) for name, x in probes[sys.argv[1]]().items()}))
