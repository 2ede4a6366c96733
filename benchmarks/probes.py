"""Measurements that are not a training step's time.

python probes.py NAME [ARGUMENT ...]  ->  one JSON line, from the function of that name
"""

import json
import os
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from typing import Any
from unittest import mock


def matmul_rate() -> dict[str, float]:
    """The best float32 GFLOP/s that primgrad, torch or NumPy reaches on large square matrices."""
    import numpy as np
    import torch

    import framework as fw

    size, times = 1536, []
    matrices = np.random.default_rng(0).standard_normal((2, size, size), "float32")
    for convert in (fw.to_tensor, torch.from_numpy, np.asarray):
        a, b = map(convert, matrices)
        for _ in range(40):
            began = time.perf_counter()
            a @ b
            times.append(time.perf_counter() - began)
    return {"gflops": 2 * size**3 / min(times) / 1e9}


def import_time() -> dict[str, float]:
    """Take the median of five imports, NumPy's included, after one that caches the bytecode."""
    code = (
        "import time; began = time.perf_counter(); "
        "import framework; print(time.perf_counter() - began)"
    )
    environment = {
        name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"
    }
    times = [
        float(subprocess.check_output([sys.executable, "-c", code], env=environment))
        for _ in range(6)
    ]
    return {"seconds": statistics.median(times[1:])}


def new_batch_size() -> dict[str, float]:
    """Measure what further batch sizes cost a compiled PINN step.

    `compilations` counts LLVM's runs for three of them. `pass_runs` counts those of the passes for
    40 more, and `milliseconds` is the median of what a first call takes beyond a second. In those
    the step has a symbolic row count. `retraced_milliseconds` is for a step that is traced anew.
    """
    import pinn

    import framework as fw
    from framework.compiler import specialisation
    from framework.compiler.llvm.jit import compilation_count

    residual, widths, points, _ = pinn.PROBLEMS["ks"]
    start, x = pinn.start(widths, 2 * points, "float32")
    assign = fw.nn.initializer.Assign
    params = [fw.create_parameter(p.shape, "float32", default_initializer=assign(p)) for p in start]
    optimizer = fw.optimizer.Adam(parameters=params)

    def step(x: fw.Tensor) -> None:
        x = x.detach()
        x.stop_gradient = False
        pinn.nested_loss(
            residual, params, x, fw.tanh, lambda y, x: fw.grad(y, x, create_graph=True)[0]
        ).backward()
        optimizer.step()
        optimizer.clear_grad()

    def seconds(train: Any, size: int) -> float:
        batch = fw.to_tensor(x[:size])
        began = time.perf_counter()
        train(batch)
        return time.perf_counter() - began

    def extra_milliseconds(train: Any, sizes: range) -> float:
        return 1000 * statistics.median(seconds(train, n) - seconds(train, n) for n in sizes)

    train = fw.jit.to_static(step)
    train(fw.to_tensor(x[:points]))
    before = compilation_count()
    if not before:
        raise RuntimeError("The step did not compile at all.")
    for size in (points - 1, 1000, 2 * points):
        train(fw.to_tensor(x[:size]))
    compilations = compilation_count() - before

    symbolic = fw.jit.to_static(step, input_spec=[fw.static.InputSpec([None, widths[0]])])
    for size in (1000, 1001):
        seconds(symbolic, size)
    with mock.patch.object(specialisation, "optimise", wraps=specialisation.optimise) as passes:
        milliseconds = extra_milliseconds(symbolic, range(1002, 1039))
        retraced_milliseconds = extra_milliseconds(train, range(1039, 1042))
    return {
        "compilations": compilations,
        "pass_runs": passes.call_count,
        "milliseconds": milliseconds,
        "retraced_milliseconds": retraced_milliseconds,
    }


def derivative_error() -> dict[str, Any]:
    """Measure relative L2 errors in float32 at orders 4 to 8, compiled and nested.

    The reference is nested reverse mode in float64.
    """
    import numpy as np
    import pinn

    import framework as fw

    start, points = pinn.start([1, 24, 24, 1], 256, "float32")

    def derivatives(x: fw.Tensor, params: list[fw.Tensor]) -> list[fw.Tensor]:
        x = x.detach()
        x.stop_gradient = False
        orders = [pinn.mlp(params, x, fw.tanh)]
        for _ in range(8):
            orders += fw.grad(orders[-1], x, create_graph=True)
        return [derivative.detach() for derivative in orders[4:]]

    def run(function: Any, dtype: str) -> np.ndarray:
        results = function(fw.to_tensor(points, dtype), [fw.to_tensor(p, dtype) for p in start])
        return np.array([result.numpy().ravel() for result in results], "float64")

    exact = run(derivatives, "float64")
    compiled, nested = (
        np.linalg.norm(run(function, "float32") - exact, axis=1) / np.linalg.norm(exact, axis=1)
        for function in (fw.jit.to_static(derivatives, full_graph=True), derivatives)
    )
    return {
        "compiled": compiled.tolist(),
        "nested": nested.tolist(),
        "worst_ratio": (compiled / nested).max(),
    }


def long_programs() -> dict[str, float]:
    """Time the first call for a chain of elementwise ops, and for Adam over many small layers."""
    import framework as fw

    def first_call(layers: int, links: int) -> float:
        net = fw.nn.Sequential(*(fw.nn.Linear(4, 4) for _ in range(layers)))
        optimizer = fw.optimizer.Adam(parameters=net.parameters())

        @fw.jit.to_static(full_graph=True)
        def train(u: fw.Tensor) -> None:
            for layer in net:
                u = fw.tanh(layer(u))
            for _ in range(links):
                u = u + 0.01 * fw.sin(u)
            (u**2).mean().backward()
            optimizer.step()
            optimizer.clear_grad()

        began = time.perf_counter()
        train(fw.rand([1000, 4]))
        return time.perf_counter() - began

    first_call(1, 1)  # Loads LLVM.
    chain = [first_call(2, links) for links in (200, 800)]
    layers = [first_call(count, 0) for count in (125, 500)]
    return {
        "chain_growth": chain[1] / chain[0],
        "parameter_growth": layers[1] / layers[0],
        "thousand_parameters_s": layers[1],
    }


def wide_memory(points: str) -> dict[str, float]:
    """The peak memory of a process that trains a 512-wide network on Burgers' equation."""
    import framework as fw
    from benchmarks.pinn import peak_mb

    layers = [fw.nn.Linear(a, b) for a, b in pairwise([2, 512, 512, 512, 512, 1])]
    net = fw.nn.Sequential(*[x for layer in layers for x in (layer, fw.nn.Tanh())][:-1])
    optimizer = fw.optimizer.Adam(parameters=net.parameters())

    @fw.jit.to_static(full_graph=True)
    def train(z: Any) -> None:
        u = net(z)
        u_x, u_t = fw.grad(u, z, create_graph=True)[0].split(2, axis=1)
        u_xx = fw.grad(u_x, z, create_graph=True)[0][:, :1]
        ((u_t + u * u_x - 0.003 * u_xx) ** 2).mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    z = fw.to_tensor(fw.rand([int(points), 2]), stop_gradient=False)
    for _ in range(3):
        train(z)
    return {"peak_mb": peak_mb()}


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    probes = (
        matmul_rate,
        import_time,
        new_batch_size,
        derivative_error,
        long_programs,
        wide_memory,
    )
    print(json.dumps({probe.__name__: probe for probe in probes}[name](*arguments)))
