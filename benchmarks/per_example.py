"""Compiled per-example gradients, `vmap(grad(loss))`: 64 examples, a 256-256-256-1 tanh network.

    python per_example.py fw-jit|jax

Prints one JSON line. To compare engines, `losses` has the squared norm of each weight's gradients.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

EXAMPLES, WIDTHS, SECONDS = 64, (256, 256, 256, 1), 2.0


def loss_with(tanh: Callable[[Any], Any]) -> Callable[..., Any]:
    def loss(layers: list[Any], x: Any, y: Any) -> Any:
        for weight, bias in layers[:-1]:
            x = tanh(x @ weight + bias)
        weight, bias = layers[-1]
        return ((x @ weight + bias - y) ** 2).sum()

    return loss


def prepared(engine: str, arguments: Any) -> Callable[[], Any]:
    """A call that returns once every gradient has been written out."""
    if engine == "jax":
        import jax

        function = jax.jit(jax.vmap(jax.grad(loss_with(jax.numpy.tanh)), (None, 0, 0)))
        arguments = jax.device_put(arguments)
        return lambda: jax.block_until_ready(function(*arguments))
    import framework as fw

    function = fw.jit.to_static(
        fw.func.vmap(fw.func.grad(loss_with(fw.tanh)), (None, 0, 0)), full_graph=True
    )
    arguments = fw.tree.map(fw.to_tensor, arguments)
    return lambda: function(*arguments)


def main() -> None:
    if sys.argv[1:] not in (["fw-jit"], ["jax"]):
        sys.exit("usage: per_example.py fw-jit|jax")
    rng = np.random.default_rng(0)

    def draw(*shape: int, scale: float = 1.0) -> np.ndarray:
        return rng.normal(0, scale, shape).astype("float32")

    layers = [(draw(a, b, scale=a**-0.5), draw(b, scale=0.1)) for a, b in pairwise(WIDTHS)]
    call = prepared(sys.argv[1], (layers, draw(EXAMPLES, WIDTHS[0]), draw(EXAMPLES)))
    start = time.perf_counter()
    gradients = call()
    first = time.perf_counter() - start
    losses = [
        float(np.square(np.asarray(weight), dtype="float64").sum()) for weight, _ in gradients
    ]
    times: list[float] = []
    while sum(times) < SECONDS:
        start = time.perf_counter()
        gradients = call()
        times.append(time.perf_counter() - start)
    report = {
        "ms": round(1e3 * statistics.median(times), 3),
        "first_s": round(first, 3),
        "losses": losses,
    }
    print(json.dumps({"engine": sys.argv[1], "problem": "per_example", **report}))


if __name__ == "__main__":
    main()
