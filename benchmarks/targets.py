"""The figures that the project is held to, worked out from the results."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from benchmarks import pinn
from benchmarks.cases import JAX, PADDLESCIENCE, PINNS, RECIPES, SCRIPTS, WIDE_POINTS
from benchmarks.results import Results

# Derivatives that Taylor mode must carry through a layer. The value counts, and a sum of top-order
# derivatives counts once.
_STREAMS = {"burgers": 3, "ks": 5, "plate": 9, "poisson10": 12}
# The other recipes must only be no slower than the peers.
_RECIPE_TARGETS = {
    "cavity": 9,
    "pirate": 2.7,
    "pirate_batch": 2.5,
    "spinn": 2.2,
    "deeponet": 2.2,
    "vpinn": 3.2,
    "schnet": 1.5,
    "neural_ode": 1.5,
    "gauss_newton": 1.6,
    "soap": 2.5,
    "vmc": 3,
}


class Speed(NamedTuple):
    """Our step beside the fastest of some peers."""

    work: str
    ms: float
    peer: str
    peer_ms: float
    target: float
    agrees: bool

    @property
    def ratio(self) -> float:
        return self.peer_ms / self.ms if self.agrees else math.nan


class Bound(NamedTuple):
    """A figure that must be at most, or at least, `limit`."""

    what: str
    value: float
    limit: float
    unit: str
    at_most: bool = True


def speed(
    results: Results,
    case: str,
    work: str,
    target: float,
    ours: str = "fw-jit",
    peer: str = "",
    key: str = "ms",
) -> Speed:
    measured = results[case]
    peer = peer or measured.fastest(measured.peers)
    agrees = not measured.disagreements
    return Speed(work, measured.value(ours, key), peer, measured.value(peer, key), target, agrees)


def _script(results: Results, problem: str, training: str = "Adam") -> Speed:
    key = {"Adam": "ms", "resampled": "resampled_ms", "L-BFGS": "lbfgs_ms"}[training]
    work = f"DeepXDE {problem}, unedited, {training}"
    return speed(results, f"script_{problem}", work, 2, "fw", key=key)


def _recipe(results: Results, name: str) -> Speed:
    return speed(results, f"recipe_{name}", f"recipe {name}", _RECIPE_TARGETS.get(name, 1))


def speeds(results: Results) -> Iterator[Speed]:
    yield from (speed(results, p, p, 3) for p in PINNS)
    yield from (speed(results, f"{p}_float64", f"{p}, float64", 2.5) for p in PINNS)
    yield from (_recipe(results, name) for name in RECIPES)
    yield from (_script(results, problem) for problem in SCRIPTS)
    for training in ("resampled", "L-BFGS"):
        yield from (_script(results, p, training) for p in SCRIPTS if p != "deeponet")
    yield from (
        speed(results, f"paddlescience_{p}", f"PaddleScience {p}, unedited", 8, "fw-auto")
        for p in PADDLESCIENCE
    )
    yield speed(results, "order8", "order8", 3)
    yield speed(results, "poisson100", "poisson100", 3)
    yield speed(results, "tanh6", "tanh6", 1.5)
    yield speed(results, "classifier", "classifier", 1)
    yield speed(results, "transformer", "transformer", 1)
    yield speed(results, "sparse_adagrad", "sparse_adagrad", 2.5)
    yield speed(results, "jacobian_descent", "jacobian_descent (TorchJD)", 5)
    yield speed(results, "per_example", "per-example gradients", 1)
    yield speed(results, "mpi_scaling", "two MPI ranks, one thread each", 1.6, "2-rank", "1-rank")
    yield from (
        speed(results, p, f"{p}, eager", 0.7, "fw-eager", "torch") for p in (*PINNS, "classifier")
    )
    yield speed(results, "small_ops", "small_ops, eager", 0.8, "fw-eager")
    yield from (
        speed(results, f"deepxde_{p}", f"DeepXDE {p}, eager", 1, "fw")
        for p in ("burgers", "beam", "deeponet")
    )


def bounds(results: Results) -> Iterator[Bound]:
    mean = math.prod(speed(results, p, p, 3).ratio for p in PINNS) ** (1 / len(PINNS))
    yield Bound("Geometric mean of the four float32 PINN ratios", mean, 4.5, "x", at_most=False)
    mean = math.prod(_recipe(results, name).ratio for name in RECIPES) ** (1 / len(RECIPES))
    yield Bound("Geometric mean of the sixteen recipes' ratios", mean, 2.8, "x", at_most=False)
    cliffs = results["cliffs"]
    variants = {name for multiples in cliffs.runs.get("probe", ()) for name in multiples}
    worst = max((cliffs.value("probe", name) for name in variants), default=math.nan)
    yield Bound("One ingredient changed, over the plain step: worst of ten", worst, 1.35, "x")
    few, many = (results["wide_memory"].value(f"{n} points", "peak_mb") for n in WIDE_POINTS)
    yield Bound("512 wide: peak memory with ten times the points", many / few, 1.2, "x")
    mean = math.prod(_script(results, p).ratio for p in SCRIPTS) ** (1 / len(SCRIPTS))
    yield Bound("Geometric mean of the unedited DeepXDE ratios, Adam", mean, 5, "x", at_most=False)
    for problem in PINNS:
        ratio = results["deferral_pinns"].value("probe", problem)
        yield Bound(f"{problem}: `auto_compile` over `to_static`", ratio, 1.25, "x")
    ratio = results["deferral_never_repeating"].value("probe", "worst")
    yield Bound("Code that never repeats: `auto_compile` over eager, worst kind", ratio, 1.5, "x")
    for what, key in (
        ("a changing number", "number"),
        ("17 sizes in turn", "sizes_in_turn"),
        ("a growing batch", "growing_batch"),
        ("a changing exponent", "exponent"),
        ("a changing slope of `leaky_relu`", "attribute"),
        ("a changing index, which does not compile", "index"),
    ):
        ratio = results["deferral_storms"].value("probe", key)
        yield Bound(f"`to_static` over eager, with {what}", ratio, 1, "x")
    for problem in PINNS:
        row = pinn_row(results, problem)
        yield Bound(
            f"{problem}: first call over JAX's quickest", row.first_s / row.jax_first_s, 0.5, "x"
        )
        yield Bound(f"{problem}: peak memory", row.peak_mb, 300, " MB")
        yield Bound(f"{problem}: peak memory with 100x the points", row.many_points_mb, 400, " MB")
        yield Bound(f"{problem}: all threads against one", row.thread_gain, 1.6, "x", at_most=False)
    order8 = results["order8"]
    for what, key in (("step", "ms"), ("first call", "first_s")):
        yield Bound(
            f"order8 over order4: {what}",
            order8.value("fw-jit", key) / order8.value("fw-jit, order 4", key),
            4,
            "x",
        )
    yield Bound(
        "poisson100: first call", results["poisson100"].value("fw-jit", "first_s"), 10, " s"
    )
    for what, key, unit in (
        ("First call, a chain of 800 links over one of 200", "chain_growth", "x"),
        ("First call, 1,000 parameter tensors over 250", "parameter_growth", "x"),
        ("First call, 1,000 parameter tensors", "thousand_parameters_s", " s"),
    ):
        yield Bound(what, results["long_programs"].value("probe", key), 5, unit)
    error = results["derivative_error"].value("probe", "worst_ratio")
    yield Bound(
        "float32 error at orders 4 to 8 over nested reverse mode's, worst order", error, 2, "x"
    )
    yield Bound(
        "LLVM compilations for three new batch sizes",
        results["new_batch_size"].value("probe", "compilations"),
        0,
        "",
    )
    new_size = results["new_batch_size"]
    passes = new_size.value("probe", "pass_runs")
    yield Bound("Runs of the graph passes for 40 new batch sizes", passes, 0, "")
    yield Bound("Compiling for a new batch size", new_size.value("probe", "milliseconds"), 3, " ms")
    yield Bound(
        "`import framework`, with bytecode cached",
        results["import_time"].value("probe", "seconds"),
        0.4,
        " s",
    )


class PinnRow(NamedTuple):
    first_s: float
    jax_first_s: float
    peak_mb: float
    many_points_mb: float
    thread_gain: float
    matmul_share: float


def pinn_row(results: Results, problem: str) -> PinnRow:
    measured = results[problem]
    ms = measured.value("fw-jit")
    return PinnRow(
        measured.value("fw-jit", "first_s"),
        measured.value(measured.fastest(JAX, "first_s"), "first_s"),
        measured.value("fw-jit", "peak_mb"),
        results[f"{problem}_100x"].value("fw-jit", "peak_mb"),
        measured.value("fw-jit, 1 thread") / ms,
        needed_flops(problem) / (ms * 1e6) / results["matmul_rate"].value("probe", "gflops"),
    )


def needed_flops(problem: str) -> int:
    """Count three products for each stream and layer.

    The first layer's derivatives are constants, so it needs two in all.
    """
    _, widths, points, _ = pinn.PROBLEMS[problem]
    first, *others = (2 * points * a * b for a, b in pairwise(widths))
    return 2 * first + 3 * _STREAMS[problem] * sum(others)
