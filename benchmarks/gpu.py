"""Time the four PINNs on a GPU beside torch and JAX, and write the table of docs/gpu.md."""

import argparse
import fnmatch
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import framework as fw
from benchmarks.cases import JAX, MANY_POINTS, PINNS, Case, Run
from benchmarks.pinn import PROBLEMS
from benchmarks.report import number, problems, replace_section, table
from benchmarks.results import Measured, Results, this_machine
from benchmarks.running import FOLDER, run_case


def _case(problem: str, points: int) -> Case:
    return {
        engine: Run(("pinn_gpu.py", engine, problem, str(points)), peer=engine != "fw-jit")
        for engine in ("fw-jit", "torch", *JAX)
    }


CASES = {problem: _case(problem, PROBLEMS[problem][2]) for problem in PINNS} | {
    f"{problem}_100x": _case(problem, MANY_POINTS[problem]) for problem in PINNS
}


def tables(results: Results) -> str:
    """Markdown for the cases that have been measured."""
    versions = ", ".join(f"{name} {x}" for name, x in results.machine["versions"].items())
    header = ["Problem", "Our ms", "JAX's ms", "Ratio", "torch's ms", "Ratio"]
    rows = [_row(name, measured) for name, measured in results.cases.items()]
    parts = [
        f"Measured on one {results.machine['gpu']}. {versions}.",
        table(header, rows),
        "\n".join(f"- {problem}" for problem in problems(results)),
    ]
    return "\n\n".join(filter(None, parts))


def _row(name: str, measured: Measured) -> list[str]:
    ours = measured.value("fw-jit")
    peers = [measured.value(measured.fastest(JAX)), measured.value("torch")]
    cells = [cell for ms in peers for cell in (number(ms), number(ms / ours, "x"))]
    return [name, number(ours), *cells]


def gpu_name() -> str:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()[0]


def main(arguments: list[str] | None = None, cases: Mapping[str, Case] = CASES) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", default="*", metavar="PATTERN", help="keep the other cases")
    parser.add_argument("--rounds", type=int, default=3, help="processes for each engine")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS")
    parser.add_argument("--results", type=Path, default=FOLDER / "gpu_results.json")
    parser.add_argument("--page", type=Path, default=FOLDER.parent / "docs" / "gpu.md")
    options = parser.parse_args(arguments)
    if not (names := fnmatch.filter(cases, options.only)):
        parser.error(f"no case matches {options.only!r}; choose from {', '.join(cases)}")
    fw.CUDAPlace(0)  # Without a GPU, this says what is missing.
    results = Results(this_machine() | {"gpu": gpu_name()})
    if (
        options.results.exists()
        and (old := Results.load(options.results)).machine == results.machine
    ):
        results = old
    for name in names:
        measured = results.cases[name] = run_case(
            name, cases[name], options.rounds, options.timeout
        )
        results.save(options.results)
        replace_section(options.page, tables(results))
        print(*_row(name, measured), sep="  ", flush=True)
    measured_now = [results.cases[name] for name in names]
    return int(any(x.failure("fw-jit") or x.disagreements for x in measured_now))


if __name__ == "__main__":
    sys.exit(main())
