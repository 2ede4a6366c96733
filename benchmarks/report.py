"""The tables and the chart of docs/performance.md."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.cases import JAX, PINNS
from benchmarks.results import Results
from benchmarks.targets import bounds, pinn_row, speeds

BEGIN, END = "<!-- benchmarks:begin -->", "<!-- benchmarks:end -->"


def tables(results: Results) -> str:
    """Markdown for every target, whether it was met, missed or not measured."""
    machine, rate = results.machine, results["matmul_rate"].value("probe", "gflops")
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    speed_rows = [
        [
            s.work,
            number(s.ms),
            f"{number(s.peer_ms)} ({s.peer})" if s.peer else "-",
            number(s.ratio, "x"),
            f"{s.target:g}x",
            _verdict(s.ratio, s.ratio >= s.target) if s.agrees else "**results differ**",
        ]
        for s in speeds(results)
    ]
    bound_rows = [
        [
            b.what,
            number(b.value, b.unit),
            f"{'at most' if b.at_most else 'at least'} {b.limit:g}{b.unit}",
            _verdict(b.value, b.value <= b.limit if b.at_most else b.value >= b.limit),
        ]
        for b in bounds(results)
    ]
    engines = ["torch", *JAX]
    pinn_rows = [
        [
            problem,
            *(number(results[problem].value(engine)) for engine in engines),
            number(pinn_row(results, problem).first_s),
            number(pinn_row(results, problem).jax_first_s),
            number(100 * pinn_row(results, problem).matmul_share, "%"),
        ]
        for problem in PINNS
    ]
    parts = [
        f"Measured on {machine['cores']} cores of an {machine['cpu']} ({machine['vectors']}), "
        f"where a large float32 matmul runs at {number(rate)} GFLOP/s. {versions}.",
        table(["Work", "Our ms", "Peer's ms", "Speed ratio", "Target", "Result"], speed_rows),
        table(["Figure", "Measured", "Target", "Result"], bound_rows),
        "Each peer's float32 step in ms, and first calls in seconds. The last column is the "
        "matmul work that Taylor mode needs, over our whole compiled step's time, "
        "as a share of the rate above.",
        table(
            ["Problem", *engines, "Our first call", "JAX's quickest", "Share of matmul rate"],
            pinn_rows,
        ),
        "\n".join(f"- {problem}" for problem in problems(results)),
    ]
    return "\n\n".join(filter(None, parts))


def problems(results: Results) -> list[str]:
    """The processes that gave no figure, and those that did not agree."""
    found = []
    for name, measured in results.cases.items():
        found += [
            f"{name}, {label}: {why}" for label in measured.runs if (why := measured.failure(label))
        ]
        found += [f"{name}: {disagreement}" for disagreement in measured.disagreements]
    return found


def write_page(results: Results, page: Path) -> None:
    """Write the tables into the page."""
    replace_section(page, tables(results))


def replace_section(page: Path, section: str) -> None:
    """Replace what stands between the markers, and leave the prose alone."""
    text = page.read_text() if page.exists() else "# Performance\n"
    if BEGIN not in text and END not in text:
        text = f"{text}\n{BEGIN}\n{END}\n"
    before, _, rest = text.partition(BEGIN)
    if END not in rest:
        raise ValueError(f"{page} must hold {BEGIN} and, after it, {END}.")
    page.write_text(f"{before}{BEGIN}\n{section}\n{rest[rest.index(END) :]}")


def draw_chart(results: Results, path: Path) -> None:
    """Draw each speed ratio as a bar from 1x on a log axis, so that losses point the other way."""
    from matplotlib.figure import Figure

    rows = [s for s in speeds(results) if not math.isnan(s.ratio)]
    if not rows:
        return
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(rows)), layout="constrained")
    axes, ratios = figure.subplots(), [s.ratio for s in rows]
    labels = [f"{s.work} / {s.peer}" for s in rows]
    colours = ["#2b6cb0" if s.ratio >= s.target else "#dd8452" for s in rows]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for row, speed in enumerate(rows):
        # Past the bar, the mark and the 1x line, so that the figure covers none of them.
        axes.text(
            1.08 * max(speed.ratio, speed.target, 1),
            row,
            number(speed.ratio, "x"),
            va="center",
            fontsize=8,
        )
    axes.plot([s.target for s in rows], labels, "k|", markersize=11)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlim=(min(*ratios, 0.7) / 1.6, max(*ratios, 5) * 1.8),
        ylim=(len(rows) - 0.4, -0.6),
    )
    axes.set_xlabel("Speed over the peer's (mark: target; orange: missed)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.spines[["top", "right"]].set_visible(False)
    save_chart(figure, path)


def save_chart(figure: Any, path: Path) -> None:
    """Write an SVG whose bytes depend on the figure alone."""
    from matplotlib import rc_context

    with rc_context({"svg.hashsalt": "primgrad", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def number(value: float, unit: str = "") -> str:
    return (
        "-" if math.isnan(value) else f"{value:.0f}{unit}" if value >= 100 else f"{value:.3g}{unit}"
    )


def _verdict(value: float, met: bool) -> str:
    return "not measured" if math.isnan(value) else "met" if met else "**missed**"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
