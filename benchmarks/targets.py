"""The figures, worked out from the results, and the target that each is held to."""

import math
from collections.abc import Iterator
from itertools import chain, pairwise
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
    work = f"DeepXDE {problem}, {training}"
    return speed(results, f"script_{problem}", work, 2, "fw", key=key)


def _recipe(results: Results, name: str) -> Speed:
    return speed(results, f"recipe_{name}", name, _RECIPE_TARGETS.get(name, 1))


def speeds(results: Results) -> dict[str, list[Speed]]:
    """The comparisons with peers, for each table of the page."""
    return {
        "derivatives": [
            *(speed(results, p, p, 3) for p in PINNS),
            *(speed(results, f"{p}_float64", f"{p}, float64", 2.5) for p in PINNS),
            speed(results, "order8", "order8", 3),
            speed(results, "poisson100", "poisson100", 3),
            speed(results, "tanh6", "tanh6", 1.5),
        ],
        "recipes": [_recipe(results, name) for name in RECIPES],
        "scripts": [
            *(_script(results, problem) for problem in SCRIPTS),
            *(
                _script(results, problem, training)
                for training in ("resampled", "L-BFGS")
                for problem in SCRIPTS
                if problem != "deeponet"
            ),
            *(
                speed(results, f"paddlescience_{p}", f"PaddleScience {p}", 8, "fw-auto")
                for p in PADDLESCIENCE
            ),
        ],
        "general": [
            speed(results, "classifier", "classifier", 1),
            speed(results, "transformer", "transformer", 1),
            speed(results, "sparse_adagrad", "sparse_adagrad", 2.5),
            speed(results, "jacobian_descent", "jacobian_descent", 5),
            speed(results, "per_example", "per_example", 1),
        ],
        "eager": [
            *(
                speed(results, p, f"{p}, eager", 0.7, "fw-eager", "torch")
                for p in (*PINNS, "classifier")
            ),
            speed(results, "small_ops", "small_ops, eager", 0.8, "fw-eager"),
            *(
                speed(results, f"deepxde_{p}", f"DeepXDE {p}, eager", 1, "fw")
                for p in ("burgers", "beam", "deeponet")
            ),
        ],
    }


def bounds(results: Results) -> dict[str, list[Bound]]:
    """The other figures, by topic."""
    topics = {"means": _means, "pinns": _pinns, "compiling": _compiling, "scaling": _scaling}
    return {topic: list(figures(results)) for topic, figures in topics.items()}


def shortfalls(results: Results) -> Iterator[str]:
    """Describe each figure that was measured and misses its target."""
    for row in chain(*speeds(results).values()):
        if row.ratio < row.target:
            yield f"{row.work}: {row.ratio:.3g}x, where the target is {row.target:g}x"
    for what, value, limit, unit, at_most in chain(*bounds(results).values()):
        if value > limit if at_most else value < limit:
            yield f"{what}: {value:.3g}{unit}, where the target is {limit:g}{unit}"


def _means(results: Results) -> Iterator[Bound]:
    for what, rows, target in (
        ("Four common PINNs, compiled", [speed(results, p, p, 3) for p in PINNS], 4.5),
        ("Sixteen published models, compiled", [_recipe(results, x) for x in RECIPES], 2.8),
        ("Seven DeepXDE scripts, unedited", [_script(results, p) for p in SCRIPTS], 5),
    ):
        mean = math.prod(row.ratio for row in rows) ** (1 / len(rows))
        yield Bound(what, mean, target, "x", at_most=False)


def _pinns(results: Results) -> Iterator[Bound]:
    for problem in PINNS:
        row = pinn_row(results, problem)
        yield Bound(
            f"{problem}: first call over JAX's quickest", row.first_s / row.jax_first_s, 0.5, "x"
        )
        yield Bound(f"{problem}: peak memory", row.peak_mb, 300, " MB")
        yield Bound(f"{problem}: peak memory with 100x the points", row.many_points_mb, 400, " MB")
        yield Bound(f"{problem}: all threads against one", row.thread_gain, 1.6, "x", at_most=False)


def _compiling(results: Results) -> Iterator[Bound]:
    for problem in PINNS:
        ratio = results["deferral_pinns"].value("probe", problem)
        yield Bound(f"`auto_compile` over `to_static`, on {problem}", ratio, 1.25, "x")
    ratio = results["deferral_never_repeating"].value("probe", "worst")
    yield Bound("`auto_compile` over eager, at worst, on code that never repeats", ratio, 1.5, "x")
    for what, key in (
        ("a changing number", "number"),
        ("17 batch sizes in turn", "sizes_in_turn"),
        ("a growing batch", "growing_batch"),
        ("a changing exponent", "exponent"),
        ("a changing slope of `leaky_relu`", "attribute"),
        ("a changing index, which does not compile", "index"),
    ):
        ratio = results["deferral_storms"].value("probe", key)
        yield Bound(f"`to_static` over eager, with {what}", ratio, 1, "x")


def _scaling(results: Results) -> Iterator[Bound]:
    cliffs = results["cliffs"]
    variants = {name for multiples in cliffs.runs.get("probe", ()) for name in multiples}
    worst = max((cliffs.value("probe", name) for name in variants), default=math.nan)
    yield Bound("Step time with one ingredient changed, worst of ten", worst, 1.35, "x")
    order8 = results["order8"]
    for what, key in (("Step time", "ms"), ("First call", "first_s")):
        ratio = order8.value("fw-jit", key) / order8.value("fw-jit, order 4", key)
        yield Bound(f"{what} at order 8, over order 4", ratio, 4, "x")
    seconds = results["poisson100"].value("fw-jit", "first_s")
    yield Bound("First call of poisson100", seconds, 10, " s")
    for what, key, unit in (
        ("First call for a chain of 800 links, over one of 200", "chain_growth", "x"),
        ("First call with 1,000 parameter tensors, over 250", "parameter_growth", "x"),
        ("First call with 1,000 parameter tensors", "thousand_parameters_s", " s"),
    ):
        yield Bound(what, results["long_programs"].value("probe", key), 5, unit)
    for what, key, limit, unit in (
        ("Compiling for a new batch size", "milliseconds", 3, " ms"),
        ("LLVM compilations for three new batch sizes", "compilations", 0, ""),
        ("Runs of the graph passes for 40 new batch sizes", "pass_runs", 0, ""),
    ):
        yield Bound(what, results["new_batch_size"].value("probe", key), limit, unit)
    few, many = (results["wide_memory"].value(f"{n} points", "peak_mb") for n in WIDE_POINTS)
    yield Bound("Peak memory of a 512-wide network with ten times the points", many / few, 1.2, "x")
    ranks = speed(results, "mpi_scaling", "", 1.6, "2-rank", "1-rank")
    yield Bound("Speed of two MPI ranks, over one", ranks.ratio, ranks.target, "x", at_most=False)
    error = results["derivative_error"].value("probe", "worst_ratio")
    yield Bound(
        "float32 error at orders 4 to 8, at worst, over nested reverse mode's", error, 2, "x"
    )
    seconds = results["import_time"].value("probe", "seconds")
    yield Bound("`import framework`, with bytecode cached", seconds, 0.4, " s")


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
