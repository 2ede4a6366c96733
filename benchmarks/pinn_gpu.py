"""One of `pinn.py`'s steps in float32 on a GPU, with TF32 off in every engine.

python pinn_gpu.py ENGINE PROBLEM POINTS  ->  one JSON line
"""

import json
import os
import statistics
import sys
import time

from benchmarks import pinn

_WARM_UP_STEPS = 5


def choose_gpu(engine: str) -> None:
    """Make the GPU the engine's default, so that the workload itself need not change."""
    if engine == "torch":
        import torch

        torch.set_default_device("cuda")
        torch.backends.cuda.matmul.allow_tf32 = False
    elif engine.startswith("jax"):
        os.environ.update(JAX_PLATFORMS="cuda", JAX_DEFAULT_MATMUL_PRECISION="highest")
    else:
        import framework as fw

        fw.set_device("gpu")


def main(engine: str, problem: str, points: str) -> None:
    choose_gpu(engine)
    residual, widths, _, activation = pinn.PROBLEMS[problem]
    params, x = pinn.start(widths, int(points), "float32")
    # Every step ends by reading its loss, which waits for the GPU.
    step, _ = pinn.build(engine, residual, params, x, activation)
    losses = [step() for _ in range(_WARM_UP_STEPS)]
    times: list[float] = []
    until = time.perf_counter() + 1.5
    while len(times) < 5 or time.perf_counter() < until:
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    print(json.dumps({"ms": round(1e3 * statistics.median(times), 3), "losses": losses}))


if __name__ == "__main__":
    main(*sys.argv[1:])
