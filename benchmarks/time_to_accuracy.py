"""Train four PINNs with each optimizer for a fixed time, and chart their errors beside torch's."""

import argparse
import math
import sys
from itertools import product
from pathlib import Path

from tqdm import tqdm

from benchmarks.cases import Run
from benchmarks.report import problems, replace_section, save_chart, table
from benchmarks.results import Measured, Results, this_machine
from benchmarks.running import FOLDER, run_process

PROBLEMS = ("burgers", "helmholtz", "kovasznay", "plate")
# Each engine's name and colour.
ENGINES = {
    "torch": ("torch, Adam then L-BFGS", "#dd8452"),
    "fw-lbfgs": ("Adam then LBFGS", "#8c8c8c"),
    "fw-ssbroyden": ("SSBroyden", "#55a868"),
    "fw-lm": ("LevenbergMarquardt", "#2b6cb0"),
}
_USED = ("Python", "numpy", "llvmlite", "torch")


def measure(problem: str, engines: list[str], seconds: float, seeds: int) -> Measured:
    """Run every engine on each seed in turn, so that a slow spell of the machine falls on all."""
    measured = Measured({engine: [] for engine in engines}, peers=["torch"])
    for seed, engine in tqdm(list(product(range(seeds), engines)), problem, disable=None):
        run = Run(("accuracy.py", engine, problem, str(seconds), str(seed)))
        measured.runs[engine].append(run_process(run, timeout=120 + 4 * seconds))
    for seed, results in enumerate(zip(*measured.runs.values(), strict=True)):
        losses = [result["first_loss"] for result in results if "failed" not in result]
        if not all(math.isclose(loss, losses[0], rel_tol=1e-10) for loss in losses):
            measured.disagreements.append(f"the first losses of seed {seed} differ")
    return measured


def section(results: Results) -> str:
    """Markdown for each engine's errors at the end: the median, and the range over the seeds."""
    machine = results.machine
    versions = ", ".join(f"{name} {x}" for name, x in machine["versions"].items() if name in _USED)
    rows = [
        [name, *(_errors(measured, engine) for measured in results.cases.values())]
        for engine, (name, _) in ENGINES.items()
    ]
    parts = [
        f"Relative L2 error after {machine['seconds']:g} s on one core of an {machine['cpu']} "
        f"({machine['vectors']}): the median of {machine['seeds']} seeds, and their range. "
        f"{versions}.",
        table(["Optimizer", *results.cases], rows),
        "\n".join(f"- {problem}" for problem in problems(results)),
    ]
    return "\n\n".join(filter(None, parts))


def _errors(measured: Measured, engine: str) -> str:
    errors = [result.get("error") for result in measured.runs.get(engine, ())]
    if not errors or None in errors:
        return "-"
    median = measured.value(engine, "error")
    return f"{median:.1e} ({min(errors):.1e} to {max(errors):.1e})".replace("e-0", "e-")


def draw_chart(results: Results, path: Path) -> None:
    """Draw error against time, with a panel for each problem and a line for each run."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    (panels,) = figure.subplots(1, len(results.cases), sharey=True, squeeze=False)
    lines = {}
    for axes, (problem, measured) in zip(panels, results.cases.items(), strict=True):
        for engine, runs in measured.runs.items():
            name, colour = ENGINES[engine]
            for curve in filter(None, (run.get("curve") for run in runs)):
                (lines[name],) = axes.plot(*zip(*curve, strict=True), color=colour, linewidth=1.2)
        axes.set(title=problem, xlabel="CPU seconds", yscale="log")
        axes.set_xlim(0, results.machine["seconds"])
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    panels[0].set_ylabel("Relative L2 error")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    save_chart(figure, path)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.time_to_accuracy", description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--seconds", type=float, default=30, help="CPU time for each run")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=FOLDER / "accuracy_results.json")
    parser.add_argument("--page", type=Path, default=FOLDER.parent / "docs" / "second-order.md")
    options = parser.parse_args(arguments)
    if options.seeds < 1 or options.seconds <= 0:
        parser.error("--seeds and --seconds must be above 0")
    results = Results(this_machine() | {"seconds": options.seconds, "seeds": options.seeds})
    for problem in options.problems:
        results.cases[problem] = measure(problem, options.engines, options.seconds, options.seeds)
    results.save(options.results)
    replace_section(options.page, section(results))
    draw_chart(results, options.page.with_suffix(".svg"))
    print(section(results))
    return int(bool(problems(results)))


if __name__ == "__main__":
    sys.exit(main())
