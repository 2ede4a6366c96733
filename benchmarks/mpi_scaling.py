"""One compiled PINN step on a fixed batch, shared among single-threaded MPI ranks.

    mpiexec -n 1 python mpi_scaling.py
    mpiexec -n 2 python mpi_scaling.py

Rank 0 prints one JSON line. The `losses` of the first steps are the same for any number of ranks.
"""

import json
import statistics
import time
from itertools import pairwise

import numpy as np
from threadpoolctl import threadpool_limits

import framework as fw

POINTS, WIDTHS, CHECKED_STEPS, TIMED_STEPS = 16384, (2, 64, 64, 64, 64), 3, 30


def main() -> None:
    rank, ranks = fw.parallel.get_rank(), fw.parallel.get_world_size()
    fw.set_num_threads(1)
    threadpool_limits(1)
    fw.seed(0)
    layers = [layer for a, b in pairwise(WIDTHS) for layer in (fw.nn.Linear(a, b), fw.nn.Tanh())]
    model = fw.DataParallel(fw.nn.Sequential(*layers, fw.nn.Linear(WIDTHS[-1], 1)))
    optimizer = fw.optimizer.Adam(1e-3, parameters=model.parameters())
    batch = np.random.default_rng(0).uniform(-1, 1, (POINTS, 2)).astype("float32")
    points = fw.to_tensor(np.split(batch, ranks)[rank])

    def burgers_step(points: fw.Tensor) -> fw.Tensor:
        points = points.detach()
        points.stop_gradient = False
        u = model(points)
        (slopes,) = fw.grad(u, points, create_graph=True)
        u_x, u_t = slopes[:, :1], slopes[:, 1:]
        u_xx = fw.grad(u_x, points, create_graph=True)[0][:, :1]
        loss = ((u_t + u * u_x - 0.01 / np.pi * u_xx) ** 2).mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return fw.parallel.pmean(loss.detach(), "ranks")

    step = fw.parallel.pmap(burgers_step, "ranks", backend="mpi")
    times, losses = [], []
    for _ in range(CHECKED_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        losses.append(float(step(points)))
        times.append(time.perf_counter() - start)
    if rank == 0:
        report = {
            "ms": round(1e3 * statistics.median(times[CHECKED_STEPS:]), 3),
            "first_s": round(times[0], 3),
        }
        print(
            json.dumps(
                {
                    "engine": f"fw-{ranks}-rank",
                    "problem": "mpi_scaling",
                    **report,
                    "losses": losses[:CHECKED_STEPS],
                }
            )
        )


if __name__ == "__main__":
    main()
