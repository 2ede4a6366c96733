"""Time primgrad and its peers, check that they agree, and write the tables and the chart."""

import argparse
import fnmatch
import math
import sys
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.report import draw_chart, problems, write_page
from benchmarks.results import Results, this_machine
from benchmarks.running import FOLDER, run_case
from benchmarks.targets import shortfalls


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=f"cases: {' '.join(CASES)}"
    )
    parser.add_argument(
        "--only",
        nargs="*",
        metavar="NAME",
        help="run these cases (or patterns), and keep the others",
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="processes for each engine; the median counts"
    )
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="limit for one process"
    )
    parser.add_argument("--results", type=Path, default=FOLDER / "results.json", metavar="FILE")
    parser.add_argument(
        "--page", type=Path, default=FOLDER.parent / "docs" / "performance.md", metavar="FILE"
    )
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for pattern in options.only or ():
        if not fnmatch.filter(CASES, pattern):
            parser.error(f"no case matches {pattern!r}; choose from {', '.join(CASES)}")
    return options


def main(arguments: list[str] | None = None) -> int:
    options, results, names = parse(arguments), Results(this_machine()), list(CASES)
    if options.only is not None:
        names = list(
            dict.fromkeys(
                name for pattern in options.only for name in fnmatch.filter(CASES, pattern)
            )
        )
        if options.results.exists():
            stored = Results.load(options.results)
            if names and stored.machine != results.machine:
                sys.exit(
                    f"{options.results} is from another machine or other versions; "
                    "run all, or pass --results."
                )
            results = stored
    faulty = False
    for name in names:
        measured = results.cases[name] = run_case(
            name, CASES[name], options.rounds, options.timeout
        )
        results.save(options.results)
        write_page(results, options.page)
        times = [
            f"{label} {ms:g} ms"
            for label in measured.runs
            if not math.isnan(ms := measured.value(label))
        ]
        print(f"{name}: {', '.join(times) or measured.runs}", flush=True)
        for problem in problems(Results(results.machine, {name: measured})):
            print(f"  {problem}", flush=True)
        ours_failed = any(
            measured.failure(label) for label in measured.runs if label not in measured.peers
        )
        faulty = faulty or ours_failed or bool(measured.disagreements)
    write_page(results, options.page)
    draw_chart(results, options.page.with_suffix(".svg"))
    for shortfall in shortfalls(results):
        print(f"Missed: {shortfall}")
    print(f"Wrote {options.page} and its chart.")
    return int(faulty)


if __name__ == "__main__":
    sys.exit(main())
